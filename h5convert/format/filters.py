"""The common filters of HDF5 chunks, and how the converter undoes them without HDF5.

The reader has the kernel for that, which takes longer to load than a small conversion takes to run.
"""

import re
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import deflate
import numpy as np

from h5convert.common.memory import Array, as_bytes

DEFLATE = 1
SHUFFLE = 2
FLETCHER32 = 3
BLOSC = 32001
LZ4 = 32004
ZSTD = 32015
CRC32C = -1  # of Zarr. HDF5 has no such filter
_OF_CODECS = {"none": [], "zstd": [ZSTD], "blosc-lz4": [BLOSC, CRC32C]}
_LZ4_HEADER = struct.Struct(">QI")  # the bytes of the chunk, and of each block. A block follows its stored size
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # the bytes of the values, and of the frame
_UNSTATED = -1  # the size of a zstd frame that a streaming writer made
_CHECKSUM_SIZE = 4

_of_this_thread = threading.local()

ChunkData = bytes | bytearray | memoryview | Array
"""The bytes of a chunk, in whichever type the last step of decoding returned them."""


class Filter(NamedTuple):
    """One step of a dataset's filter pipeline."""

    id: int
    name: str
    width: int  # the first parameter, which is the element size of a shuffle

    @property
    def short_name(self) -> str:
        """The filter's name without the sentence that some plugins append to it."""
        return re.split(r"[; ]", self.name.removeprefix("HDF5 "))[0] or str(self.id)


class Doubtful(ValueError):
    """We cannot decode a chunk. Either it is damaged, or only HDF5 itself can read it."""


def can_undo(filters: Sequence[Filter]) -> bool:
    """Return whether `decode` can undo this pipeline of filters."""
    codes = [each.id for each in filters]
    # Between two compressors, the size of the data is not known.
    return set(codes) <= {*_DECOMPRESSORS, SHUFFLE, FLETCHER32} and sum(code in _DECOMPRESSORS for code in codes) <= 1


def filters_of(codec: str) -> list[Filter]:
    """Return the filters that amount to a codec of Zarr, such as "zstd:1"."""
    return [Filter(id, "", 0) for id in _OF_CODECS[codec.partition(":")[0]]]


def decode(data: ChunkData, filters: Sequence[Filter], skipped: int, size: int, into: Array | None = None) -> ChunkData:
    """Undo the filters of a chunk and return its bytes; or return `into`, if they could be written straight there.

    Bit i of `skipped` says that filter i was not applied. The caller checks that the result has `size` bytes.
    """
    applied = [each for place, each in enumerate(filters) if not skipped >> place & 1] if skipped else list(filters)
    while applied:
        last = applied.pop()
        if last.id in _DECOMPRESSORS:
            checksums = sum(each.id == FLETCHER32 for each in applied) if applied else 0
            data = _DECOMPRESSORS[last.id](data, size + checksums * _CHECKSUM_SIZE)
        elif last.id == FLETCHER32:
            data = _without_checksum(data)
        elif last.id == CRC32C:
            data = _without_crc(data)
        elif into is not None and not applied and len(data) == size:
            _unshuffle(data, last.width, np.frombuffer(as_bytes(into), np.uint8))
            return into
        else:
            data = _unshuffle(data, last.width, np.empty(len(data), np.uint8))
    return data


def _inflate(data: ChunkData, most: int) -> bytearray:
    try:
        inflated: bytearray = deflate.zlib_decompress(data, most)
    except deflate.DeflateError:
        raise Doubtful from None
    return inflated


def _unblosc(data: ChunkData, size: int) -> Array:
    from h5convert.format.codecs.blosc import decompress

    frame, out = np.frombuffer(data, np.uint8), np.empty(size, np.uint8)  # the frame may be followed by anything
    try:
        decoded_size, stored_size = _BLOSC_SIZES.unpack_from(frame.data)
        if decoded_size != size or not _BLOSC_SIZES.size <= stored_size <= len(frame):  # the library trusts them
            raise Doubtful
        decompress(frame[:stored_size], out)
    except (struct.error, RuntimeError):
        raise Doubtful from None
    return out


def _unzstd(data: ChunkData, size: int) -> Array:
    import zstandard

    if not hasattr(_of_this_thread, "zstd"):  # a context is costly to make, and must not be shared
        _of_this_thread.zstd = zstandard.ZstdDecompressor()
    frame, out = np.frombuffer(data, np.uint8).data, np.empty(size, np.uint8)
    try:
        if zstandard.frame_content_size(frame) not in (size, _UNSTATED):
            raise Doubtful
        if _of_this_thread.zstd.stream_reader(frame, len(frame)).readinto(out.data) != size:
            raise Doubtful
    except zstandard.ZstdError:
        raise Doubtful from None
    return out


def _unlz4(data: ChunkData, size: int) -> Array:
    from numcodecs import lz4

    view = np.frombuffer(data, np.uint8).data
    out = np.empty(size, np.uint8)
    try:
        total, block_bytes = _LZ4_HEADER.unpack_from(view)
        if total != size:
            raise Doubtful
        at = _LZ4_HEADER.size
        for start in range(0, size, block_bytes):
            target = out[start : start + block_bytes]
            end = at + 4 + int.from_bytes(view[at : at + 4], "big")
            block, at = view[at + 4 : end], end
            if len(block) == len(target):  # it did not shrink, and was stored as it is
                target.data[:] = block
            else:
                lz4.decompress(len(target).to_bytes(4, "little") + block, target)
    except (struct.error, ValueError, RuntimeError):
        raise Doubtful from None
    return out


_DECOMPRESSORS: dict[int, Callable[[ChunkData, int], ChunkData]] = {
    DEFLATE: _inflate,
    BLOSC: _unblosc,
    LZ4: _unlz4,
    ZSTD: _unzstd,
}


def _unshuffle(data: ChunkData, width: int, out: Array) -> Array:
    """Undo HDF5's shuffle, which stores the first byte of every element, then every second byte, and so on."""
    from h5convert.format.libblosc import WIDEST_SHUFFLE, library

    if not width:
        raise Doubtful
    shuffled = np.frombuffer(data, np.uint8)
    if width <= WIDEST_SHUFFLE and len(out) < 2**31:
        library.blosc2_unshuffle(width, len(out), shuffled.ctypes.data, out.ctypes.data)
        return out
    whole = len(shuffled) - len(shuffled) % width
    out[:whole].reshape(-1, width)[...] = shuffled[:whole].reshape(width, -1).T
    out[whole:] = shuffled[whole:]
    return out


def _without_checksum(data: ChunkData) -> Array:
    from numcodecs import Fletcher32

    if len(data) <= _CHECKSUM_SIZE:
        raise Doubtful
    try:
        return np.frombuffer(Fletcher32().decode(data), np.uint8)
    except RuntimeError:  # HDF5 also accepts the checksum of its early versions, with the bytes of each half swapped
        stored = np.frombuffer(data, np.uint8)
        values, checksum = stored[:-_CHECKSUM_SIZE], stored[-_CHECKSUM_SIZE:]
        if Fletcher32().encode(values)[-_CHECKSUM_SIZE:] != checksum[[1, 0, 3, 2]].tobytes():
            raise Doubtful from None
        return values


def _without_crc(data: ChunkData) -> Array:
    from h5convert.format.codecs.crc import crc_bytes, extend_crc

    stored = np.frombuffer(data, np.uint8)
    if crc_bytes(extend_crc(0, stored[:-_CHECKSUM_SIZE].tobytes())) != stored[-_CHECKSUM_SIZE:].tobytes():
        raise Doubtful
    return stored[:-_CHECKSUM_SIZE]
