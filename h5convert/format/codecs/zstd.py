"""Zstandard, with the checksum of its own frames."""

import threading

import zstandard

from h5convert.format.codecs import Bytes, Codec


class _Contexts(threading.local):
    """A context is costly to make and must not be shared, so each thread keeps its own."""

    def __init__(self, level: int) -> None:
        self.compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


def make(level: int, itemsize: int) -> Codec:
    contexts = _Contexts(level)

    def encode(data: Bytes) -> bytes:
        return contexts.compressor.compress(data)

    def decode(data: bytes, size: int) -> bytes:
        try:
            # The library allocates whatever the frame states, so a damaged size must not reach it.
            if zstandard.frame_content_size(data) != size:
                raise ValueError("the frame states a wrong size")
            return contexts.decompressor.decompress(data)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None

    return Codec(encode, decode, [{"name": "zstd", "configuration": {"level": level, "checksum": True}}])
