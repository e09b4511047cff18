"""Rows that stay in the HDF5 sources, and are read from there without HDF5. `format/links.py` describes the tables."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, as_uint8
from h5convert.common.runs import groups, offsets_of
from h5convert.format.arrays import StoredArray
from h5convert.format.chunks import (
    ChunkBox,
    ChunkRuns,
    ChunkTable,
    MappedRows,
    PlainTable,
    Targets,
    TiledBoxes,
    c_strides,
)
from h5convert.format.encoding import Encoding, Field
from h5convert.format.files import FileSet
from h5convert.format.kinds.base import Block, ColumnFiles, Kind, LinkTables, PartRows, ShardSoFar, Values
from h5convert.format.links import LinkedPieces, Storing
from h5convert.format.pieces import SKIPPED_SHIFT, ChunkEntries
from h5convert.format.shards import ArraySpec

_LOW_BITS = (1 << SKIPPED_SHIFT) - 1
_ROWS_FROM_EACH_SOURCE = 8  # on average. From here on, checking all sources costs less than finding those in use


class LinkedChunks(ChunkTable):
    """The chunks of all chunked datasets of a linked column."""

    def __init__(self, files: FileSet, table: StoredArray, pieces: LinkedPieces, storings: Sequence[Storing]) -> None:
        super().__init__(files, [storing.filters for storing in storings])
        self._table = table
        self._unverified = set(range(len(table.lengths)))  # of its shards
        # For each dataset: its first row in the table, its file, its storing, and the size of a decoded chunk.
        chunked = np.flatnonzero(pieces.chunks.all(axis=1))
        self._firsts, first_pieces = np.unique(pieces.address[chunked], return_index=True)
        datasets = chunked[first_pieces]
        self._file, self._storing = pieces.source[datasets], pieces.storing[datasets]
        self._itemsize = np.array([np.dtype(storing.dtype).itemsize for storing in storings])[self._storing]
        self._decoded_size = pieces.chunks[datasets].prod(axis=1) * self._itemsize

    def locate(self, chunks: Indices) -> ChunkEntries:
        if self._unverified:
            for number in self._unverified.intersection(self._table.shard_of(chunks).tolist()):
                self._table.files.verify(number)
                self._unverified.discard(number)
        offsets, sizes_and_masks = self._table.take(chunks).T.copy()
        skipped, sizes = sizes_and_masks >> SKIPPED_SHIFT, sizes_and_masks & _LOW_BITS
        datasets = self._firsts.searchsorted(chunks, "right") - 1
        files, decoded_sizes = self._file[datasets], self._decoded_size[datasets]
        reach = np.maximum(sizes, decoded_sizes) if self.is_plain else sizes
        is_outside = (sizes > 0) & ((offsets < 0) | (offsets > self.files.sizes[files] - reach))
        if is_outside.any():
            raise self.files.damaged(files.item(is_outside.argmax()), "lists a chunk beyond its end")
        for place in np.flatnonzero(sizes == 0).tolist():  # never written, with its fill value in place of an offset
            fill = offsets[place : place + 1].astype("<i8").tobytes()[: self._itemsize[datasets[place]]]
            offsets[place] = int.from_bytes(fill * (8 // len(fill)), "little", signed=True)
        return ChunkEntries(
            files, offsets, sizes, decoded_sizes, self._storing[datasets] << SKIPPED_SHIFT | skipped & _LOW_BITS
        )


class _WholeRows:
    """Finds many rows at once, where each is consecutive bytes of one chunk. A contiguous dataset is one chunk."""

    def __init__(self, pieces: LinkedPieces, first_rows: Indices, itemsize: int) -> None:
        chunks = _chunks_or_whole(pieces)
        along = (np.arange(len(chunks)), pieces.axis)
        strides, grid_strides = c_strides(chunks, itemsize), c_strides(-(-pieces.shapes // chunks), 1)
        across = pieces.starts.copy()
        across[along] = 0
        self.is_chunked = bool(pieces.chunks.all())
        self._step, self._depth = pieces.step, chunks[along]
        self._stride, self._grid_stride = strides[along], grid_strides[along]
        self._origin = pieces.starts[along] - first_rows * pieces.step  # the index that row 0 of the column would have
        self._first_chunk = pieces.address + (across // chunks * grid_strides).sum(axis=1)
        self._first_byte = (across % chunks * strides).sum(axis=1)
        self.byte_step = self._step * self._stride
        self.byte_origin = self._first_byte + self._origin * self._stride

    @staticmethod
    def can_find(pieces: LinkedPieces) -> bool:
        chunks = _chunks_or_whole(pieces)
        if (pieces.fold > 1).any() or len(np.unique(pieces.chunks.all(axis=1))) > 1:
            return False
        if (pieces.starts % chunks + pieces.lengths > chunks).any():
            return False
        spans = ((pieces.lengths - 1) * c_strides(chunks, 1)).sum(axis=1) + 1
        return bool((spans == pieces.lengths.prod(axis=1)).all())

    def find(self, rows: Indices, pieces: Indices) -> tuple[Indices, Indices]:
        """Return the chunk of each row, and its first byte within that chunk."""
        if not self.is_chunked:
            return pieces, rows * self.byte_step.take(pieces) + self.byte_origin.take(pieces)
        numbers, within = np.divmod(self._origin[pieces] + rows * self._step[pieces], self._depth[pieces])
        chunks = self._first_chunk[pieces] + numbers * self._grid_stride[pieces]
        return chunks, self._first_byte[pieces] + within * self._stride[pieces]


class LinkedArrays(Kind):
    """Each row is a box of one dataset in the sources. The column has no shards."""

    feature = "linked"

    def __init__(self, encoding: Encoding, files: ColumnFiles | None = None) -> None:
        super().__init__(encoding, files)
        if files and files.links:
            self._open_tables(files.links)

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.linked

    @property
    def parts(self) -> dict[str, ArraySpec]:
        return {}

    @property
    def uses_kernel(self) -> bool:
        return False  # unless its datasets are chunked, which only its tables tell

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        yield from ()

    def _open_tables(self, links: LinkTables) -> None:
        self._links = links
        pieces = LinkedPieces.of_table(links.pieces, len(self.encoding.shape))
        used, renumbered = np.unique(pieces.source, return_inverse=True)  # so that no other source is mapped
        pieces = self._pieces = pieces._replace(source=renumbered)
        self._first_rows = offsets_of(pieces.rows)
        is_even = (pieces.rows[:-1] == pieces.rows[0]).all() and pieces.rows[-1] <= pieces.rows[0]
        self._rows_in_each = pieces.rows.item(0) if is_even else None

        names, dtypes = np.unique([storing.dtype for storing in links.link.storings], return_inverse=True)
        self._dtypes = list(map(np.dtype, names.tolist()))  # as stored
        self._row_bytes = math.prod(self.encoding.fixed_shape) * self._dtypes[0].itemsize
        self._sources = FileSet(
            [links.sources.files[number] for number in used.tolist()], links.opener, self._row_bytes
        )
        self._contiguous = PlainTable(self._sources, pieces.source, pieces.address)  # with a chunk for each piece
        self._chunked = links.chunks and LinkedChunks(self._sources, links.chunks, pieces, links.link.storings)
        self._row_axes = _row_axes(pieces)
        # Pieces are read together if they have one type, and are all chunked or all contiguous.
        self._ways = 2 * dtypes[pieces.storing] + pieces.chunks.all(axis=1)
        are_runs = self.encoding.uniform and len(self._dtypes) == 1 and _WholeRows.can_find(pieces)
        self._whole_rows = _WholeRows(pieces, self._first_rows[:-1], self._dtypes[0].itemsize) if are_runs else None
        self._mapped = None
        if (rows := self._whole_rows) and not rows.is_chunked and (rows.byte_step == self._row_bytes).all():
            self._mapped = MappedRows(self._sources, pieces.source, pieces.address + rows.byte_origin, self._row_bytes)

    def _pieces_of(self, rows: Indices) -> Indices:
        return rows // self._rows_in_each if self._rows_in_each else self._first_rows[1:].searchsorted(rows, "right")

    def _check_sources(self, pieces: Indices) -> None:
        """Raise if the source of one of these pieces has changed. What is in the cache stays as it was."""
        if self._sources.opener.cache:
            return
        files = self._sources.files
        if 1 < len(files) > len(pieces) // _ROWS_FROM_EACH_SOURCE:
            files = [files[number] for number in np.unique(self._pieces.source.take(pieces)).tolist()]
        self._links.sources.check_before_reading(files)

    def shapes(self, rows: Indices) -> Indices:
        return self._pieces.row_shapes[self._pieces_of(rows)]

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        if self._whole_rows is None or not len(rows):
            return super().take(rows, allocate)
        out = allocate((len(rows), *self.encoding.fixed_shape), self.dtype)
        stored = out if self._dtypes[0] == self.dtype else np.empty(out.shape, self._dtypes[0])
        pieces = self._pieces_of(rows)
        self._check_sources(pieces)
        table = self._chunked or self._contiguous
        if not (self._mapped and self._mapped.take(pieces, rows, stored, lambda: table.ranges(self._runs(rows)))):
            table.read_runs(self._runs(rows), as_uint8(stored), np.arange(0, stored.nbytes, self._row_bytes))
        if stored is not out:
            out[...] = stored
        return out

    def _runs(self, rows: Indices) -> ChunkRuns:
        assert self._whole_rows
        return ChunkRuns(*self._whole_rows.find(rows, self._pieces_of(rows)), np.full_like(rows, self._row_bytes))

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        pieces = self._pieces_of(rows)
        self._check_sources(pieces)
        for way, members in groups(self._ways[pieces]):
            own = outs if len(members) == len(rows) else _some_of(outs, members)
            dtype = self._dtypes[way // 2]
            stored = own if dtype == self.dtype else _like(own, dtype)
            table, boxes = self._boxes(rows[members], corners[members], stored)
            table.read_boxes(boxes)
            if isinstance(own, np.ndarray) and stored is not own:
                own[...] = stored
            elif stored is not own:
                for out, values in zip(own, stored, strict=True):
                    out[...] = values

    def prefetch(self, rows: Indices) -> None:
        if self._whole_rows:
            self._sources.prefetch((self._chunked or self._contiguous).ranges(self._runs(rows)))
            return
        for way, members in groups(self._ways[self._pieces_of(rows)]):
            shapes, zero = self.shapes(rows[members]), np.zeros((), self._dtypes[way // 2])
            stand_ins = [np.broadcast_to(zero, shape) for shape in shapes.tolist()]  # only their shapes and type count
            table, boxes = self._boxes(rows[members], np.zeros_like(shapes), stand_ins)
            self._sources.prefetch(table.box_ranges(boxes))

    def _boxes(
        self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]
    ) -> tuple[ChunkTable, TiledBoxes | list[ChunkBox]]:
        """Translate boxes of rows that are read in one way into boxes of their datasets, after the table of those."""
        table, pieces, every = self._pieces, self._pieces_of(rows), np.arange(len(rows))

        def on_dataset_axes(numbers: Indices, otherwise: int) -> Indices:
            padded = np.column_stack([numbers, np.full(len(rows), otherwise)])
            return np.take_along_axis(padded, self._row_axes[pieces], 1)

        starts = table.starts[pieces] + on_dataset_axes(corners, 0)
        steps, folded = np.divmod(rows - self._first_rows[pieces], table.fold[pieces])
        starts[every, table.axis[pieces]] += steps * table.step[pieces]
        starts[every, table.fold_axis[pieces]] += folded
        addresses, shapes, strides = Targets.of(outs)
        lengths = on_dataset_axes(shapes, 1) * shapes.all(axis=1, keepdims=True)
        if self._chunked and table.chunks.item(pieces.item(0), 0):
            targets = Targets(addresses, lengths, on_dataset_axes(strides, 0))
            stored = (table.address[pieces], table.shapes[pieces], table.chunks[pieces])
            return self._chunked, TiledBoxes(*stored, starts, targets, outs[0].itemsize)
        views = map(np.ndarray.reshape, _some_of(outs, every), lengths.tolist())
        described = zip(pieces.tolist(), table.shapes[pieces].tolist(), starts.tolist(), views, strict=True)
        return self._contiguous, [ChunkBox(piece, 0, shape, start, out) for piece, shape, start, out in described]


class LinkedFiles(Kind):
    """Each row is an image file in a padded row of bytes. The part `sizes` has its height, its width and its length."""

    feature = "linked"
    holds_arrays = False

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.linked and encoding.element == "bytes"

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        return {"sizes": self._part(np.dtype("<i4"), (3,))}

    @property
    def field(self) -> Field:
        return Field(np.dtype("S"), ())

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        raise TypeError("linked files are written as images")

    @cached_property
    def _padded_rows(self) -> LinkedArrays:
        return LinkedArrays(replace(self.encoding, element="number", shape=(None,)), self.files)

    def shapes(self, rows: Indices) -> Indices:
        return np.clip(self.arrays["sizes"].take(rows)[:, 2:].astype(np.int64), 0, self._padded_rows.shapes(rows))

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> list[bytes]:
        files = [np.empty(shape, np.uint8) for shape in self.shapes(rows).tolist()]
        self._padded_rows.fill(rows, np.zeros((len(rows), 1), np.int64), files)
        return [file.tobytes() for file in files]

    def prefetch(self, rows: Indices) -> None:
        self.arrays["sizes"].prefetch(rows, np.ones_like(rows))
        self._padded_rows.prefetch(rows)

    def holds(self, rows: Indices, block: Block) -> bool:
        assert isinstance(block, np.ndarray)
        return bool(self.take(rows) == block.tolist())


def _chunks_or_whole(pieces: LinkedPieces) -> Indices:
    return np.where(pieces.chunks > 0, pieces.chunks, pieces.shapes)


def _row_axes(pieces: LinkedPieces) -> Indices:
    """For each piece and each axis of its dataset, return the axis of a row that runs along it, or else -1.

    A row and its box in the dataset differ only in axes of length 1.
    """
    axes = np.full(pieces.lengths.shape, -1)
    axes[pieces.lengths > 1] = np.nonzero(pieces.row_shapes > 1)[1]
    return axes


def _some_of(outs: Array | Sequence[Array], places: Indices) -> list[Array]:
    """Return some of the arrays. Of a vector, that is views of single numbers."""
    return [outs[place, ...] if isinstance(outs, np.ndarray) else outs[place] for place in places.tolist()]


def _like(outs: Array | Sequence[Array], dtype: np.dtype[Any]) -> Array | list[Array]:
    return np.empty(outs.shape, dtype) if isinstance(outs, np.ndarray) else [np.empty(out.shape, dtype) for out in outs]
