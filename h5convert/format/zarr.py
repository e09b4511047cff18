"""Zarr v3 shards: inner chunks of whole rows, in order and without gaps, and then their index.

The index has the offset and the size of each chunk, and then a CRC-32C. It has a slot for every chunk that the shard
could hold, so with a large `--shard-size` it may be far larger than the data. It is therefore written and read in
blocks, and only the slots in use are kept.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import ceil_divide, offsets_of
from h5convert.format.base import SLOT_BYTES, ArraySpec, ParallelMap, ShardFile, ShardWriter
from h5convert.format.codecs import Bytes, codec
from h5convert.format.codecs.crc import CRC_BYTES, crc_bytes, extend_crc
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile
from h5convert.storage.new_file import NewFile

_EMPTY_SLOT = b"\xff" * SLOT_BYTES


class ZarrWriter(ShardWriter):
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
    """The bytes of the index of these chunks, which lie in order from the start of the file."""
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


def read_index(spec: ArraySpec, file: OpenFile, shard: ShardFile) -> Indices:
    """A row of offset and size for each chunk that holds rows. Raises ValueError if the index is damaged."""
    file_size = shard.size
    slots = spec.chunks_per_shard(shard.rows)
    used = ceil_divide(shard.rows, spec.chunk_rows)
    origin = file_size - slots * SLOT_BYTES - CRC_BYTES
    if origin < 0:
        raise ValueError("the file is too short for its index")
    crc = 0
    kept = bytearray()
    for start in range(0, slots, LIMITS.block_rows):
        block = file.read(origin + start * SLOT_BYTES, min(LIMITS.block_rows, slots - start) * SLOT_BYTES)
        crc = extend_crc(crc, block)
        kept += block[: used * SLOT_BYTES - len(kept)]
    if crc_bytes(crc) != file.read(file_size - CRC_BYTES, CRC_BYTES):
        raise ValueError("wrong CRC-32C")
    index = np.frombuffer(kept, "<u8").reshape(-1, 2)
    if len(index) < used or (index > origin).any():
        raise ValueError("a chunk is missing")
    return index.astype(np.int64)
