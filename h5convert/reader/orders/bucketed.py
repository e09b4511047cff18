"""shuffle=Bucketed(field): each sample once, with like lengths side by side.

The samples are sorted by length, with a little noise, and cut into bands. An order does not know the batch size or the
number of ranks, so a step may straddle two bands. The bands therefore follow one another in sweeps, from short to long
and back, in which neighbours have like lengths too. If the user names the step, bands of that size come at random.
"""

import functools
import operator
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.randomness import Words, key_of, permute, subkeys, uniform
from h5convert.common.runs import power_of_two_within
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.orders.base import Order, OrderLookup, PerSample, Sampling, values_of

_NOISE = 1 / 32  # of a length; it makes other batches in each epoch, and costs half as much in padding
_WIDEST_BAND = 2048  # a step that divides a band straddles nothing, so bands are powers of two
_FEWEST_BANDS = 16
_BANDS_IN_A_SWEEP = 16  # at least; fewer would make the jumps between them large


class Bucketed(Sampling):
    """An order that puts samples of similar lengths into the same step, so that batches need little padding.

    Each sample comes once in an epoch, and the batches differ from epoch to epoch.

    Args:
        field: The name of a ragged field, or an array with a length for each sample.
        step: The samples in one step, over all ranks. If it is given, the steps come in a random order. By default,
            lengths rise and fall in waves over the epoch, which suits any batch size.

    Example:
        `ShardLoader(ds, 32, shuffle=Bucketed("tokens"), collate_fn=pad_collate)`
    """

    def __init__(self, field: PerSample, step: int | None = None) -> None:
        if step is not None and operator.index(step) < 1:
            raise InvalidArgument(f"step must be at least 1, not {step}.")
        self.field = field
        self.step = None if step is None else operator.index(step)

    def order_of(self, dataset: Sized) -> Order:
        lengths = values_of(dataset, self.field, "Bucketed", "lengths")
        if lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0):
            raise InvalidArgument("Bucketed needs lengths that are integers and not negative.")
        return BucketedOrder(lengths.astype(np.int64, copy=False), self.step)


@dataclass
class BucketedOrder(Order):
    lengths: Indices
    step: int | None

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        size = len(self.lengths)
        pool_size = (
            LIMITS.sorted_samples if self.step is None else self.step * max(1, LIMITS.sorted_samples // self.step)
        )
        last_pool = max(0, size // pool_size - 1)  # it takes the rest too, since a small pool would pad poorly

        @functools.lru_cache(maxsize=2)
        def arranged(pool: int) -> Indices:
            stop = size if pool == last_pool else (pool + 1) * pool_size
            samples = permute(np.arange(pool * pool_size, stop), size, key_of(seed, epoch))
            return self._arrange(samples, key_of(seed, epoch, 1, pool))

        def samples_at(at: Indices) -> Indices:
            pools = np.minimum(at // pool_size, last_pool)
            samples = np.empty_like(at)
            for pool in np.unique(pools).tolist():
                inside = pools == pool
                samples[inside] = arranged(pool)[at[inside] - pool * pool_size]
            return samples

        return samples_at

    def _arrange(self, samples: Indices, key: Words) -> Indices:
        noise_key, short_key, sequence_key = subkeys(key, np.arange(3)).reshape(3, 1)
        noisy_lengths = self.lengths[samples] * (1 + _NOISE * uniform(noise_key, samples))
        by_length = samples[np.argsort(noisy_lengths, kind="stable")]

        width = self.step or min(_WIDEST_BAND, power_of_two_within(len(samples) // _FEWEST_BANDS))
        count = -(-len(samples) // width)
        # One band is short, and must come last to keep the others aligned with the steps. It is a random one, so
        # that `drop_last` does not always drop the same lengths.
        short = int(subkeys(short_key, np.zeros(1, np.int64))[0]) % count
        widths = np.full(count, width)
        widths[short] -= count * width - len(samples)
        bands = np.split(by_length, np.cumsum(widths)[:-1])

        if self.step:
            sequence = [(band, True) for band in permute(np.arange(count), count, sequence_key).tolist()]
        else:
            sequence = _sweeps(count, sequence_key)
        end = 1 + [band for band, _ in sequence].index(short)
        sequence = sequence[end:] + sequence[:end]
        return np.concatenate([bands[band] if rises else bands[band][::-1] for band, rises in sequence])

    def settings(self) -> dict[str, Any]:
        return {"shuffle": f"Bucketed({digest(self.lengths.tobytes())}, step={self.step})"}


def _sweeps(count: int, key: Words) -> list[tuple[int, bool]]:
    """Return each band, and whether its sweep rises. Sweeps come in pairs, so the sequence is a closed loop."""
    sweeps = 2 * max(1, count // (2 * _BANDS_IN_A_SWEEP))
    # Of every `sweeps` neighbouring bands, each sweep gets one at random.
    neighbourhood, place = np.divmod(np.arange(count), sweeps)
    sweep_of_band = permute(place, sweeps, subkeys(key, neighbourhood))
    sequence = []
    for sweep in range(sweeps):
        bands = np.flatnonzero(sweep_of_band == sweep).tolist()
        rises = sweep % 2 == 0
        sequence += [(band, rises) for band in (bands if rises else reversed(bands))]
    return sequence
