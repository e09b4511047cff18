"""Reads rows of one column, whichever shards they lie in."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.format.arrays import open_array
from h5convert.format.base import ByteRanges, ShardFile
from h5convert.format.columns import Encoding
from h5convert.format.manifest import Column
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.decoded import Decoder, same_shapes
from h5convert.format.read.files import Files
from h5convert.format.read.images import ImageDecoder, LinkedFiles
from h5convert.format.read.linked import Linked, LinkedDecoder
from h5convert.format.read.packed import PackedColumn, padded_batches
from h5convert.format.read.tiles import TileDecoder
from h5convert.format.sparse import SparseRows


class ColumnReader:
    """Rows of one shape come as one array, sparse ones too, and others as a list. Callers check that they exist."""

    def __init__(
        self,
        encoding: Encoding,
        shard_rows: Sequence[int],
        shards: Sequence[Mapping[str, ShardFile]],
        files: Files,
        linked: Linked | None = None,
    ) -> None:
        """`shards` has each one's files, by part."""
        self.encoding = encoding
        self._parts = {
            part: open_array(spec, [shard[part] for shard in shards], files) for part, spec in encoding.parts.items()
        }
        self._shard_rows = shard_rows
        self._linked = LinkedDecoder(encoding.as_numbers, linked) if linked else None
        self._decoder: Decoder | None = self._linked if encoding.element == "number" else None
        if encoding.image:
            self._decoder = ImageDecoder(encoding, shard_rows, self._parts, self._elements)
        elif encoding.tile:
            self._decoder = TileDecoder(encoding, shard_rows, self._parts)

    @staticmethod
    def of(column: Column, location: str, files: Files, linked: Linked | None = None) -> "ColumnReader":
        shards = [column.shard_files(location, number) for number in range(len(column.shards))]
        return ColumnReader(column.encoding, [shard["rows"] for shard in column.shards], shards, files, linked)

    @cached_property
    def _values(self) -> ChunkReader:
        return self._parts["values"]

    @cached_property
    def _packed(self) -> PackedColumn:
        return PackedColumn(self.encoding.undecoded, self._shard_rows, self._parts)

    @cached_property
    def _elements(self) -> PackedColumn | LinkedFiles:
        """What gives the rows as they are stored, one by one."""
        return LinkedFiles(self._linked, self._parts["sizes"]) if self._linked else self._packed

    def read(self, start: int, stop: int) -> Array | list[Any]:
        """The rows from `start` to `stop`."""
        if self.encoding.dense:
            return self._values.read(start, stop)
        return self.take(np.arange(start, stop))

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        """These rows, in this order. Sparse rows are made dense."""
        if self.encoding.dense:
            return self._values.take(rows, allocate)
        if self.encoding.sparse:
            return self._packed.take_sparse(rows).to_dense(allocate)
        if self._decoder is None:
            return self._elements.take(rows)
        if not self.encoding.uniform:
            return self.take_boxes(rows, np.empty((len(rows), 0), np.int64), (), allocate)
        out = allocate((len(rows), *self.encoding.fixed_shape), np.dtype(self.encoding.dtype))
        self._decoder.fill_whole(rows, out)
        return out

    def take_sparse(self, rows: Indices) -> SparseRows:
        """These rows of a sparse column, as they are stored."""
        return self._packed.take_sparse(rows)

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator = np.empty
    ) -> list[tuple[Array, Indices]]:
        """Batches of these rows of a ragged column, padded with `value` at the end of each axis; with their shapes."""
        if not self._decoder:
            return self._packed.take_padded(rows, batch_size, value, allocate)
        shapes = self.shapes(rows)
        padded = padded_batches(shapes, batch_size, value, np.dtype(self.encoding.dtype), allocate)
        self._decoder.fill(rows, np.zeros_like(shapes), padded.rows())
        return padded.batches

    def take_boxes(
        self, rows: Indices, corners: Indices, box: Sequence[int], allocate: Allocator = np.empty
    ) -> Array | list[Array]:
        """A box from the last axes of each row, where a row is one array. `corners` has the first index of each.

        The axes before those come whole. If one of them varies between rows, the boxes come as a list.
        """
        firsts = rows
        if self.encoding.ragged and not self._decoder:
            runs, shapes = self._packed.locate(rows)
            firsts = runs.firsts
        else:
            shapes = self.shapes(rows)
        whole_axes = shapes.shape[1] - len(box)
        if (corners < 0).any() or (corners + box > shapes[:, whole_axes:]).any():
            raise IndexError(f"a box of {tuple(box)} reaches outside its row")
        if self.encoding.sparse:
            return self.take_sparse(rows).cut(corners[:, 0], box[0]).to_dense(allocate)

        dtype = np.dtype(self.encoding.dtype)
        result: Array | list[Array]
        if None in self.encoding.shape[:whole_axes]:
            result = [np.empty((*whole, *box), dtype) for whole in shapes[:, :whole_axes].tolist()]
        else:
            result = allocate((len(rows), *self.encoding.fixed_shape[:whole_axes], *box), dtype)
        if self._decoder:
            self._decoder.fill(rows, np.hstack([np.zeros_like(shapes[:, :whole_axes]), corners]), result)
            return result
        filled = np.flatnonzero(shapes.all(axis=1))  # an empty row lies in no shard
        outs = [result[place] for place in filled.tolist()]
        self._values.read_boxes(firsts[filled], shapes[filled], corners[filled], outs)
        return result

    def take_slab(self, row: int, slab: Sequence[slice]) -> Array:
        """One box of one row, on all its axes."""
        corner = np.array([[along.start for along in slab]], np.int64).reshape(1, -1 if slab else 0)
        return np.asarray(self.take_boxes(np.array([row]), corner, [along.stop - along.start for along in slab])[0])

    def shapes(self, rows: Indices) -> Indices:
        """A row with the shape of each of these rows, from the index alone. That of one text is its length in bytes."""
        if self.encoding.uniform or self.encoding.sparse:
            return same_shapes(self.encoding.fixed_shape, len(rows))
        return (self._decoder or self._elements).shapes(rows)

    def lengths(self, rows: Indices) -> Indices:
        """The length of each row on the first axis that varies; or on the first axis, if none does."""
        shapes = self.shapes(rows)
        if not shapes.shape[1]:
            raise ValueError("a single number has no length")
        axis = self.encoding.shape.index(None) if None in self.encoding.shape else 0
        return np.ascontiguousarray(shapes[:, axis])

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        """The bytes of the shard files that hold these rows. To find them may read offsets and indexes."""
        if self.encoding.dense:
            return self._values.ranges(rows, np.ones_like(rows))
        return (self._decoder or self._elements).ranges(rows)

    def verify(self) -> None:
        """Raise unless every shard has its checksum. The first call reads them all, so this is for small columns."""
        for array in self._parts.values():
            for number in range(len(array.shards)):
                array.verify(number)
