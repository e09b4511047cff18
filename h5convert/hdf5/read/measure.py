"""Reads what planning has to know about values: the sizes of variable-length rows, and which arrays are equal."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.format.kinds.base import INDEX
from h5convert.format.kinds.ragged import flatten
from h5convert.format.sparse import index_dtype
from h5convert.hdf5.read.blocks import array_blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.read.sparse import entries_in_rows
from h5convert.limits import LIMITS
from h5convert.model.boxes import Piece, as_rows, crop
from h5convert.model.catalog import Node
from h5convert.model.structures import SparseMatrix

_SAMPLED_ROWS = 32
_SAMPLED_ACROSS = 4  # on each other axis


class _Mark(NamedTuple):
    """A place between two indices of the sample axis."""

    indices: int  # before it
    nbytes: int  # of their values


def typical_width(node: Node) -> int:
    """Return the mean size in bytes of the first few elements of a variable-length dataset."""
    whole = crop(node.shape).box
    box = tuple(indices[: _SAMPLED_ACROSS if axis else _SAMPLED_ROWS] for axis, indices in enumerate(whole))
    with Reader() as reader:
        return max(1, int(reader.lengths(node, box).mean() * np.dtype(node.leaf.dtype).itemsize))


def measured_pieces(reader: Reader, piece: Piece, dtype: str, grain: int) -> list[Piece]:
    """Cut a piece of variable-length rows into pieces of about `grain` bytes as `dtype`, and record the size of
    each.
    """
    node, view, _ = piece
    itemsize = np.dtype(dtype).itemsize
    if not node.needs_measuring:
        return [piece]
    if view.axis is None:
        return [Piece(node, view, int(reader.lengths(node, view.box).sum()) * itemsize)]
    if isinstance(node.structure, SparseMatrix):
        if view.axis != node.structure.compressed or view.box[view.axis].step < 0:
            return [piece]  # counting would take a pass of its own, and each part another
        entry_bytes = itemsize + index_dtype(view.shape[0]).itemsize
        share = view.shape[0] / max(1, node.shape[1 - view.axis])  # of the columns
        sizes = ((entries * share).astype(np.int64) * entry_bytes for entries in entries_in_rows(reader, piece))
        marks = _marks(sizes, INDEX.itemsize, grain)
    else:
        offsets = INDEX.itemsize * math.prod(view.shape) * view.fold
        marks = _marks((lengths * itemsize for lengths in _row_lengths(reader, piece, itemsize)), offsets, grain)
    if len(marks) == 2:
        return [Piece(node, view, marks[1].nbytes)]
    return [Piece(node, view.cut(a.indices, b.indices), b.nbytes - a.nbytes) for a, b in pairwise(marks)]


def _marks(sizes: Iterable[Indices], overhead: int, grain: int) -> list[_Mark]:
    """Return the start, the end, and each place where the running total of sizes passes a multiple of `grain`."""
    marks = [_Mark(0, 0)]
    indices = 0
    total = 0
    for block in sizes:
        gross = block + overhead
        ends = total + np.cumsum(gross)
        for at in np.flatnonzero(ends // grain > (ends - gross) // grain).tolist():
            before = indices + at + 1
            marks.append(_Mark(before, int(ends[at]) - overhead * before))
        indices += len(block)
        total = int(ends[-1])
    if marks[-1].indices < indices:
        marks.append(_Mark(indices, total - overhead * indices))
    return marks


def _row_lengths(reader: Reader, piece: Piece, itemsize: int) -> Iterator[Indices]:
    """Yield, in blocks, the total length of the elements at each index of the sample axis."""
    node, view, _ = piece
    assert view.axis is not None
    others = tuple(axis for axis in range(len(view.box)) if axis != view.axis)
    reads_values = not reader.has_lengths(node)
    elements = LIMITS.unmeasured_elements if reads_values else LIMITS.block_rows
    most = max(1, elements // max(1, math.prod(view.shape) * view.fold))
    step = 1 if reads_values else most
    start = 0
    while start < len(view.box[view.axis]):
        lengths = reader.lengths(node, view.cut(start, start + step).box).sum(others, np.int64)
        yield lengths
        start += step
        if reads_values:  # so feel the way to a safe block
            fitting = LIMITS.block_bytes // (int(lengths.max()) * itemsize + 1)
            step = max(1, min(4 * step, most, fitting))


def content_digest(reader: Reader, node: Node, head_only: bool) -> str:
    """Return a hash of an array's values, or with `head_only` of its first rows."""
    piece = as_rows(node)
    if head_only and node.shape:
        rows = max(1, LIMITS.head_bytes * node.shape[0] // max(1, node.nbytes))
        piece = piece._replace(view=piece.view.cut(0, rows))
    values = Hasher()
    sizes = Hasher()
    for part in measured_pieces(reader, piece, node.leaf.dtype, LIMITS.block_bytes):
        for block in array_blocks(reader, part, node.leaf.dtype):
            if block.dtype == object:
                block, lengths = _flat(block, node)
                sizes.update(as_bytes(lengths))
            values.update(as_bytes(np.ascontiguousarray(block)))
    return values.hexdigest() + sizes.hexdigest()


def _flat(block: Array, node: Node) -> tuple[Array, Indices]:
    """Return the values of an object array end to end, and the length or the shape of each element."""
    if node.leaf.element != "number":
        return flatten(block, np.dtype(node.leaf.dtype))
    return np.concatenate([row.reshape(-1) for row in block]), np.array([row.shape for row in block], np.int64)
