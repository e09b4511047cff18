"""The order of an epoch: a function of the position, the seed and the epoch, in integer arithmetic alone.

Checkpoints rely on it, so it never changes; a test pins it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5convert.common.memory import Indices
from h5convert.reader.rows import Rows, run_of, starts_of

Words = NDArray[np.uint64]
_ROUNDS = 6
_A, _B, _GOLDEN = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB), np.uint64(0x9E3779B97F4A7C15)


def _mix(words: Words) -> Words:
    """SplitMix64."""
    words = words + _GOLDEN
    words = (words ^ (words >> np.uint64(30))) * _A
    words = (words ^ (words >> np.uint64(27))) * _B
    return words ^ (words >> np.uint64(31))


def _key(*numbers: int) -> Words:
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = _mix(key ^ np.uint64(int(number) % 2**64))
    return key


def _permute(at: Indices, size: Any, key: Words) -> Indices:
    """A random bijection of `range(size)`. `size` and `key` have one entry, or one for each position.

    A Feistel network over the next power of two, applied again to whatever lands outside.
    """
    size = np.atleast_1d(size).astype(np.uint64)
    bits = np.maximum(np.frexp((size - np.uint64(1)).astype(np.float64))[1], 4).astype(np.uint64)
    result = _feistel(at.astype(np.uint64), bits, key)
    outside = np.flatnonzero(result >= size)
    while len(outside):
        their_size, their_bits, their_key = (each if len(each) == 1 else each[outside] for each in (size, bits, key))
        result[outside] = again = _feistel(result[outside], their_bits, their_key)
        outside = outside[again >= their_size]
    return result.view(np.int64)


def _feistel(words: Words, bits: Words, key: Words) -> Words:
    one = np.uint64(1)
    widths = (bits >> one, bits - (bits >> one))
    halves = [words & ((one << widths[0]) - one), words >> widths[0]]
    for step in range(_ROUNDS):
        key, side = key + _GOLDEN, step % 2
        noise = halves[1 - side] + key
        noise *= _A
        noise ^= noise >> np.uint64(32)
        noise *= _B
        noise >>= np.uint64(64) - widths[side]
        halves[side] ^= noise
    halves[0] |= halves[1] << widths[0]
    return halves[0]


def permutation(size: int, seed: int, epoch: int) -> Indices:
    return _permute(np.arange(size), max(size, 1), _key(seed, epoch))


class Shuffle:
    """Every sample anywhere."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size, self._key = size, _key(seed, epoch)

    def __call__(self, at: Indices) -> Indices:
        return _permute(at, self._size, self._key)


class GroupShuffle:
    """Groups of samples in random order, and the samples of `window` groups at a time mixed.

    A group is all the runs of consecutive samples that have its label.
    """

    def __init__(self, lengths: Indices, labels: Indices, window: int, seed: int, epoch: int) -> None:
        groups, group_of_run = np.unique(labels, return_inverse=True)
        places = permutation(len(groups), seed, epoch)[group_of_run]
        order = np.argsort(places, kind="stable")
        self._rows = Rows.of_runs(starts_of(lengths)[order], lengths[order])
        self._windows = starts_of(np.bincount(places // window, lengths).astype(np.int64))
        self._key = _key(seed, epoch, 1)

    def __call__(self, at: Indices) -> Indices:
        window = run_of(self._windows, at)
        start, size = self._windows[window], self._windows[window + 1] - self._windows[window]
        mixed = start + _permute(at - start, size, _mix(self._key ^ window.astype(np.uint64)))
        return self._rows.lookup(mixed)  # type: ignore[no-any-return]
