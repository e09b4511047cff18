"""Opens shard files for reading: checked, and never too many at once."""

import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from h5convert.common.memory import Array, Lru
from h5convert.errors import Damaged
from h5convert.storage.local import Descriptor
from h5convert.storage.machine import descriptor_budget

if TYPE_CHECKING:
    from h5convert.format.base import ShardFile


class Handle(Descriptor):
    index: Array  # of a Zarr shard; it leaves memory with the descriptor


_open: Lru[Handle] = Lru(descriptor_budget())  # for the whole process, however many datasets it has


class Files:
    """The files of one output. `guard` raises if that output has been replaced."""

    def __init__(self, guard: Callable[[], None] = lambda: None) -> None:
        self.guard = guard
        self.decoded: Lru[bytes] = Lru(4 << 20)
        self._keys: dict[str, object] = {}
        weakref.finalize(self, _close, self._keys)

    def open(self, shard: "ShardFile") -> Handle:
        """A fresh descriptor of a shard that belongs to the output, and has its full size."""
        try:
            handle = Handle(shard.path)
        except OSError as error:
            raise self.unopened(shard, error) from None
        self.guard()  # a commit removes the manifest first, so a file opened before this check is ours
        self.check_size(shard, handle.size())
        return handle

    def cached(self, shard: "ShardFile", opener: Callable[["ShardFile"], Handle]) -> Handle:
        key = self._keys.get(shard.path) or self._keys.setdefault(shard.path, object())
        if handle := _open.get(key):
            return handle
        _open.limit = descriptor_budget()
        return _open.put(key, opener(shard))

    def check(self, shard: "ShardFile") -> None:
        try:
            self.check_size(shard, os.stat(shard.path).st_size)
        except OSError as error:
            raise self.unopened(shard, error) from None

    def check_size(self, shard: "ShardFile", size: int) -> None:
        if size != shard.size:
            state = "truncated" if size < shard.size else "too long"
            raise self.damaged(shard, f"is {state}: it has {size:,} bytes, and should have {shard.size:,}")

    def unopened(self, shard: "ShardFile", error: OSError) -> Damaged:
        if isinstance(error, FileNotFoundError):
            return self.damaged(shard, "is missing")
        return Damaged(f"{shard.path}: this shard cannot be read: {error.strerror}.")

    def damaged(self, shard: "ShardFile", cause: str) -> Damaged:
        self.guard()
        return Damaged(f"{shard.path}: this shard {cause}. Run `h5convert convert` again to rewrite it.")


def _close(keys: dict[str, object]) -> None:
    for key in keys.values():
        _open.discard(key)
