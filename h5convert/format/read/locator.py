"""Finds the values of rows by the parts `index` and `offsets`, and trusts neither.

A damaged number there would ask for memory or addresses without bound. So each is checked against its neighbours and
the size of its shard, and a shard's checksum is verified wherever that is cheap or a number looks odd.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import expand, offsets_of
from h5convert.format.columns import Encoding
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.limits import LIMITS


class Elements(NamedTuple):
    """For each of some rows: its shard, and the run of that shard's elements that it consists of."""

    shards: Indices
    firsts: Indices
    counts: Indices
    shapes: Indices  # a row for each


class ValueRuns(NamedTuple):
    """Runs of the part `values`, numbered over all its shards."""

    firsts: Indices
    lengths: Indices


class Locator:
    """For a column that is not dense."""

    def __init__(self, encoding: Encoding, shard_rows: Sequence[int], parts: Mapping[str, ChunkReader]) -> None:
        self._encoding = encoding
        self._parts = parts
        self._starts = offsets_of(np.array(shard_rows, np.int64))
        self._unverified: dict[str, set[int]] = {}  # the shards of each small part that have yet to be verified
        for name in parts.keys() & {"index", "offsets"}:
            if sum(shard.size for shard in parts[name].shards) <= LIMITS.verified_bytes:
                self._unverified[name] = set(range(len(shard_rows)))

    def shards_of(self, rows: Indices) -> tuple[Indices, Indices]:
        """The shard of each row, and its number within that shard."""
        shards = self._starts[1:].searchsorted(rows, "right")
        return shards, rows - self._starts[shards]

    def elements(self, rows: Indices) -> Elements:
        """What these rows consist of. A sparse row is one element."""
        shards, within = self.shards_of(rows)
        if "index" in self._parts:
            return self._indexed_elements(shards, within)
        shape = () if self._encoding.sparse else self._encoding.fixed_shape
        count = math.prod(shape)
        shapes = np.empty((len(rows), len(shape)), np.int64)
        shapes[:] = shape
        return Elements(shards, within * count, np.full(len(rows), count), shapes)

    def values(self, elements: Elements) -> ValueRuns:
        """One run for each row if the elements are numbers, and else one for each element."""
        if "offsets" not in self._parts:
            return ValueRuns(self._parts["values"].starts[elements.shards] + elements.firsts, elements.counts)
        return self._runs(elements.shards.repeat(elements.counts), expand(elements.firsts, elements.counts))

    def single_values(self, rows: Indices) -> ValueRuns:
        """The same as `values(elements(rows))`, and quicker, where each row is one element."""
        return self._runs(*self.shards_of(rows))

    def _indexed_elements(self, shards: Indices, within: Indices) -> Elements:
        index = self._parts["index"]
        self._verify_if_small("index", shards)
        if "offsets" in self._parts:
            totals = self._parts["offsets"].lengths[shards] - 1
        else:
            totals = self._parts["values"].lengths[shards]

        # A row ends where the next one starts, or else with its shard.
        rows = index.starts[shards] + within
        has_next = within + 1 < index.lengths[shards]
        own, following = np.split(index.take(np.concatenate([rows, rows + has_next])), 2)
        firsts = own[:, 0]
        shapes = own[:, 1:]
        ends = np.where(has_next, following[:, 0], totals)

        sound = (firsts >= 0) & (firsts <= ends) & (ends <= totals) & (shapes >= 0).all(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            grids = -(-shapes // self._encoding.tile) if self._encoding.tile else shapes
            sound &= grids.prod(axis=1, dtype=np.float64) == ends - firsts  # as floats, which do not wrap round
        for axis, length in enumerate(self._encoding.shape):
            if length is not None:
                sound &= shapes[:, axis] == length
        self.require("index", shards, sound)
        # Nothing bounds the other axes of an empty row, or says where in its last tiles a row ends.
        self._verify("index", shards if self._encoding.tile else shards[firsts == ends])
        return Elements(shards, firsts, ends - firsts, shapes)

    def _runs(self, shards: Indices, elements: Indices) -> ValueRuns:
        """The values of these elements, each numbered within its shard."""
        offsets = self._parts["offsets"]
        values = self._parts["values"]
        self._verify_if_small("offsets", shards)
        places = offsets.starts[shards] + elements
        bounds = offsets.take(np.concatenate([places, places + 1]))
        starts = bounds[: len(places)]
        stops = bounds[len(places) :]
        lengths = stops - starts
        self.require("offsets", shards, (starts >= 0) & (starts <= stops) & (stops <= values.lengths[shards]))
        if "offsets" not in self._unverified:
            mean_length = values.starts.item(-1) // offsets.starts.item(-1) + 1
            self._verify("offsets", shards[lengths > LIMITS.odd_length_factor * mean_length])
        return ValueRuns(values.starts[shards] + starts, lengths)

    def require(self, part: str, shards: Indices, sound: Array) -> None:
        if np.count_nonzero(sound) < len(sound):
            array = self._parts[part]
            shard = array.shards[shards[sound.argmin()]]
            raise array.files.damaged(shard, "is damaged: it does not fit the values that it describes")

    def _verify_if_small(self, part: str, shards: Indices) -> None:
        unverified = self._unverified.get(part)
        if unverified:
            for number in unverified & set(np.unique(shards).tolist()):
                self._parts[part].verify(number)
                unverified.discard(number)

    def _verify(self, part: str, shards: Indices) -> None:
        for number in set(shards.tolist()):
            self._parts[part].verify(number)
