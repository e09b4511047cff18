"""Reads and decodes the bytes of a dataset without HDF5, whose global lock would allow only one thread to do so."""

import itertools
import math
import operator
import timeit
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from h5convert import storage
from h5convert.common.memory import Array, Buffers, Lru
from h5convert.format.filters import ChunkData, Doubtful, decode
from h5convert.format.shards import ParallelMap
from h5convert.hdf5.file.chunk_index import grid_of, index_of
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.types import MEMBER
from h5convert.hdf5.read import geometry
from h5convert.hdf5.read.geometry import ChunkCut
from h5convert.hdf5.read.library import LibraryReader, unreadable
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import Node
from h5convert.storage.base import OpenFile

_BYTES_PER_CALL = 256  # the gap between small chunks, on average, that is read rather than skipped
_ENTRY_OVERHEAD = 512  # what a cached block costs beyond its bytes
_LONGEST_SHORT_RUN = 64  # bytes; numpy's inner loop takes longer to start than to copy these

Fallback = Callable[[Node, Box], Array]
"""A function that reads a box through HDF5."""


def is_direct(node: Node, box: Box) -> bool:
    """Return whether this box can be read without HDF5. Every caller uses this one test."""
    if not node.placement.direct or node.leaf.record is None:
        return False
    return bool(node.placement.chunks) or geometry.span_of(node.shape[: len(box)], box).is_dense


class _StoredChunks(NamedTuple):
    """The chunks of one dataset, and the means to read their stored bytes."""

    node: Node
    file: OpenFile
    entries: Array | None  # None if HDF5 has to find each chunk
    read_direct_chunk: Callable[[tuple[int, ...]], tuple[int, bytes]] | None
    size: int  # bytes of one, decoded

    @property
    def largest_stored(self) -> int:
        """The most bytes that any of our filters makes of a chunk. An index that gives more is damaged."""
        return 2 * self.size + 4096

    def stored(self, numbers: tuple[int, ...]) -> tuple[int, ChunkData]:
        """Return the mask of skipped filters and the stored bytes of the chunk at this place in the grid."""
        if self.entries is not None:
            address, size, skipped = self.entries.item(numbers)
            if address < 0 or not 0 < size <= self.largest_stored:
                raise Doubtful
            if self.node.placement.filters:  # decoding makes the copy
                return skipped, self.file.view(address, size)
            return skipped, self.file.read(address, size)
        assert self.read_direct_chunk is not None
        try:
            return self.read_direct_chunk(tuple(map(operator.mul, numbers, self.node.placement.chunks)))
        except (*HDF5_ERRORS, MemoryError):
            raise Doubtful from None


class DirectReader:
    """Reads the boxes for which `is_direct` holds."""

    def __init__(self, library: LibraryReader, cache: int, shared: bool, parallel_map: ParallelMap) -> None:
        """`cache` bounds the decoded bytes that are kept. `shared` says that several columns will ask for them."""
        self._library = library
        self._shared = shared
        self._parallel_map = parallel_map
        self._decoded: Lru[ChunkData] = Lru(0)
        self._most_cached = cache
        self._files: Lru[OpenFile] = Lru(2)
        self._buffers = Buffers(2)

    def read(self, node: Node, box: Box, fallback: Fallback) -> Array:
        """Return the elements of an ascending, non-empty box as they are stored.

        `fallback` reads any chunk that looks unusual.
        """
        file = self._file(node)
        try:
            if node.placement.chunks:
                return self._read_chunked(file, node, box, fallback)
            return self._read_contiguous(file, node, box)
        except EOFError:
            raise unreadable(node, box, "the file ends too early") from None

    def decoding_seconds(self, node: Node) -> float:
        """Return how long a chunk from the middle of a dataset takes to decode. It is 0 if we cannot decode it."""
        chunks = self._stored_chunks(self._file(node), node)
        try:
            skipped, stored = chunks.stored(tuple(length // 2 for length in grid_of(node.shape, node.placement.chunks)))
            undo = partial(decode, stored, node.placement.filters, skipped, chunks.size)
            return min(timeit.repeat(undo, number=1, repeat=3 if chunks.size < LIMITS.hot_bytes else 1))
        except (Doubtful, EOFError):
            return 0

    def _stored_chunks(self, file: OpenFile, node: Node) -> _StoredChunks:
        size = math.prod(node.placement.chunks) * node.placement.itemsize
        if node.placement.indexed:
            return _StoredChunks(node, file, index_of(node, self._library.dataset), None, size)
        return _StoredChunks(node, file, None, self._library.dataset(node).read_direct_chunk, size)

    def _file(self, node: Node) -> OpenFile:
        if node.placement.is_streamed:
            return self._library.object_of(node)
        path = node.placement.copy or node.placement.home or node.file
        return self._files.get(path) or self._files.put(path, storage.open_file(path))

    def _make_room(self, nbytes: int) -> None:
        """Let the cache hold two reads of this size.

        Older ones are not asked for again, and would only cost fresh pages.
        """
        self._decoded.limit = min(self._most_cached, max(self._decoded.limit, 2 * nbytes))

    def _read_contiguous(self, file: OpenFile, node: Node, box: Box) -> Array:
        assert isinstance(node.address, int)
        span = geometry.span_of(node.shape[: len(box)], box)
        itemsize = node.placement.itemsize
        key = (node.file, node.path, span.start, span.shape)
        data = self._decoded.get(key) if self._shared else None
        if data is None:
            data = self._buffers((math.prod(span.shape) * itemsize,), np.dtype(np.uint8))
            file.read_into(node.address + span.start * itemsize, data.data)
            if self._shared:
                self._make_room(data.nbytes + _ENTRY_OVERHEAD)
                self._decoded.put(key, data, data.nbytes + _ENTRY_OVERHEAD)
        elements = _elements(data, span.shape, node)
        return elements[span.within] if span.within else elements

    def _read_chunked(self, file: OpenFile, node: Node, box: Box, fallback: Fallback) -> Array:
        placement = node.placement
        chunks = self._stored_chunks(file, node)
        out = self._buffers((*map(len, box), *node.leaf.shape), node.leaf.stored)
        self._make_room(geometry.count_chunks(box, placement.chunks) * (chunks.size + _ENTRY_OVERHEAD))
        for part in geometry.in_few_chunks(box, placement.chunks):
            target = out if part is box else out[geometry.place_of(part, box)]
            if _fill_from_small_chunks(chunks, part, target):
                continue
            for doubtful in self._fill_chunk_by_chunk(chunks, part, target):
                out[geometry.place_of(doubtful, box)] = fallback(node, doubtful)
        return out

    def _fill_chunk_by_chunk(self, chunks: _StoredChunks, box: Box, out: Array) -> list[Box]:
        """Copy a box into `out` from one chunk after another. Return the parts that have to be left to HDF5."""

        def fill(cuts: tuple[ChunkCut, ...]) -> Box | None:
            try:
                self._fill_from_chunk(chunks, cuts, box, out)
            except Doubtful:
                return geometry.part_at(box, [cut.target for cut in cuts])
            return None

        node = chunks.node
        met = list(itertools.product(*map(geometry.cuts_along, box, node.placement.chunks, node.shape)))
        return [part for part in self._parallel_map(fill, met) if part is not None]

    def _fill_from_chunk(self, chunks: _StoredChunks, cuts: tuple[ChunkCut, ...], box: Box, out: Array) -> None:
        node = chunks.node
        numbers, taken, place, is_whole, is_edge = zip(*cuts, strict=True)
        if node.placement.raw_edges and any(is_edge):
            raise Doubtful
        target = out[place]
        key = (node.file, node.path, numbers)
        is_wanted_again = self._shared or not all(is_whole)
        data = self._decoded.get(key) if is_wanted_again else None
        if data is None:
            skipped, stored = chunks.stored(numbers)
            in_place = not is_wanted_again and _is_laid_out_like_a_chunk(target, chunks)
            data = decode(stored, node.placement.filters, skipped, chunks.size, target if in_place else None)
            if data is target:
                return
            if len(data) != chunks.size:  # HDF5 would fill it up with whatever is in memory
                cause = f"a chunk has {len(data):,} of {chunks.size:,} bytes"
                raise unreadable(node, geometry.part_at(box, place), cause)
            if is_wanted_again:
                self._decoded.put(key, data, chunks.size + _ENTRY_OVERHEAD)
        _copy(_elements(data, node.placement.chunks, node)[taken], target)


def _is_laid_out_like_a_chunk(target: Array, chunks: _StoredChunks) -> bool:
    record = chunks.node.leaf.record
    is_member = record is not None and record.base.names is not None
    return not is_member and target.nbytes == chunks.size and target.flags.c_contiguous


def _fill_from_small_chunks(chunks: _StoredChunks, box: Box, out: Array) -> bool:
    """Decode many small chunks, and put them in place with one copy.

    Return False if the box or a chunk does not suit that.
    """
    node = chunks.node
    shape = node.placement.chunks
    if chunks.entries is None or chunks.size > LIMITS.small_chunk_bytes or node.placement.raw_edges:
        return False
    if geometry.count_chunks(box, shape) < LIMITS.many_small_chunks:
        return False
    if any(indices.step > chunk for indices, chunk in zip(box, shape, strict=True)):
        return False
    met = [range(indices[0] // chunk, indices[-1] // chunk + 1) for indices, chunk in zip(box, shape, strict=True)]
    entries = chunks.entries[tuple(map(as_slice, met))]
    try:
        data = _decode_all(chunks, entries.ravel())
    except (Doubtful, EOFError):
        return False
    # The axes are those of the grid, then those of a chunk. Putting each beside its partner gives the dataset's order.
    rank = len(shape)
    elements = _elements(data, (*entries.shape, *shape), node)
    paired = [axis + offset for axis in range(rank) for offset in (0, rank)]
    lengths = map(operator.mul, entries.shape, shape)
    block = elements.transpose(*paired, *range(2 * rank, elements.ndim)).reshape(*lengths, *node.leaf.shape)
    origins = (numbers.start * chunk for numbers, chunk in zip(met, shape, strict=True))
    out[...] = block[tuple(map(as_slice, box, origins))]
    return True


def _decode_all(chunks: _StoredChunks, entries: Array) -> bytes:
    """Return the decoded bytes of these chunks, end to end."""
    addresses = entries["address"]
    sizes = entries["size"].astype(np.int64)
    if addresses.min() < 0 or sizes.min() == 0 or sizes.max() > chunks.largest_stored:
        raise Doubtful
    if addresses.max() > chunks.file.size():
        raise EOFError
    first = int(addresses.min())
    extent = int((addresses + sizes).max()) - first
    filters = chunks.node.placement.filters
    decoded: list[ChunkData]
    if extent <= int(sizes.sum()) + len(sizes) * _BYTES_PER_CALL:
        span = chunks.file.read(first, extent)
        starts = addresses - first
        decoded = [span[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
    else:
        decoded = list(map(chunks.file.read, addresses.tolist(), sizes.tolist()))
    if filters:
        masks = entries["skipped"].tolist()
        decoded = [decode(data, filters, skipped, chunks.size) for data, skipped in zip(decoded, masks, strict=True)]
    if set(map(len, decoded)) != {chunks.size}:
        raise Doubtful
    return b"".join(decoded)  # type: ignore[arg-type]  # numpy declares its arrays buffers only from 3.12 on


def _elements(data: ChunkData, shape: tuple[int, ...], node: Node) -> Array:
    """Return a view of a node's leaf within decoded bytes."""
    records: Array = np.ndarray(shape, node.leaf.record, data)
    while records.dtype.names:
        records = records[MEMBER]
    return records


def _copy(source: Array, target: Array) -> None:
    run = source.shape[-1] * source.itemsize
    is_packed = source.strides[-1] == target.strides[-1] == source.itemsize
    if run <= _LONGEST_SHORT_RUN and source.ndim > 1 and is_packed:  # then each run is copied as one element
        source = source.view(f"V{run}")
        target = target.view(f"V{run}")
    target[...] = source
