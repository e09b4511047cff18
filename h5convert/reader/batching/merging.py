"""The columns of one batch, put together from those of several datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.reader.batching.samples import Columns
from h5convert.reader.store.fields import Field


class Merged:
    """A batch of `size` samples that is being filled. Its columns take the types of `fields`."""

    def __init__(self, size: int, fields: Mapping[str, Field], allocate: Allocator) -> None:
        self.columns: Columns = {}
        self._size = size
        self._fields = fields
        self._allocate = allocate

    def put(self, columns: Columns, places: Indices) -> None:
        """Put these samples at these places of the batch."""
        self._put(self.columns, columns, places, self._fields)

    def _put(self, targets: Columns, columns: Columns, places: Indices, fields: Mapping[str, Field]) -> None:
        for name, values in columns.items():
            if isinstance(values, dict):
                self._put(targets.setdefault(name, {}), values, places, {})
                continue
            field = fields.get(name)
            if name not in targets:
                targets[name] = self._new_column(values, field)
            target = targets[name]
            if isinstance(target, list):
                for place, value in zip(places.tolist(), values, strict=True):
                    target[place] = _widened(value, field)
            elif not _fits(values, target):
                raise InvalidArgument(
                    f"the transforms of the rows in these windows change {name!r}, so the parts cannot be gathered as "
                    "they are stored. Take the samples one by one, or through a loader."
                )
            else:
                _scatter(target, places, values)

    def _new_column(self, values: Array | list[Any], field: Field | None) -> Array | list[Any]:
        if isinstance(values, list) or (field and None in field.shape):
            return [None] * self._size
        return self._allocate((self._size, *values.shape[1:]), field.dtype if field else values.dtype)


def _fits(values: Array | list[Any], target: Array) -> bool:
    if isinstance(values, list) or values.shape[1:] != target.shape[1:]:
        return False
    return values.dtype == target.dtype or bool(np.can_cast(values.dtype, target.dtype))


def _scatter(target: Array, places: Indices, values: Array) -> None:
    """`target[places] = values`. numpy does it up to twice as fast when it takes each row for one item."""
    if values.ndim == 1 or not values.size or values.dtype != target.dtype or values.dtype.hasobject:
        target[places] = values
        return
    row = np.dtype((np.void, values[0].nbytes))
    target.reshape(-1).view(row)[places] = np.ascontiguousarray(values).reshape(-1).view(row)


def _widened(value: Any, field: Field | None) -> Any:
    """A ragged value in the common type."""
    if isinstance(value, list):
        return [_widened(item, field) for item in value]
    if field and isinstance(value, np.ndarray):
        return value.astype(np.promote_types(value.dtype, field.dtype), copy=False)
    return value
