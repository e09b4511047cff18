"""Reads shards whose rows lie uncompressed behind a header, with a call for each stretch of bytes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import copy_runs, groups, merge, offsets_of
from h5convert.format.base import ArraySpec, ByteRanges, ShardFile
from h5convert.format.files import Files, Handle
from h5convert.format.stored import Extents, StoredArray
from h5convert.storage.machine import fits_in_cache
from h5convert.storage.maps import PAGE_BYTES

Header = Callable[[int], bytes]
"""The bytes that precede the values in a shard of so many rows. Their length is the same for all shards."""

FREE_GAP_BYTES = 1 << 13  # to copy this much from the page cache takes about as long as one more call
ADVICE_BYTES = 1 << 17  # the kernel cuts longer advice down to the device's readahead, which may be this small


class RawArray(StoredArray):
    """Works on any file, in any storage."""

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header) -> None:
        super().__init__(spec, shards, files)
        self._header = header
        self._header_bytes = len(header(0))

    def _open(self, shard: ShardFile) -> Handle:
        handle = self.files.open(shard)
        if shard.size < self._header_bytes + shard.rows * self.spec.row_bytes:
            raise self.files.damaged(shard, "is too short for the rows that the manifest gives it")
        try:
            header = handle.read(0, self._header_bytes) if self._header_bytes else b""
        except (EOFError, OSError) as error:
            raise self._unreadable(shard, error) from None
        if header != self._header(shard.rows):
            raise self.files.damaged(shard, "has a damaged header")
        return handle

    def _copy(self, number: int, start: int, target: memoryview) -> None:
        shard = self.shards[number]
        try:
            self.files.cached(shard, self._open).read_into(self._header_bytes + start, target)
        except (EOFError, OSError) as error:
            raise self._unreadable(shard, error) from None

    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        for number, members in groups(extents.shards):
            starts = extents.starts[members]
            sizes = extents.sizes[members]
            joined_starts, joined_stops = merge(starts, starts + sizes, self._free_gap())
            if 2 * len(joined_starts) > len(starts):  # too few calls would be saved to pay for a second copy
                self._read_stretches(number, starts, sizes, target, places[members])
                continue
            # Read the joined stretches end to end, and pick each extent from the one that it went into.
            joined_sizes = joined_stops - joined_starts
            offsets = offsets_of(joined_sizes)
            joined = np.empty(offsets[-1], np.uint8)
            self._read_stretches(number, joined_starts, joined_sizes, joined, offsets[:-1])
            owners = joined_starts.searchsorted(starts, "right") - 1
            copy_runs(joined, offsets[owners] + starts - joined_starts[owners], sizes, target, places[members])

    def _read_stretches(self, number: int, starts: Indices, sizes: Indices, target: Array, places: Indices) -> None:
        shard = self.shards[number]
        offsets = starts + self._header_bytes
        view = target.data
        try:
            read_into = self.files.cached(shard, self._open).read_into
            for offset, place, end in zip(offsets.tolist(), places.tolist(), (places + sizes).tolist(), strict=True):
                read_into(offset, view[place:end])
        except (EOFError, OSError) as error:
            raise self._unreadable(shard, error) from None

    def _free_gap(self) -> int:
        return FREE_GAP_BYTES

    def _ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        for number, members in groups(extents.shards):
            starts = self._header_bytes + extents.starts[members]
            yield ByteRanges(self.shards[number], *merge(starts, starts + extents.sizes[members]))

    def _announce(self, extents: Extents) -> None:
        grain = self._announced_grain()
        for number, members in groups(extents.shards):
            starts = self._header_bytes + extents.starts[members]
            stops = starts + extents.sizes[members]
            first_grains, end_grains = merge(starts // grain, (stops - 1) // grain + 1)
            for first_grain, end_grain in zip(first_grains.tolist(), end_grains.tolist(), strict=True):
                stop = min(end_grain * grain, self.shards[number].size)
                for offset in range(first_grain * grain, stop, ADVICE_BYTES):
                    self._will_need(number, offset, min(ADVICE_BYTES, stop - offset))

    def _announced_grain(self) -> int:
        """Small rows would warm the cache a page at a time. If it can hold them all, their neighbours are no waste."""
        total_bytes = self._start_list[-1] * self.spec.row_bytes
        if self.spec.row_bytes < PAGE_BYTES and fits_in_cache(total_bytes):
            return ADVICE_BYTES
        return PAGE_BYTES

    def _will_need(self, number: int, offset: int, size: int) -> None:
        shard = self.shards[number]
        try:
            self.files.cached(shard, self._open).will_need(offset, size)
        except OSError as error:
            raise self._unreadable(shard, error) from None
