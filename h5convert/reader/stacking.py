"""Stacks samples into a batch, with numpy alone."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader import csr
from h5convert.reader.samples import Columns, EntryKey, Sample, TupleSample, entries, is_ragged

_STAND_IN = np.uint8(0)  # takes the place in a sample of an array that is in the batch already
_KINDS = (Sample, TupleSample)


Stacker = Callable[[list[Any]], Any]
"""A function that stacks values which are not numpy's, such as tensors, into one entry of a batch."""


def as_batch(columns: Columns, as_tuple: bool) -> Any:
    """Return the columns of a batch as a dict, or as a tuple if its samples are tuples."""
    return tuple(columns.values()) if as_tuple else columns


def stack(samples: Sequence[Any], allocate: Allocator = np.empty, other: Stacker | None = None) -> Any:
    """Stack samples into a batch of numpy arrays, with the structure that torch's default collation would give it.

    Ragged fields, text, and arrays whose shapes differ come as lists. `other` stacks the values that are not numpy's,
    such as tensors and Python's numbers.
    """
    first = samples[0]
    if not isinstance(first, Mapping | tuple | list):
        return stack_entry(samples, None, list(samples), allocate, other)

    batch = {key: stack_entry(samples, key, values, allocate, other) for key, values in by_entry(samples).items()}
    if isinstance(first, Mapping):
        return batch
    if hasattr(first, "_fields"):
        return type(first)(*batch.values())
    return list(batch.values()) if isinstance(first, list) else tuple(batch.values())


def by_entry(samples: Sequence[Any]) -> dict[Any, list[Any]]:
    """Regroup samples into a list of values for each name or position. All must have the same entries."""
    first = samples[0]
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    try:
        if len(set(map(len, samples))) == 1:
            return {key: [sample[key] for sample in samples] for key in keys}
    except KeyError:
        pass
    found = {repr(list(sample)) if isinstance(sample, Mapping) else f"{len(sample)} values" for sample in samples}
    raise InvalidArgument(
        f"the samples of a batch must have the same entries, but some have {' and some '.join(sorted(found)[:2])}. "
        "Have the transform return the same entries for each, and arrays for what differs in length."
    )


def stack_entry(
    samples: Sequence[Any], key: EntryKey | None, values: list[Any], allocate: Allocator, other: Stacker | None
) -> Any:
    """Stack the values of one entry of some samples, and warn if a transform gave them different shapes or types."""
    if key is not None and all(is_ragged(sample, key) for sample in samples):
        return values
    if shapes_differ(values):
        remedy = "so the batch has a list there. Return one shape, or pad with collate_fn=pad_collate"
        _warn_of_odd_sample(samples, key, [f"the shape {tuple(np.shape(value))}" for value in values], remedy)
        return values
    if getattr(samples[0], "made_by", None) and not isinstance(values[0], str | bytes | Mapping | tuple | list):
        types = [getattr(value, "dtype", None) or type(value).__name__ for value in values]
        if types.count(types[0]) < len(types):
            remedy = "so the batch has a wider type than others do. Return one dtype"
            _warn_of_odd_sample(samples, key, [f"the type {each}" for each in types], remedy)
    return stack_values(values, allocate, other)


def _warn_of_odd_sample(samples: Sequence[Any], key: EntryKey | None, kinds: list[str], remedy: str) -> None:
    """Warn of the sample whose entry differs from the others, once for each transform. `kinds` describes each."""
    usual = Counter(kinds).most_common(1)[0][0]
    odd = next((number for number, kind in enumerate(kinds) if kind != usual), 0)
    origin, index = getattr(samples[odd], "made_by", None) or (None, 0)
    if origin and key not in origin.told and kinds[odd] != usual:
        origin.told.add(key)
        warnings.warn(
            f"the transform {origin.transform} gave {key!r} {kinds[odd]} for sample {index}, and {usual} for others, "
            f"{remedy}.",
            H5ConvertWarning,
            stacklevel=2,
        )


def is_array(value: Any) -> bool:
    """Return whether a value is a numpy array or number, or something like one, such as a tensor."""
    return hasattr(value, "__array__") and hasattr(value, "shape") and not isinstance(value, str | bytes)


def shapes_differ(values: list[Any]) -> bool:
    return is_array(values[0]) and len({getattr(value, "shape", ()) for value in values}) > 1


def stack_values(values: list[Any], allocate: Allocator, other: Stacker | None) -> Any:
    """Stack values of one shape into an array with one more axis. Text stays a list."""
    first = values[0]
    if isinstance(first, str | bytes):
        return values
    if all(issubclass(kind, np.ndarray | np.generic) for kind in set(map(type, values))):
        return _stack_arrays(values, allocate)
    if csr.is_sparse(first):
        return csr.stacked(values)
    if other is not None:
        return other(values)
    if isinstance(first, Mapping | tuple | list):
        return stack(values, allocate)
    if isinstance(first, int | float | complex) or is_array(first):
        return _stack_foreign(values, allocate)
    return values


def _stack_arrays(arrays: list[Any], allocate: Allocator) -> Array:
    dtype = np.result_type(*{array.dtype for array in arrays})
    # By its string, since torch knows only one of the two names that numpy has for uint64.
    out = allocate((len(arrays), *arrays[0].shape), np.dtype(dtype.str) if dtype.kind == "u" else dtype)
    if out.ndim == 1:
        out[...] = arrays
    else:
        for number, array in enumerate(arrays):
            out[number] = array
    return out


def _stack_foreign(values: list[Any], allocate: Allocator) -> Any:
    try:
        arrays = [np.asarray(value) for value in values]
    except TypeError:  # tensors of a type that numpy lacks, such as bfloat16, stay tensors
        out = values[0].new_empty((len(values), *values[0].shape))
        for number, value in enumerate(values):
            out[number] = value
        return out
    return _stack_arrays(arrays, allocate)


def stack_as_they_come(samples: Iterable[Any], count: int, allocate: Allocator) -> Any:
    """Stack `count` samples as `stack` does, but copy each large array as soon as its sample is made.

    That array is then still in the CPU's cache. Holding a whole batch of them first would also make malloc fetch fresh
    pages for each, which costs more than a crop.
    """
    filled: dict[EntryKey, Array] = {}
    stand_ins: dict[EntryKey, Any] = {}
    rests: list[Any] = []
    for number, sample in enumerate(samples):
        if number == 0:
            filled = _allocate_for(sample, count, allocate)
            stand_ins = dict.fromkeys(filled, _STAND_IN)
        if filled and not _fill(filled, number, sample):
            # This sample is unlike the first. Give the earlier ones their arrays back, and leave it all to `stack`.
            rests = [_replaced(rest, {key: out[k] for key, out in filled.items()}) for k, rest in enumerate(rests)]
            filled = {}
        rests.append(_replaced(sample, stand_ins) if filled else sample)
    batch = stack(rests, allocate)
    return _replaced_in_batch(batch, filled) if filled else batch


def _allocate_for(sample: Any, count: int, allocate: Allocator) -> dict[EntryKey, Array]:
    """Allocate an array of the batch for each large array or tensor of its first sample."""
    if type(sample) not in _KINDS:
        return {}
    arrays = {key: _as_array(value) for key, value in entries(sample) if not is_ragged(sample, key)}
    return {
        key: allocate((count, *array.shape), array.dtype)
        for key, array in arrays.items()
        if array is not None and array.nbytes >= LIMITS.stacked_early_bytes and array.dtype.kind in "biufc"
    }


def _fill(filled: Mapping[EntryKey, Array], number: int, sample: Any) -> bool:
    """Copy a sample's large arrays into the batch. Return False if they are unlike those of the first sample."""
    if type(sample) not in _KINDS:
        return False
    for key, out in filled.items():
        try:
            value = sample[key]
        except LookupError:
            return False
        array = value if type(value) is np.ndarray else _as_array(value)
        row = out[number]
        if array is None or array.shape != row.shape or array.dtype != row.dtype:
            return False
        row[...] = array
    return True


def _as_array(value: Any) -> Array | None:
    try:
        return np.asarray(value) if is_array(value) and value.shape else None
    except TypeError:  # a tensor of a type that numpy lacks
        return None


def _replaced(sample: Any, values: dict[EntryKey, Any]) -> Any:
    """Return a copy of a sample with other values under some keys. The user may be keeping the sample itself."""
    copy: Any
    if type(sample) is Sample:
        copy = Sample(sample)
        dict.update(copy, values)
    else:
        copy = TupleSample([values.get(key, value) for key, value in enumerate(sample)])
    copy.stored_shapes = sample.stored_shapes
    copy.made_by = sample.made_by
    return copy


def _replaced_in_batch(batch: Any, filled: dict[EntryKey, Array]) -> Any:
    if isinstance(batch, dict):
        return batch | filled
    return tuple(filled.get(key, value) for key, value in enumerate(batch))
