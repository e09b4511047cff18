"""What both formats share."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Allocator, Array, Indices, as_bytes
from h5convert.format.files import Files
from h5convert.storage.machine import disk_reads

ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Maps a function over items, in order, perhaps on several threads."""


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


@dataclass(frozen=True)
class ArraySpec:
    """A plain array, whose first axis is cut into shards."""

    format: str
    codec: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one row
    chunk_rows: int
    shard_rows: int | None  # None: the array is one shard, as long as it needs to be

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks_per_shard(self, rows: int) -> int:
        return -(-(self.shard_rows or max(rows, 1)) // self.chunk_rows)


class FileRecord(TypedDict):
    """A shard file, as the manifest lists it."""

    rows: int
    bytes: int
    xxh3: str


class ShardFile(NamedTuple):
    path: str
    rows: int
    size: int


class ShardWriter(ABC):
    """Writes one shard file from front to back."""

    def __init__(self, path: str, spec: ArraySpec) -> None:
        self.path, self.spec = path, spec
        self.rows = self.size = 0
        self._hasher = Hasher()
        self._file = io.BufferedWriter(io.FileIO(path, "xb"), 1 << 16)

    def append(self, block: Array) -> None:
        self.rows += len(block)
        if block.size:
            self._append(as_bytes(np.ascontiguousarray(block, self.spec.dtype)))

    def finish(self) -> FileRecord:
        """Complete the file, sync it and close it."""
        checksum = self._complete()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        return {"rows": self.rows, "bytes": self.size, "xxh3": checksum}

    def abandon(self) -> None:
        self._file.raw.close()  # not flushed: the disk may be full
        os.unlink(self.path)

    def _write(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        self._file.write(data)
        self.size += len(data)

    @abstractmethod
    def _append(self, data: memoryview) -> None: ...

    @abstractmethod
    def _complete(self) -> str:
        """Write what is left, and return the checksum of the file."""


class StoredArray(ABC):
    """Reads rows from the shards of one array. Callers check the bounds, and every result is a copy."""

    _PATIENCE = 4  # reads from the page cache before it is taken to be warm again
    _MISS = 24  # a miss costs as much as announcing this many ranges

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> None:
        self.spec, self.shards, self.files = spec, shards, files
        self.shard_rows = spec.shard_rows or spec.chunks_per_shard(shards[0].rows) * spec.chunk_rows
        self._cold = 1

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        out = allocate((len(rows), *self.spec.shape), self.spec.dtype)
        if out.size:
            before = disk_reads()
            if self._cold:
                self._announce(rows, rows + 1)
            self._gather(rows, out)
            self._learn(before, len(rows))
        return out

    def read(self, start: int, stop: int) -> Array:
        out = np.empty((stop - start, *self.spec.shape), self.spec.dtype)
        if out.size:
            self._copy(start, stop, as_bytes(out))
        return out

    def spans(self, starts: Indices, stops: Indices) -> list[Array]:
        before = disk_reads()
        if self._cold:
            self._announce(starts[stops > starts], stops[stops > starts])
        spans = self._spans(starts, stops)
        self._learn(before, len(starts))
        return spans

    def _learn(self, before: int, ranges: int) -> None:
        missed = (disk_reads() - before) * self._MISS > ranges
        self._cold = self._PATIENCE if missed else max(self._cold - 1, 0)

    def _spans(self, starts: Indices, stops: Indices) -> list[Array]:
        return list(map(self.read, starts.tolist(), stops.tolist()))

    @abstractmethod
    def _announce(self, starts: Indices, stops: Indices) -> None:
        """Tell the kernel which rows are coming, so that it reads them side by side, and nothing else."""

    @abstractmethod
    def _gather(self, rows: Indices, out: Array) -> None: ...

    @abstractmethod
    def _copy(self, start: int, stop: int, out: memoryview) -> None: ...


def pieces(start: int, stop: int, step: int) -> list[tuple[int, int, int]]:
    """A range cut at the multiples of `step`: each cell's number, and the start and stop within it."""
    return [
        (cell, max(start - cell * step, 0), min(stop - cell * step, step))
        for cell in range(start // step, (stop - 1) // step + 1)
    ]
