"""Cuts one file into blocks, and gets those into the cache."""

import os
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

from h5convert.common.digests import Hasher, digest
from h5convert.common.runs import runs_among
from h5convert.errors import Damaged
from h5convert.limits import LIMITS
from h5convert.storage.cache import background
from h5convert.storage.cache.folder import Block, Cache
from h5convert.storage.cache.locks import Lockable
from h5convert.storage.machine import descriptor_budget
from h5convert.storage.maps import PAGE_BYTES

PATIENCE = 60.0  # seconds to wait for another's download. It may have been suspended
_SHARE_PER_REQUEST = 16  # a request takes at most this part of the cache
_POLL_SECONDS = 0.005
_ATTEMPTS = 3  # to get at a block before it is evicted again


class Cuts(NamedTuple):
    """Block k *owns* the bytes from `origin + k * step` up to the next block's; block 0 also those before.

    A block *holds* its own bytes widened to whole pages, so that it can be mapped at its place in the file. Two
    neighbours then both hold the page of their cut, and it does not matter whose map shows it.
    """

    size: int  # of the file
    step: int
    origin: int = 0

    @property
    def blocks(self) -> int:
        return self.owner(self.size - 1) + 1 if self.size else 0

    def owner(self, offset: int) -> int:
        return max(0, (offset - self.origin) // self.step)

    def owners(self, start: int, stop: int) -> range:
        return range(self.owner(start), self.owner(stop - 1) + 1) if stop > start else range(0)

    def owned(self, number: int) -> range:
        start = self.origin + number * self.step
        return range(start if number else 0, min(start + self.step, self.size))

    def held(self, number: int) -> range:
        owned = self.owned(number)
        return range(owned.start - owned.start % PAGE_BYTES, min(owned.stop + -owned.stop % PAGE_BYTES, self.size))


class BlockSource(Protocol):
    """Where the bytes of a file come from."""

    @property
    def checksum(self) -> str: ...

    def fetch(self, offset: int, size: int) -> memoryview:
        """Exactly these bytes, of the version that has the checksum."""

    def checks_parts(self) -> bool:
        """Whether `fetch` checks a part of the file, as it does the whole."""

    def wrong_checksum(self, may_have_served: bool) -> Damaged: ...


class Blocks:
    """The blocks of one file. They are named by its checksum, so none is ever stale."""

    def __init__(self, origin: BlockSource, cuts: Cuts, cache: Cache) -> None:
        self.origin = origin
        self.cuts = cuts
        self.count = cuts.blocks
        self.cache = cache
        self._key = digest(f"{origin.checksum} {cuts.size}")
        self._noted: set[int] = set()  # here or on their way, and counted as used in this generation
        self._downloads: dict[tuple[int, int], threading.Event] = {}  # by process and block; set when they end

    def block(self, number: int) -> Block:
        held = self.cuts.held(number)
        return Block(f"{self._key}-{held.start}-{len(held)}.block", len(held))

    def all_noted(self) -> bool:
        return len(self._noted) == self.count

    def let_go(self) -> None:
        self._noted = set()

    def announce(self, numbers: Iterable[int], urgent: bool = False) -> None:
        """Have these blocks downloaded in the background, or kept if they are here."""
        self.cache.generations.enrol(self)
        wanted = set(numbers) if urgent else set(numbers) - self._noted
        self._noted |= wanted
        missing = [number for number in sorted(wanted) if not self.cache.has(self.block(number))]
        most_bytes = min(LIMITS.request_bytes, self.cache.size // _SHARE_PER_REQUEST)
        most_blocks = descriptor_budget() // background.THREADS  # each block of a request takes a descriptor
        requests = runs_among(missing, longest=max(1, min(most_bytes // self.cuts.step, most_blocks)))
        for request in reversed(requests) if urgent else requests:
            if not background.submit(partial(_download_if_alive, weakref.ref(self), request), urgent):
                self._noted -= set(request)

    def try_hold(self, number: int) -> Lockable | None:
        return self.cache.hold(self.block(number))

    def hold(self, number: int) -> Lockable | None:
        """A block, downloaded if need be. None if the cache cannot take it."""
        deadline = time.monotonic() + PATIENCE
        downloads = 0
        while True:
            if file := self.try_hold(number):
                return file
            self.cache.misses += 1
            if downloads == _ATTEMPTS or time.monotonic() > deadline:
                return None
            stored = self.download(range(number, number + 1))
            if stored is None:
                return None
            if stored:
                downloads += 1
            elif ours := self._downloads.get((os.getpid(), number)):
                ours.wait(PATIENCE)
            else:
                time.sleep(_POLL_SECONDS)  # another process has it, and a wait for its lock could not time out

    def download(self, numbers: range) -> int | None:
        """Fetch those that nobody has or is fetching. Gives how many that were, or None if there is no room."""
        if self.block(numbers[0]).size >= self.cache.space.limit:
            return None
        claims: dict[int, Lockable] = {}
        ended = threading.Event()
        process = os.getpid()
        try:
            for number in numbers:
                if (process, number) in self._downloads:
                    continue
                if part := self.cache.claim(self.block(number)):
                    claims[number] = part
                    self._downloads[process, number] = ended
            return self._download(claims) if claims else 0
        except OSError as error:  # the cache's own; an origin raises H5ConvertError
            self.cache.note_failure(error)
            return None
        finally:
            for number, part in claims.items():
                self._downloads.pop((process, number), None)
                self.cache.give_up(part)
            ended.set()

    def _download(self, claims: dict[int, Lockable]) -> int | None:
        has_room = self.cache.reserve({self.block(number): part for number, part in claims.items()})
        self.cache.generations.follow()
        if not has_room:
            return None
        for run in runs_among(claims):
            start = self.cuts.held(run[0]).start
            data = self.origin.fetch(start, self.cuts.held(run[-1]).stop - start)
            for number in run:
                held = self.cuts.held(number)
                self.cache.store(self.block(number), claims[number], data[held.start - start : held.stop - start])
        if len(claims) < self.count and not self.origin.checks_parts():
            self._verify_if_complete()
        return len(claims)

    def drop_damaged(self) -> bool:
        """Remove the cached blocks that no longer have their digests. Whether there were any."""
        damaged = list(filter(self.cache.is_damaged, map(self.block, range(self.count))))
        if damaged:
            self.cache.discard(damaged)
        return bool(damaged)

    def _verify_if_complete(self) -> None:
        blocks = map(self.block, range(self.count))
        if not all(map(self.cache.exists, blocks)):
            return
        hasher = Hasher()
        for number in range(self.count):
            owned = self.cuts.owned(number)
            skipped = owned.start - self.cuts.held(number).start
            if not self.cache.hash(self.block(number), slice(skipped, skipped + len(owned)), hasher):
                return
        if hasher.hexdigest() != self.origin.checksum:
            self.cache.discard(map(self.block, range(self.count)))
            raise self.origin.wrong_checksum(may_have_served=True)


def _download_if_alive(reference: weakref.ref[Blocks], numbers: range) -> None:
    if blocks := reference():
        blocks.download(numbers)
