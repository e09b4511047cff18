"""Writes one shard of a plain array, and opens all its shards for reading, in whichever format it has."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from h5convert.format.base import ArraySpec, ParallelMap, ShardFile, ShardWriter, in_turn
from h5convert.format.formats import FORMATS
from h5convert.storage.new_file import NewFile

if TYPE_CHECKING:  # a conversion only writes, and starts sooner without the readers
    from h5convert.format.files import Files
    from h5convert.format.stored import StoredArray


def shard_writer(path: str, spec: ArraySpec, rows: int | None, parallel_map: ParallelMap = in_turn) -> ShardWriter:
    """A writer for one shard of `rows` rows, or of as many as come, in a new local file."""
    writer: ShardWriter = _module(spec).make_writer(NewFile.create(path), spec, rows, parallel_map)
    return writer


def open_array(spec: ArraySpec, shards: Sequence[ShardFile], files: "Files") -> "StoredArray":
    """The rows of these shards, end to end. No file is opened until a row of it is read."""
    array: StoredArray = _module(spec).make_reader(spec, shards, files)
    return array


def _module(spec: ArraySpec) -> ModuleType:
    return import_module(f"h5convert.format.{FORMATS[spec.format].module}")
