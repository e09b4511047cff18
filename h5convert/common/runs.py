"""Arithmetic on runs, which are stretches of consecutive rows, values or bytes; and copying many runs at once."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.limits import LIMITS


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


def copy_runs(source: Array, starts: Indices, sizes: Indices, target: Array, places: Indices) -> None:
    """`target[place : place + size] = source[start : start + size]` for each run, between flat arrays of bytes.

    There is at least one run, none is empty, and no byte outside the runs is touched.
    """
    longest = sizes.max()
    if longest == sizes.min() and _take_equal_runs(source, starts, int(longest), target, places):
        return
    if len(sizes) >= LIMITS.few_runs and longest < LIMITS.long_run_bytes:
        _copy_by_size(source, starts, sizes, target, places)
    else:
        _copy_in_turn(source, starts, sizes, target, places, unlocked=longest >= LIMITS.unlocked_run_bytes)


def _take_equal_runs(source: Array, starts: Indices, size: int, target: Array, places: Indices) -> bool:
    """Copy runs of one size by a single gather. Return False unless they fill the target, and lie whole runs apart."""
    if len(target) != size * len(starts) or (places[1:] <= places[:-1]).any():
        return False
    first = starts.item(0) % size
    slots = starts // size
    if (starts - slots * size != first).any():
        return False
    rows = np.ndarray(((len(source) - first) // size, size), np.uint8, source, first)
    rows.take(slots, 0, target.reshape(-1, size), "clip")
    return True


def _copy_in_turn(
    source: Array, starts: Indices, sizes: Indices, target: Array, places: Indices, unlocked: bool
) -> None:
    stops = starts + sizes
    # A loop waits for memory at each run. In a gather those waits overlap, so fetch both ends of all runs first.
    source.take(starts)
    source.take(stops - 1)
    runs = zip(starts.tolist(), stops.tolist(), places.tolist(), (places + sizes).tolist(), strict=True)
    if unlocked:
        for start, stop, place, end in runs:
            target[place:end] = source[start:stop]
        return
    source_view = source.data  # a memoryview is sliced in half the time of an array
    target_view = target.data
    for start, stop, place, end in runs:
        target_view[place:end] = source_view[start:stop]


def _copy_by_size(source: Array, starts: Indices, sizes: Indices, target: Array, places: Indices) -> None:
    """Copy many short runs with two numpy gathers for each power of two among their sizes.

    numpy gathers items of one size only. But two blocks of 2**k bytes cover any run of 2**k to 2**(k + 1) bytes: one at
    its start, and one at its end.
    """
    exponents = np.frexp(sizes)[1] - 1  # the largest k with 2**k <= size
    for exponent, members in groups(exponents.astype(np.uint8)):
        block_bytes = 1 << exponent
        source_blocks = _blocks_at_every_byte(source, block_bytes)
        target_blocks = _blocks_at_every_byte(target, block_bytes)
        member_starts = starts[members]
        member_places = places[members]
        to_last_block = sizes[members] - block_bytes
        target_blocks[member_places] = source_blocks[member_starts]
        target_blocks[member_places + to_last_block] = source_blocks[member_starts + to_last_block]


def _blocks_at_every_byte(memory: Array, block_bytes: int) -> Array:
    """Return a view whose item i is `memory[i : i + block_bytes]`."""
    return np.ndarray((len(memory) - block_bytes + 1,), f"V{block_bytes}", memory, strides=(1,))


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
