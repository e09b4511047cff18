"""What `inspect` predicts: why the sources load slowly, the size of each format, and the cost of `--link`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5convert.common.memory import Array, as_bytes
from h5convert.common.words import count, format_factor, format_shape, format_size
from h5convert.errors import Refused
from h5convert.execute.linking import first_row, plain_pieces, with_links
from h5convert.format.codecs import codec
from h5convert.format.kinds.base import INDEX
from h5convert.format.kinds.ragged import flatten
from h5convert.format.sparse import SparseRows
from h5convert.hdf5.read.blocks import blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.reading import PlannedReading
from h5convert.model.boxes import Box, Piece, cells, on_grid, with_axis
from h5convert.model.catalog import Placement
from h5convert.model.options import CHUNK_SIZE, DEFAULT_CODEC, Options
from h5convert.model.structures import values_of
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan

_LARGEST_FIELDS = 4  # the others hardly matter
_WASTEFUL = 2  # decompressing this many times what is needed is worth a word
_FEW_CHUNKS = 4
_MANY = 256  # files or groups. Beyond this, descriptors run short and HDF5's cache of metadata churns.

_MOST_COLUMNS = 8  # the largest. The others are taken to be as large in Zarr as in npy
_PLACES = 5  # in each
_GLIMPSE_BYTES = 1 << 18

# What the reader takes on one core, as measured. Decoding is timed on the sources' own chunks where that is possible.
_COPIED_BYTES = 6e9  # a second
_DECODED_BYTES = 4e8
_ROW_SECONDS = 6e-8
_CHUNK_SECONDS = 1.5e-7
_NOTABLY_SLOWER = 1.25


def diagnose(plan: Plan, files: int, roots: int | None) -> list[str]:
    """Return sentences that say why training from the sources themselves is slow."""
    fields = [column for column in plan.data if column.column.per == "sample" and column.pieces]
    largest = sorted(fields, key=lambda column: -column.nbytes)[:_LARGEST_FIELDS]
    lines = [f"{column.name}: {line}" for column in largest for line in _of_piece(column.pieces[0])]
    roots = roots or plan.manifest.tables["roots"].rows
    if files > _MANY:
        lines.append(f"a shuffled batch opens many of the {files:,} files, or each worker keeps them all open")
    elif roots > _MANY:
        lines.append(f"each sample looks up one of {roots:,} groups or datasets, and HDF5's metadata cache grows")
    return lines or ["the layout is fine; the cost is h5py's overhead for each read, and it reads one at a time"]


def _of_piece(piece: Piece) -> Iterator[str]:
    node = piece.node
    axis = piece.view.axis
    if node.leaf.element == "sparse":
        yield "it is sparse, so each sample takes three separate reads"
        return
    if not node.leaf.width:
        yield "each value has a variable length, and is fetched from a heap by itself"
    sample = piece.view.box if axis is None else piece.view.cut(0, 1).box
    if node.placement.chunks:
        yield from _of_chunks(node.placement, sample, cells(sample[: node.rank]) // piece.view.fold)
    elif axis and cells(sample[:axis]) > 1:
        yield f"one sample lies in {cells(sample[:axis]):,} places, because it runs across the order of storage"


def _of_chunks(placement: Placement, sample: Box, elements: int) -> Iterator[str]:
    chunks = placement.chunks
    touched = _chunks_touched(placement, sample)
    decoded = touched * math.prod(chunks)
    waste = decoded / max(1, elements)
    if placement.filters and waste >= _WASTEFUL:
        yield (
            f"one random sample decompresses {waste:,.0f} times its size "
            f"({format_size(decoded * placement.itemsize)}, in chunks of {format_shape(chunks)})"
        )
    elif placement.filters:
        yield "every sample is decompressed again in each epoch, under h5py's one lock"
    elif touched > _FEW_CHUNKS:
        yield f"one sample lies in {touched:,} chunks of {format_shape(chunks)}"


def sizes_on_disk(plan: Plan) -> dict[str, int]:
    """Estimate how many bytes each format takes, from a few values of the largest columns."""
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
    elements = sum(cells(piece.view.box) for piece in column.pieces)
    if column.column.kind.holds_files:  # which both formats keep as they are, less their padding
        size = elements * float(np.mean([len(file) for files in glimpses for file in files.flat]))
        return size, size
    nbytes: float = column.nbytes
    if column.encoding.element not in ("number", "sparse"):
        flat = [flatten(values.reshape(-1), np.dtype(column.encoding.dtype)) for values in glimpses]
        each_element = sum(values.nbytes for values, _ in flat) / max(1, sum(len(lengths) for _, lengths in flat))
        nbytes = elements * (each_element + INDEX.itemsize) if column.is_estimate else nbytes
        glimpses = [values for values, _ in flat]
    encode = codec(DEFAULT_CODEC, 1).encode
    data = [as_bytes(np.ascontiguousarray(values)) for values in glimpses if values.size]
    step = max(CHUNK_SIZE, column.nbytes // column.rows if column.encoding.uniform else 0)
    compressed = sum(len(encode(each[at : at + step])) for each in data for at in range(0, len(each), step))
    return nbytes, nbytes * (compressed / sum(map(len, data)) if data else 1)


def _places(column: ColumnPlan) -> Iterator[Piece]:
    """Yield short pieces that begin at rows which are spread evenly over a column."""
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


def if_linked(reading: PlannedReading) -> dict[str, Any]:
    """Describe what `--link` would save, and what it would cost in speed."""
    plan = with_links(reading.plan, Options(reading.selector, link=True))
    assert plan.manifest.links
    links = {name: column.link for name, column in plan.manifest.fields.items() if column.link}
    fields = [column for column in reading.plan.data if column.column.per in ("sample", "lookup") and column.rows]
    from_npy = sum(_ROW_SECONDS + column.nbytes / column.rows / _COPIED_BYTES for column in fields)
    with Reader() as reader:
        added = [_added_by_link(reader, column) for column in fields if column.name in links]
    slowdown = 1 + sum(seconds for seconds, _ in added) / (from_npy or 1)
    speed = "it loads about as fast as npy shards"
    if slowdown >= _NOTABLY_SLOWER:
        factor = format_factor(slowdown, decimal_below=3)
        speed = f"it loads about {factor} times slower than npy shards, because {max(added)[1]}"
    return {
        "linked": list(links),
        "copied": plan.manifest.links.copied,
        "saved_bytes": round(reading.scale * sum(link.nbytes for link in links.values())),
        "slowdown": round(slowdown, 1),
        "speed": speed,
    }


def _added_by_link(reader: Reader, column: ColumnPlan) -> tuple[float, str]:
    """Estimate the seconds that one sample of a linked field takes beyond those of npy, and give the main cause."""
    node, view, _ = next(plain_pieces(column.pieces[len(column.pieces) // 2]))
    placement, copying = node.placement, _ROW_SECONDS + column.nbytes / column.rows / _COPIED_BYTES
    converting = (
        0.7 * copying * (node.leaf.stored != np.dtype(column.encoding.dtype) and not column.column.kind.holds_files)
    )
    if not placement.chunks:
        return converting, "its values change their type or byte order"
    touched = _chunks_touched(placement, first_row(view))
    finding = converting + 0.5 * copying + _CHUNK_SECONDS * (2 * touched - 1)
    if not placement.filters:
        return finding, f"each read has to look up {count(touched, 'chunk')}"
    names = " and ".join(each.short_name for each in placement.filters)
    decoding = reader.decoding_seconds(node) if placement.allows_a_glimpse else 0
    each_chunk = decoding or column.nbytes / column.rows / touched / _DECODED_BYTES
    return finding + touched * each_chunk, f"each read undoes {names}"


def _chunks_touched(placement: Placement, sample: Box) -> int:
    return math.prod(len(list(on_grid(indices, size))) for indices, size in zip(sample, placement.chunks, strict=False))
