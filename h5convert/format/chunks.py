"""The table of chunks, through which every stored value is read.

npy shards, Zarr shards, tiles and linked HDF5 datasets differ only in their table, which gives the file, the offset,
the size and the codec of each chunk. Two operations read any table: `read_runs` and `read_boxes`.
"""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.format import filters
from h5convert.format.files import ByteRanges, FileSet
from h5convert.format.filters import Filter
from h5convert.format.pieces import (
    SKIPPED_SHIFT,
    ChunkEntries,
    Pieces,
    StoredChunks,
    kernel,
    pipeline_table,
)
from h5convert.limits import LIMITS
from h5convert.storage.maps import PAGE_BYTES

_LONGEST_LINE_BYTES = 1 << 16  # numpy limits the size of an item, and longer ones would gain nothing

_LARGEST_BLOCK = (1 << 29) - (1 << 13)  # bytes that libblosc2 decodes in one piece

_table_numbers = itertools.count(1)


class ChunkRuns(NamedTuple):
    """Runs of decoded bytes, none empty. Each is `sizes[k]` bytes from byte `starts[k]` of chunk `chunks[k]`."""

    chunks: Indices
    starts: Indices
    sizes: Indices


class ChunkBox(NamedTuple):
    """A box to cut from an array whose values lie in C order, from byte `start` of a chunk on. `out` has its shape."""

    chunk: int
    start: int
    shape: Sequence[int]  # of the stored array
    corner: Sequence[int]
    out: Array


class Targets(NamedTuple):
    """The arrays that some boxes go into, described in numbers. All but the first member have a row for each."""

    addresses: Indices
    shapes: Indices
    strides: Indices

    @staticmethod
    def of(outs: Array | Sequence[Array]) -> "Targets":
        if not isinstance(outs, np.ndarray):
            described = zip(*((out.ctypes.data, out.shape, out.strides) for out in outs), strict=True)
            return Targets._make(np.array(member, np.int64) for member in described)
        shapes, strides = np.array([[outs.shape[1:]], [outs.strides[1:]]], np.int64).repeat(len(outs), axis=1)
        return Targets(outs.ctypes.data + np.arange(len(outs)) * outs.strides[0], shapes, strides)


class TiledBoxes(NamedTuple):
    """Boxes to cut from arrays that are grids of chunks. Each grid is numbered in C order, from its first chunk on."""

    first_chunks: Indices
    shapes: Indices  # of the stored arrays, with a row for each box
    tiles: Indices
    corners: Indices
    targets: Targets
    itemsize: int

    def pieces(self) -> Pieces:
        addresses, lengths, strides = self.targets
        axes = np.empty((5, *lengths.shape), np.int64)
        axes[0], axes[1], axes[2], axes[3], axes[4] = self.shapes, self.tiles, self.corners, lengths, strides
        return Pieces.of_table(kernel().cut_boxes(self.first_chunks, addresses, axes, self.itemsize), lengths.shape[1])


class ChunkTable(ABC):
    """Numbered chunks in a set of files. A subclass says where each lies, and which of the `pipelines` encoded it."""

    chunk_bytes = 0
    """If all chunks decode to this size, a run or an array may go on into the chunks that follow."""

    def __init__(self, files: FileSet, pipelines: Sequence[Sequence[Filter]] = ((),)) -> None:
        self.files = files
        self.is_plain = not any(pipelines)  # whether any part of a chunk can be read by itself
        self._pipelines = pipelines
        self._pipeline_table = pipeline_table(pipelines)
        self._number = next(_table_numbers)  # tells its chunks from those of other tables among the decoded ones

    @abstractmethod
    def locate(self, chunks: Indices) -> ChunkEntries:
        """Return the entries of these chunks, which are known to lie within their files."""

    def ranges(self, runs: ChunkRuns) -> ByteRanges:
        """Return the bytes of the files that `read_runs` reads for these runs."""
        return self._plain_ranges(runs) or _stored_bytes(self.locate(self._cut_at_chunks(runs, 0 * runs.starts).chunks))

    def _plain_ranges(self, runs: ChunkRuns) -> ByteRanges | None:
        """Return the bytes of these runs, if they lie in the files as they are."""
        if not self.is_plain or self.chunk_bytes:
            return None
        entries = self.locate(runs.chunks)
        return ByteRanges(entries.files, entries.offsets + runs.starts, runs.sizes) if entries.sizes.all() else None

    def _cut_at_chunks(self, runs: ChunkRuns, targets: Indices) -> Pieces:
        return Pieces.of_table(kernel().cut_runs(*runs, targets, self.chunk_bytes), 0)

    # Runs

    def read_runs(self, runs: ChunkRuns, target: Array, places: Indices) -> None:
        """Copy each run to its place in a flat array of bytes."""
        if not len(places):
            return
        if ranges := self._plain_ranges(runs):
            watch = self.files.before_batch(lambda: ranges)
            self.files.copy(ranges, target, places)
            self.files.after_batch(watch, len(places))
            return
        assert places.min() >= 0 and (places + runs.sizes).max() <= len(target)
        self._read_pieces(self._cut_at_chunks(runs, places + target.ctypes.data), len(places))

    # Boxes

    def read_boxes(self, boxes: TiledBoxes | Sequence[ChunkBox]) -> None:
        """Copy each box into its array, reading only the chunks or the lines that it touches."""
        if isinstance(boxes, TiledBoxes):
            self._read_pieces(boxes.pieces(), len(boxes.corners))
            return
        boxes = [box for box in boxes if box.out.size]
        if boxes and not self._copy_from_maps(boxes):
            for box in sorted(boxes, key=lambda box: (box.chunk, box.start)):  # so that they share their chunks
                self._copy_by_slabs(box)

    def box_ranges(self, boxes: TiledBoxes | Sequence[ChunkBox]) -> ByteRanges:
        """Return the bytes of the files that `read_boxes` reads for these boxes, of which there is at least one."""
        if isinstance(boxes, TiledBoxes):
            return _stored_bytes(self.locate(boxes.pieces().chunks))
        found = [self.ranges(_slabs(box, PAGE_BYTES)[0]) for box in boxes]
        return ByteRanges(*map(np.concatenate, zip(*found, strict=True)))

    def _copy_from_maps(self, boxes: Sequence[ChunkBox]) -> bool:
        """Copy boxes straight from memory-mapped files. Return False if they are compressed, or cannot be mapped."""
        memory = self.files.memory
        if not self.is_plain or memory is None:
            return False
        entries = self.locate(np.array([box.chunk for box in boxes]))
        if not self.files.are_mapped(entries.files):
            return False
        watch = self.files.before_batch(lambda: self.box_ranges(boxes))
        for box, origin in zip(boxes, (self.files.bases[entries.files] + entries.offsets).tolist(), strict=True):
            strides = _strides(box)
            _copy_strided(memory, origin + box.start + sum(map(operator.mul, box.corner, strides)), strides, box)
        self.files.after_batch(watch, len(boxes))
        return True

    def _copy_by_slabs(self, box: ChunkBox) -> None:
        # A gap that is shorter than a compressed chunk is decoded in any case.
        runs, strides = _slabs(box, self.chunk_bytes or LIMITS.gap_bytes)
        bounds = offsets_of(runs.sizes)
        memory = np.empty(bounds[-1], np.uint8)
        self.read_runs(runs, memory, bounds[:-1])
        _copy_strided(memory, 0, strides, box)

    # Decoding

    def _read_pieces(self, pieces: Pieces, reads: int) -> None:
        """Decode the chunks of these pieces, which make up this many runs or boxes, and copy each piece into place."""
        if not len(pieces.chunks):
            return
        entries = self.locate(pieces.chunks)
        watch = self.files.before_batch(lambda: _stored_bytes(entries))
        done = 0
        while done < len(pieces.chunks):
            try:
                rest = slice(done, None)
                done += self._copy_some(pieces.at(rest), entries.at(rest)) if done else self._copy_some(pieces, entries)
            except ValueError:
                one = slice(done, done + 1)
                cause = f"has a damaged chunk at byte {entries.offsets[done]:,}"
                again = partial(self._copy_some, pieces.at(one), entries.at(one))
                done += self.files.retrying(entries.files.item(done), cause, again)
        self.files.after_batch(watch, reads)

    def _copy_some(self, pieces: Pieces, entries: ChunkEntries) -> int:
        """Copy the first pieces, usually all, and return how many. Raises ValueError if the very first is damaged."""
        kept, largest = self.files.opener.decoded, entries.decoded_sizes.max().item()
        current, earlier = kept.generations
        described = (pieces.chunks, pieces.sizes, entries.decoded_sizes, self._number)
        found, missing_bytes = kernel().find_kept(*described, current.slots, earlier.slots)
        if largest > _LARGEST_BLOCK and entries.sizes[0]:
            stored = self._decode_huge_chunk(pieces, entries)
        else:
            unread = ByteRanges(entries.files, entries.offsets, entries.sizes * (found == 0))
            stored = StoredChunks(*self.files.in_memory(unread), found)
        room = kept.with_room(missing_bytes, min(largest, _LARGEST_BLOCK))
        done: int = kernel().copy_pieces(pieces, entries, stored, self._pipeline_table, self._number, room)
        if not done:
            raise ValueError("a damaged chunk")
        return done

    def _decode_huge_chunk(self, pieces: Pieces, entries: ChunkEntries) -> StoredChunks:
        """Decode the chunk of the first pieces as the converter would, since it is too large for libblosc2."""
        file, offset, size, decoded_size, codec = (member.item(0) for member in entries)
        pipeline, skipped = divmod(codec, 1 << SKIPPED_SHIFT)
        data = filters.decode(self.files.read(file, offset, size), self._pipelines[pipeline], skipped, decoded_size)
        memory = np.frombuffer(data, np.uint8)
        if len(memory) != decoded_size:
            raise ValueError("a damaged chunk")
        count = np.append(pieces.chunks != pieces.chunks[0], True).argmax()
        return StoredChunks(memory, np.zeros(count, np.int64), np.full(count, memory.ctypes.data))


class PlainTable(ChunkTable):
    """Uncompressed chunks whose places are known in advance: the values of npy shards, or contiguous datasets."""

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
        if self._slots is None:
            return False
        if not self._files.are_all_mapped() and not self._files.are_mapped(self._numbers.take(series)):
            return False
        watch = self._files.before_batch(ranges)
        slots = self._shifts.take(series, mode="clip")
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
    return [box.out.itemsize * math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))]


def _slabs(box: ChunkBox, gap: int) -> tuple[ChunkRuns, list[int]]:
    """Cover a box with the fewest runs of one size that hold no gap longer than `gap`.

    Also return the strides that the box has once those runs are laid end to end.
    """
    shape, strides = box.out.shape, _strides(box)
    depth, size = len(shape), box.out.itemsize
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
    if not 0 < line_bytes <= _LONGEST_LINE_BYTES or out.strides[-1] != out.itemsize:
        out[...] = np.ndarray(out.shape, out.dtype, memory, offset, tuple(strides))
        return
    # With each line as one item, numpy loops over lines, and the CPU fetches several at once: 1.5x the speed.
    line = np.dtype(f"V{line_bytes}")
    out.view(line)[..., 0] = np.ndarray(out.shape[:-1], line, memory, offset, tuple(strides[:-1]))


def _stored_bytes(entries: ChunkEntries) -> ByteRanges:
    return ByteRanges(entries.files, entries.offsets * (entries.sizes > 0), entries.sizes)
