"""An opened output: its manifest, and a reader for each column."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from h5convert import manifest as manifests
from h5convert.columns import unpack
from h5convert.errors import Damaged
from h5convert.formats import open_array
from h5convert.formats.base import ShardFile, StoredArray
from h5convert.formats.files import Files
from h5convert.layout import MANIFEST
from h5convert.manifest import Column, Manifest
from h5convert.memory import Allocator, Array, Buffers, Indices
from h5convert.system import stamp

_CHECKED_AT_ONCE = 2000  # shards; in a larger output each is checked when it is first read


class Guard:
    """Raises once the output in a folder is no longer the one that was opened."""

    def __init__(self, path: str, content_id: str | None) -> None:
        self.path, self.id = path, content_id
        self._stamp: object = ()

    def load(self) -> Manifest:
        seen = stamp(os.path.join(self.path, MANIFEST))
        manifest = manifests.load(self.path)
        if self.id not in (None, manifest.id):
            raise Damaged(f"{self.path}: the output was updated after it was opened. Open it again.")
        self.id, self._stamp = manifest.id, seen
        return manifest

    def __call__(self) -> None:
        if stamp(os.path.join(self.path, MANIFEST)) != self._stamp:
            self.load()


class Store:
    """Pickles as a path and a content id, so that a worker notices an update."""

    def __init__(self, path: str, content_id: str | None = None, decoded_bytes: int = 0) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.buffers = Buffers(4)
        self._guard = Guard(self.path, content_id)
        self._files = Files(self._guard)
        self._readers: dict[str, ColumnReader] = {}
        self.keep_decoded(decoded_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self._guard.id, self._files.decoded.limit)

    @cached_property
    def manifest(self) -> Manifest:
        return self._guard.load()  # lazily, so that in a worker the error reaches the training loop

    def keep_decoded(self, nbytes: int) -> None:
        """Make room for this much of decompressed chunks."""
        self._files.decoded.limit = max(self._files.decoded.limit, nbytes)

    def check(self, columns: list[Column]) -> None:
        """Fail now rather than in the middle of an epoch."""
        if sum(len(column.shards) for column in columns) <= _CHECKED_AT_ONCE:
            for column in columns:
                for name, record in column.files():
                    self._files.check(ShardFile(os.path.join(self.path, name), record["rows"], record["bytes"]))

    def reader(self, column: Column) -> "ColumnReader":
        reader = self._readers.get(column.folder)
        return reader or self._readers.setdefault(column.folder, ColumnReader(column, self.path, self._files))


class ColumnReader:
    """Rows of a dense column come as an array, all others as a list. Callers check the bounds."""

    def __init__(self, column: Column, path: str, files: Files) -> None:
        self.column, self._path, self._files = column, path, files
        self._parts: dict[int, dict[str, StoredArray]] = {}
        self._starts = np.cumsum([0, *(shard["rows"] for shard in column.shards)])
        self._dense = self._open("values", range(len(column.shards))) if column.encoding.dense else None

    def _open(self, part: str, numbers: range) -> StoredArray:
        records = [self.column.shards[number]["files"][part] for number in numbers]
        shards = [
            ShardFile(os.path.join(self._path, self.column.path(part, number)), record["rows"], record["bytes"])
            for number, record in zip(numbers, records, strict=True)
        ]
        return open_array(self.column.encoding.parts[part], shards, self._files)

    def read(self, start: int, stop: int) -> Array | list[Any]:
        return self._dense.read(start, stop) if self._dense else self.take(np.arange(start, stop))

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        if self._dense:
            return self._dense.take(rows, allocate)
        values: list[Any] = [None] * len(rows)
        numbers = self._starts.searchsorted(rows, "right") - 1
        for number in set(numbers.tolist()):
            if number not in self._parts:
                shard = range(number, number + 1)
                self._parts[number] = {part: self._open(part, shard) for part in self.column.encoding.parts}
            places = np.flatnonzero(numbers == number)
            found = unpack(self.column.encoding, self._parts[number], rows[places] - self._starts[number])
            for place, value in zip(places.tolist(), found, strict=True):
                values[place] = value
        return values
