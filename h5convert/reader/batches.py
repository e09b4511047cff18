"""Samples, and batches that were gathered in one pass but still look like lists of samples."""

import operator
import sys
from abc import ABC, abstractmethod
from collections import UserList
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Indices
from h5convert.reader.rows import IndexLike, positions
from h5convert.reader.store import Store

Columns = dict[str, Any]
"""For each field an array with the samples along its first axis, or a list, or more Columns."""


class Sample(dict[str, Any]):
    """A dict that tells collation which of its values are ragged, and so must not be stacked."""

    ragged: tuple[Any, ...] = ()


class TupleSample(tuple[Any, ...]):
    ragged: tuple[Any, ...] = ()


def sample_of(columns: Columns, row: int, as_tuple: bool) -> Sample | TupleSample:
    sample = Sample()
    for name, values in columns.items():
        sample[name] = sample_of(values, row, False) if type(values) is dict else values[row]
        if type(values) is list:
            sample.ragged += (values[row],)
    return _marked(tuple(sample.values()), sample.ragged) if as_tuple else sample


def _marked(sample: Any, ragged: tuple[Any, ...]) -> Any:
    if type(sample) in (dict, tuple):
        sample = Sample(sample) if type(sample) is dict else TupleSample(sample)
        sample.ragged = ragged
    return sample


class Batch(UserList[Any]):
    """A list of samples that are only made if someone looks at them. Default collation looks at the first alone."""

    def __init__(self, columns: Columns, size: int, as_tuple: bool) -> None:
        self.columns, self.size, self.as_tuple = columns, size, as_tuple
        self._first: Any = sample_of(columns, 0, as_tuple)
        self._first_as_made = _contents(self._first)
        self._samples: list[Any] | None = None

    @property
    def data(self) -> list[Any]:
        if self._samples is None:
            rest = (sample_of(self.columns, row, self.as_tuple) for row in range(1, self.size))
            self._samples = [self._first, *rest]
        return self._samples

    @data.setter
    def data(self, samples: list[Any]) -> None:
        self._samples = samples

    @property
    def untouched(self) -> bool:
        """Whether `columns` are still what stacking the samples would give."""
        now, made = _contents(self._first), self._first_as_made
        return self._samples is None and len(now) == len(made) and all(map(operator.is_, now, made))

    def __len__(self) -> int:
        return self.size if self._samples is None else len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        return self._first if self._samples is None and index == 0 else self.data[index]

    def __add__(self, other: Any) -> Any:
        return self.data + list(other)

    def __radd__(self, other: Any) -> Any:
        return list(other) + self.data

    def __mul__(self, times: Any) -> Any:
        return self.data * times

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def __copy__(self) -> Any:
        return list(self.data)

    copy = __copy__


def _contents(sample: Any) -> list[Any]:
    items = [each for pair in sample.items() for each in pair] if isinstance(sample, dict) else list(sample)
    return items + [each for item in items if isinstance(item, dict) for each in _contents(item)]


class BatchDataset(ABC):
    """A map-style dataset that gathers a batch in one pass."""

    store: Store
    transform: Callable[[Any], Any] | None
    as_tuple: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        """The samples at checked positions, as they are stored."""

    @abstractmethod
    def segment_runs(self) -> tuple[Indices, Indices]:
        """The lengths of the runs of samples that share a segment, and their segments."""

    @abstractmethod
    def identity(self) -> str:
        """Differs between datasets whose positions mean different data."""

    @abstractmethod
    def sample_bytes(self) -> int:
        """About what one sample takes in memory."""

    def _one(self, position: int) -> Columns:
        return self.gather(np.array([position]))

    def take(self, indices: IndexLike) -> Columns:
        """Stacked arrays, and lists for ragged and text fields, in the order asked. No transform is applied."""
        return self.gather(positions(indices, len(self)))

    def __getitem__(self, index: int) -> Any:
        _glue()
        try:
            position = range(len(self))[operator.index(index)]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} samples") from None
        except TypeError:
            raise TypeError(f"a sample's index is an integer, not {index!r}. For several, use take().") from None
        return self._transformed(sample_of(self._one(position), 0, self.as_tuple))

    def _transformed(self, sample: Sample | TupleSample) -> Any:
        return sample if self.transform is None else _marked(self.transform(sample), sample.ragged)

    @property
    def is_plain(self) -> bool:
        """Whether a sample is what `gather` gives: no transform or subclass has a say."""
        kind: Any = type(self)
        return self.transform is None and all(
            getattr(kind, name) is getattr(BatchDataset, name) for name in ("__getitem__", "__getitems__")
        )

    @property
    def __getitems__(self) -> Callable[[IndexLike], Any]:
        """What a DataLoader calls for a batch. It must never get around someone else's `__getitem__`."""
        if sys._getframe(1).f_code.co_name == "__getattr__":  # a wrapper that forwards what it lacks
            raise AttributeError("__getitems__")
        nearest = next(vars(kind) for kind in type(self).__mro__ if vars(kind).keys() & {"__getitem__", "__getitems__"})
        if "__getitems__" not in nearest:
            return lambda indices: [self[index] for index in positions(indices, len(self)).tolist()]
        return self._batch

    def _batch(self, indices: IndexLike) -> Any:
        at, glue = positions(indices, len(self)), _glue()
        if self.transform is not None or not len(at):
            columns = self.gather(at)
            return [self._transformed(sample_of(columns, row, self.as_tuple)) for row in range(len(at))]
        allocate = glue.batch_allocator(self.store.buffers) if glue else self.store.buffers
        return Batch(self.gather(at, allocate), len(at), self.as_tuple)


def _glue() -> Any:
    """Our torch module, once the user has imported torch. Importing it teaches torch to collate our samples."""
    name = "h5convert.reader.torch.collate"
    if name not in sys.modules and sys.modules.get("torch"):
        __import__(name)
    return sys.modules.get(name)
