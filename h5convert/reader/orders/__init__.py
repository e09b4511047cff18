"""The orders in which an epoch can visit a dataset. A new one is a module here, and a line in `NAMED` or `__all__`."""

import operator
from collections.abc import Callable, Sized

from h5convert.errors import InvalidArgument
from h5convert.reader.orders.base import Order, OrderLookup, Sampling
from h5convert.reader.orders.bucketed import Bucketed
from h5convert.reader.orders.foreground import Foreground
from h5convert.reader.orders.grouped import Grouped
from h5convert.reader.orders.shuffles import block_order, segment_order, shuffled_order, stored_order
from h5convert.reader.orders.stream import stream_order
from h5convert.reader.orders.weighted import Balanced, Weighted

__all__ = [
    "Balanced",
    "Bucketed",
    "Foreground",
    "Grouped",
    "Order",
    "OrderLookup",
    "Sampling",
    "Shuffle",
    "Weighted",
    "order_of",
]

Shuffle = bool | str | Sampling

# Each takes the dataset and the `block_size` that was given.
NAMED: dict[bool | str, Callable[[Sized, int | None], Order]] = {
    False: stored_order,
    True: shuffled_order,
    "block": block_order,
    "segment": segment_order,
    "stream": stream_order,
}


def order_of(dataset: Sized, shuffle: Shuffle, block_size: int | None) -> Order:
    """Return the order of a dataset that a value of `shuffle` stands for."""
    if block_size is not None:
        block_size = operator.index(block_size)
        if block_size < 1:
            raise InvalidArgument(f"block_size must be at least 1, not {block_size}.")
    if isinstance(shuffle, Sampling):
        return shuffle.order_of(dataset)
    try:
        make = NAMED[shuffle]
    except (KeyError, TypeError):
        names = ", ".join(f'"{name}"' if isinstance(name, str) else str(name) for name in NAMED)
        orders = ", ".join(f"{each.__name__}(...)" for each in Sampling.__subclasses__())
        raise InvalidArgument(f"shuffle must be one of {names}, {orders}; not {shuffle!r}.") from None
    return make(dataset, block_size)
