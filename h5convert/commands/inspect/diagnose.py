"""Why training from the sources themselves is slow, in plain words."""

import math
from collections.abc import Iterator

from h5convert.common.words import format_shape, format_size
from h5convert.model.boxes import Piece, cells, on_grid
from h5convert.plan.output import Plan

_NOTABLE = 2
_MANY = 256


def diagnose(plan: Plan, files: int) -> list[str]:
    samples = [column for column in plan.data if column.column.per == "sample" and column.pieces]
    largest = sorted(samples, key=lambda column: -column.nbytes)[:4]
    lines = [f"{column.name}: {line}" for column in largest for line in _of_piece(column.pieces[0])]
    if files > _MANY:
        lines.append(f"a shuffled batch opens many of the {files:,} files, or each worker keeps them all open")
    elif (roots := plan.manifest.tables["roots"].rows) > _MANY:
        lines.append(f"each sample looks up one of {roots:,} groups or datasets, and HDF5's metadata cache grows")
    return lines or ["the storage suits random access; what is left is h5py's cost for each read, and its one lock"]


def _of_piece(piece: Piece) -> Iterator[str]:
    node, view, _ = piece
    box = view.box if view.axis is None else view.cut(0, 1).box
    storage, elements = node.placement, cells(box[: node.rank]) // view.fold
    if not node.leaf.width:
        yield "each value has a variable length, and is fetched from a heap by itself"
    if not storage.chunks:
        if view.axis and (reads := cells(box[: view.axis])) > 1:
            yield f"one sample lies in {reads:,} places, because it runs across the order of storage"
        return
    touched = math.prod(len(list(on_grid(each, chunk))) for each, chunk in zip(box, storage.chunks, strict=False))
    times = touched * math.prod(storage.chunks) / max(1, elements)
    if storage.filters and times >= _NOTABLE:
        decoded = format_size(touched * math.prod(storage.chunks) * storage.itemsize)
        yield (
            f"one random sample decompresses {times:,.0f} times its size "
            f"({decoded}, in chunks of {format_shape(storage.chunks)})"
        )
    elif storage.filters:
        yield "every sample is decompressed again in each epoch, under h5py's one lock"
    elif touched > 4:
        yield f"one sample lies in {touched:,} chunks of {format_shape(storage.chunks)}"
