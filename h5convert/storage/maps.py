"""Memory maps: many local files side by side in one range of addresses, and memory that is shared with a child.

Files are mapped through libc, because Python's own maps cannot be placed, and each of those holds a descriptor.
"""

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from h5convert.limits import LIMITS
from h5convert.storage.base import OpenFile
from h5convert.storage.local import Descriptor

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]

PAGE_BYTES = mmap.PAGESIZE
ADVICE_BYTES = 1 << 17  # the kernel cuts longer advice down to the device's readahead, which may be this small
MOST_ADDRESSES = 1 << 43  # for one region: a sixteenth of what a process has on x86-64

# File systems on which another machine can delete a file that is mapped here. FUSE mounts count as well.
SHARED_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "9p", "virtiofs"}

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs. The mmap module does not name it
_MAP_FAILED = ctypes.c_void_p(-1).value
_NO_ACCESS = 0

_reserved_maps: dict[int, int] = {}  # by the id of each living region


class FileState(NamedTuple):
    """What tells a mapped file from another that has taken its name."""

    device: int
    inode: int
    modified: int
    size: int


class Region:
    """Reserved addresses, which cost no memory. To touch one at which no file is mapped ends the process."""

    def __init__(self, reservation: mmap.mmap) -> None:
        self._reservation = reservation  # when it goes, so do the maps within it
        self.memory = np.frombuffer(reservation, np.uint8)
        self._address = self.memory.ctypes.data

    def map(self, offset: int, file: OpenFile, size: int) -> FileState | None:
        """Map a file at this offset, which is a multiple of the page size. Return None if it cannot be mapped."""
        if not isinstance(file, Descriptor):
            return None
        # A fixed map that fails may leave a hole in the region, so first try where that does no harm.
        trial = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fd, 0)
        if trial == _MAP_FAILED:
            return None
        _libc().munmap(trial, size)
        address = self._address + offset
        if _libc().mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fd, 0) != address:
            return None
        self._reservation.madvise(mmap.MADV_RANDOM, offset, size)  # the reader says itself what to read ahead
        return _state(os.fstat(file.fd))

    def will_need(self, offset: int, size: int) -> None:
        """Tell the kernel that these bytes are about to be read."""
        into_page = offset % PAGE_BYTES
        _libc().madvise(
            self._address + offset - into_page, size + into_page, mmap.MADV_WILLNEED
        )  # Python's holds the GIL


def reserve(size: int, maps: int) -> Region | None:
    """Reserve addresses for this many files. Return None where the system has no maps, or none to spare."""
    if not hasattr(mmap, "MAP_SHARED") or _addresses_are_limited():
        return None
    if size > MOST_ADDRESSES or sum(_reserved_maps.copy().values()) + maps > LIMITS.maps:
        return None
    try:
        region = Region(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=_NO_ACCESS))
    except (OSError, OverflowError):
        return None
    _reserved_maps[id(region)] = maps
    weakref.finalize(region, _reserved_maps.pop, id(region))
    return region


def _addresses_are_limited() -> bool:
    """Return whether `ulimit -v` is set. Then addresses that we reserved would be missing for the program itself."""
    return resource is not None and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def is_safe(mapped: FileState, path: str) -> bool:
    """Return whether the map of a file can still be read, judging by what lies at its path now. Raises OSError."""
    try:
        current = _state(os.stat(path))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return keeps_deleted_files(mapped.device)
    if current == mapped:
        return True
    is_resized = (current.device, current.inode) == (mapped.device, mapped.inode) and current.size != mapped.size
    return not is_resized and keeps_deleted_files(mapped.device)


def _state(status: os.stat_result) -> FileState:
    return FileState(status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.cache
def keeps_deleted_files(device: int) -> bool:
    """Return whether a map on this device surely stays readable when its file is deleted, as on a local disk."""
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    for mount in mounts:
        # The third word is the device, and the word after " - " is the type of the file system.
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            kind = mount.partition(" - ")[2].split()[0]
            return kind not in SHARED_FILE_SYSTEMS and not kind.startswith("fuse")
    return True  # a part of a local file system that has a device number of its own, as Btrfs subvolumes do


class _Libc(NamedTuple):
    mmap: Callable[..., int]
    munmap: Callable[..., int]
    madvise: Callable[..., int]


@functools.cache
def _libc() -> _Libc:
    library = ctypes.CDLL(None)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = address
    library.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    library.munmap.argtypes = [address, size]
    library.madvise.argtypes = [address, size, number]
    return _Libc(library.mmap, library.munmap, library.madvise)


class SharedMemory:
    """Memory that can grow, and that a child process gets by a fork or among its arguments.

    It has no name, so it needs no /dev/shm, and a kill leaves nothing behind.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._view = memoryview(b"")
        weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def create() -> "SharedMemory":
        if hasattr(os, "memfd_create"):
            try:
                return SharedMemory(os.memfd_create("h5convert-batches"))
            except OSError:
                pass  # an old kernel or a sandbox
        with tempfile.TemporaryFile() as file:
            return SharedMemory(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self._descriptor),)

    def view(self, size: int) -> memoryview:
        """Return at least the first `size` bytes, growing the memory if need be. Earlier views stay valid."""
        if size > len(self._view):
            length = os.fstat(self._descriptor).st_size
            if length < size:
                length = 2 * size  # pages cost nothing until they are touched
                os.ftruncate(self._descriptor, length)
            self._view = memoryview(mmap.mmap(self._descriptor, length))
        return self._view


def _inherit(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())
