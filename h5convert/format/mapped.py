"""Reads uncompressed shards through memory maps, so that a batch from any number of shards is one call of numpy.

All shards are mapped into one region, each at a *base* that is a multiple of the page size and of the row size:

    base 0                          base 1
    | header | row 0 | row 1 |  gap | header | row 2 | row 3 |  gap ...
             | slot 0| slot 1| ...           | slot s| s + 1 |

Headers have one length, so every row lies a whole number of rows behind the first. The region can therefore be seen
as one array of *slots*, and row r of shard k is in slot `r + shift[k]`. The slots in the gaps are never touched.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import ceil_divide, copy_runs, offsets_of
from h5convert.format.base import ArraySpec, ShardFile
from h5convert.format.boxes import Box, copy_strided
from h5convert.format.files import Files
from h5convert.format.raw import Header, RawArray
from h5convert.format.stored import Extents, StoredArray
from h5convert.storage import maps

if TYPE_CHECKING:
    from h5convert.format.cached_files import CachedFiles

# To read a map whose file has been cut short or has gone stale is a bus error, so the files are looked at now and then.
# A look takes about 15 microseconds; with this pause for each, the looks at three arrays take 1% of the time.
CHECK_PAUSE_SECONDS = 4e-3
_SAVED_SECONDS = 1.0  # a reader that was idle may spend the pauses of this much time on looks in a row


def open_uncompressed(spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header) -> StoredArray:
    """Through maps where that is possible, and else through reads."""
    if not spec.row_bytes or not shards:
        return RawArray(spec, shards, files, header)
    if files.is_cached:
        from h5convert.format.cached import CachedArray  # local outputs start sooner without the cache's modules

        return CachedArray(spec, shards, cast("CachedFiles", files), header)
    if not files.mappable:
        return RawArray(spec, shards, files, header)
    unit = maps.PAGE_BYTES if len(shards) == 1 else math.lcm(maps.PAGE_BYTES, spec.row_bytes)
    rooms = [ceil_divide(shard.size, unit) * unit for shard in shards]
    region = maps.reserve(sum(rooms), len(shards))
    if region is None:
        return RawArray(spec, shards, files, header)
    return MappedArray(spec, shards, files, header, region, offsets_of(np.array(rooms))[:-1])


class MappedArray(RawArray):
    """Maps each shard when it is first read. Once one cannot be mapped, it reads as a RawArray does."""

    def __init__(
        self,
        spec: ArraySpec,
        shards: Sequence[ShardFile],
        files: Files,
        header: Header,
        region: maps.Region,
        bases: Indices,
    ) -> None:
        super().__init__(spec, shards, files, header)
        self._region = region
        self._bases = bases
        self._values = region.memory[self._header_bytes :]  # the values of shard k start at its base in here
        slot_count = len(self._values) // spec.row_bytes
        self._slots = np.ndarray((slot_count, *spec.shape), spec.dtype, self._values)
        self._shifts = bases // spec.row_bytes - self.starts[:-1]
        self._mapped: dict[int, maps.FileState] = {}
        self._mappable = True
        self._next_check = 0.0

    def read(self, start: int, stop: int) -> Array:
        if 0 < (stop - start) * self.spec.row_bytes <= maps.PAGE_BYTES:  # beyond that, a call beats the page faults
            number = bisect_right(self._start_list, start) - 1
            if stop <= self._start_list[number + 1] and self._prepare([number]):
                shift = self._shifts.item(number)
                return self._slots[start + shift : stop + shift].copy()
        return super().read(start, stop)

    def _gather(self, rows: Indices, out: Array) -> None:
        numbers = self.shard_of(rows)
        if not self._ready(numbers):
            super()._gather(rows, out)
            return
        slots = self._shifts.take(numbers)
        slots += rows
        self._slots.take(slots, axis=0, out=out, mode="clip")  # "raise" would copy the result twice

    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        if self._ready(extents.shards):
            copy_runs(self._values, self._bases[extents.shards] + extents.starts, extents.sizes, target, places)
        else:
            super()._copy_extents(extents, target, places)

    def _read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        filled = lengths > 0
        numbers = self.shard_of(firsts[filled])
        if not self._ready(numbers):
            return super()._read_each(firsts, lengths)
        starts = np.zeros_like(firsts)
        starts[filled] = firsts[filled] + self._shifts[numbers]
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return [self._slots[start:stop].copy() for start, stop in runs]

    def _copy_box(self, box: Box, out: Array) -> None:
        if self._prepare([box.shard]):
            copy_strided(self._values, self._bases.item(box.shard) + box.offset, box.strides, out)
        else:
            super()._copy_box(box, out)

    def _will_need(self, number: int, offset: int, size: int) -> None:
        if number in self._mapped or self._prepare([number]):
            self._region.will_need(self._bases.item(number) + offset, size)
        else:
            super()._will_need(number, offset, size)

    def _ready(self, numbers: Indices) -> bool:
        """`_prepare` for the shard of each row of a batch. Nearly always there is nothing to do."""
        if len(self._mapped) == len(self.shards) and time.monotonic() < self._next_check:
            return True
        return self._prepare(np.flatnonzero(np.bincount(numbers)).tolist())

    def _prepare(self, numbers: list[int]) -> bool:
        """Whether these shards are mapped, and safe to read as far as can be known."""
        now = time.monotonic()
        if now >= self._next_check:
            self._check(numbers)
            self._next_check = max(self._next_check, now - _SAVED_SECONDS) + CHECK_PAUSE_SECONDS * len(numbers)
        for number in numbers:  # noqa: SIM110 (a hot path)
            if number not in self._mapped and not self._map(number):
                return False
        return True

    def _map(self, number: int) -> bool:
        if not self._mappable:
            return False
        shard = self.shards[number]
        state = self._region.map(self._bases.item(number), self._open(shard), shard.size)
        if state is None:  # as on a FUSE mount with direct_io
            self._mappable = False
            return False
        self._mapped[number] = state
        return True

    def _check(self, numbers: Iterable[int]) -> None:
        """Forget the maps that are no longer safe. To open those files again then fails with the cause, or mends it."""
        for number in numbers:
            mapped = self._mapped.get(number)
            if mapped is None:
                continue
            try:
                current = maps.state_of(self.shards[number].path)
            except OSError as error:  # ESTALE, above all
                self._mapped.pop(number, None)
                raise self._unreadable(self.shards[number], error) from None
            if not _is_safe(mapped, current):
                self._mapped.pop(number, None)


def _is_safe(mapped: maps.FileState, current: maps.FileState | None) -> bool:
    """Whether a map can be read, given what lies at the path of its file now."""
    if current == mapped:
        return True
    if current is not None and current.same_file(mapped) and current.size != mapped.size:
        return False
    return maps.keeps_deleted_files(mapped.device)
