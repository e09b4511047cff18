"""What each format would take on disk, which `inspect` estimates from a few values."""

import contextlib
from collections.abc import Iterator

import numpy as np

from h5convert.common.memory import Array, as_bytes
from h5convert.errors import Refused
from h5convert.format.codecs import codec
from h5convert.format.kinds.base import INDEX
from h5convert.format.kinds.ragged import flatten
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.blocks import blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Piece, cells, with_axis
from h5convert.model.options import CHUNK_SIZE, DEFAULT_CODEC
from h5convert.model.structures import values_of
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan

_MOST_COLUMNS = 8  # the largest. The others are taken to be as large in Zarr as in npy
_PLACES = 5  # in each
_GLIMPSE_BYTES = 1 << 18


def sizes_on_disk(plan: Plan) -> dict[str, int]:
    """For each format about how many bytes it takes, judged by a few values of the largest columns."""
    sizes = {"npy": float(plan.nbytes), "zarr": float(plan.nbytes)}
    with Reader() as reader:
        for column in sorted(plan.data, key=lambda column: -column.nbytes)[:_MOST_COLUMNS]:
            with contextlib.suppress(Refused):
                glimpses = [values for piece in _places(column) for values in _glimpse(reader, column, piece)]
                npy, zarr = _column_sizes(column, glimpses)
                sizes["npy"] += npy - column.nbytes
                sizes["zarr"] += zarr - column.nbytes
    return {format: round(size) for format, size in sizes.items()}


def _column_sizes(column: ColumnPlan, glimpses: list[Array]) -> tuple[float, float]:
    if not glimpses:
        return column.nbytes, column.nbytes
    count = sum(cells(piece.view.box) for piece in column.pieces)
    if column.encoding.image:  # which both formats keep as they are, less their padding
        size = count * float(np.mean([len(file) for files in glimpses for file in files.flat]))
        return size, size
    nbytes: float = column.nbytes
    if column.encoding.element not in ("number", "sparse"):
        flat = [flatten(values.reshape(-1), np.dtype(column.encoding.dtype)) for values in glimpses]
        each_element = sum(values.nbytes for values, _ in flat) / max(1, sum(len(lengths) for _, lengths in flat))
        nbytes = count * (each_element + INDEX.itemsize) if column.is_estimate else nbytes
        glimpses = [values for values, _ in flat]
    encode = codec(DEFAULT_CODEC, 1).encode
    data = [as_bytes(np.ascontiguousarray(values)) for values in glimpses if values.size]
    step = max(CHUNK_SIZE, column.nbytes // column.rows if column.encoding.uniform else 0)
    compressed = sum(len(encode(each[at : at + step])) for each in data for at in range(0, len(each), step))
    return nbytes, nbytes * (compressed / sum(map(len, data)) if data else 1)


def _places(column: ColumnPlan) -> Iterator[Piece]:
    """Pieces that begin at rows spread evenly over a column."""
    for row in sorted(
        {(2 * place + 1) * column.rows // (2 * _PLACES) for place in range(_PLACES if column.rows else 0)}
    ):
        number = column.overlapping(row, row + 1).start
        node, view, _ = column.pieces[number]
        if values_of(node).placement.allows_a_glimpse:
            first = (row - column.starts[number]) // view.fold
            rows = max(1, _GLIMPSE_BYTES * column.rows // max(1, column.nbytes * view.fold))
            yield Piece(node, view if view.axis is None else view.cut(first, first + rows))


def _glimpse(reader: Reader, column: ColumnPlan, piece: Piece) -> Iterator[Array]:
    node, view, _ = piece
    if node.leaf.element == "sparse" or node.entry_shape:
        is_quick = node.leaf.element == "sparse" and view.axis == getattr(node.structure, "compressed", None)
        block = next(blocks(reader, piece, column.encoding.dtype)) if is_quick else None
        yield from (block.values, block.indices) if isinstance(block, SparseRows) else ()
        return
    # Of a large sample, some slices from all along its first axes.
    boxes = [view.box]
    may_be_large = node.leaf.element in ("bytes", "sequence")
    element_bytes = _GLIMPSE_BYTES // 8 if may_be_large else node.element_bytes
    for axis, indices in enumerate(view.box):
        size = cells(boxes[0]) * element_bytes
        if size > 2 * _GLIMPSE_BYTES:
            length = max(1, len(indices) * _GLIMPSE_BYTES // size)
            places = _PLACES if len(boxes) == 1 else 1
            starts = sorted({(2 * place + 1) * (len(indices) - length) // (2 * places) for place in range(places)})
            boxes = [with_axis(box, axis, indices[start : start + length]) for box in boxes for start in starts]
    yield from (reader.read(node, box) for box in boxes)
