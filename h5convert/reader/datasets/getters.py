"""Someone else's `__getitem__` or `__getitems__`, in a subclass or a wrapper. Neither may ever be bypassed."""

import functools
import sys
from collections.abc import Iterator
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from h5convert.common.memory import Indices
from h5convert.reader.batching.samples import Rngs, lending, rngs_at


def nearest_getter(kind: type) -> type:
    """The class that has the last word on samples: the first among its bases to define either getter."""
    for base in kind.__mro__:
        if "__getitem__" in vars(base) or "__getitems__" in vars(base):
            return base
    return object


def gets_batches(kind: type) -> bool:
    """Whether a class has a `__getitems__` that knows of its `__getitem__`."""
    return vars(nearest_getter(kind)).get("__getitems__") is not None


def through_getters(dataset: Any, at: Indices, rngs: Rngs | None) -> Iterator[Any]:
    """The samples of any map-style dataset, as its class gives them."""
    if gets_batches(type(dataset)):
        with lending(rngs, len(at)):
            samples = dataset.__getitems__(at.tolist())
        yield from samples
        return
    for number, index in enumerate(at.tolist()):
        with lending(rngs_at(rngs, [number]) if rngs else None, 1):
            sample = dataset[index]
        yield sample


def is_forwarded(caller: FrameType, dataset: object) -> bool:
    """Whether the code that asks a dataset for `__getitems__` passes on a question that was put to a wrapper.

    Python does not say so. But code that means this attribute spells out its name, and code that forwards has it in a
    variable. In doubt the answer is yes, and a loader then asks the wrapper for one sample at a time.
    """
    code = caller.f_code
    if code.co_name in ("__getattr__", "__getattribute__"):
        return True
    if "__getitems__" not in code.co_names and "__getitems__" not in code.co_consts:
        return True
    fetcher = torch_side()
    return bool(fetcher and fetcher.asks_another(caller, dataset))


def new_rng() -> np.random.Generator:
    """A generator that follows torch's seed, or without torch has fresh entropy."""
    fetcher = torch_side()
    rng: np.random.Generator = fetcher.seeded_rng() if fetcher else np.random.default_rng()
    return rng


def torch_side() -> Any:
    """reader.torch.fetcher, once the user has imported torch. Importing it teaches torch to collate our samples."""
    return _import_torch_side() if sys.modules.get("torch") else None


@functools.cache
def _import_torch_side() -> Any:
    return import_module("h5convert.reader.torch.fetcher")
