"""Reads the rows of a column that is not dense from its parts, over all shards at once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.common.words import decode
from h5convert.format.base import ByteRanges
from h5convert.format.columns import Encoding, objects
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.locator import Locator, ValueRuns
from h5convert.format.sparse import SparseRows


class PackedColumn:
    """Text, bytes, sequences, ragged arrays or sparse rows. Callers check the bounds."""

    def __init__(self, encoding: Encoding, shard_rows: Sequence[int], parts: Mapping[str, ChunkReader]) -> None:
        self._encoding = encoding
        self._parts = parts
        self._values = parts["values"]
        self._locator = Locator(encoding, shard_rows, parts)

    def take(self, rows: Indices) -> list[Any]:
        """A value for each row. Several texts or sequences in one row come as an object array."""
        if not self._encoding.shape:
            return self._read_elements(self._locator.single_values(rows))
        elements = self._locator.elements(rows)
        runs = self._locator.values(elements)
        shapes = elements.shapes.tolist()
        if self._encoding.element == "number":
            return [array.reshape(shape) for array, shape in zip(self._values.read_each(*runs), shapes, strict=True)]
        flat = objects(self._read_elements(runs))
        bounds = pairwise(offsets_of(elements.counts).tolist())
        return [flat[start:stop].reshape(shape) for (start, stop), shape in zip(bounds, shapes, strict=True)]

    def locate(self, rows: Indices) -> tuple[ValueRuns, Indices]:
        """The values and the shape of each row, where a row is one array, or one text seen as an array of bytes."""
        if not self._encoding.shape:
            runs = self._locator.single_values(rows)
            return runs, runs.lengths[:, None]
        if self._encoding.element != "number":
            raise ValueError("a row of this column is not one array")
        elements = self._locator.elements(rows)
        return self._locator.values(elements), elements.shapes

    def shapes(self, rows: Indices) -> Indices:
        """The shape of each row in elements; or the length of its element, if it has only one."""
        if not self._encoding.shape:
            return self.locate(rows)[1]
        return self._locator.elements(rows).shapes

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator = np.empty
    ) -> list[tuple[Array, Indices]]:
        """For each batch of these rows: one array with room for its largest on each axis, and the shape of each."""
        runs, shapes = self.locate(rows)
        padded = padded_batches(shapes, batch_size, value, self._values.spec.dtype, allocate)
        if padded.keeps_runs:
            self._values.read_into(*runs, padded.flat, padded.places)
        else:
            for target, array in zip(padded.rows(), self._values.read_each(*runs), strict=True):
                target[...] = array.reshape(target.shape)
        return padded.batches

    def take_sparse(self, rows: Indices) -> SparseRows:
        """The rows of a sparse column, as they are stored."""
        runs = self._locator.single_values(rows)  # the parts `indices` and `values` are cut alike
        indices = _end_to_end(self._parts["indices"], runs, np.empty)
        (columns,) = self._encoding.fixed_shape
        self._check_indices(indices, columns, runs)
        return SparseRows(offsets_of(runs.lengths), indices, _end_to_end(self._values, runs, np.empty), columns)

    def _check_indices(self, indices: Array, columns: int, runs: ValueRuns) -> None:
        unsigned = indices.view(f"u{indices.itemsize}")  # so that a negative index is a large one
        if int(unsigned.max(initial=0)) < max(columns, 1):
            return
        entry = unsigned.argmax()
        row = offsets_of(runs.lengths).searchsorted(entry, "right") - 1
        part = self._parts["indices"]
        shard = part.shards[part.shard_of(runs.firsts)[row]]
        raise part.files.damaged(shard, f"is damaged: it has the column {indices[entry]}, of {columns:,}")

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        """The bytes that `take` reads. Those of each part come before that part is read to find the next."""
        if "index" in self._parts:
            yield from self._parts["index"].ranges(rows, np.ones_like(rows))
        elements = self._locator.elements(rows)
        if "offsets" in self._parts:
            offsets = self._parts["offsets"]
            yield from offsets.ranges(offsets.starts[elements.shards] + elements.firsts, elements.counts + 1)
        runs = self._locator.values(elements)
        if "indices" in self._parts:
            yield from self._parts["indices"].ranges(*runs)
        yield from self._values.ranges(*runs)

    def _read_elements(self, runs: ValueRuns) -> list[Any]:
        if self._encoding.element == "sequence":
            return self._values.read_each(*runs)
        data = _end_to_end(self._values, runs, np.empty).tobytes()
        bounds = pairwise(offsets_of(runs.lengths).tolist())
        if self._encoding.element == "text":
            return [decode(data[start:stop]) for start, stop in bounds]
        return [data[start:stop] for start, stop in bounds]


class PaddedBatches(NamedTuple):
    """Room for some rows, in one buffer that holds the padding already."""

    batches: list[tuple[Array, Indices]]  # each an array, and the shapes of its rows
    flat: Array
    places: Indices  # of each row in `flat`
    keeps_runs: bool  # whether only the first axis is padded, so that each row's values stay together

    def rows(self) -> list[Array]:
        """For each row, the view that its values go into."""
        return [
            room[tuple(map(slice, shape))]
            for batch, shapes in self.batches
            for room, shape in zip(batch, shapes.tolist(), strict=True)
        ]


def padded_batches(
    shapes: Indices, batch_size: int, value: Any, dtype: np.dtype[Any], allocate: Allocator
) -> PaddedBatches:
    firsts = np.arange(0, len(shapes), batch_size)
    counts = np.diff(firsts, append=len(shapes))
    rooms = np.maximum.reduceat(shapes, firsts) if len(shapes) else shapes
    places = offsets_of(rooms.prod(axis=1).repeat(counts))
    flat = allocate((int(places[-1]),), dtype)
    _fill(flat, value)
    given = allocate(shapes.shape, shapes.dtype)  # they are part of the batch, which may be pinned or shared
    given[...] = shapes
    batches = [
        (flat[places[first] : places[first + count]].reshape(count, *room), given[first : first + count])
        for first, count, room in zip(firsts.tolist(), counts.tolist(), rooms.tolist(), strict=True)
    ]
    keeps_runs = shapes.shape[1] == 1 or bool((shapes[:, 1:] == rooms[:, 1:].repeat(counts, axis=0)).all())
    return PaddedBatches(batches, flat, places[:-1], keeps_runs)


def _fill(flat: Array, value: Any) -> None:
    """As bytes if that can be, which takes a quarter of the time."""
    item = np.array(value, flat.dtype).tobytes()
    if len(set(item)) == 1:
        as_uint8(flat).fill(item[0])
    else:
        flat.fill(value)


def _end_to_end(array: ChunkReader, runs: ValueRuns, allocate: Allocator) -> Array:
    offsets = offsets_of(runs.lengths)
    flat = allocate((int(offsets[-1]),), array.spec.dtype)
    array.read_into(*runs, flat, offsets[:-1])
    return flat
