"""Zstandard, with the checksum of its own frames."""

import threading

import zstandard

from h5convert.format.codecs import Bytes, Codec


class _Context(threading.local):
    """The compressor of one thread. It is costly to make, and must not be shared."""

    def __init__(self, level: int) -> None:
        self.compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)


def make(level: int, itemsize: int) -> Codec:
    context = _Context(level)

    def encode(data: Bytes) -> bytes:
        return context.compressor.compress(data)

    return Codec(encode, [{"name": "zstd", "configuration": {"level": level, "checksum": True}}])
