"""Columns whose rows are arrays of numbers that have to be decoded: what images, tiles and links have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.errors import Damaged
from h5convert.format.base import ByteRanges


class UnreadableRow(Damaged):
    """Whoever knows where that row came from says so."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row = row
        self.cause = cause

    def __str__(self) -> str:
        return f"row {self.row:,} {self.cause}."


class Decoder(ABC):
    @abstractmethod
    def shapes(self, rows: Indices) -> Indices:
        """A row with the shape of each of these rows. Nothing is decoded."""

    @abstractmethod
    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        """Fill each of `outs` with the box of its size at a corner of a row. `corners` has an index for every axis."""

    def fill_whole(self, rows: Indices, out: Array) -> None:
        """The same for whole rows of one shape."""
        self.fill(rows, np.zeros((len(rows), out.ndim - 1), np.int64), out)

    @abstractmethod
    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        """The bytes of the files that hold these rows."""


def same_shapes(shape: Sequence[int], count: int) -> Indices:
    return np.tile(np.array(shape, np.int64), (count, 1))
