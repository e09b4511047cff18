"""shuffle=False: the samples as they are stored."""

from collections.abc import Sized
from typing import Any

import numpy as np

from h5convert.reader.orders.base import Lookup, Order


class StoredOrder(Order):
    @property
    def open_share(self) -> float:
        return 0

    def lookup(self, seed: int, epoch: int) -> Lookup:
        return np.asarray

    def settings(self) -> dict[str, Any]:
        return {"shuffle": False}


def stored_order(dataset: Sized, block_size: int | None) -> Order:
    return StoredOrder()
