"""Side arrays, read lazily."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5convert.common.memory import Array
from h5convert.format.columns import objects
from h5convert.format.manifest import Column
from h5convert.reader.rows import positions
from h5convert.reader.store import Store


class LazyArray:
    """Indexed like a numpy array, and reads only the rows that the first index asks for."""

    def __init__(self, store: Store, column: Column, first: int, shape: tuple[int, ...]) -> None:
        self._store, self._column, self._first = store, column, first
        self.shape = shape
        self.dtype = np.dtype(column.encoding.dtype if column.encoding.element == "number" else object)
        self.attrs, self.enum = column.attrs, column.enum

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<side array {self.shape} of {self.dtype}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length; read it with [()]")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> Any:
        if not self.shape:
            return self._stack(self._store.reader(self._column).read(self._first, self._first + 1)).reshape(())[key]
        first, *rest = key if isinstance(key, tuple) and key else (slice(None) if isinstance(key, tuple) else key,)
        if first is None or first is Ellipsis or (np.ndim(first) != 1 and np.asarray(first).dtype == bool):
            return self[:][key]
        if isinstance(first, slice):
            return self._rows(positions(first, len(self)))[(slice(None), *rest)]
        if not np.ndim(first):
            return self._rows(positions([operator.index(first)], len(self)))[(0, *rest)]
        wanted = positions(np.asarray(first).reshape(-1), len(self))
        shape = np.shape(first) if np.ndim(first) > 1 else wanted.shape
        if not rest:
            return self._rows(wanted).reshape(*shape, *self.shape[1:])
        return self._rows(wanted)[(np.arange(len(wanted)).reshape(shape), *rest)]

    def _rows(self, rows: Array) -> Array:
        return self._stack(self._store.reader(self._column).take(rows + self._first))

    def _stack(self, rows: Array | list[Any]) -> Array:
        if not isinstance(rows, list):
            return rows
        if not rows:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return np.stack(rows) if self.ndim > 1 else objects(rows)
