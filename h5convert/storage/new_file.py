"""A local file that is being written, before it is moved to its place."""

import io
import os
from collections.abc import Iterator

_BUFFER_BYTES = 1 << 16  # joins small compressed chunks into fewer system calls; larger writes pass straight through
_READ_BYTES = 1 << 18  # fits the CPU's cache


class NewFile:
    """Written from front to back, and then either finished or abandoned."""

    def __init__(self, path: str, file: io.BufferedRandom) -> None:
        self.path = path
        self._file = file

    @staticmethod
    def create(path: str) -> "NewFile":
        """Fails if the path is taken."""
        return NewFile(path, io.BufferedRandom(io.FileIO(path, "xb+"), _BUFFER_BYTES))

    def append(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def replace_start(self, data: bytes) -> None:
        """Write over the first bytes."""
        self._file.seek(0)
        self._file.write(data)
        self._file.seek(0, os.SEEK_END)

    def blocks(self) -> Iterator[bytes]:
        """All that has been written, read back."""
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
