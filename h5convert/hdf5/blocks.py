"""Streams a piece as blocks of rows, cut along the source's chunks so that each is decoded once."""

import itertools
import math
import tempfile
from collections.abc import Iterator

import numpy as np

from h5convert.common.memory import Array, as_bytes
from h5convert.hdf5.casts import cast
from h5convert.hdf5.read import Reader
from h5convert.model.boxes import Box, Piece, cells, on_grid, with_axis
from h5convert.model.catalog import Node

_PYTHON_OBJECT = 120  # what a string or a sequence costs beyond its values


def blocks(
    reader: Reader, piece: Piece, dtype: str, start: int = 0, stop: int | None = None, scratch: str | None = None
) -> Iterator[Array]:
    """Rows `start` to `stop` of a piece, cast to `dtype`. What memory cannot hold passes through `scratch`."""
    node, view, _ = piece
    if view.axis is None:
        yield cast(reader.read(node, view.box), dtype, node, view.box, 0).reshape(1, *view.shape)
        return
    stop = view.rows if stop is None else stop
    if start >= stop:
        return
    axis, row = view.axis, start - start % view.fold
    cost = _cost(piece, dtype)
    box = view.cut(start // view.fold, -(-stop // view.fold)).box
    for part, values in _bands(reader, node, box, axis, cost, scratch):
        values = cast(values, dtype, node, part, axis)
        rows = len(part[axis]) * view.fold
        block = (np.moveaxis(values, axis, 0) if axis else values).reshape(rows, *view.shape)
        yield block[max(start - row, 0) : stop - row]
        row += rows
        del values, block  # so that their memory serves the next


def _cost(piece: Piece, dtype: str) -> int:
    """The bytes that one index of the sample axis takes in memory."""
    node, view, measured = piece
    elements = math.prod(view.shape) * view.fold
    if node.leaf.element != "number":
        values = elements * node.leaf.width if measured is None else measured * view.fold // view.rows
        return max(1, values + elements * _PYTHON_OBJECT)
    record = node.placement.itemsize // max(1, math.prod(node.leaf.shape))
    return max(1, elements * max(record, node.leaf.width, np.dtype(dtype).itemsize))


def _bands(
    reader: Reader, node: Node, box: Box, axis: int, cost: int, scratch: str | None
) -> Iterator[tuple[Box, Array]]:
    indices, chunks = box[axis], node.placement.chunks
    chunk = chunks[axis] if axis < len(chunks) and node.leaf.width else 1
    # Across the grain of a contiguous dataset every block is another pass over it, so few are best.
    size = reader.largest_block if not chunks and cells(box[:axis]) > 1 else reader.best_block
    step = max(1, size // cost * abs(indices.step) // chunk) * chunk
    for first, last in on_grid(indices, step):
        band = with_axis(box, axis, indices[first:last])
        rows = max(1, reader.largest_block // cost)
        tiles = _tiles(node, band, axis, reader.largest_block) if last - first > 2 * rows else []
        if len(tiles) > 1:
            yield from _through_scratch(reader, node, band, axis, tiles, rows, scratch)
        else:
            yield band, reader.read(node, band)


def _tiles(node: Node, band: Box, axis: int, size: int) -> list[tuple[slice, ...]]:
    """A band cut across its other axes into groups of whole chunks of about this size."""
    steps = [*node.placement.chunks, *node.shape[len(node.placement.chunks) :]]
    room = max(1, size // (math.prod(node.placement.chunks) * node.placement.itemsize))
    for other in reversed(range(len(node.placement.chunks))):
        if other != axis:
            factor = max(1, min(room, -(-node.shape[other] // steps[other])))
            steps[other], room = steps[other] * factor, room // factor
    cuts = [[slice(*cut) for cut in on_grid(indices, step)] for indices, step in zip(band, steps, strict=True)]
    cuts[axis] = [slice(None)]
    return list(itertools.product(*cuts))


def _through_scratch(
    reader: Reader, node: Node, band: Box, axis: int, tiles: list[tuple[slice, ...]], rows: int, scratch: str | None
) -> Iterator[tuple[Box, Array]]:
    """Decode a band that is too large for memory tile by tile, and then gather its rows from the tiles."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        placed = []
        for tile in tiles:
            values = reader.read(node, tuple(indices[cut] for indices, cut in zip(band, tile, strict=True)))
            values = np.ascontiguousarray(np.moveaxis(values, axis, 0))
            placed.append((file.tell(), values.shape[1:], (slice(None), *tile[:axis], *tile[axis + 1 :])))
            file.write(as_bytes(values))
            dtype = values.dtype
            del values
        for first in range(0, len(band[axis]), rows):
            indices = band[axis][first : first + rows]
            block = np.empty((len(indices), *map(len, band[:axis] + band[axis + 1 :])), dtype)
            for offset, shape, target in placed:
                row_bytes = math.prod(shape) * dtype.itemsize
                file.seek(offset + first * row_bytes)
                block[target] = np.frombuffer(file.read(len(indices) * row_bytes), dtype).reshape(-1, *shape)
            yield with_axis(band, axis, indices), np.moveaxis(block, 0, axis)
            del block
