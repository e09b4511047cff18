"""The codecs of Zarr chunks. Each is a module here with `make(level, itemsize) -> Codec`, and a line in CODECS.

Options are checked against this table on every start, so it imports neither numpy nor a compression library.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

Bytes = bytes | memoryview

UNCOMPRESSED = "none"


class Codec(NamedTuple):
    """A codec's function that encodes a chunk with a checksum. Threads may call it at once. The kernel decodes."""

    encode: Callable[[Bytes], Bytes]
    metadata: list[dict[str, Any]]  # the same steps in Zarr's words


class CodecEntry(NamedTuple):
    """The levels and limits of a codec, which are known without loading its module."""

    module: str
    levels: range
    default_level: int
    most_chunk_bytes: int | None = None


CODECS = {
    "zstd": CodecEntry("zstd", levels=range(-7, 23), default_level=1),
    "blosc-lz4": CodecEntry("blosc", levels=range(10), default_level=5, most_chunk_bytes=2**31 - 64),
}


IMAGE_CODECS = {  # for a field of pixels, in any format. format/images.py has them
    "png": CodecEntry("", levels=range(0), default_level=0),
    "jpeg": CodecEntry("", levels=range(1, 101), default_level=90),
}


@functools.cache
def codec(spelled: str, itemsize: int) -> Codec:
    """Return the codec that `NAME:LEVEL` or `none` stands for, set up for values of `itemsize` bytes."""
    if spelled == UNCOMPRESSED:
        return Codec(lambda data: data, [])
    name, _, level = spelled.partition(":")
    module = import_module(f"{__name__}.{CODECS[name].module}")
    made: Codec = module.make(int(level), itemsize)
    return made
