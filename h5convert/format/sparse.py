"""Rows of a sparse matrix in memory: what the sources give, the shard writer takes, and the reader makes dense."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.format.runs import expand, offsets_of

# A batch is cleared and filled a few rows at a time, so that those rows stay in the CPU's cache between the two steps.
DENSE_BLOCK_BYTES = 1 << 19


def index_dtype(columns: int) -> np.dtype[Any]:
    """The narrowest stored type that can number this many columns."""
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
        """A slice of the rows. Consecutive rows share their values with the original."""
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        offsets = self.offsets[start : max(start, stop) + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        return SparseRows(offsets - offsets[0], self.indices[entries], self.values[entries], self.columns)

    def take(self, rows: Indices) -> "SparseRows":
        """A copy of these rows, in this order."""
        firsts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - firsts
        entries = expand(firsts, lengths)
        return SparseRows(offsets_of(lengths), self.indices[entries], self.values[entries], self.columns)

    def to_dense(self, allocate: Allocator = np.empty) -> Array:
        """An array of `shape`, with zeros where nothing is stored."""
        dense = allocate(self.shape, self.dtype)
        if not dense.size:
            return dense
        step = max(1, DENSE_BLOCK_BYTES // (self.columns * self.dtype.itemsize))
        row_origins = np.arange(step) * self.columns
        lengths = np.diff(self.offsets)
        offsets = self.offsets.tolist()
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            entries = slice(offsets[start], offsets[stop])
            places = row_origins[: stop - start].repeat(lengths[start:stop])
            np.add(places, self.indices[entries], out=places, casting="unsafe")
            block = dense[start:stop].reshape(-1)
            block.view(np.uint8).fill(0)  # as bytes, it is a memset
            block[places] = self.values[entries]
        return dense
