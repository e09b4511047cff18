"""Plain arrays in shard files. A format writes one shard, and reads rows of a run of shards."""

from collections.abc import Sequence

from h5convert.format import npy, zarr
from h5convert.format.base import ArraySpec, ParallelMap, ShardFile, ShardWriter, StoredArray, in_turn
from h5convert.format.files import Files
from h5convert.format.raw import open_raw


def shard_writer(path: str, spec: ArraySpec, rows: int | None, parallel_map: ParallelMap = in_turn) -> ShardWriter:
    """A writer for one shard of `rows` rows, or of as many as come."""
    if spec.format == "npy":
        return npy.NpyWriter(path, spec, rows)
    return zarr.ZarrWriter(path, spec, parallel_map)


def open_array(spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> StoredArray:
    if spec.format == "npy":
        return open_raw(spec, shards, files, lambda rows: npy.header(spec, rows))
    if spec.codec == "none":  # we write chunks in order and without gaps, so the rows lie as in an npy file
        return open_raw(spec, shards, files, lambda rows: b"")
    return zarr.CompressedArray(spec, shards, files)
