"""Where a box cut from an array lies among the bytes of a shard."""

from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices

LONGEST_ITEM_BYTES = 1 << 16  # longer lines gain nothing, and numpy limits the size of an item


class Slabs(NamedTuple):
    """A box as stretches of bytes of one size: one for each index on its first `depth` axes, in C order."""

    depth: int
    starts: Indices
    size: int


class Box(NamedTuple):
    """A block of values within one shard. Its offset and strides count bytes, from the shard's first value."""

    shard: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def slabs(self, itemsize: int, gap: int) -> Slabs:
        """The fewest slabs in which no more than `gap` bytes in a row lie outside the box."""
        depth = len(self.shape)
        size = itemsize
        # From the last axis outwards, a slab takes in its neighbours for as long as they lie close enough.
        while depth:
            length, stride = self.shape[depth - 1], self.strides[depth - 1]
            if length > 1 and stride - size > gap:
                break
            size += (length - 1) * stride
            depth -= 1
        starts = np.array([self.offset])
        for length, stride in zip(self.shape[:depth], self.strides[:depth], strict=True):
            starts = np.add.outer(starts, np.arange(length) * stride).reshape(-1)
        return Slabs(depth, starts, size)


def copy_strided(memory: Array | memoryview, offset: int, strides: tuple[int, ...], out: Array) -> None:
    """Fill `out`, which is contiguous, from the box that starts at this offset and is contiguous on its last axis."""
    line_bytes = out.shape[-1] * out.itemsize
    if line_bytes > LONGEST_ITEM_BYTES:
        out[...] = np.ndarray(out.shape, out.dtype, memory, offset, strides)
        return
    # With each line as one item, numpy loops over lines, and the CPU fetches several at once: 1.5x the speed.
    line = np.dtype(f"V{line_bytes}")
    out.view(line)[..., 0] = np.ndarray(out.shape[:-1], line, memory, offset, strides[:-1])


def c_strides(shapes: Indices, itemsize: int) -> Indices:
    """The strides in bytes of arrays in C order, given a row of `shapes` for each."""
    strides = np.full(shapes.shape, itemsize, np.int64)
    for axis in reversed(range(shapes.shape[1] - 1)):
        strides[:, axis] = strides[:, axis + 1] * shapes[:, axis + 1]
    return strides
