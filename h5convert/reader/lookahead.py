"""How far ahead a dataset that streams is told of its samples, so that they download while earlier ones are used."""

import warnings
from typing import NamedTuple

from h5convert.common.words import format_size
from h5convert.errors import H5ConvertWarning
from h5convert.reader.batches import BatchDataset

MOST_SAMPLES_AHEAD = 1 << 20
MOST_SAMPLES_AT_ONCE = 16_384
_CALLS_PER_DISTANCE = 4  # so that the lead never shrinks by more than a quarter
_LEAST_ROOM = 1.5  # times the open runs. With less, the cache drops runs before all their samples have been read
_AMPLE_ROOM = 2.5  # with the runs that come next
_RANKS_OF_A_NODE = 8  # at most, on the usual machines


class Lookahead(NamedTuple):
    """How one rank prefetches."""

    dataset: BatchDataset
    distance: int  # in samples

    @property
    def stride(self) -> int:
        """The samples that are announced in one call."""
        return max(1, min(MOST_SAMPLES_AT_ONCE, self.distance // _CALLS_PER_DISTANCE))


def lookahead_for(dataset: BatchDataset, world_size: int) -> Lookahead:
    """A rank's share of the room that the cache has for this, since the ranks of a node share one."""
    room = min(store.lookahead for store in dataset.stores if store.streams)
    sharing = min(world_size, _RANKS_OF_A_NODE)
    samples = room // sharing // max(1, dataset.sample_bytes())
    return Lookahead(dataset, max(1, min(MOST_SAMPLES_AHEAD, samples)))


def warn_if_cache_is_outgrown(dataset: BatchDataset, open_share: float | None, world_size: int) -> None:
    """For an order that draws on this share of the data at a time; or, with None, on all of it at random."""
    for store in dataset.stores:
        if not store.cache_size or not store.outgrows_cache:
            continue
        if open_share is None:
            problem = 'so this order downloads it anew in each epoch, in small pieces. Use shuffle="stream", or'
            enough = store.wanted_bytes * 1.05
        else:
            in_use = min(store.wanted_bytes, len(dataset) * dataset.sample_bytes())  # a view may be a small part
            open_bytes = in_use * min(1, open_share) * min(1, _RANKS_OF_A_NODE / world_size)
            if store.cache_size >= _LEAST_ROOM * open_bytes:
                continue
            problem = f"and this order mixes {format_size(open_bytes)} at a time, which it would fetch many times. Use"
            enough = min(_AMPLE_ROOM * open_bytes, store.wanted_bytes * 1.05)
        warnings.warn(
            f"{store.path}: the data outgrows the cache, {problem} a cache_size of {format_size(enough)}.",
            H5ConvertWarning,
            stacklevel=4,
        )
