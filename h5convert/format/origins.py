"""Where the files that a reader opens come from: the shards of an output, or the HDF5 sources that it is linked to.

An origin opens its files only while they are the right ones, and words the errors about them.
"""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from h5convert import storage as storages
from h5convert.common.digests import Hasher, digest
from h5convert.common.memory import Lru
from h5convert.common.words import shell_command
from h5convert.errors import Damaged, InvalidArgument, Refused
from h5convert.format import block_checksums
from h5convert.format.links import Links
from h5convert.format.shards import ShardFile
from h5convert.limits import LIMITS
from h5convert.storage import paths
from h5convert.storage.base import OpenFile, Stamp, Storage
from h5convert.storage.cached_file import Original
from h5convert.storage.local import LOCAL

_ATTEMPTS = 3  # to get bytes that have the right checksum
_SIDE_FILE_BYTES = 32 << 20  # of block checksums that are kept, which is enough for 64 GiB of shards
_PAUSES_FOR_A_CHECK = 20  # after a check of many sources, the next waits this many times as long as that took


class FileOrigin(ABC):
    """The place that some files are read from."""

    storage: Storage

    @abstractmethod
    def open(self, file: ShardFile) -> OpenFile:
        """Open a file, or raise Damaged if it is not the one that the manifest describes."""

    @abstractmethod
    def damaged(self, file: ShardFile, cause: str) -> Damaged:
        """Return the error about a damaged file. If the file has merely been replaced, raise that instead."""

    @abstractmethod
    def unreadable(self, file: ShardFile, error: EOFError | OSError) -> Damaged:
        """Return the error about a read that failed."""

    @abstractmethod
    def original(self, file: ShardFile) -> Original:
        """Return what the cache needs to download blocks of a file."""

    def raise_if_failed(self) -> None:
        """Raise if a checksum has proved wrong in the background, too late for the read that it concerned."""

    def _download(self, file: ShardFile, offset: int, size: int) -> memoryview:
        try:
            return self.open(file).view(offset, size)
        except (EOFError, OSError) as error:
            raise self.unreadable(file, error) from None


class OutputShards(FileOrigin):
    """The shard files of the output at `root`. `guard` raises if that output has been replaced since it was opened."""

    def __init__(self, root: str, storage: Storage, guard: Callable[[], None] = lambda: None) -> None:
        self.storage = storage
        self._root = root
        self._guard = guard
        self._stamps: dict[str, Stamp] = {}  # of the files that are known to belong to the output
        self._side_files: Lru[bytes] = Lru(_SIDE_FILE_BYTES)
        self._failure: str | None = None

    def _location(self, path: str) -> str:
        return self._root + self.storage.quote(path[len(self._root) :]) if path.startswith(self._root) else path

    def open(self, file: ShardFile) -> OpenFile:
        known = self._stamps.get(file.path)
        try:
            opened = self.storage.open(self._location(file.path), known)
        except FileNotFoundError:
            raise self.damaged(file, "is missing") from None
        except OSError as error:
            raise Damaged(f"{file.path}: this shard cannot be read: {error.strerror}.") from None
        if known is None or not self.storage.checks_each_read:
            self._guard()  # a commit removes the manifest first, so a file that was opened before this passes is ours
            if stamp := opened.version():
                self._stamps[file.path] = stamp
        self._check_size(file, opened.size())
        return opened

    def check(self, files: Sequence[ShardFile]) -> None:
        """Raise if one of these shards is missing, or has the wrong size."""
        try:
            stamps = self.storage.stamps_below(self._root, [file.path for file in files])
        except Refused:  # a web server, or keys that may not list. Then each shard is checked when it is first read
            return
        self._guard()
        for file, stamp in zip(files, stamps, strict=True):
            if stamp is None or stamp.size != file.size:
                self.open(file)  # which raises with the cause
            else:
                self._stamps[file.path] = stamp

    def _check_size(self, file: ShardFile, size: int) -> None:
        if size != file.size:
            state = "truncated" if size < file.size else "too long"
            raise self.damaged(file, f"is {state}: it has {size:,} bytes, and should have {file.size:,}")

    def damaged(self, file: ShardFile, cause: str) -> Damaged:
        self._guard()
        return Damaged(f"{file.path}: this shard {cause}. Run `h5convert convert` again to rewrite it.")

    def unreadable(self, file: ShardFile, error: EOFError | OSError) -> Damaged:
        if isinstance(error, EOFError):
            return self.damaged(file, "was truncated while it was open")
        self._guard()
        return Damaged(
            f"{file.path}: this shard can no longer be read: {error.strerror or error}. "
            "If the output was updated while it was open, open it again."
        )

    # Downloads for the cache

    def original(self, file: ShardFile) -> Original:
        def report_damage() -> Damaged:
            self._failure = str(self._wrong_checksum(file))
            return Damaged(self._failure)

        return Original(file.xxh3, partial(self._fetch, file), lambda: bool(self._side_file(file)), report_damage)

    def raise_if_failed(self) -> None:
        if self._failure:
            raise Damaged(self._failure)

    def _fetch(self, file: ShardFile, offset: int, size: int) -> memoryview:
        """Download a range and check it, unless it is a part of a shard that has no checksums for its blocks."""
        self.raise_if_failed()
        is_whole = size == file.size
        sums = b"" if is_whole else self._side_file(file)
        start, stop = offset, offset + size
        if sums:
            start -= start % block_checksums.BLOCK_BYTES
            stop = min(stop + -stop % block_checksums.BLOCK_BYTES, file.size)
        for _ in range(_ATTEMPTS):
            data = self._download(file, start, stop - start)
            if is_whole and Hasher(data).hexdigest() != file.xxh3:
                continue
            if not sums or block_checksums.match(sums, start, data):
                return data[offset - start : offset - start + size]
        raise self._wrong_checksum(file)

    def _download(self, file: ShardFile, offset: int, size: int) -> memoryview:
        try:
            return self.open(file).view(offset, size)
        except (EOFError, OSError):
            # The same output may have been uploaded again. If it is another one, the guard says so now.
            self._stamps.pop(file.path, None)
            return super()._download(file, offset, size)

    def _side_file(self, file: ShardFile) -> bytes:
        """Return the checksums of a shard's blocks. Small shards and those of releases 0.1 and 0.2 have none."""
        sums = b"" if file.size <= block_checksums.BLOCK_BYTES else self._side_files.get(file.path)
        if sums is not None:
            return sums
        root = self._root.rstrip("/")
        path = f"{root}/{block_checksums.side_file_of(file.path[len(root) + 1 :])}"
        for _ in range(_ATTEMPTS):
            try:
                sums = block_checksums.read(self.storage, self._location(path))
            except OSError as error:
                raise self.unreadable(file, error) from None
            if sums is None or block_checksums.is_sound(sums, file.xxh3):
                return self._side_files.put(file.path, sums or b"", len(sums or b""))
        raise self.damaged(file, f"has a damaged file of checksums, {path}")

    def _wrong_checksum(self, file: ShardFile) -> Damaged:
        return self.damaged(file, "is damaged, or was on its way here: its checksum is wrong")


_this_thread = threading.local()


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """Check each linked source only once inside this block, however many fields are read from it."""
    _this_thread.checked = set()
    try:
        yield
    finally:
        _this_thread.checked = None


def place_of(folder: str) -> str:
    """Return the hash by which a manifest remembers where the folder of its linked sources was."""
    return digest(ascii(paths.resolved(folder)))


class LinkedSources(FileOrigin):
    """The HDF5 files of a linked output, which are read only while they are as they were when it was made.

    A file counts as unchanged if it has the same size and time of modification. In the place where it was linked it
    must also have the same change time, which catches a copy that kept the other two.
    """

    def __init__(self, out: str, links: Links, moved_to: str | None, options: storages.StorageOptions | None) -> None:
        self._out = out
        self._options = options
        folder = moved_to or storages.joined(paths.resolved(out), links.folder)
        self.storage = storages.of(folder, options)
        if moved_to and LOCAL.is_file(moved_to):
            raise InvalidArgument(f"sources={moved_to!r} is a file. Give the folder in which the sources lie.")
        place = place_of(folder)
        self._has_moved = moved_to is not None or place != links.place
        self._stamps: dict[str, Stamp] = {}
        self.files: list[ShardFile] = []
        for name, size, modified, version in links.sources:
            location = storages.joined(folder, name)
            self._stamps[location] = Stamp(size, modified, version)
            self.files.append(ShardFile(location, size, size, f"{place} {name!a} {modified} {version}"))
        self._next_check = 0.0

    def check(self, files: Sequence[ShardFile]) -> None:
        """Raise if one of these sources is missing, or has changed."""
        self.storage.map(self._check_stamp, files)

    def check_before_reading(self, files: Sequence[ShardFile]) -> None:
        """Check the sources of one read. If they are many, they are checked only now and then."""
        if self.storage.checks_each_read:
            return
        if (checked := getattr(_this_thread, "checked", None)) is not None:
            files = [file for file in files if file.path not in checked]
            checked.update(file.path for file in files)
        started = time.monotonic()
        if len(files) <= LIMITS.always_checked_sources:
            self.check(files)
        elif started >= self._next_check:
            self.check(files)
            self._next_check = started + _PAUSES_FOR_A_CHECK * (time.monotonic() - started)

    def open(self, file: ShardFile) -> OpenFile:
        try:
            opened = storages.of(file.path, self._options).open(file.path, self._stamps[file.path])
        except OSError as error:
            raise self.unreadable(file, error) from None
        if opened.version() is None:  # or else each read compares it with the stamp
            self._check_stamp(file)  # after opening, so that it is this very file that was checked
        return opened

    def original(self, file: ShardFile) -> Original:
        # A source has no checksum. Its stamp is compared at each download.
        return Original(file.xxh3, partial(self._download, file), lambda: True, Damaged)

    def damaged(self, file: ShardFile, cause: str) -> Damaged:
        self._check_stamp(file)
        return Damaged(f"{file.path}: this source of {self._out} {cause}. Check it, or restore it from a copy.")

    def unreadable(self, file: ShardFile, error: EOFError | OSError) -> Damaged:
        return self.damaged(file, f"cannot be read: {getattr(error, 'strerror', None) or 'it ends too early'}")

    def _check_stamp(self, file: ShardFile) -> None:
        expected, now = self._stamps[file.path], storages.of(file.path, self._options).stamp(file.path)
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
