"""What an order is, and how one reads the field that it goes by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.reader.dataset import BatchDataset, is_torch, view_of

OrderLookup = Callable[[Indices], Indices]
"""A function that returns the sample at each of some positions of an epoch. Threads may share it."""


class Order(ABC):
    """The sequence in which an epoch visits the samples of one dataset.

    It depends on the data, the seed and the epoch, and on nothing else: not on ranks, batches, or what was read
    before. That is all that ranks and resuming need. Once released it never changes, since checkpoints rely on it.
    """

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
