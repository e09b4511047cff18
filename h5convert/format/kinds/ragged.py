"""Rows whose sizes differ: arrays of varying shapes, sequences, text and bytes.

All values of a shard lie end to end in the part `values`. The part `offsets` gives the first value of each element,
unless elements are single numbers. The part `index` gives the first element and the shape of each row, unless all rows
have one shape.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, objects
from h5convert.common.runs import expand, offsets_of
from h5convert.common.words import decode
from h5convert.format.arrays import StoredArray
from h5convert.format.codecs import UNCOMPRESSED
from h5convert.format.encoding import Encoding, Field
from h5convert.format.kinds.base import INDEX, Block, Kind, PartRows, ShardSoFar, Values, padded_batches, same_bits
from h5convert.format.shards import ArraySpec
from h5convert.limits import LIMITS


class RowElements(NamedTuple):
    """For each of some rows: its shard, the run of that shard's elements that it consists of, and its shape."""

    shards: Indices
    firsts: Indices
    counts: Indices
    shapes: Indices


class ValueRuns(NamedTuple):
    """Runs of the part `values`, numbered over all its shards."""

    firsts: Indices
    lengths: Indices


class Indexed(Kind):
    """The base of all kinds that find their rows by `index` and `offsets`.

    A damaged number in those parts would ask for memory or addresses without bound. So each is checked against its
    neighbours and the size of its shard, and a shard's checksum is verified where that is cheap or a number looks odd.
    """

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        parts = {"values": self._part(self.dtype)}
        if self.encoding.element != "number":
            parts["offsets"] = self._part(INDEX)
        if None in self.encoding.shape:
            parts["index"] = self._part(INDEX, (1 + len(self.encoding.shape),))
        return parts

    def _counts(self, shapes: Indices) -> Array:
        """Return how many elements rows of these shapes have, as floats, which do not wrap round."""
        return np.asarray(shapes.prod(axis=1, dtype=np.float64))

    # Writing

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        assert isinstance(block, np.ndarray)
        shapes, elements = self.shapes_and_elements(block)
        if "index" in self.parts:
            yield "index", self._next_index(shapes, shard)
        if "offsets" in self.parts:
            elements, lengths = flatten(elements, self.dtype)
            yield "offsets", self._next_offsets(lengths, shard)
        yield "values", elements

    def shapes_and_elements(self, block: Array) -> tuple[Indices, Array]:
        """Return the shape of each row of a block, and all their elements end to end."""
        if block.ndim > 1 or not self.encoding.shape:
            return np.broadcast_to(np.array(block.shape[1:], np.int64), (len(block), block.ndim - 1)), block.reshape(-1)
        rows = block.tolist()
        return np.array([row.shape for row in rows], np.int64), np.concatenate(rows, axis=None)

    def _next_index(self, shapes: Indices, shard: ShardSoFar) -> Indices:
        bounds = shard.elements + offsets_of(self._counts(shapes).astype(np.int64))
        shard.elements = int(bounds[-1])
        return np.column_stack([bounds[:-1], shapes])

    def _next_offsets(self, lengths: Indices, shard: ShardSoFar) -> Indices:
        """Return where each of these elements ends. The first block of a shard also gives the 0 at which it starts."""
        bounds = (shard.values or 0) + offsets_of(lengths)
        is_first, shard.values = shard.values is None, int(bounds[-1])
        return bounds if is_first else bounds[1:]

    # Finding rows

    @cached_property
    def _shard_starts(self) -> Indices:
        return offsets_of(np.array(self.files.shard_rows, np.int64))

    def _shards_of(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return the shard of each row, and its number within that shard."""
        shards = self._shard_starts[1:].searchsorted(rows, "right")
        return shards, rows - self._shard_starts[shards]

    def elements(self, rows: Indices) -> RowElements:
        """Return what these rows consist of."""
        shards, within = self._shards_of(rows)
        if "index" not in self.parts:
            count = math.prod(self.encoding.fixed_shape)
            return RowElements(shards, within * count, np.full(len(rows), count), Kind.shapes(self, rows))
        index = self.arrays["index"]
        self._verify_if_small("index", shards)
        totals = (self.arrays["offsets"].lengths - 1 if "offsets" in self.parts else self.arrays["values"].lengths)[
            shards
        ]

        # A row ends where the next one starts, or else with its shard.
        has_next = within + 1 < index.lengths[shards]
        own, following = np.split(self._take_numbers("index", np.concatenate([rows, rows + has_next])), 2)
        firsts, shapes = own[:, 0], own[:, 1:]
        ends = np.where(has_next, following[:, 0], totals)

        is_sound = (firsts >= 0) & (firsts <= ends) & (ends <= totals) & (shapes >= 0).all(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            is_sound &= self._counts(shapes) == ends - firsts
        for axis, length in enumerate(self.encoding.shape):
            if length is not None:
                is_sound &= shapes[:, axis] == length
        require_sound(index, shards, is_sound)
        self._verify("index", shards[firsts == ends])  # nothing else bounds the other axes of an empty row
        return RowElements(shards, firsts, ends - firsts, shapes)

    def _value_runs(self, elements: RowElements) -> ValueRuns:
        """Return one run for each row if the elements are numbers, and otherwise one for each element."""
        if "offsets" not in self.parts:
            return ValueRuns(self.arrays["values"].starts[elements.shards] + elements.firsts, elements.counts)
        return self._element_runs(elements.shards.repeat(elements.counts), expand(elements.firsts, elements.counts))

    def _element_runs(self, shards: Indices, elements: Indices) -> ValueRuns:
        """Return the values of these elements, each of which is numbered within its shard."""
        offsets, values = self.arrays["offsets"], self.arrays["values"]
        self._verify_if_small("offsets", shards)
        places = offsets.starts[shards] + elements
        bounds = self._take_numbers("offsets", np.concatenate([places, places + 1]))
        starts, stops = bounds[: len(places)], bounds[len(places) :]
        lengths = stops - starts
        require_sound(offsets, shards, (starts >= 0) & (starts <= stops) & (stops <= values.lengths[shards]))
        if "offsets" not in self._unverified:
            mean_length = values.starts.item(-1) // offsets.starts.item(-1) + 1
            self._verify("offsets", shards[lengths > LIMITS.odd_length_factor * mean_length])
        return ValueRuns(values.starts[shards] + starts, lengths)

    def _take_numbers(self, part: str, places: Indices) -> Indices:
        """Read rows of `index` or `offsets`. A small compressed part on a local disk is decoded once."""
        array = self.arrays[part]
        total = array.starts.item(-1)
        is_plain = array.spec.codec in (None, UNCOMPRESSED)
        if is_plain or total * array.spec.row_bytes > LIMITS.verified_bytes or array.files.memory is None:
            return array.take(places)
        if part not in self._decoded_parts:
            self._decoded_parts[part] = array.read(0, total)
        return self._decoded_parts[part].take(places, axis=0)

    @cached_property
    def _decoded_parts(self) -> dict[str, Indices]:
        return {}

    @cached_property
    def _unverified(self) -> dict[str, set[int]]:
        """For each part that is small enough to be verified before use, the shards that have not been yet."""
        parts = {part: self.arrays[part] for part in self.parts.keys() & {"index", "offsets"}}
        small = (part for part, array in parts.items() if array.files.sizes.sum() <= LIMITS.verified_bytes)
        return {part: set(range(len(self.files.shards))) for part in small}

    def _verify_if_small(self, part: str, shards: Indices) -> None:
        if unverified := self._unverified.get(part):
            self._verify(part, shards)
            unverified.difference_update(np.unique(shards).tolist())

    def _verify(self, part: str, shards: Indices) -> None:
        for number in np.unique(shards).tolist() if len(shards) else ():
            self.arrays[part].files.verify(number)

    # Reading

    def shapes(self, rows: Indices) -> Indices:
        """Return the shape of each row in elements. A row that is one text or sequence has its length as its shape."""
        if self.encoding.shape:
            return self.elements(rows).shapes
        return self._element_runs(*self._shards_of(rows)).lengths[:, None]

    def prefetch(self, rows: Indices) -> None:
        # Each part is asked for before it is read to find the next.
        if "index" in self.parts:
            self.arrays["index"].prefetch(rows, np.ones_like(rows))
        elements = self.elements(rows)
        if offsets := self.arrays.get("offsets"):
            offsets.prefetch(offsets.starts[elements.shards] + elements.firsts, elements.counts + 1)
        runs = self._value_runs(elements)
        for part in self.parts.keys() - {"index", "offsets"}:
            self.arrays[part].prefetch(*runs)

    def holds(self, rows: Indices, block: Block) -> bool:
        # In the flat form that is stored, so that no text has to be decoded.
        assert isinstance(block, np.ndarray)
        shapes, values = self.shapes_and_elements(block)
        stored = self.elements(rows)
        if not np.array_equal(stored.shapes, shapes):
            return False
        runs = self._value_runs(stored)
        values, lengths = flatten(values, self.dtype) if "offsets" in self.parts else (values, stored.counts)
        return np.array_equal(runs.lengths, lengths) and same_bits(self.arrays["values"].read_end_to_end(*runs), values)


class RaggedArrays(Indexed):
    """Each row is one array of numbers with a shape of its own, such as a sequence of tokens."""

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.element == "number" or (encoding.element == "sequence" and not encoding.shape)

    @property
    def field(self) -> Field:
        return Field(self.dtype, self.encoding.shape or (None,))

    def waste(self, extents: Array, box: Sequence[int]) -> tuple[float, str]:
        is_cheap = self.encoding.codec in (None, UNCOMPRESSED) or len(box) == 1
        return 1 if is_cheap else extents[-1] / box[-1], "lines"

    def _locate(self, rows: Indices) -> tuple[ValueRuns, Indices]:
        """Return the values and the shape of each row."""
        if self.encoding.shape:
            elements = self.elements(rows)
            return self._value_runs(elements), elements.shapes
        runs = self._element_runs(*self._shards_of(rows))
        return runs, runs.lengths[:, None]

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> list[Array]:
        runs, shapes = self._locate(rows)
        arrays = self.arrays["values"].read_each(*runs)
        return arrays if shapes.shape[1] == 1 else list(map(np.ndarray.reshape, arrays, shapes.tolist()))

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        runs, shapes = self._locate(rows)
        self.arrays["values"].read_boxes(runs.firsts, shapes, corners, outs)

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator
    ) -> list[tuple[Array, Indices]]:
        runs, shapes = self._locate(rows)
        padded = padded_batches(shapes, batch_size, value, self.dtype, allocate)
        if padded.keeps_runs:
            self.arrays["values"].read_into(*runs, padded.flat, padded.places)
        else:
            for target, array in zip(padded.rows(), self.arrays["values"].read_each(*runs), strict=True):
                target[...] = array.reshape(target.shape)
        return padded.batches


class Strings(Indexed):
    """Each row is a text or a string of bytes; or an array of those, or of sequences of numbers."""

    holds_arrays = False

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.element in ("text", "bytes", "sequence")

    @property
    def field(self) -> Field:
        if self.encoding.element == "sequence":
            return Field(self.dtype, (*self.encoding.shape, None))
        return Field(np.dtype("U" if self.encoding.element == "text" else "S"), self.encoding.shape)

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> list[Any]:
        """Read a value for each row. A row of several texts or sequences comes as an array of objects."""
        if not self.encoding.shape:
            return self._read_elements(self._element_runs(*self._shards_of(rows)))
        elements = self.elements(rows)
        flat = objects(self._read_elements(self._value_runs(elements)))
        bounds = pairwise(offsets_of(elements.counts).tolist())
        return [
            flat[start:stop].reshape(shape)
            for (start, stop), shape in zip(bounds, elements.shapes.tolist(), strict=True)
        ]

    def for_samples(self, values: Values) -> Values:
        return [row.tolist() for row in values] if self.encoding.shape else values

    def _read_elements(self, runs: ValueRuns) -> list[Any]:
        if self.encoding.element == "sequence":
            return self.arrays["values"].read_each(*runs)
        data = self.arrays["values"].read_end_to_end(*runs).tobytes()
        strings = [data[start:stop] for start, stop in pairwise(offsets_of(runs.lengths).tolist())]
        return list(map(decode, strings)) if self.encoding.element == "text" else strings


def require_sound(part: StoredArray, shards: Indices, is_sound: Array) -> None:
    """Raise about the first shard of a part in which a number failed its check."""
    if np.count_nonzero(is_sound) < len(is_sound):
        raise part.files.damaged(
            shards.item(is_sound.argmin()), "is damaged: it does not fit the values that it describes"
        )


def flatten(block: Array, dtype: np.dtype[Any]) -> tuple[Array, Indices]:
    """Return the values of an array of sequences or byte strings end to end, and the length of each."""
    elements = block.reshape(-1).tolist()
    lengths = np.fromiter(map(len, elements), np.int64, len(elements))
    if elements and isinstance(elements[0], np.ndarray):
        return np.concatenate(elements, dtype=dtype), lengths
    return np.frombuffer(b"".join(elements), dtype), lengths
