"""Local files that are still being written: new shards, and scratch space for what does not fit in memory."""

import io
import os
import tempfile
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from h5convert.common.memory import Array, as_bytes

_BUFFER_BYTES = 1 << 16  # joins small compressed chunks into fewer system calls; larger writes pass straight through
_READ_BYTES = 1 << 18  # fits the CPU's cache


class NewFile:
    """A new local file that is written from front to back, and then either finished or abandoned."""

    def __init__(self, path: str, file: io.BufferedRandom) -> None:
        self.path = path
        self._file = file

    @staticmethod
    def create(path: str) -> "NewFile":
        """Create the file, or raise if its path is taken."""
        return NewFile(path, io.BufferedRandom(io.FileIO(path, "xb+"), _BUFFER_BYTES))

    def append(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def replace_start(self, data: bytes) -> None:
        """Write over the first bytes."""
        self._file.seek(0)
        self._file.write(data)
        self._file.seek(0, os.SEEK_END)

    def blocks(self) -> Iterator[bytes]:
        """Read back all that has been written, a block at a time."""
        self._file.seek(0)
        while block := self._file.read(_READ_BYTES):
            yield block

    def finish(self, durable: bool = True) -> None:
        """Close the file. A scratch file need not be `durable`, which saves waiting for the disk."""
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        self._file.close()

    def abandon(self) -> None:
        """Close and remove the file."""
        self._file.raw.close()  # not flushed: the disk may be full
        os.unlink(self.path)


class Scratch:
    """A temporary file of arrays. It has no name, so nothing is left behind after a kill. Use it in a `with`."""

    def __init__(self, folder: str | None) -> None:
        """Without a `folder`, the file lies in the system's temporary folder."""
        self._folder = folder
        self._size = 0

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(dir=self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, values: Array) -> int:
        """Store an array in C order, and return the offset at which it begins."""
        offset = self._size
        self._file.seek(offset)
        self._size += self._file.write(as_bytes(np.ascontiguousarray(values)))
        return offset

    def read(self, offset: int, start: int, stop: int, dtype: np.dtype[Any]) -> Array:
        """Read the elements from `start` to `stop` of the array that was stored at this offset."""
        values = np.empty(stop - start, dtype)
        self.read_into(offset, start, values)
        return values

    def read_into(self, offset: int, start: int, target: Array) -> None:
        """Fill a contiguous array from the array that was stored at this offset, from its element `start` on."""
        self._file.seek(offset + start * target.itemsize)
        if self._file.readinto(as_bytes(target)) != target.nbytes:
            raise OSError(f"a scratch file in {self._folder or tempfile.gettempdir()} was cut short")
