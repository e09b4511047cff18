"""Count, extremes, mean, variance and exact quantiles of values that come in blocks, in bounded memory."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.limits import LIMITS

_FEWEST_BITS, _MOST_BITS = 4, 16  # that a pass learns


class Moments(NamedTuple):
    """The running statistics of some values. Each member has a float64 for each index of an axis, or a single one.

    A NaN is counted in `nans`, and left out of the other members.
    """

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
        """Return the moments of the values of both, by the pairwise update of Chan, Golub and LeVeque."""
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

    def repeated(self, times: int) -> "Moments":
        """Return the moments that the values have if each comes this many times."""
        return self._replace(n=self.n * times, nans=self.nans * times, squares=self.squares * times)

    def stats(self, per_index: bool) -> dict[str, Any]:
        """Return `count`, `nan_count`, `min`, `max`, `mean` and `std`: each a number, or with `per_index` a list."""
        with np.errstate(all="ignore"):
            std = np.sqrt(self.squares / self.n)
        arrays: dict[str, Array] = {"count": self.n.astype(np.int64), "nan_count": self.nans.astype(np.int64)}
        for name, values in {"min": self.low, "max": self.high, "mean": self.mean, "std": std}.items():
            arrays[name] = np.where(self.n > 0, values, np.nan)
        return {name: values.tolist() if per_index else values.item() for name, values in arrays.items()}


class Accumulator:
    """Computes the moments of samples that are added in blocks of any size.

    With `axis`, an axis of one sample, there is a result for each of its `width` indices. With `exact`, integers of up
    to 16 bits are summed without rounding, which is faster too.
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
        """Add the zeros of a sparse matrix of this size: every value that has not been added. Call it once, last."""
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
        """Return the statistics in the form that `ShardDataset.stats` has for a field."""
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
    """Cut a two-dimensional array along its second axis, into blocks that fit the CPU's cache."""
    width, length = by_index.shape
    step = max(1, LIMITS.summed_values // width)
    for start in range(0, length, step):
        yield by_index[:, start : start + step]


@np.errstate(all="ignore")
def _of_rows(by_index: Array) -> Moments:
    """Return the moments of each row of a two-dimensional array."""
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
    """Return the moments of each index of an axis, from values that each come with their index."""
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
    """Return a warning if these statistics include a number that the field's attributes declare as "no value"."""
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


class _CountingPass(NamedTuple):
    """What a finished pass of `Quantiles` has learned: which of its bins hold a wanted value."""

    bits: int
    next_groups: Array  # for each group and each value of these bits; -1 where no wanted value lies


def bands_of(width: int, quantiles: int) -> list[range]:
    """Cut the indices of an axis into ranges whose quantiles can each be found within the limit on bins."""
    step = max(1, (LIMITS.quantile_bins >> _FEWEST_BITS) // (2 * quantiles))
    return [range(width)[start : start + step] for start in range(0, max(width, 1), step)]


class Quantiles:
    """Finds exact quantiles in a few passes. Add all blocks as to an `Accumulator`, call `end_pass`, and repeat.

    Each number gets a key, an unsigned integer that sorts as the number does. A pass counts the keys by their next few
    bits, and so learns those bits of each value that is wanted. The search ends when it `is_done`.
    """

    def __init__(self, quantiles: Array, dtype: np.dtype[Any], axis: int | None, band: range) -> None:
        width = len(band)
        self._band = band
        self._quantiles = quantiles[:, None]
        self._dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
        self._axis = axis
        self._width = width
        self._passes: list[_CountingPass] = []
        self._unknown_bits = 8 * self._dtype.itemsize
        self._totals = np.zeros(width, np.int64)

        # Of the two values around each quantile at each index: the group, the rank in it, and the known bits.
        self._groups = np.broadcast_to(np.arange(width), (2, len(quantiles), width))
        self._ranks = np.zeros(self._groups.shape, np.int64)
        self._keys = np.zeros(self._groups.shape, np.uint64)
        self._start_pass(width)

    @property
    def is_done(self) -> bool:
        return not self._unknown_bits

    def _start_pass(self, groups: int) -> None:
        affordable = (LIMITS.quantile_bins // max(groups, 1)).bit_length() - 1
        self._bits = min(max(affordable, _FEWEST_BITS), _MOST_BITS, self._unknown_bits)
        self._counts = np.zeros(groups << self._bits, np.int64)
        self._stored = np.zeros(self._width, np.int64)  # of sparse rows

    def add(self, block: Array) -> None:
        if not block.size:
            return
        band = slice(self._band.start, self._band.stop)
        values = block if self._axis is None else np.moveaxis(block, self._axis + 1, -1)[..., band]
        lines = values.reshape(-1, self._width)
        step = max(1, LIMITS.summed_values // self._width)
        indices = np.tile(np.arange(self._width), min(step, len(lines)))
        for start in range(0, len(lines), step):
            piece = lines[start : start + step].reshape(-1)
            self._count(piece, indices[: len(piece)])

    def add_sparse(self, values: Array, indices: Array) -> None:
        indices = np.zeros(len(values), np.int64) if self._axis is None else indices.astype(np.int64)
        within = (indices >= self._band.start) & (indices < self._band.stop)
        values, indices = values[within], indices[within] - self._band.start
        self._stored += np.bincount(indices, minlength=self._width)
        self._count(values, indices)

    def add_zeros(self, rows: int, columns: int) -> None:
        zeros = (rows * columns if self._axis is None else rows) - self._stored
        self._count(np.zeros(self._width, self._dtype), np.arange(self._width), zeros)

    def _count(self, values: Array, indices: Indices, times: Indices | None = None) -> None:
        """Count values in the bins of this pass. `times` says how often the value at each index of the axis occurs."""
        if values.dtype.kind == "f" and not (is_number := ~np.isnan(values)).all():
            values, indices = values[is_number], indices[is_number]
        keys = _keys_of(values.astype(self._dtype, copy=False))
        groups = indices
        shift = 8 * self._dtype.itemsize
        for bits, next_groups in self._passes:
            shift -= bits
            groups = next_groups[_bins(groups, keys, shift, bits)]
            wanted = np.flatnonzero(groups >= 0)
            groups, keys, indices = groups[wanted], keys[wanted], indices[wanted]
        bins = _bins(groups, keys, shift - self._bits, self._bits)
        np.add.at(self._counts, bins, 1 if times is None else times[indices])

    def end_pass(self) -> None:
        bits = self._bits
        if not self._passes:
            self._totals = self._counts.reshape(self._width, 1 << bits).sum(axis=1)
            self._ranks[:] = np.floor(self._places()), np.ceil(self._places())
        ends = np.cumsum(self._counts)
        starts = ends - self._counts
        firsts = self._groups << bits
        ranks = starts[firsts] + self._ranks  # among all that were counted
        bins = np.where(self._totals > 0, ends.searchsorted(ranks, "right"), firsts)
        self._ranks = ranks - starts[bins]
        self._keys = self._keys << np.uint64(bits) | (bins - firsts).astype(np.uint64)

        wanted = np.unique(bins)
        next_groups = np.full(len(ends), -1, np.int32)
        next_groups[wanted] = np.arange(len(wanted))
        self._groups = wanted.searchsorted(bins)
        self._passes.append(_CountingPass(bits, next_groups))
        self._unknown_bits -= bits
        self._start_pass(len(wanted))

    def _places(self) -> Array:
        """Return the fractional position of each quantile among the sorted values, for each index of the axis."""
        places: Array = self._quantiles * np.maximum(self._totals - 1, 0)
        return places

    @np.errstate(invalid="ignore")
    def result(self) -> Array:
        """Return the quantiles as `np.nanquantile` would, with a column for each index of the band."""
        below, above = _values_of(self._keys, self._dtype).astype(np.float64)
        share = self._places() % 1
        values: Array = np.where(below == above, below, below * (1 - share) + above * share)
        values[:, self._totals == 0] = np.nan
        return values


def _bins(groups: Array, keys: Array, shift: int, bits: int) -> Indices:
    digits = (keys >> shift).astype(np.int64) & ((1 << bits) - 1)
    bins: Indices = groups.astype(np.int64, copy=False) << bits | digits
    return bins


def _keys_of(values: Array) -> Array:
    words = values.view(f"u{values.itemsize}")
    sign = words.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind == "f":
        return np.where(words & sign, ~words, words | sign)
    return words ^ sign if values.dtype.kind == "i" else words


def _values_of(keys: Array, dtype: np.dtype[Any]) -> Array:
    words = keys.astype(f"u{dtype.itemsize}")
    sign = words.dtype.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind == "f":
        return np.where(words & sign, words ^ sign, ~words).view(dtype)
    return (words ^ sign if dtype.kind == "i" else words).view(dtype)
