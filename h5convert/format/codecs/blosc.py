"""Blosc with LZ4 and byte shuffling. It has no checksum of its own, so a CRC-32C follows each chunk."""

from numcodecs import blosc

from h5convert.format.codecs import Bytes, Codec
from h5convert.format.codecs.crc import with_crc

_AUTOMATIC_BLOCKS = 0

blosc.use_threads = False  # its threads write blocks in any order, and do not survive a fork
# Its lock for those threads is a semaphore, which a killed worker leaks. Making it also settles the start method.
blosc.get_mutex = lambda: None

decompress = blosc.decompress  # for the chunks of sources


def make(level: int, itemsize: int) -> Codec:
    def encode(data: Bytes) -> bytes:
        return with_crc(blosc.compress(data, b"lz4", level, blosc.SHUFFLE, _AUTOMATIC_BLOCKS, itemsize))

    settings = {
        "typesize": itemsize,
        "cname": "lz4",
        "clevel": level,
        "shuffle": "shuffle",
        "blocksize": _AUTOMATIC_BLOCKS,
    }
    return Codec(encode, [{"name": "blosc", "configuration": settings}, {"name": "crc32c"}])
