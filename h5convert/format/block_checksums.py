"""Checksums for the blocks of a shard file, so that a part of it can be trusted without reading the rest.

They lie in a side file: an XXH3-64 for each block, and then an XXH3-128 that ties them to the shard's own checksum.
The manifest does not list these files, so an output has the same id with and without them.
"""

from xxhash import xxh3_64, xxh3_64_digest

from h5convert.common.digests import Hasher
from h5convert.errors import Refused
from h5convert.format.names import TABLES
from h5convert.storage.base import Storage

BLOCK_BYTES = 16 << 10  # a fetch is widened to whole blocks. A file of one block has its checksum in the manifest
SUFFIX = ".sums"
_SUM_BYTES = 8
_SEAL_BYTES = 16


def side_file_of(name: str) -> str:
    """Return the name of the file with the block checksums of a shard file. Both names are relative to the output."""
    return f"{TABLES}/checksums/{name}{SUFFIX}"


class Summer:
    """Computes the checksum of a file and of each of its blocks, while the file is written."""

    def __init__(self) -> None:
        self._whole = Hasher()
        self._sums: list[bytes] = []
        self._block = xxh3_64()  # the one that is not full yet
        self._filled = 0

    def update(self, data: bytes | memoryview) -> None:
        self._whole.update(data)
        view = memoryview(data)
        missing = BLOCK_BYTES - self._filled
        self._block.update(view[:missing])
        if len(view) < missing:
            self._filled += len(view)
            return
        self._filled = (len(view) - missing) % BLOCK_BYTES
        rest = len(view) - self._filled
        self._sums += [self._block.digest(), _sums_of(view[missing:rest])]
        self._block = xxh3_64(view[rest:])

    def checksum(self) -> str:
        return self._whole.hexdigest()

    def side_file(self) -> bytes | None:
        """Return the content of the file of block checksums, or None if the shard file is a single block."""
        sums = b"".join([*self._sums, self._block.digest() if self._filled else b""])
        return sums + _seal(sums, self.checksum()) if len(sums) > _SUM_BYTES else None


def read(storage: Storage, location: str) -> bytes | None:
    """Read a file of block checksums, or return None if there is none.

    A refusal counts as absence too: a bucket answers "denied" for a missing object if the credentials may not list it.
    """
    try:
        return storage.read(location)
    except (FileNotFoundError, NotADirectoryError, Refused):
        return None


def is_sound(side_file: bytes, checksum: str) -> bool:
    """Return whether a file of block checksums is whole, and belongs to the shard file with this checksum."""
    return side_file[-_SEAL_BYTES:] == _seal(side_file[:-_SEAL_BYTES], checksum)


def match(side_file: bytes, offset: int, data: memoryview) -> bool:
    """Return whether some whole blocks of a shard file, from this offset on, have their checksums."""
    return side_file.startswith(_sums_of(data), offset // BLOCK_BYTES * _SUM_BYTES)


def _sums_of(data: memoryview) -> bytes:
    return b"".join([xxh3_64_digest(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)])


def _seal(sums: bytes, checksum: str) -> bytes:
    return Hasher(checksum.encode() + sums).digest()
