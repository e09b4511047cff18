"""Reads rows of one column, whichever shards they lie in."""

import os
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.format.arrays import open_array
from h5convert.format.base import ShardFile, StoredArray
from h5convert.format.columns import unpack
from h5convert.format.files import Files
from h5convert.format.manifest import Column


class ColumnReader:
    """Rows of a dense column come as an array, all others as a list. Callers check the bounds."""

    def __init__(self, column: Column, path: str, files: Files) -> None:
        self.column, self._path, self._files = column, path, files
        self._parts: dict[int, dict[str, StoredArray]] = {}
        self._starts = np.cumsum([0, *(shard["rows"] for shard in column.shards)])
        self._dense = self._open("values", range(len(column.shards))) if column.encoding.dense else None

    def _open(self, part: str, numbers: range) -> StoredArray:
        records = [self.column.shards[number]["files"][part] for number in numbers]
        shards = [
            ShardFile(os.path.join(self._path, self.column.path(part, number)), record["rows"], record["bytes"])
            for number, record in zip(numbers, records, strict=True)
        ]
        return open_array(self.column.encoding.parts[part], shards, self._files)

    def read(self, start: int, stop: int) -> Array | list[Any]:
        return self._dense.read(start, stop) if self._dense else self.take(np.arange(start, stop))

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        if self._dense:
            return self._dense.take(rows, allocate)
        values: list[Any] = [None] * len(rows)
        numbers = self._starts.searchsorted(rows, "right") - 1
        for number in set(numbers.tolist()):
            if number not in self._parts:
                shard = range(number, number + 1)
                self._parts[number] = {part: self._open(part, shard) for part in self.column.encoding.parts}
            places = np.flatnonzero(numbers == number)
            found = unpack(self.column.encoding, self._parts[number], rows[places] - self._starts[number])
            for place, value in zip(places.tolist(), found, strict=True):
                values[place] = value
        return values
