"""shuffle="block": blocks of consecutive samples in random sequence, mixed a few at a time."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.mixing import key_of, permute, subkeys
from h5convert.reader.datasets.base import BatchDataset
from h5convert.reader.sampling.orders.base import Lookup, Order
from h5convert.reader.sampling.orders.groups import UNKNOWN_BLOCK, keep_chunks_decoded
from h5convert.reader.store.streaming import power_of_two_within, stored_sample_bytes

MIXED_BLOCKS = 16
_BLOCK_BYTES = 2 << 20  # long enough that a disk or a network spends its time reading, not seeking


@dataclass
class BlockOrder(Order):
    size: int
    block_size: int

    @property
    def open_share(self) -> float:
        return MIXED_BLOCKS * self.block_size / max(1, self.size)

    def lookup(self, seed: int, epoch: int) -> Lookup:
        """Computed from the position alone, since the patches of a few volumes make billions of blocks."""
        size, block_size = self.size, self.block_size
        blocks = -(-size // block_size)
        block_key, window_key = key_of(seed, epoch), key_of(seed, epoch, 1)
        # The last block may be short. Wherever it lands in the sequence, all that follows moves up by as much.
        shortfall = blocks * block_size - size
        short_place = permute(np.array([blocks - 1]), blocks, block_key).item()
        after_short = (short_place + 1) * block_size - shortfall

        def start_of(places: Indices) -> Indices:
            starts: Indices = np.minimum(places, blocks) * block_size - shortfall * (places > short_place)
            return starts

        def place_of(at: Indices) -> Indices:
            places: Indices = (at + shortfall * (at >= after_short)) // block_size
            return places

        def samples_at(at: Indices) -> Indices:
            windows, window_of = _distinct(place_of(at) // MIXED_BLOCKS)
            places = windows[:, None] * MIXED_BLOCKS + np.arange(MIXED_BLOCKS + 1)
            starts = start_of(places)
            numbers = permute(np.minimum(places[:, :-1], blocks - 1).ravel(), blocks, block_key, inverse=True)
            shifts = numbers * block_size - starts[:, :-1].ravel()  # from a position to its sample, for each block

            first, lengths = starts[:, 0], starts[:, -1] - starts[:, 0]
            keys = subkeys(window_key, windows)
            mixed = first[window_of] + permute(at - first[window_of], lengths[window_of], keys[window_of])
            samples: Indices = mixed + shifts[window_of * MIXED_BLOCKS + place_of(mixed) % MIXED_BLOCKS]
            return samples

        return samples_at

    def settings(self) -> dict[str, Any]:
        return {"shuffle": "block", "block_size": self.block_size}


def _distinct(windows: Indices) -> tuple[Indices, Indices]:
    """These numbers, each once; and where each is among those. Mostly they are a short range, which needs no sort."""
    if len(windows) and (lowest := windows.min()) + len(windows) > (highest := windows.max()):
        return np.arange(lowest, highest + 1), windows - lowest
    return np.unique(windows, return_inverse=True)


def block_order(dataset: Sized, block_size: int | None) -> Order:
    block_size = block_size or _default_block_size(dataset)
    keep_chunks_decoded(dataset, MIXED_BLOCKS * block_size, MIXED_BLOCKS)
    return BlockOrder(len(dataset), block_size)


def _default_block_size(dataset: Sized) -> int:
    if not isinstance(dataset, BatchDataset):
        return UNKNOWN_BLOCK
    sample_bytes = max(stored_sample_bytes(store.manifest) for store in dataset.stores)
    return power_of_two_within(_BLOCK_BYTES // sample_bytes)
