"""Looks into a file, wherever it lies: whether it is HDF5, and what its checksum is."""

import os
from collections.abc import Callable, Mapping

from h5convert import storage
from h5convert import storage as storages
from h5convert.common.digests import Hasher
from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile, Stamp, Storage

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".h5", ".hdf5", ".he5", ".hd5", ".h5ad", ".loom", ".nwb", ".nc4")
SMALLEST_USER_BLOCK = 512
# In a bucket each further place to look would be one more request, for every object that is not HDF5.
LARGEST_SNIFFED_USER_BLOCK = 4096


def _places(size: int) -> list[int]:
    """Return the offsets at which HDF5's signature may stand: 0, or behind a user block of 512, 1024, ... bytes."""
    places = []
    offset = 0
    while offset + len(SIGNATURE) <= size:
        places.append(offset)
        offset = max(SMALLEST_USER_BLOCK, 2 * offset)
    return places


def has_signature(file: OpenFile) -> bool:
    return any(file.read(offset, len(SIGNATURE)) == SIGNATURE for offset in _places(file.size()))


def find_signature(head: bytes) -> int | None:
    """Return the offset of HDF5's signature within the first bytes of a file, or None."""
    return next((offset for offset in _places(len(head)) if head.startswith(SIGNATURE, offset)), None)


def has_suffix(location: str) -> bool:
    return location.lower().endswith(SUFFIXES)


def is_source(location: str, stamp: Stamp | None = None) -> bool:
    """Return whether a search for HDF5 files should take this file. Giving its `stamp` spares a request."""
    if has_suffix(location):
        return True  # with a signature or without: then it is a bad source
    try:
        if not storage.is_url(location):
            return os.path.isfile(location) and has_signature(storage.open_file(location))
        file = storage.open_file(location, stamp)
        size = min(file.size(), LARGEST_SNIFFED_USER_BLOCK + len(SIGNATURE))
        return size > 0 and find_signature(file.read(0, size)) is not None
    except (OSError, EOFError):
        return True  # it may well be one, so let the scan say why it cannot be read


def digest_file(location: str, abandoned: Callable[[], bool] | None = None, storage: Storage | None = None) -> str:
    """Return the checksum of a whole file. Another thread can cut a long read short by making `abandoned` true."""
    storage = storage or storages.of(location)
    file = storage.open(location)
    size = file.size()
    block = LIMITS.hot_bytes if storage.can_map else LIMITS.download_bytes
    buffer = memoryview(bytearray(min(block, size)))
    hasher = Hasher()
    for offset in range(0, size, block):
        if abandoned and abandoned():
            break
        part = buffer[: size - offset]
        try:
            file.read_into(offset, part)
        except EOFError:  # it shrank meanwhile, so no checksum can match
            return "truncated"
        hasher.update(part)
    return hasher.hexdigest()


def have_checksums(checksums: Mapping[str, str]) -> bool:
    """Return whether the file at each of these locations exists, and has its checksum."""
    try:
        return all(digest_file(location) == checksum for location, checksum in checksums.items())
    except FileNotFoundError:
        return False
