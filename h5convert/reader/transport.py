"""Moves batches from a worker to the loop through shared memory, without copying their large arrays."""

import io
import math
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array
from h5convert.limits import LIMITS
from h5convert.storage.maps import SharedMemory

_ALIGNMENT = 64  # as torch and JAX align their own arrays


Reducer = Callable[[object], Any]


class BufferSpan(NamedTuple):
    """A range of bytes in a shared buffer."""

    start: int
    stop: int


class Parcel(NamedTuple):
    """Says where the batches of a job lie in a shared buffer."""

    arrays: list[BufferSpan]
    rest: BufferSpan  # a pickle of all else, which comes last
    warnings: tuple[str, ...] = ()  # of ours, for the loop's process to give


class ParcelPacker:
    """Fills one shared buffer with the batches of one job, in a worker."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._used = 0
        self._allocated: list[tuple[Array, int]] = []  # each with its place in the buffer

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < LIMITS.shared_array_bytes or dtype.hasobject:
            return np.empty(shape, dtype)
        span = self._reserve(size)
        array: Array = np.ndarray(shape, dtype, self._memory.view(span.stop), span.start)
        self._allocated.append((array, span.start))
        return array

    def pack(self, batches: list[Any], reduce: Reducer | None) -> Parcel:
        """Pickle batches, with their large arrays left in the buffer. `reduce` may say how to pickle an object."""
        arrays: list[BufferSpan] = []

        def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) < LIMITS.shared_array_bytes:
                return True
            arrays.append(self._find(data) or self._store(data))
            return False

        stream = io.BytesIO()
        pickler = _BatchPickler(stream, protocol=5, buffer_callback=stays_in_the_pickle)
        pickler.reduce = reduce
        pickler.dump(batches)
        return Parcel(arrays, self._store(stream.getbuffer()))

    def _reserve(self, size: int) -> BufferSpan:
        start = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        self._used = start + size
        return BufferSpan(start, self._used)

    def _find(self, data: memoryview) -> BufferSpan | None:
        """Return where some bytes lie in the shared buffer, if they are part of an array from `allocate`."""
        address = np.frombuffer(data, np.uint8).ctypes.data
        for array, start in self._allocated:
            offset = address - array.ctypes.data
            if 0 <= offset <= array.nbytes - len(data):
                return BufferSpan(start + offset, start + offset + len(data))
        return None

    def _store(self, data: memoryview) -> BufferSpan:
        span = self._reserve(len(data))
        self._memory.view(span.stop)[span.start : span.stop] = data
        return span


class _BatchPickler(pickle.Pickler):
    reduce: Reducer | None = None

    def reducer_override(self, value: object) -> Any:
        return self.reduce(value) if self.reduce else NotImplemented


def unpack_in_place(memory: SharedMemory, parcel: Parcel, release: Callable[[], None]) -> list[Any]:
    """Return batches whose large arrays stay in the shared buffer. `release` is called once nothing refers to them."""
    # Every array, view and tensor that is made from `lease` keeps it alive.
    lease = np.frombuffer(memory.view(parcel.rest.stop), np.uint8)
    weakref.finalize(lease, release).atexit = False
    return _unpickle(lease.data, parcel, [lease[start:stop] for start, stop in parcel.arrays])


def unpack_copies(memory: SharedMemory, parcel: Parcel, allocate: Allocator) -> list[Any]:
    """Return copies of the batches, so that the shared buffer is free at once."""
    view = memory.view(parcel.rest.stop)
    copies = []
    for start, stop in parcel.arrays:
        copy = allocate((stop - start,), np.dtype(np.uint8))
        copy[:] = np.frombuffer(view[start:stop], np.uint8)
        copies.append(copy)
    return _unpickle(view, parcel, copies)


def _unpickle(view: memoryview, parcel: Parcel, arrays: list[Array]) -> list[Any]:
    batches: list[Any] = pickle.loads(view[parcel.rest.start : parcel.rest.stop], buffers=arrays)
    return batches
