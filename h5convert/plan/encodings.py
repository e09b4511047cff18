"""Chooses how a column is stored: its codec, its tiles or images, and the sizes of its chunks and shards."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from h5convert.common.words import format_size, nearest
from h5convert.errors import Refused
from h5convert.format.codecs import CODECS, IMAGE_CODECS, UNCOMPRESSED
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.images import as_images
from h5convert.format.kinds.tiles import as_tiles
from h5convert.model.options import CHUNK_SIZE, DEFAULT_CODEC, SHUFFLING_CODEC, SPARSE_CHUNK_SIZE, Options


def check_names(options: Options, fields: Collection[str]) -> None:
    """Refuse a `--codec` or a `--chunk-shape` that names no field."""
    for option, by_field in (("--codec", options.codecs), ("--chunk-shape", options.tiles)):
        for name in by_field:
            if name not in fields:
                raise Refused(f"{option} names {name!r}, and there is no such field. {nearest(name, fields)}")


def as_asked(encoding: Encoding, name: str, place: str, options: Options) -> Encoding:
    """Return a field's encoding with the defaults of its kind, and its own `--codec` and `--chunk-shape`, applied."""
    if kind_of(encoding).is_sparse:
        if encoding.codec == DEFAULT_CODEC and "codec" not in options.insists_on:
            encoding = replace(encoding, codec=SHUFFLING_CODEC)
        if encoding.chunk_bytes == CHUNK_SIZE and "chunk_size" not in options.insists_on:
            encoding = replace(encoding, chunk_bytes=SPARSE_CHUNK_SIZE)
    codec = options.codecs.get(name)
    if codec and codec.partition(":")[0] in IMAGE_CODECS:
        encoding = as_images(encoding, codec, f"{place}: --codec {name}={codec}")
    elif codec and encoding.codec:
        encoding = replace(encoding, codec=codec)
    if kind_of(encoding).holds_files and encoding.codec and encoding.codec != codec:
        encoding = replace(encoding, codec=UNCOMPRESSED)
    if name in options.tiles:
        encoding = as_tiles(encoding, options.tiles[name], f"{place}: --chunk-shape for {name!r}")
    return encoding


def with_sizes(encoding: Encoding, options: Options, most_rows: int | None) -> Encoding:
    """Return an encoding with the sizes of its chunks and shards. With `most_rows`, neither has room for more rows."""
    if not kind_of(encoding).is_one_array:
        return encoding
    row_bytes = max(1, math.prod(encoding.fixed_shape) * np.dtype(encoding.dtype).itemsize)
    chunk_size = 0 if kind_of(encoding).slab_unit else options.chunk_size
    chunk_rows = max(1, min(chunk_size // row_bytes, most_rows or chunk_size))
    chunks = max(1, options.shard_size // row_bytes // chunk_rows)
    if most_rows is not None:
        chunks = min(chunks, max(1, math.ceil(most_rows / chunk_rows)))
    return replace(encoding, chunk_bytes=chunk_rows * row_bytes if chunk_size else 0, shard_rows=chunks * chunk_rows)


def check_storable(encoding: Encoding, place: str) -> None:
    """Refuse values that the chosen format or codec cannot hold."""
    dtype = np.dtype(encoding.dtype)
    if encoding.format == "zarr" and dtype.char in "gG":
        raise Refused(
            f"{place}: Zarr has no long double. Use --format npy, leave it out with --exclude, "
            f"or round it with a cast to :{'float64' if dtype.kind == 'f' else 'complex128'}."
        )
    name = (encoding.codec or UNCOMPRESSED).partition(":")[0]
    most = None if name == UNCOMPRESSED else CODECS[name].most_chunk_bytes
    if most is not None and kind_of(encoding).parts["values"].chunk_bytes > most:
        raise Refused(f"{place}: {name} cannot compress chunks of {format_size(most)} or more. Use --codec zstd.")
