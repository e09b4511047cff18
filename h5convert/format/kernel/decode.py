"""Undoes the filters of one chunk, of Zarr or of HDF5."""

import numpy as np

from h5convert.common.memory import Array
from h5convert.format.filters import BLOSC, CRC32C, DEFLATE, FLETCHER32, LZ4, SHUFFLE, ZSTD
from h5convert.format.kernel.checksums import CRC_ROOM, crc32c, fletcher32
from h5convert.format.kernel.inflate import SLACK, TABLE_ROOM, inflate
from h5convert.format.kernel.native import (
    RawAddress,
    blosc_decompress,
    blosc_unshuffle,
    compiled,
    copy_bytes,
    int64,
    pointer,
)
from h5convert.format.libblosc import WIDEST_SHUFFLE

BUFFERS = 3
SPARE = CRC_ROOM + SLACK + TABLE_ROOM
"""`decode` needs BUFFERS scratch buffers. Each is this much larger than the chunk, stored or decoded."""

_CHECKSUM_BYTES = 4

# A Blosc frame starts with a version, a version of its codec, flags, the width of an element, and three int32: its
# decoded size, that of a block, and its own. The offset of each block follows, and a block starts with its size.
_BLOSC_VERSION = 2
_BLOSC_HEADER = 16
_BOTH_SHUFFLES = 0b101  # these flags announce a longer header, which may name plugins to load
_UNSPLIT = 0x10
_BLOSC_LZ4, _BLOSC_ZSTD = 1, 4  # in the top three bits of the flags. Higher numbers are plugins too
_EMPTY_ZSTD_FRAME = 0x184D2A50  # eight bytes that a decoder skips


@compiled
def decode(
    source: RawAddress,
    size: int,
    pipeline: Array,
    skipped: int,
    target: RawAddress,
    decoded_size: int,
    scratch: RawAddress,
    room: int,
    context: RawAddress,
) -> bool:
    """Fill the target from a stored chunk. Return False if that is damaged.

    `pipeline` has the id and the width of each filter, in the order of writing. Bit k of `skipped` says that the k-th
    was not applied. `scratch` has BUFFERS buffers of `room` bytes each.
    """
    spare = scratch + 2 * room
    for step in range(len(pipeline) - 1, -1, -1):
        filter, width = pipeline[step, 0], pipeline[step, 1]
        if not filter or skipped >> step & 1:
            continue
        if filter in (CRC32C, FLETCHER32):
            size -= _CHECKSUM_BYTES
            if size <= 0 or not _has_checksum(filter, source, size, spare):
                return False
            continue

        expected, is_last = decoded_size, True  # the size before this filter, and whether it was the first
        for earlier in range(step):
            if pipeline[earlier, 0] and not skipped >> earlier & 1:
                expected, is_last = expected + _CHECKSUM_BYTES * (pipeline[earlier, 0] == FLETCHER32), False
        out = scratch + room if source == scratch else scratch
        if filter == SHUFFLE:
            out = target if is_last and size == decoded_size else out
            size = size if 0 < width <= WIDEST_SHUFFLE and blosc_unshuffle(width, size, source, out) >= 0 else -1
        elif filter == DEFLATE:
            copy_bytes(spare + TABLE_ROOM, source, size)  # for the slack behind it
            size = inflate(spare + TABLE_ROOM, size, out, expected, spare)
        else:
            out = target if is_last else out
            size = _decompress(filter, source, size, out, expected, spare, context)
        if size <= 0:
            return False
        source = out
    if size == decoded_size and source != target:
        copy_bytes(target, source, size)
    return size == decoded_size


@compiled
def _has_checksum(filter: int, source: RawAddress, size: int, scratch: RawAddress) -> bool:
    """Return whether the four bytes behind some data are its checksum."""
    stated = int64(pointer(source + size, np.uint32)[0])
    if filter == CRC32C:
        return bool(stated == crc32c(source, size, scratch))
    found = fletcher32(source, size)
    return stated in (found, (found & 0x00FF00FF) << 8 | found >> 8 & 0x00FF00FF)  # early HDF5 swapped the bytes


@compiled
def _decompress(
    filter: int,
    source: RawAddress,
    size: int,
    target: RawAddress,
    expected: int,
    scratch: RawAddress,
    context: RawAddress,
) -> int:
    """Decode Blosc, zstd or HDF5's LZ4 into `expected` bytes. Return that number, or -1."""
    if filter == ZSTD:
        return expected if _bare_block(_BLOSC_ZSTD, source, size, target, expected, scratch, context) else -1
    if filter == BLOSC and size >= _BLOSC_HEADER:
        head, sizes = pointer(source, np.uint8), pointer(source, np.int32)
        is_plain = (
            head[0] == _BLOSC_VERSION and head[2] & _BOTH_SHUFFLES != _BOTH_SHUFFLES and head[2] >> 5 <= _BLOSC_ZSTD
        )
        if is_plain and sizes[1] == expected and _BLOSC_HEADER <= sizes[3] <= size:
            return expected if blosc_decompress(context, source, sizes[3], target, expected) == expected else -1
    if filter != LZ4 or size < 12 or _big_endian(source) or _big_endian(source + 4) != expected:
        return -1

    # HDF5's LZ4 states the size of the chunk and of a block. Each block follows its own stored size.
    block, at, end = _big_endian(source + 8), source + 12, source + size
    for start in range(0, expected, max(block, 1)):
        decoded = min(block, expected - start)
        stored = _big_endian(at) if at + 4 <= end else 0
        if not decoded or not 0 < stored <= end - at - 4:
            return -1
        if stored == decoded:  # it did not shrink, and was stored as it is
            copy_bytes(target + start, at + 4, stored)
        elif not _bare_block(_BLOSC_LZ4, at + 4, stored, target + start, decoded, scratch, context):
            return -1
        at += 4 + stored
    return expected


@compiled
def _bare_block(
    codec: int,
    source: RawAddress,
    size: int,
    target: RawAddress,
    expected: int,
    scratch: RawAddress,
    context: RawAddress,
) -> bool:
    """Decode a zstd frame or an LZ4 block, by giving it the header of a Blosc frame with one block."""
    block = scratch + _BLOSC_HEADER + 8
    copy_bytes(block, source, size)
    if size == expected:  # Blosc would take such a block for one that was stored as it is
        pointer(block + size, np.int64)[0] = _EMPTY_ZSTD_FRAME
        size += 8
    header = pointer(scratch, np.int32)
    header[0] = _BLOSC_VERSION | 1 << 8 | (codec << 5 | _UNSPLIT) << 16 | 1 << 24
    header[1] = header[2] = expected
    header[3] = block + size - scratch
    header[4] = _BLOSC_HEADER + 4
    header[5] = size
    return bool(blosc_decompress(context, scratch, header[3], target, expected) == expected)


@compiled
def _big_endian(address: RawAddress) -> int:
    number = 0
    for k in range(4):
        number = number << 8 | pointer(address, np.uint8)[k]
    return number
