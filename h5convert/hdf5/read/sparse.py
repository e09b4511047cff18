"""Streams any crop of a sparse matrix as blocks of rows, along either axis, and checks every pointer and index.

A *line* is a row of a CSR matrix or a column of a CSC matrix: one index of its compressed axis.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import BadSource, Refused
from h5convert.format.sparse import SparseRows, index_dtype
from h5convert.hdf5.read.casts import cast_sparse
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.model.boxes import Piece, RowBox, as_slice
from h5convert.model.catalog import Node
from h5convert.model.structures import SparseMatrix
from h5convert.storage.scratch import Scratch

ENTRY_BYTES = 8  # as read: an index and a value
SORTED_ENTRY_BYTES = 24  # with the keys and the order of a sort. A block's budget is a quarter of the memory


def sparse_blocks(reader: Reader, node: Node, view: RowBox, dtype: str, scratch: str | None) -> Iterator[SparseRows]:
    """Yield all rows of a view of a sparse matrix in blocks, cast to `dtype`."""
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
    """Yield these lines of the compressed axis, cropped to the indices `across` of the other axis."""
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
    """Yield, in blocks, how many entries each row of a piece has before its columns are cropped."""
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


class Lines(NamedTuple):
    """Consecutive lines of the compressed axis. Their indices are in range, but may be out of order or repeated."""

    first: int
    rows: SparseRows


def pointer_blocks(reader: Reader, node: Node, start: int, stop: int) -> Iterator[tuple[int, Indices]]:
    """Yield the checked pointers of these lines in blocks, each with the number of its first line."""
    matrix = matrix_of(node)
    stored = matrix.data.shape[0]
    for first in range(start, stop, LIMITS.block_rows):
        last = min(first + LIMITS.block_rows, stop)
        pointers = reader.aside("pointers").read(matrix.pointers, (range(first, last + 1),)).astype(np.int64)
        wrong = (np.diff(pointers, prepend=0) < 0) | (pointers > stored)
        if first == 0:
            wrong[0] = pointers[0] != 0
        if wrong.any():
            at = int(wrong.argmax())
            fault = f"entry {first + at:,} is {pointers[at]:,}, but they must rise from 0 to at most {stored:,}"
            raise _damaged(matrix.pointers, fault)
        yield first, pointers


def read_lines(reader: Reader, node: Node, start: int, stop: int, most_entries: int) -> Iterator[Lines]:
    """Yield lines `start` to `stop` in blocks of at most `most_entries` entries, or of one line."""
    matrix = matrix_of(node)
    read = _stored_lines if matrix.picks[matrix.compressed] is None else _picked_lines
    blocks = read(reader, node, start, stop, most_entries)
    across = matrix.picks[1 - matrix.compressed]
    if across is None:
        return blocks
    places = np.full(matrix.stored_shape[1 - matrix.compressed], -1)
    places[across[across >= 0]] = np.flatnonzero(across >= 0)
    return (Lines(first, _in_other_columns(rows, places, len(across))) for first, rows in blocks)


def entries_in_picked_lines(reader: Reader, node: Node, picks: Indices) -> Indices:
    matrix = matrix_of(node)
    blocks = pointer_blocks(reader, node, 0, matrix.stored_shape[matrix.compressed])
    entries: Indices = np.concatenate([*(np.diff(pointers) for _, pointers in blocks), [0]])[picks]
    return entries


def _picked_lines(reader: Reader, node: Node, start: int, stop: int, most_entries: int) -> Iterator[Lines]:
    matrix = matrix_of(node)
    picks = np.asarray(matrix.picks[matrix.compressed])[start:stop]
    width = matrix.stored_shape[1 - matrix.compressed]
    empty = SparseRows(np.zeros(2, np.int64), np.empty(0, np.int32), np.empty(0, node.leaf.dtype), width)
    for first, last in cut_by_entries(offsets_of(entries_in_picked_lines(reader, node, picks)), most_entries):
        wanted = np.unique(picks[first:last][picks[first:last] >= 0])
        blocks = [empty]
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else ():
            blocks += [rows for _, rows in _stored_lines(reader, node, int(run[0]), int(run[-1]) + 1, most_entries)]
        yield Lines(start + first, SparseRows.end_to_end(blocks).take(wanted.searchsorted(picks[first:last], "right")))


def _stored_lines(reader: Reader, node: Node, start: int, stop: int, most_entries: int) -> Iterator[Lines]:
    matrix = matrix_of(node)
    width = matrix.stored_shape[1 - matrix.compressed]
    for origin, pointers in pointer_blocks(reader, node, start, stop):
        for first, last in cut_by_entries(pointers, most_entries):
            entries = (range(int(pointers[first]), int(pointers[last])),)
            indices = reader.aside("indices").read(matrix.indices, entries)
            if len(indices) and not 0 <= indices.min() <= indices.max() < width:
                at = int(((indices < 0) | (indices >= width)).argmax())
                fault = f"entry {entries[0][at]:,} is {indices[at]:,}, and that axis has the length {width:,}"
                raise _damaged(matrix.indices, fault)
            offsets = pointers[first : last + 1] - pointers[first]
            yield Lines(origin + first, SparseRows(offsets, indices, reader.read(matrix.data, entries), width))


def cut_by_entries(offsets: Indices, most_entries: int) -> Iterator[tuple[int, int]]:
    """Cut lines into runs that have at most this many entries, or are a single line.

    Yield each run's start and stop.
    """
    first = 0
    while first < len(offsets) - 1:
        fitting = int(np.searchsorted(offsets, offsets[first] + most_entries, "right")) - 1
        last = max(first + 1, fitting)
        yield first, last
        first = last


def matrix_of(node: Node) -> SparseMatrix:
    assert isinstance(node.structure, SparseMatrix)
    return node.structure


def _damaged(part: Node, fault: str) -> BadSource:
    return BadSource(part.file, part.path, f"the sparse matrix is damaged: {fault}. Write it again from its origin.")


def row_numbers(rows: SparseRows) -> Indices:
    """Return the row of each entry."""
    return np.repeat(np.arange(len(rows)), np.diff(rows.offsets))


def positions_in(wanted: range, indices: Array) -> tuple[Array, Indices]:
    """Return a mask of the indices that lie in a range, and the position in the range of each that does."""
    positions, off_step = np.divmod(indices.astype(np.int64) - wanted.start, wanted.step)
    inside = (off_step == 0) & (positions >= 0) & (positions < len(wanted))
    return inside, positions[inside]


def crop_columns(rows: SparseRows, columns: range) -> SparseRows:
    if columns == range(rows.columns):
        return rows
    inside, positions = positions_in(columns, rows.indices)
    kept_before = np.append(0, np.cumsum(inside))
    return SparseRows(kept_before[rows.offsets], positions, rows.values[inside], len(columns))


def _in_other_columns(rows: SparseRows, places: Indices, columns: int) -> SparseRows:
    """Move entries to other columns. `places` has the new column of each old one, or -1 to drop it."""
    moved = places[rows.indices]
    inside = moved >= 0
    return SparseRows(np.append(0, np.cumsum(inside))[rows.offsets], moved[inside], rows.values[inside], columns)


def stable_order(keys: Array, limit: int) -> Indices:
    """Return `np.argsort(keys, kind="stable")` for keys from 0 to below `limit`, several times as fast."""
    position_bits = len(keys).bit_length()
    if limit.bit_length() + position_bits > 63:
        return np.argsort(keys, kind="stable")
    # With its position in the low bits each key is unique, and numpy's vectorized sort of plain values will do.
    packed = keys.astype(np.int64)
    packed <<= position_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << position_bits) - 1
    return packed


def canonical(rows: SparseRows, node: Node) -> SparseRows:
    """Sort the entries of each row by column, and add up those in the same place, as scipy does."""
    if _rises(rows):
        return rows
    places = row_numbers(rows) * rows.columns + rows.indices.astype(np.int64)
    order = stable_order(places, len(rows) * rows.columns)
    rows = SparseRows(rows.offsets, rows.indices[order], rows.values[order], rows.columns)
    if _rises(rows):
        return rows
    firsts = np.flatnonzero(np.diff(places[order], prepend=-1))
    offsets = np.searchsorted(firsts, rows.offsets)
    return SparseRows(offsets, rows.indices[firsts], _sums(rows.values, firsts, node), rows.columns)


def _rises(rows: SparseRows) -> bool:
    """Return whether the indices rise strictly within each row."""
    is_fine = np.ones(len(rows.indices) + 1, bool)
    np.greater(rows.indices[1:], rows.indices[:-1], out=is_fine[1:-1])
    is_fine[rows.offsets] = True
    return bool(is_fine.all())


def _sums(values: Array, firsts: Indices, node: Node) -> Array:
    sums: Array = np.add.reduceat(values, firsts, dtype=values.dtype)
    if values.dtype.kind in "iu":
        rough = np.add.reduceat(values, firsts, dtype=np.float64)
        # A sum that has wrapped around is off by the whole range of its type, and rounding by far less.
        if (np.abs(rough - sums) > np.iinfo(values.dtype).max / 2).any():
            raise Refused(
                f"{node.place}: entries that share a place add up to more than {values.dtype.name} can hold. "
                "Write the matrix again in a wider dtype."
            )
    return sums


class _StoredSlab(NamedTuple):
    """Where the three arrays of a slab begin in the scratch file."""

    entries: int
    rows: int
    columns: int
    values: int


def transposed(
    slabs: Iterable[SparseRows], shape: tuple[int, int], dtype: str, most_entries: int, folder: str | None
) -> Iterator[SparseRows]:
    """Turn consecutive blocks of a matrix's columns into blocks of its rows, in one pass and in bounded memory.

    Each block of columns, a *slab*, is sorted by row and set aside in a scratch file. A block of rows is then one run
    of each slab.
    """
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
            stored.append(_StoredSlab(len(order), *places))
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
    """Read one run of each of these arrays in the scratch file, and return them end to end."""
    targets = offsets_of(ends - begins).tolist()
    gathered = np.empty(targets[-1], dtype)
    for number in np.flatnonzero(ends > begins).tolist():
        scratch.read_into(arrays[number], int(begins[number]), gathered[targets[number] : targets[number + 1]])
    return gathered
