"""Tells HDF5 files from others by their names and first bytes, without h5py."""

import os

from h5convert import storage
from h5convert.storage.base import OpenFile, Stamp

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".h5", ".hdf5", ".he5", ".hd5", ".h5ad", ".loom", ".nwb", ".nc4")
SMALLEST_USER_BLOCK = 512
# In a bucket each further place to look would be one more request, for every object that is not HDF5.
LARGEST_SNIFFED_USER_BLOCK = 4096


def _places(size: int) -> list[int]:
    """The signature stands at 0, or behind a user block of 512, 1024, ... bytes."""
    places = []
    offset = 0
    while offset + len(SIGNATURE) <= size:
        places.append(offset)
        offset = max(SMALLEST_USER_BLOCK, 2 * offset)
    return places


def has_signature(file: OpenFile) -> bool:
    return any(file.read(offset, len(SIGNATURE)) == SIGNATURE for offset in _places(file.size()))


def find_signature(head: bytes) -> int | None:
    """Where HDF5's part begins, in the first bytes of a file."""
    return next((offset for offset in _places(len(head)) if head.startswith(SIGNATURE, offset)), None)


def has_suffix(location: str) -> bool:
    return location.lower().endswith(SUFFIXES)


def is_source(location: str, stamp: Stamp | None = None) -> bool:
    """Whether a search should take this file. `stamp` spares a request for an object that has been listed."""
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
