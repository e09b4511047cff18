"""The sources of a linked output, which are read only while they are as they were when it was made."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.common.words import shell_command
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format.base import ShardFile
from h5convert.format.links import Links
from h5convert.format.read.cached_files import CachedFiles, ShardOrigin
from h5convert.format.read.files import Files
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile, Stamp, Storage
from h5convert.storage.local import LOCAL
from h5convert.storage.many import map_requests

_PAUSES_FOR_A_CHECK = 20  # after a look at more, the next waits this many times as long as that took


def place_of(folder: str) -> str:
    """What `Links.place` has of the sources' folder."""
    return digest(ascii(folder.rstrip("/") if storages.is_url(folder) else os.path.realpath(folder)))


def _location(folder: str, name: str) -> str:
    if storages.is_url(name) or os.path.isabs(name):
        return name
    return f"{folder.rstrip('/')}/{name}" if storages.is_url(folder) else os.path.normpath(os.path.join(folder, name))


class Sources:
    """A file counts as unchanged if it has its size, and its time of modification to the nanosecond.

    In the place where it was linked it must also have its change time, which catches a copy that kept the other.
    """

    def __init__(self, out: str, links: Links, folder: str | None, options: storages.StorageOptions | None) -> None:
        """`folder` is where the user says that they lie now."""
        self._out = out
        self._options = options
        self.folder = folder or _location(out if storages.is_url(out) else os.path.realpath(out), links.folder)
        if folder and not storages.is_url(folder) and os.path.isfile(folder):
            raise InvalidArgument(f"sources={folder!r} is a file. Give the folder in which the sources lie.")
        place = place_of(self.folder)
        self._has_moved = folder is not None or place != links.place
        self._stamps: dict[str, Stamp] = {}
        self.files: list[ShardFile] = []
        for name, size, modified, version in links.sources:
            location = _location(self.folder, name)
            self._stamps[location] = Stamp(size, modified, version)
            self.files.append(ShardFile(location, size, size, f"{place} {name!a} {modified} {version}"))
        self.is_remote = storages.is_url(self.folder)
        self._next_check = 0.0
        self._thread = threading.local()

    def check(self, files: Sequence[ShardFile]) -> None:
        """Raise if one of these is missing, or has changed."""
        if not self.is_remote:  # this runs before each batch, so it is kept short
            files = [file for file in files if LOCAL.stamp(file.path) != self._stamps[file.path]]
        map_requests(self._stamp, files, not self.is_remote)

    @contextlib.contextmanager
    def one_read(self) -> Iterator[None]:
        """Within this, a thread looks at each source once, however many fields it takes from it."""
        self._thread.checked = set()
        try:
            yield
        finally:
            del self._thread.checked

    def check_before_reading(self, files: Sequence[ShardFile]) -> None:
        """As `check`, but not every time if they are many."""
        checked: set[str] = getattr(self._thread, "checked", set())
        files = [file for file in files if file.path not in checked]
        checked.update(file.path for file in files)
        started = time.monotonic()
        if len(files) <= LIMITS.always_checked_sources:
            self.check(files)
        elif started >= self._next_check:
            self.check(files)
            self._next_check = started + _PAUSES_FOR_A_CHECK * (time.monotonic() - started)

    def open(self, file: ShardFile) -> OpenFile:
        storage = self._storage(file)
        try:
            if not storage.is_local:  # an object is compared with its stamp by each read
                return storage.open(file.path, self._stamps[file.path])
            opened = storage.open(file.path)
        except OSError as error:
            raise self.damaged(file, f"cannot be read: {error.strerror}") from None
        self._stamp(file)  # afterwards, so that it is this very file that was opened
        return opened

    def damaged(self, file: ShardFile, cause: str) -> Damaged:
        """What to raise about a source. If it has changed, that is raised instead."""
        self._stamp(file)
        return Damaged(f"{file.path}: this source of {self._out} {cause}. Check it, or restore it from a copy.")

    def _stamp(self, file: ShardFile) -> None:
        expected, now = self._stamps[file.path], self._storage(file).stamp(file.path)
        if now == expected or (self._has_moved and now is not None and now[:2] == expected[:2]):
            return
        command = shell_command(["h5convert", "convert", "-o", self._out])
        if now is None:
            raise Damaged(
                f"{file.path}: this source is missing, and {self._out} is linked to it. If the sources have moved, say "
                f"where to with ShardDataset(..., sources=FOLDER), or convert them again. If it is gone, run: {command}"
            )
        change = (
            "has been cut short, or replaced by a smaller file,"
            if now.size < expected.size
            else "has changed, or been replaced,"
        )
        raise Damaged(f"{file.path}: this source {change} since {self._out} was linked to it. Run: {command}")

    def _storage(self, file: ShardFile) -> Storage:
        return storages.of(file.path, self._options)


class SourceFiles(Files):
    """Read where they lie."""

    sources: Sources

    @property
    def is_watched(self) -> bool:
        """Whether a read has to look at its sources first. One from the cache or from a bucket sees no later bytes."""
        return not self.is_cached and not self.sources.is_remote

    def open_original(self, shard: ShardFile) -> OpenFile:
        return self.sources.open(shard)

    def unopened(self, shard: ShardFile, error: OSError) -> Damaged:
        return self.unreadable(shard, error)

    def unreadable(self, shard: ShardFile, error: EOFError | OSError) -> Damaged:
        return self.damaged(shard, f"cannot be read: {getattr(error, 'strerror', None) or 'it ends too early'}")

    def damaged(self, shard: ShardFile, cause: str) -> Damaged:
        return self.sources.damaged(shard, cause)


class CachedSourceFiles(SourceFiles, CachedFiles):
    """Read through the cache."""

    def origin_of(self, shard: ShardFile) -> ShardOrigin:
        return _SourceOrigin(self, shard)


class _SourceOrigin(ShardOrigin):
    """A source has no checksums. Its stamp is checked with each fetch."""

    def fetch(self, offset: int, size: int) -> memoryview:
        return self._download(offset, size)

    def checks_parts(self) -> bool:
        return True
