"""Concat: several datasets, one after the other."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.format.encoding import Field
from h5convert.model.selector import several
from h5convert.reader.dataset import BatchDataset, is_ours, is_plain, is_torch, iter_samples, view_of
from h5convert.reader.datasets.agreement import common_enums, common_fields, misfit, refuse_other_meanings, unified
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.reader.fields import INTEGER
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.rows import run_of
from h5convert.reader.samples import Rngs, SampleTransform, rngs_at
from h5convert.reader.views import LabelledRuns, Picks, RunsOf, Scattered, SharedValues, View

LABEL = "_dataset"
_NO_SAMPLES = np.empty(0, np.int64)


class ConcatView(View):
    """The samples of several views. `common` has the fields in which they agree, in types that hold all values."""

    def __init__(self, datasets: Sequence[BatchDataset], label: str | None, accept: set[str]) -> None:
        self.parts = [view_of(dataset) for dataset in datasets]
        self.starts = offsets_of(np.array([len(dataset) for dataset in datasets]))
        self.common = common_fields(self.parts, label)
        self.misfit = misfit(datasets, self.common, label)
        if self.misfit and all(map(is_plain, datasets)):
            raise InvalidArgument(self.misfit)
        self._datasets = datasets
        self._label = label or LABEL
        self._accept = accept
        self._enums = common_enums(datasets, list(self.common), accept)
        names = [*self.common, *([] if label is None or datasets[0].as_tuple else [label])]
        super().__init__(int(self.starts[-1]), names, (store for part in self.parts for store in part.stores))
        refuse_other_meanings(self.stores, list(self.common), accept)
        for name in self.common:
            if len({part.locate([name], _NO_SAMPLES)[name].is_csr for part in self.parts}) > 1:
                raise InvalidArgument(
                    f"{name!r} comes as a sparse matrix from some of these datasets, and dense from others. "
                    "Open them all without sparse=True."
                )

    def _is_label(self, name: str) -> bool:
        return name == self._label and name not in self.common

    def field(self, name: str) -> Field:
        if self._is_label(name):
            return INTEGER
        if name in self.common:
            return self.common[name]
        field = unified([part.field(name) for part in self.parts])  # one that their samples do not have
        if field is None:
            raise InvalidArgument(f"the field {name!r} differs in type or shape between these datasets.")
        common_enums(self._datasets, [name], self._accept)
        return field

    def shares(self, at: Indices) -> list[tuple[int, Indices, Indices]]:
        """For each part that has some of these samples, return its number, their places in `at`, and its positions."""
        numbers = run_of(self.starts, at)
        places = {number: (numbers == number).nonzero()[0] for number in np.bincount(numbers).nonzero()[0].tolist()}
        return [(number, own, at[own] - self.starts[number]) for number, own in places.items()]

    def locate(self, names: Iterable[str], at: Indices) -> dict[str, Picks | Scattered]:
        names = list(names)
        stored = [name for name in names if not self._is_label(name)]
        shares = self.shares(at) or [(0, at, at)]  # an empty batch still has its fields
        by_part = [(places, self.parts[number].locate(stored, own)) for number, places, own in shares]
        located: dict[str, Picks | Scattered] = {}
        for name in names:
            if self._is_label(name):
                located[name] = Picks.of_values(run_of(self.starts, at))
            elif len(shares) == 1 and self.parts[shares[0][0]].field(name) == self.field(name):
                located[name] = by_part[0][1][name]
            else:
                parts = [(places, picks[name]) for places, picks in by_part]
                located[name] = Scattered(self.field(name), parts, self.stores[0].buffers)
        return located

    def batch(self, at: Indices) -> Mapping[str, Picks | Scattered]:
        if self.misfit:
            raise InvalidArgument(f"these datasets are alike only after their transforms: {self.misfit}")
        return super().batch(at)

    def prefetch(self, at: Indices) -> None:
        for number, _, own in self.shares(at):
            self.parts[number].prefetch(own)

    def field_bytes(self, name: str) -> int:
        return INTEGER.dtype.itemsize if self._is_label(name) else max(part.field_bytes(name) for part in self.parts)

    def sample_bytes(self) -> int:
        return max(part.sample_bytes() for part in self.parts)

    def lengths(self, name: str) -> Indices:
        return np.concatenate([part.lengths(name) for part in self.parts])

    def shared_values(self, name: str) -> SharedValues | None:
        if self._is_label(name):
            sizes = np.diff(self.starts)
            return SharedValues(np.flatnonzero(sizes), sizes[sizes > 0])
        by_part = [part.shared_values(name) for part in self.parts]
        if not any(by_part) or not self.size:
            return None
        in_full = [
            shared or SharedValues(part.values(name), np.ones(part.size, np.int64))
            for part, shared in zip(self.parts, by_part, strict=True)
            if part.size
        ]
        return SharedValues(*map(np.concatenate, zip(*in_full, strict=True)))

    def runs(self, runs_of: RunsOf) -> LabelledRuns:
        lengths, labels = zip(*(part.runs(runs_of) for part in self.parts), strict=True)
        first_labels = offsets_of(np.array([each.max(initial=-1) + 1 for each in labels]))  # no two parts share one
        return np.concatenate(lengths), np.concatenate(list(map(np.add, labels, first_labels)))

    def group_runs(self, groups: GroupNumbers) -> LabelledRuns:
        if self._is_label(groups.name):
            return np.diff(self.starts), groups.of_keys(range(len(self.parts)))
        common_enums(self._datasets, [groups.name], self._accept)
        lengths, labels = zip(*(part.group_runs(groups) for part in self.parts), strict=True)
        return np.concatenate(lengths), np.concatenate(labels)

    def identity(self) -> str:
        return digest(repr([part.identity() for part in self.parts]))

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        return self._enums


class Concat(BatchDataset):
    """The samples of several datasets, one after the other. `a + b` is short for `Concat([a, b])`.

    Integers of different widths come in the widest, and so do floats. Fields that differ in any other way are refused,
    unless a part has a transform. So are outputs whose numbers do not mean the same: other units or rates, other names
    of classes or columns, or other coordinates. So are enums that number their values differently, unless a transform
    renumbers them.

    Args:
        datasets: ShardDatasets, views, Windows, Patches or other Concats. Each keeps its own transform.
        transform: A function that gets each sample after the transform of its part.
        label: The key under which a dict sample has the number of its part. With None, samples go without it, as
            tuples always do. `column("_dataset")` gives it in either case.
        accept: The names of fields or side arrays that may differ in meaning.

    Example:
        both = Concat([ShardDataset("real"), ShardDataset("simulated")])
        loader = ShardLoader(both, 128, shuffle=Balanced("_dataset"))
    """

    _view: ConcatView

    def __init__(
        self,
        datasets: Iterable[BatchDataset],
        transform: SampleTransform | None = None,
        label: str | None = LABEL,
        accept: str | Iterable[str] = (),
    ) -> None:
        self.datasets = _checked(datasets)
        self._label = label
        self._accept: set[str] = set(several(accept))
        for part in self.datasets:
            if isinstance(part, Concat):
                self._accept |= part._accept
            elif label in part.fields:
                raise InvalidArgument(f"{part!r} has a field {label!r} already. Give Concat another `label`.")
        view = ConcatView(self.datasets, label, self._accept)
        super().__init__(view, transform, self.datasets[0].as_tuple, self.datasets)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {' + '.join(map(repr, self.datasets))}>"

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        if all(map(is_plain, self.datasets)):
            return super()._inputs(at, rngs)
        return self._transformed_by_parts(at, rngs)

    def _transformed_by_parts(self, at: Indices, rngs: Rngs) -> Iterator[Any]:
        sources: dict[int, Iterator[Any]] = {}  # by place in the batch
        for number, places, own in self._view.shares(at):
            sources |= dict.fromkeys(places.tolist(), iter_samples(self.datasets[number], own, rngs_at(rngs, places)))
        for place, number in enumerate(run_of(self._view.starts, at)):
            sample = next(sources[place])
            if self._label is not None and isinstance(sample, MutableMapping):
                sample[self._label] = number
            yield sample


def added(first: BatchDataset, second: BatchDataset) -> Concat:
    """Return `first + second`. A sum of sums is flat, so that `a + b + c` numbers its parts 0, 1 and 2."""
    parts: list[BatchDataset] = []
    for dataset in (first, second):
        if type(dataset) is Concat and dataset.transform is None and dataset._label == LABEL:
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
        if not is_ours(part):
            raise InvalidArgument(
                f"Concat joins the datasets of h5convert, not a {type(part).__name__}. "
                "For a subset use select(); for any other, torch's ConcatDataset."
            )
    return parts


# torch's Subset and ConcatDataset around our datasets


def as_ours(dataset: Any) -> BatchDataset | None:
    """Return a dataset of ours that has the same samples, and so can read a batch in one pass; or else None."""
    if is_ours(dataset):
        return dataset
    if is_torch(dataset, "Subset") and type(dataset.dataset) is ShardDataset:
        return dataset.dataset.select(rows=dataset.indices)
    if is_torch(dataset, "ConcatDataset"):
        parts = [part for part in map(as_ours, dataset.datasets) if part is not None]
        if len(parts) == len(dataset.datasets):
            with contextlib.suppress(InvalidArgument):  # parts whose fields differ
                return Concat(parts, label=None)
    return None
