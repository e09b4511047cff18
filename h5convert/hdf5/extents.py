"""Which bytes of its file a box needs. The answers only guide fetching, so a rough one costs time and never a value."""

import itertools
import math

import numpy as np

from h5convert.common.memory import Array
from h5convert.hdf5 import geometry
from h5convert.hdf5.chunk_index import grid_of
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node
from h5convert.storage import ranges

Extents = list[tuple[int, int]]
"""Offsets and sizes. There may be thousands, so they are plain tuples."""


def cost(node: Node, box: Box) -> int:
    """About how many bytes have to be fetched. Values of variable length lie elsewhere, and do not count."""
    chunks = node.placement.chunks
    if chunks:
        typical = node.stored // max(1, math.prod(grid_of(node.shape, chunks)))
        # Each chunk also takes some memory in the list of extents.
        return geometry.count_chunks(box, chunks) * max(typical, 256)
    split_axes, run = _runs(node, box)
    return math.prod(map(len, box[:split_axes])) * max(run, ranges.PAGE)


def of_chunks(index: Array, chunks: tuple[int, ...], box: Box) -> Extents:
    entries = index[np.ix_(*map(geometry.chunk_numbers, box, chunks))].ravel()
    return list(zip(entries["address"].tolist(), entries["size"].tolist(), strict=True))


def of_contiguous(node: Node, address: int, box: Box) -> Extents:
    span = geometry.span_of(node.shape[: len(box)], box)
    itemsize = node.placement.itemsize
    if span.is_dense:
        return [(address + span.start * itemsize, math.prod(span.shape) * itemsize)]
    split_axes, run = _runs(node, box)
    strides = _strides(node, box)
    first_of_the_rest = [indices[0] for indices in box[split_axes:]]
    extents = []
    for leading in itertools.product(*box[:split_axes]):
        offset = sum(index * stride for index, stride in zip((*leading, *first_of_the_rest), strides, strict=True))
        extents.append((address + offset, run))
    return extents


def _strides(node: Node, box: Box) -> list[int]:
    """The bytes from one index to the next, on each axis of a contiguous dataset."""
    shape = node.shape[: len(box)]
    return [math.prod(shape[axis + 1 :]) * node.placement.itemsize for axis in range(len(shape))]


def _runs(node: Node, box: Box) -> tuple[int, int]:
    """A box in a contiguous dataset as runs of bytes: the number of leading axes that part them, and the size of one.

    An axis parts them if its indices lie further apart than a gap that would be fetched anyway.
    """
    span = geometry.span_of(node.shape[: len(box)], box)
    if span.is_dense:
        return 0, math.prod(span.shape) * node.placement.itemsize
    strides = _strides(node, box)
    run = node.placement.itemsize
    for axis in reversed(range(len(box))):
        indices = box[axis]
        if len(indices) > 1 and indices.step * strides[axis] - run > ranges.PAGE:
            return axis + 1, run
        run += (indices[-1] - indices[0]) * strides[axis]
    return 0, run
