"""Reads any box of any node, and applies the node's convention."""

import contextlib
import functools
import operator
from collections.abc import Iterable
from types import EllipsisType
from typing import Any, Self

import h5py
import numpy as np

from h5convert.common.memory import Array, Lru
from h5convert.errors import BadSource
from h5convert.format.pieces import SKIPPED_SHIFT
from h5convert.format.shards import ParallelMap, in_turn
from h5convert.hdf5.conventions import anndata, images, matlab, netcdf, text
from h5convert.hdf5.file import types
from h5convert.hdf5.file.chunk_index import index_of
from h5convert.hdf5.file.opening import HDF5_ERRORS, detail
from h5convert.hdf5.read import lengths
from h5convert.hdf5.read.direct import DirectReader, Fallback, is_direct
from h5convert.hdf5.read.library import LibraryReader, unreadable
from h5convert.hdf5.read.lookups import read_row_numbers
from h5convert.hdf5.read.read_ahead import ReadAhead
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, Piece, as_slice
from h5convert.model.catalog import Node
from h5convert.model.structures import (
    Categorical,
    Cells,
    Chars,
    ChunkAddresses,
    EncodedText,
    ImageFiles,
    Masked,
    Picked,
    RowNumbers,
    Unpacked,
    held_values,
)


class Reader:
    """The open files and caches of one task. Files open on first use, and close with the `with` block."""

    def __init__(
        self, memory: int = 64 << 20, columns: int = 1, parallel_map: ParallelMap = in_turn, threads: int = 1
    ) -> None:
        """`columns` are read side by side from the same datasets, and share `memory`."""
        # A quarter each for a block as read, as cast and as written, and one for the cache.
        self.largest_block = min(memory // (4 * columns), LIMITS.largest_block)
        self.best_block = min(self.largest_block, threads * LIMITS.hot_bytes)
        is_shared = columns > 1
        cache = memory // 4 if is_shared else min(memory // 4, LIMITS.source_chunk_cache)
        self._memory = memory
        self._parallel_map = parallel_map
        self._library = LibraryReader(cache)
        self._direct = DirectReader(self._library, cache, is_shared, parallel_map)
        self._ahead = ReadAhead(self._library, self._direct, memory, columns)
        self._others: dict[str, Reader] = {}
        self._picked: Lru[Array] = Lru(3)  # a file's own, the one that all files share, and the next file's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.close()
        for other in self._others.values():
            other.__exit__()

    @property
    def warnings(self) -> set[str]:
        """Warnings about what only reading the values could show."""
        return self._library.warnings.union(*(other.warnings for other in self._others.values()))

    def aside(self, purpose: str) -> "Reader":
        """Return a second reader, for a dataset that is read in turns with another, so that neither evicts the other's
        chunks.
        """
        if purpose not in self._others:
            self._others[purpose] = Reader(self._memory, 1, self._parallel_map)
        return self._others[purpose]

    def will_read(self, pieces: Iterable[Piece]) -> None:
        """Announce what one column reads next, in order, so that sources in buckets are fetched ahead."""
        in_buckets = [piece for piece in pieces if piece.node.placement.is_streamed]
        if in_buckets:
            self._ahead.announce(in_buckets)

    def decoding_seconds(self, node: Node) -> float:
        """Return how long one chunk of a dataset takes to decode."""
        return self._direct.decoding_seconds(node)

    def read(self, node: Node, box: Box) -> Array:
        """Return the values in a box, with one axis for each of its ranges. The array may be shared, so do not write to
        it.

        Sparse matrices and runs of rows are not boxes of values. `blocks` reads those.
        """
        if not all(box):
            return np.empty(tuple(map(len, box)), node.leaf.dtype if node.leaf.element == "number" else object)
        if node.structure:
            return self._structured(node, box)
        if node.placement.kind == "memory":
            return _boxed(held_values(node), box)
        return types.finish(self._stored(node, box, self._library.read), node.leaf)

    def _structured(self, node: Node, box: Box) -> Array:
        match node.structure:
            case Categorical() as structure:
                return anndata.read_categorical(self.read, node, structure, box)
            case Unpacked() as structure:
                return netcdf.read_packed(self.read, node, structure, box)
            case Masked() as structure:
                return anndata.read_nullable(self.read, node, structure, box)
            case EncodedText() as structure:
                return text.read_text(self.read, node, structure, box)
            case ImageFiles() as structure:
                return images.read(self.read, node, structure, box)
            case Picked() as structure:
                return self._read_picked(node, structure, box)
            case ChunkAddresses() as structure:
                return self._chunk_table(structure.dataset, box[0])
            case RowNumbers() as structure:
                return read_row_numbers(self.read, structure, box)
            case Chars() as structure:
                return matlab.read_chars(self.read, structure, box)
            case Cells() as structure:
                try:
                    return matlab.read_cells(self._library.dataset(structure.references), node, structure, box)
                except (matlab.MixedCells, *HDF5_ERRORS) as error:
                    raise unreadable(node, box, detail(error)) from None
        raise TypeError(f"{node.place} can only be read in blocks")

    def _read_picked(self, node: Node, structure: Picked, box: Box) -> Array:
        if structure.axis or node.nbytes > min(LIMITS.whole_picked_bytes, self.largest_block):
            return anndata.read_picked(self.read, node, structure, box)
        whole = self._picked.get(structure)
        if whole is None:
            whole = self._picked.put(
                structure, anndata.read_picked(self.read, node, structure, tuple(map(range, node.shape)))
            )
        return _boxed(whole, box)

    def _chunk_table(self, node: Node, rows: range) -> Array:
        """Return the address and the size of some chunks of a dataset, as the table of a linked field stores them."""
        index = index_of(node, self._library.dataset)
        entries = index.reshape(-1)[as_slice(rows)]
        skipped = entries["skipped"].astype(np.int64) & ((1 << len(node.placement.filters)) - 1)
        table = np.column_stack([entries["address"], entries["size"] | skipped << SKIPPED_SHIFT])
        unwritten = np.flatnonzero(entries["size"] == 0)
        if len(unwritten):  # what those read as is for HDF5 to say
            corner = np.multiply(np.unravel_index(rows[unwritten[0]], index.shape), node.placement.chunks)
            fill = self._library.read(node, tuple(range(start, start + 1) for start in corner.tolist()))
            table[unwritten] = (int.from_bytes(fill.tobytes().ljust(8, b"\0"), "little", signed=True), 0)
        return table

    def fill_value(self, node: Node) -> Any:
        """Return the value that a plain node's dataset has where nothing was written."""
        fill = h5py.Dataset(self._library.dataset(node)).fillvalue
        return functools.reduce(operator.getitem, node.leaf.members, fill)

    def has_lengths(self, node: Node) -> bool:
        """Return whether `lengths` can probably do without reading the values."""
        if isinstance(node.structure, ImageFiles):
            return self.has_lengths(node.structure.stored)
        if node.structure:
            return isinstance(node.structure, Cells)
        return lengths.can_be_seen(node)

    def lengths(self, node: Node, box: Box) -> Array:
        """Return the length of each variable-length element in a box."""
        if isinstance(node.structure, ImageFiles):
            return self.lengths(node.structure.stored, box)
        if isinstance(node.structure, Cells):
            return _boxed(node.structure.counts, box)
        if self.has_lengths(node) and all(box):
            # Whatever is odd about the descriptors, such as a file with short addresses, the values will tell.
            with contextlib.suppress(BadSource, *HDF5_ERRORS):
                return self._described_lengths(node, box)
        return _lengths(self.read(node, box))

    def _described_lengths(self, node: Node, box: Box) -> Array:
        def by_reading(_: Node, part: Box) -> Array:
            return _lengths(self._library.read(node, part))

        def through_filters(described: Node, part: Box) -> Array:
            return lengths.through_filters(self._library.dataset(node), described, part, by_reading)

        if lengths.is_plain(node):
            return self._stored(lengths.of_plain(node), box, by_reading)
        described = lengths.of_any(node, self._library.dataset(node))
        if described is None:
            return _lengths(self.read(node, box))
        return self._stored(described, box, by_reading if described.placement.direct else through_filters)

    def _stored(self, node: Node, box: Box, library: Fallback) -> Array:
        """Return the elements in any box as they are stored.

        HDF5 selects only upwards and not inside an array type, so numpy does the rest.
        """
        outer = box[: node.rank]
        is_backwards = any(indices.step < 0 for indices in outer)
        rising = outer
        if is_backwards:
            rising = tuple(indices[::-1] if indices.step < 0 else indices for indices in outer)
        if node.placement.is_streamed:
            array = self._ahead.read(node, rising, library)
        elif is_direct(node, rising):
            array = self._direct.read(node, rising, library)
        else:
            array = library(node, rising)
        if is_backwards or node.leaf.shape:
            flips = (slice(None, None, -1 if indices.step < 0 else 1) for indices in outer)
            array = array[(*flips, *map(as_slice, box[node.rank :]))]
        return array


def _boxed(values: Array, box: Box) -> Array:
    """Return a box of an array in memory. The ellipsis keeps a scalar an array."""
    key: tuple[slice | EllipsisType, ...] = (*map(as_slice, box), ...)
    return values[key]


def _lengths(elements: Array) -> Array:
    return np.fromiter(map(len, elements.flat), np.int64, elements.size).reshape(elements.shape)
