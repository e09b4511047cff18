"""A folder of cached blocks with a bounded size, which all processes of one user share without a server.

    parts/NAME    a block that is being downloaded. Whoever downloads it holds an flock, which ends with its process
    blocks/NAME   a whole block, which got here by rename. It ends with the digest of its bytes
    ledger        how many bytes those files take. After a kill it may count too many, but never too few

A block's access time says when it was last used. Its modification time is a seal: a value that differs with each start
of the machine. A crash or a stray write breaks the seal, and only then is the digest checked. So no block has to be
synced when it is written, or hashed when it is read.
"""

import contextlib
import errno
import os
import re
import struct
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

from h5convert.common.digests import Hasher, digest
from h5convert.errors import Refused
from h5convert.limits import LIMITS
from h5convert.storage.local import LOCAL, Descriptor
from h5convert.storage.machine import boot_id, private_folder, user_cache_folder

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_PARTS = "parts"
_BLOCKS = "blocks"
_BLOCK_NAME = re.compile(r"[0-9a-f]{32}-\d+-\d+\.block")  # no other file is ever counted or removed
_LEDGER = struct.Struct("<qqq")
_DIGEST_BYTES = 16
_DISK_BLOCK_BYTES = 4096
_SHARE_OF_FREE_SPACE = 0.5  # the default size
_SHARE_AFTER_A_FULL_DISK = 0.9  # of what the cache held when a write failed
_GENERATIONS_PER_TURNOVER = 8


class CachedBlock(NamedTuple):
    """The name of a block's file, and the size of its data."""

    name: str
    size: int


def has_locks() -> bool:
    """Return whether this system has flock, without which there is no cache."""
    return fcntl is not None and sys.platform != "win32"


_lockable_files: dict[int, weakref.ref["LockableFile"]] = {}  # by descriptor


class LockableFile(Descriptor):
    """An open file of the cache. Its lock belongs to this object, so it keeps other threads out too."""

    def __init__(self, path: str, flags: int) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        _lockable_files[self.fd] = weakref.ref(self)

    def lock(self, wait: bool = False) -> bool:
        """Lock the file. Return False if someone else has the lock, unless told to wait for it."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_in_place(self) -> bool:
        """Return whether the file has been neither renamed nor removed since it was opened."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except FileNotFoundError:
            return False

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self.fd, data, offset)
            offset, data = offset + written, data[written:]

    def release(self) -> None:
        """Unlock the file and close it. Closing alone would leave the lock with a child that was forked meanwhile."""
        if self.fd >= 0:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        descriptor, self.fd = self.fd, -1
        if descriptor >= 0:
            os.close(descriptor)


def _close_inherited_files() -> None:
    """Close the cache's files in a forked child, which must not keep a lock alive if its parent is killed."""
    for reference in list(_lockable_files.values()):
        if file := reference():
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_files)


@dataclass
class _Ledger:
    """The content of the file `ledger`."""

    used: int = -1  # negative until the files have been counted
    generation: int = 0
    added_in_generation: int = 0

    @staticmethod
    def read(file: LockableFile) -> "_Ledger":
        data = os.pread(file.fd, _LEDGER.size, 0)
        return _Ledger(*_LEDGER.unpack(data)) if len(data) == _LEDGER.size else _Ledger()

    def write(self, file: LockableFile) -> None:
        os.pwrite(file.fd, _LEDGER.pack(*astuple(self)), 0)


class Cache:
    """The blocks in one folder. To add a block, `claim` it, `reserve` room for it, and `store` it."""

    def __init__(self, folder: str, size: int | None) -> None:
        self.folder = folder
        self.misses = 0  # how often a reader in this process has had to wait for a block
        self._boot = boot_id()
        self._seal = int(digest(self._boot)[:7], 16) * 2 * 10**9  # even seconds, which any file system can store
        self._to_evict: list[tuple[int, str]] = []  # the time of the last use and the path of each, the oldest last
        self._make_folders()
        self._open_ledger().lock()  # fails where locks are switched off
        self.size = size or max(1, int((LOCAL.free_space(folder) + self._used()) * _SHARE_OF_FREE_SPACE))
        self.limit = self.size  # lower than the size once the disk has been full

    def _make_folders(self) -> None:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        for name in (_PARTS, _BLOCKS):
            os.makedirs(f"{self.folder}/{name}", exist_ok=True)

    def _path(self, block: CachedBlock) -> str:
        return f"{self.folder}/{_BLOCKS}/{block.name}"

    # Reading

    def open(self, block: CachedBlock, check: bool = False) -> LockableFile | None:
        """Open a block, or return None if it is absent. An open block stays readable when it is evicted.

        A block that proves damaged is removed. With `check`, its digest is compared even if its seal is whole.
        """
        try:
            file = LockableFile(self._path(block), os.O_RDONLY)
        except FileNotFoundError:
            return None
        status = os.fstat(file.fd)
        is_sound = status.st_size == block.size + _DIGEST_BYTES
        if is_sound and (check or status.st_mtime_ns != self._seal):
            is_sound = Hasher(file.read(0, block.size)).digest() == file.read(block.size, _DIGEST_BYTES)
        if not is_sound:
            self.remove(file)
            return None
        self._mark_as_used(file.fd)
        return file

    def has(self, block: CachedBlock) -> bool:
        """Return whether a block's file exists. If it does, that counts as a use."""
        path = self._path(block)
        try:
            if os.stat(path).st_mtime_ns == self._seal:
                self._mark_as_used(path)
        except FileNotFoundError:
            return False
        return True

    def _mark_as_used(self, file: int | str) -> None:
        os.utime(file, ns=(time.time_ns(), self._seal))

    def generation(self) -> int:
        """Return a number that changes whenever enough has been added that blocks may have been evicted."""
        return self._peek_at_ledger().generation

    # Adding and removing

    def claim(self, block: CachedBlock) -> LockableFile | None:
        """Lock the file to download a block into. Return None if the block is here, or someone is fetching it."""
        path = f"{self.folder}/{_PARTS}/{block.name}"
        try:
            part = LockableFile(path, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:  # the user has cleared the cache
            self._make_folders()
            part = LockableFile(path, os.O_RDWR | os.O_CREAT)
        if not part.lock() or not part.is_in_place():
            part.release()
            return None
        if self.has(block):
            self.give_up(part)
            return None
        return part

    def reserve(self, claims: Mapping[CachedBlock, LockableFile]) -> bool:
        """Make room for claimed blocks by evicting the least recently used ones. Return False if they do not fit."""
        sizes = {part: block.size + _DIGEST_BYTES for block, part in claims.items()}
        if sum(sizes.values()) > self.limit:
            return False
        # A part that a killed process left behind has been counted already.
        wanted = sum(_on_disk(size) - _on_disk(part.size()) for part, size in sizes.items())
        with self._ledger() as (ledger, file):
            if not self._make_room(ledger, wanted):
                return False
            ledger.used += wanted
            ledger.added_in_generation += wanted
            if ledger.used > self.limit // 2 and ledger.added_in_generation > self.limit // _GENERATIONS_PER_TURNOVER:
                ledger.generation += 1
                ledger.added_in_generation = 0
            ledger.write(file)  # before the files grow, in case we are killed in between
            for part, size in sizes.items():
                os.ftruncate(part.fd, size)
        return True

    def store(self, block: CachedBlock, part: LockableFile, data: memoryview) -> None:
        """Write the data of a claimed block, and make it visible to all readers."""
        part.write(0, data)
        part.write(block.size, memoryview(Hasher(data).digest()))
        if not self._boot:  # then no seal would show a crash
            os.fsync(part.fd)
        self._mark_as_used(part.fd)
        os.rename(part.path, self._path(block))
        part.release()

    def give_up(self, part: LockableFile) -> None:
        """End a claim. Nothing happens if its block has been stored."""
        if part.fd >= 0:
            with contextlib.suppress(OSError):  # what is left is evicted in its turn
                self.remove(part)
            part.release()

    def remove(self, file: LockableFile) -> None:
        """Delete a block or a claimed part."""
        with self._ledger() as (ledger, _):
            ledger.used -= _unlink(file)

    def note_failure(self, error: OSError) -> None:
        """Learn from a write that failed: if the disk is full, stay below what has fitted."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self.limit = min(self.limit, int(self._used() * _SHARE_AFTER_A_FULL_DISK))

    # Staying within the size

    def _open_ledger(self) -> LockableFile:
        return LockableFile(f"{self.folder}/ledger", os.O_RDWR | os.O_CREAT)

    def _peek_at_ledger(self) -> _Ledger:
        try:
            return _Ledger.read(self._open_ledger())
        except OSError:
            return _Ledger()

    def _used(self) -> int:
        return max(0, self._peek_at_ledger().used)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[tuple[_Ledger, LockableFile]]:
        """Lock the ledger, and write it back afterwards."""
        file = self._open_ledger()
        try:
            file.lock(wait=True)
            ledger = _Ledger.read(file)
            if ledger.used < 0:
                self._scan(ledger, share=0.5)
            yield ledger, file
            ledger.write(file)
        finally:
            file.release()

    def _make_room(self, ledger: _Ledger, wanted: int) -> bool:
        shares = iter([0.5, 1])  # first the older half, and if all of that has been used since, the rest
        while ledger.used + wanted > self.limit:
            if self._to_evict:
                ledger.used -= _evict(*self._to_evict.pop())
            elif share := next(shares, None):
                self._scan(ledger, share)
            else:
                return False
        return True

    def _scan(self, ledger: _Ledger, share: float) -> None:
        """Count the files anew, and list the oldest share of them for eviction."""
        sizes = {}
        found = []
        for name in (_PARTS, _BLOCKS):  # in this order, a part that is renamed meanwhile cannot be missed
            with os.scandir(f"{self.folder}/{name}") as entries:
                for entry in entries:
                    if _BLOCK_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            status = entry.stat(follow_symlinks=False)
                            sizes[entry.inode()] = _on_disk(status.st_size)
                            found.append((status.st_atime_ns, entry.path))
        ledger.used = sum(sizes.values())
        self._to_evict = sorted(found)[: min(int(share * len(found)), LIMITS.eviction_candidates)][::-1]


def _evict(last_use: int, path: str) -> int:
    """Delete a file, unless it is being downloaded or has been used since the scan. Return the bytes freed."""
    try:
        file = LockableFile(path, os.O_RDWR)  # NFS locks only what is open for writing
    except FileNotFoundError:
        return 0
    try:
        return _unlink(file) if os.fstat(file.fd).st_atime_ns == last_use and file.lock() else 0
    finally:
        file.release()


def _unlink(file: LockableFile) -> int:
    if not file.is_in_place():
        return 0
    os.unlink(file.path)
    return _on_disk(file.size())


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


_caches: weakref.WeakValueDictionary[tuple[str, int | None], Cache] = weakref.WeakValueDictionary()


def open_cache(parent: str | None, size: int | None) -> Cache:
    """Return this user's cache inside a folder, by default the user's cache folder with half of its free space."""
    parent = parent or user_cache_folder()
    try:
        cache = _caches[parent, size] = _caches.get((parent, size)) or Cache(private_folder(parent), size)
    except OSError as error:
        raise Refused(
            f"{parent}: this cannot hold the cache: {error.strerror}. "
            "Give a folder on a local disk, as cache= or as XDG_CACHE_HOME."
        ) from None
    return cache
