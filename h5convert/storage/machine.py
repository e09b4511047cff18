"""What this machine offers: CPUs, page cache and open files. Each question has a fallback for other systems."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from h5convert.storage.local import Descriptor

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]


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
