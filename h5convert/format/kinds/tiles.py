"""Large arrays cut into tiles, so that a patch decodes little more than itself.

The tiles of a row follow one another in C order, each as one Zarr chunk. Those on an edge are filled up with zeros.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import ceil_divide
from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.format.arrays import StoredArray
from h5convert.format.encoding import Encoding, type_name
from h5convert.format.kinds.base import INDEX, Block, ColumnFiles, Kind, PartRows, ShardSoFar, same_bits
from h5convert.format.kinds.ragged import Indexed, RowElements
from h5convert.format.shards import ArraySpec
from h5convert.limits import LIMITS

Slab = tuple[slice, ...]
"""A box of an array that consists of whole tiles which follow one another."""

_MOST_CHANNELS = 16  # values on the axes before a tile's, if each tile is to hold them all
_COLOURS = (1, 2, 3, 4)
_MOST_TILES = 1 << 22  # of a sample. Their index takes 16 bytes for each


class LargeRow(NamedTuple):
    """Stands in for an array that is read one slab at a time, because memory may not hold all of it."""

    shape: tuple[int, ...]
    read: Callable[[Slab], Array]
    slab_bytes: int


def grid_of(shape: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    """Return the number of tiles along each axis."""
    return tuple(map(ceil_divide, shape, tile))


def slabs(shape: Sequence[int], tile: Sequence[int], most_values: int) -> Iterator[Slab]:
    """Cut an array into slabs of at most `most_values` values or of one tile, in the order of its tiles."""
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
    """Yield each slab of a row with its values. A row that is in memory is one slab."""
    if isinstance(row, LargeRow):
        yield from ((slab, row.read(slab)) for slab in slabs(row.shape, tile, row.slab_bytes // itemsize))
    else:
        yield tuple(slice(0, size) for size in row.shape), row


class Tiled(Indexed):
    """The part `values` has a tile in each row. If the rows differ in shape, `index` has the first tile of each."""

    feature = "tiles"

    def __init__(self, encoding: Encoding, files: ColumnFiles | None = None) -> None:
        super().__init__(encoding, files)
        assert encoding.tile
        self._tile = encoding.tile
        self.is_one_array = encoding.uniform

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.tile is not None

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        encoding = self.encoding
        values = ArraySpec(encoding.format, encoding.codec, self.dtype, self._tile, 1, None)
        if not encoding.uniform:
            return {"values": values, "index": self._part(INDEX, (1 + len(encoding.shape),))}
        tiles_in_a_row = math.prod(grid_of(encoding.fixed_shape, self._tile))
        return {"values": replace(values, shard_rows=(encoding.shard_rows or 0) * tiles_in_a_row)}

    def _counts(self, shapes: Indices) -> Array:
        return super()._counts(-(-shapes // self._tile))

    def summary(self) -> dict[str, Any]:
        return {"tile": list(self._tile)}

    @property
    def slab_unit(self) -> tuple[int, ...]:
        return self._tile

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        assert isinstance(block, np.ndarray)
        if not self.encoding.uniform:
            yield "index", self._next_index(np.array([row.shape for row in block], np.int64), shard)
        if block.dtype != object:  # all rows at once, as an array whose tiles are one row thick
            yield from (("values", tiles[:, 0]) for tiles in _cut(block, (1, *self._tile)))
            return
        for row in block:
            for _, values in in_slabs(row, self._tile, self.dtype.itemsize):
                yield from (("values", tiles) for tiles in _cut(values, self._tile))
                del values  # so that its memory serves the next slab

    @cached_property
    def arrays(self) -> dict[str, StoredArray]:
        _, shards, opener, _ = self.files
        return {
            part: StoredArray(spec, [each[part] for each in shards], opener, of_tiles=part == "values")
            for part, spec in self.parts.items()
        }

    def elements(self, rows: Indices) -> RowElements:
        if self.encoding.uniform:
            shards, within = self._shards_of(rows)
            count = math.prod(grid_of(self.encoding.fixed_shape, self._tile))
            return RowElements(shards, within * count, np.full(len(rows), count), Kind.shapes(self, rows))
        elements = super().elements(rows)
        self._verify("index", elements.shards)  # nothing else says where in its last tiles a row ends
        return elements

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        elements = self.elements(rows)
        self.arrays["values"].read_boxes(self._value_runs(elements).firsts, elements.shapes, corners, outs)

    def _read_slab(self, row: int, slab: Slab) -> Array:
        out = np.empty([along.stop - along.start for along in slab], self.dtype)
        self.fill(np.array([row]), np.array([[along.start for along in slab]]), [out])
        return out

    def value_blocks(self, rows: Indices, axis: int | None) -> Iterator[Array]:
        # In slabs, since memory may not hold a row.
        for row, shape in zip(rows.tolist(), self.shapes(rows).tolist(), strict=True):
            unit = [shape[each] if each == axis else length for each, length in enumerate(self._tile)]
            yield from (self._read_slab(row, slab)[None] for slab in slabs(shape, unit, 8 * LIMITS.summed_values))

    def holds(self, rows: Indices, block: Block) -> bool:
        assert isinstance(block, np.ndarray)
        if self.shapes(rows).tolist() != [list(row.shape) for row in block]:
            return False
        return all(
            same_bits(self._read_slab(row, slab), values)
            for row, expected in zip(rows.tolist(), block, strict=True)
            for slab, values in in_slabs(expected, self._tile, self.dtype.itemsize)
        )


def _cut(array: Array, tile: Sequence[int]) -> Iterator[Array]:
    """Yield the tiles of an array in order, some at a time along a new first axis."""
    rank = len(tile)
    for slab in slabs(array.shape, tile, LIMITS.block_bytes // array.itemsize):
        values = array[slab]
        grid = grid_of(values.shape, tile)
        missing = [(0, tiles * length - size) for tiles, length, size in zip(grid, tile, values.shape, strict=True)]
        if any(after for _, after in missing):
            values = np.pad(values, missing)
        paired = values.reshape([length for pair in zip(grid, tile, strict=True) for length in pair])
        yield paired.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(-1, *tile)


def as_tiles(encoding: Encoding, given: tuple[int, ...], asked: str) -> Encoding:
    """Return an encoding that cuts rows into tiles, whose last axes have the `given` lengths.

    A few channels before the given axes stay together in each tile. More than that are cut apart.
    """
    shape = encoding.shape
    if encoding.element != "number" or encoding.image or 0 in shape:
        kind = "an image" if encoding.image else f"{type_name(encoding.element, encoding.dtype)} {format_shape(shape)}"
        raise Refused(f"{asked}: only arrays of numbers can be cut into tiles, and a sample is {kind}. Leave it out.")
    if len(given) > len(shape):
        raise Refused(
            f"{asked} has {len(given)} lengths, and a sample has the shape {format_shape(shape)}. Give one for each of "
            "its last axes. If a sample is the whole dataset, and not one row of it, add --sample segment."
        )
    ends_in_colours = len(shape) > 2 and shape[-1] in _COLOURS and shape[-2] not in _COLOURS
    if ends_in_colours and len(given) == len(shape) - 1 and given[-1] >= _MOST_CHANNELS:
        lengths_meant = ",".join(map(str, (*given, shape[-1])))
        raise Refused(
            f"{asked} gives lengths for the last axes of {format_shape(shape)}, and the very last looks like channels. "
            f"Give a length for that too: {lengths_meant}."
        )
    before = shape[: -len(given)]
    are_channels = None not in before and math.prod(filter(None, before)) <= _MOST_CHANNELS
    lengths = (*((length or 1) if are_channels else 1 for length in before), *given)
    tile = tuple(min(length, size or length) for length, size in zip(lengths, shape, strict=True))
    if math.prod(filter(None, shape)) > _MOST_TILES * math.prod(tile):
        raise Refused(
            f"{asked} cuts a sample into more than {_MOST_TILES:,} tiles. Give larger ones, such as 32,32,32."
        )
    return replace(encoding, tile=tile)
