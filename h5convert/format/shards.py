"""Shard files: how a plain array is cut into them, and how one is written as npy or as Zarr v3.

A Zarr shard holds chunks of whole rows, in order and without gaps, and then their index: the offset and the size of
each chunk, and a CRC-32C. The index has a slot for every chunk that the shard could hold, so with a large
`--shard-size` it may be far larger than the data. It is therefore written and read in blocks.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.common.runs import ceil_divide, offsets_of
from h5convert.format.block_checksums import Summer
from h5convert.format.codecs import Bytes, codec
from h5convert.format.codecs.crc import CRC_BYTES, crc_bytes, extend_crc
from h5convert.format.names import FileRecord
from h5convert.limits import LIMITS
from h5convert.storage.scratch import NewFile

SLOT_BYTES = 16  # in the index of a Zarr shard: the offset and the size of one chunk

_MAGIC = b"\x93NUMPY\x01\x00"  # version 1.0
_TEXT_SIZE = struct.Struct("<H")
_ALIGNMENT = 64  # of the first value, as numpy has it
_MOST_DIGITS = 20  # of a count of rows

_EMPTY_SLOT = b"\xff" * SLOT_BYTES


ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""A function that maps a function over items and returns the results in order, perhaps using several threads."""


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map a function over items in the calling thread. This is the simplest ParallelMap."""
    return [function(item) for item in items]


@dataclass(frozen=True)
class ArraySpec:
    """The description of a plain array whose first axis is cut into shards."""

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
        """Return the number of slots in the index of a Zarr shard. The last shard has as many as a full one."""
        return ceil_divide(self.shard_rows or max(rows, 1), self.chunk_rows)


class ShardFile(NamedTuple):
    """The location of a shard file, and what the manifest says of it."""

    path: str  # a location
    rows: int
    size: int
    xxh3: str = ""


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
        """Complete the file, sync it and close it. Return its entry for the manifest."""
        self._complete()
        self._file.finish()
        return {"rows": self.rows, "bytes": self.size, "xxh3": self.summer.checksum()}

    def abandon(self) -> None:
        """Remove the unfinished file."""
        self._file.abandon()

    def _write(self, data: bytes | memoryview) -> None:
        self.summer.update(data)
        self._file.append(data)
        self.size += len(data)

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Write the bytes of some whole rows, or keep them until their chunk is full."""

    @abstractmethod
    def _complete(self) -> None:
        """Write whatever has to follow the last row."""


def npy_header(spec: ArraySpec, rows: int) -> bytes:
    """Return the header of an npy shard.

    Unlike numpy's, it is the same in every release, and as long for any `rows`.
    """
    text = f"{{'descr': {spec.dtype.str!r}, 'fortran_order': False, 'shape': {(rows, *spec.shape)!r}, }}"
    prefix_size = len(_MAGIC) + _TEXT_SIZE.size
    longest_text = len(text) - len(str(rows)) + _MOST_DIGITS + len("\n")
    text_size = ceil_divide(prefix_size + longest_text, _ALIGNMENT) * _ALIGNMENT - prefix_size
    return _MAGIC + _TEXT_SIZE.pack(text_size) + text.ljust(text_size - 1).encode() + b"\n"


class NpyWriter(ShardWriter):
    """Writes a file that `np.load` opens."""

    def __init__(self, file: NewFile, spec: ArraySpec, expected_rows: int) -> None:
        super().__init__(file, spec)
        self._expected_rows = expected_rows
        self._write(npy_header(spec, expected_rows))

    def _append(self, data: memoryview) -> None:
        self._write(data)

    def _complete(self) -> None:
        if self.rows == self._expected_rows:
            return
        # The header changes, so the checksum has to start again.
        self._file.replace_start(npy_header(self.spec, self.rows))
        self.summer = Summer()
        for block in self._file.blocks():
            self.summer.update(block)


class ZarrWriter(ShardWriter):
    """Writes a Zarr shard, encoding a few chunks at a time."""

    def __init__(self, file: NewFile, spec: ArraySpec, parallel_map: ParallelMap) -> None:
        super().__init__(file, spec)
        self._encode = codec(str(spec.codec), spec.dtype.itemsize).encode
        self._parallel_map = parallel_map
        self._partial_chunk = bytearray()
        self._chunk_sizes: list[int] = []

    def _append(self, data: memoryview) -> None:
        chunk_bytes = self.spec.chunk_bytes
        if self._partial_chunk:
            missing = chunk_bytes - len(self._partial_chunk)
            self._partial_chunk += data[:missing]
            data = data[missing:]
            if len(self._partial_chunk) < chunk_bytes:
                return
            self._write_chunks([bytes(self._partial_chunk)])
        whole_bytes = len(data) - len(data) % chunk_bytes
        batch_bytes = chunk_bytes * max(LIMITS.small_batch, LIMITS.block_bytes // chunk_bytes)
        for batch_start in range(0, whole_bytes, batch_bytes):
            starts = range(batch_start, min(batch_start + batch_bytes, whole_bytes), chunk_bytes)
            self._write_chunks([data[start : start + chunk_bytes] for start in starts])
        self._partial_chunk = bytearray(data[whole_bytes:])

    def _write_chunks(self, chunks: Sequence[Bytes]) -> None:
        for encoded in self._parallel_map(self._encode, chunks):
            self._chunk_sizes.append(len(encoded))
            self._write(encoded)

    def _complete(self) -> None:
        if self._partial_chunk:  # Zarr has no short chunks
            self._write_chunks([bytes(self._partial_chunk.ljust(self.spec.chunk_bytes, b"\0"))])
        for block in index_blocks(self._chunk_sizes, self.spec.chunks_per_shard(self.rows)):
            self._write(block)


def index_blocks(chunk_sizes: Sequence[int], slots: int) -> Iterator[bytes]:
    """Yield the bytes of a Zarr shard's index, for chunks of these sizes that lie in order from the start of
    the file.
    """
    crc = 0
    for block in _slot_blocks(np.array(chunk_sizes, np.int64), slots):
        crc = extend_crc(crc, block)
        yield block
    yield crc_bytes(crc)


def _slot_blocks(sizes: Indices, slots: int) -> Iterator[bytes]:
    offsets = offsets_of(sizes)[:-1]
    for start in range(0, len(sizes), LIMITS.block_rows):
        block = slice(start, start + LIMITS.block_rows)
        yield np.column_stack([offsets[block], sizes[block]]).astype("<u8").tobytes()
    for start in range(len(sizes), slots, LIMITS.block_rows):
        yield _EMPTY_SLOT * min(LIMITS.block_rows, slots - start)


def read_zarr_index(spec: ArraySpec, shard: ShardFile, read: Callable[[int, int], bytes]) -> Indices:
    """Read the offset and the size of each chunk of a Zarr shard. Raises ValueError if the index is damaged."""
    file_size = shard.size
    slots = spec.chunks_per_shard(shard.rows)
    used = ceil_divide(shard.rows, spec.chunk_rows)
    origin = file_size - slots * SLOT_BYTES - CRC_BYTES
    if origin < 0:
        raise ValueError("the file is too short for its index")
    crc = 0
    kept = bytearray()
    for start in range(0, slots, LIMITS.block_rows):
        block = read(origin + start * SLOT_BYTES, min(LIMITS.block_rows, slots - start) * SLOT_BYTES)
        crc = extend_crc(crc, block)
        kept += block[: used * SLOT_BYTES - len(kept)]
    if crc_bytes(crc) != read(file_size - CRC_BYTES, CRC_BYTES):
        raise ValueError("wrong CRC-32C")
    index = np.frombuffer(kept, "<u8").reshape(-1, 2)
    if len(index) < used or (index > origin).any() or (index.sum(axis=1) > origin).any() or not index[:, 1].all():
        raise ValueError("a chunk is missing")
    return index.astype(np.int64)


def shard_writer(path: str, spec: ArraySpec, rows: int | None, parallel_map: ParallelMap = in_turn) -> ShardWriter:
    """Start a shard in a new local file. `rows` is how many will come, if that is known."""
    if spec.format == "npy":
        return NpyWriter(NewFile.create(path), spec, rows or 0)
    return ZarrWriter(NewFile.create(path), spec, parallel_map)
