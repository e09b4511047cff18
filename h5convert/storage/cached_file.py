"""Reads a file through the cache: cuts it into blocks, and downloads those on demand or in the background."""

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import Hasher, digest
from h5convert.common.memory import Indices
from h5convert.common.runs import expand, merge, runs_among
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile
from h5convert.storage.cache import Cache, CachedBlock, LockableFile
from h5convert.storage.machine import descriptor_budget, usable_cpus

_THREADS = 16  # S3 gives one connection about 90 MB/s, so these fill a link of 10 Gbit/s
_THREADS_PER_CPU = 4  # more only push each other's buffers out of the CPU's cache
_IDLE_SECONDS = 5.0  # after which a thread ends
_WAIT_SECONDS = 60.0  # for a download of another process, which may have been suspended
_POLL_SECONDS = 0.005
_ATTEMPTS = 3  # to open a block before it is evicted again
_REQUESTS_IN_THE_CACHE = 16  # so one request takes at most this part of it
_REQUESTS_AHEAD = 4  # of one long read


class BlockGrid(NamedTuple):
    """Where a file is cut: block k starts at `origin + k * step`, and block 0 also holds what comes before that."""

    size: int  # of the file
    step: int
    origin: int = 0

    @property
    def blocks(self) -> int:
        return self.block_at(self.size - 1) + 1 if self.size else 0

    def block_at(self, offset: int) -> int:
        return max(0, (offset - self.origin) // self.step)

    def span(self, number: int) -> range:
        """Return the offsets of the bytes in a block."""
        start = self.origin + number * self.step
        return range(start if number else 0, min(start + self.step, self.size))


class Original(NamedTuple):
    """The file behind a CachedFile."""

    checksum: str  # names its blocks, so that none is ever stale
    fetch: Callable[[int, int], memoryview]  # gets an offset and a size, and returns exactly those bytes
    checks_parts: Callable[[], bool]  # whether `fetch` checks a part of the file, as it checks the whole
    report_damage: Callable[[], Exception]  # called if unchecked parts add up to another checksum


class CachedFile(OpenFile):
    """A file that is read through the cache, and past it where the cache has no room."""

    def __init__(self, original: Original, grid: BlockGrid, cache: Cache) -> None:
        self._original = original
        self._grid = grid
        self._cache = cache
        self._key = digest(f"{original.checksum} {grid.size}")
        self._announced: set[int] = set()  # the blocks that are in the cache, or on their way
        self._generation = 0  # of the cache. In a later one, those may have been evicted
        self._downloads: dict[tuple[int, int], threading.Event] = {}  # by process and block. Each is set when it ends
        request_bytes = min(LIMITS.request_bytes, cache.size // _REQUESTS_IN_THE_CACHE)
        # Each block of a request takes a descriptor.
        self._blocks_per_request = max(1, min(request_bytes // grid.step, descriptor_budget() // _THREADS))

    def _block(self, number: int) -> CachedBlock:
        span = self._grid.span(number)
        return CachedBlock(f"{self._key}-{span.start}-{len(span)}.block", len(span))

    # Reading

    def size(self) -> int:
        return self._grid.size

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.read_many([(offset, target)])

    def read_many(self, reads: Iterable[tuple[int, memoryview]]) -> None:
        span, file = range(0), None
        for offset, target in reads:
            stop = offset + target.nbytes
            if stop > self._grid.size:
                raise EOFError
            while offset < stop:
                if offset not in span:
                    number = self._grid.block_at(offset)
                    span = self._grid.span(number)
                    file = self._cache.open(self._block(number)) or self._wait_for(number, stop)
                size = min(stop, span.stop) - offset
                if file is None:
                    target[:size] = self._original.fetch(offset, size)
                else:
                    file.read_into(offset - span.start, target[:size])
                offset, target = offset + size, target[size:]

    def _wait_for(self, number: int, stop: int) -> OpenFile | None:
        """Download a block and open it. Return None if the cache cannot take it. The read goes on up to `stop`."""
        following = range(number + 1, self._grid.block_at(stop - 1) + 1)
        self._announce(following[: _REQUESTS_AHEAD * self._blocks_per_request], urgent=True)
        deadline = time.monotonic() + _WAIT_SECONDS
        downloads = 0
        while downloads < _ATTEMPTS and time.monotonic() < deadline:
            self._cache.misses += 1
            stored = self._download(range(number, number + 1))
            if stored is None:
                return None
            if stored:
                downloads += 1
            elif ours := self._downloads.get((os.getpid(), number)):
                ours.wait(_WAIT_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)  # another process has it, and a wait for its lock could not time out
            if file := self._cache.open(self._block(number)):
                return file
        return None

    # Downloading

    def will_need(self, offset: int, size: int) -> None:
        self.prefetch(np.array([offset]), np.array([offset + size]))

    def prefetch(self, starts: Indices, stops: Indices, urgent: bool = False) -> None:
        """Have the blocks of these byte ranges downloaded in the background; if `urgent`, before all others."""
        _, step, origin = self._grid
        firsts, lasts = (np.maximum((offsets - origin) // step, 0) for offsets in (starts, stops - 1))
        firsts, ends = merge(firsts, lasts + 1)
        self._announce(expand(firsts, ends - firsts).tolist(), urgent)

    def is_all_announced(self) -> bool:
        """Return whether every block is in the cache or on its way, so that there is nothing left to prefetch."""
        return len(self._announced) == self._grid.blocks and self._generation == self._cache.generation()

    def _announce(self, numbers: Iterable[int], urgent: bool) -> None:
        if (generation := self._cache.generation()) != self._generation:
            self._generation, self._announced = generation, set()
        wanted = set(numbers) if urgent else set(numbers) - self._announced
        self._announced |= wanted
        missing = [number for number in sorted(wanted) if not self._cache.has(self._block(number))]
        requests = runs_among(missing, longest=self._blocks_per_request)
        for request in reversed(requests) if urgent else requests:
            if not in_background(self._download, request, urgent=urgent):
                self._announced -= set(request)

    def _download(self, numbers: range) -> int | None:
        """Fetch the blocks that nobody has or is fetching. Return how many those were, or None if there is no room."""
        if self._block(numbers[0]).size >= self._cache.limit:
            return None
        claims: dict[int, LockableFile] = {}
        ended = threading.Event()
        process = os.getpid()
        try:
            for number in numbers:
                if (process, number) not in self._downloads and (part := self._cache.claim(self._block(number))):
                    claims[number] = part
                    self._downloads[process, number] = ended
            return self._fill(claims) if claims else 0
        except OSError as error:  # from the cache's own disk. The original raises H5ConvertError
            self._cache.note_failure(error)
            return None
        finally:
            for number, part in claims.items():
                self._downloads.pop((process, number), None)
                self._cache.give_up(part)
            ended.set()

    def _fill(self, claims: Mapping[int, LockableFile]) -> int | None:
        if not self._cache.reserve({self._block(number): part for number, part in claims.items()}):
            return None
        for run in runs_among(claims):
            start = self._grid.span(run[0]).start
            data = self._original.fetch(start, self._grid.span(run[-1]).stop - start)
            for number in run:
                span = self._grid.span(number)
                self._cache.store(self._block(number), claims[number], data[span.start - start : span.stop - start])
        if len(claims) < self._grid.blocks and not self._original.checks_parts():
            self._verify_if_complete()
        return len(claims)

    # Damage

    def drop_damaged_blocks(self) -> bool:
        """Remove the cached blocks that no longer match their digests, and return whether there were any."""
        cached = filter(self._cache.has, map(self._block, range(self._grid.blocks)))
        return sum(self._cache.open(block, check=True) is None for block in cached) > 0

    def _verify_if_complete(self) -> None:
        """Once all blocks have arrived unchecked, compare them with the checksum of the whole file."""
        blocks = list(map(self._block, range(self._grid.blocks)))
        if not all(map(self._cache.has, blocks)):
            return
        hasher = Hasher()
        for block in blocks:
            file = self._cache.open(block)
            if file is None:
                return
            hasher.update(file.read(0, block.size))
        if hasher.hexdigest() != self._original.checksum:
            for file in filter(None, map(self._cache.open, blocks)):
                self._cache.remove(file)
            self._announced = set()
            raise self._original.report_damage()


class _DownloadThreads:
    """A queue of calls, and threads that start when it fills and end when it stays empty."""

    def __init__(self) -> None:
        self._calls: deque[tuple[weakref.WeakMethod[Any], Any]] = deque()
        self._changed = threading.Condition()
        self._most_threads = min(_THREADS, _THREADS_PER_CPU * usable_cpus())
        self._threads = 0
        self._idle = 0

    def submit(self, method: Callable[[Any], object], argument: Any, urgent: bool) -> bool:
        with self._changed:
            if not urgent and len(self._calls) >= LIMITS.waiting_downloads:
                return False
            self._calls.insert(0 if urgent else len(self._calls), (weakref.WeakMethod(method), argument))
            self._changed.notify()
            if self._idle < len(self._calls) and self._threads < self._most_threads:
                with contextlib.suppress(RuntimeError):  # no more threads can be had
                    threading.Thread(target=self._work, name="h5convert-download", daemon=True).start()
                    self._threads += 1
        return True

    def _work(self) -> None:
        while call := self._next_call():
            reference, argument = call
            with contextlib.suppress(Exception):  # the reader meets the same failure, and can report it
                if method := reference():
                    method(argument)
            method = None  # or an idle thread would keep a dataset alive

    def _next_call(self) -> tuple[weakref.WeakMethod[Any], Any] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._calls, _IDLE_SECONDS)
            self._idle -= 1
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None


_download_threads: dict[int, _DownloadThreads] = {}  # by process, since a forked child has none of its parent's threads


def in_background(method: Callable[[Any], object], argument: Any, urgent: bool = False) -> bool:
    """Call a method on a download thread, unless its object is gone by then. Return False if too many calls wait.

    This is only ever a head start. Errors are dropped, and a reader does itself what has not been done.
    """
    threads = _download_threads.get(os.getpid()) or _download_threads.setdefault(os.getpid(), _DownloadThreads())
    return threads.submit(method, argument, urgent)
