"""The random numbers of augmentation. They depend on the seed, the epoch and a position in its order, and no more."""

from typing import Any

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence

from h5convert.common.mixing import Words, key_of, subkeys

# These keep the draws apart from each other and from those of the orders.
_FOR_SAMPLES = 101
_FOR_BATCHES = 102
_FOR_GLOBALS = 103
_STATE_WORDS = 4  # what PCG64 starts from


class SampleDraws:
    """Gives the `rng` of the k-th of these positions."""

    def __init__(self, seed: int, epoch: int, positions: range, purpose: int = _FOR_SAMPLES) -> None:
        self._numbers = (seed, epoch, purpose)
        self._positions = positions
        self._generators: list[Generator] = []  # many transforms never ask

    def __call__(self, k: int) -> Generator:
        if not self._generators:  # all at once: between two transforms this code would have left the CPU's cache
            keys = subkeys(key_of(*self._numbers), np.array(self._positions))
            states = subkeys(keys[:, None], np.arange(_STATE_WORDS))
            self._generators = [Generator(PCG64(_ReadySeed(state))) for state in states]  # type: ignore[arg-type]
        return self._generators[k]


def batch_rng(seed: int, epoch: int, first_position: int) -> Generator:
    """The `rng` of a `batch_transform`."""
    return SampleDraws(seed, epoch, range(first_position, first_position + 1), _FOR_BATCHES)(0)


def global_seeds(seed: int, epoch: int, first_position: int) -> list[int]:
    """Seeds of a batch for `random`, `np.random` and torch. They differ, as the three use the same generator."""
    seeds: list[int] = subkeys(key_of(seed, epoch, _FOR_GLOBALS, first_position), np.arange(3)).tolist()
    return seeds


class _ReadySeed(ISpawnableSeedSequence):
    """A state that is well mixed already. A SeedSequence would mix it again, for as long as a crop takes."""

    def __init__(self, words: Words) -> None:
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _STATE_WORDS and dtype is np.uint64:
            return self._words
        return np.random.SeedSequence(self._words.tolist()).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        if self._parent is None:
            self._parent = np.random.SeedSequence(self._words.tolist())
        return self._parent.spawn(n_children)
