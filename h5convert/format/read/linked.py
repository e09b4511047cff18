"""Reads the rows of a linked column from its sources, with no HDF5."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.format import filters, tiles
from h5convert.format.arrays import open_bytes
from h5convert.format.base import ByteRanges
from h5convert.format.columns import Encoding
from h5convert.format.links import SKIPPED_SHIFT, Link, Pieces, Storing
from h5convert.format.read.boxes import c_strides
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.decoded import Decoder
from h5convert.format.read.sources import SourceFiles

_ROWS_FROM_EACH = 8  # source, on average. Then to find out which are not read costs more than to check them too


class Linked(NamedTuple):
    """All that it takes to read a linked column."""

    link: Link
    pieces: Indices  # the table
    chunks: ChunkReader | None  # their table, unless all is contiguous
    files: SourceFiles


class _Runs:
    """Finds many rows at once, where each is consecutive bytes of one chunk. A contiguous dataset counts as one."""

    def __init__(self, pieces: Pieces, firsts: Indices, itemsize: int) -> None:
        chunks = _chunks_or_whole(pieces)
        along = (np.arange(len(chunks)), pieces.axis)
        strides, grid_strides = c_strides(chunks, itemsize), c_strides(-(-pieces.shapes // chunks), 1)
        across = pieces.starts.copy()
        across[along] = 0
        self._step, self._depth = pieces.step, chunks[along]
        self._stride, self._grid_stride = strides[along], grid_strides[along]
        self._origin = pieces.starts[along] - firsts[:-1] * pieces.step  # the index that row 0 of the column would have
        self._first_chunk = pieces.address + (across // chunks * grid_strides).sum(axis=1)
        self._first_byte = (across % chunks * strides).sum(axis=1)
        self.byte_origin = pieces.address + self._first_byte + self._origin * self._stride
        self._byte_step = self._step * self._stride
        self.same_step = self._byte_step.item(0) if len(np.unique(self._byte_step)) == 1 else None

    @staticmethod
    def can_find(pieces: Pieces, has_filters: bool) -> bool:
        """Behind filters, a row must be all of its chunk."""
        chunks = _chunks_or_whole(pieces)
        if (pieces.fold > 1).any() or len(np.unique(pieces.chunks.all(axis=1))) > 1:
            return False
        if (pieces.starts % chunks + pieces.lengths > chunks).any():
            return False
        spans = chunks.prod(axis=1) if has_filters else ((pieces.lengths - 1) * c_strides(chunks, 1)).sum(axis=1) + 1
        return bool((spans == pieces.lengths.prod(axis=1)).all())

    def addresses(self, rows: Indices, pieces: Indices) -> Indices:
        """Of rows in contiguous datasets."""
        addresses: Indices = rows * (self.same_step or self._byte_step.take(pieces))
        addresses += self.byte_origin.take(pieces)
        return addresses

    def in_chunks(self, rows: Indices, pieces: Indices) -> tuple[Indices, Indices]:
        """For each row its place in the table of chunks, and its first byte within that chunk."""
        numbers, within = np.divmod(self._origin[pieces] + rows * self._step[pieces], self._depth[pieces])
        chunks = self._first_chunk[pieces] + numbers * self._grid_stride[pieces]
        return chunks, self._first_byte[pieces] + within * self._stride[pieces]


class LinkedDecoder(Decoder):
    def __init__(self, encoding: Encoding, linked: Linked) -> None:
        """`encoding` is that of the rows as numbers."""
        pieces = self._pieces = Pieces.of_table(linked.pieces, len(encoding.shape))
        self._storings = linked.link.storings
        self._chunk_table = linked.chunks
        self._unverified = set(range(len(linked.chunks.shards) if linked.chunks else 0))  # of its shards
        self._files = linked.files
        self._firsts = offsets_of(pieces.rows)
        is_even = (pieces.rows[:-1] == pieces.rows[0]).all() and pieces.rows[-1] <= pieces.rows[0]
        self._rows_in_each = pieces.rows.item(0) if is_even else None
        used, self._source = np.unique(pieces.source, return_inverse=True)  # so that no other source is mapped
        self._sources = [linked.files.sources.files[number] for number in used.tolist()]

        dtype = np.dtype(encoding.dtype)
        self._row_bytes = math.prod(encoding.fixed_shape) * dtype.itemsize
        self._bytes = open_bytes(self._sources, linked.files, self._row_bytes)
        self._has_filters = any(storing.filters for storing in self._storings)
        self._runs = None
        is_native = all(np.dtype(storing.dtype) == dtype for storing in self._storings)
        if encoding.uniform and is_native and _Runs.can_find(pieces, self._has_filters):
            self._runs = _Runs(pieces, self._firsts, dtype.itemsize)

    def shapes(self, rows: Indices) -> Indices:
        return self._pieces.row_shapes[self._pieces_of(rows)]

    def fill_whole(self, rows: Indices, out: Array) -> None:
        if self._runs is None or not len(rows):
            super().fill_whole(rows, out)
            return
        pieces = self._checked_pieces(rows)
        target = as_uint8(out).reshape(len(rows), -1)
        is_spaced = (
            self._chunk_table is None and self._runs.same_step == self._row_bytes and len(self._source) < len(rows)
        )
        if is_spaced and self._bytes.take_spaced(self._source, self._runs.byte_origin, pieces, rows, target):
            return
        sources = self._source.take(pieces)
        if self._chunk_table is None:
            self._bytes.take_runs(sources, self._runs.addresses(rows, pieces), target)
            return
        chunks, within = self._runs.in_chunks(rows, pieces)
        entries = self._entries(chunks, sources)
        if self._has_filters:
            storings = [self._storings[number] for number in self._pieces.storing[pieces].tolist()]
            for row, data in zip(target, self._decoded(sources, entries, storings, self._row_bytes), strict=True):
                row.data[:] = memoryview(data)  # type: ignore[arg-type]  # numpy's arrays are buffers
        elif entries[:, 1].all():
            self._bytes.take_runs(sources, entries[:, 0] + within, target)
        else:
            super().fill_whole(rows, out)

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        pieces = self._checked_pieces(rows)
        plain: list[tuple[int, list[int], Array]] = []
        each_row = zip(pieces.tolist(), self._starts(rows, pieces).tolist(), corners.tolist(), strict=True)
        for place, (piece, start, corner) in enumerate(each_row):
            out = outs[place, ...] if isinstance(outs, np.ndarray) else outs[place]
            if not out.size:
                continue
            start, out = self._in_the_dataset(piece, start, corner, out)
            if self._pieces.chunks.item(piece, 0):
                self._fill_from_chunks(piece, start, out)
            else:
                plain.append((piece, start, out))
        for storing in {self._pieces.storing.item(piece) for piece, _, _ in plain}:
            self._fill_plain(storing, [each for each in plain if self._pieces.storing.item(each[0]) == storing])

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        pieces = self._pieces_of(rows)
        if self._runs and self._chunk_table is None:
            sources, offsets = self._source[pieces], self._runs.addresses(rows, pieces)
            sizes = np.full_like(rows, self._row_bytes)
        elif self._runs:
            sources = self._source[pieces]
            entries = self._entries(self._runs.in_chunks(rows, pieces)[0], sources)
            offsets, sizes = entries[:, 0], _stored_sizes(entries[:, 1])
        else:
            each_row = map(self._extents, pieces.tolist(), self._starts(rows, pieces))
            sources, offsets, sizes = np.concatenate([np.empty((3, 0), np.int64), *each_row], axis=1)
        return self._bytes.ranges(self._bytes.starts[sources] + offsets, sizes)

    def _pieces_of(self, rows: Indices) -> Indices:
        return rows // self._rows_in_each if self._rows_in_each else self._firsts[1:].searchsorted(rows, "right")

    def _checked_pieces(self, rows: Indices) -> Indices:
        """The piece of each row, provided that their sources have not changed."""
        pieces = self._pieces_of(rows)
        if self._files.is_watched:
            sources = self._sources
            if 1 < len(sources) > len(rows) // _ROWS_FROM_EACH:
                sources = [sources[number] for number in np.unique(self._source.take(pieces)).tolist()]
            self._files.sources.check_before_reading(sources)
        return pieces

    def _starts(self, rows: Indices, pieces: Indices) -> Indices:
        """The first index of each row on every axis of its dataset."""
        table, every = self._pieces, np.arange(len(rows))
        starts = table.starts[pieces]
        steps, folded = np.divmod(rows - self._firsts[pieces], table.fold[pieces])
        starts[every, table.axis[pieces]] += steps * table.step[pieces]
        starts[every, table.fold_axis[pieces]] += folded
        return starts

    def _in_the_dataset(self, piece: int, start: list[int], corner: list[int], out: Array) -> tuple[list[int], Array]:
        """A box of a row on the axes of its dataset. The two differ only in axes of length 1."""
        long_axes = (axis for axis, length in enumerate(self._pieces.row_shapes[piece].tolist()) if length > 1)
        shape = [1] * len(start)
        for axis, length in enumerate(self._pieces.lengths[piece].tolist()):
            if length > 1:
                own = next(long_axes)
                start[axis] += corner[own]
                shape[axis] = out.shape[own]
        return start, out.reshape(shape)

    def _fill_plain(self, storing: int, boxes: list[tuple[int, list[int], Array]]) -> None:
        """From contiguous datasets, which are arrays of bytes with a longer last axis."""
        dtype = np.dtype(self._storings[storing].dtype)
        pieces = np.array([piece for piece, _, _ in boxes])
        shapes, corners = self._pieces.shapes[pieces], np.array([start for _, start, _ in boxes])
        shapes[:, -1] *= dtype.itemsize
        corners[:, -1] *= dtype.itemsize
        outs = [out for _, _, out in boxes]
        targets = [out if out.dtype == dtype and out.flags.c_contiguous else np.empty(out.shape, dtype) for out in outs]
        firsts = self._bytes.starts[self._source[pieces]] + self._pieces.address[pieces]
        as_bytes = [as_uint8(target).reshape(*target.shape[:-1], -1) for target in targets]
        self._bytes.read_boxes(firsts, shapes, corners, as_bytes)
        for out, target in zip(outs, targets, strict=True):
            if out is not target:
                out[...] = target

    def _fill_from_chunks(self, piece: int, start: list[int], out: Array) -> None:
        chunk = self._pieces.chunks[piece].tolist()
        grid = tiles.grid_of(self._pieces.shapes[piece].tolist(), chunk)
        storing = self._storings[self._pieces.storing.item(piece)]
        each_axis = [list(_overlaps(*along)) for along in zip(start, out.shape, chunk, strict=True)]
        numbers = tiles.numbers_in(grid, [range(along[0][0], along[-1][0] + 1) for along in each_axis]).reshape(-1)
        sources = np.full_like(numbers, self._source.item(piece))
        size = math.prod(chunk) * np.dtype(storing.dtype).itemsize
        entries = self._entries(self._pieces.address.item(piece) + numbers, sources)
        decoded = self._decoded(sources, entries, [storing] * len(numbers), size)
        for overlaps, data in zip(itertools.product(*each_axis), decoded, strict=True):
            _, in_chunk, in_box = zip(*overlaps, strict=True)
            out[in_box] = np.ndarray(chunk, storing.dtype, data)[in_chunk]

    def _extents(self, piece: int, start: Indices) -> Indices:
        """The source, the offset and the size of each stretch that holds a row."""
        table, source = self._pieces, self._source.item(piece)
        last, chunk = start + table.lengths[piece] - 1, table.chunks[piece]
        if not chunk.all():
            itemsize = np.dtype(self._storings[table.storing.item(piece)].dtype).itemsize
            strides = c_strides(table.shapes[piece, None], itemsize)[0]
            return np.array([[source], [table.address[piece] + start @ strides], [(last - start) @ strides + itemsize]])
        grid = tiles.grid_of(table.shapes[piece].tolist(), chunk.tolist())
        numbers = tiles.numbers_in(grid, list(map(range, start // chunk, last // chunk + 1))).reshape(-1)
        sources = np.full_like(numbers, source)
        entries = self._entries(table.address[piece] + numbers, sources)
        return np.array([sources, entries[:, 0], _stored_sizes(entries[:, 1])])

    def _entries(self, chunks: Indices, sources: Indices) -> Indices:
        """Rows of the table of chunks, once it is clear that they lie within their files."""
        assert self._chunk_table
        if self._unverified:
            for number in self._unverified.intersection(self._chunk_table.shard_of(chunks).tolist()):
                self._chunk_table.verify(number)
                self._unverified.discard(number)
        entries: Indices = self._chunk_table.take(chunks)
        offsets, sizes = entries[:, 0], _stored_sizes(entries[:, 1])
        is_outside = (sizes > 0) & ((offsets < 0) | (offsets > self._bytes.lengths[sources] - sizes))
        if is_outside.any():
            raise self._files.damaged(self._sources[sources[is_outside.argmax()]], "lists a chunk beyond its end")
        return entries

    def _decoded(
        self, sources: Indices, entries: Indices, storings: Sequence[Storing], size: int
    ) -> Iterator[filters.Data]:
        """The bytes of each chunk. They are decoded as they are drawn, and so are used while in the CPU's cache."""
        stored = self._bytes.views(sources, entries[:, 0], _stored_sizes(entries[:, 1]))
        masks = (entries[:, 1] >> SKIPPED_SHIFT).tolist()
        for place, (data, skipped, storing) in enumerate(zip(stored, masks, storings, strict=True)):
            if not len(data):  # it was never written, and has its fill value in place of an address
                itemsize = np.dtype(storing.dtype).itemsize
                yield entries[place, :1].astype("<i8").tobytes()[:itemsize] * (size // itemsize)
                continue
            try:
                decoded = filters.decode(data, storing.filters, skipped, size)
                if len(decoded) != size:
                    raise filters.Doubtful
            except filters.Doubtful:
                cause = f"has a damaged chunk at byte {entries[place, 0]:,}"
                raise self._files.damaged(self._sources[sources[place]], cause) from None
            yield decoded


def _overlaps(start: int, length: int, chunk: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis, for each chunk that a box touches: its number, and what they share, in it and in the box."""
    for number in range(start // chunk, (start + length - 1) // chunk + 1):
        origin = number * chunk
        first, last = max(start, origin), min(start + length, origin + chunk)
        yield number, slice(first - origin, last - origin), slice(first - start, last - start)


def _chunks_or_whole(pieces: Pieces) -> Indices:
    return np.where(pieces.chunks > 0, pieces.chunks, pieces.shapes)


def _stored_sizes(entries: Indices) -> Indices:
    return entries & ((1 << SKIPPED_SHIFT) - 1)
