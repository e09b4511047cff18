"""Type names for arrays, a bounded cache, and recycled buffers. None takes a lock, so a fork cannot leave one held."""

import math
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from h5convert.limits import LIMITS

Array = NDArray[Any]
Indices = NDArray[np.int64]

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""A function like `np.empty`: it returns an uninitialised, C-contiguous array of a shape and a dtype."""


V = TypeVar("V")


def as_uint8(array: Array) -> Array:
    """Return the bytes of a C-contiguous array of any dtype as a flat uint8 array, without a copy."""
    return array.reshape(-1).view(np.uint8)


def as_bytes(array: Array) -> memoryview:
    """Return the bytes of a C-contiguous array of any dtype as a flat memoryview, without a copy."""
    return array.reshape(-1).view(np.uint8).data


class Lru(Generic[V]):
    """A cache that keeps the most recently used values up to a total weight. Threads may share it.

    The newest value is always kept, even if it alone weighs more than the limit.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._weight = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()  # each value and its weight, oldest first

    def get(self, key: Hashable) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        try:  # noqa: SIM105 (a hot path)
            self._entries.move_to_end(key)
        except KeyError:  # another thread has just evicted it
            pass
        return entry[0]

    def put(self, key: Hashable, value: V, weight: int = 1) -> V:
        """Store a value unless its key has one already, and return the given value."""
        entry = (value, weight)
        is_new = self._entries.setdefault(key, entry) is entry
        if is_new:
            self._weight += weight
        while self._weight > self.limit and len(self._entries) > 1:
            self._evict_oldest()
        return value

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            self._weight -= entry[1]

    def _evict_oldest(self) -> None:
        try:
            _, (_, weight) = self._entries.popitem(last=False)
        except KeyError:  # other threads have emptied it
            return
        self._weight -= weight


class Buffers:
    """An Allocator that reuses the memory of arrays that are no longer referenced.

    Fresh pages cost more than a copy.
    """

    def __init__(self, spare: int) -> None:
        """At most `spare` unused buffers are kept."""
        self._free: deque[Array] = deque(maxlen=spare)
        # A dead weak reference calls nothing, so each is kept here.
        self._lent: dict[int, tuple[weakref.ref[Array], Array]] = {}

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < LIMITS.recycled_bytes or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, so that every view and tensor made from the result keeps `lease` alive.
        lease = np.frombuffer(memory.data, np.uint8, size)
        watcher = weakref.ref(lease, self._give_back)
        self._lent[id(watcher)] = (watcher, memory)
        return np.ndarray(shape, dtype, lease)

    def _give_back(self, watcher: "weakref.ref[Array]") -> None:
        _, memory = self._lent.pop(id(watcher))
        self._free.append(memory)

    def _take(self, size: int) -> Array:
        """Return the most recently freed buffer that is large enough and at most half wasted, or else a new one."""
        for _ in range(len(self._free)):
            try:
                memory = self._free.pop()
            except IndexError:  # another thread took the last
                break
            if size <= len(memory) <= 2 * size:
                return memory
            self._free.appendleft(memory)
        return np.empty(size, np.uint8)


def objects(items: list[Any]) -> Array:
    """Return a list as a one-dimensional array of objects, even if its items are arrays that could be stacked."""
    return np.fromiter(items, object, len(items))


def copied(values: Array, allocate: Allocator) -> Array:
    """Return a copy of an array in memory from `allocate`."""
    copy = allocate(values.shape, values.dtype)
    copy[...] = values
    return copy
