"""Reads the flags or offsets that mark episodes inside a root's arrays."""

from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.hdf5.blocks import blocks
from h5convert.hdf5.read import Reader
from h5convert.model.boxes import Piece, crop
from h5convert.model.catalog import Episodes, Node
from h5convert.model.syntax import FieldSpec


def read_episodes(kind: str, marks: Sequence[tuple[FieldSpec, list[Node]]], axis: int) -> Episodes:
    pieces = [_piece(spec, nodes, axis if kind == "ends" else 0) for spec, nodes in marks]
    return _from_flags(pieces) if kind == "ends" else _from_offsets(kind, pieces[0])


def _piece(spec: FieldSpec, nodes: list[Node], axis: int) -> Piece:
    node = nodes[0]
    if len(nodes) > 1 or node.leaf.element != "number" or np.dtype(node.leaf.dtype).kind not in "biuf":
        raise Refused(f"{node.place}: --segments needs one dataset of numbers here.")
    try:
        cropped = crop(node.shape, spec.crop)
    except IndexError as error:
        raise Refused(f"{node.place}: {spec.text!r} does not fit its shape: {error}.") from None
    if (along := cropped.sample_axis(axis)) is None:
        raise Refused(f"{node.place}: --segments needs an array, and this has the shape {format_shape(node.shape)}.")
    return Piece(node, cropped.along(along))


def _values(piece: Piece, dtype: str) -> Iterator[Array]:
    with Reader() as reader:
        yield from blocks(reader, piece, dtype)


def _from_flags(pieces: list[Piece]) -> Episodes:
    rows, ends = pieces[0].view.rows, []
    for piece in pieces:
        if piece.view.rows != rows or np.prod(piece.view.shape) != 1:
            raise Refused(
                f"{piece.node.place}: --segments ends: needs one flag for each of the {rows:,} rows, "
                f"and this has the shape {format_shape(piece.node.shape)}."
            )
        done = 0
        for block in _values(piece, piece.node.leaf.dtype):
            if (block != block).any():
                raise Refused(f"{piece.node.place}: a flag is NaN, which neither ends an episode nor continues it.")
            ends.append(np.flatnonzero(block) + done + 1)
            done += len(block)
    cuts = np.unique(np.concatenate([[0, rows], *ends]))  # an unfinished tail counts
    return Episodes(np.stack([cuts[:-1], cuts[1:]], axis=1), rows, pieces[0].node.place)


def _from_offsets(kind: str, piece: Piece) -> Episodes:
    place, shape = piece.node.place, piece.view.shape
    if shape not in ((), (1,)) and (kind, shape) != ("offsets", (2,)):
        needs = "E+1 boundaries or (E, 2) ranges" if kind == "offsets" else "one number for each episode"
        raise Refused(
            f"{place}: --segments {kind}: needs {needs}, and this has the shape {format_shape(piece.node.shape)}."
        )
    start = np.zeros(int(kind != "offsets"), np.int64)
    flat = np.concatenate([start, *(block.reshape(-1) for block in _values(piece, "<i8"))])
    flat = np.cumsum(flat) if kind == "lengths" else flat
    if (wrong := np.flatnonzero(np.diff(flat, prepend=0) < 0)).size:
        at = int(wrong[0])
        fault = "is negative" if flat[at] < 0 else f"comes after {flat[at - 1]:,}"
        raise Refused(
            f"{place}: the offset {flat[at]:,} in row {at // 2 if shape == (2,) else at:,} {fault}. "
            "Offsets must not decrease, and episodes must not overlap."
        )
    bounds = flat.reshape(-1, 2) if shape == (2,) else np.stack([flat[:-1], flat[1:]], axis=1)
    return Episodes(bounds, None, place)
