"""Reads files from their cached blocks, which are mapped side by side so that they look like the files again."""

from collections.abc import Iterable, Mapping

from h5convert.storage import maps
from h5convert.storage.base import OpenFile
from h5convert.storage.cache.blocks import Blocks

MAP_BUDGETS = (16_384, 4096, 1024)  # how many blocks one view may map: the first that the process can spare
READ_AHEAD_BYTES = 32 << 20  # of a long read, this much is downloaded at once
ADVICE_BYTES = 1 << 17  # the kernel cuts longer advice down to the device's readahead, which may be this small
_SHARE_PER_READ = 4  # one read holds at most this part of the cache


class View:
    """A region in which some blocks are mapped. They are held until nothing refers to it any more."""

    def __init__(self, region: maps.Region, budget: int) -> None:
        self.region = region
        self.budget = budget
        self.shown: set[int] = set()  # the offsets in the region at which a block starts

    def show(self, wanted: Mapping[int, tuple[Blocks, int]]) -> bool:
        """Map a block of a file at each of these offsets. Those that are missing download side by side."""
        absent: dict[Blocks, dict[int, int]] = {}
        for offset, (blocks, number) in wanted.items():
            if offset not in self.shown and not self.map(offset, blocks, number, blocks.try_hold(number)):
                absent.setdefault(blocks, {})[number] = offset
        if sum(map(len, absent.values())) > 1:
            for blocks, offsets in reversed(absent.items()):
                blocks.announce(offsets, urgent=True)
        return all(
            self.map(offset, blocks, number, blocks.hold(number))
            for blocks, offsets in absent.items()
            for number, offset in offsets.items()
        )

    def map(self, offset: int, blocks: Blocks, number: int, file: OpenFile | None) -> bool:
        if file is None or self.region.map(offset, file, blocks.block(number).size) is None:
            return False
        self.shown.add(offset)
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


def most_held(cache_size: int) -> int:
    """The bytes of blocks that one read may ask for at once."""
    return cache_size // _SHARE_PER_READ


class CachedFile(OpenFile):
    """One file, read through the cache; and past it, where the cache has no room."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._ahead = max(1, min(READ_AHEAD_BYTES, most_held(blocks.cache.size)) // blocks.block_bytes)
        self._view: View | None = None

    def let_go(self) -> None:
        self._view = None

    def size(self) -> int:
        return self._blocks.origin.size

    def read(self, offset: int, size: int) -> bytes:
        view = self._view
        start = offset - offset % self._blocks.block_bytes
        if view and start in view.shown and offset + size <= min(start + self._blocks.block_bytes, self.size()):
            return view.region.memory.data[offset : offset + size].tobytes()  # the usual case, in few steps
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        stop = offset + target.nbytes
        if stop > self.size():
            raise EOFError
        numbers = self._blocks.covering(offset, stop)
        for place, number in enumerate(numbers):
            if place % self._ahead == 0 and len(numbers) > 1:
                self._announce(numbers[place : place + self._ahead])
            size = min(stop, (number + 1) * self._blocks.block_bytes) - offset
            self._read_within(number, offset, target[:size])
            offset += size
            target = target[size:]

    def _read_within(self, number: int, offset: int, target: memoryview) -> None:
        blocks = self._blocks
        start = number * blocks.block_bytes
        view = self._view
        if not view or start not in view.shown:
            blocks.cache.eras.follow()
            file = blocks.hold(number)
            if file is None:
                target[:] = blocks.fetch(offset, target.nbytes)
                return
            view = self._view_with_room()
            if not view or not view.map(start, blocks, number, file):
                file.read_into(offset - start, target)
                return
        if target.nbytes > ADVICE_BYTES:
            view.will_need(offset, target.nbytes)
        target[:] = view.region.memory.data[offset : offset + target.nbytes]

    def _view_with_room(self) -> View | None:
        view = self._view
        if view is None or len(view.shown) >= view.budget:
            view = self._view = new_view(self.size(), self._blocks.count)
            self._blocks.cache.eras.enrol(self)
        return view

    def will_need(self, offset: int, size: int) -> None:
        view = self._view
        if view and offset - offset % self._blocks.block_bytes in view.shown:
            view.will_need(offset, size)
        self._announce(self._blocks.covering(offset, offset + size)[: self._ahead])

    def _announce(self, numbers: Iterable[int]) -> None:
        view = self._view
        shown = view.shown if view else ()
        if unseen := [number for number in numbers if number * self._blocks.block_bytes not in shown]:
            self._blocks.announce(unseen)
