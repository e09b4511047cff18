"""Cuts runs and boxes into pieces, each of which lies in one chunk."""

import numpy as np

from h5convert.common.memory import Indices
from h5convert.format.kernel.native import Cube, Vector, compiled, entry, int64


@compiled
def _touched_tiles(boxes: Indices, box: int) -> int:
    count = 1
    for axis in range(boxes.shape[2]):
        tile, corner, length = boxes[1, box, axis], boxes[2, box, axis], boxes[3, box, axis]
        count *= (corner + length - 1) // tile - corner // tile + 1 if length else 0
    return count


@compiled
def _as_pieces(table: Indices, rank: int) -> Indices:
    """Put a flat table of pieces, as `Pieces.of_table` takes it, into the order of their chunks."""
    count = len(table) // (4 + 3 * rank)
    order = _in_order_of_chunks(table[:count])
    ordered = np.empty(len(table), np.int64)
    for k in range(count):
        for member in range(4):
            ordered[member * count + k] = table[member * count + order[k]]
        for number in range(3 * rank):
            ordered[4 * count + 3 * rank * k + number] = table[4 * count + 3 * rank * order[k] + number]
    return ordered


@compiled
def _in_order_of_chunks(chunks: Indices) -> Indices:
    """Return an order in which the pieces of each chunk follow each other, so that it is decoded once.

    The chunks keep the order of their first pieces. Sorted, threads with the same chunks would decode them in lockstep.
    """
    count = len(chunks)
    slots = 2 * count + 1
    work = np.empty(slots + 2 * count, np.int64)  # a hash table of the latest piece of each chunk, and two lists
    latest, following, is_first = work[:slots], work[slots : slots + count], work[slots + count :]
    for slot in range(slots):
        latest[slot] = -1
    for k in range(count):
        slot = hashed(chunks[k], slots)
        while latest[slot] >= 0 and chunks[latest[slot]] != chunks[k]:
            slot = slot + 1 if slot + 1 < slots else 0
        following[k], is_first[k] = -1, latest[slot] < 0
        if latest[slot] >= 0:
            following[latest[slot]] = k
        latest[slot] = k
    order, done = np.empty(count, np.int64), 0
    for first in range(count):
        k = first if is_first[first] else -1
        while k >= 0:
            order[done], done, k = k, done + 1, following[k]
    return order


@compiled
def hashed(key: int, slots: int) -> int:
    """Return the slot of a key in a hash table."""
    return (key * 0x1E3779B97F4A7C15 >> 33 & 0x7FFFFFFF) * slots >> 31


@entry
def cut_runs(chunks: Vector, starts: Vector, sizes: Vector, targets: Vector, chunk_bytes: int) -> Indices:
    """Cut runs where chunks of this size meet, or nowhere if it is 0. Return the table of their pieces."""
    step = chunk_bytes or 1 << 62
    count = 0
    for run in range(len(chunks)):
        count += (starts[run] + sizes[run] - 1) // step - starts[run] // step + 1
    table, k = np.empty(4 * count, np.int64), 0
    for run in range(len(chunks)):
        start, stop = starts[run], starts[run] + sizes[run]
        for skipped in range(start // step, (stop - 1) // step + 1):
            first = max(start, skipped * step)
            table[k], table[count + k] = chunks[run] + skipped, first - skipped * step
            table[2 * count + k], table[3 * count + k] = (
                min(stop, (skipped + 1) * step) - first,
                targets[run] + first - start,
            )
            k += 1
    return _as_pieces(table, int64(0))


@entry
def cut_boxes(first_chunks: Vector, targets: Vector, boxes: Cube, itemsize: int) -> Indices:
    """Cut boxes where their tiles meet, and return the table of their pieces.

    `boxes` has five tables, with a row for each box: the shape of the array and of a tile, the corner and the shape of
    the box, and the strides of its target.
    """
    rank, count = boxes.shape[2], 0
    for box in range(len(targets)):
        count += _touched_tiles(boxes, box)
    table, k = np.empty((4 + 3 * rank) * count, np.int64), 0
    for box in range(len(targets)):
        for piece in range(_touched_tiles(boxes, box)):
            chunk, start, size, target = first_chunks[box], 0, itemsize, targets[box]
            axes, unused = 4 * count + 3 * rank * k, rank  # they are filled from the last on
            rest, grid_stride, tile_stride = piece, 1, size
            for axis in range(rank - 1, -1, -1):
                whole, tile, corner = boxes[0, box, axis], boxes[1, box, axis], boxes[2, box, axis]
                length, stride = boxes[3, box, axis], boxes[4, box, axis]
                touched = (corner + length - 1) // tile - corner // tile + 1
                rest, index = rest // touched, corner // tile + rest % touched
                first, stop = max(corner, index * tile), min(corner + length, (index + 1) * tile)
                chunk += index * grid_stride
                start += (first - index * tile) * tile_stride
                target += (first - corner) * stride
                if unused == rank and size == tile_stride == stride:  # the line goes on along this axis
                    size *= stop - first
                elif stop - first > 1:
                    unused -= 1
                    at = axes + 3 * unused
                    table[at], table[at + 1], table[at + 2] = stop - first, tile_stride, stride
                grid_stride, tile_stride = grid_stride * ((whole + tile - 1) // tile), tile_stride * tile
            for at in range(axes, axes + 3 * unused):
                table[at] = 1
            table[k], table[count + k], table[2 * count + k], table[3 * count + k] = chunk, start, size, target
            k += 1
    return _as_pieces(table, rank)
