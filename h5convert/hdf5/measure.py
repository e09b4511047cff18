"""What planning has to know about values: how long variable-length ones are, and which arrays are equal."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Indices, as_bytes
from h5convert.format.columns import flatten
from h5convert.hdf5.blocks import blocks
from h5convert.hdf5.read import Reader
from h5convert.model.boxes import Piece, as_rows, crop
from h5convert.model.catalog import Node

_BLOCK = 4 << 20


def typical_width(node: Node) -> int:
    """The mean bytes of the first few elements of variable length."""
    box = tuple(indices[: 4 if axis else 32] for axis, indices in enumerate(crop(node.shape).box))
    with Reader() as reader:
        return max(1, int(reader.lengths(node, box).mean() * np.dtype(node.leaf.dtype).itemsize))


def measure(reader: Reader, piece: Piece, itemsize: int, grain: int) -> list[tuple[int, int]]:
    """A piece of variable-length elements as runs of about `grain` bytes: the indices and bytes of each."""
    node, view, _ = piece
    if view.axis is None:
        return [(1, int(reader.lengths(node, view.box).sum()) * itemsize)]
    offsets = 8 * math.prod(view.shape) * view.fold
    marks, indices, total = [(0, 0)], 0, 0
    for lengths in _row_lengths(reader, piece, itemsize):
        sizes = lengths * itemsize + offsets
        ends = total + np.cumsum(sizes)
        marks += [
            (indices + int(at) + 1, int(ends[at])) for at in np.flatnonzero(ends // grain > (ends - sizes) // grain)
        ]
        indices, total = indices + len(sizes), int(ends[-1])
    if marks[-1][0] < indices:
        marks.append((indices, total))
    return [(b[0] - a[0], b[1] - a[1] - offsets * (b[0] - a[0])) for a, b in pairwise(marks)]


def _row_lengths(reader: Reader, piece: Piece, itemsize: int) -> Iterator[Indices]:
    node, view, _ = piece
    assert view.axis is not None
    others = tuple(axis for axis in range(len(view.box)) if axis != view.axis)
    most = max(1, (1 << 16) // max(1, math.prod(view.shape) * view.fold))
    start, step = 0, most if reader.has_lengths(node) else 1
    while start < len(view.box[view.axis]):
        lengths = reader.lengths(node, view.cut(start, start + step).box).sum(others, np.int64)
        yield lengths
        start += step
        if not reader.has_lengths(node):  # the values were read, so feel the way to a safe block
            step = max(1, min(4 * step, most, _BLOCK // (int(lengths.max()) * itemsize + 1)))


def split(piece: Piece, runs: list[tuple[int, int]]) -> Iterator[Piece]:
    start = 0
    for indices, size in runs:
        view = piece.view if len(runs) == 1 else piece.view.cut(start, start + indices)
        yield Piece(piece.node, view, size)
        start += indices


def content_digest(reader: Reader, node: Node, head_only: bool) -> str:
    """A hash of an array's values, or of its first rows."""
    piece, values, lengths = as_rows(node), Hasher(), Hasher()
    if head_only and node.shape:
        piece = piece._replace(view=piece.view.cut(0, max(1, 4096 * node.shape[0] // max(1, node.nbytes))))
    dtype = np.dtype(node.leaf.dtype)
    parts = [piece] if node.leaf.width else split(piece, measure(reader, piece, dtype.itemsize, _BLOCK))
    for part in parts:
        for block in blocks(reader, part, node.leaf.dtype):
            if node.leaf.element != "number":
                block, sizes = flatten(block, dtype)
                lengths.update(as_bytes(sizes))
            values.update(as_bytes(np.ascontiguousarray(block)))
    return values.hexdigest() + lengths.hexdigest()
