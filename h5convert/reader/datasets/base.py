"""BatchDataset: what every dataset of ours offers to users and to loaders."""

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import format_shape, nearest
from h5convert.errors import InvalidArgument
from h5convert.reader.batching.padding import Padded, PadValue, pad_columns
from h5convert.reader.batching.samples import (
    Columns,
    Rngs,
    Transform,
    TransformName,
    batch_slices,
    default_rngs,
    name_of,
    remembered,
    samples_of,
    transformed,
)
from h5convert.reader.datasets.getters import (
    gets_batches,
    is_forwarded,
    nearest_getter,
    new_rng,
    through_getters,
    torch_side,
)
from h5convert.reader.store.fields import Field, samples_in_pass
from h5convert.reader.store.rows import IndexLike, in_blocks, positions
from h5convert.reader.store.statistics import Stats, stats_of
from h5convert.reader.store.store import Store


class SharedValues(NamedTuple):
    """A whole field, with one value for each run of samples that share it. No run is empty."""

    values: Array | list[Any]
    lengths: Indices


class BatchDataset(ABC):
    """A map-style dataset that gathers a batch in one pass.

    A subclass sets `transform` and `as_tuple`, and writes the abstract methods. The others work as they are, and may
    be overridden for speed. `at` always stands for positions that have been checked, as int64.

    A loader calls `gather` or `gather_padded` if the dataset `is_plain`, and `iter_samples` otherwise.
    """

    transform: Transform | None
    as_tuple: bool
    one_value_remedy = "Choose a field with one number or text for each sample."
    _last_origin: TransformName | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def stores(self) -> tuple[Store, ...]:
        """The outputs that it reads, each once."""

    @property
    @abstractmethod
    def fields(self) -> dict[str, Field]:
        """The type and shape of each field of a sample, before any transform."""

    @abstractmethod
    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        """The samples as they are stored. A ragged or text field is a list, and any other an array from `allocate`."""

    @abstractmethod
    def prefetch(self, at: Indices) -> None:
        """Have these samples fetched into the cache, if it `streams`. This returns at once."""

    @abstractmethod
    def segment_runs(self) -> tuple[Indices, Indices]:
        """The lengths of the runs of samples that share a segment, and a number for the segment of each."""

    @abstractmethod
    def stored_runs(self, run_rows: Callable[[Store], int]) -> tuple[Indices, Indices]:
        """The same for runs of storage: the stored rows of an output, cut at the multiples of `run_rows(store)`."""

    @abstractmethod
    def identity(self) -> str:
        """Differs between datasets whose positions mean different data. Saved states hold it."""

    @abstractmethod
    def sample_bytes(self) -> int:
        """About what one sample takes in memory."""

    @property
    def _parts(self) -> tuple["BatchDataset", ...]:
        """The datasets that it is built on."""
        return ()

    @property
    def streams(self) -> bool:
        """Whether it reads through a cache, so that `prefetch` is worth calling."""
        return any(store.streams for store in self.stores)

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        """The names of the values of each field that has them."""
        return {name: enum for part in self._parts for name, enum in part.enums.items()}

    @property
    def is_plain(self) -> bool:
        """Whether a sample is what `gather` gives: no transform or subclass has a say, here or in a part."""
        if self.transform is not None or nearest_getter(type(self)) is not BatchDataset:
            return False
        return all(part.is_plain for part in self._parts)

    def __add__(self, other: "BatchDataset") -> "BatchDataset":
        """`Concat([self, other])`."""
        if not isinstance(other, BatchDataset):
            return NotImplemented
        concat = import_module("h5convert.reader.datasets.concat")  # which is built on this
        both: BatchDataset = concat.joined(self, other)
        return both

    # Stored values

    def take(self, indices: IndexLike) -> Columns:
        """Stacked arrays, and lists for ragged and text fields, in the order asked. No transform is applied."""
        return self.gather(positions(indices, len(self)))

    def gather_padded(self, at: Indices, batch_size: int, value: PadValue, allocate: Allocator) -> list[Padded]:
        """As `gather`, in batches. Each ragged field of numbers is one array that is padded with `value`."""
        parts = batch_slices(len(at), batch_size)
        return [pad_columns(self.gather(at[part], allocate), value, allocate) for part in parts]

    def field_of(self, name: str) -> Field:
        """The type and shape of one field. A name that is unknown is refused."""
        fields = self.fields
        if name not in fields:
            raise InvalidArgument(f"there is no field {name!r}. {nearest(name, fields)}")
        return fields[name]

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        """One field of `gather`."""
        values: Array | list[Any] = self.gather(at, allocate)[name]
        return values

    def column(self, name: str) -> Array | list[Any]:
        """One whole field."""
        self.field_of(name)
        return self.values(name, np.arange(len(self)))

    def value_runs(self, name: str) -> SharedValues | None:
        """`column` in less memory, if long runs of samples are known to share each value."""
        return None

    def lengths(self, name: str) -> Indices:
        """For each sample, the length of a field's first axis that varies; or of its first axis, if none does."""
        shape = self.field_of(name).shape
        if not shape:
            raise InvalidArgument(f"{name!r} is a single value for each sample, so it has no length.")
        if None not in shape:
            return np.full(len(self), shape[0], np.int64)
        axis = shape.index(None)
        found = (value.shape[axis] for block in self._blocks(name) for value in block)
        return np.fromiter(found, np.int64, len(self))

    def compute_stats(self, name: str, axis: int | None = None, quantiles: ArrayLike | None = None) -> Stats:
        """`count`, `nan_count`, `min`, `max`, `mean` and `std` of a field over these samples, in bounded memory.

        With `axis`, each is a list with a number for each index of that axis of a sample. With `quantiles`, that key
        has an entry for each, as from `np.nanquantile`. No transform is applied.
        """
        dtype, shape = self.field_of(name)
        return stats_of(name, dtype, shape, axis, lambda: self._blocks(name), quantiles)

    def _blocks(self, name: str) -> Iterator[Array | list[Any]]:
        """One whole field, a block at a time."""
        for at in in_blocks(len(self), samples_in_pass(self.sample_bytes())):
            yield self.values(name, at)

    # Transformed samples

    def __getitem__(self, index: int) -> Any:
        try:
            position = range(len(self))[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} samples") from None
        except TypeError:
            raise TypeError(f"a sample's index is an integer, not {index!r}. For several, use take().") from None
        torch_side()  # so that torch can collate what this returns
        return self._sample_at(position)

    def _sample_at(self, position: int) -> Any:
        (sample,) = self._transformed(np.array([position]), None)
        return sample

    def iter_samples(self, at: Indices, rngs: Rngs | None = None) -> Iterator[Any]:
        """What `self[position]` gives for each position. They are gathered in one pass, and transformed as drawn.

        A transform with a parameter named `rng`, here or in a part, gets `rngs(k)` for the k-th sample. That is called
        at most once for each. Without `rngs`, the generator follows torch's seed, or without torch is fresh entropy.
        """
        if nearest_getter(type(self)) is BatchDataset:
            return self._transformed(at, remembered(rngs))
        return through_getters(self, at, remembered(rngs))

    def _transformed(self, at: Indices, rngs: Rngs | None) -> Iterator[Any]:
        torch_side()
        rngs = rngs or default_rngs(len(at), new_rng)
        return transformed(self._inputs(at, rngs), at.tolist(), self.transform, self._origin(), rngs)

    def _origin(self) -> TransformName:
        name = name_of(self.transform)
        if self._last_origin is None or self._last_origin.transform != name:
            self._last_origin = TransformName(name, set())
        return self._last_origin

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        """The samples that `transform` is given. A dataset whose parts have transforms applies them here."""
        return samples_of(self.gather(at), self.as_tuple)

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
        fetcher = torch_side()
        request = fetcher.calling_fetch(sys._getframe(1), self) if fetcher else None
        if request and not request.is_direct:  # torch has got around a wrapper on its way here
            return [request.dataset[index] for index in request.indices]
        if request and len(at) and self.is_plain:
            batch = fetcher.collated(self, at, request.collate_fn, self.stores[0].buffers)
            if batch is not None:
                return [batch]
        if gets_batches(type(self)):
            return list(self._transformed(at, None))
        return list(through_getters(self, at, None))


def require_one_value(dataset: BatchDataset, name: str, purpose: str) -> None:
    """Refuse a field of arrays by its shape, before all of it is read."""
    shape = dataset.field_of(name).shape
    if any(length != 1 for length in shape):
        what = "is ragged" if None in shape else f"has the shape {format_shape(shape)}"
        raise InvalidArgument(
            f"{purpose} needs one value for each sample, but the field {name!r} {what}. {dataset.one_value_remedy}"
        )


def iter_fetch(dataset: Any, at: Indices, rngs: Rngs | None = None) -> Iterator[Any]:
    """`iter_samples` for any map-style dataset. No wrapper is bypassed, and `rngs` reaches through them all."""
    fetcher = torch_side()
    while fetcher and fetcher.is_subset(dataset):
        at = positions([int(dataset.indices[index]) for index in at.tolist()], len(dataset.dataset))
        dataset = dataset.dataset
    if issubclass(type(dataset), BatchDataset):  # a proxy may pass for one in isinstance()
        return BatchDataset.iter_samples(dataset, at, rngs)
    return through_getters(dataset, at, remembered(rngs))


def fetch(dataset: Any, at: Indices, rngs: Rngs | None = None) -> list[Any]:
    return list(iter_fetch(dataset, at, rngs))
