"""Keeps Python's garbage collector out of the threads that fetch for HDF5.

HDF5 waits for those threads while it holds h5py's lock. A collection starts in whichever thread allocates, and needs
that lock if it frees an h5py object: a deadlock. There is no switch for one thread, so while HDF5 has an object
open the collector is off, and the reading thread collects at points where it holds no lock.
"""

import gc
import threading

_MOST_UNCOLLECTED = 10_000  # objects


class _Pauses:
    """Any number of threads may pause the collector. The last to resume puts it back as it was."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._was_enabled = False

    def begin(self) -> None:
        with self._lock:
            if self._count == 0:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count -= 1
            if self._count == 0 and self._was_enabled:
                gc.enable()

    def catch_up(self) -> None:
        """Collect the young objects here and now, if the collector would have done so."""
        if self._count and self._was_enabled and gc.get_count()[0] > _MOST_UNCOLLECTED:
            gc.collect(1)


PAUSES = _Pauses()
