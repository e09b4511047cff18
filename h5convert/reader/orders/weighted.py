"""Orders that draw some samples more often than others: `Weighted` and `Balanced`."""

import warnings
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.randomness import Permutation, key_of, permute, subkeys, uniform
from h5convert.common.runs import offsets_of
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.reader.orders.base import Order, OrderLookup, PerSample, Sampling, runs_of, values_of, vectors_of
from h5convert.reader.rows import RowRuns, Rows, run_of

_SHOWN_VALUES = 10  # in a message


class Weighted(Sampling):
    """An order that draws samples with replacement, each as likely as its weight.

    An epoch has `len(dataset)` draws, unless the loader is given an `epoch_size`.

    Args:
        weights: A number for each sample, or the name of a field that holds them. They need not add up to 1.

    Example:
        `ShardLoader(ds, 128, shuffle=Weighted("difficulty"))`
    """

    def __init__(self, weights: PerSample) -> None:
        self.weights = weights

    def order_of(self, dataset: Sized) -> Order:
        subject = "Weighted's weights"
        runs = runs_of(dataset, self.weights, "Weighted")
        if runs is None:
            return WeightedOrder(running_shares(values_of(dataset, self.weights, "Weighted"), subject))
        weights, lengths = runs
        return WeightedRunsOrder(WeightedOrder(running_shares(weights, subject, lengths)), offsets_of(lengths))


@dataclass
class WeightedOrder(Order):
    bounds: Array  # sample k is drawn for numbers from bounds[k - 1] up to bounds[k]

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        key = key_of(seed, epoch)

        def samples_at(at: Indices) -> Indices:
            return self.bounds.searchsorted(uniform(key, at), "right")

        return samples_at

    def settings(self) -> dict[str, Any]:
        return {"shuffle": f"Weighted({digest(self.bounds.tobytes())})"}


@dataclass
class WeightedRunsOrder(Order):
    """Draws a run of samples that all have the same weight, and then one of its samples."""

    runs: WeightedOrder
    starts: Indices  # of each run, and then the total

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        runs_at = self.runs.lookup(seed, epoch)
        lengths = np.diff(self.starts)
        key = key_of(seed, epoch, 1)

        def samples_at(at: Indices) -> Indices:
            run = runs_at(at)
            return self.starts[run] + (uniform(key, at) * lengths[run]).astype(np.int64)

        return samples_at

    def settings(self) -> dict[str, Any]:
        return {"shuffle": f"Weighted({digest(self.runs.bounds.tobytes() + self.starts.tobytes())})"}


def running_shares(weights: Array, subject: str, repeats: Indices | int = 1) -> Array:
    """Check weights, each of which counts `repeats` times, and return their running sums, scaled to end at
    exactly 1.
    """
    if weights.dtype.kind not in "biuf":
        raise InvalidArgument(f"{subject} must be real numbers, not {weights.dtype}.")
    weights = weights.astype(np.float64)
    wrong = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(wrong):
        raise InvalidArgument(
            f"{subject} must be finite and not negative, but number {wrong[0]} is {weights[wrong[0]]}."
        )
    if not len(weights):
        return weights
    if not weights.any():
        raise InvalidArgument(f"{subject} are all 0, so no sample can be drawn.")
    sums: Array = np.cumsum(weights / weights.max() * repeats)  # scaled first, so that the sum cannot overflow
    sums /= sums[-1]
    return sums


class Balanced(Sampling):
    """An order that draws each value of a field equally often, such as rare classes and common ones.

    In `len(dataset)` draws every value gets its share to within one sample, and no sample comes again before all
    others of its value have come.

    Args:
        field: The name of a field, or an array with a value for each sample. "_dataset" mixes the parts of a `Concat`.
            In a one-hot or multi-label field, each column of 0s and 1s is a class, whose value is the column's
            number. The samples with no label are one more class, whose value is None.
        shares: A dict from each value, or from its name in `ds.enums`, to its share of the draws. They need not add
            up to 1. By default, all are equal.

    Example:
        `ShardLoader(ds, 128, shuffle=Balanced("label"))`
    """

    def __init__(self, field: PerSample, shares: Mapping[Any, float] | None = None) -> None:
        if shares is not None and not isinstance(shares, Mapping):
            raise InvalidArgument(f"shares must map each value to its share, such as {{0: 3, 1: 1}}, not {shares!r}.")
        self.field = field
        self.shares = shares

    def order_of(self, dataset: Sized) -> Order:
        classes = _classes(dataset, self.field)
        weights = np.ones(len(classes.values))
        if self.shares is not None and len(dataset):
            weights = _weights(self.shares, classes.values, _enum(dataset, self.field))
        return BalancedOrder(classes, running_shares(weights, "Balanced's shares"), len(dataset))


class Classes(NamedTuple):
    """The samples of a dataset, grouped by their value of one field. One with several labels is in several classes."""

    values: list[Any]  # those that occur
    starts: Indices  # of each value's samples in `members`, and then their total
    members: Indices | RowRuns


@dataclass
class BalancedOrder(Order):
    """An epoch has a slot for each draw, and each class gets its share of the slots. The slots are then shuffled."""

    classes: Classes
    bounds: Array  # the running sums of the shares
    size: int  # of the dataset

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        _, starts, members = self.classes
        size = self.size
        counts = np.diff(starts)
        # Rounding by a random offset gives a class that is owed a third of a slot one in every third epoch.
        offset = uniform(key_of(seed, epoch, 2), np.zeros(1, np.int64))
        slot_ends = np.floor(self.bounds * size + offset).astype(np.int64)
        slot_starts = np.append(0, np.minimum(slot_ends, size))
        # A class goes round its members as often as its slots allow. Only who is in the last, partial round is random.
        slots_in_full_rounds = np.diff(slot_starts) // counts * counts
        slot_at = Permutation(size, key_of(seed, epoch))
        class_keys = subkeys(key_of(seed, epoch, 1), np.arange(len(counts)))

        def samples_at(at: Indices) -> Indices:
            slot = slot_at(at)
            kind = run_of(slot_starts, slot)
            turn = slot - slot_starts[kind]
            member: Indices = turn % counts[kind]
            partial = np.flatnonzero(turn >= slots_in_full_rounds[kind])
            member[partial] = permute(member[partial], counts[kind[partial]], class_keys[kind[partial]])
            member += starts[kind]
            return members.lookup(member) if isinstance(members, RowRuns) else members[member]

        return samples_at

    def settings(self) -> dict[str, Any]:
        _, starts, members = self.classes
        listed = (members.firsts, members.starts) if isinstance(members, RowRuns) else (members,)
        digests = [digest(array.tobytes()) for array in (self.bounds, starts, *listed)]
        return {"shuffle": f"Balanced({digest(' '.join(digests))})"}


def _classes(dataset: Sized, field: PerSample) -> Classes:
    parts = getattr(dataset, "datasets", None)
    if parts is not None and isinstance(field, str) and field == "_dataset":  # torch's ConcatDataset has no such field
        filled = [number for number, part in enumerate(parts) if len(part)]
        return _classes_of_runs(np.array(filled), np.array([len(parts[number]) for number in filled], np.int64))
    if (classes := _classes_of_vectors(dataset, field)) is not None:
        return classes
    runs = runs_of(dataset, field, "Balanced")
    if runs is not None:
        return _classes_of_runs(*runs)
    values = values_of(dataset, field, "Balanced")
    distinct, counts = np.unique(values, return_counts=True)
    return Classes(distinct.tolist(), offsets_of(counts), np.argsort(values, kind="stable"))


def _classes_of_runs(values: Array, lengths: Indices) -> Classes:
    distinct, counts = np.unique(values, return_counts=True)
    by_value = np.argsort(values, kind="stable")
    members = Rows.of_runs(offsets_of(lengths)[by_value], lengths[by_value])
    return Classes(distinct.tolist(), members.starts[offsets_of(counts)], members)


def _classes_of_vectors(dataset: Sized, field: PerSample) -> Classes | None:
    """Return the classes of a field that has a 0 or 1 for each of several labels. For any other field, return None."""
    found = vectors_of(dataset, field)
    if found is None:
        return None
    blocks, lengths = found
    owners, labels, done, width = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0, 0
    for block in blocks:
        if block.dtype.kind not in "biuf" or (is_odd := (block != 0) & (block != 1)).any():
            example = block[is_odd][0] if block.dtype.kind in "biuf" else block.dtype
            raise InvalidArgument(
                f"Balanced needs one value for each sample, or a 0 or 1 for each of several labels. These vectors of "
                f"{block.shape[1]} hold {example}. For soft labels, give an array such as `labels > 0.5`."
            )
        row, label = np.column_stack([block != 0, ~block.any(axis=1)]).nonzero()
        owners.append(row + done)
        labels.append(label)
        done, width = done + len(block), block.shape[1]
    label = np.concatenate(labels)
    members = np.concatenate(owners)[np.argsort(label, kind="stable")]
    distinct, counts = np.unique(label, return_counts=True)
    values = [None if each == width else each for each in distinct.tolist()]
    if lengths is None:
        return Classes(values, offsets_of(counts), members)
    runs = Rows.of_runs(offsets_of(lengths)[members], lengths[members])
    return Classes(values, runs.starts[offsets_of(counts)], runs)


def _enum(dataset: Sized, field: PerSample) -> Mapping[str, int]:
    enums: Mapping[str, Mapping[str, int]] = getattr(dataset, "enums", {})
    return enums.get(field, {}) if isinstance(field, str) else {}


def _weights(shares: Mapping[Any, float], values: list[Any], enum: Mapping[str, int]) -> Array:
    by_value = {enum.get(key, key): share for key, share in shares.items()}
    present = set(values)
    absent = [value for value, share in by_value.items() if share and value not in present]
    if absent:
        raise InvalidArgument(
            f"Balanced has a share for {_some(absent)}, which no sample has. The values are {_some(values)}."
        )
    unnamed = [value for value in values if value not in by_value]
    if unnamed:
        message = f"Balanced has no share for {_some(unnamed)}, so those samples never come. If that is meant, give 0."
        warnings.warn(message, H5ConvertWarning, stacklevel=2)
    return np.array([by_value.get(value, 0) for value in values])


def _some(values: list[Any]) -> str:
    shown = ", ".join(map(repr, values[:_SHOWN_VALUES]))
    return shown if len(values) <= _SHOWN_VALUES else f"{shown} and {len(values) - _SHOWN_VALUES:,} more"
