"""What an order is, and how one reads the field that it goes by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sized
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader import csr
from h5convert.reader.dataset import BatchDataset, is_torch, view_of
from h5convert.reader.datasets.concat import as_ours
from h5convert.reader.rows import in_blocks
from h5convert.reader.views import Picks, Scattered

OrderLookup = Callable[[Indices], Indices]
"""A function that returns the sample at each of some positions of an epoch. Threads may share it."""

NO_SAMPLE = -1  # fills up a batch that is to be short


class Order(ABC):
    """The sequence in which an epoch visits the samples of one dataset.

    It depends on the data, the seed and the epoch, and never on what was read before. Only one that has `slots`
    depends on ranks and batches too. Once released it never changes, since checkpoints rely on it.
    """

    slots: Indices | None = None
    """If it arranges each rank's batches itself: the positions that each rank has. Some may hold `NO_SAMPLE`."""

    def arranged_for(self, world_size: int, batch_size: int, even: bool) -> "Order":
        """Return the order that these ranks follow. Most orders are the same for any."""
        return self

    @property
    def open_share(self) -> float | None:
        """The share of the data that neighbouring positions draw on, which a cache must hold. None: all, at random."""
        return None

    @abstractmethod
    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        """Return the order of one epoch. This is never called for an empty dataset."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return JSON values that tell this order from any other, under "shuffle" and further keys, for saved
        states.
        """


class Sampling(ABC):
    """A value for `shuffle` that has parameters, such as `Balanced("label")`. It can serve several datasets."""

    @abstractmethod
    def order_of(self, dataset: Sized) -> Order:
        """Read and check whatever the order needs to know of the dataset."""

    def __iter__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"{name} is an order, not a sampler. Use sampler=ShardSampler(ds, shuffle={name}(...)).")


PerSample = str | ArrayLike
"""A field's name, or one value for each sample."""


def values_of(dataset: Sized, given: PerSample, order: str, method: str = "column") -> Array:
    """Return one value for each sample: the given array, or what the dataset's `method` returns for a field's name.

    `order` is the name of the caller, for messages.
    """
    found = _ask(dataset, method, given, order) if isinstance(given, str) else given
    return _one_each(found, len(dataset), given, order)


def runs_of(dataset: Sized, given: PerSample, order: str) -> tuple[Array, Indices] | None:
    """Return a field in run-length form, as (values, lengths), or None if the dataset cannot give that.

    It saves memory where many samples share a value, such as the patches of one volume.
    """
    if not isinstance(given, str) or not isinstance(dataset, BatchDataset):
        return None
    view_of(dataset).require_one_value(given, order)
    runs = view_of(dataset).shared_values(given)
    if runs is None:
        return None
    return _one_each(runs.values, len(runs.lengths), given, order), runs.lengths


def vectors_of(dataset: Any, given: PerSample) -> tuple[Iterable[Array], Indices | None] | None:
    """Return a field that has a vector for each sample, as blocks of rows. For any other field, return None.

    If runs of samples share each row, the lengths of those runs come with the blocks.
    """
    if not isinstance(given, str):
        matrix = given.numpy() if hasattr(given, "numpy") else given
        is_matrix = isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.shape[1] > 1
        return ([np.asarray(matrix)], None) if is_matrix and len(dataset) == np.shape(matrix)[0] else None
    if is_torch(dataset, "Subset") or is_torch(dataset, "ConcatDataset"):
        dataset = as_ours(dataset)
    if not isinstance(dataset, BatchDataset):
        return None
    view = view_of(dataset)
    shape = view.field(given).stacked_shape
    if not shape or not _is_vector(view.locate([given], np.empty(0, np.int64))[given]):
        return None
    if shared := view.shared_values(given):
        return [np.reshape(shared.values, (-1, shape[-1]))], shared.lengths
    blocks: Iterable[Any] = (
        view.values(given, at) for at in in_blocks(view.size, max(1, LIMITS.block_bytes // shape[-1]))
    )
    return (np.reshape(each.toarray() if csr.is_sparse(each) else each, (-1, shape[-1])) for each in blocks), None


def _is_vector(picks: Picks | Scattered) -> bool:
    """Return whether each sample has one stored vector, and not the numbers of several rows or a box."""
    if isinstance(picks, Scattered):
        return all(_is_vector(part) for _, part in picks.parts)
    shape = picks.source.field.shape
    return picks.cut is None and picks.rows.shape[1:] in ((), (1,)) and len(shape) == 1 and shape[0] != 1


def _one_each(found: Any, samples: int, given: PerSample, order: str) -> Array:
    subject = f"the field {given!r}" if isinstance(given, str) else "the given array"
    try:
        values = np.asarray(found)
    except ValueError:
        raise InvalidArgument(f"{order} needs one value for each sample, and {subject} is ragged.") from None
    if values.shape[:1] != (samples,) or values.size != samples:
        raise InvalidArgument(
            f"{order} needs one value for each of the {samples:,} samples, but {subject} has the shape "
            f"{values.shape}. Give an array of one value for each sample of this view."
        )
    return values.reshape(-1)


def _ask(dataset: Any, method: str, name: str, order: str) -> Any:
    if is_torch(dataset, "Subset"):
        return np.asarray(_ask(dataset.dataset, method, name, order))[np.asarray(dataset.indices, np.int64)]
    if is_torch(dataset, "ConcatDataset"):
        return np.concatenate([_ask(part, method, name, order) for part in dataset.datasets])
    if method == "column" and isinstance(dataset, BatchDataset):
        view_of(dataset).require_one_value(name, order)
    ask: Callable[[str], Any] | None = getattr(dataset, method, None)
    if ask is None:
        raise InvalidArgument(
            f"{order} cannot read the field {name!r} of a {type(dataset).__name__}. "
            "Give it an array of one value for each sample instead of a name."
        )
    return ask(name)
