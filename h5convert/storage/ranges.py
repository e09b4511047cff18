"""Reads objects by byte ranges, fetched side by side and ahead of their use, and kept in bounded memory.

A request takes tens of milliseconds whatever its size. So a reader says what it will need, if it knows; and reads
that follow one another are answered by fetching ahead of them.
"""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from h5convert.common.digests import Hasher
from h5convert.common.runs import runs_among
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile, Stamp

CONNECTIONS = 32
_GROWTH = 4  # reads in a row fetch ahead this many times as far as they have come
_MOST_STREAKS = 16  # places in one object from which reads may go on


@dataclass(eq=False)
class _Fetch:
    """Consecutive pages of one object, which have arrived or are on their way."""

    key: bytes
    pages: range
    reply: Future[memoryview]

    def has_failed(self) -> bool:
        return self.reply.done() and self.reply.exception() is not None


class _Fetches:
    """The pages that this process has requested from buckets.

    When they take too much memory, the oldest are dropped.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(CONNECTIONS, "h5convert-fetch")
        self.requests: OrderedDict[_Fetch, None] = OrderedDict()
        self.by_object: dict[bytes, dict[int, _Fetch]] = {}  # by key, and then by page number
        self._count = 0

    def add(self, request: _Fetch) -> None:
        """Remember a request, and forget the oldest ones.

        A reader that already holds one of those still gets its bytes.
        """
        self.requests[request] = None
        self.by_object.setdefault(request.key, {}).update(dict.fromkeys(request.pages, request))
        self._count += len(request.pages)
        while self._count * LIMITS.remote_page_bytes > 3 * LIMITS.remote_window_bytes:
            oldest, _ = self.requests.popitem(last=False)
            self._count -= len(oldest.pages)
            held = self.by_object.get(oldest.key, {})
            for page in oldest.pages:
                if held.get(page) is oldest:  # a later request may have spanned it as a gap
                    del held[page]
            if not held:
                self.by_object.pop(oldest.key, None)


@functools.cache
def _fetches_of(process: int) -> _Fetches:
    """Return the requests of a process. Each has its own, because threads do not survive a fork."""
    return _Fetches()


@dataclass
class _Streak:
    """A series of reads that have followed one another in a file."""

    first: int  # page
    fetched: int  # the page after the last that was asked for ahead of them


class RemoteFile(OpenFile):
    """One version of an object. Once that has been replaced, a read that needs a request raises ESTALE."""

    def __init__(self, source: OpenFile, location: str, stamp: Stamp | None) -> None:
        self.expected: int | None = None  # about how many more bytes will be read, which bounds reading ahead
        self.misses = 0  # reads that nothing had asked for
        self._source = source
        self._size = source.size()
        # Without an ETag two versions may have the same stamp, so nothing is shared with other readers.
        self._key = Hasher(f"{location!a} {stamp}".encode()).digest() if stamp and stamp.version else os.urandom(16)
        self._streaks: dict[int, _Streak] = {}  # by the last page that was read, the latest last

    def size(self) -> int:
        return self._size

    def will_need(self, offset: int, size: int) -> None:
        self._request([self._pages(offset, size)])

    def will_need_all(self, extents: Iterable[tuple[int, int]]) -> None:
        """Start fetching these offsets and sizes, with neighbours joined. What lies outside the file is left out."""
        self._request([self._pages(offset, size) for offset, size in sorted(extents)])

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        """Like `read`, but with no copy if one request brought all of it."""
        if offset < 0 or offset + size > self._size:
            raise EOFError
        pages = self._pages(offset, size)
        request = _fetches_of(os.getpid()).by_object.get(self._key, {}).get(pages.start)  # no lock: each chunk comes by
        if request is None or request.pages.stop < pages.stop or request.has_failed():
            data = memoryview(bytearray(size))
            self.read_into(offset, data)
            return data
        self._read_ahead(pages, size, is_miss=False)
        start = offset - request.pages.start * LIMITS.remote_page_bytes
        return request.reply.result()[start : start + size]

    def read_into(self, offset: int, target: memoryview) -> None:
        end = offset + target.nbytes
        if offset < 0 or end > self._size:
            raise EOFError
        for start in range(offset, end, LIMITS.remote_window_bytes):
            stop = min(start + LIMITS.remote_window_bytes, end)
            pages = self._pages(start, stop - start)
            is_miss = pages[-1] not in _fetches_of(os.getpid()).by_object.get(self._key, ())
            self.misses += is_miss
            requests = self._request([pages])
            self._read_ahead(pages, stop - start, is_miss)
            for request in requests:
                data = request.reply.result()
                origin = request.pages.start * LIMITS.remote_page_bytes
                first = max(start, origin)
                last = min(stop, origin + len(data))
                target[first - offset : last - offset] = data[first - origin : last - origin]

    def _read_ahead(self, pages: range, size: int, is_miss: bool) -> None:
        """Note a read of these pages. If it continues an earlier read, fetch some way ahead of it."""
        if self.expected is not None:
            self.expected = max(0, self.expected - size)
        if not pages or pages[-1] in self._streaks:
            return
        # A read may go on from the last page, or skip one, as over a node of an index.
        for last in range(pages.start, pages.start - 3, -1):
            if streak := self._streaks.pop(last, None):
                break
        else:
            self._streaks[pages[-1]] = _Streak(pages.start, pages.stop)
            if len(self._streaks) > _MOST_STREAKS:
                self._streaks.pop(next(iter(self._streaks), 0), None)
            return
        self._streaks[pages[-1]] = streak
        ahead = min(_GROWTH * (pages.start - streak.first) * LIMITS.remote_page_bytes, LIMITS.remote_window_bytes)
        if self.expected is not None and (self.expected or not is_miss):  # or else too little was expected
            ahead = min(ahead, self.expected)
        start, stop = max(streak.fetched, pages.stop), pages.stop + ahead // LIMITS.remote_page_bytes
        if (stop - start) * LIMITS.remote_page_bytes >= min(LIMITS.request_bytes, ahead // 2) > 0:
            streak.fetched = stop
            self.will_need(start * LIMITS.remote_page_bytes, (stop - start) * LIMITS.remote_page_bytes)

    def _request(self, runs: Iterable[range]) -> list[_Fetch]:
        """Start fetching the missing pages of these ascending runs, and return all the requests that cover them."""
        pages = _fetches_of(os.getpid())
        with pages.lock:
            held = pages.by_object.get(self._key, {})
            covering: dict[_Fetch, None] = {}
            missing = []
            page = 0
            for run in runs:
                page = max(page, run.start)
                while page < run.stop:
                    request = held.get(page)
                    if request is None or request.has_failed():
                        missing.append(page)
                        page += 1
                    else:
                        covering[request] = None
                        pages.requests.move_to_end(request)
                        page = request.pages.stop
            # To fetch a page that nobody needs is cheaper than a further request.
            for run in (
                runs_among(missing, gap=1, longest=max(1, LIMITS.request_bytes // LIMITS.remote_page_bytes))
                if missing
                else ()
            ):
                offset = run.start * LIMITS.remote_page_bytes
                reply = pages.pool.submit(
                    self._source.view, offset, min(len(run) * LIMITS.remote_page_bytes, self._size - offset)
                )
                request = _Fetch(self._key, run, reply)
                pages.add(request)
                covering[request] = None
        return list(covering)

    def _pages(self, offset: int, size: int) -> range:
        stop = min(offset + size, self._size)
        if offset < 0 or stop <= offset:
            return range(0)
        return range(offset // LIMITS.remote_page_bytes, (stop - 1) // LIMITS.remote_page_bytes + 1)
