"""Lets HDF5 read a source that lies in a bucket or on a web server."""

import contextlib
import errno
import gc
import os
from collections.abc import Iterable, Iterator, Mapping

from h5convert import storage
from h5convert.common.shared_state import while_any_is_inside
from h5convert.errors import Failed
from h5convert.limits import LIMITS
from h5convert.storage import spool
from h5convert.storage.base import Stamp
from h5convert.storage.ranges import RemoteFile

_MOST_UNCOLLECTED = 10_000  # objects


def open_object(location: str, stamp: Stamp) -> RemoteFile:
    return RemoteFile(storage.open_file(location, stamp), location, stamp)


def will_open(file: RemoteFile) -> None:
    """Start fetching the head of an object, where HDF5 reads first. A small object is fetched whole."""
    file.will_need(0, file.size() if file.size() <= LIMITS.small_object_bytes else LIMITS.remote_head_bytes)


def will_scan(stamps: Mapping[str, Stamp]) -> None:
    """Fetch the heads of many objects side by side, before they are scanned one by one."""
    for location, stamp in stamps.items():
        if not spool.copy_of(location, stamp):
            will_open(open_object(location, stamp))


def failure(location: str, error: OSError | EOFError) -> Failed:
    """Return the error for a failed request. It stops the run, because it must not be taken for damage to the file."""
    if isinstance(error, EOFError) or error.errno == errno.ESTALE:
        return Failed(f"{location}: it changed while it was being read. Run the command again once it is at rest.")
    cause = str(error.strerror or error).rstrip(".")
    return Failed(f"{location}: {cause}. Run the command again: it resumes where it stopped.")


@while_any_is_inside
@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector in all threads, to prevent a deadlock.

    HDF5 holds h5py's lock while it waits for the threads that fetch. A collection may start in one of those, and it
    needs the same lock if it frees an h5py object.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_if_due() -> None:
    """Collect garbage while the collector is paused. Call this only where the thread does not hold h5py's lock."""
    if gc.get_count()[0] > _MOST_UNCOLLECTED and not gc.isenabled():
        gc.collect(1)


class ObjectStream:
    """The file object through which HDF5 reads an object.

    Its reads hold h5py's lock, so few of them should have to wait.
    """

    def __init__(self, location: str, file: RemoteFile) -> None:
        self.is_open = False  # whether HDF5 has opened it
        self._location = location
        self._file = file
        self._position = 0
        self._taken = 0  # bytes of the small datasets that the scan has found
        self._pause = contextlib.ExitStack()
        self._pause.enter_context(_collector_paused())
        will_open(file)

    def close(self) -> None:
        self._pause.close()

    def found_datasets(self, sizes: Iterable[int]) -> None:
        """Note the sizes of the datasets that the scan has found. If most of the file so far is small ones, fetch what
        follows.

        Their metadata lies between their values, and a request for each would take longer than fetching the values too.
        """
        self._taken += sum(size for size in sizes if size <= LIMITS.remote_window_bytes // 2)
        if self._taken and 2 * self._taken >= self._position:
            ahead = min(4 * self._taken, LIMITS.remote_window_bytes)
            step = min(ahead, LIMITS.request_bytes)  # so that each request is large
            self._file.will_need(self._position, ahead + -(self._position + ahead) % step)

    # What h5py's driver calls

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_END:
            self._position = offset
        elif self.is_open:
            # HDF5 asks for the end only when it opens a file. For any other file that this one names, it would open
            # this one again, and give its values in silence. An empty file makes that attempt fail.
            self._position = 0
        else:
            self._position = self._file.size()
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:
        """Fill the whole buffer or raise, because h5py takes a short read for zeros."""
        target = memoryview(buffer).cast("B")
        size = max(0, min(target.nbytes, self._file.size() - self._position))
        target[size:] = bytes(target.nbytes - size)  # HDF5 guesses at sizes, and its own driver pads like this
        try:
            if size > LIMITS.request_bytes:
                self._file.read_into(self._position, target[:size])
            elif size:
                target[:size] = self._file.view(self._position, size)
        except (OSError, EOFError) as error:
            raise failure(self._location, error) from None
        self._position += target.nbytes
        return target.nbytes
