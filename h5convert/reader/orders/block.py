"""shuffle="block": blocks of consecutive samples in random sequence, mixed a few at a time."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from h5convert.reader.batches import BatchDataset
from h5convert.reader.orders.base import Lookup, Order
from h5convert.reader.orders.groups import UNKNOWN_BLOCK, Groups, keep_chunks_decoded
from h5convert.reader.stream_runs import power_of_two_within, stored_sample_bytes

MIXED_BLOCKS = 16
_BLOCK_BYTES = 2 << 20  # long enough that a disk or a network spends its time reading, not seeking


@dataclass
class BlockOrder(Order):
    size: int
    block_size: int
    reads_at_random = False

    def lookup(self, seed: int, epoch: int) -> Lookup:
        return Groups.of_blocks(self.size, self.block_size).mixed(MIXED_BLOCKS, seed, epoch)

    def settings(self) -> dict[str, Any]:
        return {"shuffle": "block", "block_size": self.block_size}


def block_order(dataset: Sized, block_size: int | None) -> Order:
    block_size = block_size or _default_block_size(dataset)
    keep_chunks_decoded(dataset, MIXED_BLOCKS * block_size, MIXED_BLOCKS)
    return BlockOrder(len(dataset), block_size)


def _default_block_size(dataset: Sized) -> int:
    if not isinstance(dataset, BatchDataset):
        return UNKNOWN_BLOCK
    sample_bytes = max(stored_sample_bytes(store.manifest) for store in dataset.stores)
    return power_of_two_within(_BLOCK_BYTES // sample_bytes)
