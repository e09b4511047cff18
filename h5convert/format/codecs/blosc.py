"""Blosc with LZ4 and byte shuffling. It has no checksum of its own, so a CRC-32C follows each chunk."""

from numcodecs import blosc

from h5convert.format.codecs import Bytes, Codec
from h5convert.format.codecs.crc import with_crc, without_crc

_AUTOMATIC_BLOCKS = 0


def make(level: int, itemsize: int) -> Codec:
    blosc.use_threads = False  # its threads write blocks in any order, and do not survive a fork

    def encode(data: Bytes) -> bytes:
        return with_crc(blosc.compress(data, b"lz4", level, blosc.SHUFFLE, _AUTOMATIC_BLOCKS, itemsize))

    def decode(data: bytes, size: int) -> bytes:
        try:
            decoded: bytes = blosc.decompress(without_crc(data))
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        return decoded

    settings = {
        "typesize": itemsize,
        "cname": "lz4",
        "clevel": level,
        "shuffle": "shuffle",
        "blocksize": _AUTOMATIC_BLOCKS,
    }
    return Codec(encode, decode, [{"name": "blosc", "configuration": settings}, {"name": "crc32c"}])
