"""The spool: whole copies of remote sources on the local disk, which are then read as fast as any local file.

It lasts for one conversion, and forked workers inherit the list of its files.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple

from h5convert import storage
from h5convert.common.digests import digest
from h5convert.limits import LIMITS
from h5convert.storage.base import Stamp, thread_pool
from h5convert.storage.machine import private_folder, temporary_folder

_MOST_IN_FLIGHT = 128 << 20  # bytes, in one process

# A path for each version of an object. Conversions that overlap in threads each have their own.
_copies: ContextVar[Mapping[tuple[str, Stamp], str]] = ContextVar("copies", default=MappingProxyType({}))


class Download(NamedTuple):
    """One part of an object to be downloaded, and the path of the local copy that it goes into."""

    location: str
    stamp: Stamp
    offset: int
    path: str


def copy_of(location: str, stamp: Stamp) -> str:
    """Return the path of the spool's copy of an object, or an empty text if there is none."""
    return _copies.get().get((location, stamp), "")


def fitting(stamps: Mapping[str, Stamp], size: int) -> dict[str, Stamp]:
    """Choose objects that together fit in `size` bytes, and in half of the temporary folder's free space."""
    room = min(size, shutil.disk_usage(temporary_folder()).free // 2) if stamps else 0
    chosen = {}
    for location, stamp in stamps.items():
        if 0 < stamp.size <= room:
            room -= stamp.size
            chosen[location] = stamp
    return chosen


@contextlib.contextmanager
def spooling(stamps: Mapping[str, Stamp], out: str) -> Iterator[list[Download]]:
    """Set up a spool for these objects, and remove it on leaving. Enter this before workers are forked.

    It provides the list of downloads, which must be done before any of these objects is read.
    """
    if not stamps:
        yield []
        return
    # The same for each conversion of this output, so that one clears what a killed one left.
    folder = os.path.join(private_folder(temporary_folder()), f"spool-{digest(out)[:16]}")
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    copies = {key: os.path.join(folder, str(number)) for number, key in enumerate(stamps.items())}
    token = _copies.set(copies)
    try:
        yield [
            Download(*key, offset, path)
            for key, path in copies.items()
            for offset in range(0, key[1].size, LIMITS.download_bytes)
        ]
    finally:
        _copies.reset(token)
        shutil.rmtree(folder, ignore_errors=True)


def download(memory: int, parts: Sequence[Download]) -> None:
    """Download parts of objects into their copies, as many at a time as `memory` allows."""

    def fetch(part: Download) -> None:
        size = min(LIMITS.download_bytes, part.stamp.size - part.offset)
        data = storage.open_file(part.location, part.stamp).view(part.offset, size)
        with open(os.open(part.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(part.offset)
            file.write(data)

    largest = max((min(LIMITS.download_bytes, part.stamp.size) for part in parts), default=1)
    with thread_pool(max(1, min(LIMITS.requests_at_once, min(memory, _MOST_IN_FLIGHT) // largest))) as pool:
        list(pool.map(fetch, parts))
