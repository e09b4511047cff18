"""The checksum of a whole file, wherever it lies."""

from collections.abc import Callable

from h5convert import storage as storages
from h5convert.common.digests import Hasher
from h5convert.limits import LIMITS
from h5convert.storage.base import Storage

REMOTE_BLOCK = 8 << 20  # outweighs the cost of a request


def digest_file(location: str, abandoned: Callable[[], bool] | None = None, storage: Storage | None = None) -> str:
    """`abandoned` lets another thread cut a long read short."""
    storage = storage or storages.of(location)
    file = storage.open(location)
    size = file.size()
    block = LIMITS.hot_bytes if storage.is_local else REMOTE_BLOCK
    buffer = memoryview(bytearray(min(block, size)))
    hasher = Hasher()
    for offset in range(0, size, block):
        if abandoned and abandoned():
            break
        part = buffer[: size - offset]
        try:
            file.read_into(offset, part)
        except EOFError:  # it shrank meanwhile, so no checksum can match
            return "truncated"
        hasher.update(part)
    return hasher.hexdigest()


def has_checksum(location: str, checksum: str) -> bool:
    """False also if the file is absent."""
    try:
        return digest_file(location) == checksum
    except FileNotFoundError:
        return False
