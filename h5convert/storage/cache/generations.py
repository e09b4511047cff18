"""Has readers let go of the blocks that they hold, whenever a cache begins a new generation."""

import os
import threading
import time
import weakref
from typing import Protocol

from h5convert.storage.cache.space import Space

_WATCH_SECONDS = 0.1  # how soon an idle process lets go


class Holder(Protocol):
    def let_go(self) -> None: ...


class Generations:
    """The holders of one cache in this process."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._generation = space.generation()
        self._holders: dict[int, weakref.ref[Holder]] = {}
        self._watched_in = 0  # a process id
        _all.append(weakref.ref(self, _all.remove))

    def enrol(self, holder: Holder) -> None:
        """Call its `let_go` once, at the end of this generation."""
        self._holders[id(holder)] = weakref.ref(holder)
        if self._watched_in != os.getpid():
            self._watched_in = os.getpid()
            threading.Thread(target=_watch, args=(weakref.ref(self),), name="h5convert-cache", daemon=True).start()

    def follow(self) -> None:
        generation = self._space.generation()
        if generation != self._generation:
            self._generation = generation
            self.let_go()

    def let_go(self) -> None:
        for key in list(self._holders):
            reference = self._holders.pop(key, None)
            holder = reference() if reference else None
            if holder:
                holder.let_go()


_all: list[weakref.ref[Generations]] = []


def _watch(reference: weakref.ref[Generations]) -> None:
    while generations := reference():
        generations.follow()
        del generations  # so that it can go while we sleep
        time.sleep(_WATCH_SECONDS)


def _let_go_of_inherited() -> None:
    """Nothing watches in a forked child, which may never read at all."""
    for reference in list(_all):
        if generations := reference():
            generations.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_inherited)
