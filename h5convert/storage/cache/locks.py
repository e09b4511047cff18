"""Files of the cache that are open and perhaps locked."""

import os
import sys
import weakref

from h5convert.storage.local import Descriptor

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_open: dict[int, weakref.ref["Lockable"]] = {}


def has_locks() -> bool:
    return fcntl is not None and sys.platform != "win32"


class Lockable(Descriptor):
    """A lock belongs to the open file, so it also keeps out other threads, and on Linux it lasts as long as a map."""

    def __init__(self, path: str, flags: int) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NOFOLLOW, 0o600)
        _open[self.fd] = weakref.ref(self)

    def share(self) -> bool:
        """Lock it for reading, unless it is being evicted."""
        return self._lock(fcntl.LOCK_SH | fcntl.LOCK_NB)

    def seize(self, wait: bool = False) -> bool:
        """Lock it against all others."""
        return self._lock(fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _lock(self, operation: int) -> bool:
        try:
            fcntl.flock(self.fd, operation)
        except BlockingIOError:
            return False
        return True

    def is_in_place(self) -> bool:
        """Whether it was neither renamed nor removed before we had the lock."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Unlock and close it. Closing alone would leave the lock with a child that was forked meanwhile."""
        if self.fd >= 0:
            self._lock(fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        descriptor, self.fd = self.fd, -1
        if descriptor >= 0:
            os.close(descriptor)


def _close_inherited() -> None:
    """A child must not keep a lock alive, should its parent be killed."""
    for reference in list(_open.values()):
        if file := reference():
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
