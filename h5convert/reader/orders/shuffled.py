"""shuffle=True: any sample anywhere."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from h5convert.reader.orders.base import Lookup, Order
from h5convert.reader.orders.mixing import key_of, permute


@dataclass
class ShuffledOrder(Order):
    size: int

    def lookup(self, seed: int, epoch: int) -> Lookup:
        key = key_of(seed, epoch)
        return lambda at: permute(at, self.size, key)

    def settings(self) -> dict[str, Any]:
        return {"shuffle": True}


def shuffled_order(dataset: Sized, block_size: int | None) -> Order:
    return ShuffledOrder(len(dataset))
