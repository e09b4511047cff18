"""Reads a box in bands along one axis, cut along the source's chunks so that each is decoded once."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Box, cells, on_grid, with_axis
from h5convert.model.catalog import Node
from h5convert.storage.scratch import Scratch

Tile = tuple[slice, ...]
"""Positions in a band."""


class Band(NamedTuple):
    box: Box
    values: Array


def bands(reader: Reader, node: Node, box: Box, axis: int, cost: int, scratch: str | None) -> Iterator[Band]:
    """`cost` is the memory that one index of the axis takes. What memory cannot hold passes through `scratch`."""
    indices = box[axis]
    chunks = node.placement.chunks
    chunk = chunks[axis] if axis < len(chunks) and node.leaf.width else 1
    # Across the grain of a contiguous dataset every band is another pass over it, so few are best.
    is_across = not chunks and cells(box[:axis]) > 1
    size = reader.largest_block if is_across else reader.best_block
    whole_chunks = max(1, size // cost * abs(indices.step) // chunk)
    most_rows = max(1, reader.largest_block // cost)
    for first, last in on_grid(indices, whole_chunks * chunk):
        band = with_axis(box, axis, indices[first:last])
        tiles = _tiles(node, band, axis, reader.largest_block) if last - first > 2 * most_rows else []
        if len(tiles) > 1:
            yield from _through_scratch(reader, node, band, axis, tiles, most_rows, scratch)
        else:
            yield Band(band, reader.read(node, band))


def _tiles(node: Node, band: Box, axis: int, size: int) -> list[Tile]:
    """A band cut across its other axes into groups of whole chunks of about this size."""
    chunks = node.placement.chunks
    steps = [*chunks, *node.shape[len(chunks) :]]
    room = max(1, size // max(1, math.prod(chunks) * node.placement.itemsize))  # in chunks
    for other in reversed(range(len(chunks))):
        if other != axis:
            taken = max(1, min(room, math.ceil(node.shape[other] / chunks[other])))
            steps[other] *= taken
            room //= taken
    cuts = [[slice(*cut) for cut in on_grid(indices, step)] for indices, step in zip(band, steps, strict=True)]
    cuts[axis] = [slice(None)]
    return list(itertools.product(*cuts))


class _StoredTile(NamedTuple):
    """A tile in the scratch file, with the sample axis first."""

    offset: int
    row_shape: tuple[int, ...]
    target: Tile  # its place in a block of rows


def _through_scratch(
    reader: Reader, node: Node, band: Box, axis: int, tiles: list[Tile], most_rows: int, folder: str | None
) -> Iterator[Band]:
    """Decode a band that is too large for memory tile by tile, and then gather its rows from the tiles."""
    with Scratch(folder) as scratch:
        stored = []
        for tile in tiles:
            values = reader.read(node, tuple(indices[cut] for indices, cut in zip(band, tile, strict=True)))
            values = np.moveaxis(values, axis, 0)
            target = (slice(None), *tile[:axis], *tile[axis + 1 :])
            stored.append(_StoredTile(scratch.append(values), values.shape[1:], target))
            dtype = values.dtype
            del values  # so that its memory serves the next
        row_shape = tuple(map(len, band[:axis] + band[axis + 1 :]))
        for first in range(0, len(band[axis]), most_rows):
            indices = band[axis][first : first + most_rows]
            block = np.empty((len(indices), *row_shape), dtype)
            for each in stored:
                row = math.prod(each.row_shape)
                flat = scratch.read(each.offset, first * row, (first + len(indices)) * row, dtype)
                block[each.target] = flat.reshape(-1, *each.row_shape)
            yield Band(with_axis(band, axis, indices), np.moveaxis(block, 0, axis))
            del block
