"""What an order is, and the two plainest: as stored, and any sample anywhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.mixing import Permutation, key_of

Lookup = Callable[[Indices], Indices]
"""Gives the sample at each of these positions, which lie in `range(len(dataset))`. Threads may share it."""


class Order(ABC):
    """The sequence in which an epoch visits the samples of one dataset.

    It depends on the data, the seed and the epoch, and on nothing else: not on ranks, batches, or what was read
    before. That is all that ranks and resuming need. Once released it never changes, since checkpoints rely on it.
    """

    @property
    def open_share(self) -> float | None:
        """The share of the data that neighbouring positions draw on, which a cache must hold. None: all, at random."""
        return None

    @abstractmethod
    def lookup(self, seed: int, epoch: int) -> Lookup:
        """The order of one epoch. It is not asked of an empty dataset."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """JSON values that tell this order from any other, under "shuffle" and further keys. A state holds them."""


class Sampling(ABC):
    """A value for `shuffle` that has parameters, such as `Balanced("label")`. It can serve several datasets."""

    @abstractmethod
    def order_of(self, dataset: Sized) -> Order:
        """Read and check whatever the order needs to know of the dataset."""

    def __iter__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"{name} is an order, not a sampler. Use sampler=ShardSampler(ds, shuffle={name}(...)).")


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


@dataclass
class ShuffledOrder(Order):
    size: int

    def lookup(self, seed: int, epoch: int) -> Lookup:
        return Permutation(self.size, key_of(seed, epoch))

    def settings(self) -> dict[str, Any]:
        return {"shuffle": True}


def shuffled_order(dataset: Sized, block_size: int | None) -> Order:
    return ShuffledOrder(len(dataset))
