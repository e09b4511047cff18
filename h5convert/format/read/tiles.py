"""Puts the rows of a tiled column together, from the tiles that a box touches and no others."""

import math
from collections.abc import Iterator, Mapping, Sequence

from h5convert.common.memory import Array, Buffers, Indices
from h5convert.format import tiles
from h5convert.format.base import ByteRanges
from h5convert.format.columns import Encoding
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.decoded import Decoder, same_shapes
from h5convert.format.read.locator import Locator

_buffers = Buffers(4)


class TileDecoder(Decoder):
    def __init__(self, encoding: Encoding, shard_rows: Sequence[int], parts: Mapping[str, ChunkReader]) -> None:
        assert encoding.tile
        self._encoding = encoding
        self._tile = encoding.tile
        self._values = parts["values"]
        self._locator = Locator(encoding, shard_rows, parts)

    def shapes(self, rows: Indices) -> Indices:
        return self._locate(rows)[1]

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        firsts, shapes = self._locate(rows)
        for first, shape, corner, out in zip(firsts.tolist(), shapes.tolist(), corners.tolist(), outs, strict=True):
            grid = tiles.grid_of(shape, self._tile)
            for touched in tiles.touched(corner, out, self._tile):
                numbers = first + tiles.numbers_in(grid, touched.tiles)
                decoded = self._values.take(numbers.reshape(-1), _buffers)
                tiles.paste(decoded.reshape(*numbers.shape, *self._tile), touched.corner, touched.out)

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        firsts, shapes = self._locate(rows)
        return self._values.ranges(firsts, (-(-shapes // self._tile)).prod(axis=1))

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """The first tile and the shape of each row."""
        if self._encoding.uniform:
            shape = self._encoding.fixed_shape
            return rows * math.prod(tiles.grid_of(shape, self._tile)), same_shapes(shape, len(rows))
        elements = self._locator.elements(rows)
        return self._values.starts[elements.shards] + elements.firsts, elements.shapes
