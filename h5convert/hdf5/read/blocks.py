"""Streams a piece as blocks of rows. Whatever is converted or compared passes through here."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.runs import offsets_of
from h5convert.format.kinds.base import Block
from h5convert.format.kinds.tiles import LargeRow, Slab
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.bands import bands
from h5convert.hdf5.read.casts import cast
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.read.sparse_blocks import sparse_blocks
from h5convert.hdf5.read.sparse_lines import cut_by_entries
from h5convert.limits import LIMITS
from h5convert.model.boxes import Piece, RowBox, as_slice
from h5convert.model.catalog import Node
from h5convert.model.structures import Entries, Runs, SparseMatrix, Sparsified, episodes_of, uneven_entries

_PYTHON_OBJECT = 120  # the bytes that a string or an array costs beyond its values


def blocks(
    reader: Reader, piece: Piece, dtype: str, start: int = 0, stop: int | None = None, scratch: str | None = None
) -> Iterator[Block]:
    """Rows `start` to `stop` of a piece, cast to `dtype`. What memory cannot hold passes through `scratch`."""
    if isinstance(piece.node.structure, Sparsified):
        dense = Piece(piece.node.structure.dense, piece.view)
        return map(SparseRows.of_dense, array_blocks(reader, dense, dtype, start, stop, scratch))
    if not isinstance(piece.node.structure, SparseMatrix):
        return array_blocks(reader, piece, dtype, start, stop, scratch)
    view = piece.view.cut(start, piece.view.rows if stop is None else stop)
    return sparse_blocks(reader, piece.node, view, dtype, scratch)


def array_blocks(
    reader: Reader, piece: Piece, dtype: str, start: int = 0, stop: int | None = None, scratch: str | None = None
) -> Iterator[Array]:
    """`blocks`, for a piece that is not sparse."""
    node, view, _ = piece
    if view.axis is None:
        yield cast(reader.read(node, view.box), dtype, node, view.box, 0).reshape(1, *view.shape)
        return
    if stop is None:
        stop = view.rows
    if start >= stop:
        return
    if entries := uneven_entries(node):
        yield from _entry_blocks(reader, node, entries, view.box[0][start:stop], dtype)
        return
    # An index of the axis may give several rows, so the first and the last may give more than are wanted.
    box = view.cut(start // view.fold, -(-stop // view.fold)).box
    row = start - start % view.fold
    for part, values in bands(reader, node, box, view.axis, _cost(piece, dtype), scratch):
        values = cast(values, dtype, node, part, view.axis)
        if view.axis:
            values = np.moveaxis(values, view.axis, 0)
        rows = len(part[view.axis]) * view.fold
        block = values.reshape(rows, *view.shape)
        yield block[max(start - row, 0) : stop - row]
        row += rows
        del values, block  # so that their memory serves the next


def large_rows(reader: Reader, piece: Piece, dtype: str, start: int, stop: int) -> Iterator[Array] | None:
    """Blocks of one `LargeRow` each, if these rows of numbers are too large to be read whole."""
    node, view, _ = piece
    most_bytes = min(reader.largest_block, LIMITS.whole_row_bytes)
    views: Iterable[RowBox]
    if runs := episodes_of(node):
        bounds = runs.bounds[as_slice(view.box[0][start:stop])].tolist()
        node, views = runs.values, [runs.cropped.part(runs.axis, *each).whole() for each in bounds]
        largest = max((math.prod(each.shape) for each in views), default=0)
    elif node.entry_shape or view.fold > 1:
        return None
    else:
        views = (view if view.axis is None else view.cut(row, row + 1) for row in range(start, stop))
        largest = math.prod(view.shape)
    element_bytes = _element_cost(node, dtype)
    if largest * element_bytes <= most_bytes:
        return None
    slab_bytes = most_bytes * np.dtype(dtype).itemsize // element_bytes
    read = functools.partial(_read_slab, reader, node, dtype)
    return (objects([LargeRow(each.shape, functools.partial(read, each), slab_bytes)]) for each in views)


def _read_slab(reader: Reader, node: Node, dtype: str, row: RowBox, slab: Slab) -> Array:
    box = row.part_of_row(slab)
    values = cast(reader.read(node, box), dtype, node, box, row.axis or 0)
    return values.reshape([along.stop - along.start for along in slab])


def _cost(piece: Piece, dtype: str) -> int:
    """The bytes that one index of the sample axis takes in memory."""
    node, view, measured = piece
    elements = math.prod(view.shape) * view.fold
    if measured is None:
        return max(1, elements * _element_cost(node, dtype))
    return max(1, measured * view.fold // view.rows + elements * _PYTHON_OBJECT)


def _element_cost(node: Node, dtype: str) -> int:
    if node.leaf.element != "number":
        return (node.leaf.width or node.width) + _PYTHON_OBJECT
    record = node.placement.itemsize // max(1, math.prod(node.leaf.shape))  # a compound is decoded whole
    return max(record, node.leaf.width, np.dtype(dtype).itemsize)


def _entry_blocks(reader: Reader, node: Node, entries: Entries, indices: range, dtype: str) -> Iterator[Array]:
    """Rows that are arrays of their own. If all of a node's have one shape, they come stacked."""
    holder = entries.values if isinstance(entries, Runs) else node
    costs = entries.sizes(indices) * _element_cost(holder, dtype) + _PYTHON_OBJECT
    for first, last in cut_by_entries(offsets_of(costs), reader.best_block):
        box = (indices[first:last],)
        if isinstance(entries, Runs):
            rows = _read_runs(reader, entries, box[0], dtype)
        else:
            rows = cast(reader.read(node, box), dtype, node, box, 0).tolist()
        yield objects(rows) if None in node.entry_shape else np.stack(rows)


def _read_runs(reader: Reader, runs: Runs, indices: range, dtype: str) -> list[Array]:
    """Runs that touch are read as one. What lies between the others is not read, and so need not fit a cast."""
    bounds = runs.bounds[as_slice(indices)]
    gaps = np.flatnonzero(bounds[1:, 0] != bounds[:-1, 1]) + 1
    axis = runs.axis - 1 if runs.cropped.is_whole else runs.axis
    leading = (slice(None),) * axis
    rows = []
    for touching in np.split(bounds, gaps):
        origin = int(touching[0, 0])
        part = runs.cropped.part(runs.axis, origin, int(touching[-1, 1]))
        values = reader.read(runs.values, part.box)
        values = cast(values, dtype, runs.values, part.box, part.axes[runs.axis] or 0).reshape(part.whole().shape)
        cuts = map(slice, *(touching - origin).T.tolist())
        rows += [values[(*leading, cut)] for cut in cuts] if leading else [values[cut] for cut in cuts]
    return rows
