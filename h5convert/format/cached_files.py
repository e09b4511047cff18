"""The shard files of an output, read through the cache."""

import errno
import weakref
from collections.abc import Callable
from typing import cast

import numpy as np

from h5convert.common.memory import Indices, Lru
from h5convert.errors import Damaged
from h5convert.format.base import ByteRanges, ShardFile
from h5convert.format.files import Files, Handle, Opener
from h5convert.format.runs import expand, merge
from h5convert.storage.base import Storage
from h5convert.storage.cache.blocks import Blocks
from h5convert.storage.cache.cuts import Cuts
from h5convert.storage.cache.folder import Cache
from h5convert.storage.cache.views import CachedFile

MOST_HANDLES = 2048  # they hold no descriptor, only the index of a Zarr shard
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

    def blocks(self, shard: ShardFile) -> Blocks:
        if shard.path not in self._blocks:
            blocks = Blocks(_Shard(self, shard), self.cuts[shard.path], self.cache)
            self._blocks.setdefault(shard.path, blocks)
        return self._blocks[shard.path]

    def open(self, shard: ShardFile) -> Handle:
        return cast(Handle, CachedFile(self.blocks(shard)))

    def cached(self, shard: ShardFile, opener: Opener) -> Handle:
        return self._handles.get(shard.path) or self._handles.put(shard.path, opener(shard))

    def slow_reads(self) -> int:
        return super().slow_reads() + self.cache.misses * _PAGES_PER_MISS

    def announce(self, ranges: ByteRanges) -> None:
        """Have these bytes downloaded in the background."""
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


class _Shard:
    """The origin of one shard's blocks."""

    def __init__(self, files: CachedFiles, shard: ShardFile) -> None:
        self._files = weakref.proxy(files)  # without a cycle, a dataset lets go of its blocks as soon as it is dropped
        self._shard = shard
        self.checksum = shard.xxh3

    def fetch(self, offset: int, size: int) -> memoryview:
        self._files.raise_if_failed()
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
