"""Arithmetic on runs: stretches of consecutive rows, values or bytes."""

from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices


def offsets_of(lengths: Indices) -> Indices:
    """Where each run starts when they lie end to end, and then their total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand(firsts: Indices, lengths: Indices) -> Indices:
    """Every member of these runs, end to end: firsts [7, 2] and lengths [2, 3] give [7, 8, 2, 3, 4]."""
    offsets = offsets_of(lengths)
    members = np.repeat(firsts - offsets[:-1], lengths)
    members += np.arange(len(members))
    return members


def merge(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """The starts and stops of the same runs in order, joined where they touch or overlap."""
    if not len(starts):
        return starts, stops
    order = np.argsort(starts)
    starts = starts[order]
    reached = np.maximum.accumulate(stops[order])
    gap_follows = starts[1:] > reached[:-1]
    return starts[np.append(True, gap_follows)], reached[np.append(gap_follows, True)]


class Piece(NamedTuple):
    """The part of a run that lies in one cell of a grid, counted from the start of that cell."""

    cell: int
    start: int
    stop: int


def pieces(start: int, stop: int, cell_size: int) -> list[Piece]:
    """A run, cut at the multiples of `cell_size`."""
    found = []
    for cell in range(start // cell_size, (stop - 1) // cell_size + 1):
        origin = cell * cell_size
        found.append(Piece(cell, max(start - origin, 0), min(stop - origin, cell_size)))
    return found
