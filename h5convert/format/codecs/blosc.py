"""Blosc with LZ4 and byte shuffling. It has no checksum of its own, so a CRC-32C follows each chunk."""

import struct
from collections.abc import Sequence

from numcodecs import blosc

from h5convert.common.memory import Array
from h5convert.format.codecs import Bytes, Codec
from h5convert.format.codecs.crc import with_crc, without_crcs

_AUTOMATIC_BLOCKS = 0
_HEADER = struct.Struct("<4xI4xI")  # the bytes of the values, and of the frame

blosc.use_threads = False  # its threads write blocks in any order, and do not survive a fork
# Its lock for those threads is a semaphore, which a killed worker leaks. Making it also settles the start method.
blosc.get_mutex = lambda: None


def decode_frames(frames: Sequence[Array], outs: Sequence[Array]) -> None:
    """Fill one buffer from each Blosc frame, or raise ValueError."""
    for frame, out in zip(frames, outs, strict=True):  # the library trusts the sizes that a frame states
        if len(frame) < _HEADER.size or _HEADER.unpack_from(frame.data) != (len(out), len(frame)):
            raise ValueError("the frame states a wrong size")
    try:
        list(map(blosc.decompress, frames, outs))
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def make(level: int, itemsize: int) -> Codec:
    def encode(data: Bytes) -> bytes:
        return with_crc(blosc.compress(data, b"lz4", level, blosc.SHUFFLE, _AUTOMATIC_BLOCKS, itemsize))

    def decode(chunks: Sequence[Array], outs: Sequence[Array]) -> None:
        decode_frames(without_crcs(chunks), outs)

    settings = {
        "typesize": itemsize,
        "cname": "lz4",
        "clevel": level,
        "shuffle": "shuffle",
        "blocksize": _AUTOMATIC_BLOCKS,
    }
    return Codec(encode, decode, [{"name": "blosc", "configuration": settings}, {"name": "crc32c"}])
