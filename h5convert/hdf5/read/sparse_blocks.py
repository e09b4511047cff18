"""Streams any crop of a sparse matrix as blocks of sparse rows, along either axis."""

from collections.abc import Iterator

import numpy as np

from h5convert.common.memory import Indices
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.casts import cast_sparse
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.read.sparse_lines import (
    canonical,
    crop_columns,
    entries_in_picked_lines,
    matrix_of,
    pointer_blocks,
    read_lines,
)
from h5convert.hdf5.read.transposing import transposed
from h5convert.limits import LIMITS
from h5convert.model.boxes import Piece, RowBox, as_slice
from h5convert.model.catalog import Node

ENTRY_BYTES = 8  # as read: an index and a value
SORTED_ENTRY_BYTES = 24  # with the keys and the order of a sort. A block's budget is a quarter of the memory


def sparse_blocks(reader: Reader, node: Node, view: RowBox, dtype: str, scratch: str | None) -> Iterator[SparseRows]:
    """All rows of a view, cast to `dtype`."""
    assert view.axis is not None
    rows = view.box[view.axis]
    columns = view.box[1 - view.axis]
    if view.axis == matrix_of(node).compressed:
        blocks = _along(reader, node, rows, columns, max(1, reader.best_block // ENTRY_BYTES))
    else:
        most_entries = max(1, reader.largest_block // SORTED_ENTRY_BYTES)
        slabs = _along(reader, node, columns, rows, most_entries)
        blocks = transposed(slabs, (len(rows), len(columns)), node.leaf.dtype, most_entries, scratch)
    done = 0
    for block in blocks:
        yield cast_sparse(canonical(block, node), dtype, node, rows[done:])
        done += len(block)


def _along(reader: Reader, node: Node, lines: range, across: range, most_entries: int) -> Iterator[SparseRows]:
    """These lines of the compressed axis, cropped to these indices of the other."""
    if not lines:
        return
    if lines.step > 0:
        for first, block in read_lines(reader, node, lines[0], lines[-1] + 1, most_entries):
            wanted = block[(lines[0] - first) % lines.step :: lines.step]
            if len(wanted):
                yield crop_columns(wanted, across)
        return
    for start in range(0, len(lines), LIMITS.backward_lines):
        forward = lines[start : start + LIMITS.backward_lines][::-1]
        for block in reversed(list(_along(reader, node, forward, across, most_entries))):
            yield block[::-1]


def entries_in_rows(reader: Reader, piece: Piece) -> Iterator[Indices]:
    """For rising rows along the compressed axis: how many entries each has before its columns are cropped."""
    node, view, _ = piece
    matrix = matrix_of(node)
    lines = view.box[matrix.compressed]
    picks = matrix.picks[matrix.compressed]
    if picks is not None:
        yield entries_in_picked_lines(reader, node, picks[as_slice(lines)])
        return
    for first, pointers in pointer_blocks(reader, node, lines[0], lines[-1] + 1):
        counts = np.diff(pointers)[(lines[0] - first) % lines.step :: lines.step]
        if len(counts):
            yield counts
