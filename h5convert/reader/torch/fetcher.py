"""Finds out what torch's DataLoader and Subset are doing when they ask for a batch.

`__getitems__` is told neither whether a wrapper stands between the loader and the dataset, nor which `collate_fn` will
get its result. Only the calling frames say so. Where they are not the ones that we know, the plain path is taken.
"""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import StackDataset, Subset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from h5convert.common.memory import Indices
from h5convert.reader.pad_collate import padding_of
from h5convert.reader.samples import Collated
from h5convert.reader.stacking import as_batch
from h5convert.reader.torch.tensors import batch_allocator, to_tensors
from h5convert.reader.views import View, read_batch

_FETCH = _MapDatasetFetcher.fetch.__code__  # torchdata's loader uses it too
_SUBSET = Subset.__getitems__.__code__
_STACK = StackDataset.__getitems__.__code__


class Fetch(NamedTuple):
    """A DataLoader's request for one batch."""

    dataset: Any
    indices: Sequence[Any]
    collate_fn: Callable[[Any], Any]
    is_direct: bool  # only plain Subsets lie between its dataset and the one that was called


def calling_fetch(caller: FrameType | None, dataset: Any) -> Fetch | None:
    """Return the DataLoader's request that this call of `__getitems__` answers, or None if the result goes
    elsewhere.
    """
    is_direct = True
    while caller is not None and caller.f_code in (_SUBSET, _FETCH):
        variables = caller.f_locals
        holder = variables.get("self")
        if holder is None:
            return None
        if holder.dataset is not dataset or _overrides_getitem_alone(type(holder)):
            is_direct = False
        if caller.f_code is _FETCH:
            indices = variables.get("possibly_batched_index")
            return None if indices is None else Fetch(holder.dataset, indices, holder.collate_fn, is_direct)
        dataset = holder
        caller = caller.f_back
    return None


def _overrides_getitem_alone(kind: type) -> bool:
    """Return whether a subclass of Subset has a `__getitem__` that its inherited `__getitems__` bypasses."""
    if not issubclass(kind, Subset):
        return False
    return kind.__getitems__ is Subset.__getitems__ and kind.__getitem__ is not Subset.__getitem__


def asks_another(caller: FrameType, dataset: Any) -> bool:
    """Return whether torch asked another object for `__getitems__`, and a proxy passed the question on to a dataset."""
    if caller.f_code in (_SUBSET, _FETCH):
        return getattr(caller.f_locals.get("self"), "dataset", None) is not dataset
    if caller.f_code is _STACK:
        return caller.f_locals.get("dataset") is not dataset
    return False


def collated(view: View, as_tuple: bool, at: Indices, collate_fn: Any) -> Collated | None:
    """Read and collate a batch in one pass, as `collate_fn` would. Return None if we do not know that function."""
    allocate = batch_allocator(view.stores[0].buffers)
    if collate_fn is default_collate:
        batch = as_batch(read_batch(view.batch(at), allocate), as_tuple)
    else:
        padding = padding_of(collate_fn)
        if padding is None:
            return None
        (batch,) = padding.gather(view, as_tuple, at, len(at), allocate)
    return Collated(to_tensors(batch))
