"""Operating-system calls, each with a fallback for systems that lack it."""

import contextlib
import errno
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]

BINARY = getattr(os, "O_BINARY", 0)
_MOST_PER_CALL = 1 << 30
_seeking = threading.Lock()  # only taken where there is no pread, and so no fork


class Descriptor:
    """A read-only file that threads and forked children can share. It closes when nothing refers to it."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | BINARY)

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, or EOFError."""
        data = self._read_some(offset, size)
        while len(data) < size:
            data += self._read_some(offset + len(data), size - len(data))
        return data

    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill a flat view of bytes, or raise EOFError."""
        while target.nbytes:
            if hasattr(os, "preadv"):
                done = os.preadv(self.fd, [target[:_MOST_PER_CALL]], offset)
            else:
                data = self._read_some(offset, min(target.nbytes, 1 << 20))
                done = len(data)
                target[:done] = data
            if not done:
                raise EOFError
            offset, target = offset + done, target[done:]

    def _read_some(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            data = os.pread(self.fd, min(size, _MOST_PER_CALL), offset)
        else:
            with _seeking:
                os.lseek(self.fd, offset, os.SEEK_SET)
                data = os.read(self.fd, min(size, _MOST_PER_CALL))
        if size and not data:
            raise EOFError
        return data

    def will_need(self, offset: int, size: int) -> None:
        """Have the kernel start reading this range."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_WILLNEED)


Stamp = tuple[int, int, int] | None


def stamp(path: str) -> Stamp:
    """What changes when a file does; None if it is absent. The change time catches a copy that kept the mtime."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def disk_reads() -> int:
    """About how many pages this thread has read from storage rather than from the page cache."""
    if resource is None:
        return 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock // 8 + usage.ru_majflt


def fits_in_cache(size: int) -> bool:
    """Whether the page cache can surely hold this much, even in a container."""
    pages = os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    return size <= min(pages * mmap.PAGESIZE // 8, 2 << 30)


def storage_reads(pids: Iterable[int]) -> int | None:
    """The bytes that these processes have read from storage, where the system tells."""
    try:
        lines = [line for pid in pids for line in Path(f"/proc/{pid}/io").read_text().splitlines()]
    except OSError:
        return None
    return sum(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def descriptor_budget() -> int:
    """How many files one part of the program may keep open: a quarter of what the process may."""
    limit = 512 if resource is None else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 256 if limit < 0 else max(4, min(256, limit // 4))


def has_spare_descriptors() -> bool:
    """Whether this process is some way from its limit of open files."""
    try:
        return bool([Descriptor(os.devnull) for _ in range(max(4, descriptor_budget() // 8))])
    except OSError:
        return False


def sync_folder(path: str) -> None:
    """Make the names in a folder durable, where the system lets a folder be synced."""
    with contextlib.suppress(PermissionError):
        folder = Descriptor(path)
        try:
            os.fsync(folder.fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
                raise


def try_lock(fd: int) -> bool:
    """Lock an open file until it is closed. False if it is taken; OSError where locks are switched off."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except ImportError as error:
        raise OSError(errno.ENOSYS, "this Python has no file locks") from error
    return True


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPUs that this process may really use: its affinity, capped by any cgroup quota above it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups.update([group, *group.parents])
    for group in groups:
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    cpus = min(cpus, math.ceil(quota / period))
    return cpus
