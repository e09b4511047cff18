"""What the table of chunks hands to the kernel: where chunks lie, which pieces of them go where, and a cache."""

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Buffers, Indices
from h5convert.format.filters import Filter
from h5convert.limits import LIMITS

SKIPPED_SHIFT = 32  # the mask of the filters that a chunk has skipped shares an int64 with another number
_BYTES_PER_SLOT = 2048  # so that chunks of the default size seldom share a slot
_KEY_BYTES = 256  # what a kept chunk takes beyond its values, with room to spare


@functools.cache
def kernel() -> Any:
    """Return the package `format.kernel`. The first call loads it, or even compiles it."""
    return import_module("h5convert.format.kernel")


class ChunkEntries(NamedTuple):
    """Some rows of a table of chunks. A chunk of size 0 was never written: it repeats the 8 bytes of its offset."""

    files: Indices
    offsets: Indices
    sizes: Indices  # as stored
    decoded_sizes: Indices
    codecs: Indices  # the number of the pipeline of filters, shifted by SKIPPED_SHIFT, and the mask of skipped ones

    def at(self, places: Indices | slice) -> "ChunkEntries":
        return ChunkEntries(*(member[places] for member in self))


class Pieces(NamedTuple):
    """Parts of decoded chunks, and the addresses that they go to.

    Piece k is `sizes[k]` bytes from byte `starts[k]` of a chunk. A piece of a box has such a line for each index of its
    `axes`, which give a length, a stride in the chunk and a stride in the target. A piece of a run has no axes.
    """

    chunks: Indices
    starts: Indices
    sizes: Indices
    targets: Indices
    axes: Indices  # (pieces, axes, 3)

    @staticmethod
    def of_table(table: Indices, rank: int) -> "Pieces":
        """Return the pieces whose members lie end to end in one array."""
        count = len(table) // (4 + 3 * rank)
        return Pieces._make([*table[: 4 * count].reshape(4, count), table[4 * count :].reshape(count, rank, 3)])

    def at(self, places: Indices | slice) -> "Pieces":
        return Pieces(*(member[places] for member in self))


class StoredChunks(NamedTuple):
    """Where the kernel finds the chunk of each piece: at `memory[places[k]:]`, or decoded at the address `found[k]`."""

    memory: Array
    places: Indices
    found: Indices


def pipeline_table(pipelines: Sequence[Sequence[Filter]]) -> Indices:
    """Return the id and the width of each filter of each pipeline. Short pipelines end in zeros."""
    table = np.zeros((len(pipelines), max(1, *map(len, pipelines)), 2), np.int64)
    for row, pipeline in zip(table, pipelines, strict=True):
        row[: len(pipeline)] = np.reshape([(each.id, each.width) for each in pipeline], (-1, 2))
    return table


class Generation(NamedTuple):
    """Decoded chunks end to end in `memory`. `slots` has the number of bytes in use, and then their hash table."""

    slots: Indices
    memory: Array


class KeptChunks:
    """The chunks that were decoded lately, so that neighbouring rows share the work. Threads may share it.

    The kernel adds chunks to the current generation. When that is full, a new one begins and the oldest is dropped.
    The addresses of a generation's chunks are good for as long as something refers to it.
    """

    def __init__(self) -> None:
        self.limit = LIMITS.decoded_bytes  # of both generations together
        self._buffers = Buffers(1)
        self.generations = (self._generation(0), self._generation(0))  # the current one, and the one before

    def with_room(self, wanted_bytes: int, chunk_bytes: int) -> Generation:
        """Return the current generation, or a new one if it lacks the room. A new one holds at least one such chunk."""
        current, _ = self.generations
        if wanted_bytes and current.slots[0] + wanted_bytes > len(current.memory):
            self.generations = (self._generation(max(self.limit // 2, chunk_bytes) + _KEY_BYTES), current)
        return self.generations[0]

    def _generation(self, size: int) -> Generation:
        return Generation(np.zeros(2 + size // _BYTES_PER_SLOT, np.int64), self._buffers((size,), np.dtype(np.uint8)))
