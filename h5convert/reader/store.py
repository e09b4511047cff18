"""An opened output: its manifest, and a reader for each column."""

import os
from functools import cached_property
from typing import Any

from h5convert.common.memory import Buffers
from h5convert.errors import Damaged
from h5convert.format import manifest as manifests
from h5convert.format.base import ShardFile
from h5convert.format.files import Files
from h5convert.format.manifest import Column, Manifest
from h5convert.format.names import MANIFEST
from h5convert.reader.columns import ColumnReader
from h5convert.storage import stamp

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

    def reader(self, column: Column) -> ColumnReader:
        reader = self._readers.get(column.folder)
        return reader or self._readers.setdefault(column.folder, ColumnReader(column, self.path, self._files))
