"""The former home of `permutation`."""

from h5convert.reader.orders.base import Lookup
from h5convert.reader.orders.mixing import permutation
from h5convert.reader.orders.shuffled import ShuffledOrder

__all__ = ["Shuffle", "permutation"]


def Shuffle(size: int, seed: int, epoch: int) -> Lookup:
    return ShuffledOrder(size).lookup(seed, epoch)
