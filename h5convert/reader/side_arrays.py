"""Side arrays, which hold what is not cut into samples, such as the names of classes."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5convert.common.memory import Array, Indices, objects
from h5convert.format.manifest import Column
from h5convert.reader.rows import positions
from h5convert.reader.store import Store


class LazyArray:
    """A side array. It is indexed like a numpy array, and reads only the rows that the first index asks for."""

    def __init__(self, store: Store, column: Column, first: int, shape: tuple[int, ...]) -> None:
        self._store = store
        self._column = column
        self._first = first  # its first row in the column, which may hold the arrays of many roots
        self.shape = shape
        is_numbers = column.kind.field.dtype.kind not in "US" and column.kind.field.shape == column.encoding.shape
        self.dtype = column.kind.dtype if is_numbers else np.dtype(object)
        self.attrs = column.attrs
        self.enum = column.enum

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
            return self._read(np.zeros(1, np.int64)).reshape(())[key]

        indices = key if isinstance(key, tuple) else (key,)
        first = indices[0] if indices else slice(None)
        rest = indices[1:]
        if not _picks_rows(first):
            return self[:][key]

        # Read those rows. Then index them with the same kind of first index, so that numpy's rules hold for the rest.
        if isinstance(first, slice):
            return self._read(positions(first, len(self)))[(slice(None), *rest)]
        if np.ndim(first) == 0:
            return self._read(positions([operator.index(first)], len(self)))[(0, *rest)]
        rows = self._read(positions(np.asarray(first).reshape(-1), len(self)))
        index_shape = np.shape(first) if np.ndim(first) > 1 else (len(rows),)
        if not rest:
            return rows.reshape(*index_shape, *self.shape[1:])
        return rows[(np.arange(len(rows)).reshape(index_shape), *rest)]

    def _read(self, rows: Indices) -> Array:
        values = self._store.reader(self._column).take(self._first + rows)
        if not isinstance(values, list):
            return values
        if not values:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return np.stack(values) if self.ndim > 1 else objects(values)


def _picks_rows(index: Any) -> bool:
    """Return whether an index applies to the first axis, and to that axis alone."""
    if index is None or index is Ellipsis:
        return False
    is_mask = np.asarray(index).dtype == bool
    return not is_mask or np.ndim(index) == 1
