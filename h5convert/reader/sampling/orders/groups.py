"""Orders that shuffle groups of samples and mix a few groups at a time. With shuffle="segment", that is one segment."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.mixing import Words, key_of, permutation, permute, subkeys
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.reader.datasets.base import BatchDataset
from h5convert.reader.sampling.orders.base import Lookup, Order
from h5convert.reader.store.rows import Rows, run_of
from h5convert.reader.store.streaming import stored_sample_bytes

UNKNOWN_BLOCK = 1024  # the samples in a block of a dataset that is not ours, whose sample size we cannot know
_MOST_BLOCKS = 1 << 28  # shuffling them takes some 15 GiB; the patches of a few volumes could make many more


_MOST_DECODED_BYTES = 256 << 20  # a segment can be as large as the whole output
_RUNS_OF_A_SEGMENT = 16  # a guess: a view may cut a segment into several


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
        """The samples group after group, in a random sequence of groups; and where each group starts in that."""
        places = permutation(self.total, seed, epoch)[self.numbers]
        sequence = np.argsort(places, kind="stable")
        samples = Rows.of_runs(offsets_of(self.lengths)[sequence], self.lengths[sequence])
        sizes = np.bincount(places, self.lengths).astype(np.int64)
        return samples, offsets_of(sizes)

    def mixed(self, at_a_time: int, seed: int, epoch: int) -> Lookup:
        """Groups in random sequence, with the samples of several at a time mixed."""
        samples, group_starts = self.shuffled(seed, epoch)
        window_starts = np.append(group_starts[:-1:at_a_time], group_starts[-1])
        key = key_of(seed, epoch, 1)
        return lambda at: samples.lookup(mix_within(window_starts, at, key))


def mix_within(window_starts: Indices, at: Indices, key: Words) -> Indices:
    """Send each position to a random one of the same window."""
    window = run_of(window_starts, at)
    start = window_starts[window]
    size = window_starts[window + 1] - start
    mixed: Indices = start + permute(at - start, size, subkeys(key, window))
    return mixed


def keep_chunks_decoded(dataset: Sized, samples: int, runs: int, most_bytes: int | None = None) -> None:
    """Make room for the Zarr chunks of the samples that are mixed at a time, so that each is decoded once."""
    if not isinstance(dataset, BatchDataset):
        return
    for store in dataset.stores:
        chunk_bytes = sum(column.encoding.chunk_bytes for column in store.manifest.fields.values())
        # A run can reach into a further chunk at each end, and two windows are in use where they meet.
        window_bytes = samples * stored_sample_bytes(store.manifest) + 2 * runs * chunk_bytes
        room = 2 * window_bytes
        store.keep_decoded(room if most_bytes is None else min(room, most_bytes))


@dataclass
class SegmentOrder(Order):
    segments: Groups

    @property
    def open_share(self) -> float:
        return 1 / max(1, self.segments.total)

    def lookup(self, seed: int, epoch: int) -> Lookup:
        return self.segments.mixed(1, seed, epoch)

    def settings(self) -> dict[str, Any]:
        return {"shuffle": "segment"}


def segment_order(dataset: Sized, block_size: int | None) -> Order:
    if not isinstance(dataset, BatchDataset):
        raise InvalidArgument('shuffle="segment" needs a ShardDataset or one built on it, with no wrapper around it.')
    lengths, segments = dataset.segment_runs()
    keep_chunks_decoded(dataset, int(lengths.max(initial=0)), _RUNS_OF_A_SEGMENT, _MOST_DECODED_BYTES)
    return SegmentOrder(Groups.by_label(lengths, segments))
