"""The index at the end of a Zarr shard: the offset and the size of each chunk, and then a CRC-32C.

It has a slot for every chunk that the shard could hold, so with a large `--shard-size` it may be far larger than the
data. It is therefore written and read in blocks, and only the slots in use are kept.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of
from h5convert.format.base import SLOT_BYTES
from h5convert.format.crc import CRC_BYTES, crc_bytes, extend_crc
from h5convert.storage.base import OpenFile

INDEX_BLOCK_SLOTS = 1 << 16  # 1 MiB

_EMPTY_SLOT = b"\xff" * SLOT_BYTES


def index_blocks(chunk_sizes: Sequence[int], slots: int) -> Iterator[bytes]:
    """The bytes of the index of these chunks, which lie in order from the start of the file."""
    crc = 0
    for block in _slot_blocks(np.array(chunk_sizes, np.int64), slots):
        crc = extend_crc(crc, block)
        yield block
    yield crc_bytes(crc)


def _slot_blocks(sizes: Indices, slots: int) -> Iterator[bytes]:
    offsets = offsets_of(sizes)[:-1]
    for start in range(0, len(sizes), INDEX_BLOCK_SLOTS):
        block = slice(start, start + INDEX_BLOCK_SLOTS)
        yield np.column_stack([offsets[block], sizes[block]]).astype("<u8").tobytes()
    for start in range(len(sizes), slots, INDEX_BLOCK_SLOTS):
        yield _EMPTY_SLOT * min(INDEX_BLOCK_SLOTS, slots - start)


def read_index(file: OpenFile, file_size: int, slots: int, used: int) -> Indices:
    """A row of offset and size for each of the first `used` chunks. Raises ValueError if the index is damaged."""
    origin = file_size - slots * SLOT_BYTES - CRC_BYTES
    if origin < 0:
        raise ValueError("the file is too short for its index")
    crc = 0
    kept = bytearray()
    for start in range(0, slots, INDEX_BLOCK_SLOTS):
        block = file.read(origin + start * SLOT_BYTES, min(INDEX_BLOCK_SLOTS, slots - start) * SLOT_BYTES)
        crc = extend_crc(crc, block)
        kept += block[: used * SLOT_BYTES - len(kept)]
    if crc_bytes(crc) != file.read(file_size - CRC_BYTES, CRC_BYTES):
        raise ValueError("wrong CRC-32C")
    index = np.frombuffer(kept, "<u8").reshape(-1, 2)
    if len(index) < used or (index > origin).any():
        raise ValueError("a chunk is missing")
    return index.astype(np.int64)
