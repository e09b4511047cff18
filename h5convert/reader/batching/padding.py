"""Ragged values padded to one shape, in numpy alone."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.reader.batching.samples import Columns, Key, is_ragged, stored_shape
from h5convert.reader.batching.stacking import Stacker, by_entry, is_array, shapes_differ, stack_values

SHAPES = "_shape"
_ABSENT = object()

PadValue = Any
"""A number, or a mapping of field to number, in which those that are not named get 0."""


class Padded(NamedTuple):
    """Columns whose ragged arrays are padded, and for each of those the true shapes, as int64 (samples, rank)."""

    columns: dict[Any, Any]
    shapes: dict[Any, Indices]


class Gathers(Protocol):
    """What padding needs of a BatchDataset."""

    as_tuple: bool

    @property
    def fields(self) -> Mapping[str, Any]: ...

    def gather_padded(self, at: Indices, batch_size: int, value: PadValue, allocate: Allocator) -> list[Padded]: ...


@dataclass(frozen=True)
class Padding:
    """The options of `pad_collate`. Both methods give the batch that it gives, but of numpy arrays."""

    value: PadValue = 0
    mask: Mapping[str, str] | None = None

    def gather(self, dataset: Gathers, at: Indices, batch_size: int, allocate: Allocator) -> list[Any]:
        """Batches straight from a plain dataset, in one pass."""
        value = self.value
        if dataset.as_tuple and isinstance(value, Mapping):
            value = {name: value.get(position, 0) for position, name in enumerate(dataset.fields)}
        batches = []
        for columns, shapes in dataset.gather_padded(at, batch_size, value, allocate):
            if dataset.as_tuple:
                shapes = {position: shapes[name] for position, name in enumerate(columns) if name in shapes}
                columns = dict(enumerate(columns.values()))
            batches.append(self._finish(Padded(columns, shapes), dataset.as_tuple, allocate))
        return batches

    def collate(self, samples: Sequence[Any], allocate: Allocator = np.empty, other: Stacker | None = None) -> Any:
        """From any samples. `other` is as in `stack`."""
        if not isinstance(samples[0], Mapping | tuple | list):
            samples = [(sample,) for sample in samples]
        padded = Padded({}, {})
        for key, values in by_entry(samples).items():
            if all(is_ragged(sample, key) for sample in samples) or shapes_differ(values):
                _put_padded(padded, key, values, self.value, allocate)
                continue
            padded.columns[key] = stack_values(values, allocate, other)
            if _may_vary(samples, key, values[0]):
                padded.shapes[key] = _shapes_of(values, allocate)
        return self._finish(padded, not isinstance(samples[0], Mapping), allocate)

    def _finish(self, padded: Padded, as_tuple: bool, allocate: Allocator) -> Any:
        if isinstance(self.value, Mapping):
            for key in self.value:
                _check_entry(padded, key, "value")
        if as_tuple:
            if self.mask:
                raise InvalidArgument("pad_collate's mask adds an entry by name, so it needs dicts, not tuples.")
            return (*padded.columns.values(), padded.shapes)

        batch = dict(padded.columns)
        for name, mask_name in self._masks().items():
            _check_entry(padded, name, "mask")
            _check_free(batch, mask_name)
            batch[mask_name] = _mask_of(padded, name, allocate)
        _check_free(batch, SHAPES)
        batch[SHAPES] = padded.shapes
        return batch

    def _masks(self) -> Mapping[str, str]:
        if self.mask is not None and not isinstance(self.mask, Mapping):
            raise InvalidArgument(f'mask must be like {{"input_ids": "attention_mask"}}, not {self.mask!r}.')
        return self.mask or {}


def _may_vary(samples: Sequence[Any], key: Key, value: Any) -> bool:
    """Whether an entry whose shapes agree in this batch may have others in the next. All batches get the same keys."""
    if not is_array(value) or not len(value.shape):
        return False
    return any(stored_shape(sample, key) != value.shape for sample in samples)


def _check_entry(padded: Padded, key: Key, option: str) -> None:
    if key not in padded.columns:
        hint = nearest(str(key), map(str, padded.columns))
        raise InvalidArgument(f"pad_collate's {option} names {key!r}, which the samples lack. {hint}")


def _check_free(batch: Columns, name: str) -> None:
    if name in batch:
        raise InvalidArgument(f"the field {name!r} has a name that pad_collate needs. Rename it with -f NAME=PATH.")


def fill_value(value: PadValue, key: Key, dtype: np.dtype[Any]) -> Any:
    """What this field is padded with. A number that its type would change is refused."""
    number = value.get(key, 0) if isinstance(value, Mapping) else value
    try:
        fill = _converted(number, dtype)
    except (TypeError, ValueError, OverflowError):  # it is no number
        fill = None
    if fill is None:
        raise InvalidArgument(
            f"{key!r} is {dtype}, so it cannot be padded with {number!r}. "
            f"Give each field a number of its own, as in {{{key!r}: 0}}, or convert it to a wider type."
        )
    return fill


@functools.lru_cache(maxsize=64, typed=True)
def _converted(number: Any, dtype: np.dtype[Any]) -> Any:
    """None if it is not the same number in an integer type."""
    with np.errstate(all="ignore"):
        fill = np.asarray(number).astype(dtype)
    if fill.ndim or (dtype.kind in "biu" and fill.item() != number):
        return None
    return fill[()]


def pad_columns(columns: Columns, value: PadValue, allocate: Allocator) -> Padded:
    """Gathered columns, with their lists of arrays padded."""
    padded = Padded({}, {})
    for name, values in columns.items():
        put_column(padded, name, values, value, allocate)
    return padded


def put_column(padded: Padded, name: str, values: Any, value: PadValue, allocate: Allocator) -> None:
    if isinstance(values, list):
        _put_padded(padded, name, values, value, allocate)
    else:
        padded.columns[name] = values


def _put_padded(padded: Padded, key: Key, values: list[Any], value: PadValue, allocate: Allocator) -> None:
    """Add arrays, or lists of them, as one array. Anything else, such as text, stays a list."""
    outer_shape, items = _unnested(values)
    present = [item for item in items if item is not _ABSENT]
    if not present or not all(map(is_array, present)):
        padded.columns[key] = values
        return

    first = np.asarray(present[0])
    blank = np.empty((0,) * first.ndim, first.dtype)
    arrays = [blank if item is _ABSENT else np.asarray(item) for item in items]
    if len({array.ndim for array in arrays}) > 1:
        raise InvalidArgument(f"{key!r} cannot be padded, since its arrays differ in their number of axes.")
    shapes = _shapes_of(arrays, allocate)
    largest = shapes.max(axis=0).tolist()
    dtype = np.result_type(*{array.dtype for array in arrays})
    out = allocate((len(arrays), *largest), dtype)
    out[...] = fill_value(value, key, dtype)
    if len(largest) == 1:  # as with tokens, where building the slices would cost more than the copy
        for number, array in enumerate(arrays):
            out[number, : len(array)] = array
    else:
        for target, array in zip(out, arrays, strict=True):
            target[tuple(map(slice, array.shape))] = array
    padded.columns[key] = out.reshape(*outer_shape, *largest)
    padded.shapes[key] = shapes.reshape(*outer_shape, len(largest))


def _unnested(values: list[Any]) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their items end to end. The shorter lists are filled up with `_ABSENT`."""
    shape = [len(values)]
    while values and all(value is _ABSENT or isinstance(value, list) for value in values):
        lists: list[list[Any]] = [[] if value is _ABSENT else value for value in values]
        longest = max(map(len, lists))
        shape.append(longest)
        values = []
        for each in lists:
            values += each
            values += [_ABSENT] * (longest - len(each))
    return shape, values


def _shapes_of(arrays: list[Any], allocate: Allocator) -> Indices:
    shapes = allocate((len(arrays), len(arrays[0].shape)), np.dtype(np.int64))
    shapes[...] = [tuple(array.shape) for array in arrays]
    return shapes


def _mask_of(padded: Padded, name: str, allocate: Allocator) -> Array:
    """Of the shape of the padded entry, and true where a value is real."""
    values = padded.columns[name]
    if not is_array(values):
        raise InvalidArgument(f"pad_collate's mask names {name!r}, which is not an array of numbers.")
    mask = allocate(tuple(values.shape), np.dtype(bool))
    mask[...] = True
    shapes = padded.shapes.get(name)
    if shapes is None:
        return mask

    *outer_shape, rank = shapes.shape
    for axis, size in enumerate(mask.shape[len(outer_shape) :]):
        is_real = np.arange(size) < shapes[..., axis, None]
        along_axis = [size if each == axis else 1 for each in range(rank)]
        mask &= is_real.reshape(*outer_shape, *along_axis)
    return mask
