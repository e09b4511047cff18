"""The interface behind which all files lie, on a disk or in a bucket.

A *location* is an absolute path or a URL. Every failure is an `OSError`, and an absent file a `FileNotFoundError`.
A back end is a module with `connect(location, options) -> Storage`, which `storage.BACK_ENDS` names for its scheme.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from h5convert.limits import LIMITS

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
R = TypeVar("R")


class Stamp(NamedTuple):
    """The size, time and version of a file. If the file changes, its stamp does."""

    size: int
    modified: int  # nanoseconds since 1970
    version: int | str  # a file's change time, which catches a copy that kept its mtime; or an object's ETag

    @property
    def last_change(self) -> int:
        """The latest time at which the content may have changed."""
        return max(self.modified, self.version) if isinstance(self.version, int) else self.modified


class Entry(NamedTuple):
    """A file or a folder that lies directly in some folder."""

    name: str
    is_folder: bool


class OpenFile(ABC):
    """A file that is open for reading. Threads and forked children may share it."""

    @abstractmethod
    def size(self) -> int: ...

    def version(self) -> Stamp | None:
        """Return the stamp with which each read is compared. A local file has none: it is read as it was opened."""
        return None

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes from an offset, or raise EOFError."""

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill a flat view of bytes, or raise EOFError."""

    def read_many(self, reads: Iterable[tuple[int, memoryview]]) -> None:
        """Call `read_into` for each pair of an offset and a target. It is fastest if the offsets ascend."""
        for offset, target in reads:
            self.read_into(offset, target)

    @abstractmethod
    def will_need(self, offset: int, size: int) -> None:
        """Announce that this range is about to be read, so that it can be fetched ahead."""

    def view(self, offset: int, size: int) -> memoryview:
        """Return the same bytes as `read`, without a copy where the back end can spare one."""
        return memoryview(self.read(offset, size))


class Lock(ABC):
    """The right to write an output. It ends with `release`, or with the process that holds it."""

    enforced = True  # False on a file system that has no locks

    @abstractmethod
    def check(self) -> None:
        """Raise an OSError if the lock has been lost, as a lease can be."""

    @abstractmethod
    def release(self) -> None: ...


class Storage(ABC):
    """A place that holds files: the local file systems, or one bucket. Instances can be pickled."""

    can_map = False
    """Whether the kernel can map its files into memory, and keeps them in its page cache."""

    checks_each_read = True
    """Whether each read of an open file raises if that file has changed. If not, a reader has to look for itself."""

    has_paths = False
    """Whether another library, such as HDF5, can open its files by their locations."""

    renames = False
    """Whether `move` is a rename. If not, it copies the file, so a new file is best written straight to its place."""

    @abstractmethod
    def stamp(self, location: str) -> Stamp | None:
        """Return the stamp of a file, or None if there is nothing at this location."""

    def content_id(self, location: str, stamp: Stamp) -> str | None:
        """Return text that stands for the content of a file, if that can be had without reading it."""
        return f"{stamp.size} {stamp.version}"  # an object's ETag

    @abstractmethod
    def is_folder(self, location: str) -> bool:
        """Return whether this is a folder. In a bucket, that is a prefix with some object below it."""

    @abstractmethod
    def children(self, folder: str) -> list[Entry]:
        """List what lies directly in a folder, in no particular order. A folder that does not exist is empty."""

    @abstractmethod
    def files_below(self, folder: str) -> dict[str, Stamp]:
        """Return the stamp of every file at any depth, by its name below the folder, with `/` between the levels."""

    @abstractmethod
    def open(self, location: str, expected: Stamp | None = None) -> OpenFile:
        """Open a file. Its reads never mix two versions: a read of an object whose stamp has changed raises ESTALE."""

    @abstractmethod
    def read(self, location: str) -> bytes:
        """Return the content of a whole file."""

    @abstractmethod
    def put(self, location: str, data: bytes, durable: bool = True) -> None:
        """Write a whole file. Readers see the old one or the new one; if it is `durable`, also after a power cut."""

    def put_temporary(self, location: str, data: bytes) -> None:
        """Write a whole file durably, under a name that nobody reads until this has returned."""
        self.put(location, data)

    @abstractmethod
    def move_in(self, path: str, location: str) -> None:
        """Put a finished, synced file from `temporary_folder` at its location, and remove the original."""

    @abstractmethod
    def move(self, origin: str, target: str) -> None:
        """Rename a file, replacing `target` in one step. After a crash, `origin` may still be there as well."""

    @abstractmethod
    def copy(self, origin: str, target: str) -> None:
        """Make a durable copy at a location that is free."""

    @abstractmethod
    def delete(self, locations: Iterable[str]) -> None:
        """Remove files. Absent ones are no error."""

    @abstractmethod
    def try_lock(self, location: str) -> Lock | None:
        """Take the lock of this name, or return None if a living process has it."""

    @abstractmethod
    def temporary_folder(self, folder: str) -> str:
        """Return the local folder in which to write files that will be moved into `folder`."""

    def clear_temporary_folder(self, folder: str) -> None:
        """Remove what a killed process has left in `temporary_folder`, if that is a folder of its own."""

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call a function that makes a request for each item, side by side where each would wait for a reply."""
        items = list(items)
        if len(items) < 2:
            return [function(item) for item in items]
        with thread_pool(LIMITS.requests_at_once) as pool:
            return list(pool.map(function, items))

    def stamps_below(self, folder: str, locations: Sequence[str]) -> list[Stamp | None]:
        """Return the stamps of many files below one folder. A bucket lists the folder, and may refuse to."""
        listing = self.files_below(folder)
        return [listing.get(location[len(folder) + 1 :]) for location in locations]

    def buffered(self, file: OpenFile) -> OpenFile:
        """Wrap an open file so that many small reads of it are cheap."""
        return file

    def quote(self, name: str) -> str:
        """Return a name as it is written in a location. That differs only in a web address."""
        return name

    def get_ready(self) -> None:
        """Start preparing for requests that are about to come. This returns at once."""

    # The rest concerns real folders and times. A store of objects has neither, and keeps these defaults.

    def is_file(self, location: str) -> bool:
        """Return whether this is a regular file, rather than a folder or a device."""
        return self.stamp(location) is not None

    def is_taken(self, location: str) -> bool:
        """Return whether anything has this name, even a dangling symbolic link."""
        return self.stamp(location) is not None

    def make_folder(self, folder: str) -> None:
        """Create a folder, and the folders above it."""

    def absent_folders(self, folder: str) -> list[str]:
        """Return the folders that `make_folder` would create, the deepest first."""
        return []

    def obstacles(self, folder: str, name: str) -> list[str]:
        """Return the names, below a folder, of whatever keeps a new file of this name from being created there."""
        return []  # in a bucket, a name may be an object and a prefix at once

    def restrict(self, locations: Iterable[str], folder: str, inputs: Iterable[str]) -> bool:
        """Take from some files in a folder all access that one of the `inputs` denies. Return whether any does."""
        return False  # a bucket's own policy decides

    def remove_if_empty(self, folder: str) -> None:
        """Remove a folder, unless a file lies in it at any depth."""

    def sync_folder(self, folder: str) -> None:
        """Make the names in a folder durable."""

    def touch(self, location: str, time_ns: int | None = None) -> bool:
        """Set a file's time of modification, by default to now. Return False where times cannot be set."""
        return False

    def free_space(self, folder: str) -> int | None:
        """Return how many bytes can still be written to a folder, or None if there is no known limit."""
        return None


@contextlib.contextmanager
def thread_pool(threads: int) -> Iterator["Executor"]:
    """Provide a pool of threads that starts no further call after an error or Ctrl-C."""
    from concurrent.futures import ThreadPoolExecutor  # a run with nothing to do starts sooner without it

    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
