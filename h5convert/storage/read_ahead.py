"""Turns many small reads in a row into few requests, for a file in a bucket that is read without the cache."""

from typing import NamedTuple

from h5convert.common.memory import Lru
from h5convert.storage.base import OpenFile

MOST_AHEAD_BYTES = 4 << 20  # outweighs the cost of a request
_GROWTH = 4


class _Window(NamedTuple):
    offset: int
    data: bytes


_windows: Lru[_Window] = Lru(8 * MOST_AHEAD_BYTES)  # for the whole process, however many files are open


class ReadAhead(OpenFile):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._key = object()
        self._next = -1  # where a read would continue the last one
        self._in_a_row = 0  # bytes

    def size(self) -> int:
        return self._file.size()

    def read(self, offset: int, size: int) -> bytes:
        self._in_a_row = self._in_a_row + size if offset == self._next else 0
        self._next = offset + size
        window = _windows.get(self._key)
        if window is None or not window.offset <= offset <= window.offset + len(window.data) - size:
            ahead = min(_GROWTH * self._in_a_row, MOST_AHEAD_BYTES, self.size() - offset)
            if ahead < 2 * size:  # it would not hold the next read
                return self._file.read(offset, size)
            window = _Window(offset, self._file.read(offset, ahead))
            _windows.discard(self._key)
            _windows.put(self._key, window, ahead)
        start = offset - window.offset
        return window.data[start : start + size]

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self.read(offset, target.nbytes)

    def will_need(self, offset: int, size: int) -> None:
        pass
