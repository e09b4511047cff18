"""Concat: several datasets, one after the other."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.model.selector import several
from h5convert.reader.batching.merging import Merged
from h5convert.reader.batching.samples import Columns, Rngs, Transform, rngs_at
from h5convert.reader.datasets.agreement import common_enums, common_fields, misfit, refuse_other_meanings, unified
from h5convert.reader.datasets.base import BatchDataset, SharedValues
from h5convert.reader.store.fields import Field
from h5convert.reader.store.rows import run_of
from h5convert.reader.store.store import Store

LABEL = "_dataset"


_LABEL_FIELD = Field(np.dtype(np.int64), ())


class Share(NamedTuple):
    """The samples of a batch that one part has."""

    number: int
    part: BatchDataset
    places: Indices  # in the batch
    at: Indices  # in the part


class Concat(BatchDataset):
    """The samples of several datasets, one after the other. `a + b` is `Concat([a, b])`.

    The parts are ShardDatasets, views, Windows, Patches or other Concats, and keep their own transforms; `transform`
    comes after those. A dict sample has the number of its part under `label`, and `column("_dataset")` gives it for
    all samples. With `label=None` samples go without it, as tuples always do.

    Integers of different widths come in the widest, and so do floats. Fields that differ in another way are
    refused, unless a part has a transform. So are outputs whose numbers do not mean the same: other units or rates,
    other names of classes or columns, or other coordinates. `accept` names the fields or side arrays that may differ.
    """

    def __init__(
        self,
        datasets: Iterable[BatchDataset],
        transform: Transform | None = None,
        label: str | None = LABEL,
        accept: str | Iterable[str] = (),
    ) -> None:
        self.datasets = _checked(datasets)
        self.transform = transform
        self.label = label
        self._accept: set[str] = set(several(accept)).union(
            *(part._accept for part in self.datasets if isinstance(part, Concat))
        )
        self.as_tuple = self.datasets[0].as_tuple
        self._starts = offsets_of(np.array([len(part) for part in self.datasets]))

        for part in self.datasets:
            if label in part.fields and not isinstance(part, Concat):
                raise InvalidArgument(f"{part!r} has a field {label!r} already. Give Concat another `label`.")
        self._common = common_fields(self.datasets, label)
        self._misfit = misfit(self.datasets, self._common, label)
        if self._misfit and all(part.is_plain for part in self.datasets):
            raise InvalidArgument(self._misfit)
        self._enums = common_enums(self.datasets, list(self._common), self._accept)
        refuse_other_meanings(self.stores, list(self._common), self._accept)
        self._has_common_types = [self._common.items() <= part.fields.items() for part in self.datasets]
        self._sample_bytes = max(part.sample_bytes() for part in self.datasets)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {' + '.join(map(repr, self.datasets))}>"

    @property
    def _parts(self) -> tuple[BatchDataset, ...]:
        return self.datasets

    @property
    def stores(self) -> tuple[Store, ...]:
        return tuple(dict.fromkeys(store for part in self.datasets for store in part.stores))

    @property
    def fields(self) -> dict[str, Field]:
        """The `dtype` and `shape` of each field in which all parts agree."""
        if self.label is None or self.as_tuple:
            return dict(self._common)
        return self._common | {self.label: _LABEL_FIELD}

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        return self._enums

    def _is_label(self, name: str) -> bool:
        return name == (self.label or LABEL) and name not in self._common

    def field_of(self, name: str) -> Field:
        if self._is_label(name):
            return _LABEL_FIELD
        if name in self._common:
            return self._common[name]
        field = unified([part.field_of(name) for part in self.datasets])  # one that is not in their `fields`
        if field is None:
            raise InvalidArgument(f"the field {name!r} differs in type or shape between these datasets.")
        common_enums(self.datasets, [name], self._accept)
        return field

    def lengths(self, name: str) -> Indices:
        """As `ShardDataset.lengths`."""
        return np.concatenate([part.lengths(name) for part in self.datasets])

    def value_runs(self, name: str) -> SharedValues | None:
        if self._is_label(name):
            sizes = np.diff(self._starts)
            filled = np.flatnonzero(sizes)
            return SharedValues(filled, sizes[filled])
        field = self.field_of(name)
        by_part = [part.value_runs(name) for part in self.datasets]
        if not any(by_part):
            return None
        by_part_in_full = [
            runs or SharedValues(part.column(name), np.ones(len(part), np.int64))
            for part, runs in zip(self.datasets, by_part, strict=True)
        ]
        lengths = np.concatenate([runs.lengths for runs in by_part_in_full])
        merged = Merged(len(lengths), {name: field}, np.empty)
        start = 0
        for runs in by_part_in_full:
            stop = start + len(runs.lengths)
            merged.put({name: runs.values}, np.arange(start, stop))
            start = stop
        return SharedValues(merged.columns[name], lengths)

    def _shares(self, at: Indices) -> list[Share]:
        """Those that are not empty. An empty batch has one all the same, to give its columns."""
        if not len(at):
            return [Share(0, self.datasets[0], at, at)]
        numbers = run_of(self._starts, at)
        shares = []
        for number in np.bincount(numbers).nonzero()[0].tolist():
            places = (numbers == number).nonzero()[0]
            shares.append(Share(number, self.datasets[number], places, at[places] - self._starts[number]))
        return shares

    def _pieces(self, shares: list[Share]) -> Iterator[Share]:
        """The shares, cut to the size of the scratch memory."""
        step = max(1, LIMITS.block_bytes // max(1, self._sample_bytes))
        for share in shares:
            for start in range(0, max(1, len(share.at)), step):
                yield share._replace(places=share.places[start : start + step], at=share.at[start : start + step])

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        if self._is_label(name):
            numbers = allocate(at.shape, _LABEL_FIELD.dtype)
            numbers[...] = run_of(self._starts, at)
            return numbers
        batch = Merged(len(at), {name: self.field_of(name)}, allocate)
        for piece in self._pieces(self._shares(at)):
            batch.put({name: piece.part.values(name, piece.at)}, piece.places)
        values: Array | list[Any] = batch.columns[name]
        return values

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        if self._misfit:
            raise InvalidArgument(f"these datasets are alike only after their transforms: {self._misfit}")
        shares = self._shares(at)
        if len(shares) == 1 and self._has_common_types[shares[0].number]:
            columns = shares[0].part.gather(shares[0].at, allocate)
        else:
            batch = Merged(len(at), self._common, allocate)
            for piece in self._pieces(shares):
                batch.put(piece.part.gather(piece.at, piece.part.stores[0].buffers), piece.places)
            columns = batch.columns
        if self.as_tuple:
            return columns

        columns = dict.fromkeys(self._common) | columns  # in the first part's order, whichever parts this batch has
        if self.label is not None:
            columns[self.label] = allocate(at.shape, _LABEL_FIELD.dtype)
            for share in shares:
                columns[self.label][share.places] = share.number
        return columns

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        if all(part.is_plain for part in self.datasets):
            return super()._inputs(at, rngs)
        return self._transformed_by_parts(at, rngs)

    def _transformed_by_parts(self, at: Indices, rngs: Rngs) -> Iterator[Any]:
        sources: dict[int, Iterator[Any]] = {}  # by place in the batch
        for share in self._shares(at):
            samples = share.part.iter_samples(share.at, rngs_at(rngs, share.places))
            sources |= dict.fromkeys(share.places.tolist(), samples)
        for place, number in enumerate(run_of(self._starts, at)):
            sample = next(sources[place])
            if self.label is not None and isinstance(sample, MutableMapping):
                sample[self.label] = number
            yield sample

    def prefetch(self, at: Indices) -> None:
        for share in self._shares(at):
            share.part.prefetch(share.at)

    def segment_runs(self) -> tuple[Indices, Indices]:
        return _end_to_end(part.segment_runs() for part in self.datasets)

    def stored_runs(self, run_rows: Callable[[Store], int]) -> tuple[Indices, Indices]:
        return _end_to_end(part.stored_runs(run_rows) for part in self.datasets)

    def identity(self) -> str:
        return digest(repr([part.identity() for part in self.datasets]))

    def sample_bytes(self) -> int:
        return self._sample_bytes


def joined(first: BatchDataset, second: BatchDataset) -> Concat:
    """`first + second`. A sum of sums is flat, so that `a + b + c` numbers its parts 0, 1 and 2."""
    parts: list[BatchDataset] = []
    for dataset in (first, second):
        if type(dataset) is Concat and dataset.transform is None and dataset.label == LABEL:
            parts += dataset.datasets
        else:
            parts.append(dataset)
    return Concat(parts, accept=[name for each in (first, second) if isinstance(each, Concat) for name in each._accept])


def _checked(datasets: Iterable[BatchDataset]) -> tuple[BatchDataset, ...]:
    if isinstance(datasets, BatchDataset):
        raise InvalidArgument("Concat takes a list of datasets, as in Concat([a, b]).")
    parts = tuple(datasets)
    if not parts:
        raise InvalidArgument("Concat needs at least one dataset.")
    for part in parts:
        if not issubclass(type(part), BatchDataset):
            raise InvalidArgument(
                f"Concat joins the datasets of h5convert, not a {type(part).__name__}. "
                "For a subset use select(); for any other, torch's ConcatDataset."
            )
    return parts


def _end_to_end(runs_by_part: Iterable[tuple[Indices, Indices]]) -> tuple[Indices, Indices]:
    """The lengths and labels of the runs of all parts. No two parts share a label."""
    all_lengths = []
    all_labels = []
    used = 0
    for lengths, labels in runs_by_part:
        all_lengths.append(lengths)
        all_labels.append(labels + used)
        used += int(labels.max(initial=-1)) + 1
    return np.concatenate(all_lengths), np.concatenate(all_labels)
