"""Stacks samples while they are made, so that each large array is copied while it is still in the CPU's cache.

Holding a whole batch of them first would also have malloc fetch fresh pages for each, which costs more than a crop.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array
from h5convert.reader.samples import Key, Sample, TupleSample, entries, is_ragged
from h5convert.reader.stacking import is_array, stack

FILLED_BYTES = 4096  # an array of this size is worth filling in at once; `stack` takes care of all else
_FILLED = np.uint8(0)  # stands in a sample for an array that is in the batch already


def stack_as_they_come(samples: Iterable[Any], count: int, allocate: Allocator) -> Any:
    """What `stack` makes of these `count` samples."""
    stacked: dict[Key, Array] = {}
    rests: list[Any] = []
    for number, sample in enumerate(samples):
        if number == 0:
            stacked = _allocate_for(sample, count, allocate)
        for key, out in list(stacked.items()):
            if not _fill(out, number, sample, key):
                del stacked[key]
                rests = [_replaced(rest, {key: row}) for rest, row in zip(rests, out, strict=False)]
        rests.append(_replaced(sample, dict.fromkeys(stacked, _FILLED)))
    return _replaced(stack(rests, allocate), stacked)


def _allocate_for(sample: Any, count: int, allocate: Allocator) -> dict[Key, Array]:
    """An array of the batch for each large array of its first sample."""
    if type(sample) not in (Sample, TupleSample):
        return {}
    arrays = {key: _as_array(sample, key) for key, _ in entries(sample)}
    return {
        key: allocate((count, *array.shape), array.dtype)
        for key, array in arrays.items()
        if array is not None and array.nbytes >= FILLED_BYTES and array.dtype.kind in "biufc"
    }


def _fill(out: Array, number: int, sample: Any, key: Key) -> bool:
    """Copy a sample's entry into the batch, if it is like that of the first sample."""
    array = _as_array(sample, key) if type(sample) in (Sample, TupleSample) else None
    if array is None or array.dtype != out.dtype or array.shape != out.shape[1:]:
        return False
    out[number] = array
    return True


def _as_array(sample: Any, key: Key) -> Array | None:
    """An entry that is an array or a tensor, and not part of a ragged field."""
    try:
        value = sample[key]
        return np.asarray(value) if is_array(value) and not is_ragged(sample, key) else None
    except (LookupError, TypeError):  # a sample with other entries, or a type that numpy lacks
        return None


def _replaced(original: Any, values: dict[Key, Any]) -> Any:
    """A copy of a sample or a batch, with other values under these keys. The original may be the user's own."""
    if not values:
        return original
    copy: Any
    if isinstance(original, dict):
        copy = type(original)(original | values)
    else:
        copy = type(original)(values.get(key, value) for key, value in enumerate(original))
    if isinstance(original, Sample | TupleSample):
        copy.stored_shapes = original.stored_shapes
    return copy
