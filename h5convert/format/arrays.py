"""Writes one shard of a plain array, and opens all its shards for reading, in whichever format it has."""

from collections.abc import Sequence
from functools import partial

from h5convert.format import npy, zarr
from h5convert.format.base import ArraySpec, ParallelMap, ShardFile, ShardWriter, in_turn
from h5convert.format.codecs import UNCOMPRESSED, codec
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.chunks import EncodedChunks, PlainChunks
from h5convert.format.read.files import Files
from h5convert.format.read.maps import stored_bytes_in_memory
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
    mapped = stored_bytes_in_memory(shards, files)
    return ChunkReader(EncodedChunks(spec, shards, files, partial(zarr.read_index, spec), decode, mapped))
