"""Bytes from many files at once: out of memory maps where that is possible, and otherwise by calls.

Local files are mapped side by side into one range of addresses, so that a batch from any number of them is one gather,
and no descriptor stays open. File k starts at `bases[k]`, which is a multiple of the page size and of the row size:

    bases[0]                        bases[1]
    | header | row 0 | row 1 |  gap | header | row 2 | row 3 |  gap ...
"""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from h5convert import storage as storages
from h5convert.common.digests import Hasher
from h5convert.common.memory import Array, Indices, Lru
from h5convert.common.runs import groups, merge, offsets_of
from h5convert.errors import Damaged
from h5convert.format.origins import FileOrigin, OutputShards
from h5convert.format.pieces import KeptChunks, kernel
from h5convert.format.shards import ShardFile
from h5convert.limits import LIMITS
from h5convert.storage import maps
from h5convert.storage.base import OpenFile
from h5convert.storage.cache import Cache
from h5convert.storage.cached_file import BlockGrid, CachedFile
from h5convert.storage.machine import descriptor_budget, disk_reads, fits_in_page_cache
from h5convert.storage.maps import ADVICE_BYTES, PAGE_BYTES

T = TypeVar("T")

_SAVED_CHECK_SECONDS = 1.0  # a reader that was idle may use the checks that it saved in this time
_GENEROUS_BYTES = 4 * ADVICE_BYTES
_READS_FROM_EACH_FILE = 64  # on average. From here on, checking all files costs less than finding those in use
_WARM_AFTER = 4  # batches in a row that the page cache served
_MISS_COST = 24  # waiting for one page costs about as much as announcing this many reads
_PAGES_PER_DOWNLOAD = 1 << 20  # so one wait for a download makes it worth announcing any batch


class ByteRanges(NamedTuple):
    """Ranges of bytes, each within one file of a FileSet."""

    files: Indices
    offsets: Indices
    sizes: Indices

    def by_file(self, gap: int = 0) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield each file's number and the starts and stops of its ranges, joined where at most `gap` lies between."""
        filled = np.flatnonzero(self.sizes)
        for number, members in groups(self.files[filled]):
            starts = self.offsets[filled[members]]
            yield number, *merge(starts, starts + self.sizes[filled[members]], gap)


_open_files: Lru[OpenFile] = Lru(descriptor_budget())  # for the whole process, however many datasets it has


class Opener:
    """Opens the files of one origin, through a cache if one is given. `grids` says how each is cut, by its path."""

    def __init__(self, origin: FileOrigin, cache: Cache | None = None, grids: Mapping[str, BlockGrid] = {}) -> None:
        self.origin = origin
        self.cache = cache
        self.decoded = KeptChunks()  # of all its columns
        self._grids = grids
        self._cached_files: dict[str, CachedFile] = {}

    @staticmethod
    def of_shards(shards: Iterable[Mapping[str, ShardFile]]) -> "Opener":
        """Return an opener for loose shards, each given as its files by part. They need no manifest."""
        path = next((file.path for files in shards for file in files.values()), "")
        return Opener(OutputShards("", storages.of(path)))

    def open(self, file: ShardFile) -> OpenFile:
        return self.cached_file(file) if self.cache else self.origin.storage.buffered(self.origin.open(file))

    def cached_file(self, file: ShardFile) -> CachedFile:
        assert self.cache
        return self._cached_files.get(file.path) or self._cached_files.setdefault(
            file.path, CachedFile(self.origin.original(file), self._grids[file.path], self.cache)
        )

    def damaged(self, file: ShardFile, cause: str) -> Damaged:
        """Return the error about a damaged file. Its copy in the cache is blamed before the file itself is."""
        if self.cache and self.cached_file(file).drop_damaged_blocks():
            return Damaged(f"{file.path}: its copy in the cache was damaged, and has been dropped. Open it again.")
        return self.origin.damaged(file, cause)

    def slow_reads(self) -> int:
        """Return a count that grows by about one for each page that this thread has had to wait for."""
        return disk_reads() + (self.cache.misses * _PAGES_PER_DOWNLOAD if self.cache else 0)


class FileSet:
    """Numbered files that are read together, such as the shards of one array. Threads may share it.

    The files are mapped a whole number of `row_bytes` apart. `header_of` gives the bytes that a file has to start with.
    """

    def __init__(
        self,
        files: Sequence[ShardFile],
        opener: Opener,
        row_bytes: int = 1,
        header_of: Callable[[ShardFile], bytes] = lambda file: b"",
    ) -> None:
        self.files = files
        self.opener = opener
        self.sizes = np.array([file.size for file in files], np.int64)
        self._header_of = header_of
        self._keys: dict[int, object] = {}  # of our entries in `_open_files`
        weakref.finalize(self, _close_all, self._keys)
        self._verified: set[int] = set()

        unit = math.lcm(PAGE_BYTES, row_bytes or 1) if len(files) > 1 else PAGE_BYTES
        self.bases = offsets_of(-(-self.sizes // unit) * unit)
        can_map = opener.cache is None and opener.origin.storage.can_map and self.bases[-1] > 0
        self._region = maps.reserve(int(self.bases[-1]), len(files)) if can_map else None
        self.memory = self._region.memory if self._region else None  # read it only after `are_mapped`
        self._mapped: dict[int, maps.FileState] = {}
        self._can_map_more = True
        self._next_check = 0.0

        # Threads may lose an update of these, which only moves the moment at which announcing starts or stops.
        self._cold_batches = 1
        self._batches = 0

    def damaged(self, number: int, cause: str) -> Damaged:
        """Return the error about a file that `cause` describes, as in "has a damaged header"."""
        return self.opener.damaged(self.files[number], cause)

    def retrying(self, number: int, cause: str, read: Callable[[], T]) -> T:
        """Return the result of `read`, which raises ValueError on damage. A damaged cached copy is fetched again."""
        try:
            try:
                return read()
            except ValueError:
                if not self.opener.cache:
                    raise
                self.opener.cached_file(self.files[number]).drop_damaged_blocks()
            return read()
        except ValueError:
            raise self.damaged(number, cause) from None

    def verify(self, number: int) -> None:
        """Raise unless a file has the checksum that the manifest gives it. Only the first call reads the file."""
        file = self.files[number]
        if number in self._verified or not file.xxh3:
            return
        hasher = Hasher()
        for offset in range(0, file.size, LIMITS.hot_bytes):
            hasher.update(self.read(number, offset, min(LIMITS.hot_bytes, file.size - offset)))
        if hasher.hexdigest() != file.xxh3:
            raise self.damaged(number, "is damaged: its checksum is wrong")
        self._verified.add(number)

    # Reading

    def read(self, number: int, offset: int, size: int) -> bytes:
        """Read one range by a call."""
        try:
            return self._opened(number).read(offset, size)
        except (EOFError, OSError) as error:
            raise self.opener.origin.unreadable(self.files[number], error) from None

    def copy(self, ranges: ByteRanges, target: Array, places: Indices) -> None:
        """Copy each range to its place in a flat array of bytes. There is at least one range, and none is empty."""
        is_one_long_read = len(places) == 1 and ranges.sizes.item(0) > PAGE_BYTES  # a call beats the page faults
        if self.memory is not None and not is_one_long_read and self.are_mapped(ranges.files):
            _copy_runs(self.memory, self.bases.take(ranges.files) + ranges.offsets, ranges.sizes, target, places)
            return
        for number, members in groups(ranges.files):
            members = members[np.argsort(ranges.offsets[members])]
            starts, sizes = ranges.offsets[members], ranges.sizes[members]
            joined_starts, joined_stops = merge(starts, starts + sizes, LIMITS.gap_bytes)
            if 2 * len(joined_starts) > len(starts):  # too few calls would be saved to pay for a second copy
                self._read_many(number, starts, sizes, target, places[members])
                continue
            # Read the joined ranges end to end, and pick each range from the one that it went into.
            offsets = offsets_of(joined_stops - joined_starts)
            joined = np.empty(offsets[-1], np.uint8)
            self._read_many(number, joined_starts, joined_stops - joined_starts, joined, offsets[:-1])
            owners = joined_starts.searchsorted(starts, "right") - 1
            _copy_runs(joined, offsets[owners] + starts - joined_starts[owners], sizes, target, places[members])

    def in_memory(self, ranges: ByteRanges) -> tuple[Array, Indices]:
        """Return some memory that holds the first of these ranges, and where each starts in it.

        Mapped files give all ranges, with no copy. Otherwise a few MiB are read, and repeats in a row are read once.
        """
        if self.memory is not None and self.are_mapped(ranges.files):
            return self.memory, self.bases.take(ranges.files) + ranges.offsets
        is_new = np.append(True, np.any([member[1:] != member[:-1] for member in ranges], axis=0))
        stops = (ranges.sizes * is_new).cumsum()
        count = stops.searchsorted(max(stops[0], LIMITS.job_bytes), "right")
        memory, starts = np.empty(stops[count - 1], np.uint8), (stops - ranges.sizes)[:count]
        if len(wanted := np.flatnonzero((is_new & (ranges.sizes > 0))[:count])):
            self.copy(ByteRanges(*(member[wanted] for member in ranges)), memory, starts[wanted])
        return memory, starts

    def _read_many(self, number: int, starts: Indices, sizes: Indices, target: Array, places: Indices) -> None:
        view = target.data
        targets = (view[place:end] for place, end in zip(places.tolist(), (places + sizes).tolist(), strict=True))
        try:
            self._opened(number).read_many(zip(starts.tolist(), targets, strict=True))
        except (EOFError, OSError) as error:
            raise self.opener.origin.unreadable(self.files[number], error) from None

    def _opened(self, number: int) -> OpenFile:
        """Return a file that was opened lately, or else open it."""
        if self.opener.cache:
            return self.opener.cached_file(self.files[number])  # to compare its header would cost a download
        key = self._keys.get(number) or self._keys.setdefault(number, object())
        if opened := _open_files.get(key):
            return opened
        _open_files.limit = descriptor_budget()
        return _open_files.put(key, self._open(number))

    def _open(self, number: int) -> OpenFile:
        file = self.files[number]
        opened = self.opener.open(file)
        header = self._header_of(file)
        try:
            if header and opened.read(0, len(header)) != header:
                raise self.damaged(number, "has a damaged header")
        except (EOFError, OSError) as error:
            raise self.opener.origin.unreadable(file, error) from None
        return opened

    # Memory maps

    def are_all_mapped(self) -> bool:
        """Return whether every file can be read from `memory`, with no check due."""
        return len(self._mapped) == len(self.files) and time.monotonic() < self._next_check

    def are_mapped(self, numbers: Indices) -> bool:
        """Map these files if need be, and return whether they can be read from `memory`.

        Reading the map of a file that has been cut short is a bus error, so the files are checked now and then.
        """
        if self._region is None or self.are_all_mapped():
            return self._region is not None
        now = time.monotonic()
        are_most = len(self._mapped) == len(self.files) <= len(numbers) // _READS_FROM_EACH_FILE
        wanted = range(len(self.files)) if are_most else np.flatnonzero(np.bincount(numbers)).tolist()
        if now >= self._next_check:
            self._forget_unsafe_maps(wanted)
            pause = LIMITS.map_check_seconds * len(wanted)
            self._next_check = max(self._next_check, now - _SAVED_CHECK_SECONDS) + pause
        for number in wanted:
            if number in self._mapped:
                continue
            base, size = self.bases.item(number), self.files[number].size
            state = self._region.map(base, self._open(number), size) if self._can_map_more else None
            if state is None:  # as on a FUSE mount with direct_io
                self._can_map_more = False
                return False
            self._mapped[number] = state
        return True

    def _forget_unsafe_maps(self, numbers: Iterable[int]) -> None:
        """Forget the maps of files that have changed. Opening those again then fails with the cause, or mends them."""
        for number in numbers:
            state = self._mapped.get(number)
            try:
                if state and not maps.is_safe(state, self.files[number].path):
                    self._mapped.pop(number, None)
            except OSError as error:  # above all ESTALE
                self._mapped.pop(number, None)
                raise self.opener.origin.unreadable(self.files[number], error) from None

    # Announcing reads

    def before_batch(self, ranges: Callable[[], ByteRanges]) -> int | None:
        """Announce the ranges of a batch if the latest batches had to wait. Pass the result to `after_batch`."""
        self._batches += 1
        if not self._cold_batches and self._batches % LIMITS.warm_batches:
            return None  # watching takes two system calls, which a batch of small rows would feel
        slow_reads = self.opener.slow_reads()
        if self._cold_batches:
            self._announce(ranges())
        return slow_reads

    def after_batch(self, slow_reads: int | None, reads: int) -> None:
        """Note whether a batch of this many rows, runs or boxes had to wait for a disk or a download."""
        if slow_reads is not None:
            has_waited = (self.opener.slow_reads() - slow_reads) * _MISS_COST > reads
            self._cold_batches = _WARM_AFTER if has_waited else max(self._cold_batches - 1, 0)

    def prefetch(self, ranges: ByteRanges, urgent: bool = False) -> None:
        """Have these ranges fetched side by side: into the cache if there is one, and otherwise into the page cache."""
        if self.opener.cache:
            for number, starts, stops in ranges.by_file():
                self.opener.cached_file(self.files[number]).prefetch(starts, stops, urgent)
            return
        # If the page cache can hold all, the neighbours of a row are no waste, and large requests cost less.
        total = self.bases.item(-1)
        is_generous = self.opener.origin.storage.can_map and fits_in_page_cache(total)
        grain, step = (_GENEROUS_BYTES,) * 2 if is_generous else (PAGE_BYTES, ADVICE_BYTES)
        filled = ranges.sizes > 0
        starts = (self.bases[ranges.files] + ranges.offsets)[filled]
        firsts, ends = merge(starts // grain, (starts + ranges.sizes[filled] - 1) // grain + 1)
        will_need = self._region.will_need if self._region and self.are_mapped(ranges.files) else self._will_need
        for start, stop in zip((firsts * grain).tolist(), np.minimum(ends * grain, total).tolist(), strict=True):
            for place in range(start, stop, step):
                will_need(place, min(step, stop - place))

    def _will_need(self, place: int, size: int) -> None:
        """Tell the kernel of some bytes that will be read, given by their place among the `bases`."""
        first, last = self.bases.searchsorted([place, place + size - 1], "right").tolist()
        for number in range(first - 1, last):
            offset = place - self.bases.item(number)
            self._opened(number).will_need(max(0, offset), size + min(0, offset))

    def _announce(self, ranges: ByteRanges) -> None:
        cache = self.opener.cache
        if not cache or ranges.sizes.sum() < cache.limit // 2:  # or else they would evict each other
            self.prefetch(ranges, urgent=True)


def _close_all(keys: Mapping[int, object]) -> None:
    for key in keys.values():
        _open_files.discard(key)


def _copy_runs(source: Array, starts: Indices, sizes: Indices, target: Array, places: Indices) -> None:
    """`target[place : place + size] = source[start : start + size]` for each run, between flat arrays of bytes."""
    size = sizes.item(0)
    if (sizes != size).any():
        if kernel().copy_runs(source, starts, sizes, target, places) < len(sizes):
            raise IndexError("a run reaches outside its array")
    elif size > PAGE_BYTES:  # dense npy does without the kernel
        for start, place in zip(starts.tolist(), places.tolist(), strict=True):
            target[place : place + size] = source[start : start + size]
    else:
        _items_at_every_byte(target, size)[places] = _items_at_every_byte(source, size)[starts]


def _items_at_every_byte(memory: Array, size: int) -> Array:
    """Return a view whose item i is `memory[i : i + size]`."""
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, strides=(1,))
