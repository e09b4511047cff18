"""Pads ragged fields to one shape for each batch, with numpy alone."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.reader.samples import Columns, EntryKey, batch_slices, is_ragged, sliced, stored_shape
from h5convert.reader.stacking import Stacker, by_entry, is_array, shapes_differ, stack_values
from h5convert.reader.views import Picks, View, read_batch

SHAPES = "_shape"
_ABSENT = object()


PadValue = Any
"""The number to pad with; or a mapping from field to number, in which a field that is not named gets 0."""


class Padded(NamedTuple):
    """A batch whose ragged fields are padded, and for each of those the true shapes, as int64 (samples, rank)."""

    columns: dict[Any, Any]
    shapes: dict[Any, Indices]


@dataclass(frozen=True)
class Padding:
    """The options of `pad_collate`. Both methods return the batch that it returns, but of numpy arrays."""

    value: PadValue = 0
    mask: Mapping[str, str] | None = None

    def gather(self, view: View, as_tuple: bool, at: Indices, batch_size: int, allocate: Allocator) -> list[Any]:
        """Read and pad batches in one pass, straight from a view."""
        value = self.value
        if as_tuple and isinstance(value, Mapping):
            value = {name: value.get(position, 0) for position, name in enumerate(view.names)}
        located = view.batch(at)
        stored_ragged = {
            name: picks for name, picks in located.items() if isinstance(picks, Picks) and _pads_itself(picks)
        }
        others = read_batch({name: picks for name, picks in located.items() if name not in stored_ragged}, allocate)
        parts = batch_slices(len(at), batch_size)
        batches = [Padded(dict.fromkeys([*located, *others]), {}) for _ in parts]
        for name, picks in stored_ragged.items():
            fill = fill_value(value, name, picks.source.field.dtype)
            for batch, (array, shapes) in zip(
                batches, picks.stored.take_padded(picks.rows, batch_size, fill, allocate), strict=True
            ):
                batch.columns[name], batch.shapes[name] = array, shapes
        for batch, part in zip(batches, parts, strict=True):
            for name, values in sliced(others, part).items():
                if isinstance(values, list):
                    _put_padded(batch, name, values, value, allocate)
                else:
                    batch.columns[name] = values
        return [self._finish(_by_position(batch) if as_tuple else batch, as_tuple, allocate) for batch in batches]

    def collate(self, samples: Sequence[Any], allocate: Allocator = np.empty, other: Stacker | None = None) -> Any:
        """Stack and pad samples of any kind. `other` is as in `stack`."""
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


def _pads_itself(picks: Picks) -> bool:
    """Return whether these are whole ragged arrays, which their column can read straight into a padded batch."""
    return picks.holds_arrays and picks.rows.ndim == 1 and picks.cut is None and None in picks.source.field.shape


def _by_position(padded: Padded) -> Padded:
    shapes = {position: padded.shapes[name] for position, name in enumerate(padded.columns) if name in padded.shapes}
    return Padded(dict(enumerate(padded.columns.values())), shapes)


def _may_vary(samples: Sequence[Any], key: EntryKey, value: Any) -> bool:
    """Return whether an entry whose shapes agree in this batch may vary in the next.

    If so, it is always in `_shape`.
    """
    if not is_array(value) or not len(value.shape):
        return False
    return any(stored_shape(sample, key) != value.shape for sample in samples)


def _check_entry(padded: Padded, key: EntryKey, option: str) -> None:
    if key not in padded.columns:
        hint = nearest(str(key), map(str, padded.columns))
        raise InvalidArgument(f"pad_collate's {option} names {key!r}, which the samples lack. {hint}")


def _check_free(batch: Columns, name: str) -> None:
    if name in batch:
        raise InvalidArgument(f"the field {name!r} has a name that pad_collate needs. Rename it with -f NAME=PATH.")


def fill_value(value: PadValue, key: EntryKey, dtype: np.dtype[Any]) -> Any:
    """Return the number that a field is padded with, in its dtype. A number that this dtype would change is refused."""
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
    """Return a number in a dtype, or None if an integer dtype cannot hold it exactly."""
    with np.errstate(all="ignore"):
        fill = np.asarray(number).astype(dtype)
    if fill.ndim or (dtype.kind in "biu" and fill.item() != number):
        return None
    return fill[()]


def _put_padded(padded: Padded, key: EntryKey, values: list[Any], value: PadValue, allocate: Allocator) -> None:
    """Pad arrays, or nested lists of them, into one entry of a batch. Anything else, such as text, stays a list."""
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
    """Return the shape of nested lists, and their items end to end. Shorter lists are filled up with `_ABSENT`."""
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
    """Return a boolean array in the shape of a padded entry, which is true where a value is real."""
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
