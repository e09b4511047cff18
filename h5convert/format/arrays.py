"""Reads a plain array, whose rows lie end to end in npy or Zarr shards."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, as_uint8
from h5convert.common.runs import ceil_divide, offsets_of
from h5convert.format.chunks import ChunkBox, ChunkRuns, ChunkTable, MappedRows, PlainTable, Targets, TiledBoxes
from h5convert.format.codecs import UNCOMPRESSED
from h5convert.format.files import ByteRanges, FileSet, Opener
from h5convert.format.filters import filters_of
from h5convert.format.pieces import ChunkEntries
from h5convert.format.shards import ArraySpec, ShardFile, npy_header, read_zarr_index
from h5convert.storage.maps import PAGE_BYTES

_SHORT_RUN_BYTES = 1 << 16  # below this mean, copying runs twice costs less than reading each by itself


class ZarrTable(ChunkTable):
    """The compressed chunks of some Zarr shards. A shard's index is read when one of its chunks is first needed."""

    def __init__(self, files: FileSet, spec: ArraySpec) -> None:
        super().__init__(files, [filters_of(str(spec.codec))])
        self.chunk_bytes = spec.chunk_bytes
        counts = [ceil_divide(file.rows, spec.chunk_rows) for file in files.files]
        self.first_chunks = offsets_of(np.array(counts, np.int64))  # of each shard, and then their number
        self._spec = spec
        self._unread = np.ones(len(counts), bool)
        self._has_unread = True
        self._index = np.empty((2, self.first_chunks[-1]), np.int64)  # offsets and sizes. It takes memory as it fills

    def locate(self, chunks: Indices) -> ChunkEntries:
        shards = self.first_chunks[1:].searchsorted(chunks, "right")
        if self._has_unread:
            for shard in np.unique(shards[self._unread[shards]]).tolist():
                read = partial(read_zarr_index, self._spec, self.files.files[shard], partial(self.files.read, shard))
                own = slice(*self.first_chunks[shard : shard + 2])
                self._index[:, own] = self.files.retrying(shard, "has a damaged index", read).T
                self._unread[shard] = False
            self._has_unread = bool(self._unread.any())
        offsets, sizes = self._index.take(chunks, axis=1)
        codecs = np.zeros(len(chunks), np.int64)
        return ChunkEntries(shards, offsets, sizes, codecs + self.chunk_bytes, codecs)


class StoredArray:
    """The rows of an array's shards, numbered end to end. No file is opened until one of its rows is read.

    Callers check that the rows exist. Every result is a copy. A run of rows is given by its first row and its length:
    it may be empty, and it never crosses into another shard.
    """

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], opener: Opener, of_tiles: bool = False) -> None:
        self.spec = spec
        self._tile = spec.shape if of_tiles else None
        self.lengths = np.array([shard.rows for shard in shards], np.int64)  # of each shard
        self.starts = offsets_of(self.lengths)  # the first row of each shard, and then the number of rows
        self._mapped: MappedRows | None = None
        self._table: ChunkTable
        if of_tiles or (spec.format == "zarr" and spec.codec != UNCOMPRESSED):
            self.files = FileSet(shards, opener, PAGE_BYTES)
            self._table = table = ZarrTable(self.files, spec)
            self._first_chunks = table.first_chunks
            return

        # Uncompressed Zarr has its rows as an npy file does, only without the header.
        def header_of(shard: ShardFile) -> bytes:
            return npy_header(spec, shard.rows) if spec.format == "npy" else b""

        self.files = FileSet(shards, opener, spec.row_bytes, header_of)
        header_bytes = len(header_of(shards[0])) if shards else 0
        if (is_short := self.files.sizes < header_bytes + self.lengths * spec.row_bytes).any():
            raise self.files.damaged(int(is_short.argmax()), "is too short for the rows that the manifest gives it")
        self._first_chunks = np.arange(len(shards))
        self._table = PlainTable(self.files, self._first_chunks, np.full(len(shards), header_bytes))
        origins = header_bytes - self.starts[:-1] * spec.row_bytes
        self._mapped = MappedRows(self.files, self._first_chunks, origins, spec.row_bytes)

    def shard_of(self, rows: Indices) -> Indices:
        """Return the number of the shard that holds each row."""
        if self.spec.shard_rows:
            return rows // self.spec.shard_rows
        return self.starts[1:].searchsorted(rows, "right")

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        """Read these rows, in this order."""
        out = allocate((len(rows), *self.spec.shape), self.spec.dtype)
        mapped = self._mapped if out.size else None
        if not (mapped and mapped.take(self.shard_of(rows), rows, out, lambda: self.ranges(rows, np.ones_like(rows)))):
            self.read_into(rows, np.ones_like(rows), out, np.arange(len(rows)))
        return out

    def read(self, start: int, stop: int, allocate: Allocator = np.empty) -> Array:
        """Read the rows from `start` to `stop`, across any number of shards."""
        out = allocate((stop - start, *self.spec.shape), self.spec.dtype)
        row = start
        while row < stop:
            end = min(stop, self.starts.item(self.starts.searchsorted(row, "right")))
            self.read_into(np.array([row]), np.array([end - row]), out, np.array([row - start]))
            row = end
        return out

    def read_into(self, firsts: Indices, lengths: Indices, out: Array, places: Indices) -> None:
        """Copy each run into a contiguous array, starting at the row of that array which `places` gives."""
        if out.size:
            runs, filled = self._runs(firsts, lengths)
            self._table.read_runs(runs, as_uint8(out), places[filled] * self.spec.row_bytes)

    def read_end_to_end(self, firsts: Indices, lengths: Indices, allocate: Allocator = np.empty) -> Array:
        """Read runs into one array."""
        bounds = offsets_of(lengths)
        if len(firsts) and (firsts - bounds[:-1] == firsts[0]).all():  # such as a whole table, which needs no kernel
            return self.read(firsts.item(0), firsts.item(0) + bounds.item(-1), allocate)
        out = allocate((bounds.item(-1), *self.spec.shape), self.spec.dtype)
        self.read_into(firsts, lengths, out, bounds[:-1])
        return out

    def read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        """Read each run into an array of its own, so that keeping one does not keep the others."""
        if lengths.sum() * self.spec.row_bytes <= _SHORT_RUN_BYTES * len(firsts):
            joined = self.read_end_to_end(firsts, lengths)
            return [joined[start:stop].copy() for start, stop in pairwise(offsets_of(lengths).tolist())]
        # In the order of the files, so that each chunk is decoded once.
        arrays = {k: self.read(firsts.item(k), firsts.item(k) + lengths.item(k)) for k in np.argsort(firsts).tolist()}
        return [arrays[k] for k in range(len(firsts))]

    def read_boxes(self, firsts: Indices, shapes: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        """Fill each of `outs` with the box at a corner of an array that has some shape, and starts at some row.

        The values of that array follow one another in C order. In an array `of_tiles`, each row is one of its tiles.
        """
        if not len(firsts):
            return
        shards = np.minimum(self.shard_of(firsts), len(self.lengths) - 1)  # an empty array may lie behind the last
        chunks, rows = self._first_chunks[shards], firsts - self.starts[shards]
        if self._tile:
            tiles, itemsize = np.array(self._tile), self.spec.dtype.itemsize
            self._table.read_boxes(TiledBoxes(chunks + rows, shapes, tiles, corners, Targets.of(outs), itemsize))
        else:
            starts = (rows * self.spec.row_bytes).tolist()
            self._table.read_boxes(
                list(map(ChunkBox, chunks.tolist(), starts, shapes.tolist(), corners.tolist(), outs))
            )

    def ranges(self, firsts: Indices, lengths: Indices) -> ByteRanges:
        """Return the bytes of the files that hold these runs."""
        return self._table.ranges(self._runs(firsts, lengths)[0])

    def prefetch(self, firsts: Indices, lengths: Indices) -> None:
        """Have these runs fetched ahead, without waiting for them."""
        self.files.prefetch(self.ranges(firsts, lengths))

    def _runs(self, firsts: Indices, lengths: Indices) -> tuple[ChunkRuns, Array | slice]:
        """Return the runs that are not empty as bytes of chunks, and an index that picks them from all."""
        sizes = lengths * self.spec.row_bytes
        filled = slice(None) if sizes.all() else sizes > 0
        shards = self.shard_of(firsts[filled])
        starts = (firsts[filled] - self.starts[shards]) * self.spec.row_bytes
        return ChunkRuns(self._first_chunks[shards], starts, sizes[filled]), filled
