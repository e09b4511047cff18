"""Batches as tensors. Importing this module teaches torch's default collation about our samples."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory as pin

from h5convert.common.memory import Allocator, Array
from h5convert.errors import H5ConvertWarning
from h5convert.reader import csr
from h5convert.reader.delivery import NumpyOutput
from h5convert.reader.padding import Padding
from h5convert.reader.samples import Collated, Sample, TupleSample
from h5convert.reader.stacking import stack
from h5convert.reader.torch.device import Device

Outline = list[Any]
"""Nested lists of arrays, with each array's shape in its place."""


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None  # long doubles and times stay in numpy


def _in_tensor(make: Callable[[int, torch.dtype], torch.Tensor], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an array that lives in the memory of a new flat tensor, which `to_tensor` finds again."""
    size = math.prod(shape)
    torch_dtype = _torch_dtype(dtype)
    if size == 0 or torch_dtype is None:
        return np.empty(shape, dtype)
    return make(size, torch_dtype).numpy().reshape(shape)


def _shared_tensor(size: int, dtype: torch.dtype) -> torch.Tensor:
    # As torch's own collation does it. The public share_memory_() would fill the memory once more.
    storage = torch.UntypedStorage._new_shared(size * dtype.itemsize)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=dtype).set_(storage)


def _pinned_tensor(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, pin_memory=True)


def shared(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocate an array in shared memory, which a DataLoader's worker can send without a copy."""
    return _in_tensor(_shared_tensor, shape, dtype)


def pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocate an array in page-locked memory."""
    return _in_tensor(_pinned_tensor, shape, dtype)


def batch_allocator(otherwise: Allocator = np.empty) -> Allocator:
    """Return `shared` in a DataLoader's worker.

    That saves a copy, and a full /dev/shm then raises instead of hanging.
    """
    return shared if get_worker_info() else otherwise


def to_tensor(array: Array) -> Any:
    """Return an array as a tensor, without a copy.

    Memory from torch keeps its storage, and so stays shared or pinned.
    """
    if _torch_dtype(array.dtype) is None:
        return array
    owner: Any = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if type(owner) is torch.Tensor and _is_part_of(array, owner):
        start = (array.ctypes.data - owner.data_ptr()) // array.itemsize
        return owner[start : start + array.size].view(array.shape)
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable):  # torch has no negative strides, and no read-only
        array = array.copy()
    return torch.from_numpy(array)


def _is_part_of(array: Array, tensor: torch.Tensor) -> bool:
    """Return whether an array in the memory of a tensor is a plain slice of that tensor."""
    is_flat = tensor.ndim == 1 and tensor.is_contiguous()
    return is_flat and array.size > 0 and array.flags.c_contiguous and tensor.dtype == _torch_dtype(array.dtype)


def to_tensors(batch: Any, allocate: Allocator | None = None) -> Any:
    """Return a batch with tensors in the place of its arrays.

    Lists of arrays are copied, into memory from `allocate`.
    """
    if isinstance(batch, np.ndarray):
        return to_tensor(batch)
    if isinstance(batch, list):
        return _list_to_tensors(batch, allocate)
    if isinstance(batch, dict):
        return {key: to_tensors(value, allocate) for key, value in batch.items()}
    if isinstance(batch, tuple):
        values = [to_tensors(value, allocate) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else tuple(values)
    return _to_sparse_tensor(batch.tocsr()) if csr.is_sparse(batch) else batch


def _to_sparse_tensor(matrix: csr.Csr) -> torch.Tensor:
    offsets, indices, values = map(to_tensor, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(offsets, indices, values, matrix.shape, check_invariants=False)


def _list_to_tensors(values: list[Any], allocate: Allocator | None) -> list[Any]:
    """Turn nested lists of arrays into lists of tensors that share one piece of memory. Text stays as it is."""
    if not values or isinstance(values[0], str | bytes):
        return values
    leaves = list(_leaves(values))
    dtypes = {leaf.dtype if isinstance(leaf, np.ndarray) else None for leaf in leaves}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or _torch_dtype(dtype) is None:
        return [to_tensors(value, allocate) for value in values]

    allocate = allocate or batch_allocator()
    sizes = [leaf.size for leaf in leaves]
    flat = allocate((sum(sizes),), dtype)
    np.concatenate(leaves, axis=None, out=flat)
    if get_worker_info():
        return _Packed(to_tensor(flat), sizes, _outline(values))
    return _unpack(to_tensor(flat), sizes, _outline(values))


def _leaves(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _leaves(value)
        else:
            yield value


def _outline(values: list[Any]) -> Outline:
    return [_outline(value) if isinstance(value, list) else value.shape for value in values]


def _unpack(flat: torch.Tensor, sizes: list[int], outline: Outline) -> list[Any]:
    return _filled(outline, iter(flat.split_with_sizes(sizes)))


def _filled(outline: Outline, pieces: Iterator[torch.Tensor]) -> list[Any]:
    tensors: list[Any] = []
    for shape in outline:
        if isinstance(shape, list):
            tensors.append(_filled(shape, pieces))
        elif len(shape) == 1:
            tensors.append(next(pieces))
        else:
            tensors.append(next(pieces).view(shape))
    return tensors


class _Packed(list[Any]):
    """A list of tensors that leaves a worker as one tensor. Sent by itself, each would take a file descriptor."""

    def __init__(self, flat: torch.Tensor, sizes: list[int], outline: Outline) -> None:
        super().__init__(_unpack(flat, sizes, outline))
        self._packed = (flat, sizes, outline)
        self._as_made = list(_leaves(self))

    def __reduce__(self) -> tuple[Any, ...]:
        now = list(_leaves(self))  # a collate_fn may have changed the list since
        if len(now) == len(self._as_made) and all(map(operator.is_, now, self._as_made)):
            return _unpack, self._packed
        return list, (list(self),)


def pad_to_tensors(samples: Sequence[Any], padding: Padding) -> Any:
    return to_tensors(padding.collate(samples, batch_allocator(), default_collate))


def _collate_samples(samples: Sequence[Any], *, collate_fn_map: Mapping[Any, Any] | None = None) -> Any:
    return to_tensors(stack(samples, batch_allocator(), default_collate))


def _unwrap(samples: Sequence[Collated], *, collate_fn_map: Mapping[Any, Any] | None = None) -> Any:
    return samples[0].batch


default_collate_fn_map[Sample] = _collate_samples
default_collate_fn_map[TupleSample] = _collate_samples
default_collate_fn_map[Collated] = _unwrap


class TorchOutput(NumpyOutput):
    def __init__(self, allocate: Allocator, pin_memory: bool, device: Any) -> None:
        self._device = None if device is None else Device(device)
        self._pins = bool(self._device and self._device.has_streams) or (pin_memory and torch.cuda.is_available())
        if pin_memory and not self._pins:
            warnings.warn("pin_memory=True has no effect: there is no accelerator.", H5ConvertWarning, stacklevel=5)
        super().__init__(pinned if self._pins else allocate)

    def convert(self, batch: Any) -> Any:
        return to_tensors(batch, allocate=self.allocate)

    def place(self, batch: Any) -> Any:
        return pin(batch) if self._pins else batch  # type: ignore[no-untyped-call]

    def deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._device.ahead_of_the_loop(batches) if self._device else batches


def use_one_thread() -> None:
    """Limit torch to one thread in a worker. The workers share the cores, and torch's threads do not survive a fork."""
    torch.set_num_threads(1)


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)  # torch.manual_seed would reach for the accelerators too


def reduce_tensor(value: object) -> Any:
    """Tell pickle to send a plain tensor as its array, which can travel in shared memory.

    Else return NotImplemented.
    """
    if type(value) is not torch.Tensor:
        return NotImplemented
    try:
        return torch.from_numpy, (value.contiguous().numpy(),)
    except (TypeError, RuntimeError):  # bfloat16, sparse, or part of a graph
        return NotImplemented


def seeded_rng() -> np.random.Generator:
    """Return a numpy generator that follows torch's seed. A DataLoader gives each worker and each epoch another."""
    return np.random.default_rng(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
