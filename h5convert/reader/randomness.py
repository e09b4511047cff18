"""Where the `rng` of a transform comes from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.reader.samples import Rngs


class _Lent(NamedTuple):
    rngs: Rngs
    samples: int


_lent: ContextVar[_Lent | None] = ContextVar("lent", default=None)


@contextmanager
def lending(rngs: Rngs | None, samples: int) -> Iterator[None]:
    """Lend generators to the datasets below someone else's `__getitem__`, which has no parameter for them."""
    if rngs is None:
        yield
        return
    token = _lent.set(_Lent(rngs, samples))
    try:
        yield
    finally:
        _lent.reset(token)


def default_rngs(samples: int, new_rng: Callable[[], np.random.Generator]) -> Rngs:
    """The generators that are lent; or else one new one for all the samples, made when it is first asked for."""
    lent = _lent.get()
    if lent is not None:
        if lent.samples == samples:
            return lent.rngs
        return lambda _: lent.rngs(0)

    made: list[np.random.Generator] = []

    def shared(_: int) -> np.random.Generator:
        if not made:
            made.append(new_rng())
        return made[0]

    return shared


def remembered(rngs: Rngs | None) -> Rngs | None:
    """So that all the transforms of one sample draw from the same generator, one after the other."""
    return None if rngs is None else functools.cache(rngs)


def rngs_at(rngs: Rngs, places: Indices | list[int]) -> Rngs:
    """For a batch whose k-th sample belongs to the sample at `places[k]` of another."""
    return lambda number: rngs(int(places[number]))
