"""Reads the flags or offsets that mark episodes inside a root's arrays."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.hdf5.read.blocks import array_blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Piece, crop
from h5convert.model.catalog import Episodes, Node
from h5convert.model.syntax import FieldSpec


def read_episodes(kind: str, marks: Sequence[tuple[FieldSpec, list[Node]]], axis: int) -> Episodes:
    """`marks` has each path of the rule, with what it names. Flags run along the sample axis."""
    if kind == "ends":
        return _from_flags([_piece(spec, nodes, axis) for spec, nodes in marks])
    spec, nodes = marks[0]
    return _from_offsets(kind, _piece(spec, nodes, 0))


def _piece(spec: FieldSpec, nodes: list[Node], axis: int) -> Piece:
    node = nodes[0]
    is_numeric = node.leaf.element == "number" and np.dtype(node.leaf.dtype).kind in "biuf"
    if len(nodes) > 1 or not is_numeric or node.entry_shape:
        raise Refused(f"{node.place}: --segments needs one dataset of numbers here.")
    try:
        cropped = crop(node.shape, spec.crop)
    except IndexError as error:
        raise Refused(f"{node.place}: {spec.text!r} does not fit its shape: {error}.") from None
    along = cropped.sample_axis(axis)
    if along is None:
        raise Refused(f"{node.place}: --segments needs an array, and this has the shape {format_shape(node.shape)}.")
    return Piece(node, cropped.along(along))


def _values(piece: Piece, dtype: str) -> Iterator[Array]:
    with Reader() as reader:
        yield from array_blocks(reader, piece, dtype)


def _between(edges: Indices) -> Indices:
    """A start and a stop for each stretch between two edges."""
    return np.stack([edges[:-1], edges[1:]], axis=1)


def _from_flags(pieces: list[Piece]) -> Episodes:
    rows = pieces[0].view.rows
    edges = [np.array([0, rows])]  # an unfinished tail counts
    for piece in pieces:
        if piece.view.rows != rows or math.prod(piece.view.shape) != 1:
            raise Refused(
                f"{piece.node.place}: --segments ends: needs one flag for each of the {rows:,} rows, "
                f"and this has the shape {format_shape(piece.node.shape)}."
            )
        done = 0
        for block in _values(piece, piece.node.leaf.dtype):
            if np.isnan(block).any():
                raise Refused(f"{piece.node.place}: a flag is NaN, which neither ends an episode nor continues it.")
            edges.append(np.flatnonzero(block) + done + 1)
            done += len(block)
    return Episodes(_between(np.unique(np.concatenate(edges))), rows, pieces[0].node.place)


def _from_offsets(kind: str, piece: Piece) -> Episodes:
    place = piece.node.place
    are_ranges = kind == "offsets" and piece.view.shape == (2,)
    if not are_ranges and piece.view.shape not in ((), (1,)):
        needs = "E+1 boundaries or (E, 2) ranges" if kind == "offsets" else "one number for each episode"
        raise Refused(
            f"{place}: --segments {kind}: needs {needs}, and this has the shape {format_shape(piece.node.shape)}."
        )
    start = np.array([] if kind == "offsets" else [0], np.int64)
    offsets = np.concatenate([start, *(block.reshape(-1) for block in _values(piece, "<i8"))])
    if kind == "lengths":
        offsets = np.cumsum(offsets)
    decreases = np.diff(offsets, prepend=0) < 0
    if decreases.any():
        at = int(decreases.argmax())
        row = at // 2 if are_ranges else at
        fault = "is negative" if offsets[at] < 0 else f"comes after {offsets[at - 1]:,}"
        raise Refused(
            f"{place}: the offset {offsets[at]:,} in row {row:,} {fault}. "
            "Offsets must not decrease, and episodes must not overlap."
        )
    return Episodes(offsets.reshape(-1, 2) if are_ranges else _between(offsets), None, place)
