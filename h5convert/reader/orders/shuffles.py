"""The orders that `shuffle` names by a word: False, True, "block" and "segment"."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.randomness import Permutation, Words, key_of, permutation, permute, subkeys
from h5convert.common.runs import offsets_of, power_of_two_within
from h5convert.errors import InvalidArgument
from h5convert.reader.dataset import BatchDataset, view_of
from h5convert.reader.orders.base import Order, OrderLookup
from h5convert.reader.rows import Rows, run_of
from h5convert.reader.segments import segment_runs
from h5convert.reader.streaming import stored_sample_bytes

UNKNOWN_BLOCK = 1024  # the samples in a block of a dataset that is not ours, whose sample size we cannot know
_MOST_BLOCKS = 1 << 28  # shuffling them takes some 15 GiB; the patches of a few volumes could make many more


_MOST_DECODED_BYTES = 256 << 20  # a segment can be as large as the whole output
_RUNS_OF_A_SEGMENT = 16  # a guess: a view may cut a segment into several

MIXED_BLOCKS = 16
_BLOCK_BYTES = 2 << 20  # long enough that a disk or a network spends its time reading, not seeking


class StoredOrder(Order):
    @property
    def open_share(self) -> float:
        return 0

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        return np.asarray

    def settings(self) -> dict[str, Any]:
        return {"shuffle": False}


def stored_order(dataset: Sized, block_size: int | None) -> Order:
    return StoredOrder()


@dataclass
class ShuffledOrder(Order):
    size: int

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        return Permutation(self.size, key_of(seed, epoch))

    def settings(self) -> dict[str, Any]:
        return {"shuffle": True}


def shuffled_order(dataset: Sized, block_size: int | None) -> Order:
    return ShuffledOrder(len(dataset))


class Groups(NamedTuple):
    """A dataset cut into runs of consecutive samples. A group is all the runs that have the same number."""

    lengths: Indices
    numbers: Indices  # from 0 to total - 1
    total: int

    @staticmethod
    def by_label(lengths: Indices, labels: Indices) -> "Groups":
        distinct, numbers = np.unique(labels, return_inverse=True)
        return Groups(lengths, numbers, len(distinct))

    @staticmethod
    def of_blocks(samples: int, block_size: int) -> "Groups":
        if samples // block_size > _MOST_BLOCKS:
            raise InvalidArgument(
                f"{samples:,} samples make too many blocks of {block_size:,}. Give a larger block_size, "
                "or use shuffle=True, which needs no memory."
            )
        lengths = np.diff(np.arange(0, samples, block_size), append=samples)
        return Groups(lengths, np.arange(len(lengths)), len(lengths))

    def shuffled(self, seed: int, epoch: int) -> tuple[Rows, Indices]:
        """Put the groups into a random sequence. Return their samples in that sequence, and where each group starts."""
        places = permutation(self.total, seed, epoch)[self.numbers]
        sequence = np.argsort(places, kind="stable")
        samples = Rows.of_runs(offsets_of(self.lengths)[sequence], self.lengths[sequence])
        sizes = np.bincount(places, self.lengths).astype(np.int64)
        return samples, offsets_of(sizes)

    def mixed(self, at_a_time: int, seed: int, epoch: int) -> OrderLookup:
        """Return an order that takes the groups in a random sequence, and mixes the samples of a few at a time."""
        samples, group_starts = self.shuffled(seed, epoch)
        window_starts = np.append(group_starts[:-1:at_a_time], group_starts[-1])
        key = key_of(seed, epoch, 1)
        return lambda at: samples.lookup(mix_within(window_starts, at, key))


def mix_within(window_starts: Indices, at: Indices, key: Words) -> Indices:
    """Send each position to a random position of the same window. No two are sent to the same."""
    window = run_of(window_starts, at)
    start = window_starts[window]
    size = window_starts[window + 1] - start
    mixed: Indices = start + permute(at - start, size, subkeys(key, window))
    return mixed


def keep_chunks_decoded(dataset: Sized, samples: int, runs: int, most_bytes: int | None = None) -> None:
    """Make room for the Zarr chunks of the samples that are mixed at a time, so that each is decoded once."""
    if not isinstance(dataset, BatchDataset):
        return
    for store in view_of(dataset).stores:
        columns = store.manifest.fields.values()
        chunk_bytes = sum(column.encoding.chunk_bytes * len(column.kind.parts) for column in columns)
        # A run can reach into a further chunk at each end, and two windows are in use where they meet.
        window_bytes = samples * sum(column.stored_row_bytes() for column in columns) + 2 * runs * chunk_bytes
        room = 2 * window_bytes
        store.keep_decoded(room if most_bytes is None else min(room, most_bytes))


@dataclass
class SegmentOrder(Order):
    """The segments in a random sequence, with the samples of each in a random order."""

    segments: Groups

    @property
    def open_share(self) -> float:
        return 1 / max(1, self.segments.total)

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        return self.segments.mixed(1, seed, epoch)

    def settings(self) -> dict[str, Any]:
        return {"shuffle": "segment"}


def segment_order(dataset: Sized, block_size: int | None) -> Order:
    if not isinstance(dataset, BatchDataset):
        raise InvalidArgument('shuffle="segment" needs a ShardDataset or one built on it, with no wrapper around it.')
    lengths, segments = view_of(dataset).runs(segment_runs)
    keep_chunks_decoded(dataset, int(lengths.max(initial=0)), _RUNS_OF_A_SEGMENT, _MOST_DECODED_BYTES)
    return SegmentOrder(Groups.by_label(lengths, segments))


@dataclass
class BlockOrder(Order):
    """Blocks of consecutive samples in a random sequence, with the samples of a few blocks at a time mixed."""

    size: int
    block_size: int

    @property
    def open_share(self) -> float:
        return MIXED_BLOCKS * self.block_size / max(1, self.size)

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        """Compute the order from the position alone, since the patches of a few volumes make billions of blocks."""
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
    """Return the distinct numbers, and the position of each number among those. A short range needs no sort."""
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
    sample_bytes = max(stored_sample_bytes(store.manifest) for store in view_of(dataset).stores)
    return power_of_two_within(_BLOCK_BYTES // sample_bytes)
