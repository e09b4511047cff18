"""Rows of a sparse matrix in memory, in CSR form. Sources, the writer and the reader all use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, as_uint8
from h5convert.common.runs import expand, offsets_of
from h5convert.format.pieces import kernel


def index_dtype(columns: int) -> np.dtype[Any]:
    """Return the narrowest stored integer type that can number this many columns."""
    if columns <= 2**16:
        return np.dtype("<u2")
    if columns <= 2**31:
        return np.dtype("<i4")
    return np.dtype("<i8")


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed sparse rows. Row r has `values[offsets[r]:offsets[r + 1]]`, in the columns that `indices` has there.

    `offsets` starts at 0. Within a row the indices may come in any order, but none comes twice.
    """

    offsets: Indices
    indices: Array
    values: Array
    columns: int
    is_sorted: bool = False  # whether the indices are known to ascend within each row

    @staticmethod
    def of_dense(matrix: Array) -> "SparseRows":
        rows, columns = np.nonzero(matrix)
        return SparseRows(
            rows.searchsorted(np.arange(len(matrix) + 1)), columns, matrix[rows, columns], matrix.shape[1]
        )

    @staticmethod
    def end_to_end(blocks: Sequence["SparseRows"]) -> "SparseRows":
        offsets = offsets_of(np.concatenate([np.diff(block.offsets) for block in blocks]))
        indices = np.concatenate([block.indices for block in blocks])
        return SparseRows(offsets, indices, np.concatenate([block.values for block in blocks]), blocks[0].columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.indices.nbytes + self.values.nbytes

    def __getitem__(self, rows: slice) -> "SparseRows":
        """Return a slice of the rows. Consecutive rows share their memory with the original."""
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        offsets = self.offsets[start : max(start, stop) + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        return SparseRows(offsets - offsets[0], self.indices[entries], self.values[entries], self.columns)

    def take(self, rows: Indices) -> "SparseRows":
        """Return a copy of these rows, in this order."""
        firsts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - firsts
        entries = expand(firsts, lengths)
        return SparseRows(offsets_of(lengths), self.indices[entries], self.values[entries], self.columns)

    def cut(self, first_columns: Indices, columns: int) -> "SparseRows":
        """Return `columns` consecutive columns of each row, starting at a first column of its own."""
        indices = self.indices - first_columns.repeat(np.diff(self.offsets))
        inside = (indices >= 0) & (indices < columns)
        offsets = offsets_of(inside.astype(np.int64))[self.offsets]
        return SparseRows(offsets, indices[inside], self.values[inside], columns)

    def to_dense(self, allocate: Allocator = np.empty) -> Array:
        """Return the rows as a dense array, with zeros where nothing is stored. Their indices must have been
        checked.
        """
        dense = allocate(self.shape, self.dtype)
        if dense.size:
            indices, values = ((as_uint8(each), each.itemsize) for each in (self.indices, self.values))
            kernel().scatter_rows(self.offsets, *indices, *values, as_uint8(dense))
        return dense

    def dense_row(self, row: int) -> Array:
        """Return one row as a dense vector. The converter uses this, since it does without the kernel."""
        dense, entries = np.zeros(self.columns, self.dtype), slice(*self.offsets[row : row + 2])
        dense[self.indices[entries]] = self.values[entries]
        return dense
