"""BatchDataset: a view with a transform, as users and loaders see it.

A subclass or a wrapper may have a `__getitem__` or a `__getitems__` of its own. Neither is ever bypassed.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import FrameType
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Indices
from h5convert.errors import InvalidArgument
from h5convert.format.encoding import Field
from h5convert.format.kinds.base import Values
from h5convert.format.statistics import Stats, stats_of
from h5convert.reader.rows import IndexLike, positions
from h5convert.reader.samples import (
    Columns,
    Rngs,
    SampleTransform,
    TransformName,
    default_rngs,
    lending,
    name_of,
    remembered,
    rngs_at,
    samples_of,
    transformed,
)
from h5convert.reader.views import View, read_batch


class BatchDataset:
    """A map-style dataset that reads a whole batch in one pass. `ShardDataset` and the others build on it."""

    def __init__(
        self, view: View, transform: SampleTransform | None, as_tuple: bool, parts: Iterable["BatchDataset"] = ()
    ) -> None:
        self.transform = transform
        self.as_tuple = as_tuple
        self._view = view
        self._parts = tuple(parts)  # the datasets that it is built on
        self._transform_name = TransformName("", set())

    def __len__(self) -> int:
        return self._view.size

    def __add__(self, other: "BatchDataset") -> "BatchDataset":
        """Return `Concat([self, other])`."""
        if not isinstance(other, BatchDataset):
            return NotImplemented
        both: BatchDataset = import_module("h5convert.reader.datasets.concat").added(self, other)  # a subclass of this
        return both

    # Stored values

    @property
    def fields(self) -> dict[str, Field]:
        """The `dtype` and `shape` of each field of a sample before any transform, with None for an axis that varies."""
        return self._view.fields

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        """For each field that was an enum or a categorical, its names and their values, as in `{"cat": 0}`."""
        return self._view.enums

    def take(self, indices: IndexLike) -> Columns:
        """Read several samples as one batch, without the transform.

        Args:
            indices: A list of positions, a slice, or a boolean mask.

        Returns:
            A dict with an array for each field, in the order asked. Text and ragged fields are lists.

        Example:
            `ds.take([3, 0])["image"].shape` is `(2, 3, 32, 32)`.
        """
        return read_batch(self._view.batch(positions(indices, len(self))))

    def column(self, name: str) -> Values:
        """Read one field of all samples, as an array; or as a list, if it is text or ragged.

        The field need not be among the dataset's `fields`: `ds.column("_file")` gives each sample's source.
        """
        return self._view.values(name)

    def lengths(self, name: str) -> Indices:
        """Return the length of a field in each sample, without reading its values.

        That is its length on the first axis that varies, or on its first axis if none does. A text has the length of
        its UTF-8, and a window that of its longest row.
        """
        return self._view.lengths(name)

    def compute_stats(self, name: str, axis: int | None = None, quantiles: ArrayLike | None = None) -> Stats:
        """Compute the statistics of a field over these samples, in bounded memory and without the transform.

        They are computed in float64, and `std` is that of the population. A sparse field's zeros count. If they take in
        a value that the field's `_FillValue` calls missing, there is a warning. Quantiles take up to four passes.

        Args:
            name: A field of real numbers.
            axis: An axis of one sample, such as that of its channels. Each result is then a list, with a number for
                each index of that axis.
            quantiles: Numbers from 0 to 1. The results equal those of `np.nanquantile`.

        Returns:
            A dict of `count`, `nan_count`, `min`, `max`, `mean` and `std`; and of `quantiles`, if any were asked for.

        Example:
            `mean = train.compute_stats("image", axis=0)["mean"]`
        """
        view = self._view
        field = view.field(name)
        own_axis = axis % len(field.shape) if isinstance(axis, int) and field.shape else axis
        return stats_of(name, field, axis, lambda: view.value_blocks(name, own_axis), quantiles)

    # Transformed samples

    def __getitem__(self, index: int) -> Any:
        try:
            position = range(len(self))[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} samples") from None
        except TypeError:
            raise TypeError(f"a sample's index is an integer, not {index!r}. For several, use take().") from None
        (sample,) = self._samples(np.array([position]), None)
        return sample

    def _samples(self, at: Indices, rngs: Rngs | None) -> Iterator[Any]:
        """Read samples in one pass, and transform each when it is drawn. The k-th gets the generator `rngs(k)`."""
        tensors = _with_torch("tensors")  # which teaches torch to collate our samples
        rngs = rngs or default_rngs(len(at), tensors.seeded_rng if tensors else np.random.default_rng)
        if self._transform_name.transform != name_of(self.transform):
            self._transform_name = TransformName(name_of(self.transform), set())
        return transformed(self._inputs(at, rngs), at.tolist(), self.transform, self._transform_name, rngs)

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        """Return the samples that `transform` gets. A dataset that can apply its parts' transforms does so here."""
        if not all(map(is_plain, self._parts)):
            raise InvalidArgument(
                f"{type(self).__name__} reads past the transform or __getitem__ of its dataset. "
                f"Give it a plain dataset, and the function as {type(self).__name__}(..., transform=)."
            )
        return samples_of(read_batch(self._view.batch(at)), self.as_tuple)

    @property
    def __getitems__(self) -> Callable[[IndexLike], list[Any]]:
        """What a DataLoader calls for a batch. It is hidden from a wrapper that forwards what it lacks.

        The loader would otherwise get around that wrapper's own `__getitem__`.
        """
        if is_forwarded(sys._getframe(1), self):
            raise AttributeError("__getitems__")
        return self._batch

    def _batch(self, indices: IndexLike) -> list[Any]:
        at = positions(indices, len(self))
        fetcher = _with_torch("fetcher")
        request = fetcher.calling_fetch(sys._getframe(1), self) if fetcher else None
        if request and not request.is_direct:  # torch has got around a wrapper on its way here
            return [request.dataset[index] for index in request.indices]
        if request and len(at) and is_plain(self):
            batch = fetcher.collated(self._view, self.as_tuple, at, request.collate_fn)
            if batch is not None:
                return [batch]
        return list(self._samples(at, None) if gets_batches(type(self)) else through_getters(self, at, None))


# What loaders and orders need of a dataset


def is_ours(dataset: object) -> TypeGuard[BatchDataset]:
    """Return whether this is a BatchDataset. A proxy around one may pass for it in `isinstance`, but not here."""
    return issubclass(type(dataset), BatchDataset)


def view_of(dataset: BatchDataset) -> View:
    """Return the map of a dataset's samples."""
    return dataset._view


def is_plain(dataset: BatchDataset) -> bool:
    """Return whether its samples are just what its view gives: no transform or subclass changes them, in any part."""
    if dataset.transform is not None or nearest_getter(type(dataset)) is not BatchDataset:
        return False
    return all(map(is_plain, dataset._parts))


def is_torch(dataset: object, class_name: str) -> bool:
    """Return whether this is exactly that class of torch.utils.data. A subclass may have its own idea of a sample."""
    return type(dataset) is getattr(sys.modules.get("torch.utils.data"), class_name, None)


def iter_samples(dataset: Any, at: Indices, rngs: Rngs | None = None) -> Iterator[Any]:
    """Yield `dataset[position]` for each position of any map-style dataset, in one pass where that is safe.

    A transform with a parameter named `rng` gets `rngs(k)` for the k-th sample, through any wrapper.
    """
    while is_torch(dataset, "Subset"):
        at = positions([int(dataset.indices[index]) for index in at.tolist()], len(dataset.dataset))
        dataset = dataset.dataset
    if is_ours(dataset) and nearest_getter(type(dataset)) is BatchDataset:
        return dataset._samples(at, remembered(rngs))
    return through_getters(dataset, at, remembered(rngs))


# The getters of subclasses and wrappers


def nearest_getter(kind: type) -> type:
    """Return the first of a class's bases that defines `__getitem__` or `__getitems__`. It decides what a sample is."""
    for base in kind.__mro__:
        if "__getitem__" in vars(base) or "__getitems__" in vars(base):
            return base
    return object


def gets_batches(kind: type) -> bool:
    """Return whether a class has a `__getitems__` that was written with its `__getitem__` in mind."""
    return vars(nearest_getter(kind)).get("__getitems__") is not None


def through_getters(dataset: Any, at: Indices, rngs: Rngs | None) -> Iterator[Any]:
    """Yield samples of any map-style dataset, through the `__getitems__` or `__getitem__` of its own class."""
    if gets_batches(type(dataset)):
        with lending(rngs, len(at)):
            samples = dataset.__getitems__(at.tolist())
        yield from samples
        return
    for number, index in enumerate(at.tolist()):
        with lending(rngs_at(rngs, [number]) if rngs else None, 1):
            sample = dataset[index]
        yield sample


def is_forwarded(caller: FrameType, dataset: object) -> bool:
    """Return whether the code that asks a dataset for `__getitems__` is passing on a question put to a wrapper.

    Python does not say so. But code that means this attribute spells out its name, and code that forwards has it in a
    variable. In doubt the answer is True, and a loader then asks the wrapper for one sample at a time.
    """
    code = caller.f_code
    if code.co_name in ("__getattr__", "__getattribute__"):
        return True
    if "__getitems__" not in code.co_names and "__getitems__" not in code.co_consts:
        return True
    fetcher = _with_torch("fetcher")
    return bool(fetcher and fetcher.asks_another(caller, dataset))


def _with_torch(module: str) -> Any:
    """Return a module of `reader.torch` if the user has imported torch, and otherwise None."""
    return _import_torch_side(module) if sys.modules.get("torch") else None


@functools.cache
def _import_torch_side(module: str) -> Any:
    return import_module(f"h5convert.reader.torch.{module}")
