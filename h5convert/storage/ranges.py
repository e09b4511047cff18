"""Byte ranges of objects, fetched side by side and ahead of their use, and kept in bounded memory.

A request takes tens of milliseconds whatever its size. So a reader first says what it will need, and then reads.
"""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from h5convert import storage
from h5convert.storage.base import OpenFile, Stamp

PAGE = 4 << 10  # the unit of bookkeeping, to which every range is rounded
LARGEST_GAP = 16 << 10  # fetching this much that nobody needs is cheaper than a further request
LARGEST_REQUEST = 4 << 20  # one connection is slower than the network, so long ranges are cut
CONNECTIONS = 32


class Extent(NamedTuple):
    """Consecutive bytes of a file."""

    offset: int
    size: int


class _Request:
    """Consecutive pages of one object, which have arrived or are on their way."""

    def __init__(self, version: Hashable, pages: range, reply: Future[memoryview]) -> None:
        self.version = version
        self.pages = pages
        self.reply = reply

    def has_failed(self) -> bool:
        return self.reply.done() and (self.reply.cancelled() or self.reply.exception() is not None)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(CONNECTIONS, "h5convert-fetch")


class RangeCache:
    """Holds about `capacity` bytes of any number of objects. What was asked for longest ago goes first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._requests: OrderedDict[_Request, None] = OrderedDict()
        self._pages: dict[Hashable, dict[int, _Request]] = {}  # for each version of an object, by page number
        self._page_count = 0

    def open(self, location: str, stamp: Stamp) -> "CachedFile":
        """This version of an object. Once it has been replaced, a read that needs a request raises ESTALE."""
        # Without an ETag two versions may have the same stamp, so nothing is shared with other readers.
        version = (location, stamp) if stamp.version else object()
        return CachedFile(self, storage.open_file(location, stamp), version)

    def clear(self) -> None:
        """Forget everything, and withdraw the requests that have not begun."""
        with self._lock:
            for request in self._requests:
                request.reply.cancel()
            self._requests.clear()
            self._pages.clear()
            self._page_count = 0

    def holds(self, version: Hashable, pages: range) -> bool:
        held = self._pages.get(version, {})
        return all(page in held for page in pages)

    def request_with(self, version: Hashable, pages: range) -> _Request | None:
        """The one request that covers these pages, if there is one. It takes no lock: each chunk comes this way."""
        request = self._pages.get(version, {}).get(pages.start)
        if request is None or request.pages.stop < pages.stop or request.has_failed():
            return None
        return request

    def request(self, file: "CachedFile", runs: Iterable[range]) -> list[_Request]:
        """Start fetching what is missing of these ascending runs of pages. Gives all the requests that cover them."""
        with self._lock:
            held = self._pages.get(file.version, {})
            covering: dict[_Request, None] = {}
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
                        self._requests.move_to_end(request)
                        page = request.pages.stop
            for run in _joined(missing):
                covering[self._start(file, run)] = None
            while self._page_count * PAGE > self.capacity:
                self._forget_oldest()
        return list(covering)

    def _start(self, file: "CachedFile", pages: range) -> _Request:
        offset = pages.start * PAGE
        size = min(len(pages) * PAGE, file.size() - offset)
        request = _Request(file.version, pages, _pool(os.getpid()).submit(file.source.view, offset, size))
        self._requests[request] = None
        self._pages.setdefault(file.version, {}).update(dict.fromkeys(pages, request))
        self._page_count += len(pages)
        return request

    def _forget_oldest(self) -> None:
        """A reader that already has the request still gets its bytes."""
        request, _ = self._requests.popitem(last=False)
        self._page_count -= len(request.pages)
        held = self._pages.get(request.version, {})
        for page in request.pages:
            if held.get(page) is request:  # a later request may have spanned it as a gap
                del held[page]
        if not held:
            self._pages.pop(request.version, None)


def _joined(pages: list[int]) -> Iterator[range]:
    """Ascending pages as the runs to ask for."""
    if not pages:
        return
    largest_step = 1 + LARGEST_GAP // PAGE
    longest = max(1, LARGEST_REQUEST // PAGE)
    first = last = pages[0]
    for page in pages:
        if page - last > largest_step or page - first >= longest:
            yield range(first, last + 1)
            first = page
        last = page
    yield range(first, last + 1)


class CachedFile(OpenFile):
    """An object that is read through a `RangeCache`."""

    def __init__(self, cache: RangeCache, source: OpenFile, version: Hashable) -> None:
        self.cache = cache
        self.source = source
        self.version = version
        self._size = source.size()

    def size(self) -> int:
        return self._size

    def holds(self, offset: int, size: int) -> bool:
        """Whether these bytes have been asked for."""
        return self.cache.holds(self.version, self._pages(offset, size))

    def will_need(self, offset: int, size: int) -> None:
        self.cache.request(self, [self._pages(offset, size)])

    def will_need_all(self, extents: Iterable[tuple[int, int]]) -> None:
        """Start fetching these offsets and sizes, with neighbours joined. Whatever is outside the file is left out."""
        self.cache.request(self, [self._pages(offset, size) for offset, size in sorted(extents)])

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        """Like `read`, but with no copy if one request brought all of it."""
        self._check(offset, size)
        request = self.cache.request_with(self.version, self._pages(offset, size))
        if request:
            start = offset - request.pages.start * PAGE
            return request.reply.result()[start : start + size]
        data = memoryview(bytearray(size))
        self.read_into(offset, data)
        return data

    def read_into(self, offset: int, target: memoryview) -> None:
        self._check(offset, target.nbytes)
        end = offset + target.nbytes
        window = max(PAGE, self.cache.capacity // 4)  # one is copied while the next arrives
        for start in range(offset, end, window):
            stop = min(start + window, end)
            requests = self.cache.request(self, [self._pages(start, stop - start)])
            if stop < end:
                self.will_need(stop, min(window, end - stop))
            for request in requests:
                data = request.reply.result()
                origin = request.pages.start * PAGE
                first = max(start, origin)
                last = min(stop, origin + len(data))
                target[first - offset : last - offset] = data[first - origin : last - origin]

    def _check(self, offset: int, size: int) -> None:
        if offset < 0 or offset + size > self._size:
            raise EOFError

    def _pages(self, offset: int, size: int) -> range:
        stop = min(offset + size, self._size)
        if offset < 0 or stop <= offset:
            return range(0)
        return range(offset // PAGE, (stop - 1) // PAGE + 1)
