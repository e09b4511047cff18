"""Joins the pieces of a column, and finds the type, the shape and the attributes that they have in common."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.format.encoding import Element, ImageCoding, type_name
from h5convert.format.manifest import Per
from h5convert.model.boxes import Piece
from h5convert.model.catalog import Node, Shape
from h5convert.model.clocks import MODEL_UNITS
from h5convert.model.structures import (
    EncodedText,
    ImageFiles,
    Runs,
    episodes_of,
    is_decoded,
    unpacking_of,
    values_of,
)
from h5convert.model.syntax import IMAGE_CASTS


@dataclass
class ColumnSpec:
    """A column before it is cut into shards: its type, its shape, and the pieces that fill it."""

    name: str
    per: Per
    element: Element
    dtype: str
    shape: Shape
    pieces: list[Piece]
    enum: dict[str, int] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    image: ImageCoding | None = None  # if its elements are image files

    @property
    def rows(self) -> int:
        return sum(piece.view.rows for piece in self.pieces)


class UnequalPieces(Exception):
    """The pieces of a column differ in a way that `cast` would mend or, if that is None, `--ragged`."""

    def __init__(self, cause: str, cast: str | None = None, is_harmless: bool = True) -> None:
        """A cast `is_harmless` if it can be applied unasked.

        One from integers to floats is not: they are often on another scale.
        """
        self.cause = cause
        self.is_harmless = is_harmless
        self.cast = cast


class _ElementType(NamedTuple):
    element: Element
    dtype: str

    @property
    def is_time(self) -> bool:
        return np.dtype(self.dtype).kind in "mM"


def column_spec(name: str, per: Per, pieces: list[Piece], cast: str | None = None, ragged: bool = False) -> ColumnSpec:
    """Join pieces into a column. Raises UnequalPieces, or Refused if no option would help."""
    filled = [piece for piece in pieces if piece.view.rows]
    # Writers give an empty array any type and shape, so empty pieces have a say only when all are empty.
    witnesses = filled or pieces[:1]
    one_for_each_leaf: dict[int, Node] = {}
    for piece in witnesses:
        one_for_each_leaf.setdefault(id(piece.node.leaf), piece.node)
    nodes = list(one_for_each_leaf.values())
    element, dtype = _common_type(name, nodes, cast)
    shape = _common_shape(name, witnesses, ragged)
    image = ImageCoding("", bgr=cast == "image-bgr") if cast in IMAGE_CASTS else None
    return ColumnSpec(name, per, element, dtype, shape, filled, _common_enum(name, nodes, cast), image=image)


def _common_type(name: str, nodes: list[Node], cast: str | None) -> _ElementType:
    types = [_after_cast(node, cast) for node in nodes]
    odd = next((at for at, found in enumerate(types) if found != types[0]), None)
    if odd is None:
        return types[0]
    cause = (
        f"{name!r} is {type_name(*types[0])} in {nodes[0].place}, but {type_name(*types[odd])} in {nodes[odd].place}"
    )
    if all(found.is_time for found in types) and len({np.dtype(found.dtype).kind for found in types}) == 1:
        return _ElementType(types[0].element, np.result_type(*(found.dtype for found in types)).str)  # the finest unit
    if len({found.element for found in types}) > 1 or any(found.is_time for found in types):
        raise Refused(f"{cause}. No cast joins these: leave it out with --exclude, or convert them apart.")
    dtypes = {np.dtype(found.dtype) for found in types}
    joined = np.result_type(*dtypes)
    if joined.kind == "f" and any(map(is_decoded, nodes)):  # they are on one scale, however each file packed them
        return _ElementType(types[0].element, joined.str)
    would_round = joined.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes)  # uint64 and signed
    is_harmless = not would_round and len({dtype.kind == "f" for dtype in dtypes}) == 1
    raise UnequalPieces(cause, "int64" if would_round else joined.name, is_harmless)


def _after_cast(node: Node, cast: str | None) -> _ElementType:
    own = _ElementType(node.leaf.element, node.leaf.dtype)
    if cast is None:
        return own
    if cast in IMAGE_CASTS:
        if isinstance(node.structure, ImageFiles):
            return own
        raise Refused(
            f"{node.place}: :{cast} is for JPEG, PNG or WebP files, as bytes or as rows of uint8, and this is "
            f"{type_name(*own)}. Leave :{cast} out; --codec {node.path.rpartition('/')[2]}=png compresses pixels."
        )
    if cast in ("bytes", "str"):
        if own.element in ("text", "bytes", "sequence") and own.dtype == "|u1":
            return _ElementType("bytes" if cast == "bytes" else "text", "|u1")
    elif own.element in ("number", "sequence", "sparse") and (cast == "int64" or not own.is_time):
        return _ElementType(own.element, np.dtype(cast).str)
    raise Refused(
        f"{node.place}: {type_name(*own)} cannot be cast to {cast}. "
        "Leave the cast out, and convert the value in a `transform`."
    )


def _common_shape(name: str, pieces: list[Piece], ragged: bool) -> Shape:
    first = pieces[0]
    first_shape = first.row_shape
    shape = first_shape
    for piece in pieces:
        own = piece.row_shape
        episodes = episodes_of(piece.node) if None in own else None
        if episodes and not ragged:
            raise UnequalPieces(_uneven_episodes(name, episodes, pieces))
        if own == first_shape:
            continue
        cause = (
            f"a sample of {name!r} has the shape {format_shape(first_shape)} in {first.node.place}, "
            f"but {format_shape(own)} in {piece.node.place}"
        )
        if first.node.leaf.element == "sparse":
            raise Refused(f"{cause}. Sparse rows must be equally long: crop them, or convert these sources apart.")
        if len(own) != len(shape):
            raise Refused(f"{cause}. The number of axes must agree: leave it out, or convert them apart.")
        is_declared_ragged = piece.node.entry_shape and not episodes_of(piece.node)
        if not ragged and not is_declared_ragged:
            raise UnequalPieces(cause)
        shape = tuple(size if size == other else None for size, other in zip(shape, own, strict=True))
    return shape


def _uneven_episodes(name: str, episodes: Runs, pieces: list[Piece]) -> str:
    all_runs = filter(None, (episodes_of(piece.node) for piece in pieces))
    of_same_array = [runs for runs in all_runs if runs.values is episodes.values]
    lengths = np.concatenate([runs.lengths(range(len(runs.bounds))) for runs in of_same_array])
    first, other = (episodes.entry_shape(int(length)) for length in (lengths[0], lengths[lengths != lengths[0]][0]))
    return (
        f"a sample of {name!r} has the shape {format_shape(first)} in {episodes.values.place}, "
        f"but {format_shape(other)} in another episode"
    )


def _common_enum(name: str, nodes: list[Node], cast: str | None) -> dict[str, int] | None:
    names: dict[str, int] = {}
    for node in nodes:
        own = node.leaf.enum or ()
        pairs = {*names.items(), *own}
        names.update(own)
        # There are more pairs than numbers if a name has two numbers, or a number two names.
        if len(pairs) > len(set(names.values())):
            if cast:
                return None
            raise Refused(
                f"the enum {name!r} numbers its names one way in {nodes[0].place}, and another way in "
                f"{node.place}. Convert them apart; or keep the bare numbers with a cast such as :int64."
            )
    return names or None


def column_attrs(documents: Iterable[str | None], node: Node) -> dict[str, Any]:
    """Return the attributes of a column: those that all its parts agree on, and that still describe its values."""
    return still_in_force(common_attrs(documents), node)


def still_in_force(attrs: dict[str, Any], node: Node) -> dict[str, Any]:
    """Return a node's attributes without those that decoding has applied, so that no reader applies them again."""
    applied: list[str] = []
    new = {}
    if isinstance(values_of(node).structure, EncodedText):
        applied = ["_Encoding"]
    elif unpacked := unpacking_of(node):
        applied = list(unpacked.applied)
        if unpacked.clock and unpacked.clock.calendar:
            new = {"units": MODEL_UNITS, "calendar": unpacked.clock.calendar}
    return {key: value for key, value in attrs.items() if key not in applied} | new


def common_attrs(documents: Iterable[str | None]) -> dict[str, Any]:
    """Return the attributes that all these JSON objects agree on."""
    common: dict[str, Any] | None = None
    previous = None
    for document in documents:
        if not document or common == {}:
            return {}
        if document == previous:
            continue
        previous = document
        attrs = json.loads(document)
        if common is None:
            common = attrs
        else:  # as text, since Python takes 1, 1.0 and true to be equal
            common = {key: value for key, value in common.items() if key in attrs and repr(attrs[key]) == repr(value)}
    return common or {}
