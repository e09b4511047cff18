"""Exact quantiles of values that come in blocks, in bounded memory and a few passes.

Each number gets a key, an unsigned integer that sorts as it does. A pass counts the keys by their next few bits, and so
learns those bits of each value that is wanted. No shape of the distribution can mislead that.
"""

from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.limits import LIMITS

_FEWEST_BITS, _MOST_BITS = 4, 16  # that a pass learns


class Pass(NamedTuple):
    """One that is done. Keys fall into groups: at first by their index on the axis, and then by their known bits."""

    bits: int
    next_groups: Array  # for each group and each value of these bits; -1 where no wanted value lies


def bands_of(width: int, quantiles: int) -> list[range]:
    """The indices of an axis, in as many parts as keep a search within its bins. Each part takes its own passes."""
    step = max(1, (LIMITS.quantile_bins >> _FEWEST_BITS) // (2 * quantiles))
    return [range(width)[start : start + step] for start in range(0, max(width, 1), step)]


class Quantiles:
    """Takes blocks as an `Accumulator` does. Give it all of them, and call `end_pass`, until it `is_done`."""

    def __init__(self, quantiles: Array, dtype: np.dtype[Any], axis: int | None, band: range) -> None:
        width = len(band)
        self._band = band
        self._quantiles = quantiles[:, None]
        self._dtype = dtype if dtype.itemsize <= 8 else np.dtype(np.float64)
        self._axis = axis
        self._width = width
        self._passes: list[Pass] = []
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
        """`times` says how often a value at each index occurs."""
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
        self._passes.append(Pass(bits, next_groups))
        self._unknown_bits -= bits
        self._start_pass(len(wanted))

    def _places(self) -> Array:
        """Of each quantile among the sorted values at each index."""
        places: Array = self._quantiles * np.maximum(self._totals - 1, 0)
        return places

    @np.errstate(invalid="ignore")
    def result(self) -> Array:
        """As `np.nanquantile` gives them, with a column for each index of the band."""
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
