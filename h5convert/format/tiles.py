"""Arrays cut into tiles of one shape. Tiles are numbered in C order, and those on an edge are filled up with zeros."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import ceil_divide
from h5convert.limits import LIMITS

Slab = tuple[slice, ...]
"""A box of an array whose tiles follow one another."""


class LargeRow(NamedTuple):
    """Stands for an array that is read a slab at a time, since memory may not hold it."""

    shape: tuple[int, ...]
    read: Callable[[Slab], Array]
    slab_bytes: int


def grid_of(shape: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    """The number of tiles along each axis."""
    return tuple(map(ceil_divide, shape, tile))


def slabs(shape: Sequence[int], tile: Sequence[int], most_values: int) -> Iterator[Slab]:
    """An array in the order of its tiles, as slabs of at most this size, or of one tile."""
    if not all(shape):
        return
    room = max(1, most_values // math.prod(tile))  # in tiles
    steps = list(tile)
    for axis, tiles in reversed(list(enumerate(grid_of(shape, tile)))):
        steps[axis] *= min(tiles, room)
        room = max(1, room // tiles)
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    yield from itertools.product(*cuts)


def in_slabs(row: Array | LargeRow, tile: Sequence[int], itemsize: int) -> Iterator[tuple[Slab, Array]]:
    """The values of a row, in parts that memory holds."""
    if isinstance(row, LargeRow):
        yield from ((slab, row.read(slab)) for slab in slabs(row.shape, tile, row.slab_bytes // itemsize))
    else:
        yield tuple(slice(0, size) for size in row.shape), row


def cut(array: Array, tile: Sequence[int]) -> Iterator[Array]:
    """Its tiles in order, some at a time along a new first axis."""
    rank = len(tile)
    for slab in slabs(array.shape, tile, LIMITS.block_bytes // array.itemsize):
        values = array[slab]
        grid = grid_of(values.shape, tile)
        missing = [(0, tiles * length - size) for tiles, length, size in zip(grid, tile, values.shape, strict=True)]
        if any(after for _, after in missing):
            values = np.pad(values, missing)
        paired = values.reshape([length for pair in zip(grid, tile, strict=True) for length in pair])
        yield paired.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(-1, *tile)


class Touched(NamedTuple):
    """Some of the tiles that a box touches, and the part of the box that lies in them."""

    tiles: list[range]  # along each axis of the grid
    corner: list[int]  # of that part, from the first of these tiles
    out: Array


def touched(corner: Sequence[int], out: Array, tile: Sequence[int]) -> Iterator[Touched]:
    """For a box at this corner that is to fill `out`. A large one comes in several parts."""
    if not out.size:
        return
    skips = [start % length for start, length in zip(corner, tile, strict=True)]
    reach = [skip + size for skip, size in zip(skips, out.shape, strict=True)]  # from the first tile's corner on
    for slab in slabs(reach, tile, LIMITS.block_bytes // out.itemsize):
        part = Touched([], [], out)
        place = []
        for along, start, skip, length in zip(slab, corner, skips, tile, strict=True):
            first = start // length
            part.tiles.append(range(first + along.start // length, first + ceil_divide(along.stop, length)))
            part.corner.append(max(skip - along.start, 0))
            place.append(slice(max(along.start - skip, 0), along.stop - skip))
        yield part._replace(out=out[tuple(place)])


def numbers_in(grid: Sequence[int], ranges: Sequence[range]) -> Indices:
    """The numbers of a box of tiles in their grid, in the shape of that box."""
    numbers = np.zeros((), np.int64)
    for length, along in zip(grid, ranges, strict=True):
        numbers = np.add.outer(numbers * length, np.arange(along.start, along.stop))
    return numbers


def paste(tiles: Array, corner: Sequence[int], out: Array) -> None:
    """Fill `out` from the box at this corner of some tiles. Their axes are those of their grid, and then a tile's.

    A copy for each tile would hold the GIL for longer than decoding takes. So this gathers the tiles' lines along the
    last axis, all in one call, and then cuts the ends off.
    """
    rank = out.ndim
    grid, tile = tiles.shape[:rank], tiles.shape[rank:]
    lines_in_tile = math.prod(tile[:-1])
    lines = np.arange(grid[-1]) * lines_in_tile
    for axis in reversed(range(rank - 1)):
        numbers, within = np.divmod(np.arange(corner[axis], corner[axis] + out.shape[axis]), tile[axis])
        steps = numbers * (math.prod(grid[axis + 1 :]) * lines_in_tile) + within * math.prod(tile[axis + 1 : -1])
        lines = np.add.outer(steps, lines)
    gathered = tiles.reshape(-1, tile[-1]).take(lines, axis=0, mode="clip")
    out[...] = gathered.reshape(*out.shape[:-1], -1)[..., corner[-1] : corner[-1] + out.shape[-1]]
