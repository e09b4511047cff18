"""shuffle=True: any sample anywhere."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from h5convert.common.mixing import Permutation, key_of
from h5convert.reader.orders.base import Lookup, Order


@dataclass
class ShuffledOrder(Order):
    size: int

    def lookup(self, seed: int, epoch: int) -> Lookup:
        return Permutation(self.size, key_of(seed, epoch))

    def settings(self) -> dict[str, Any]:
        return {"shuffle": True}


def shuffled_order(dataset: Sized, block_size: int | None) -> Order:
    return ShuffledOrder(len(dataset))
