"""Batches as tensors. Importing this teaches torch's default collation about our samples."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from h5convert.common.memory import Allocator, Array
from h5convert.errors import InvalidArgument
from h5convert.reader.batches import Batch, Columns, Sample, TupleSample


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None  # long doubles and times stay in numpy


def _in_tensors(make: Callable[[int, torch.dtype], torch.Tensor]) -> Allocator:
    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size, kind = math.prod(shape), _torch_dtype(dtype)
        return make(size, kind).numpy().reshape(shape) if size and kind else np.empty(shape, dtype)

    return allocate


def _shared_tensor(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(torch.UntypedStorage._new_shared(size * dtype.itemsize))  # type: ignore[no-untyped-call]


_shared = _in_tensors(_shared_tensor)
pinned = _in_tensors(lambda size, dtype: torch.empty(size, dtype=dtype, pin_memory=True))


def batch_allocator(otherwise: Allocator = np.empty) -> Allocator:
    """A worker gathers straight into shared memory. That saves a copy, and a full /dev/shm raises, not hangs."""
    return _shared if get_worker_info() else otherwise


def to_tensor(array: Array) -> Any:
    """Without a copy. Memory that came from torch stays in its storage, which knows that it is shared or pinned."""
    if _torch_dtype(array.dtype) is None:
        return array
    owner: Any = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, torch.Tensor) and owner.ndim == 1 and array.size and array.flags.c_contiguous:
        start = (array.ctypes.data - owner.data_ptr()) // array.itemsize
        return owner[start : start + array.size].view(array.shape)
    return torch.from_numpy(array)


def to_tensors(columns: Columns, as_tuple: bool, allocate: Allocator | None = None) -> Any:
    batch = {name: _column(values, allocate) for name, values in columns.items()}
    return tuple(batch.values()) if as_tuple else batch


def _column(values: Any, allocate: Allocator | None) -> Any:
    if isinstance(values, np.ndarray):
        return to_tensor(values)
    return to_tensors(values, False) if isinstance(values, dict) else _ragged(values, allocate)


def _ragged(values: list[Any], allocate: Allocator | None) -> list[Any]:
    """Nested lists of arrays as lists of tensors. Text stays as it is."""
    arrays: list[Array] = []

    def outline(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(outline, value))
        if isinstance(value, np.ndarray) and _torch_dtype(value.dtype):
            arrays.append(value)
            return value.shape
        return value

    shapes = outline(values)
    if not arrays:
        return values
    dtype = np.result_type(*{array.dtype for array in arrays})
    flat = (allocate or batch_allocator())((sum(array.size for array in arrays),), dtype)
    np.concatenate([array.reshape(-1) for array in arrays], out=flat)
    return _Packed(to_tensor(flat), shapes) if get_worker_info() else _unpack(to_tensor(flat), shapes)


def _unpack(flat: torch.Tensor, shapes: list[Any]) -> list[Any]:
    used = 0

    def fill(shape: Any) -> Any:
        nonlocal used
        if isinstance(shape, list):
            return list(map(fill, shape))
        used += math.prod(shape)
        return flat[used - math.prod(shape) : used].view(shape)

    return list(map(fill, shapes))


class _Packed(list[Any]):
    """Leaves a worker as one tensor. Each tensor sent by itself would take a file descriptor."""

    def __init__(self, flat: torch.Tensor, shapes: list[Any]) -> None:
        super().__init__(_unpack(flat, shapes))
        self._parts, self._made = (flat, shapes), list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        same = len(self) == len(self._made) and all(a is b for a, b in zip(self, self._made, strict=True))
        return (_unpack, self._parts) if same else (list, (list(self),))


def _by_field(samples: Sequence[Any]) -> dict[Any, list[Any]]:
    keys = samples[0] if isinstance(samples[0], Mapping) else range(len(samples[0]))
    return {key: [sample[key] for sample in samples] for key in keys}


def _is_ragged(samples: Sequence[Any], values: list[Any]) -> bool:
    marks = (getattr(sample, "ragged", ()) for sample in samples)
    if all(any(value is each for each in marked) for value, marked in zip(values, marks, strict=True)):
        return True
    return isinstance(values[0], np.ndarray | torch.Tensor) and len({tuple(np.shape(value)) for value in values}) > 1


def _stack(values: list[Any]) -> Any:
    if not all(isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes) for value in values):
        return default_collate(values)
    dtype = np.dtype(np.result_type(*{value.dtype for value in values}).str)
    out = batch_allocator()((len(values), *values[0].shape), dtype)
    if values[0].ndim:
        np.stack(values, out=out)
    else:
        out[...] = values
    return to_tensor(out)


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if isinstance(samples, Batch) and samples.untouched:
        return to_tensors(samples.columns, samples.as_tuple)
    batch = {
        key: _ragged(values, None) if _is_ragged(samples, values) else _stack(values)
        for key, values in _by_field(samples).items()
    }
    return batch if isinstance(samples[0], Mapping) else tuple(batch.values())


default_collate_fn_map[Sample] = default_collate_fn_map[TupleSample] = _collate


def pad_collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` that pads ragged fields with zeros, and gives their true shapes in `batch["_shape"][field]`.

    For tuples, the dict of shapes comes last, keyed by position.
    """
    if not isinstance(samples[0], Mapping | tuple | list):
        return pad_collate([(sample,) for sample in samples])
    as_tuple = not isinstance(samples[0], Mapping)
    if isinstance(samples, Batch) and samples.untouched:
        columns: dict[Any, Any] = dict(enumerate(samples.columns.values())) if as_tuple else samples.columns
        ragged = {key for key, values in columns.items() if isinstance(values, list)}
        batch = {key: _column(values, None) for key, values in columns.items() if key not in ragged}
    else:
        columns = _by_field(samples)
        ragged = {key for key, values in columns.items() if _is_ragged(samples, values)}
        batch = {key: _stack(values) for key, values in columns.items() if key not in ragged}
    if "_shape" in columns:
        raise InvalidArgument("the field '_shape' has the name that pad_collate needs. Rename it with -f NAME=PATH.")
    shapes = {}
    for key in filter(ragged.__contains__, columns):
        batch[key] = columns[key]
        if padded := _pad(columns[key]):
            batch[key], shapes[key] = padded
    ordered = {key: batch[key] for key in columns}
    return (*ordered.values(), shapes) if as_tuple else ordered | {"_shape": shapes}


def _pad(values: list[Any]) -> tuple[Any, Any] | None:
    """Arrays, or equally long lists of them, as one tensor and the shape of each. None for anything else."""
    outer = [len(values)]
    while values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        outer.append(len(values[0]))
        values = [item for value in values for item in value]
    if not values or not all(isinstance(value, np.ndarray | torch.Tensor) for value in values):
        return None
    arrays, allocate = list(map(np.asarray, values)), batch_allocator()
    shapes = allocate((len(arrays), arrays[0].ndim), np.dtype(np.int64))
    shapes[...] = [array.shape for array in arrays]
    out = allocate((len(arrays), *shapes.max(axis=0).tolist()), np.result_type(*{array.dtype for array in arrays}))
    out[...] = 0
    for target, array in zip(out, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return to_tensor(out.reshape(*outer, *out.shape[1:])), to_tensor(shapes.reshape(*outer, arrays[0].ndim))
