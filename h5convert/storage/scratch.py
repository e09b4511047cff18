"""Room on a local disk for what does not fit in memory."""

import tempfile
from typing import Any, Self

import numpy as np

from h5convert.common.memory import Array, as_bytes


class Scratch:
    """A file of arrays that has no name, so that nothing is left behind after a kill. Use it in a `with`."""

    def __init__(self, folder: str | None) -> None:
        """Without a folder it lies in the system's temporary one."""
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
        """Elements `start` to `stop` of the array at this offset."""
        values = np.empty(stop - start, dtype)
        self.read_into(offset, start, values)
        return values

    def read_into(self, offset: int, start: int, target: Array) -> None:
        """Fill a contiguous array from the one at this offset, from element `start` on."""
        self._file.seek(offset + start * target.itemsize)
        if self._file.readinto(as_bytes(target)) != target.nbytes:
            raise OSError(f"a scratch file in {self._folder or tempfile.gettempdir()} was cut short")
