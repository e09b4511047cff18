"""Memory that a process shares with a child. It has no name, so it needs no /dev/shm, and a kill leaves nothing."""

import mmap
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any


class SharedMemory:
    """Bytes that can grow. A child gets them by a fork, or among the arguments that it is started with."""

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
        """At least the first `size` bytes. Views from before it grew stay valid, and show the same memory."""
        if size > len(self._view):
            length = os.fstat(self._descriptor).st_size
            if length < size:
                length = 2 * size  # pages cost nothing until they are touched
                os.ftruncate(self._descriptor, length)
            self._view = memoryview(mmap.mmap(self._descriptor, length))
        return self._view


def _inherit(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())
