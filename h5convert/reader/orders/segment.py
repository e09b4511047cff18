"""shuffle="segment": segments in random sequence, one at a time, each shuffled within."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from h5convert.errors import InvalidArgument
from h5convert.reader.batches import BatchDataset
from h5convert.reader.orders.base import Lookup, Order
from h5convert.reader.orders.groups import Groups, keep_chunks_decoded

_MOST_DECODED_BYTES = 256 << 20  # a segment can be as large as the whole output
_RUNS_OF_A_SEGMENT = 16  # a guess: a view may cut a segment into several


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
