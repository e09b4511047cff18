"""Streams a piece as blocks of rows. Whatever is converted or compared passes through here."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.runs import offsets_of
from h5convert.format.kinds.base import Block
from h5convert.format.kinds.tiles import LargeRow, Slab
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.casts import cast
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.read.sparse import cut_by_entries, sparse_blocks
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, Piece, RowBox, as_slice, cells, on_grid, with_axis
from h5convert.model.catalog import Node
from h5convert.model.structures import Entries, Runs, SparseMatrix, Sparsified, episodes_of, uneven_entries
from h5convert.storage.scratch import Scratch

_PYTHON_OBJECT = 120  # the bytes that a string or an array costs beyond its values


def blocks(
    reader: Reader, piece: Piece, dtype: str, start: int = 0, stop: int | None = None, scratch: str | None = None
) -> Iterator[Block]:
    """Yield rows `start` to `stop` of a piece in blocks, cast to `dtype`.

    What does not fit in memory passes through `scratch`.
    """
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
    """Yield the blocks of a piece that is not sparse, as `blocks` does."""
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
    """Return blocks that hold one `LargeRow` each, which is read in slabs. Return None if these rows fit in memory."""
    node, view, _ = piece
    most_bytes = min(reader.largest_block, LIMITS.whole_row_bytes)
    views: Iterable[RowBox]
    if runs := episodes_of(node):
        if runs.is_fold and runs.axis:
            return None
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
    """Return the bytes that one index of the sample axis takes in memory."""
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
    """Yield rows that are each an array of their own. They are stacked if all rows of the node have one shape."""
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
    """Read some runs of rows, such as episodes, with one read for those that touch.

    The rows between the others are not read, so their values need not fit the cast.
    """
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
        if runs.is_fold:
            values, leading = np.moveaxis(values, axis, 0), ()
        cuts = map(slice, *(touching - origin).T.tolist())
        rows += [values[(*leading, cut)] for cut in cuts] if leading else [values[cut] for cut in cuts]
    return rows


Tile = tuple[slice, ...]
"""A part of a band, as one slice for each axis."""


class Band(NamedTuple):
    """Consecutive indices of one axis of a box, with all of its other axes."""

    box: Box
    values: Array


def bands(reader: Reader, node: Node, box: Box, axis: int, cost: int, scratch: str | None) -> Iterator[Band]:
    """Read a box in bands along one axis, cut at the source's chunks so that each chunk is decoded once.

    `cost` is the memory that one index of that axis takes. A band that does not fit passes through a file in `scratch`.
    """
    indices = box[axis]
    chunks = node.placement.chunks
    chunk = chunks[axis] if axis < len(chunks) and node.leaf.width else 1
    # Across the grain of a contiguous dataset every band is another pass over it, so few are best.
    is_across = not chunks and cells(box[:axis]) > 1
    size = reader.largest_block if is_across else reader.best_block
    whole_chunks = max(1, size // cost * abs(indices.step) // chunk)
    most_rows = max(1, reader.largest_block // cost)
    for first, last in on_grid(indices, whole_chunks * chunk):
        band = with_axis(box, axis, indices[first:last])
        tiles = _tiles(node, band, axis, reader.largest_block) if last - first > 2 * most_rows else []
        if len(tiles) > 1:
            yield from _through_scratch(reader, node, band, axis, tiles, most_rows, scratch)
        else:
            yield Band(band, reader.read(node, band))


def _tiles(node: Node, band: Box, axis: int, size: int) -> list[Tile]:
    """Cut a band across its other axes into groups of whole chunks, each of about `size` bytes."""
    chunks = node.placement.chunks
    steps = [*chunks, *node.shape[len(chunks) :]]
    room = max(1, size // max(1, math.prod(chunks) * node.placement.itemsize))  # in chunks
    for other in reversed(range(len(chunks))):
        if other != axis:
            taken = max(1, min(room, math.ceil(node.shape[other] / chunks[other])))
            steps[other] *= taken
            room //= taken
    cuts = [[slice(*cut) for cut in on_grid(indices, step)] for indices, step in zip(band, steps, strict=True)]
    cuts[axis] = [slice(None)]
    return list(itertools.product(*cuts))


class _StoredTile(NamedTuple):
    """A tile in the scratch file, with the sample axis first."""

    offset: int
    row_shape: tuple[int, ...]
    target: Tile  # its place in a block of rows


def _through_scratch(
    reader: Reader, node: Node, band: Box, axis: int, tiles: list[Tile], most_rows: int, folder: str | None
) -> Iterator[Band]:
    """Decode a band that is too large for memory tile by tile, and then gather its rows from the tiles."""
    with Scratch(folder) as scratch:
        stored = []
        for tile in tiles:
            values = reader.read(node, tuple(indices[cut] for indices, cut in zip(band, tile, strict=True)))
            values = np.moveaxis(values, axis, 0)
            target = (slice(None), *tile[:axis], *tile[axis + 1 :])
            stored.append(_StoredTile(scratch.append(values), values.shape[1:], target))
            dtype = values.dtype
            del values  # so that its memory serves the next
        row_shape = tuple(map(len, band[:axis] + band[axis + 1 :]))
        for first in range(0, len(band[axis]), most_rows):
            indices = band[axis][first : first + most_rows]
            block = np.empty((len(indices), *row_shape), dtype)
            for each in stored:
                row = math.prod(each.row_shape)
                flat = scratch.read(each.offset, first * row, (first + len(indices)) * row, dtype)
                block[each.target] = flat.reshape(-1, *each.row_shape)
            yield Band(with_axis(band, axis, indices), np.moveaxis(block, 0, axis))
            del block
