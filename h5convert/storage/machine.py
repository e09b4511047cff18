"""What this machine offers: CPUs, page cache, open files and folders. Each has a fallback for other systems."""

import contextlib
import errno
import math
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TextIO

from h5convert.limits import LIMITS
from h5convert.storage.local import Descriptor

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]

_SECTORS_PER_PAGE = 8  # the kernel counts reads in sectors of 512 bytes
_SURELY_CACHED = 2 << 30  # a container's limit is seldom lower, whatever the machine has
_FEWEST_DESCRIPTORS = 4
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of /proc/PID/stat


def disk_reads() -> int:
    """Return about how many pages this thread has read from a disk rather than from the page cache."""
    if resource is None:
        return 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_inblock // _SECTORS_PER_PAGE + usage.ru_majflt


def fits_in_page_cache(size: int) -> bool:
    """Return whether the page cache can surely hold this many bytes, even in a container."""
    if not hasattr(os, "sysconf"):
        return size == 0
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return size <= min(memory // 8, _SURELY_CACHED)


def storage_reads(pids: Iterable[int]) -> int | None:
    """Return how many bytes these processes have read from disks, or None if the system does not tell."""
    try:
        lines = [line for pid in pids for line in Path(f"/proc/{pid}/io").read_text().splitlines()]
    except OSError:
        return None
    return sum(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))


def descriptor_budget() -> int:
    """Return how many files one part of the program may keep open: a quarter of the process's limit."""
    limit = 512 if resource is None else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit < 0:  # unlimited
        return LIMITS.descriptors
    return max(_FEWEST_DESCRIPTORS, min(LIMITS.descriptors, limit // 4))


def has_spare_descriptors() -> bool:
    """Return whether this process can still open a fair number of files."""
    opened = []
    try:
        for _ in range(max(_FEWEST_DESCRIPTORS, descriptor_budget() // 8)):
            opened.append(Descriptor(os.devnull))
    except OSError:
        return False
    return True


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return how many CPUs this process may really use: its affinity, capped by the quota of any cgroup above it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups_above(membership):
        version_1 = cgroups / "cpu" / group
        cpus = _capped(cpus, [version_1 / "cpu.cfs_quota_us", version_1 / "cpu.cfs_period_us"])
        cpus = _capped(cpus, [cgroups / group / "cpu.max"])
    return cpus


def _groups_above(membership: Path) -> set[Path]:
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups.update([group, *group.parents])
    return groups


def _capped(cpus: int, files: list[Path]) -> int:
    """Return `cpus`, or fewer if these cgroup files together hold a smaller quota and its period."""
    try:
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
    except (OSError, ValueError):  # no such group, or a quota of "max"
        return cpus
    return min(cpus, math.ceil(quota / period)) if quota > 0 else cpus


class ProcessName(NamedTuple):
    """Identifies a process among all others, on any machine and at any time."""

    machine: str  # this boot and this container; empty where the system does not tell
    pid: int
    started: str


class _Status(NamedTuple):
    state: str
    flags: int
    started: str


def _status(pid: int | str) -> _Status:
    # The command's name comes second, in brackets, and may hold anything. proc(5) lists the fields after it.
    fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return _Status(state=fields[0], flags=int(fields[6]), started=fields[19])


def boot_id() -> str:
    """Return a text that differs after each start of the machine. It is empty where the system does not tell."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def this_process() -> ProcessName:
    try:
        machine = f"{boot_id()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
        return ProcessName(machine, os.getpid(), _status(os.getpid()).started)
    except OSError:
        return ProcessName("", os.getpid(), "")


def has_ended(process: ProcessName) -> bool:
    """Return True only if a process ran on this machine, and surely runs no more."""
    if not process.machine or process.machine != this_process().machine or not isinstance(process.pid, int):
        return False
    try:
        status = _status(process.pid)
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False
    return status.state in "ZX" or status.started != process.started


def was_forked() -> bool:
    """Return whether this process is a fork of another, rather than a freshly started program. In doubt, True."""
    try:
        return bool(_status("self").flags & _FORKED_WITHOUT_EXEC)
    except OSError:
        return hasattr(os, "fork")


def temporary_folder() -> str:
    import tempfile  # slow to import

    return tempfile.gettempdir()


def user_cache_folder() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def private_folder(parent: str) -> str:
    """Return this user's own folder inside one that others may share, and create it if need be."""
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows reports 0 as every file's owner
    path = os.path.join(parent, f"h5convert-{user}")
    os.makedirs(path, mode=0o700, exist_ok=True)
    if os.lstat(path).st_uid != user:
        raise PermissionError(errno.EACCES, "this folder belongs to another user", path)
    return path


def private_memory(pids: Iterable[int]) -> int | None:
    """Return the anonymous memory of these processes in bytes, or None if the system does not tell.

    Pages that several of them share count once. Mapped shards are page cache, and do not count.
    """
    try:
        reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    except OSError:
        return None
    return sum(int(kibibytes) << 10 for report in reports for kibibytes in re.findall(r"Pss_Anon:\s*(\d+)", report))


def discard_output(stream: TextIO) -> None:
    """Send all that is still written to this stream nowhere, the flush at exit included."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)
