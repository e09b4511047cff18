"""shuffle=Weighted(weights): independent draws, with replacement."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.mixing import key_of, uniform
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.reader.sampling.orders.base import Lookup, Order, Sampling
from h5convert.reader.sampling.orders.values import PerSample, runs_of, values_of


class Weighted(Sampling):
    """Draw samples with replacement, each as likely as its weight: `ShardLoader(ds, 128, shuffle=Weighted(w))`.

    `weights` is a number for each sample, or the name of a field that holds them. They need not add up to 1.
    An epoch has `len(dataset)` draws, unless the loader is given an `epoch_size`.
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

    def lookup(self, seed: int, epoch: int) -> Lookup:
        key = key_of(seed, epoch)

        def samples_at(at: Indices) -> Indices:
            return self.bounds.searchsorted(uniform(key, at), "right")

        return samples_at

    def settings(self) -> dict[str, Any]:
        return {"shuffle": f"Weighted({digest(self.bounds.tobytes())})"}


@dataclass
class WeightedRunsOrder(Order):
    """Draws a run of samples that have the same weight, and then one of its samples."""

    runs: WeightedOrder
    starts: Indices  # of each run, and then the total

    def lookup(self, seed: int, epoch: int) -> Lookup:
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
    """The running sums of checked weights, each counted `repeats` times, scaled so that the last is exactly 1."""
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
