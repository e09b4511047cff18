"""The table of chunks, through which every stored value is read.

npy shards, Zarr shards, tiles and linked HDF5 datasets differ only in their table, which gives the file, the offset,
the size and the codec of each chunk. Two operations read any table: `read_runs` and `read_boxes`.
"""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices, as_uint8
from h5convert.common.runs import ceil_divide, expand, offsets_of
from h5convert.format.codecs import copy_chunks
from h5convert.format.files import ByteRanges, FileSet
from h5convert.limits import LIMITS
from h5convert.storage.maps import PAGE_BYTES

_LONGEST_LINE_BYTES = 1 << 16  # numpy limits the size of an item, and longer ones would gain nothing

Decode = Callable[[Sequence[Array], Sequence[Array]], None]
"""Fills one buffer from each stored chunk. It raises ValueError if a chunk is damaged."""


class ChunkEntries(NamedTuple):
    """Some rows of a table of chunks. A chunk of size 0 was never written: it repeats the 8 bytes of its offset."""

    files: Indices
    offsets: Indices
    sizes: Indices  # as stored
    decoded_sizes: Indices
    codecs: Indices  # numbers that the table's `decoder` knows

    def at(self, places: Indices | slice) -> "ChunkEntries":
        return ChunkEntries(*(member[places] for member in self))

    @property
    def ranges(self) -> ByteRanges:
        return ByteRanges(self.files, self.offsets * (self.sizes > 0), self.sizes)


class ChunkRuns(NamedTuple):
    """Runs of decoded bytes, none empty. Each is `sizes[k]` bytes from byte `starts[k]` of chunk `chunks[k]`."""

    chunks: Indices
    starts: Indices
    sizes: Indices


class ChunkBox(NamedTuple):
    """A box to cut from a stored array, and the array to put it into, which has the shape of the box.

    With a `tile`, the stored array is a grid of chunks of that shape, in C order from `chunk` on. Without one, its
    values lie in C order from byte `start` of that chunk.
    """

    chunk: int
    start: int
    shape: Sequence[int]  # of the stored array
    tile: Sequence[int] | None
    dtype: np.dtype[Any]  # as stored
    corner: Sequence[int]
    out: Array


class ChunkTable(ABC):
    """Numbered chunks in a set of files. A subclass says where each lies, and how it is decoded."""

    is_plain = False
    """Whether no chunk has a codec, so that any part of one can be read by itself."""

    chunk_bytes = 0
    """If all chunks decode to this size, a run or an array may go on into the chunks that follow."""

    def __init__(self, files: FileSet) -> None:
        self.files = files
        self._token = object()  # tells our chunks from those of other tables among the decoded ones

    @abstractmethod
    def locate(self, chunks: Indices) -> ChunkEntries:
        """Return the entries of these chunks, which are known to lie within their files."""

    def decoder(self, number: int) -> Decode:
        """Return the function that decodes the chunks with this number of a codec."""
        return copy_chunks

    def ranges(self, runs: ChunkRuns) -> ByteRanges:
        """Return the bytes of the files that `read_runs` reads for these runs."""
        runs, _ = self._cut_at_chunks(runs, runs.starts)
        return self._ranges(runs, self.locate(runs.chunks))

    def _ranges(self, runs: ChunkRuns, entries: ChunkEntries) -> ByteRanges:
        if self.is_plain and entries.sizes.all():
            return ByteRanges(entries.files, entries.offsets + runs.starts, runs.sizes)
        return entries.ranges

    # Runs

    def read_runs(self, runs: ChunkRuns, target: Array, places: Indices) -> None:
        """Copy each run to its place in a flat array of bytes."""
        if not len(places):
            return
        runs, places = self._cut_at_chunks(runs, places)
        entries = self.locate(runs.chunks)
        watch = self.files.before_batch(lambda: self._ranges(runs, entries))
        if self.is_plain and entries.sizes.all():
            self.files.copy(ByteRanges(entries.files, entries.offsets + runs.starts, runs.sizes), target, places)
        elif (runs.sizes == entries.decoded_sizes).all():
            bounds = zip(places.tolist(), (places + runs.sizes).tolist(), strict=True)
            self._decode(entries, [target[place:end] for place, end in bounds])
        else:
            self._copy_from_decoded(runs, entries, target.data, places)
        self.files.after_batch(watch, len(places))

    def _cut_at_chunks(self, runs: ChunkRuns, places: Indices) -> tuple[ChunkRuns, Indices]:
        """Cut runs into pieces that each lie in one chunk, and return those with their places."""
        if not self.chunk_bytes:
            return runs, places
        skipped, starts = np.divmod(runs.starts, self.chunk_bytes)
        stops = starts + runs.sizes
        if (stops <= self.chunk_bytes).all():
            return ChunkRuns(runs.chunks + skipped, starts, runs.sizes), places
        counts = -(-stops // self.chunk_bytes)
        run = np.arange(len(counts)).repeat(counts)
        piece = expand(np.zeros_like(counts), counts)
        origins = piece * self.chunk_bytes
        firsts = np.maximum(starts[run], origins)
        sizes = np.minimum(stops[run], origins + self.chunk_bytes) - firsts
        pieces = ChunkRuns((runs.chunks + skipped)[run] + piece, firsts - origins, sizes)
        return pieces, places[run] + firsts - starts[run]

    def _copy_from_decoded(self, runs: ChunkRuns, entries: ChunkEntries, target: memoryview, places: Indices) -> None:
        # In the order of the chunks, so that each is decoded once. But from the batch's first run on and round, or
        # threads with batches from the same chunks would decode each of them in lockstep.
        order = np.argsort(runs.chunks, kind="stable")
        order = np.roll(order, -int(order.argmin()))
        chunks = runs.chunks[order]
        firsts = np.flatnonzero(np.append(True, chunks[1:] != chunks[:-1]))
        copies = zip(runs.starts[order].tolist(), runs.sizes[order].tolist(), places[order].tolist(), strict=True)
        counts = (np.append(firsts[1:], len(chunks)) - firsts).tolist()
        for data, count in zip(self._decoded(chunks[firsts], entries.at(order[firsts])), counts, strict=True):
            for start, size, place in itertools.islice(copies, count):
                target[place : place + size] = data[start : start + size]

    # Boxes

    def read_boxes(self, boxes: Iterable[ChunkBox]) -> None:
        """Fill the `out` of each box, reading only the chunks or the lines that it touches."""
        # Boxes from one chunk follow each other, and so share its decoding.
        boxes = sorted((box for box in boxes if box.out.size), key=lambda box: (box.chunk, box.start))
        if not boxes:
            return
        watch = self.files.before_batch(lambda: self.box_ranges(boxes))
        in_one_piece = [box for box in boxes if box.tile is None]
        if not (in_one_piece and self._copy_from_maps(in_one_piece)):
            for box in in_one_piece:
                self._copy_by_slabs(box)
        for box in boxes:
            if box.tile is not None:
                self._copy_from_tiles(box, box.tile)
        self.files.after_batch(watch, len(boxes))

    def box_ranges(self, boxes: Iterable[ChunkBox]) -> ByteRanges:
        """Return the bytes of the files that `read_boxes` reads for these boxes, of which there is at least one."""
        found = [
            self.locate(_touched_tiles(box, box.tile)).ranges if box.tile else self.ranges(_slabs(box, PAGE_BYTES)[0])
            for box in boxes
        ]
        return ByteRanges(*map(np.concatenate, zip(*found, strict=True)))

    def _copy_from_maps(self, boxes: Sequence[ChunkBox]) -> bool:
        """Copy boxes straight from memory-mapped files. Return False if they are compressed, or cannot be mapped."""
        memory = self.files.memory
        if not self.is_plain or memory is None:
            return False
        entries = self.locate(np.array([box.chunk for box in boxes]))
        if not self.files.are_mapped(entries.files):
            return False
        for box, origin in zip(boxes, (self.files.bases[entries.files] + entries.offsets).tolist(), strict=True):
            strides = _strides(box)
            _copy_strided(memory, origin + box.start + sum(map(operator.mul, box.corner, strides)), strides, box)
        return True

    def _copy_by_slabs(self, box: ChunkBox) -> None:
        # A gap that is shorter than a compressed chunk is decoded in any case.
        runs, strides = _slabs(box, self.chunk_bytes or LIMITS.gap_bytes)
        bounds = offsets_of(runs.sizes)
        memory = np.empty(bounds[-1], np.uint8)
        self.read_runs(runs, memory, bounds[:-1])
        _copy_strided(memory, 0, strides, box)

    def _copy_from_tiles(self, box: ChunkBox, tile: Sequence[int]) -> None:
        chunks = _touched_tiles(box, tile)
        along_each_axis = [list(_overlaps(*along)) for along in zip(box.corner, box.out.shape, tile, strict=True)]
        in_tiles = itertools.product(*([in_tile for in_tile, _ in along] for along in along_each_axis))
        in_boxes = itertools.product(*([in_box for _, in_box in along] for along in along_each_axis))
        for data, in_tile, in_box in zip(self._decoded(chunks, self.locate(chunks)), in_tiles, in_boxes, strict=True):
            box.out[in_box] = np.ndarray(tile, box.dtype, data)[in_tile]

    # Decoding

    def _decoded(self, chunks: Indices, entries: ChunkEntries) -> Iterator[memoryview]:
        """Yield the decoded bytes of each chunk. A few are decoded at a time, and the latest are kept."""
        if self.is_plain and entries.sizes.all():
            yield from (view.data for view in self.files.views(entries.ranges))
            return
        kept = self.files.opener.decoded
        keys = [(self._token, chunk) for chunk in chunks.tolist()]
        sizes = entries.decoded_sizes.tolist()
        step = max(1, 2 * LIMITS.hot_bytes // max(sizes))
        for first in range(0, len(keys), step):
            found = {place: kept.get(keys[place]) for place in range(first, min(first + step, len(keys)))}
            outs = {place: np.empty(sizes[place], np.uint8) for place, data in found.items() if data is None}
            if outs:
                self._decode(entries.at(np.array(list(outs))), list(outs.values()))
            for place, data in found.items():
                yield data or kept.put(keys[place], outs[place].data, sizes[place])

    def _decode(self, entries: ChunkEntries, outs: Sequence[Array]) -> None:
        """Fill a buffer from each chunk, or raise Damaged about the first chunk that cannot be decoded."""
        try:
            self._try_decode(entries, outs)
        except ValueError:
            for place, out in enumerate(outs):
                cause = f"has a damaged chunk at byte {entries.offsets[place]:,}"
                again = partial(self._try_decode, entries.at(slice(place, place + 1)), [out])
                self.files.retrying(entries.files.item(place), cause, again)

    def _try_decode(self, entries: ChunkEntries, outs: Sequence[Array]) -> None:
        # All chunks are found first, so that a thread holds the GIL only briefly between two of them.
        stored = self.files.views(entries.ranges)
        by_codec: dict[int, tuple[list[Array], list[Array]]] = {}
        for place, (codec, data, out) in enumerate(zip(entries.codecs.tolist(), stored, outs, strict=True)):
            if len(data):
                chunks, targets = by_codec.get(codec) or by_codec.setdefault(codec, ([], []))
                chunks.append(data)
                targets.append(out)
            else:
                out[:] = np.resize(entries.offsets[place : place + 1].astype("<i8").view(np.uint8), len(out))
        for codec, (chunks, targets) in by_codec.items():
            self.decoder(codec)(chunks, targets)


class PlainTable(ChunkTable):
    """Uncompressed chunks whose places are known in advance: the values of npy shards, or contiguous datasets."""

    is_plain = True

    def __init__(self, files: FileSet, numbers: Indices, offsets: Indices) -> None:
        """Chunk k starts at `offsets[k]` of file `numbers[k]`."""
        super().__init__(files)
        self._numbers = numbers
        self._offsets = offsets
        self._sizes = np.maximum(files.sizes[numbers] - offsets, 1)

    def locate(self, chunks: Indices) -> ChunkEntries:
        sizes = self._sizes.take(chunks)
        return ChunkEntries(self._numbers.take(chunks), self._offsets.take(chunks), sizes, sizes, chunks)


class MappedRows:
    """The one shortcut past `read_runs`: whole rows of memory-mapped files, gathered by a single `np.take`.

    Most batches of most training jobs go this way. It works if all rows lie a whole number of rows apart in memory.
    """

    def __init__(self, files: FileSet, numbers: Indices, origins: Indices, row_bytes: int) -> None:
        """Row r of series k starts at byte `origins[k] + r * row_bytes` of file `numbers[k]`."""
        self._files = files
        self._numbers = numbers
        self._slots: Array | None = None  # row r of series k is `_slots[r + _shifts[k]]`
        if files.memory is not None and row_bytes:
            self._shifts, skips = np.divmod(files.bases[numbers] + origins, row_bytes)
            if (skips == skips[0]).all():
                memory = files.memory[skips[0] :]
                self._slots = np.ndarray((len(memory) // row_bytes, row_bytes), np.uint8, memory)

    def take(self, series: Indices, rows: Indices, out: Array, ranges: Callable[[], ByteRanges]) -> bool:
        """Fill `out` with these rows, or return False. `ranges` gives their bytes, in case those must be announced."""
        if self._slots is None or not (self._files.are_all_mapped() or self._files.are_mapped(self._numbers[series])):
            return False
        watch = self._files.before_batch(ranges)
        slots = self._shifts.take(series)
        slots += rows
        self._slots.take(slots, 0, as_uint8(out).reshape(len(rows), -1), "clip")  # "raise" would copy twice
        self._files.after_batch(watch, len(rows))
        return True


def c_strides(shapes: Indices, itemsize: int) -> Indices:
    """Return the strides in bytes of arrays in C order, given a row of `shapes` for each."""
    strides = np.full(shapes.shape, itemsize, np.int64)
    for axis in reversed(range(shapes.shape[1] - 1)):
        strides[:, axis] = strides[:, axis + 1] * shapes[:, axis + 1]
    return strides


def _strides(box: ChunkBox) -> list[int]:
    return [box.dtype.itemsize * math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))]


def _slabs(box: ChunkBox, gap: int) -> tuple[ChunkRuns, list[int]]:
    """Cover a box with the fewest runs of one size that hold no gap longer than `gap`.

    Also return the strides that the box has once those runs are laid end to end.
    """
    shape, strides = box.out.shape, _strides(box)
    depth, size = len(shape), box.dtype.itemsize
    # From the last axis outwards, a run takes in its neighbours for as long as they lie close enough.
    while depth and (shape[depth - 1] == 1 or strides[depth - 1] - size <= gap):
        depth -= 1
        size += (shape[depth] - 1) * strides[depth]
    starts = np.array([box.start + sum(map(operator.mul, box.corner, strides))])
    for length, stride in zip(shape[:depth], strides, strict=False):
        starts = np.add.outer(starts, np.arange(length) * stride).reshape(-1)
    strides[:depth] = [size * math.prod(shape[axis + 1 : depth]) for axis in range(depth)]
    return ChunkRuns(np.full_like(starts, box.chunk), starts, np.full_like(starts, size)), strides


def _copy_strided(memory: Array, offset: int, strides: Sequence[int], box: ChunkBox) -> None:
    """Fill the `out` of a box from the values at this offset, which are contiguous on their last axis."""
    out = box.out
    line_bytes = out.shape[-1] * out.itemsize if out.ndim else 0
    if not 0 < line_bytes <= _LONGEST_LINE_BYTES or out.dtype != box.dtype or out.strides[-1] != out.itemsize:
        out[...] = np.ndarray(out.shape, box.dtype, memory, offset, tuple(strides))
        return
    # With each line as one item, numpy loops over lines, and the CPU fetches several at once: 1.5x the speed.
    line = np.dtype(f"V{line_bytes}")
    out.view(line)[..., 0] = np.ndarray(out.shape[:-1], line, memory, offset, tuple(strides[:-1]))


def _touched_tiles(box: ChunkBox, tile: Sequence[int]) -> Indices:
    """Return the numbers of the chunks that a box touches, in C order."""
    numbers = np.zeros(1, np.int64)
    for size, length, start, wanted in zip(box.shape, tile, box.corner, box.out.shape, strict=True):
        along = np.arange(start // length, (start + wanted - 1) // length + 1)
        numbers = np.add.outer(numbers * ceil_divide(size, length), along).reshape(-1)
    return numbers + box.chunk


def _overlaps(start: int, length: int, tile: int) -> Iterator[tuple[slice, slice]]:
    """Along one axis, yield what a box shares with each tile that it touches: as slices of the tile and the box."""
    for origin in range(start - start % tile, start + length, tile):
        first, last = max(start, origin), min(start + length, origin + tile)
        yield slice(first - origin, last - origin), slice(first - start, last - start)
