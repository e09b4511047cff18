"""Files on local and mounted file systems. Each Linux call has a fallback for systems that lack it."""

import contextlib
import errno
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Sequence

from h5convert.storage.access import denied_by, deny
from h5convert.storage.base import Entry, Lock, OpenFile, R, Stamp, Storage, T

BINARY = getattr(os, "O_BINARY", 0)
_MOST_PER_CALL = 1 << 30  # Linux moves just under 2 GiB in one call, and macOS refuses more
_seeking = threading.Lock()  # only taken where there is no pread, and so no fork


class Descriptor(OpenFile):
    """A local file that is open for reading. It closes when nothing refers to it."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | BINARY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit
        if self.fd >= 0:
            close(self.fd)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, size: int) -> bytes:
        data = self._read_some(offset, size)
        while len(data) < size:
            data += self._read_some(offset + len(data), size - len(data))
        return data

    def read_into(self, offset: int, target: memoryview) -> None:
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
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fd, offset, size, os.POSIX_FADV_WILLNEED)


class FileLock(Lock):
    """A lock on an open local file. The kernel ends it when its process ends."""

    def __init__(self, fd: int, enforced: bool) -> None:
        self._fd = fd
        self.enforced = enforced
        _held_locks.add(self)

    def check(self) -> None:
        pass  # it cannot be lost

    def release(self) -> None:
        if self in _held_locks:
            _held_locks.discard(self)
            os.close(self._fd)


_held_locks: set[FileLock] = set()


def _release_inherited_locks() -> None:
    """Close the lock files in a forked child, which would otherwise keep a lock alive after its parent's death."""
    for lock in list(_held_locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_inherited_locks)


def _lock_exclusively(fd: int) -> bool:
    """Lock an open file, or return False if someone else has the lock. Raises OSError where locks are off."""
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


class LocalStorage(Storage):
    """The local and mounted file systems."""

    can_map = True
    checks_each_read = False
    has_paths = True
    renames = True

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]

    def stamps_below(self, folder: str, locations: Sequence[str]) -> list[Stamp | None]:
        return self.map(self.stamp, locations)

    def stamp(self, location: str) -> Stamp | None:
        try:
            status = os.stat(location)
        except OSError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_folder(self, location: str) -> bool:
        return os.path.isdir(location)

    def children(self, folder: str) -> list[Entry]:
        try:
            with os.scandir(folder) as entries:
                return [Entry(entry.name, entry.is_dir()) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files_below(self, folder: str) -> dict[str, Stamp]:
        found = {}
        for parent, _, names in os.walk(folder):
            for name in names:
                path = os.path.join(parent, name)
                if stamp := self.stamp(path):
                    found[os.path.relpath(path, folder).replace(os.sep, "/")] = stamp
        return found

    def open(self, location: str, expected: Stamp | None = None) -> Descriptor:
        return Descriptor(location)  # a descriptor goes on reading a file that has been replaced

    def read(self, location: str) -> bytes:
        with open(location, "rb") as file:
            return file.read()

    def put(self, location: str, data: bytes, durable: bool = True) -> None:
        partial = f"{location}.{os.urandom(6).hex()}.tmp"
        try:
            with open(partial, "xb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.replace(partial, location)
        except BaseException:
            self.delete([partial])
            raise

    def put_temporary(self, location: str, data: bytes) -> None:
        with open(location, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def move_in(self, path: str, location: str) -> None:
        os.replace(path, location)

    def move(self, origin: str, target: str) -> None:
        os.replace(origin, target)

    def copy(self, origin: str, target: str) -> None:
        try:
            os.link(origin, target)  # we never change a file in place, so two names may share it
        except (OSError, AttributeError):
            shutil.copyfile(origin, target)
            with open(target, "rb+") as file:
                os.fsync(file.fileno())

    def delete(self, locations: Iterable[str]) -> None:
        for location in locations:
            if not os.path.isdir(location):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(location)

    def try_lock(self, location: str) -> Lock | None:
        fd = os.open(location, os.O_RDWR | os.O_CREAT | BINARY, 0o666)  # NFS locks only files open for writing
        try:
            # A run that gives up removes its lock file, so the one that we locked must still be the one in place.
            if _lock_exclusively(fd) and os.path.samestat(os.fstat(fd), os.stat(location)):
                return FileLock(fd, enforced=True)
        except FileNotFoundError:
            pass
        except OSError:
            return FileLock(fd, enforced=False)
        os.close(fd)
        return None

    def temporary_folder(self, folder: str) -> str:
        return folder

    def is_file(self, location: str) -> bool:
        return os.path.isfile(location)

    def is_taken(self, location: str) -> bool:
        return os.path.lexists(location)

    def make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def absent_folders(self, folder: str) -> list[str]:
        return [] if self.stamp(folder) else [folder, *self.absent_folders(os.path.dirname(folder))]

    def obstacles(self, folder: str, name: str) -> list[str]:
        location = os.path.join(folder, name)
        if self.is_folder(location):
            return [f"{name}/{below}" for below in self.files_below(location)]
        if self.is_taken(location):
            return [name]
        parents = [name[:end] for end in range(len(name)) if name[end] == "/"]
        return [parent for parent in parents if self.is_file(os.path.join(folder, parent))]

    def restrict(self, locations: Iterable[str], folder: str, inputs: Iterable[str]) -> bool:
        bits = denied_by(filter(os.path.isabs, inputs), folder)  # which leaves out URLs
        if bits:
            deny(locations, bits)
        return bool(bits)

    def remove_if_empty(self, folder: str) -> None:
        if any(files for _, _, files in os.walk(folder)):
            return
        for empty, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):  # a file has appeared in it
                os.rmdir(empty)

    def sync_folder(self, folder: str) -> None:
        with contextlib.suppress(PermissionError):  # Windows opens no folder
            descriptor = Descriptor(folder)
            try:
                os.fsync(descriptor.fd)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
                    raise

    def touch(self, location: str, time_ns: int | None = None) -> bool:
        if time_ns is not None:
            with contextlib.suppress(PermissionError):  # only its owner may choose the time
                os.utime(location, ns=(time_ns, time_ns))
                return True
        os.utime(location)
        return True

    def content_id(self, location: str, stamp: Stamp) -> None:
        return None

    def link_symbolically(self, link: str, target: str) -> None:
        """Create a symbolic link, unless that name is taken."""
        with contextlib.suppress(FileExistsError):
            os.symlink(target, link)

    def free_space(self, folder: str) -> int:
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        return shutil.disk_usage(folder).free


LOCAL = LocalStorage()
