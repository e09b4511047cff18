"""Zstandard, with the checksum of its own frames."""

import threading
from collections.abc import Sequence

import zstandard

from h5convert.common.memory import Array
from h5convert.format.codecs import Bytes, Codec

_UNSTATED = -1  # a frame's size, if a streaming writer made it


class _Contexts(threading.local):
    """The zstd contexts of one thread. They are costly to make, and must not be shared."""

    def __init__(self, level: int) -> None:
        self.compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


def make(level: int, itemsize: int) -> Codec:
    contexts = _Contexts(level)

    def encode(data: Bytes) -> bytes:
        return contexts.compressor.compress(data)

    def decode(chunks: Sequence[Array], outs: Sequence[Array]) -> None:
        reader_of = contexts.decompressor.stream_reader
        try:
            for chunk, out in zip(chunks, outs, strict=True):
                frame = chunk.data
                if zstandard.frame_content_size(frame) not in (len(out), _UNSTATED):
                    raise ValueError("the frame states a wrong size")
                if reader_of(frame, len(frame)).readinto(out.data) != len(out):
                    raise ValueError("the frame is cut short")
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None

    return Codec(encode, decode, [{"name": "zstd", "configuration": {"level": level, "checksum": True}}])
