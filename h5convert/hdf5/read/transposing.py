"""Reads a sparse matrix across its compressed axis, in one pass over the source and in bounded memory.

The source is read in slabs. Each is sorted by the rows that we want, and set aside in a scratch file.
A block of those rows is then one run of each slab.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.format.sparse import SparseRows, index_dtype
from h5convert.hdf5.read.sparse_lines import cut_by_entries, row_numbers, stable_order
from h5convert.storage.scratch import Scratch


class _Slab(NamedTuple):
    """Where the three arrays of a slab begin in the scratch file."""

    entries: int
    rows: int
    columns: int
    values: int


def transposed(
    slabs: Iterable[SparseRows], shape: tuple[int, int], dtype: str, most_entries: int, folder: str | None
) -> Iterator[SparseRows]:
    """Blocks of the rows of a matrix of this shape, from consecutive blocks of its columns."""
    rows, columns = shape
    row_dtype = index_dtype(rows)
    column_dtype = index_dtype(columns)
    with Scratch(folder) as scratch:
        counts = np.zeros(rows, np.int64)
        stored = []
        first_column = 0
        for slab in slabs:
            order = stable_order(slab.indices, rows)
            slab_rows = slab.indices.astype(row_dtype)[order]
            slab_columns = (row_numbers(slab) + first_column).astype(column_dtype)[order]
            places = [scratch.append(each) for each in (slab_rows, slab_columns, slab.values[order])]
            stored.append(_Slab(len(order), *places))
            np.add.at(counts, slab_rows, 1)
            first_column += len(slab)

        offsets = offsets_of(counts)
        blocks = list(cut_by_entries(offsets, most_entries))
        edges = [0, *(last for _, last in blocks)]
        # For each slab, the entry at which each block begins.
        starts = np.empty((len(stored), len(edges)), np.int64)
        for number, each in enumerate(stored):
            starts[number] = np.searchsorted(scratch.read(each.rows, 0, each.entries, row_dtype), edges)

        for number, (first, last) in enumerate(blocks):
            begins = starts[:, number]
            ends = starts[:, number + 1]
            block_rows = _gather(scratch, [each.rows for each in stored], begins, ends, row_dtype.str)
            block_columns = _gather(scratch, [each.columns for each in stored], begins, ends, column_dtype.str)
            values = _gather(scratch, [each.values for each in stored], begins, ends, dtype)
            order = stable_order(block_rows, rows)
            yield SparseRows(offsets[first : last + 1] - offsets[first], block_columns[order], values[order], columns)


def _gather(scratch: Scratch, arrays: list[int], begins: Indices, ends: Indices, dtype: str) -> Array:
    """A run of each of these arrays in the scratch file, end to end."""
    targets = offsets_of(ends - begins).tolist()
    gathered = np.empty(targets[-1], dtype)
    for number in np.flatnonzero(ends > begins).tolist():
        scratch.read_into(arrays[number], int(begins[number]), gathered[targets[number] : targets[number + 1]])
    return gathered
