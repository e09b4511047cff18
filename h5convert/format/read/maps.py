"""The fast case of the chunk reader: plain shards in memory maps, so that a batch from any of them is one `np.take`.

All shards are mapped into one region, each at a *base* that is a multiple of the page size and of the row size:

    base 0                          base 1
    | header | row 0 | row 1 |  gap | header | row 2 | row 3 |  gap ...
             | slot 0| slot 1| ...           | slot s| s + 1 |

Headers have one length, so every row lies a whole number of rows behind the first. The region can therefore be seen
as one array of *slots*, and row r of shard k is in slot `r + shift[k]`. The slots in the gaps are never touched.
A local shard is mapped whole. One in the cache fills its place block by block, as those are needed.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import expand, groups, offsets_of
from h5convert.format.read.cached_files import CachedFiles, owners
from h5convert.format.read.chunks import Chunks, Extents, PlainChunks
from h5convert.limits import LIMITS
from h5convert.storage import maps
from h5convert.storage.cache.views import Place, View, new_view

_SAVED_SECONDS = 1.0  # a reader that was idle may spend the pauses of this much time on looks in a row
_PIECES_IN_THE_CACHE = 4


class Mapped(NamedTuple):
    """A read keeps this while it copies, so that another thread may drop it at any time."""

    values: Array  # bytes: those of shard k start at `bases[k]`
    bases: Indices
    slots: Array  # rows: row r of shard k is in slot `r + shifts[k]`
    shifts: Indices


class Maps:
    """Shows the values of an array in memory. This one never can, so they are read by calls."""

    def of_all(self) -> Mapped | None:
        """If all shards can be read with no more ado, as nearly always."""
        return None

    def of_shard(self, number: int) -> Mapped | None:
        return self.of_all()

    def of(self, numbers: Indices, extents: Callable[[], Extents]) -> Mapped | None:
        """If these extents, which lie in the shards of these numbers, can all be read at once."""
        return None

    def pieces(self, extents: Extents) -> Iterator[Indices | slice]:
        """The portions in which to read extents that cannot all be shown at once."""
        yield slice(None)

    def will_need(self, number: int, offset: int, size: int) -> bool:
        """Whether it has passed this hint on."""
        return False


def maps_of(chunks: Chunks) -> Maps:
    if not isinstance(chunks, PlainChunks) or not chunks.spec.row_bytes or not chunks.shards:
        return Maps()
    if isinstance(chunks.files, CachedFiles):
        return CachedMaps(chunks, chunks.files) if all(map(chunks.is_long_enough, chunks.shards)) else Maps()
    bases = _bases(chunks)
    region = maps.reserve(int(bases[-1]), len(chunks.shards)) if chunks.files.mappable else None
    return LocalMaps(chunks, region, bases) if region else Maps()


def _bases(chunks: PlainChunks) -> Indices:
    """Of each shard, and then the size of the region."""
    unit = maps.PAGE_BYTES if len(chunks.shards) == 1 else math.lcm(maps.PAGE_BYTES, chunks.run_bytes)
    sizes = np.array([shard.size for shard in chunks.shards], np.int64)
    return offsets_of(-(-sizes // unit) * unit)


def _mapped(chunks: PlainChunks, region: maps.Region, bases: Indices) -> Mapped:
    spec = chunks.spec
    values = region.memory[chunks.header_bytes :]
    slots = np.ndarray((len(values) // spec.row_bytes, *spec.shape), spec.dtype, values)
    first_rows = offsets_of(np.array([shard.rows for shard in chunks.shards], np.int64))
    return Mapped(values, bases, slots, bases // spec.row_bytes - first_rows)


class LocalMaps(Maps):
    """Maps each shard when it is first read, until one cannot be mapped."""

    def __init__(self, chunks: PlainChunks, region: maps.Region, bases: Indices) -> None:
        self._chunks = chunks
        self._region = region
        self._mapped = _mapped(chunks, region, bases)
        self._states: dict[int, maps.FileState] = {}  # of the shards that are mapped
        self._mappable = True
        self._next_check = 0.0

    def of_all(self) -> Mapped | None:
        is_ready = len(self._states) == len(self._chunks.shards) and time.monotonic() < self._next_check
        return self._mapped if is_ready else None

    def of_shard(self, number: int) -> Mapped | None:
        return self._prepare([number])

    def of(self, numbers: Indices, extents: Callable[[], Extents]) -> Mapped | None:
        return self.of_all() or self._prepare(np.flatnonzero(np.bincount(numbers)).tolist())

    def will_need(self, number: int, offset: int, size: int) -> bool:
        if number not in self._states and not self._prepare([number]):
            return False
        self._region.will_need(self._mapped.bases.item(number) + offset, size)
        return True

    def _prepare(self, numbers: list[int]) -> Mapped | None:
        """If these shards are mapped, and safe to read as far as can be known."""
        now = time.monotonic()
        if now >= self._next_check:
            self._check(numbers)
            self._next_check = max(self._next_check, now - _SAVED_SECONDS) + LIMITS.map_check_seconds * len(numbers)
        for number in numbers:
            if number not in self._states and not self._map(number):
                return None
        return self._mapped

    def _map(self, number: int) -> bool:
        if not self._mappable:
            return False
        shard = self._chunks.shards[number]
        state = self._region.map(self._mapped.bases.item(number), self._chunks.open(shard), shard.size)
        if state is None:  # as on a FUSE mount with direct_io
            self._mappable = False
            return False
        self._states[number] = state
        return True

    def _check(self, numbers: Iterable[int]) -> None:
        """Forget the maps that are no longer safe. To open those files again then fails with the cause, or mends it."""
        for number in numbers:
            mapped = self._states.get(number)
            if mapped is None:
                continue
            shard = self._chunks.shards[number]
            try:
                current = maps.state_of(shard.path)
            except OSError as error:  # ESTALE, above all
                self._states.pop(number, None)
                raise self._chunks.files.unreadable(shard, error) from None
            if not _is_safe(mapped, current):
                self._states.pop(number, None)


def _is_safe(mapped: maps.FileState, current: maps.FileState | None) -> bool:
    """Whether a map can be read, given what lies at the path of its file now."""
    if current == mapped:
        return True
    if current is not None and current.same_file(mapped) and current.size != mapped.size:
        return False
    return maps.keeps_deleted_files(mapped.device)


class _Showing(NamedTuple):
    view: View
    mapped: Mapped
    shown: Array  # for each block of all shards, whether it is mapped


class CachedMaps(Maps):
    """Fetches the blocks that a read needs, and maps them."""

    def __init__(self, chunks: PlainChunks, files: CachedFiles) -> None:
        self._chunks = chunks
        self._files = files
        self._bases = _bases(chunks)
        cuts = [files.cuts[shard.path] for shard in chunks.shards]
        self._steps = np.array([each.step for each in cuts], np.int64)
        self._origins = np.array([each.origin for each in cuts], np.int64)
        self._first_blocks = offsets_of(np.array([each.blocks for each in cuts]))  # of each shard, and then their count
        self._block_count = int(self._first_blocks[-1])
        self._most_at_once = self._block_count * files.cache.size // max(1, sum(each.size for each in cuts))
        self._showing: _Showing | None = None

    def let_go(self) -> None:
        self._showing = None

    def of_all(self) -> Mapped | None:
        showing = self._showing
        return showing.mapped if showing and len(showing.view.shown) == self._block_count else None

    def of(self, numbers: Indices, extents: Callable[[], Extents]) -> Mapped | None:
        if mapped := self.of_all():
            return mapped
        wanted = self._blocks_of(extents())
        showing = self._showing
        if showing and showing.shown[wanted].all():
            return showing.mapped
        wanted = np.unique(wanted)
        if len(wanted) > self._most_at_once:
            return None
        self._files.cache.generations.follow()
        showing = self._showing
        if showing is None or len(showing.view.shown) + np.count_nonzero(~showing.shown[wanted]) > showing.view.budget:
            showing = self._start_anew()
        if showing is None or len(wanted) > showing.view.budget:
            return None
        missing = wanted[~showing.shown[wanted]]
        shards = self._first_blocks[1:].searchsorted(missing, "right")
        within = missing - self._first_blocks[shards]
        places = [
            Place(self._files.blocks(self._chunks.shards[shard]), self._bases.item(shard), number)
            for shard, number in zip(shards.tolist(), within.tolist(), strict=True)
        ]
        if not showing.view.show(places):
            return None
        showing.shown[missing] = True
        return showing.mapped

    def pieces(self, extents: Extents) -> Iterator[Indices | slice]:
        """In the order of the files, so that no block is fetched twice."""
        blocks = np.unique(self._blocks_of(extents))
        piece_blocks = max(1, self._most_at_once // _PIECES_IN_THE_CACHE)
        for _, chosen in groups(blocks.searchsorted(self._owners(extents.shards, extents.starts)) // piece_blocks):
            yield chosen

    def will_need(self, number: int, offset: int, size: int) -> bool:
        """For a cache that is larger than memory."""
        if showing := self._showing:
            showing.view.will_need(self._bases.item(number) + offset, size)
        return True

    def _blocks_of(self, extents: Extents) -> Indices:
        """Numbered over all shards, and not each once."""
        firsts = self._owners(extents.shards, extents.starts)
        lasts = self._owners(extents.shards, extents.starts + extents.sizes - 1)
        return expand(firsts, lasts - firsts + 1)

    def _owners(self, shards: Indices, starts: Indices) -> Indices:
        """The block that owns each of these bytes of the shards' values."""
        within = owners(self._chunks.header_bytes + starts, self._steps[shards], self._origins[shards])
        blocks: Indices = self._first_blocks[shards] + within
        return blocks

    def _start_anew(self) -> _Showing | None:
        self._showing = None
        view = new_view(int(self._bases[-1]), self._block_count)
        if view is None:
            return None
        mapped = _mapped(self._chunks, view.region, self._bases)
        showing = self._showing = _Showing(view, mapped, np.zeros(self._block_count, bool))
        self._files.cache.generations.enrol(self)
        return showing
