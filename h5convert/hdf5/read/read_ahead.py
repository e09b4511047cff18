"""Fetches the bytes of a source in a bucket ahead of the reader, so that they arrive while earlier ones are decoded.

Without this, a file of many small datasets would wait for one request after another.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.hdf5.file import chunk_index, remote
from h5convert.hdf5.file.chunk_index import grid_of
from h5convert.hdf5.read import geometry
from h5convert.hdf5.read.direct import DirectReader, Fallback, is_direct
from h5convert.hdf5.read.library import LibraryReader
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, Piece
from h5convert.model.catalog import Node
from h5convert.model.structures import Categorical, ImageFiles, Unpacked
from h5convert.storage.ranges import RemoteFile

SMALLEST_WINDOW = 1 << 20
MOST_PARTS_AHEAD = 256  # small ones may each take a request
_CHUNKS_IN_A_NODE = 64  # of HDF5's index
_FREE_MISSES = 16  # to open a file, and to find the first chunk


Extents = list[tuple[int, int]]
"""The offset and the size of some ranges of a file."""


class _Part(NamedTuple):
    """Some rows of a dataset. `cost` is about how many bytes of the file must be fetched for them."""

    node: Node
    box: Box
    cost: int

    def meets(self, node: Node, box: Box) -> bool:
        if (node.file, node.path) != (self.node.file, self.node.path):
            return False
        return all(ours[0] <= theirs[-1] and theirs[0] <= ours[-1] for ours, theirs in zip(self.box, box, strict=True))


class _Column(NamedTuple):
    """The parts that one column will read: those not yet requested, and those whose bytes are on their way."""

    coming: Iterator[_Part]
    requested: deque[_Part]


class ReadAhead:
    """Reads datasets in buckets, and keeps a window of the coming bytes requested.

    Listing a dataset's chunks takes many requests. So a large dataset is first read on the assumption that its chunks
    lie in order. Its chunks are listed only once that has missed about as often as listing would have.
    """

    def __init__(self, library: LibraryReader, direct: DirectReader, memory: int, columns: int) -> None:
        """`columns` are read side by side, and share `memory`."""
        self._library = library
        self._direct = direct
        self._window = max(SMALLEST_WINDOW, min(LIMITS.remote_window_bytes, memory // 16) // columns)
        self._columns: deque[_Column] = deque(maxlen=2 * columns)
        self._misses: Counter[tuple[str, str]] = Counter()  # by file and path

    def announce(self, pieces: Iterable[Piece]) -> None:
        """Start fetching these pieces, which will be read whole and in this order."""
        column = _Column(self._parts_of(pieces), deque())
        self._columns.append(column)
        self._top_up(column)

    def read(self, node: Node, box: Box, library: Fallback) -> Array:
        """Return the stored elements of an ascending box, decoded by us or else by `library`."""
        remote.collect_if_due()
        try:
            return geometry.assemble(box, self._read_in_parts(node, box, library))
        except OSError as error:
            raise remote.failure(node.placement.home or node.file, error) from None

    def _read_in_parts(self, node: Node, box: Box, library: Fallback) -> Iterator[tuple[Box, Array]]:
        """Yield a box in parts that fit the window. Each next part is fetched while the one before is decoded."""
        file = self._library.object_of(node)
        parts = list(self._cut(node, box, range(len(box))))
        for number, part in enumerate(parts):
            self._request(parts[number : number + 2])
            for column in self._columns:
                self._move_on(column, part)
            stored = node
            if not self._is_listed(node):
                stored = node._replace(placement=node.placement._replace(indexed=False))
            before = file.misses
            read = (
                self._direct.read(stored, part.box, library) if is_direct(node, part.box) else library(node, part.box)
            )
            self._misses[node.file, node.path] += file.misses - before
            yield part.box, read

    def _cut(self, node: Node, box: Box, axes: Iterable[int]) -> Iterator[_Part]:
        most = self._window // 4
        for part in geometry.parts(box, node.placement.chunks, lambda part: _cost(node, part) <= most, list(axes)):
            yield _Part(node, part, _cost(node, part))

    def _is_listed(self, node: Node) -> bool:
        """Return whether the addresses of a dataset's chunks are known, or are now worth listing."""
        if not node.placement.is_uncounted:
            return True
        chunks = math.prod(chunk_index.grid_of(node.shape, node.placement.chunks))
        return self._misses[node.file, node.path] > _FREE_MISSES + chunks // _CHUNKS_IN_A_NODE

    def _parts_of(self, pieces: Iterable[Piece]) -> Iterator[_Part]:
        """Yield the pieces cut into parts of whole rows, in the order in which they will be read."""
        for piece in pieces:
            node = piece.node
            while isinstance(node.structure, Categorical | Unpacked | ImageFiles):
                node = node.structure.parts[0]
            box = (*piece.view.box, *map(range, node.shape[len(piece.view.box) :]))[: node.rank]
            if node.structure or not all(box) or any(indices.step < 0 for indices in box):
                continue
            if node.leaf.width:  # or else its values lie elsewhere, and their size is not known
                file = self._library.object_of(node)
                unlisted = _cost(node, box) if node.placement.is_uncounted else 0
                file.expected = (file.expected or 0) + unlisted
            axis = piece.view.axis or 0
            parts = self._cut(node, box, [axis] if axis < len(box) else [])
            yield from (part for part in parts if part.cost <= self._window)  # a larger one is fetched as it is read

    def _move_on(self, column: _Column, read: _Part) -> None:
        met = (number for number, part in enumerate(column.requested) if part.meets(read.node, read.box))
        for _ in range(next(met, 0)):
            column.requested.popleft()
        self._top_up(column)

    def _top_up(self, column: _Column) -> None:
        """Request more parts once a quarter of the window is free. Neighbours in the file then share a request."""
        ahead = sum(part.cost for part in column.requested)
        if 4 * ahead > 3 * self._window or 4 * len(column.requested) > 3 * MOST_PARTS_AHEAD:
            return
        parts = []
        for part in column.coming:
            parts.append(part)
            ahead += part.cost
            if ahead >= self._window or len(column.requested) + len(parts) >= MOST_PARTS_AHEAD:
                break
        column.requested.extend(parts)
        self._request(parts)

    def _request(self, parts: Iterable[_Part]) -> None:
        wanted: dict[RemoteFile, Extents] = {}
        for node, box, size in parts:
            file = self._library.object_of(node)
            is_listed = self._is_listed(node)
            if not is_listed or not is_direct(node, box):  # HDF5 will open the file
                remote.will_open(file)
            if size > LIMITS.remote_window_bytes:
                continue  # one huge chunk, which would push itself out of memory
            if isinstance(node.address, int):
                wanted.setdefault(file, []).extend(_extents_of_contiguous(node, node.address, box))
            elif is_listed and node.placement.indexed:
                index = chunk_index.index_of(node, self._library.dataset)
                wanted.setdefault(file, []).extend(_extents_of_chunks(index, node.placement.chunks, box))
        for file, each in wanted.items():
            file.will_need_all(each)


def _cost(node: Node, box: Box) -> int:
    """Estimate the bytes that a box needs fetched. Variable-length values lie elsewhere, and are not counted."""
    chunks = node.placement.chunks
    if chunks:
        typical = node.stored // max(1, math.prod(grid_of(node.shape, chunks)))
        # Each chunk also takes some memory in the list of extents.
        return geometry.count_chunks(box, chunks) * max(typical, 256)
    split_axes, run = _runs(node, box)
    return math.prod(map(len, box[:split_axes])) * max(run, LIMITS.remote_page_bytes)


def _extents_of_chunks(index: Array, chunks: tuple[int, ...], box: Box) -> Extents:
    entries = index[np.ix_(*map(geometry.chunk_numbers, box, chunks))].ravel()
    return list(zip(entries["address"].tolist(), entries["size"].tolist(), strict=True))


def _extents_of_contiguous(node: Node, address: int, box: Box) -> Extents:
    span = geometry.span_of(node.shape[: len(box)], box)
    itemsize = node.placement.itemsize
    if span.is_dense:
        return [(address + span.start * itemsize, math.prod(span.shape) * itemsize)]
    split_axes, run = _runs(node, box)
    strides = _strides(node, box)
    first_of_the_rest = [indices[0] for indices in box[split_axes:]]
    extents = []
    for leading in itertools.product(*box[:split_axes]):
        offset = sum(index * stride for index, stride in zip((*leading, *first_of_the_rest), strides, strict=True))
        extents.append((address + offset, run))
    return extents


def _strides(node: Node, box: Box) -> list[int]:
    """Return the stride in bytes of each axis of a contiguous dataset."""
    shape = node.shape[: len(box)]
    return [math.prod(shape[axis + 1 :]) * node.placement.itemsize for axis in range(len(shape))]


def _runs(node: Node, box: Box) -> tuple[int, int]:
    """Describe a box of a contiguous dataset as runs of bytes, which are fetched separately.

    Return how many leading axes separate the runs, and the size of one run. Small gaps stay inside a run.
    """
    span = geometry.span_of(node.shape[: len(box)], box)
    if span.is_dense:
        return 0, math.prod(span.shape) * node.placement.itemsize
    strides = _strides(node, box)
    run = node.placement.itemsize
    for axis in reversed(range(len(box))):
        indices = box[axis]
        if len(indices) > 1 and indices.step * strides[axis] - run > LIMITS.remote_page_bytes:
            return axis + 1, run
        run += (indices[-1] - indices[0]) * strides[axis]
    return 0, run
