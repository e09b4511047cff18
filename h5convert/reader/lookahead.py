"""How far ahead a dataset that streams is told of its samples, so that they download while earlier ones are used."""

import warnings
from typing import NamedTuple

from h5convert.errors import H5ConvertWarning
from h5convert.reader.batches import BatchDataset

MOST_SAMPLES_AHEAD = 1 << 20
MOST_SAMPLES_AT_ONCE = 16_384
_CALLS_PER_DISTANCE = 4  # so that the lead never shrinks by more than a quarter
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


def warn_if_cache_is_outgrown(dataset: BatchDataset) -> None:
    """For an order that reads at random."""
    for store in dataset.stores:
        if store.streams and store.outgrows_cache:
            warnings.warn(
                f"{store.path}: the data outgrows the cache, so this order downloads it anew in each epoch, in small "
                'pieces. Use shuffle="stream", or a larger cache_size.',
                H5ConvertWarning,
                stacklevel=4,
            )
