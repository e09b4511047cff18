"""Reads any box of any node as native values."""

from typing import Self

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import BadSource
from h5convert.format.base import ParallelMap, in_turn
from h5convert.hdf5 import types
from h5convert.hdf5.direct import Direct, Fallback, is_direct
from h5convert.hdf5.h5py_reader import H5pyReader
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import Leaf, Node

# In the file, an element of variable length starts with that length.
_LENGTH = np.dtype({"names": [types.MEMBER], "formats": ["<u4"], "itemsize": 16})
_LENGTH_LEAF = Leaf("number", np.dtype("u4").str, width=4, stored=np.dtype("<u4"), record=_LENGTH)


class Reader:
    """The open files and caches of one task."""

    def __init__(
        self, memory: int = 64 << 20, columns: int = 1, parallel_map: ParallelMap = in_turn, threads: int = 1
    ) -> None:
        """`columns` are read side by side from the same datasets, and share `memory`."""
        self.largest_block = memory // (4 * columns)
        self.best_block = min(self.largest_block, threads << 20)  # it should stay in the CPU's cache
        cache = memory // 4 if columns > 1 else min(memory // 4, 16 << 20)
        self._library = H5pyReader(cache)
        self._direct = Direct(self._library, cache, columns > 1, parallel_map)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.close()

    def read(self, node: Node, box: Box) -> Array:
        """An array with one axis for each of the box. It may be shared, so it must not be written to."""
        if node.placement.kind == "memory":
            values: Array = node.values[(*map(as_slice, box), ...)]
            return values
        if not all(box):
            return np.empty(tuple(map(len, box)), node.leaf.dtype if node.leaf.element == "number" else object)
        return types.finish(self._stored(node, box, self._library.read), node.leaf)

    def has_lengths(self, node: Node) -> bool:
        """Whether `lengths` can do without reading the values."""
        return node.placement.direct and not node.leaf.members and not node.leaf.shape

    def lengths(self, node: Node, box: Box) -> Array:
        """The length of each element of variable length."""

        def by_reading(_: Node, part: Box) -> Array:
            return _lengths(self._library.read(node, part))

        if not self.has_lengths(node) or not all(box):
            return _lengths(self.read(node, box))
        try:
            return self._stored(node._replace(leaf=_LENGTH_LEAF), box, by_reading)
        except BadSource:  # in a file with short addresses the elements are shorter too
            return _lengths(self.read(node, box))

    def _stored(self, node: Node, box: Box, library: Fallback) -> Array:
        outer = box[: node.rank]
        backwards = any(indices.step < 0 for indices in outer)
        ascending = tuple(each[::-1] if each.step < 0 else each for each in outer) if backwards else outer
        array = self._direct.read(node, ascending, library) if is_direct(node, ascending) else library(node, ascending)
        if backwards or node.leaf.shape:
            flips = (slice(None, None, -1 if indices.step < 0 else 1) for indices in outer)
            array = array[(*flips, *map(as_slice, box[node.rank :]))]
        return array


def _lengths(elements: Array) -> Array:
    return np.fromiter(map(len, elements.flat), np.int64, elements.size).reshape(elements.shape)
