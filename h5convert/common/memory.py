"""Bounded caches and recycled buffers. They take no lock, so a fork cannot leave one held."""

import contextlib
import math
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]
V = TypeVar("V")


def as_bytes(array: Array) -> memoryview:
    """The bytes of a C-contiguous array of any dtype, without a copy."""
    return array.reshape(-1).view(np.uint8).data


class Lru(Generic[V]):
    """Keeps the most recently used values up to a total weight, and always the newest one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._weight = 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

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
        entry = (value, weight)
        if self._entries.setdefault(key, entry) is entry:
            self._weight += weight
        while self._weight > self.limit and len(self._entries) > 1:
            self._evict()
        return value

    def _evict(self) -> None:
        with contextlib.suppress(KeyError):
            _, (_, weight) = self._entries.popitem(last=False)
            self._weight -= weight

    def discard(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._weight -= entry[1]


class Buffers:
    """An allocator that reuses memory once nothing refers to it, since fresh pages cost more than a copy."""

    SMALL = 1 << 17  # malloc recycles these by itself

    def __init__(self, spare: int) -> None:
        self._free: deque[Array] = deque(maxlen=spare)

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < self.SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, so that every view and tensor made from the result keeps `lease` alive.
        lease = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        return np.ndarray(shape, dtype, lease)

    def _take(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._free)):
                memory = self._free.pop()
                if size <= len(memory) <= 2 * size:
                    return memory
                self._free.appendleft(memory)
        return np.empty(size, np.uint8)
