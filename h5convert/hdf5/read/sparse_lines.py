"""Reads a sparse matrix along its compressed axis, and checks every pointer and index on the way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import BadSource, Refused
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.model.catalog import Node
from h5convert.model.structures import SparseMatrix


class Lines(NamedTuple):
    """Consecutive lines of the compressed axis. Their indices are in range, but may be out of order or repeated."""

    first: int
    rows: SparseRows


def pointer_blocks(reader: Reader, node: Node, start: int, stop: int) -> Iterator[tuple[int, Indices]]:
    """These lines in blocks: the first line of each, and its pointers, which are one more than its lines."""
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
    """These lines, in blocks that have one line at least."""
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
    """Runs of lines that have at most this many entries, or are a single line."""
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
    """The row of each entry."""
    return np.repeat(np.arange(len(rows)), np.diff(rows.offsets))


def positions_in(wanted: range, indices: Array) -> tuple[Array, Indices]:
    """Which of these indices lie in a range, and the position in it of each that does."""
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
    """`places` has the new column of each, or -1."""
    moved = places[rows.indices]
    inside = moved >= 0
    return SparseRows(np.append(0, np.cumsum(inside))[rows.offsets], moved[inside], rows.values[inside], columns)


def stable_order(keys: Array, limit: int) -> Indices:
    """`np.argsort(keys, kind="stable")` for keys from 0 to below `limit`, and several times as fast."""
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
    """The same matrix with rising indices in each row. Entries in one place are added up, as scipy does."""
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
    """Whether each index is above the one before it in its row."""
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
