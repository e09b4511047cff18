"""Reads, inflates and unshuffles HDF5's bytes outside its lock."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import deflate
import numpy as np

from h5convert.common.memory import Array, Buffers, Lru, as_bytes
from h5convert.format.base import ParallelMap
from h5convert.hdf5.files import HDF5_ERRORS
from h5convert.hdf5.h5py_reader import H5pyReader, unreadable
from h5convert.hdf5.placement import DEFLATE, FLETCHER32, SHUFFLE, chunk_index
from h5convert.hdf5.types import MEMBER
from h5convert.model.boxes import Box, as_slice, cells, on_grid
from h5convert.model.catalog import Node, Placement
from h5convert.storage import stamp
from h5convert.storage.local import Descriptor

_indexes: Lru[Array] = Lru(16 << 20)  # for the whole process, so that its tasks index a dataset once

Fallback = Callable[[Node, Box], Array]


class _Doubtful(Exception):
    """A chunk about which HDF5 has to decide."""


def is_direct(node: Node, box: Box) -> bool:
    """The one test of whether a box is read here, or by HDF5."""
    if not node.placement.direct or node.leaf.record is None:
        return False
    return bool(node.placement.chunks) or _span(node.shape[: len(box)], box)[2] is not None


@functools.lru_cache(256)
def _span(shape: tuple[int, ...], box: Box) -> tuple[int, tuple[int, ...], tuple[slice, ...] | None]:
    """The contiguous run of elements around a box: its start, its shape, and the box within it.

    The last is empty if the box is all of the run, and None if too little of it to be worth reading.
    """
    if not box:
        return 0, (), ()
    axis = next((axis for axis, each in enumerate(box) if len(each) > 1), len(box) - 1)
    start = sum(box[each][0] * math.prod(shape[each + 1 :]) for each in range(axis + 1))
    run = (*[1] * axis, box[axis][-1] + 1 - box[axis][0], *shape[axis + 1 :])
    if math.prod(run) == cells(box):
        return start, run, ()
    within = tuple(as_slice(indices, indices[0] if each <= axis else 0) for each, indices in enumerate(box))
    return start, run, within if math.prod(run) <= 2 * cells(box) else None


def _leaf_of(records: Array) -> Array:
    while records.dtype.names:
        records = records[MEMBER]
    return records


class Direct:
    def __init__(self, library: H5pyReader, cache: int, shared: bool, parallel_map: ParallelMap) -> None:
        """`shared` says that several columns will ask for the same chunks."""
        self._library, self._shared, self._parallel_map = library, shared, parallel_map
        self._decoded: Lru[Any] = Lru(0)
        self._most_cached = cache
        self._files: Lru[Descriptor] = Lru(2)
        self._buffers = Buffers(2)

    def read(self, node: Node, box: Box, fallback: Fallback) -> Array:
        """The elements in an ascending, non-empty box over HDF5's own axes, as they are stored."""
        path = node.placement.home or node.file
        file = self._files.get(path) or self._files.put(path, Descriptor(path))
        try:
            if node.placement.chunks:
                return self._chunked(file, node, box, fallback)
            return self._contiguous(file, node, box)
        except EOFError:
            raise unreadable(node, box, "the file ends too early") from None

    def _make_room(self, nbytes: int) -> None:
        """Only the last read or two are asked for again. A larger cache would cost fresh pages, and save nothing."""
        self._decoded.limit = min(self._most_cached, max(self._decoded.limit, 2 * nbytes))

    def _contiguous(self, file: Descriptor, node: Node, box: Box) -> Array:
        start, run, within = _span(node.shape[: len(box)], box)
        itemsize, key = node.placement.itemsize, (node.file, node.path, start, run)
        data = self._decoded.get(key) if self._shared else None
        if data is None:
            data = self._buffers((math.prod(run) * itemsize,), np.dtype(np.uint8))
            file.read_into(node.address + start * itemsize, data.data)
            if self._shared:
                self._make_room(data.nbytes + 512)
                self._decoded.put(key, data, data.nbytes + 512)
        elements = _leaf_of(np.ndarray(run, node.leaf.record, data))
        return elements[within] if within else elements

    def _chunked(self, file: Descriptor, node: Node, box: Box, fallback: Fallback) -> Array:
        placement, leaf, fetch = node.placement, node.leaf, self._fetcher(file, node)
        out = self._buffers((*map(len, box), *leaf.shape), leaf.stored)
        size = math.prod(placement.chunks) * placement.itemsize
        plain = leaf.record.base.names is None
        doubtful = []

        def fill(chunk: tuple[Any, ...]) -> None:
            numbers, sources, targets, wholes, edges = zip(*chunk, strict=True)
            target, key = out[targets], (node.file, node.path, numbers)
            keep = self._shared or not all(wholes)
            data = self._decoded.get(key) if keep else None
            if data is None:
                in_place = plain and not keep and target.nbytes == size and target.flags.c_contiguous
                try:
                    if placement.raw_edges and any(edges):
                        raise _Doubtful
                    data = _decode(*fetch(numbers), placement, size, target if in_place else None)
                except _Doubtful:
                    doubtful.append(targets)
                    return
                if data is None:
                    return
                if len(data) != size:  # HDF5 would fill it up with whatever is in memory
                    raise unreadable(node, _part(box, targets), f"a chunk has {len(data):,} of {size:,} bytes")
                if keep:
                    self._decoded.put(key, data, size + 512)
            _copy(_leaf_of(np.ndarray(placement.chunks, leaf.record, data))[sources], target)

        chunks = list(itertools.product(*map(_cuts, box, placement.chunks, node.shape)))
        self._make_room(len(chunks) * (size + 512))
        self._parallel_map(fill, chunks)
        for targets in doubtful:
            out[targets] = fallback(node, _part(box, targets))
        return out

    def _fetcher(self, file: Descriptor, node: Node) -> Callable[[tuple[int, ...]], tuple[int, bytes]]:
        """A function from a chunk's place in the grid to its mask of skipped filters and its stored bytes."""
        chunks = node.placement.chunks
        largest = 2 * math.prod(chunks) * node.placement.itemsize + 4096

        def by_index(numbers: tuple[int, ...]) -> tuple[int, bytes]:
            address, stored, skipped = source[numbers].tolist()
            if address < 0 or not 0 < stored <= largest:
                raise _Doubtful
            return skipped, file.read(address, stored)

        def by_library(numbers: tuple[int, ...]) -> Any:
            try:
                return source.read_direct_chunk(tuple(map(operator.mul, numbers, chunks)))
            except (*HDF5_ERRORS, MemoryError):
                raise _Doubtful from None

        source: Any = self._index(node) if node.placement.indexed else self._library.dataset(node)
        return by_index if node.placement.indexed else by_library

    def _index(self, node: Node) -> Array:
        """For each chunk of the grid its address, size and skipped filters. The size is 0 if it is unwritten."""
        key = (node.file, node.path, node.address or stamp(node.placement.home or node.file), node.shape)
        if (index := _indexes.get(key)) is not None:
            return index
        chunks = node.placement.chunks
        grid = [-(-size // chunk) for size, chunk in zip(node.shape, chunks, strict=False)]
        listed = chunk_index(self._library.dataset(node)) if node.address is None else node.address
        rows = np.frombuffer(listed, np.int64).reshape(-1, 3 + len(chunks))
        rows = rows[(rows[:, 3:] < node.shape[: len(chunks)]).all(axis=1)]
        index = np.zeros((*grid, 3), np.int64)
        index[tuple((rows[:, 3:] // chunks).T)] = rows[:, :3]
        return _indexes.put(key, index, index.nbytes + 4096)


@functools.lru_cache(64)
def _cuts(indices: range, chunk: int, size: int) -> list[tuple[int, slice, slice, bool, bool]]:
    """Along one axis, for each chunk met: its number, what is taken from it, where that goes, whether that is
    all of it, and whether it juts out of the dataset."""
    cuts = []
    for start, stop in on_grid(indices, chunk):
        number = indices[start] // chunk
        length = min(chunk, size - number * chunk)
        taken = as_slice(indices[start:stop], number * chunk)
        cuts.append((number, taken, slice(start, stop), stop - start == length, length < chunk))
    return cuts


def _part(box: Box, slices: tuple[slice, ...]) -> Box:
    return tuple(indices[part] for indices, part in zip(box, slices, strict=True))


def _copy(source: Array, target: Array) -> None:
    run = source.shape[-1] * source.itemsize
    if run <= 64 and source.ndim > 1 and source.strides[-1] == target.strides[-1] == source.itemsize:
        source, target = source.view(f"V{run}"), target.view(f"V{run}")  # one step a run, not an inner loop
    target[...] = source


def _decode(skipped: int, data: Any, placement: Placement, size: int, into: Array | None) -> Any:
    """A chunk's bytes with its filters undone; or None, if they could go straight `into` their place."""
    filters = [each for place, each in enumerate(placement.filters) if not skipped >> place & 1]
    while filters:
        last = filters.pop()
        if last.id == DEFLATE:
            try:
                data = deflate.zlib_decompress(data, size + 4 * sum(each.id == FLETCHER32 for each in filters))
            except deflate.DeflateError:
                raise _Doubtful from None
        elif last.id != SHUFFLE:
            data = _without_fletcher32(data)
        elif into is not None and not filters and len(data) == size:
            _unshuffle(data, last.width, np.frombuffer(as_bytes(into), np.uint8))
            return None
        else:
            data = _unshuffle(data, last.width, np.empty(len(data), np.uint8))
    return data


def _unshuffle(data: Any, width: int, out: Array) -> Array:
    if not width:
        raise _Doubtful
    shuffled = np.frombuffer(data, np.uint8)
    whole = len(shuffled) - len(shuffled) % width
    planes, elements = shuffled[:whole].reshape(width, -1), out[:whole].reshape(-1, width)
    if width <= 16 and len(elements) > 256:  # four times as fast as one transposed copy
        first = int(width in (2, 4, 8))
        if first:  # a widening copy is vectorized, and a strided one is not
            elements.view(f"<u{width}")[:, 0] = planes[0]
        for byte in range(first, width):
            elements[:, byte] = planes[byte]
    else:
        elements[...] = planes.T
    out[whole:] = shuffled[whole:]
    return out


def _without_fletcher32(data: Any) -> Any:
    from numcodecs import Fletcher32

    try:
        if len(data) <= 4:
            raise _Doubtful
        return np.frombuffer(Fletcher32().decode(data), np.uint8)
    except RuntimeError:  # HDF5 also accepts the checksum that its early versions wrote
        raise _Doubtful from None
