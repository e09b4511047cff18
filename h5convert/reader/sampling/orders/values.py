"""The value for each sample that an order goes by: a field of the dataset, or an array that the user gives."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.reader.datasets.base import BatchDataset, require_one_value
from h5convert.reader.datasets.wrappers import is_torch

PerSample = str | ArrayLike
"""A field's name, or one value for each sample."""


def values_of(dataset: Sized, given: PerSample, order: str, method: str = "column") -> Array:
    """One value for each sample. `method` is what to ask of the dataset for a field, and `order` is for messages."""
    found = _ask(dataset, method, given, order) if isinstance(given, str) else given
    return _one_each(found, len(dataset), given, order)


def runs_of(dataset: Sized, given: PerSample, order: str) -> tuple[Array, Indices] | None:
    """The values and lengths of a field's runs, if the dataset knows them. Patches are too many to list."""
    if not isinstance(given, str) or not isinstance(dataset, BatchDataset):
        return None
    runs = dataset.value_runs(given)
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
        require_one_value(dataset, name, order)
    ask: Callable[[str], Any] | None = getattr(dataset, method, None)
    if ask is None:
        raise InvalidArgument(
            f"{order} cannot read the field {name!r} of a {type(dataset).__name__}. "
            "Give it an array of one value for each sample instead of a name."
        )
    return ask(name)
