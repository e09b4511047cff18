"""The codecs of Zarr inner chunks."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import google_crc32c
import zstandard


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[bytes], bytes]  # raises one of DECODE_ERRORS on damage
    metadata: list[dict[str, Any]]


DECODE_ERRORS = (ValueError, RuntimeError, MemoryError, zstandard.ZstdError)


def with_crc(data: bytes) -> bytes:
    return data + int(google_crc32c.value(data)).to_bytes(4, "little")


def without_crc(data: bytes) -> bytes:
    body = data[:-4]
    if google_crc32c.value(body) != int.from_bytes(data[-4:], "little"):
        raise ValueError("wrong CRC-32C")
    return body


@functools.cache
def codec(spelled: str, itemsize: int) -> Codec:
    """The codec for `NAME:LEVEL`. Compressed chunks carry a checksum, so damage cannot read as a value."""
    name, _, level = spelled.partition(":")
    if name == "zstd":
        return _zstd(int(level))
    if name == "blosc-lz4":
        return _blosc(int(level), itemsize)
    return Codec(lambda data: data, lambda data: data, [])


def _zstd(level: int) -> Codec:
    class Contexts(threading.local):
        def __init__(self) -> None:
            self.compress = zstandard.ZstdCompressor(level=level, write_checksum=True).compress
            self.decompress = zstandard.ZstdDecompressor().decompress

    own = Contexts()
    metadata = {"name": "zstd", "configuration": {"level": level, "checksum": True}}
    return Codec(lambda data: own.compress(data), lambda data: own.decompress(data), [metadata])


def _blosc(level: int, itemsize: int) -> Codec:
    from numcodecs import blosc

    blosc.use_threads = False  # its threads write blocks in any order, and do not survive a fork
    settings = {"typesize": itemsize, "cname": "lz4", "clevel": level, "shuffle": "shuffle", "blocksize": 0}
    return Codec(
        lambda data: with_crc(blosc.compress(data, b"lz4", level, blosc.SHUFFLE, 0, itemsize)),
        lambda data: blosc.decompress(without_crc(data)),
        [{"name": "blosc", "configuration": settings}, {"name": "crc32c"}],
    )
