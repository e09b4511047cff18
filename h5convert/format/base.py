"""What all formats share: the description of a plain array and of its shard files, and the writer of one shard."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np

from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.common.runs import ceil_divide
from h5convert.format.block_checksums import Summer
from h5convert.storage.new_file import NewFile

SLOT_BYTES = 16  # in the index of a Zarr shard: the offset and the size of one chunk

ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Maps a function over items, in order, perhaps on several threads."""


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The ParallelMap that uses the calling thread alone."""
    return [function(item) for item in items]


@dataclass(frozen=True)
class ArraySpec:
    """A plain array, whose first axis is cut into shards."""

    format: str
    codec: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one row
    chunk_rows: int
    shard_rows: int | None  # of every shard but the last. None: each shard is as long as it needs to be

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    def chunks_per_shard(self, rows: int) -> int:
        """The slots in the index of a Zarr shard of this many rows. The last shard has as many as a full one."""
        return ceil_divide(self.shard_rows or max(rows, 1), self.chunk_rows)


class FileRecord(TypedDict):
    """A shard file, as the manifest lists it."""

    rows: int
    bytes: int
    xxh3: str


class ShardFile(NamedTuple):
    """A shard file, and what the manifest says of it."""

    path: str  # a location
    rows: int
    size: int
    xxh3: str = ""


class ByteRanges(NamedTuple):
    """Stretches of one shard file, in order and apart."""

    shard: ShardFile
    starts: Indices
    stops: Indices


class ShardWriter(ABC):
    """Writes one shard file from front to back."""

    def __init__(self, file: NewFile, spec: ArraySpec) -> None:
        self.path = file.path
        self.spec = spec
        self.rows = 0
        self.size = 0
        self._file = file
        self.summer = Summer()

    def append(self, block: Array) -> None:
        """Add rows. They are cast to the dtype of the array."""
        self.rows += len(block)
        if block.size:
            self._append(as_bytes(np.ascontiguousarray(block, self.spec.dtype)))

    def finish(self) -> FileRecord:
        """Complete the file, sync it and close it."""
        self._complete()
        self._file.finish()
        return {"rows": self.rows, "bytes": self.size, "xxh3": self.summer.checksum()}

    def abandon(self) -> None:
        """Remove the file."""
        self._file.abandon()

    def _write(self, data: bytes | memoryview) -> None:
        self.summer.update(data)
        self._file.append(data)
        self.size += len(data)

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Take the bytes of whole rows."""

    @abstractmethod
    def _complete(self) -> None:
        """Write what is left."""
