"""Why training from the sources themselves is slow, in plain words."""

import math
from collections.abc import Iterator

from h5convert.common.words import format_shape, format_size
from h5convert.model.boxes import Box, Piece, cells, on_grid
from h5convert.model.catalog import Placement
from h5convert.plan.output import Plan

_LARGEST_FIELDS = 4  # the others hardly matter
_WASTEFUL = 2  # decompressing this many times what is needed is worth a word
_FEW_CHUNKS = 4
_MANY = 256  # files or groups. Beyond this, descriptors run short and HDF5's cache of metadata churns.


def diagnose(plan: Plan, files: int, roots: int | None) -> list[str]:
    fields = [column for column in plan.data if column.column.per == "sample" and column.pieces]
    largest = sorted(fields, key=lambda column: -column.nbytes)[:_LARGEST_FIELDS]
    lines = [f"{column.name}: {line}" for column in largest for line in _of_piece(column.pieces[0])]
    roots = roots or plan.manifest.tables["roots"].rows
    if files > _MANY:
        lines.append(f"a shuffled batch opens many of the {files:,} files, or each worker keeps them all open")
    elif roots > _MANY:
        lines.append(f"each sample looks up one of {roots:,} groups or datasets, and HDF5's metadata cache grows")
    return lines or ["the storage suits random access; what is left is h5py's cost for each read, and its one lock"]


def _of_piece(piece: Piece) -> Iterator[str]:
    node = piece.node
    axis = piece.view.axis
    if node.leaf.element == "sparse":
        yield "one sample is gathered from three datasets, and made dense by itself"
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
    touched = math.prod(len(list(on_grid(indices, size))) for indices, size in zip(sample, chunks, strict=False))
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
