"""The spool: what the scan has fetched of remote sources, kept on the local disk for the workers that convert it.

It is one file without a name, so that nothing is left behind after a kill. Forked workers inherit it, and all append
to it until it has its size. A record is a header, some bytes of an object, and the header again.
"""

import contextlib
import os
import struct
import tempfile
import threading
import weakref
from bisect import bisect_right, insort
from collections.abc import Iterator
from typing import NamedTuple

from h5convert.storage.local import LOCAL

_HEADER = struct.Struct("<16sQQ")  # the key of an object's version, an offset in it, and a size


class _Record(NamedTuple):
    offset: int  # in the object
    size: int
    position: int  # of those bytes in the spool


class Spool:
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size
        self._lock = threading.Lock()
        self._records: dict[bytes, list[_Record]] = {}  # in the order of their offsets
        self._known = 0  # the position up to which this process has seen the records

    def keep(self, key: bytes, offset: int, data: memoryview) -> None:
        """Unless the spool or the disk is full."""
        header = _HEADER.pack(key, offset, len(data))
        with self._lock, contextlib.suppress(OSError):
            if os.fstat(self._descriptor).st_size + len(data) + 2 * _HEADER.size <= self._size:
                os.writev(self._descriptor, [header, data, header])  # one call, which no other process can come between

    def read(self, key: bytes, offset: int, size: int) -> memoryview | None:
        """None unless all of these bytes are here."""
        with self._lock:
            self._catch_up()
            records = self._records.get(key, [])
        parts = []
        at = offset
        while at < offset + size:
            after = bisect_right(records, at, key=lambda record: record.offset)
            if not after or (record := records[after - 1]).offset + record.size <= at:
                return None
            length = min(offset + size, record.offset + record.size) - at
            parts.append((length, record.position + at - record.offset))
            at += length
        return memoryview(b"".join(os.pread(self._descriptor, *part) for part in parts))

    def _catch_up(self) -> None:
        """A record that is still being written, or that a full disk has cut short, lacks its second header."""
        while len(header := os.pread(self._descriptor, _HEADER.size, self._known)) == _HEADER.size:
            key, offset, size = _HEADER.unpack(header)
            position = self._known + _HEADER.size
            if os.pread(self._descriptor, _HEADER.size, position + size) != header:
                return
            insort(self._records.setdefault(key, []), _Record(offset, size, position))
            self._known = position + size + _HEADER.size


_open: list[Spool] = []  # one for each conversion in this process


def current() -> Spool | None:
    """Conversions that overlap use the oldest one. A key names the same bytes in all."""
    return next(iter(_open), None)


@contextlib.contextmanager
def spooling(size: int) -> Iterator[None]:
    """Around the start of the workers. It takes at most half of the room in the temporary folder."""
    if not hasattr(os, "writev"):
        yield
        return
    import fcntl

    # The file lives as long as the spool, which a late request may still be writing to.
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    spool = Spool(file.fileno(), min(size, LOCAL.free_space(tempfile.gettempdir()) // 2))
    weakref.finalize(spool, file.close)
    _open.append(spool)
    try:
        yield
    finally:
        _open.remove(spool)


def _after_fork() -> None:
    for spool in _open:
        spool._lock = threading.Lock()  # a thread of the parent may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
