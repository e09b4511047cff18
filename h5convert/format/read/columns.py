"""Reads rows of one column, whichever shards they lie in."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.format.arrays import open_array
from h5convert.format.base import ByteRanges, ShardFile
from h5convert.format.manifest import Column
from h5convert.format.read.files import Files
from h5convert.format.read.packed import PackedColumn
from h5convert.format.sparse import SparseRows


class ColumnReader:
    """Rows of a dense or sparse column come as one array, all others as a list. Callers check that the rows exist."""

    def __init__(self, column: Column, location: str, files: Files) -> None:
        self.column = column
        self._encoding = column.encoding
        self._parts = {
            part: open_array(spec, _shard_files(column, location, part), files)
            for part, spec in column.encoding.parts.items()
        }
        self._values = self._parts["values"]
        self._packed = PackedColumn(column.encoding, [shard["rows"] for shard in column.shards], self._parts)

    def read(self, start: int, stop: int) -> Array | list[Any]:
        """The rows from `start` to `stop`."""
        if self._encoding.dense:
            return self._values.read(start, stop)
        return self.take(np.arange(start, stop))

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        """These rows, in this order. Sparse rows are made dense."""
        if self._encoding.dense:
            return self._values.take(rows, allocate)
        if self._encoding.sparse:
            return self._packed.take_sparse(rows).to_dense(allocate)
        return self._packed.take(rows)

    def take_sparse(self, rows: Indices) -> SparseRows:
        """These rows of a sparse column, as they are stored."""
        return self._packed.take_sparse(rows)

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator = np.empty
    ) -> list[tuple[Array, Indices]]:
        """Batches of these rows of a ragged column, padded with `value` at the end of each axis; with their shapes."""
        return self._packed.take_padded(rows, batch_size, value, allocate)

    def take_boxes(
        self, rows: Indices, corners: Indices, box: Sequence[int], allocate: Allocator = np.empty
    ) -> Array | list[Array]:
        """A box from the last axes of each row, where a row is one array. `corners` has the first index of each.

        The axes before those come whole. If one of them varies between rows, the boxes come as a list.
        """
        if self._encoding.ragged:
            runs, shapes = self._packed.locate(rows)
            firsts = runs.firsts
        else:
            shapes = self.shapes(rows)
            firsts = rows
        whole_axes = shapes.shape[1] - len(box)
        if (corners < 0).any() or (corners + box > shapes[:, whole_axes:]).any():
            raise IndexError(f"a box of {tuple(box)} reaches outside its row of {self.column.folder!r}")
        if self._encoding.sparse:
            return self.take_sparse(rows).cut(corners[:, 0], box[0]).to_dense(allocate)

        dtype = self._values.spec.dtype
        result: Array | list[Array]
        if None in self._encoding.shape[:whole_axes]:
            result = [np.empty((*whole, *box), dtype) for whole in shapes[:, :whole_axes].tolist()]
        else:
            result = allocate((len(rows), *self._encoding.fixed_shape[:whole_axes], *box), dtype)
        filled = np.flatnonzero(shapes.all(axis=1))  # an empty row lies in no shard
        outs = [result[place] for place in filled.tolist()]
        self._values.read_boxes(firsts[filled], shapes[filled], corners[filled], outs)
        return result

    def shapes(self, rows: Indices) -> Indices:
        """A row with the shape of each of these rows, from the index alone. That of one text is its length in bytes."""
        if self._encoding.dense or self._encoding.sparse:
            return np.tile(np.array(self._encoding.fixed_shape, np.int64), (len(rows), 1))
        return self._packed.shapes(rows)

    def lengths(self, rows: Indices) -> Indices:
        """The length of each row on the first axis that varies; or on the first axis, if none does."""
        shapes = self.shapes(rows)
        if not shapes.shape[1]:
            raise ValueError("a single number has no length")
        axis = self._encoding.shape.index(None) if None in self._encoding.shape else 0
        return np.ascontiguousarray(shapes[:, axis])

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        """The bytes of the shard files that hold these rows. To find them may read offsets and indexes."""
        if self._encoding.dense:
            return self._values.ranges(rows, np.ones_like(rows))
        return self._packed.ranges(rows)

    def verify(self) -> None:
        """Raise unless every shard has its checksum. The first call reads them all, so this is for small columns."""
        for array in self._parts.values():
            for number in range(len(array.shards)):
                array.verify(number)


def _shard_files(column: Column, location: str, part: str) -> list[ShardFile]:
    files = []
    for number, shard in enumerate(column.shards):
        record = shard["files"][part]
        path = f"{location.rstrip('/')}/{column.path(part, number)}"
        files.append(ShardFile(path, record["rows"], record["bytes"], record["xxh3"]))
    return files
