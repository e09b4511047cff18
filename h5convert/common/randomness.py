"""Random numbers that are a function of a seed and a position, and the global generators that transforms may use.

Only integer arithmetic is used, so that no numpy release can change the values. Saved loader states and splits rely on
them: they never change, and tests pin them.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5convert.common.memory import Indices
from h5convert.common.shared_state import while_any_is_inside
from h5convert.limits import LIMITS

Words = NDArray[np.uint64]

_ROUNDS = 6  # of the Feistel network
_FEWEST_BITS = 4  # narrower halves would mix poorly
# The constants of the SplitMix64 generator.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST_FACTOR = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_FACTOR = np.uint64(0x94D049BB133111EB)
_ONE = np.uint64(1)


def mix(words: Words) -> Words:
    """Scramble 64-bit words by SplitMix64, so that each bit of a result depends on every bit of its word."""
    words = words + _GOLDEN
    words = (words ^ (words >> np.uint64(30))) * _FIRST_FACTOR
    words = (words ^ (words >> np.uint64(27))) * _SECOND_FACTOR
    return words ^ (words >> np.uint64(31))


def key_of(*numbers: int) -> Words:
    """Hash some integers, in their order, into a random key: an array of one 64-bit word."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = mix(key ^ np.uint64(int(number) % 2**64))
    return key


def subkeys(key: Words, numbers: Indices | Words) -> Words:
    """Derive an independent random word from a key for each of these numbers."""
    return mix(key ^ numbers.astype(np.uint64))


def uniform(key: Words, numbers: Indices | Words) -> NDArray[np.float64]:
    """Return a random float in [0, 1) for each of these numbers. It depends only on the key and the number."""
    return (subkeys(key, numbers) >> np.uint64(11)) * 2.0**-53


def permutation(size: int, seed: int, epoch: int) -> Indices:
    """Return the numbers of `range(size)` in the random order of this seed and epoch."""
    return permute(np.arange(size), max(size, 1), key_of(seed, epoch))


def permute(at: Indices, size: int | Indices, key: Words, inverse: bool = False) -> Indices:
    """Where a random bijection of `range(size)` sends each of `at`. `size` and `key` have one entry, or one for each.

    A Feistel network permutes the next power of two. What lands outside the range goes through it again.
    The `inverse` tells where each of `at` came from.
    """
    sizes = np.atleast_1d(size).astype(np.uint64)
    _, bit_lengths = np.frexp((sizes - _ONE).astype(np.float64))
    bits = np.maximum(bit_lengths, _FEWEST_BITS).astype(np.uint64)
    network = _inverse_feistel if inverse else _feistel
    result = network(at.astype(np.uint64), bits, key)
    outside = np.flatnonzero(result >= sizes)
    while len(outside):
        again = network(result[outside], _entries(bits, outside), _entries(key, outside))
        result[outside] = again
        outside = outside[again >= _entries(sizes, outside)]
    return result.view(np.int64)


class Permutation:
    """Computes `permute` for one size and one key, faster, by keeping the hashes of half-words in tables."""

    def __init__(self, size: int, key: Words) -> None:
        self._size = size
        self._key = key
        bits = max((size - 1).bit_length(), _FEWEST_BITS)
        self._low_bits = bits // 2
        self._tables: list[tuple[Indices, Indices]] = []
        if bits <= LIMITS.permutation_table_bits:
            low_bits, high_bits = np.array([[self._low_bits], [bits - self._low_bits]], np.uint64)
            halves = np.arange(1 << (bits - self._low_bits), dtype=np.uint64)
            for _ in range(_ROUNDS // 2):
                key = key + _GOLDEN
                for_low = _hash(halves, key, low_bits)
                key = key + _GOLDEN
                for_high = _hash(halves, key, high_bits)
                self._tables.append((for_low.view(np.int64), for_high.view(np.int64)))

    def __call__(self, at: Indices) -> Indices:
        if not self._tables:
            return permute(at, self._size, self._key)
        result = self._feistel(at)
        outside = np.flatnonzero(result >= self._size)
        while len(outside):
            again = self._feistel(result[outside])
            result[outside] = again
            outside = outside[again >= self._size]
        return result

    def _feistel(self, words: Indices) -> Indices:
        low = words & ((1 << self._low_bits) - 1)
        high = words >> self._low_bits
        for for_low, for_high in self._tables:
            low ^= for_low.take(high)
            high ^= for_high.take(low)
        high <<= self._low_bits
        high |= low
        return high


def _entries(values: Words, places: Indices) -> Words:
    return values if len(values) == 1 else values[places]


def _feistel(words: Words, bits: Words, key: Words) -> Words:
    """Permute words of this many bits. Each round changes one half of a word by a hash of the other half."""
    low_bits = bits >> _ONE
    high_bits = bits - low_bits
    low = words & ((_ONE << low_bits) - _ONE)
    high = words >> low_bits
    for _ in range(_ROUNDS // 2):
        key = key + _GOLDEN
        low ^= _hash(high, key, low_bits)
        key = key + _GOLDEN
        high ^= _hash(low, key, high_bits)
    low |= high << low_bits
    return low


def _inverse_feistel(words: Words, bits: Words, key: Words) -> Words:
    low_bits = bits >> _ONE
    high_bits = bits - low_bits
    low = words & ((_ONE << low_bits) - _ONE)
    high = words >> low_bits
    keys = [key]
    for _ in range(_ROUNDS):
        keys.append(keys[-1] + _GOLDEN)
    while len(keys) > 1:
        high ^= _hash(low, keys.pop(), high_bits)
        low ^= _hash(high, keys.pop(), low_bits)
    low |= high << low_bits
    return low


def _hash(words: Words, key: Words, bits: Words) -> Words:
    noise = words + key
    noise *= _FIRST_FACTOR
    noise ^= noise >> np.uint64(32)
    noise *= _SECOND_FACTOR
    noise >>= np.uint64(64) - bits
    return noise


def fingerprint() -> object:
    """Return the states of the global generators of `random`, numpy and torch, to see whether code draws from them."""
    _, words, *position = np.random.get_state()
    torch = sys.modules.get("torch")
    return random.getstate(), np.asarray(words).tobytes(), position, torch and torch.get_rng_state().numpy().tobytes()


class SampleSeeds:
    """Seeds the global generators of `random`, numpy and torch, so that each sample gets draws of its own."""

    def __init__(self, seed: int) -> None:
        self._key = int(key_of(seed)[0])

    def seed_for(self, index: int) -> None:
        random.seed(self._key << 64 | index)
        np.random.seed([*divmod(self._key, 2**32), *divmod(index, 2**32), 1])
        if torch := sys.modules.get("torch"):  # which uses only 32 bits of its seed, so a hash would repeat
            torch.default_generator.manual_seed((self._key + index) % 2**32)


@while_any_is_inside
@contextlib.contextmanager
def restored_afterwards() -> Iterator[None]:
    """Restore the global generators on leaving, so that the calling program goes on with its own random streams."""
    torch: Any = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
