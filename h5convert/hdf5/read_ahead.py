"""Fetches what the next reads of an object will need, while the present one is decoded."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Lru
from h5convert.hdf5 import chunk_index, collector, extents, geometry, hints, remote
from h5convert.hdf5.direct import Direct, Fallback, is_direct
from h5convert.hdf5.h5py_reader import H5pyReader
from h5convert.model.boxes import Box, Piece, cells, with_axis
from h5convert.model.catalog import Node
from h5convert.model.structures import Categorical, Unpacked
from h5convert.storage.ranges import CachedFile
from h5convert.storage.signature import find_signature

# The window is the bytes that are asked for before they are needed. The largest keeps 500 MB/s busy for 30 ms.
LARGEST_WINDOW = 16 << 20
SMALLEST_WINDOW = 2 << 20
MOST_SLABS = 128  # in a batch; small ones may each take a request
_BATCHES_AHEAD = 4


class _Slab(NamedTuple):
    """Some rows of a piece."""

    node: Node
    box: Box


class _Batch:
    """Slabs that are asked for together, so that neighbours in the file share a request."""

    def __init__(self) -> None:
        self.slabs: list[_Slab] = []
        self.cost = 0
        self._bounds: dict[tuple[str, str], list[range]] = {}  # around all the slabs of a dataset

    def add(self, slab: _Slab, cost: int) -> None:
        self.slabs.append(slab)
        self.cost += cost
        key = (slab.node.file, slab.node.path)
        pairs = zip(self._bounds.get(key, slab.box), slab.box, strict=True)
        self._bounds[key] = [range(min(old[0], new[0]), max(old[-1], new[-1]) + 1) for old, new in pairs]

    def meets(self, node: Node, box: Box) -> bool:
        bounds = self._bounds.get((node.file, node.path))
        if bounds is None:
            return False
        return all(ours[0] <= theirs[-1] and theirs[0] <= ours[-1] for ours, theirs in zip(bounds, box, strict=True))


class _Stream(NamedTuple):
    """The reads that one column has announced."""

    coming: Iterator[_Batch]
    requested: deque[_Batch]


class _Streak(NamedTuple):
    """Reads of one dataset that followed one another, though nobody announced them."""

    last: Box
    reads: int


class ReadAhead:
    """Stands between a reader and sources in buckets. It leaves local files alone."""

    def __init__(self, library: H5pyReader, direct: Direct, memory: int, columns: int) -> None:
        """`columns` are read side by side, and share `memory`."""
        self._library = library
        self._direct = direct
        window = min(LARGEST_WINDOW, max(SMALLEST_WINDOW, memory // 8))
        # The window, the part of a large read that is decoded and the one behind it, and room for rounding.
        library.fetched.capacity = 3 * window
        self._largest_part = window // 2
        self._batch_size = max(1, window // (_BATCHES_AHEAD * columns))
        self._streams: deque[_Stream] = deque(maxlen=2 * columns)
        self._streaks: Lru[_Streak] = Lru(4 * columns)

    def announce(self, pieces: Iterable[Piece]) -> None:
        """These pieces are about to be read, whole and in this order."""
        stream = _Stream(self._batches(pieces), deque())
        self._streams.append(stream)
        self._top_up(stream)

    def read(self, node: Node, box: Box, library: Fallback) -> Array:
        """The stored elements of an ascending box, read directly or else by `library`."""
        if node.placement.stamp is None:
            return self._read_now(node, box, library)
        collector.PAUSES.catch_up()
        try:
            return geometry.assemble(box, self._read_in_parts(node, box, library))
        except OSError as error:
            raise remote.failure(node.placement.home or node.file, error) from None

    def _read_now(self, node: Node, box: Box, library: Fallback) -> Array:
        return self._direct.read(node, box, library) if is_direct(node, box) else library(node, box)

    def _read_in_parts(self, node: Node, box: Box, library: Fallback) -> Iterator[tuple[Box, Array]]:
        """Each part fits the cache, and the next is on its way while it is decoded."""

        def is_small(part: Box) -> bool:
            return extents.cost(node, part) <= self._largest_part

        parts = list(geometry.parts(box, node.placement.chunks, is_small, range(len(box))))
        for number, part in enumerate(parts):
            self._request([_Slab(node, each) for each in parts[number : number + 2]])
            if not self._advance_streams(node, part):
                self._follow_streak(node, part)
            yield part, self._read_now(node, part, library)

    # Reads that were announced

    def _batches(self, pieces: Iterable[Piece]) -> Iterator[_Batch]:
        batch = _Batch()
        for piece in pieces:
            for slab, cost in self._slabs(piece):
                is_full = batch.cost + cost > self._batch_size or len(batch.slabs) >= MOST_SLABS
                if is_full and batch.slabs:
                    yield batch
                    batch = _Batch()
                batch.add(slab, cost)
        if batch.slabs:
            yield batch

    def _slabs(self, piece: Piece) -> Iterator[tuple[_Slab, int]]:
        """A piece cut along its rows, in the order in which they are read, with the cost of each cut."""
        node = _stored_node(piece.node)
        if node is None or node.placement.stamp is None:
            return
        box = piece.view.box[: node.rank]
        if not all(box) or any(indices.step < 0 for indices in box):
            return
        heap_bytes_per_cell = (piece.measured or 0) / cells(box)

        def cost(part: Box) -> int:
            return extents.cost(node, part) + math.ceil(heap_bytes_per_cell * cells(part))

        axis = piece.view.axis or 0
        axes = [axis] if axis < len(box) else []
        # One chunk of references may stand for any amount of values, so those rows are cut wherever they have to be.
        is_mostly_heaps = cost(box) > 2 * extents.cost(node, box)
        grain = () if is_mostly_heaps else node.placement.chunks
        # Halving gives slabs of uneven sizes, and small ones fill a batch better.
        for part in geometry.parts(box, grain, lambda part: cost(part) <= self._batch_size // 4, axes):
            if cost(part) <= self._largest_part:  # a larger one is fetched as it is read
                yield _Slab(node, part), cost(part)

    def _advance_streams(self, node: Node, box: Box) -> bool:
        """Move on each stream that this read belongs to. False if there is none."""
        is_announced = False
        for stream in self._streams:
            met = (number for number, batch in enumerate(stream.requested) if batch.meets(node, box))
            passed = next(met, None)
            if passed is not None:
                is_announced = True
                for _ in range(passed):
                    stream.requested.popleft()
                self._top_up(stream)
        return is_announced

    def _top_up(self, stream: _Stream) -> None:
        while len(stream.requested) <= _BATCHES_AHEAD:
            batch = next(stream.coming, None)
            if batch is None:
                return
            self._request(batch.slabs)
            stream.requested.append(batch)

    # Reads that were not

    def _follow_streak(self, node: Node, box: Box) -> None:
        """While each read begins where the last ended, fetch as far ahead as they have come."""
        key = (node.file, node.path)
        streak = self._streaks.get(key)
        self._streaks.discard(key)
        axis = _continued_axis(streak.last, box) if streak else None
        if streak is None or axis is None:
            self._streaks.put(key, _Streak(box, 1))
            return
        self._streaks.put(key, _Streak(box, streak.reads + 1))
        indices = box[axis]
        affordable = self._largest_part // max(1, extents.cost(node, box))
        start = indices[-1] + indices.step
        stop = start + min(streak.reads, affordable) * len(indices) * indices.step
        ahead = range(start, min(stop, node.shape[axis]), indices.step)
        if ahead:
            self._request([_Slab(node, with_axis(box, axis, ahead))])

    # Requests

    def _request(self, slabs: list[_Slab]) -> None:
        wanted: dict[CachedFile, extents.Extents] = {}
        for node, box in slabs:
            wanted.setdefault(self._library.cached_file(node), []).extend(self._extents(node, box))
        for file, each in wanted.items():
            file.will_need_all(each)
        for node, box in slabs:
            if _has_readable_references(node):
                self._request_heaps(node, box)

    def _extents(self, node: Node, box: Box) -> extents.Extents:
        chunks = node.placement.chunks
        found: extents.Extents = []
        if extents.cost(node, box) > self._library.fetched.capacity // 2:
            return found  # one huge chunk, which would push itself out of the cache
        if isinstance(node.address, int):
            found = extents.of_contiguous(node, node.address, box)
        elif chunks and math.prod(chunk_index.grid_of(node.shape, chunks)) <= chunk_index.MOST_CHUNKS:
            found = extents.of_chunks(chunk_index.index_of(node, self._library.dataset), chunks, box)
        if not is_direct(node, box):  # HDF5 will open the file
            found.append((0, hints.HEAD))
        return found

    def _request_heaps(self, node: Node, box: Box) -> None:
        """This has to wait for the references, which are small, to learn where the values are."""
        as_references = node._replace(leaf=extents.REFERENCE_LEAF)
        if not is_direct(as_references, box):
            return
        file = self._library.cached_file(node)
        try:
            references = self._direct.read(as_references, box, _no_references)
            base = find_signature(file.read(0, min(hints.HEAD, file.size()))) or 0
        except OSError as error:
            raise remote.failure(node.placement.home or node.file, error) from None
        heaps = []
        room = self._largest_part
        for offset, size in extents.of_heaps(references, np.dtype(node.leaf.dtype).itemsize, base):
            room -= size
            if room < 0:
                break
            heaps.append((offset, size))
        file.will_need_all(heaps)


def _stored_node(node: Node) -> Node | None:
    """The dataset whose boxes are this node's. None if there is no such dataset, as for a sparse matrix."""
    while isinstance(node.structure, Categorical | Unpacked):
        node = node.structure.parts[0]
    return None if node.structure else node


def _has_readable_references(node: Node) -> bool:
    """Whether each element in the file is one reference to a value of variable length, and we can decode them."""
    leaf = node.leaf
    return node.placement.direct and not leaf.width and not leaf.members and not leaf.shape


def _no_references(node: Node, box: Box) -> Array:
    return np.zeros(tuple(map(len, box)), node.leaf.stored)


def _continued_axis(last: Box, box: Box) -> int | None:
    """The axis along which a box goes on from the last, if they are alike on all others."""
    changed = [axis for axis in range(len(box)) if box[axis] != last[axis]]
    if len(changed) != 1:
        return None
    axis = changed[0]
    return axis if last[axis][0] < box[axis][0] <= last[axis][-1] + last[axis].step else None
