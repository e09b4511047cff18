"""The blocks in a cache folder: to find one, to claim one for a download, and to store it.

A block's file ends with the digest of its bytes. Its access time says when it was last used. Its modification time is
a *seal*, a value that differs with each start of the machine: a crash or a write breaks that, and then the digest is
checked. So no block is synced, and none is hashed at each use.
"""

import contextlib
import errno
import mmap
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from h5convert.common.digests import Hasher, digest
from h5convert.errors import Refused
from h5convert.storage.cache.generations import Generations
from h5convert.storage.cache.locks import Lockable
from h5convert.storage.cache.space import BLOCKS, PARTS, Space
from h5convert.storage.local import LOCAL
from h5convert.storage.machine import boot_id, private_folder, user_cache_folder

SHARE_OF_FREE_SPACE = 0.5
_DIGEST_BYTES = 16
_AFTER_A_FULL_DISK = 0.9  # of what the cache held then


class Block(NamedTuple):
    name: str
    size: int


class Cache:
    def __init__(self, folder: str, size: int) -> None:
        self.folder = folder
        self.size = size
        self.space = Space(folder, size)
        self.generations = Generations(self.space)
        self.misses = 0  # how often a reader in this process has had to wait for a block
        self._boot = boot_id()
        self._seal = int(digest(self._boot)[:7], 16) * 2 * 10**9  # even seconds, which any file system can store

    def _path(self, block: Block) -> str:
        return f"{self.folder}/{BLOCKS}/{block.name}"

    def hold(self, block: Block, is_use: bool = True) -> Lockable | None:
        """The block, whole and safe from eviction while it is open or mapped. None if it is not here."""
        try:
            file = Lockable(self._path(block), os.O_RDONLY)
        except FileNotFoundError:
            return None
        if not file.share():
            return None
        status = os.fstat(file.fd)
        if not status.st_nlink:  # evicted just now
            return None
        is_whole = status.st_size == block.size + _DIGEST_BYTES
        if not is_whole or not (status.st_mtime_ns == self._seal or _matches_digest(file, block.size)):
            self.space.remove(file)
            return None
        if is_use:
            self._note_use(file.fd)
        return file

    def has(self, block: Block) -> bool:
        """Whether it seems to be here. If so, that counts as a use."""
        path = self._path(block)
        try:
            if os.stat(path).st_mtime_ns == self._seal:
                self._note_use(path)
        except FileNotFoundError:
            return False
        return True

    def is_damaged(self, block: Block) -> bool:
        """Whether it is here, and has changed without breaking its seal."""
        file = self.hold(block, is_use=False)
        return file is not None and not _matches_digest(file, block.size)

    def exists(self, block: Block) -> bool:
        return os.path.exists(self._path(block))

    def hash(self, block: Block, part: slice, hasher: Hasher) -> bool:
        """Feed a part of a block to a hasher, if it is here."""
        file = self.hold(block, is_use=False)
        if file:
            with mmap.mmap(file.fd, block.size, access=mmap.ACCESS_READ) as data, memoryview(data) as view:
                hasher.update(view[part])
        return file is not None

    def discard(self, blocks: Iterable[Block]) -> None:
        """Remove blocks that have proved wrong, and have all readers let go of them."""
        for block in blocks:
            if file := self.hold(block):
                self.space.remove(file)
        self.space.begin_generation()
        self.generations.follow()

    def _note_use(self, file: int | str) -> None:
        os.utime(file, ns=(time.time_ns(), self._seal))

    def claim(self, block: Block) -> Lockable | None:
        """The right to download a block. None if it is here, or someone else is at it."""
        path = f"{self.folder}/{PARTS}/{block.name}"
        try:
            part = Lockable(path, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:  # the cache has been cleared
            _make_folders(self.folder)
            part = Lockable(path, os.O_RDWR | os.O_CREAT)
        if not part.seize() or not part.is_in_place():
            part.release()
            return None
        if self.has(block):
            self.give_up(part)
            return None
        return part

    def reserve(self, claims: Mapping[Block, Lockable]) -> bool:
        """Make room for these blocks, if that can be done."""
        sizes = {part: block.size + _DIGEST_BYTES for block, part in claims.items()}
        return sum(sizes.values()) <= self.space.limit and self.space.reserve(sizes)

    def store(self, block: Block, part: Lockable, data: memoryview) -> None:
        """Turn a claim for which there is room into a block."""
        _write(part, 0, data)
        _write(part, block.size, memoryview(Hasher(data).digest()))
        if not self._boot:  # no seal would show a crash
            os.fsync(part.fd)
        self._note_use(part.fd)
        os.rename(part.path, self._path(block))
        part.release()

    def give_up(self, part: Lockable) -> None:
        """End a claim, unless it has become a block."""
        if part.fd >= 0:
            with contextlib.suppress(OSError):  # what is left is evicted in its turn
                self.space.remove(part)
            part.release()

    def note_failure(self, error: OSError) -> None:
        """A write failed. If the disk is full, stay below what fitted."""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            self.space.limit = min(self.space.limit, int(self.space.used() * _AFTER_A_FULL_DISK))


_opened: weakref.WeakValueDictionary[tuple[str, int | None], Cache] = weakref.WeakValueDictionary()


def open_cache(parent: str | None, size: int | None) -> Cache:
    """This user's cache within a folder. By default that is the user's cache folder, and the size half its room."""
    parent = parent or user_cache_folder()
    cache = _opened.get((parent, size))
    if cache is None:
        cache = _opened[parent, size] = _new_cache(parent, size)
    return cache


def _new_cache(parent: str, size: int | None) -> Cache:
    try:
        folder = private_folder(parent)
        _make_folders(folder)
        Lockable(os.path.join(folder, "ledger"), os.O_RDWR | os.O_CREAT).share()  # fails where locks are off
    except OSError as error:
        raise Refused(
            f"{parent}: this cannot hold the cache: {error.strerror}. "
            "Give a folder on a local disk, as cache= or as XDG_CACHE_HOME."
        ) from None
    if size is None:
        room = LOCAL.free_space(folder) + Space(folder, 0).used()
        size = max(1, int(room * SHARE_OF_FREE_SPACE))
    return Cache(folder, size)


def _make_folders(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    for kind in (PARTS, BLOCKS):
        os.makedirs(os.path.join(folder, kind), exist_ok=True)


def _matches_digest(file: Lockable, size: int) -> bool:
    return Hasher(file.read(0, size)).digest() == file.read(size, _DIGEST_BYTES)


def _write(file: Lockable, offset: int, data: memoryview) -> None:
    while data:
        done = os.pwrite(file.fd, data, offset)
        offset += done
        data = data[done:]
