"""Reads files from their cached blocks, which are mapped side by side so that they look like the files again."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from h5convert.storage import maps
from h5convert.storage.base import OpenFile
from h5convert.storage.cache.blocks import Blocks
from h5convert.storage.maps import ADVICE_BYTES

MAP_BUDGETS = (16_384, 4096, 1024)  # how many blocks one view may map: the first that the process can spare
READ_AHEAD_BYTES = 32 << 20  # of a long read, this much is downloaded at once
_SHARE_AHEAD = 4  # but no more than this part of the cache


class Place(NamedTuple):
    """A block of a file that starts at `base` in a view."""

    blocks: Blocks
    base: int
    number: int


class View:
    """A region in which some blocks are mapped. They are held until nothing refers to it any more."""

    def __init__(self, region: maps.Region, budget: int) -> None:
        self.region = region
        self.budget = budget
        self.shown: set[tuple[int, int]] = set()  # bases and numbers

    def show(self, places: Iterable[Place]) -> bool:
        """Map these blocks. Those that are missing download side by side."""
        absent = [place for place in places if not self.map(place, place.blocks.try_hold(place.number))]
        if len(absent) > 1:
            for blocks, of_one_file in groupby(reversed(absent), lambda place: place.blocks):
                blocks.announce([place.number for place in of_one_file], urgent=True)
        return all(self.map(place, place.blocks.hold(place.number)) for place in absent)

    def map(self, place: Place, file: OpenFile | None) -> bool:
        if (place.base, place.number) in self.shown:
            return True
        held = place.blocks.cuts.held(place.number)
        if file is None or self.region.map(place.base + held.start, file, len(held)) is None:
            return False
        self.shown.add((place.base, place.number))
        return True

    def will_need(self, offset: int, size: int) -> None:
        """Maps read nothing ahead by themselves, and the cache may be larger than memory."""
        for start in range(offset, offset + size, ADVICE_BYTES):
            self.region.will_need(start, min(ADVICE_BYTES, offset + size - start))


def new_view(size: int, blocks: int) -> View | None:
    """None where there are no maps to be had."""
    for budget in MAP_BUDGETS:
        if region := maps.reserve(size, min(blocks, budget)):
            return View(region, min(blocks, budget))
    return None


class CachedFile(OpenFile):
    """One file, read through the cache; and past it, where the cache has no room."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._cuts = blocks.cuts
        self._ahead = max(1, min(READ_AHEAD_BYTES, blocks.cache.size // _SHARE_AHEAD) // blocks.cuts.step)
        self._view: View | None = None

    def let_go(self) -> None:
        self._view = None

    def size(self) -> int:
        return self._cuts.size

    def _showing(self, number: int) -> View | None:
        view = self._view
        return view if view and (0, number) in view.shown else None

    def read(self, offset: int, size: int) -> bytes:
        number = self._cuts.owner(offset)
        view = self._showing(number)
        if view and offset + size <= self._cuts.size and self._cuts.owner(offset + size - 1) == number:
            return view.region.memory.data[offset : offset + size].tobytes()  # the usual case, in few steps
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        stop = offset + target.nbytes
        if stop > self._cuts.size:
            raise EOFError
        numbers = self._cuts.owners(offset, stop)
        for place, number in enumerate(numbers):
            if place % self._ahead == 0 and len(numbers) > 1:
                self._announce(numbers[place : place + self._ahead])
            size = min(stop, self._cuts.owned(number).stop) - offset
            self._read_within(number, offset, target[:size])
            offset += size
            target = target[size:]

    def _read_within(self, number: int, offset: int, target: memoryview) -> None:
        view = self._showing(number)
        if view is None:
            self._blocks.cache.generations.follow()
            file = self._blocks.hold(number)
            if file is None:
                target[:] = self._blocks.origin.fetch(offset, target.nbytes)
                return
            view = self._view_with_room()
            if view is None or not view.map(Place(self._blocks, 0, number), file):
                file.read_into(offset - self._cuts.held(number).start, target)
                return
        if target.nbytes > ADVICE_BYTES:
            view.will_need(offset, target.nbytes)
        target[:] = view.region.memory.data[offset : offset + target.nbytes]

    def _view_with_room(self) -> View | None:
        view = self._view
        if view is None or len(view.shown) >= view.budget:
            view = self._view = new_view(self._cuts.size, self._blocks.count)
            self._blocks.cache.generations.enrol(self)
        return view

    def will_need(self, offset: int, size: int) -> None:
        if view := self._showing(self._cuts.owner(offset)):
            view.will_need(offset, size)
        self._announce(self._cuts.owners(offset, offset + size)[: self._ahead])

    def _announce(self, numbers: Iterable[int]) -> None:
        if unseen := [number for number in numbers if not self._showing(number)]:
            self._blocks.announce(unseen)
