"""Where a file is cut into blocks."""

from typing import NamedTuple

from h5convert.storage.maps import PAGE_BYTES


class Cuts(NamedTuple):
    """Block k *owns* the bytes from `origin + k * step` up to the next block's; block 0 also those before.

    A block *holds* its own bytes widened to whole pages, so that it can be mapped at its place in the file. Two
    neighbours then both hold the page of their cut, and it does not matter whose map shows it.
    """

    size: int  # of the file
    step: int
    origin: int = 0

    @property
    def blocks(self) -> int:
        return self.owner(self.size - 1) + 1 if self.size else 0

    def owner(self, offset: int) -> int:
        return max(0, (offset - self.origin) // self.step)

    def owners(self, start: int, stop: int) -> range:
        return range(self.owner(start), self.owner(stop - 1) + 1) if stop > start else range(0)

    def owned(self, number: int) -> range:
        start = self.origin + number * self.step
        return range(start if number else 0, min(start + self.step, self.size))

    def held(self, number: int) -> range:
        owned = self.owned(number)
        return range(owned.start - owned.start % PAGE_BYTES, min(owned.stop + -owned.stop % PAGE_BYTES, self.size))
