"""Writes one shard of a plain array, and opens all its shards for reading, in whichever format it has."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from h5convert.format import npy, zarr
from h5convert.format.base import ArraySpec, ParallelMap, ShardFile, ShardWriter, in_turn
from h5convert.format.codecs import UNCOMPRESSED, codec
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.chunks import EncodedChunks, PlainChunks
from h5convert.format.read.files import Files
from h5convert.storage.new_file import NewFile


def shard_writer(path: str, spec: ArraySpec, rows: int | None, parallel_map: ParallelMap = in_turn) -> ShardWriter:
    """A writer for one shard of `rows` rows, or of as many as come, in a new local file."""
    if spec.format == "npy":
        return npy.NpyWriter(NewFile.create(path), spec, rows or 0)
    return zarr.ZarrWriter(NewFile.create(path), spec, parallel_map)


def open_array(spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> ChunkReader:
    """The rows of these shards, end to end. No file is opened until a row of it is read."""
    if spec.format == "npy":
        return ChunkReader(PlainChunks(spec, shards, files, partial(npy.header, spec)))
    if spec.codec == UNCOMPRESSED:  # the rows lie as in an npy file that has no header
        return ChunkReader(PlainChunks(spec, shards, files, lambda rows: b""))
    decode = codec(str(spec.codec), spec.dtype.itemsize).decode
    mapped = None if files.is_cached else open_bytes(shards, files).mapped_views
    return ChunkReader(EncodedChunks(spec, shards, files, partial(zarr.read_index, spec), decode, mapped))


def open_bytes(shards: Sequence[ShardFile], files: Files, run_bytes: int = 1) -> ChunkReader:
    """Whole files as one array of bytes. `run_bytes` is the size of the runs to be taken, if they have one."""
    spec = ArraySpec("", None, np.dtype(np.uint8), (), 1, None)
    whole = [shard._replace(rows=shard.size) for shard in shards]
    return ChunkReader(PlainChunks(spec, whole, files, lambda rows: b"", run_bytes))
