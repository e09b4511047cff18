"""The one reader of plain arrays: these rows, these runs or these boxes, into this buffer.

`Chunks` says where the values lie and decodes them, and `Files` gives the bytes. Where `Maps` can show the values in
memory, they are copied from there.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Allocator, Array, Indices, as_bytes, as_uint8
from h5convert.common.runs import copy_runs, offsets_of, take_equal_runs
from h5convert.format.base import ByteRanges
from h5convert.format.read.boxes import Box, c_strides, copy_strided
from h5convert.format.read.chunks import Chunks, Extents
from h5convert.format.read.maps import CachedMaps, maps_of
from h5convert.limits import LIMITS
from h5convert.storage.machine import disk_reads
from h5convert.storage.maps import PAGE_BYTES

_WARM_AFTER = 4  # batches in a row from the cache
_MISS_COST = 24  # to wait for one page costs about as much as to announce this many reads


SHORT_RUN_BYTES = 1 << 14  # below this mean, to copy runs twice costs less than to read each by itself


class PageCacheMonitor:
    """Threads may share it: a lost update only moves the moment at which announcing starts or stops."""

    def __init__(self, slow_reads: Callable[[], int]) -> None:
        """`slow_reads` counts the pages that this thread has had to wait for."""
        self._slow_reads = slow_reads
        self.is_cold = True
        self._cold_batches = 1  # to come, unless one of them misses the cache
        self._batches = 0

    def before_batch(self) -> int | None:
        """What `after_batch` has to be given."""
        self._batches += 1
        if self.is_cold or self._batches % LIMITS.warm_batches == 0:
            return self._slow_reads()
        return None

    def after_batch(self, before: int | None, reads: int) -> None:
        """`reads` is the number of rows, runs or boxes in the batch."""
        if before is None:
            return
        pages_missed = self._slow_reads() - before
        if pages_missed * _MISS_COST > reads:
            self._cold_batches = _WARM_AFTER
        else:
            self._cold_batches = max(self._cold_batches - 1, 0)
        self.is_cold = self._cold_batches > 0


class ChunkReader:
    """The rows of all shards, numbered end to end. Callers check the bounds, and every result is a copy.

    Runs are given as `firsts` and `lengths`, in rows. A run may be empty, and never crosses into another shard.
    """

    def __init__(self, chunks: Chunks) -> None:
        self.spec = chunks.spec
        self.shards = chunks.shards
        self.files = chunks.files
        self.lengths = np.array([shard.rows for shard in self.shards], np.int64)  # of each shard
        self.starts = offsets_of(self.lengths)  # the first row of each shard, and then the total
        self._start_list: list[int] = self.starts.tolist()
        self._chunks = chunks
        self._maps = maps_of(chunks)
        self._maps_fetch = isinstance(self._maps, CachedMaps)  # then to wait for a download is no reason to announce
        self._monitor = PageCacheMonitor(disk_reads if self._maps_fetch else self.files.slow_reads)
        self._verified: set[int] = set()

    def shard_of(self, rows: Indices) -> Indices:
        """The number of the shard that holds each row."""
        if self.spec.shard_rows:
            return rows // self.spec.shard_rows
        return self.starts[1:].searchsorted(rows, "right")

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        """These rows, in this order."""
        out = allocate((len(rows), *self.spec.shape), self.spec.dtype)
        if not out.size:
            return out
        before = self._monitor.before_batch()
        if self._monitor.is_cold:
            self._announce(self._extents(rows))
        numbers = self.shard_of(rows)
        if mapped := self._maps.of(numbers, lambda: self._extents(rows)):
            slots = mapped.shifts.take(numbers)
            slots += rows
            mapped.slots.take(slots, axis=0, out=out, mode="clip")  # "raise" would copy the result twice
        else:
            self._copy_extents(self._extents(rows), as_uint8(out), np.arange(len(rows)) * self.spec.row_bytes)
        self._monitor.after_batch(before, len(rows))
        return out

    def read(self, start: int, stop: int) -> Array:
        """The rows from `start` to `stop`, across any shards."""
        row_bytes = self.spec.row_bytes
        number = bisect_right(self._start_list, start) - 1
        is_small = 0 < (stop - start) * row_bytes <= PAGE_BYTES  # beyond that, a call beats the page faults
        if is_small and stop <= self._start_list[number + 1] and (mapped := self._maps.of_shard(number)):
            shift = mapped.shifts.item(number)
            return mapped.slots[start + shift : stop + shift].copy()
        out = np.empty((stop - start, *self.spec.shape), self.spec.dtype)
        target = as_bytes(out)
        while target.nbytes:
            number = bisect_right(self._start_list, start) - 1
            rows = min(stop, self._start_list[number + 1]) - start
            self._chunks.copy(number, (start - self._start_list[number]) * row_bytes, target[: rows * row_bytes])
            target = target[rows * row_bytes :]
            start += rows
        return out

    def read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        """Each run as an array of its own, so that to keep one does not keep the others."""
        before = self._monitor.before_batch()
        if self._monitor.is_cold:
            self._announce(self._extents(firsts, lengths))
        filled = lengths > 0
        numbers = self.shard_of(firsts[filled])
        if mapped := self._maps.of(numbers, lambda: self._extents(firsts, lengths)):
            starts = np.zeros_like(firsts)
            starts[filled] = firsts[filled] + mapped.shifts[numbers]
            runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            arrays = [mapped.slots[start:stop].copy() for start, stop in runs]
        elif 0 < lengths.sum() * self.spec.row_bytes < SHORT_RUN_BYTES * len(firsts):
            offsets = offsets_of(lengths)
            flat = np.empty((offsets[-1], *self.spec.shape), self.spec.dtype)
            places = offsets[:-1][filled] * self.spec.row_bytes
            self._copy_extents(self._extents(firsts, lengths), as_uint8(flat), places)
            arrays = [flat[start:stop].copy() for start, stop in pairwise(offsets.tolist())]
        else:
            arrays = [np.empty(0)] * len(firsts)
            for place in np.argsort(firsts).tolist():  # so that each shard is opened, and each chunk decoded, only once
                arrays[place] = self.read(firsts.item(place), firsts.item(place) + lengths.item(place))
        self._monitor.after_batch(before, len(firsts))
        return arrays

    def read_into(self, firsts: Indices, lengths: Indices, out: Array, places: Indices) -> None:
        """Copy each run into `out`, which is contiguous. `places` says where each goes, in rows of this array."""
        extents = self._extents(firsts, lengths)
        if not len(extents.sizes):
            return
        if len(extents.sizes) < len(places):
            places = places[lengths > 0]
        before = self._monitor.before_batch()
        if self._monitor.is_cold:
            self._announce(extents)
        self._copy_extents(extents, as_uint8(out), places * self.spec.row_bytes)
        self._monitor.after_batch(before, len(firsts))

    def read_boxes(self, firsts: Indices, shapes: Indices, corners: Indices, outs: Sequence[Array]) -> None:
        """Fill each of `outs` with a box from an array of values that starts at a row in `firsts`, and is not empty.

        `shapes` has the shape of each such array, and `corners` the first index of the box on its last axes.
        """
        shards = self.shard_of(firsts)
        strides = c_strides(shapes, self.spec.dtype.itemsize)
        offsets = (firsts - self.starts[shards]) * self.spec.row_bytes
        offsets += (corners * strides[:, -corners.shape[1] :]).sum(axis=1)
        described = zip(shards.tolist(), offsets.tolist(), outs, strides.tolist(), strict=True)
        boxes = [Box(shard, offset, out.shape, tuple(steps)) for shard, offset, out, steps in described]
        before = self._monitor.before_batch()
        if self._monitor.is_cold:
            for box in boxes:
                self._announce(self._box_extents(box))
        for place in np.argsort(firsts).tolist():  # boxes from one chunk follow each other, and share its decoding
            self._copy_box(boxes[place], outs[place])
        self._monitor.after_batch(before, len(boxes))

    # For an array of bytes. A run is given by the number of its file, and its offset there.

    def take_runs(self, numbers: Indices, offsets: Indices, out: Array) -> None:
        """Fill each row of `out` with a run of that size."""
        size = out.shape[1]

        def extents() -> Extents:
            return Extents(numbers, offsets, np.full_like(offsets, size))

        before = self._monitor.before_batch()
        if self._monitor.is_cold:
            self._announce(extents())
        if mapped := self._maps.of(numbers, extents):
            take_equal_runs(mapped.values, mapped.bases.take(numbers) + offsets, out)
        else:
            self._copy_extents(extents(), out.reshape(-1), np.arange(len(out)) * size)
        self._monitor.after_batch(before, len(out))

    def take_spaced(self, numbers: Indices, origins: Indices, series: Indices, rows: Indices, out: Array) -> bool:
        """The same with less arithmetic, if it can be. Run r of a series lies r sizes behind its origin in its file."""
        size = out.shape[1]
        mapped = None if self._monitor.is_cold else self._maps.of_all()
        if mapped is None:
            return False
        shifts, firsts = np.divmod(mapped.bases.take(numbers) + origins, size)
        first = firsts.item(0)
        if (firsts != first).any():
            return False
        before = self._monitor.before_batch()
        slots = shifts.take(series)
        slots += rows
        np.ndarray(((len(mapped.values) - first) // size, size), np.uint8, mapped.values, first).take(
            slots, 0, out, "clip"
        )
        self._monitor.after_batch(before, len(out))
        return True

    def views(self, numbers: Indices, offsets: Indices, sizes: Indices) -> list[Array]:
        """These runs, to be read at once and not kept. They are copied only where the files cannot be mapped."""
        filled = sizes > 0
        extents = Extents(numbers[filled], offsets[filled], sizes[filled])
        before = self._monitor.before_batch()
        if self._monitor.is_cold and filled.any():
            self._announce(extents)
        views = None if self._maps_fetch else self.mapped_views(numbers, offsets, sizes)
        if views is None:
            places = offsets_of(sizes)
            flat = np.empty(places[-1], np.uint8)
            if len(flat):
                self._copy_extents(extents, flat, places[:-1][filled])
            views = [flat[start:stop] for start, stop in pairwise(places.tolist())]
        self._monitor.after_batch(before, len(numbers))
        return views

    def mapped_views(self, numbers: Indices, offsets: Indices, sizes: Indices) -> list[Array] | None:
        mapped = self._maps.of(numbers, lambda: Extents(numbers, offsets, sizes))
        if mapped is None:
            return None
        starts = mapped.bases[numbers] + offsets
        return [
            mapped.values[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        ]

    def ranges(self, firsts: Indices, lengths: Indices) -> Iterator[ByteRanges]:
        """The bytes of the files that hold these runs."""
        return self._chunks.ranges(self._extents(firsts, lengths))

    def verify(self, number: int) -> None:
        """Raise unless a shard has the checksum that the manifest gives it. Only the first call reads it."""
        shard = self.shards[number]
        if number in self._verified or not shard.xxh3:
            return
        hasher = Hasher()
        try:
            handle = self.files.open(shard)
            for offset in range(0, shard.size, LIMITS.hot_bytes):
                hasher.update(handle.read(offset, min(LIMITS.hot_bytes, shard.size - offset)))
        except (EOFError, OSError) as error:
            raise self.files.unreadable(shard, error) from None
        if hasher.hexdigest() != shard.xxh3:
            raise self.files.damaged(shard, "is damaged: its checksum is wrong")
        self._verified.add(number)

    def _extents(self, firsts: Indices, lengths: Indices | None = None) -> Extents:
        """Without `lengths`, of single rows."""
        row_bytes = self.spec.row_bytes
        sizes = np.full_like(firsts, row_bytes) if lengths is None else lengths * row_bytes
        if np.count_nonzero(sizes) < len(sizes):
            firsts = firsts[sizes > 0]
            sizes = sizes[sizes > 0]
        shards = self.shard_of(firsts)
        return Extents(shards, (firsts - self.starts[shards]) * row_bytes, sizes)

    def _box_extents(self, box: Box) -> Extents:
        slabs = box.slabs(self.spec.dtype.itemsize, PAGE_BYTES)
        return Extents(np.full_like(slabs.starts, box.shard), slabs.starts, np.full_like(slabs.starts, slabs.size))

    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        """Copy each extent to its place in a flat array of bytes."""
        if self._copy_mapped(extents, target, places):
            return
        for chosen in self._maps.pieces(extents):
            piece = Extents(*(column[chosen] for column in extents))
            if self._copy_mapped(piece, target, places[chosen]):
                continue
            for ranges in self._chunks.ranges(piece) if self._maps_fetch else ():
                self.files.announce(ranges)
            self._chunks.copy_extents(piece, target, places[chosen])

    def _copy_mapped(self, extents: Extents, target: Array, places: Indices) -> bool:
        mapped = self._maps.of(extents.shards, lambda: extents)
        if mapped:
            copy_runs(mapped.values, mapped.bases[extents.shards] + extents.starts, extents.sizes, target, places)
        return mapped is not None

    def _copy_box(self, box: Box, out: Array) -> None:
        mapped = self._maps.of_shard(box.shard) or self._maps.of(np.array([box.shard]), lambda: self._box_extents(box))
        if mapped:
            copy_strided(mapped.values, mapped.bases.item(box.shard) + box.offset, box.strides, out)
            return
        slabs = box.slabs(out.itemsize, self._chunks.free_gap)
        targets = out.reshape(len(slabs.starts), *box.shape[slabs.depth :])
        for start, target in zip(slabs.starts.tolist(), targets, strict=True):
            copy_strided(self._chunks.view(box.shard, start, slabs.size), 0, box.strides[slabs.depth :], target)

    def _announce(self, extents: Extents) -> None:
        """Tell the kernel what is coming, so that it reads those bytes side by side, and no others."""
        if self._maps_fetch and not self._maps.of(extents.shards, lambda: extents):
            return
        for advice in self._chunks.advice(extents):
            if not self._maps.will_need(*advice):
                self._chunks.will_need(*advice)
