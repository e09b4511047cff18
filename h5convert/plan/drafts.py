"""Joins pieces into a column of one type and shape, or says why they do not fit together."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.format.columns import Element
from h5convert.format.manifest import Per
from h5convert.model.boxes import Piece
from h5convert.model.catalog import Leaf, type_name


@dataclass
class Draft:
    """A column before it is cut into shards."""

    name: str
    per: Per
    element: Element
    dtype: str
    shape: tuple[int | None, ...]
    pieces: list[Piece]
    enum: dict[str, int] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(piece.view.rows for piece in self.pieces)


class Misfit(Exception):
    """Pieces that a cast would join, or else `--ragged`."""

    def __init__(self, cause: str, cast: str | None = None) -> None:
        self.cause, self.cast = cause, cast


def draft(name: str, per: Per, pieces: list[Piece], cast: str | None = None, ragged: bool = False) -> Draft:
    filled = [piece for piece in pieces if piece.view.rows]
    # Writers give an empty array any type and shape, so empty pieces have a say only when all are empty.
    witnesses = filled or pieces[:1]
    leaves = {id(piece.node.leaf): piece for piece in reversed(witnesses)}
    typed = sorted(leaves.values(), key=lambda piece: piece is not witnesses[0])
    element, dtype = _common_type(name, typed, cast)
    shape = _common_shape(name, witnesses, ragged)
    return Draft(name, per, element, dtype, shape, filled, _common_enum(name, typed, cast))


def _common_type(name: str, pieces: list[Piece], cast: str | None) -> tuple[Element, str]:
    types = [_after_cast(piece, cast) for piece in pieces]
    for piece, found in zip(pieces, types, strict=True):
        if found != types[0]:
            cause = (
                f"{name!r} is {type_name(*types[0])} in {pieces[0].node.place}, "
                f"but {type_name(*found)} in {piece.node.place}"
            )
            kinds = {(element, np.dtype(dtype).kind in "mM") for element, dtype in types}
            if len(kinds) > 1 or kinds.pop()[1]:
                raise Refused(f"{cause}. No cast joins these: leave it out with --exclude, or convert them apart.")
            dtypes = {np.dtype(dtype) for _, dtype in types}
            joined = np.result_type(*dtypes)
            would_round = joined.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes)  # uint64 and signed
            raise Misfit(cause, "int64" if would_round else joined.name)
    return types[0]


def _after_cast(piece: Piece, cast: str | None) -> tuple[Element, str]:
    leaf = piece.node.leaf
    if cast is None:
        return leaf.element, leaf.dtype
    if cast in ("bytes", "str"):
        if _is_stringlike(leaf):
            return "bytes" if cast == "bytes" else "text", "|u1"
    elif leaf.element in ("number", "sequence") and (np.dtype(leaf.dtype).kind not in "mM" or cast == "int64"):
        return leaf.element, np.dtype(cast).str
    raise Refused(
        f"{piece.node.place}: {type_name(leaf.element, leaf.dtype)} cannot be cast to {cast}. "
        "Leave the cast out, and convert the value in a `transform`."
    )


def _is_stringlike(leaf: Leaf) -> bool:
    return leaf.element != "number" and leaf.dtype == "|u1"


def _common_shape(name: str, pieces: list[Piece], ragged: bool) -> tuple[int | None, ...]:
    first = pieces[0]
    shape: list[int | None] = list(first.view.shape)
    for piece in pieces:
        if piece.view.shape == first.view.shape:
            continue
        if not ragged or len(piece.view.shape) != len(shape):
            cause = (
                f"a sample of {name!r} has the shape {format_shape(first.view.shape)} in {first.node.place}, "
                f"but {format_shape(piece.view.shape)} in {piece.node.place}"
            )
            if len(piece.view.shape) == len(shape):
                raise Misfit(cause)
            raise Refused(f"{cause}. The number of axes must agree: leave it out, or convert them apart.")
        shape = [size if size == other else None for size, other in zip(shape, piece.view.shape, strict=True)]
    return tuple(shape)


def _common_enum(name: str, pieces: list[Piece], cast: str | None) -> dict[str, int] | None:
    names: dict[str, int] = {}
    for piece in pieces:
        known = {*names.items(), *(piece.node.leaf.enum or ())}
        names |= piece.node.leaf.enum or ()
        if len(known) > len({*names.values()}):
            if cast:
                return None
            raise Refused(
                f"the enum {name!r} numbers its names one way in {pieces[0].node.place}, and another way in "
                f"{piece.node.place}. Convert them apart; or keep the bare numbers with a cast such as :int64."
            )
    return names or None


def common_attrs(documents: Iterable[str | None]) -> dict[str, Any]:
    """The attributes that all these JSON objects agree on."""
    common: dict[str, Any] | None = None
    previous = None
    for document in documents:
        if not document or common == {}:
            return {}
        if document != previous:
            previous, attrs = document, json.loads(document)
            agreed = attrs if common is None else common
            common = {key: value for key, value in agreed.items() if key in attrs and repr(attrs[key]) == repr(value)}
    return common or {}
