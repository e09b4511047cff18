"""Where the values of an array lie in its shard files, and what undoes them.

They lie either plainly behind a header, where any stretch can be read by itself, or in chunks that an index finds
and a codec decodes. The bytes come from `Files`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import copy_runs, expand, groups, merge, offsets_of
from h5convert.format.base import ArraySpec, ByteRanges, ShardFile
from h5convert.format.read.files import Files, Handle
from h5convert.limits import LIMITS
from h5convert.storage.machine import fits_in_cache
from h5convert.storage.maps import ADVICE_BYTES, PAGE_BYTES

T = TypeVar("T")

Header = Callable[[int], bytes]
"""The bytes that precede the values in a shard of so many rows. Their length is the same for all shards."""

ReadIndex = Callable[[Handle, ShardFile], Indices]
"""Gives a row of offset and size for each chunk of a shard. Raises ValueError if those are damaged."""

Decode = Callable[[Sequence[Array], Sequence[Array]], None]
"""Fills a buffer from each chunk. Raises ValueError if one is damaged."""

MappedViews = Callable[[Indices, Indices, Indices], list[Array] | None]
"""Gets the numbers of files, offsets and sizes. Gives those bytes without a copy, if the files can be mapped."""


class Extents(NamedTuple):
    """Stretches of bytes, none empty and each within one shard. They count from its first value, uncompressed."""

    shards: Indices
    starts: Indices
    sizes: Indices


class Chunks(ABC):
    free_gap: int
    """How many unwanted bytes are cheaper to read than to skip."""

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> None:
        self.spec = spec
        self.shards = shards
        self.files = files

    @abstractmethod
    def copy(self, number: int, start: int, target: memoryview) -> None:
        """Fill `target` from a shard's values, from their byte `start` on."""

    def view(self, number: int, start: int, size: int) -> memoryview:
        """A stretch of a shard's values, to be read at once and not kept."""
        data = np.empty(size, np.uint8).data
        self.copy(number, start, data)
        return data

    @abstractmethod
    def copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        """Copy each extent to its place in a flat array of bytes."""

    @abstractmethod
    def ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        """Where extents lie in the files."""

    @abstractmethod
    def advice(self, extents: Extents) -> Iterator[tuple[int, int, int]]:
        """What to tell the kernel is coming: each a shard's number, an offset in its file, and a size."""

    @abstractmethod
    def open(self, shard: ShardFile) -> Handle:
        """Freshly, and checked."""

    def will_need(self, number: int, offset: int, size: int) -> None:
        shard = self.shards[number]
        try:
            self.files.cached(shard, self.open).will_need(offset, size)
        except OSError as error:
            raise self.files.unreadable(shard, error) from None


class PlainChunks(Chunks):
    """Each shard is one chunk with no codec."""

    def __init__(
        self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header, run_bytes: int = 0
    ) -> None:
        """`run_bytes` is what a read mostly takes in one place; by default a row."""
        super().__init__(spec, shards, files)
        self.run_bytes = run_bytes or spec.row_bytes
        self.free_gap = LIMITS.gap_bytes
        self.header_bytes = len(header(0))
        self._header = header
        self._total_bytes = sum(shard.rows for shard in shards) * spec.row_bytes

    def is_long_enough(self, shard: ShardFile) -> bool:
        return shard.size >= self.header_bytes + shard.rows * self.spec.row_bytes

    def open(self, shard: ShardFile) -> Handle:
        handle = self.files.open(shard)
        if not self.is_long_enough(shard):
            raise self.files.damaged(shard, "is too short for the rows that the manifest gives it")
        if self.files.is_cached or not self.header_bytes:  # to compare the header would cost a download
            return handle
        try:
            header = handle.read(0, self.header_bytes)
        except (EOFError, OSError) as error:
            raise self.files.unreadable(shard, error) from None
        if header != self._header(shard.rows):
            raise self.files.damaged(shard, "has a damaged header")
        return handle

    def copy(self, number: int, start: int, target: memoryview) -> None:
        shard = self.shards[number]
        try:
            self.files.cached(shard, self.open).read_into(self.header_bytes + start, target)
        except (EOFError, OSError) as error:
            raise self.files.unreadable(shard, error) from None

    def copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        for number, members in groups(extents.shards):
            starts = extents.starts[members]
            sizes = extents.sizes[members]
            joined_starts, joined_stops = merge(starts, starts + sizes, self.free_gap)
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
        offsets = starts + self.header_bytes
        view = target.data
        try:
            read_into = self.files.cached(shard, self.open).read_into
            for offset, place, end in zip(offsets.tolist(), places.tolist(), (places + sizes).tolist(), strict=True):
                read_into(offset, view[place:end])
        except (EOFError, OSError) as error:
            raise self.files.unreadable(shard, error) from None

    def ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        for number, members in groups(extents.shards):
            starts = self.header_bytes + extents.starts[members]
            yield ByteRanges(self.shards[number], *merge(starts, starts + extents.sizes[members]))

    def advice(self, extents: Extents) -> Iterator[tuple[int, int, int]]:
        # Small rows would warm the cache a page at a time. If it can hold them all, their neighbours are no waste.
        is_generous = self.run_bytes < PAGE_BYTES and fits_in_cache(self._total_bytes)
        grain = ADVICE_BYTES if is_generous else PAGE_BYTES
        for number, members in groups(extents.shards):
            starts = self.header_bytes + extents.starts[members]
            stops = starts + extents.sizes[members]
            first_grains, end_grains = merge(starts // grain, (stops - 1) // grain + 1)
            for first_grain, end_grain in zip(first_grains.tolist(), end_grains.tolist(), strict=True):
                stop = min(end_grain * grain, self.shards[number].size)
                for offset in range(first_grain * grain, stop, ADVICE_BYTES):
                    yield number, offset, min(ADVICE_BYTES, stop - offset)


class EncodedChunks(Chunks):
    """Decodes the chunks that hold the rows, and keeps the latest in the output's cache."""

    def __init__(
        self,
        spec: ArraySpec,
        shards: Sequence[ShardFile],
        files: Files,
        read_index: ReadIndex,
        decode: Decode,
        mapped_views: MappedViews | None,
    ) -> None:
        super().__init__(spec, shards, files)
        self.free_gap = spec.chunk_bytes  # a shorter gap holds no whole chunk, so it is decoded in any case
        self._read_index = read_index
        self._decode = decode
        self._mapped_views = mapped_views
        self._token = object()  # tells our chunks from those of the other arrays in that cache

    def open(self, shard: ShardFile) -> Handle:
        def with_index() -> Handle:
            handle = self.files.open(shard)
            handle.index = self._read_index(handle, shard)
            return handle

        return self._checked(shard, "index", with_index)

    def _checked(self, shard: ShardFile, part: str, read: Callable[..., T], *arguments: object) -> T:
        """The result of `read`, which raises ValueError for damage. A cached copy is blamed before the shard is."""
        try:
            try:
                return read(*arguments)
            except ValueError:
                if not self.files.drop_bad_copies(shard):
                    raise
            return read(*arguments)
        except ValueError:
            raise self.files.damaged(shard, f"has a damaged {part}") from None
        except (EOFError, OSError) as error:
            raise self.files.unreadable(shard, error) from None

    def _decode_into(self, shard: ShardFile, slot: int, out: Array) -> None:
        handle = self.files.cached(shard, self.open)
        self._decode([_read(handle, handle.index.item(slot, 0), handle.index.item(slot, 1))], [out])

    def _chunk(self, number: int, slot: int, keep: bool) -> memoryview:
        """A chunk of a shard, decoded."""
        key = (self._token, number, slot)
        data = self.files.decoded.get(key)
        if data is not None:
            return data
        shard = self.shards[number]
        out = np.empty(self.spec.chunk_bytes, np.uint8)
        self._checked(shard, "chunk", self._decode_into, shard, slot, out)
        return self.files.decoded.put(key, out.data, len(out)) if keep else out.data

    def copy(self, number: int, start: int, target: memoryview) -> None:
        keep = self.spec.chunk_rows > 1  # a chunk of one row holds nothing that a later row could use
        slot, skip = divmod(start, self.spec.chunk_bytes)
        while target.nbytes:
            piece = self._chunk(number, slot, keep)[skip : skip + target.nbytes]
            target[: piece.nbytes] = piece
            target = target[piece.nbytes :]
            slot += 1
            skip = 0

    def copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        if self.spec.chunk_rows == 1 and (extents.sizes == self.spec.chunk_bytes).all():
            with contextlib.suppress(ValueError, EOFError, OSError):  # the way below says what is wrong
                self._decode_in_place(extents.shards, extents.starts // self.spec.chunk_bytes, target, places)
                return

        # In the order of the files, so that each chunk is decoded once; but from the batch's first row on and round,
        # or threads with batches from the same blocks would decode each chunk in lockstep.
        order = np.lexsort((extents.starts, extents.shards))
        order = np.roll(order, -int(order.argmin()))
        chunk_bytes = self.spec.chunk_bytes
        slots, skips = np.divmod(extents.starts[order], chunk_bytes)
        columns = (extents.shards[order], slots, skips, extents.sizes[order], places[order])
        keep = self.spec.chunk_rows > 1
        view = target.data
        chunk, chunk_number, chunk_slot = memoryview(b""), -1, -1
        for number, slot, skip, size, place in zip(*(column.tolist() for column in columns), strict=True):
            if skip + size > chunk_bytes:
                self.copy(number, slot * chunk_bytes + skip, view[place : place + size])
                continue
            if slot != chunk_slot or number != chunk_number:
                chunk, chunk_number, chunk_slot = self._chunk(number, slot, keep), number, slot
            view[place : place + size] = chunk[skip : skip + size]

    def _decode_in_place(self, numbers: Indices, slots: Indices, target: Array, places: Indices) -> None:
        """Whole chunks. All are found first, so that a thread holds the GIL only briefly between two of them."""
        shards = [self.shards[number] for number in numbers.tolist()]
        indexes = [self.files.cached(shard, self.open).index for shard in shards]
        found = [
            (index.item(slot, 0), index.item(slot, 1)) for index, slot in zip(indexes, slots.tolist(), strict=True)
        ]
        chunks = self._mapped_views(numbers, *np.array(found).T) if self._mapped_views else None
        if chunks is None:
            chunks = [
                _read(self.files.cached(shard, self.open), *each) for shard, each in zip(shards, found, strict=True)
            ]
        self._decode(chunks, [target[place : place + self.spec.chunk_bytes] for place in places.tolist()])

    def view(self, number: int, start: int, size: int) -> memoryview:
        slot, skip = divmod(start, self.spec.chunk_bytes)
        if skip + size > self.spec.chunk_bytes:
            return super().view(number, start, size)
        return self._chunk(number, slot, keep=True)[skip : skip + size]

    def _slots(self, extents: Extents) -> Iterator[tuple[int, Indices]]:
        """The number of each shard that the extents touch, and its chunks that they touch."""
        first_slots = extents.starts // self.spec.chunk_bytes
        end_slots = (extents.starts + extents.sizes - 1) // self.spec.chunk_bytes + 1
        for number, members in groups(extents.shards):
            firsts, ends = merge(first_slots[members], end_slots[members])
            yield number, expand(firsts, ends - firsts)

    def ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        for number, slots in self._slots(extents):
            shard = self.shards[number]
            offsets, sizes = self.files.cached(shard, self.open).index[slots].T
            yield ByteRanges(shard, *merge(offsets, offsets + sizes))

    def advice(self, extents: Extents) -> Iterator[tuple[int, int, int]]:
        for number, slots in self._slots(extents):
            for slot in slots.tolist():
                if self.files.decoded.get((self._token, number, slot)) is None:
                    index = self.files.cached(self.shards[number], self.open).index
                    yield number, index.item(slot, 0), index.item(slot, 1)


def _read(handle: Handle, offset: int, size: int) -> Array:
    return np.frombuffer(handle.read(offset, size), np.uint8)
