"""Rows that are numbers of one shape, stored as they are."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.format.codecs import UNCOMPRESSED
from h5convert.format.encoding import Encoding
from h5convert.format.kinds.base import Block, ColumnFiles, Kind, PartRows, ShardSoFar
from h5convert.format.shards import ArraySpec


class Dense(Kind):
    """The shards are consecutive stretches of one array, which numpy or any Zarr library can read."""

    is_one_array = True

    def __init__(self, encoding: Encoding, files: ColumnFiles | None = None) -> None:
        super().__init__(encoding, files)
        self.rows_lie_in_place = encoding.codec in (None, UNCOMPRESSED)

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.uniform

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        return {"values": self._part(self.dtype, self.encoding.fixed_shape)}

    def waste(self, extents: Array, box: Sequence[int]) -> tuple[float, str]:
        return 1 if self.rows_lie_in_place else math.prod(extents) / math.prod(box), "samples"

    def part_rows(self, part: str, rows: int) -> int:
        return rows

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        assert isinstance(block, np.ndarray)
        yield "values", block

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        return self.arrays["values"].take(rows, allocate)

    def read(self, start: int, stop: int) -> Array:
        return self.arrays["values"].read(start, stop)

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        self.arrays["values"].read_boxes(rows, self.shapes(rows), corners, outs)

    def prefetch(self, rows: Indices) -> None:
        self.arrays["values"].prefetch(rows, np.ones_like(rows))
