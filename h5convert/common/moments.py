"""Count, extremes, mean and variance of values that come in blocks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.limits import LIMITS


class Moments(NamedTuple):
    """Each member has one float64 for each index of the axis, or a single one. A NaN counts as nothing else."""

    n: Array
    nans: Array
    low: Array
    high: Array
    mean: Array
    squares: Array  # the sum of the squared deviations from the mean

    @staticmethod
    def of_nothing(width: int) -> "Moments":
        zero = np.zeros(width)
        return Moments(n=zero, nans=zero, low=zero + np.inf, high=zero - np.inf, mean=zero, squares=zero)

    def merged(self, other: "Moments") -> "Moments":
        """Of the values of both, by the pairwise update of Chan, Golub and LeVeque."""
        with np.errstate(all="ignore"):
            n = self.n + other.n
            delta = other.mean - self.mean
            share = other.n / np.maximum(n, 1)
            # A sum keeps an infinite mean, where the update would make it NaN.
            mean = np.where(np.isfinite(delta), self.mean + delta * share, self.mean + other.mean)
            between = np.where(self.n * other.n > 0, delta * delta * self.n * share, 0)
            squares = self.squares + other.squares + between
        low = np.fmin(self.low, other.low)
        high = np.fmax(self.high, other.high)
        return Moments(n, self.nans + other.nans, low, high, mean, squares)

    def stats(self, per_index: bool) -> dict[str, Any]:
        """`count`, `nan_count`, `min`, `max`, `mean` and `std`: each a number, or with `per_index` a list."""
        with np.errstate(all="ignore"):
            std = np.sqrt(self.squares / self.n)
        arrays: dict[str, Array] = {"count": self.n.astype(np.int64), "nan_count": self.nans.astype(np.int64)}
        for name, values in {"min": self.low, "max": self.high, "mean": self.mean, "std": std}.items():
            arrays[name] = np.where(self.n > 0, values, np.nan)
        return {name: values.tolist() if per_index else values.item() for name, values in arrays.items()}


class Accumulator:
    """Takes blocks of samples, of any size, in linear time and with little memory of its own.

    With `axis`, which counts a sample's axes from 0, there is a result for each of its `width` indices. With `exact`,
    integers of up to 16 bits are summed without rounding, which is faster too.
    """

    def __init__(self, axis: int | None = None, width: int = 1, exact: bool = True) -> None:
        self._axis = axis
        self._width = width
        self._exact = exact
        self._total = Moments.of_nothing(width)
        self._integers = _IntegerSums(width)

    def add(self, block: Array) -> None:
        """Add samples, which lie along the first axis. Without an axis, any array of real numbers will do."""
        if not block.size:
            return
        if self._axis is None:
            by_index = block.reshape(1, -1)
        else:
            by_index = np.moveaxis(block, self._axis + 1, 0).reshape(self._width, -1)
        is_small_integer = block.dtype.kind in "biu" and block.dtype.itemsize <= 2
        for piece in _pieces(by_index):
            if self._exact and is_small_integer:
                self._add_integers(piece)
            else:
                self._merge(_of_rows(piece))

    def add_sparse(self, values: Array, indices: Array) -> None:
        """Add the stored values of sparse rows, with the column of each. `add_zeros` adds the others."""
        if self._axis is None:
            self.add(values)
        elif len(values):
            self._merge(_of_scattered(values, indices.astype(np.intp), self._width))

    def add_zeros(self, rows: int, columns: int) -> None:
        """Call it once, last: of this many sparse rows in all, every value that has not been added is zero."""
        so_far = self.moments()
        total = rows * columns if self._axis is None else rows
        n = total - so_far.n - so_far.nans
        zero = np.zeros(self._width)
        extreme = np.where(n > 0, 0.0, np.nan)  # which fmin and fmax pass over
        self._merge(Moments(n, nans=zero, low=extreme, high=extreme, mean=zero, squares=zero))

    def moments(self) -> Moments:
        self._settle_integers()
        return self._total

    def stats(self) -> dict[str, Any]:
        """As `ShardDataset.stats` gives them for a field."""
        return self.moments().stats(per_index=self._axis is not None)

    def _merge(self, moments: Moments) -> None:
        self._total = self._total.merged(moments)

    def _add_integers(self, by_index: Array) -> None:
        self._integers.add(by_index)
        if self._integers.n >= LIMITS.exactly_summed_values:
            self._settle_integers()

    def _settle_integers(self) -> None:
        if self._integers.n:
            self._merge(self._integers.moments())
            self._integers = _IntegerSums(self._width)


class _IntegerSums:
    """Exact sums of integers of up to 16 bits, and of their squares."""

    def __init__(self, width: int) -> None:
        self.n = 0  # for each index
        self._low = np.full(width, np.inf)
        self._high = np.full(width, -np.inf)
        self._sums = np.zeros(width, np.int64)
        self._sums_of_squares = np.zeros(width, np.int64)

    def add(self, by_index: Array) -> None:
        by_index = np.ascontiguousarray(by_index)
        self.n += by_index.shape[1]
        self._low = np.minimum(self._low, by_index.min(axis=1))
        self._high = np.maximum(self._high, by_index.max(axis=1))
        # numpy is quickest in floats, and the sums of one block stay below 2**53, so nothing is rounded.
        values = by_index.astype(np.float64)
        self._sums += np.einsum("ij->i", values).astype(np.int64)
        self._sums_of_squares += np.einsum("ij,ij->i", values, values).astype(np.int64)

    def moments(self) -> Moments:
        mean = self._sums / self.n
        # The deviations from the whole number next to the mean are exact, and leave little to cancel.
        centre = np.rint(mean).astype(np.int64)
        deviations = self._sums - self.n * centre
        squared_deviations = self._sums_of_squares - centre * (self._sums + deviations)
        squares = squared_deviations - deviations * (deviations / self.n)
        return Moments(np.full(len(mean), float(self.n)), np.zeros(len(mean)), self._low, self._high, mean, squares)


def _pieces(by_index: Array) -> Iterator[Array]:
    """An array with a row for each index, cut across into blocks."""
    width, length = by_index.shape
    step = max(1, LIMITS.summed_values // width)
    for start in range(0, length, step):
        yield by_index[:, start : start + step]


@np.errstate(all="ignore")
def _of_rows(by_index: Array) -> Moments:
    values = by_index.astype(np.float64, order="C")
    low = np.fmin.reduce(values, axis=1)
    high = np.fmax.reduce(values, axis=1)
    missing = np.isnan(by_index)
    has_nans = missing.any()
    nans = np.zeros(len(values))
    if has_nans:
        nans += missing.sum(axis=1)
        values[missing] = 0
    n = values.shape[1] - nans
    mean = values.sum(axis=1) / np.maximum(n, 1)
    values -= mean[:, None]
    if has_nans:
        values[missing] = 0
    values *= values
    return Moments(n, nans, low, high, mean, values.sum(axis=1))


@np.errstate(all="ignore")
def _of_scattered(values: Array, indices: Array, width: int) -> Moments:
    """Of values that each say to which index they belong."""
    missing = np.isnan(values)
    nans = np.bincount(indices[missing], minlength=width).astype(np.float64)
    values = values[~missing].astype(np.float64)
    indices = indices[~missing]

    n = np.bincount(indices, minlength=width).astype(np.float64)
    low = np.full(width, np.inf)
    high = np.full(width, -np.inf)
    np.minimum.at(low, indices, values)
    np.maximum.at(high, indices, values)
    mean = np.bincount(indices, values, width) / np.maximum(n, 1)
    squares = np.bincount(indices, (values - mean[indices]) ** 2, width).astype(np.float64)
    return Moments(n, nans, low, high, mean, squares)


def fill_value_warning(name: str, attrs: Mapping[str, Any], stats: Mapping[str, Any]) -> str | None:
    """What to say if these statistics took in a number that the field's attributes give for "no value"."""
    extremes = np.array([stats["min"], stats["max"]], np.float64)
    for attribute in ("_FillValue", "missing_value"):
        fills = np.ravel(attrs.get(attribute, []))
        for fill in fills.tolist() if fills.dtype.kind in "iuf" else ():
            # An attribute in double precision may stand for values in single precision.
            if (
                np.isclose(extremes, fill, rtol=1e-7, atol=0).any(0) | ((extremes[0] < fill) & (fill < extremes[1]))
            ).any():
                return (
                    f"the statistics of {name!r} count its {attribute} {fill:g} as a value. "
                    "If it stands for a missing one, make it NaN in a --transform"
                )
    return None
