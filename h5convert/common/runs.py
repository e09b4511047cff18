"""Arithmetic on runs, which are stretches of consecutive rows, values or bytes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def offsets_of(lengths: Indices) -> Indices:
    """Return where each run starts when they lie end to end, and then their total: [2, 3] gives [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def expand(firsts: Indices, lengths: Indices) -> Indices:
    """List every member of these runs: firsts [7, 2] and lengths [2, 3] give [7, 8, 2, 3, 4]."""
    offsets = offsets_of(lengths)
    members = np.repeat(firsts - offsets[:-1], lengths)
    members += np.arange(len(members))
    return members


def merge(starts: Indices, stops: Indices, gap: int = 0) -> tuple[Indices, Indices]:
    """Sort runs, join those that overlap or lie at most `gap` apart, and return the new starts and stops."""
    if len(starts) < 2:
        return starts, stops
    order = np.argsort(starts)
    starts = starts[order]
    reached = np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] > reached[:-1] + gap)
    return starts[np.append(0, breaks + 1)], reached[np.append(breaks, -1)]


def runs_among(numbers: Iterable[int], gap: int = 0, longest: int | None = None) -> list[range]:
    """Group numbers into ranges, bridging gaps of up to `gap` and cutting ranges at the length `longest`."""
    starts = np.fromiter(numbers, np.int64)
    runs = []
    for start, stop in zip(*(ends.tolist() for ends in merge(starts, starts + 1, gap)), strict=True):
        step = longest or stop - start
        runs += [range(first, min(first + step, stop)) for first in range(start, stop, step)]
    return runs


def groups(keys: Array) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct key in ascending order, with the positions at which it occurs."""
    if not len(keys):
        return
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    stops = (np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()
    for start, stop in zip([0, *stops], [*stops, len(keys)], strict=True):
        yield int(ordered[start]), order[start:stop]


class Texts:
    """Many strings stored in two objects. A forked worker would copy every page of a list, as it counts references."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._joined = "".join(texts)
        self._starts = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))

    def take(self, at: Indices) -> list[str]:
        joined, starts, stops = self._joined, self._starts[at].tolist(), self._starts[1:][at].tolist()
        return [joined[start:stop] for start, stop in zip(starts, stops, strict=True)]


def power_of_two_within(number: int) -> int:
    """Return the largest power of two that is not above a number, and at least 1."""
    return 1 << max(0, number.bit_length() - 1)
