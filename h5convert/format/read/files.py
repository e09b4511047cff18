"""Opens shard files for reading: checked, and never too many at once."""

import errno
import weakref
from collections.abc import Callable, Sequence
from typing import cast

from h5convert import storage as storages
from h5convert.common.memory import Array, Lru
from h5convert.errors import Damaged, Refused
from h5convert.format.base import ByteRanges, ShardFile
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile, Stamp, Storage
from h5convert.storage.machine import descriptor_budget, disk_reads
from h5convert.storage.ranges import RemoteFile

Opener = Callable[[ShardFile], "Handle"]


class Handle(OpenFile):
    """The type of an open shard: any open file, on which a Zarr reader keeps the index, so that they go together."""

    index: Array


_open: Lru[Handle] = Lru(descriptor_budget())  # for the whole process, however many datasets it has


class Files:
    """The files of one output, read where they lie.

    `guard` raises if that output has been replaced. Without `storage`, each file's location decides.
    """

    is_cached = False

    def __init__(
        self, guard: Callable[[], None] = lambda: None, storage: Storage | None = None, root: str = ""
    ) -> None:
        self.guard = guard
        self.mappable = storage is None or storage.is_local
        self.decoded: Lru[memoryview] = Lru(LIMITS.decoded_bytes)
        self._storage = storage
        self._root = root
        self._stamps: dict[str, Stamp] = {}  # of the objects that are known to belong to the output
        self._keys: dict[str, object] = {}  # our entries in `_open`, by path
        weakref.finalize(self, _close, self._keys)

    def open(self, shard: ShardFile) -> Handle:
        """A shard that belongs to the output and has its full size, freshly opened."""
        file = self.open_original(shard)
        return cast(Handle, RemoteFile(file, shard.path, None) if storages.is_url(shard.path) else file)

    def open_original(self, shard: ShardFile) -> OpenFile:
        # A commit removes the manifest first. So a file that was opened before the guard passes is ours, and so is an
        # object whose stamp was taken before.
        storage = self._storage or storages.of(shard.path)
        location = self._location(shard.path)
        try:
            if storage.is_local:
                file = storage.open(location)
                self.guard()
            else:
                file = storage.open(location, self._stamps.get(shard.path) or self._learn_stamp(storage, shard))
        except OSError as error:
            raise self.unopened(shard, error) from None
        self.check_size(shard, file.size())
        return file

    def _location(self, path: str) -> str:
        if not storages.is_web(self._root):
            return path
        return self._root + path[len(self._root) :].replace("%", "%25")  # a field's folder may hold a %

    def _learn_stamp(self, storage: Storage, shard: ShardFile) -> Stamp:
        stamp = storage.stamp(self._location(shard.path))
        if stamp is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", shard.path)
        self.guard()
        self._stamps[shard.path] = stamp
        return stamp

    def forget_stamp(self, shard: ShardFile) -> None:
        self._stamps.pop(shard.path, None)

    def cached(self, shard: ShardFile, opener: Opener) -> Handle:
        """What `opener` gave for this shard lately, or gives now."""
        key = self._keys.get(shard.path) or self._keys.setdefault(shard.path, object())
        if handle := _open.get(key):
            return handle
        _open.limit = descriptor_budget()
        return _open.put(key, opener(shard))

    def drop_bad_copies(self, shard: ShardFile) -> bool:
        """After a shard has read as damaged. Whether that was a copy, so that another try may succeed."""
        return False

    def announce(self, ranges: ByteRanges) -> None:
        """Have these bytes downloaded in the background, if they have to be."""

    def slow_reads(self) -> int:
        """A count that grows by about one for each page that a read had to wait for."""
        return disk_reads()

    def check(self, shards: Sequence[ShardFile]) -> None:
        """Raise if one of these is missing, or has the wrong size."""
        storage = self._storage or storages.of(self._root)
        if not storage.is_local:
            self._check_by_listing(storage, shards)
            return
        for shard in shards:
            stamp = storage.stamp(shard.path)
            if stamp is None or stamp.size != shard.size:
                self.open_original(shard)  # which says why

    def _check_by_listing(self, storage: Storage, shards: Sequence[ShardFile]) -> None:
        try:
            listing = storage.files_below(self._root)
        except Refused:  # a web server, or keys that may only read: each shard is checked when it is first read
            return
        self.guard()
        for shard in shards:
            stamp = listing.get(shard.path[len(self._root) + 1 :])
            if stamp is None:
                raise self.damaged(shard, "is missing")
            self.check_size(shard, stamp.size)
            self._stamps[shard.path] = stamp

    def check_size(self, shard: ShardFile, size: int) -> None:
        if size != shard.size:
            state = "truncated" if size < shard.size else "too long"
            raise self.damaged(shard, f"is {state}: it has {size:,} bytes, and should have {shard.size:,}")

    def unopened(self, shard: ShardFile, error: OSError) -> Damaged:
        if isinstance(error, FileNotFoundError):
            return self.damaged(shard, "is missing")
        return Damaged(f"{shard.path}: this shard cannot be read: {error.strerror}.")

    def unreadable(self, shard: ShardFile, error: EOFError | OSError) -> Damaged:
        """What to raise when a read fails. If the output has been replaced, that is the cause."""
        if isinstance(error, EOFError):
            return self.damaged(shard, "was truncated while it was open")
        self.guard()
        return Damaged(
            f"{shard.path}: this shard can no longer be read: {error.strerror or error}. "
            "If the output was updated while it was open, open it again."
        )

    def damaged(self, shard: ShardFile, cause: str) -> Damaged:
        """What to raise about a shard. If the output has been replaced, that is raised instead."""
        self.guard()
        return Damaged(f"{shard.path}: this shard {cause}. Run `h5convert convert` again to rewrite it.")


def _close(keys: dict[str, object]) -> None:
    for key in keys.values():
        _open.discard(key)
