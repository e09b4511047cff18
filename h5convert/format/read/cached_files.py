"""The shard files of an output, read through the cache."""

import errno
import weakref
from collections.abc import Callable
from typing import cast

import numpy as np

from h5convert import storage as storages
from h5convert.common.digests import Hasher
from h5convert.common.memory import Indices, Lru
from h5convert.common.runs import expand, merge
from h5convert.errors import Damaged
from h5convert.format import block_checksums
from h5convert.format.base import ByteRanges, ShardFile
from h5convert.format.read.files import Files, Handle, Opener
from h5convert.storage.base import Storage
from h5convert.storage.cache.blocks import Blocks, Cuts
from h5convert.storage.cache.folder import Cache
from h5convert.storage.cache.views import CachedFile

MOST_HANDLES = 2048  # they hold no descriptor, only the index of a Zarr shard
SIDE_FILE_BYTES = 32 << 20  # of block checksums that are kept, which is enough for 64 GiB of shards
_ATTEMPTS = 3  # to get bytes that have the right checksum
_PAGES_PER_MISS = 1 << 20  # one wait for a download makes it worth announcing any batch


class CachedFiles(Files):
    """`cuts` says where each shard is cut into blocks, by its path."""

    is_cached = True

    def __init__(
        self, guard: Callable[[], None], storage: Storage, root: str, cache: Cache, cuts: dict[str, Cuts]
    ) -> None:
        super().__init__(guard, storage, root)
        self.mappable = False
        self.cache = cache
        self.cuts = cuts
        self.failure: str | None = None  # a checksum that proved wrong too late for the read that it concerned
        self._blocks: dict[str, Blocks] = {}
        self._handles: Lru[Handle] = Lru(MOST_HANDLES)
        self._side_files: Lru[bytes] = Lru(SIDE_FILE_BYTES)

    def blocks(self, shard: ShardFile) -> Blocks:
        if shard.path not in self._blocks:
            blocks = Blocks(self.origin_of(shard), self.cuts[shard.path], self.cache)
            self._blocks.setdefault(shard.path, blocks)
        return self._blocks[shard.path]

    def origin_of(self, shard: ShardFile) -> "ShardOrigin":
        return ShardOrigin(self, shard)

    def open(self, shard: ShardFile) -> Handle:
        return cast(Handle, CachedFile(self.blocks(shard)))

    def cached(self, shard: ShardFile, opener: Opener) -> Handle:
        return self._handles.get(shard.path) or self._handles.put(shard.path, opener(shard))

    def side_file(self, shard: ShardFile) -> bytes:
        """The checksums of a shard's blocks. Empty if it has none, as those of earlier releases do not."""
        if shard.size <= block_checksums.BLOCK_BYTES:
            return b""
        sums = self._side_files.get(shard.path)
        if sums is not None:
            return sums
        root = self._root.rstrip("/")
        path = f"{root}/{block_checksums.side_file_of(shard.path[len(root) + 1 :])}"
        for _ in range(_ATTEMPTS):
            sums = block_checksums.read(self._storage or storages.of(path), self._location(path))
            if sums is None or block_checksums.is_sound(sums, shard.xxh3):
                return self._side_files.put(shard.path, sums or b"", len(sums or b""))
        raise self.damaged(shard, f"has a damaged file of checksums, {path}")

    def drop_bad_copies(self, shard: ShardFile) -> bool:
        if shard.path in self._blocks:
            self._blocks[shard.path].drop_damaged()
        self._handles.discard(shard.path)
        return True

    def damaged(self, shard: ShardFile, cause: str) -> Damaged:
        if shard.path in self._blocks and self._blocks[shard.path].drop_damaged():
            return Damaged(f"{shard.path}: its copy in the cache was damaged, and has been dropped. Open it again.")
        return super().damaged(shard, cause)

    def slow_reads(self) -> int:
        return super().slow_reads() + self.cache.misses * _PAGES_PER_MISS

    def announce(self, ranges: ByteRanges) -> None:
        blocks = self.blocks(ranges.shard)
        _, step, origin = blocks.cuts
        firsts, ends = merge(owners(ranges.starts, step, origin), owners(ranges.stops - 1, step, origin) + 1)
        blocks.announce(expand(firsts, ends - firsts).tolist())

    def raise_if_failed(self) -> None:
        if self.failure:
            raise Damaged(self.failure)


def owners(offsets: Indices, step: int | Indices, origin: int | Indices) -> Indices:
    """`Cuts.owner` for many offsets."""
    return np.maximum((offsets - origin) // step, 0)


class ShardOrigin:
    """The origin of one shard's blocks."""

    def __init__(self, files: CachedFiles, shard: ShardFile) -> None:
        self._files = weakref.proxy(files)  # without a cycle, a dataset lets go of its blocks as soon as it is dropped
        self._shard = shard
        self.checksum = shard.xxh3

    def fetch(self, offset: int, size: int) -> memoryview:
        """Checked, unless it is a part of a shard that has no side file."""
        self._files.raise_if_failed()
        is_whole = size == self._shard.size
        sums = b"" if is_whole else self._side_file()
        start, stop = offset, offset + size
        if sums:
            start -= start % block_checksums.BLOCK_BYTES
            stop = min(stop + -stop % block_checksums.BLOCK_BYTES, self._shard.size)
        for _ in range(_ATTEMPTS):
            data = self._download(start, stop - start)
            if is_whole and Hasher(data).hexdigest() != self.checksum:
                continue
            if not sums or block_checksums.match(sums, start, data):
                return data[offset - start : offset - start + size]
        raise self.wrong_checksum(may_have_served=False)

    def checks_parts(self) -> bool:
        return bool(self._side_file())

    def _side_file(self) -> bytes:
        try:
            sums: bytes = self._files.side_file(self._shard)
        except OSError as error:
            raise self._files.unopened(self._shard, error) from None
        return sums

    def _download(self, offset: int, size: int) -> memoryview:
        try:
            try:
                return self._read(offset, size)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            # The same output may have been uploaded again. If it is another, the guard says so now.
            self._files.forget_stamp(self._shard)
            return self._read(offset, size)
        except EOFError:
            raise self._files.damaged(self._shard, "was truncated while it was open") from None
        except OSError as error:
            raise self._files.unopened(self._shard, error) from None

    def _read(self, offset: int, size: int) -> memoryview:
        file = self._files.open_original(self._shard)
        read = getattr(file, "view", file.read)  # an object can give its bytes without a copy
        return memoryview(read(offset, size))

    def wrong_checksum(self, may_have_served: bool) -> Damaged:
        error: Damaged = self._files.damaged(self._shard, "is damaged, or was on its way here: its checksum is wrong")
        if may_have_served:
            self._files.failure = str(error)
        return error
