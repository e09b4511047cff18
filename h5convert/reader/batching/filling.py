"""Stacks samples while they are made, so that each large array is copied while it is still in the CPU's cache.

Holding a whole batch of them first would also have malloc fetch fresh pages for each, which costs more than a crop.
The loop here runs once for each sample, beside a transform of some microseconds, so it calls as little as it can.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array
from h5convert.limits import LIMITS
from h5convert.reader.batching.samples import Key, Sample, TupleSample, entries, is_ragged
from h5convert.reader.batching.stacking import is_array, stack

_STAND_IN = np.uint8(0)  # takes the place in a sample of an array that is in the batch already
_KINDS = (Sample, TupleSample)


def stack_as_they_come(samples: Iterable[Any], count: int, allocate: Allocator) -> Any:
    """What `stack` makes of these `count` samples."""
    filled: dict[Key, Array] = {}
    stand_ins: dict[Key, Any] = {}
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


def _allocate_for(sample: Any, count: int, allocate: Allocator) -> dict[Key, Array]:
    """An array of the batch for each large array or tensor of its first sample."""
    if type(sample) not in _KINDS:
        return {}
    arrays = {key: _as_array(value) for key, value in entries(sample) if not is_ragged(sample, key)}
    return {
        key: allocate((count, *array.shape), array.dtype)
        for key, array in arrays.items()
        if array is not None and array.nbytes >= LIMITS.stacked_early_bytes and array.dtype.kind in "biufc"
    }


def _fill(filled: Mapping[Key, Array], number: int, sample: Any) -> bool:
    """Copy a sample's arrays into the batch, and say whether they are like those of the first sample."""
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


def _replaced(sample: Any, values: dict[Key, Any]) -> Any:
    """A copy of a sample with other values under these keys. The sample itself may be one that the user keeps."""
    copy: Any
    if type(sample) is Sample:
        copy = Sample(sample)
        dict.update(copy, values)
    else:
        copy = TupleSample([values.get(key, value) for key, value in enumerate(sample)])
    copy.stored_shapes = sample.stored_shapes
    copy.made_by = sample.made_by
    return copy


def _replaced_in_batch(batch: Any, filled: dict[Key, Array]) -> Any:
    if isinstance(batch, dict):
        return batch | filled
    return tuple(filled.get(key, value) for key, value in enumerate(batch))
