"""Keeps the cache within its size, by evicting the blocks that were used longest ago."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

from h5convert.limits import LIMITS
from h5convert.storage.cache.locks import Lockable

PARTS = "parts"
BLOCKS = "blocks"

_OUR_NAME = re.compile(r"[0-9a-f]{32}-\d+-\d+\.block")  # no other file is ever counted or removed
_LEDGER = struct.Struct("<qqq")
_DISK_BLOCK = 4096
_GENERATIONS_PER_TURNOVER = 8  # so readers hold at most an eighth of the cache that they no longer need


@dataclass
class _Ledger:
    """Readers keep blocks mapped, which bars their eviction. When the *generation* changes, they all let go."""

    used: int = -1  # negative until the files have been counted
    generation: int = 0
    added_in_generation: int = 0

    def begin_generation(self) -> None:
        self.generation += 1
        self.added_in_generation = 0


class _Candidate(NamedTuple):
    last_use: int
    path: str


def on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


class Space:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._ledger_path = os.path.join(folder, "ledger")
        self.limit = limit
        self._candidates: list[_Candidate] = []  # the oldest last

    def generation(self) -> int:
        return self._glance().generation

    def used(self) -> int:
        return max(0, self._glance().used)

    def _glance(self) -> _Ledger:
        try:
            return _read(Lockable(self._ledger_path, os.O_RDONLY))
        except OSError:
            return _Ledger()

    def begin_generation(self) -> None:
        with self._ledger() as (ledger, _):
            ledger.begin_generation()

    def reserve(self, sizes: Mapping[Lockable, int]) -> bool:
        """Give these parts their sizes, if room can be made."""
        # A part that a killed process left has been counted already.
        wanted = sum(on_disk(size) - on_disk(part.size()) for part, size in sizes.items())
        with self._ledger() as (ledger, file):
            if not self._make_room(ledger, wanted):
                ledger.begin_generation()
                return False
            ledger.used += wanted
            ledger.added_in_generation += wanted
            if ledger.used > self.limit // 2 and ledger.added_in_generation > self.limit // _GENERATIONS_PER_TURNOVER:
                ledger.begin_generation()
            _write(file, ledger)  # before the files grow, in case we are killed in between
            for part, size in sizes.items():
                os.ftruncate(part.fd, size)
        return True

    def remove(self, file: Lockable) -> None:
        """Remove a block or a part that we have locked."""
        with self._ledger() as (ledger, _):
            ledger.used -= _unlink(file)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[tuple[_Ledger, Lockable]]:
        file = Lockable(self._ledger_path, os.O_RDWR | os.O_CREAT)
        try:
            file.seize(wait=True)
            ledger = _read(file)
            if ledger.used < 0:
                self._scan(ledger)
            yield ledger, file
            _write(file, ledger)
        finally:
            file.release()

    def _make_room(self, ledger: _Ledger, wanted: int) -> bool:
        scans = 0
        while ledger.used + wanted > self.limit:
            if self._candidates:
                ledger.used -= _evict(self._candidates.pop())
            elif scans < 2:  # first the older half, and if those are all in use, the rest
                self._scan(ledger, keep_all=scans > 0)
                scans += 1
            else:
                return False
        return True

    def _scan(self, ledger: _Ledger, keep_all: bool = False) -> None:
        """Count the files anew, and remember which to evict next."""
        sizes = {}
        found = []
        for kind in (PARTS, BLOCKS):  # in this order, a part that is renamed meanwhile cannot be missed
            with os.scandir(os.path.join(self._folder, kind)) as entries:
                for entry in entries:
                    if not _OUR_NAME.fullmatch(entry.name) or not entry.is_file(follow_symlinks=False):
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        sizes[entry.inode()] = on_disk(status.st_size)
                        found.append(_Candidate(status.st_atime_ns, entry.path))
        ledger.used = sum(sizes.values())
        found.sort()
        kept = len(found) if keep_all else len(found) // 2
        self._candidates = found[: min(kept, LIMITS.eviction_candidates)][::-1]


def _evict(candidate: _Candidate) -> int:
    """Remove a file unless it is in use, or has been used since the scan. Gives the bytes freed."""
    try:
        file = Lockable(candidate.path, os.O_RDWR)  # NFS locks exclusively only what is open for writing
    except FileNotFoundError:
        return 0
    try:
        if os.fstat(file.fd).st_atime_ns == candidate.last_use and file.seize():
            return _unlink(file)
        return 0
    finally:
        file.release()


def _unlink(file: Lockable) -> int:
    if not file.is_in_place():
        return 0
    os.unlink(file.path)
    return on_disk(file.size())


def _read(file: Lockable) -> _Ledger:
    data = os.pread(file.fd, _LEDGER.size, 0)
    return _Ledger(*_LEDGER.unpack(data)) if len(data) == _LEDGER.size else _Ledger()


def _write(file: Lockable, ledger: _Ledger) -> None:
    os.pwrite(file.fd, _LEDGER.pack(*astuple(ledger)), 0)
