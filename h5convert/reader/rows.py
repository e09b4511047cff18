"""Which stored rows a view has, in little memory; and the indices that users give."""

import contextlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import Hasher, digest
from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.limits import LIMITS

IndexLike = slice | Sequence[Any] | np.ndarray[Any, Any]

_RUN_BYTES = 16


def positions(indices: IndexLike, length: int) -> Indices:
    """Turn a slice, a list of integers or a boolean mask into checked, non-negative positions."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    array = _as_array(indices)
    if array.dtype == bool and array.shape == (length,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        hint = "" if array.ndim else f", not {indices!r}. To compare a column of text, make it an np.array first"
        raise IndexError(f"indices must be a slice, a list of integers, or a mask of {length} booleans{hint}")
    if not array.size:
        return np.empty(0, np.int64)

    low = int(array.min())
    high = int(array.max())
    if low < -length or high >= length:
        raise IndexError(f"index {high if high >= length else low} is out of range for {length} samples")
    array = array.astype(np.int64, copy=False)
    return array % length if low < 0 else array


def mistaken_mask(indices: IndexLike, length: int) -> str | None:
    """Return a message if indices look like a mask of 0s and 1s. As in numpy, they would mean the rows 0 and 1."""
    if isinstance(indices, slice) or length < 3:
        return None
    array = _as_array(indices)
    if array.shape != (length,) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 1:
        return None
    return f"{length:,} integers that are 0 or 1 are indices of the first two rows. For a mask, use .astype(bool)."


def _as_array(indices: Sequence[Any] | Array) -> Array:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    if type(indices) is list and indices and type(indices[0]) is int:
        with contextlib.suppress(struct.error):  # a sampler's batch, three times as fast as through numpy
            return np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
    return np.asarray(indices)


def in_blocks(total: int, size: int | None = None) -> Iterator[Indices]:
    """Yield the numbers below `total` as arrays, a block at a time."""
    size = size or LIMITS.block_rows
    for start in range(0, total, size):
        yield np.arange(start, min(start + size, total))


def run_of(starts: Indices, at: Any) -> Any:
    """Return the number of the run that holds each position, given where the runs start. Empty runs hold none."""
    return starts.searchsorted(at, "right") - 1


class SegmentRuns(NamedTuple):
    """Runs of consecutive rows, each within one segment."""

    firsts: Indices
    lengths: Indices
    segments: Indices

    @staticmethod
    def end_to_end(pieces: Iterable["SegmentRuns"]) -> "SegmentRuns":
        nothing = np.empty(0, np.int64)
        by_member = zip(SegmentRuns(nothing, nothing, nothing), *pieces, strict=True)
        return SegmentRuns(*map(np.concatenate, by_member))

    def where(self, mask: Array) -> "SegmentRuns":
        return SegmentRuns(self.firsts[mask], self.lengths[mask], self.segments[mask])

    def joined(self) -> "SegmentRuns":
        """Return these runs with neighbours joined, where one continues another within a segment."""
        stops = self.firsts + self.lengths
        is_new = np.ones(len(stops), bool)
        is_new[1:] = (self.firsts[1:] != stops[:-1]) | (self.segments[1:] != self.segments[:-1])
        if is_new.all():
            return self
        lengths = np.add.reduceat(self.lengths, np.flatnonzero(is_new))
        return SegmentRuns(self.firsts[is_new], lengths, self.segments[is_new])


class Rows(ABC):
    """The stored row of each position of a view."""

    total: int

    @staticmethod
    def of_runs(firsts: Any, lengths: Any) -> "RowRuns":
        return RowRuns(np.asarray(firsts, np.int64), offsets_of(np.asarray(lengths, np.int64)))

    @abstractmethod
    def lookup(self, at: Any) -> Any:
        """Return the stored rows of some positions that have been checked, or the row of one."""

    def blocks(self) -> Iterator[Indices]:
        """Yield all the stored rows in the view's order, a block at a time."""
        return map(self.lookup, in_blocks(self.total))

    def take(self, indices: IndexLike) -> "Rows":
        if isinstance(indices, slice):
            return self.sliced(indices)
        at = positions(indices, self.total)
        return Listed((self.lookup(at[block]) for block in in_blocks(len(at))), len(at))

    def sliced(self, part: slice) -> "Rows":
        return Stepped(self, range(self.total)[part])

    def runs(self, segment_starts: Indices) -> SegmentRuns:
        """Cut these rows into the longest runs of consecutive rows that stay within a segment."""
        single_rows = (SegmentRuns(rows, np.ones_like(rows), run_of(segment_starts, rows)) for rows in self.blocks())
        return SegmentRuns.end_to_end(block.joined() for block in single_rows).joined()

    def compact(self) -> "Rows":
        """Return the same rows as runs, if that takes less memory than a list of them."""
        most = self.total // _RUN_BYTES
        if sum(np.count_nonzero(np.diff(rows) != 1) for rows in self.blocks()) > most:
            return self
        runs = self.runs(np.array([0, np.iinfo(np.int64).max]))
        return Rows.of_runs(runs.firsts, runs.lengths)

    def identity(self) -> str:
        """Return a hash of the rows. Saved loader states hold it, so it never changes."""
        hasher = Hasher()
        for rows in self.blocks():
            hasher.update(rows.tobytes())
        return hasher.hexdigest()


class RowRuns(Rows):
    """Rows that lie in runs. `firsts` has the first row of each run, and `starts` its position, and then the total."""

    def __init__(self, firsts: Indices, starts: Indices) -> None:
        self.firsts = firsts
        self.starts = starts
        self.total = int(starts[-1])

    def lookup(self, at: Any) -> Any:
        run = 0 if len(self.firsts) == 1 else run_of(self.starts, at)
        return at + (self.firsts[run] - self.starts[run])

    def sliced(self, part: slice) -> Rows:
        start, stop, step = part.indices(self.total)
        if step != 1:
            return super().sliced(part)
        bounds = self.starts.clip(start, max(start, stop))
        left_out = bounds[:-1] - self.starts[:-1]  # at the front of each run
        return Rows.of_runs(self.firsts + left_out, np.diff(bounds))

    def runs(self, segment_starts: Indices) -> SegmentRuns:
        lengths = np.diff(self.starts)
        firsts = self.firsts[lengths > 0]
        stops = firsts + lengths[lengths > 0]

        # Each run is cut into a piece for every segment from that of its first row to that of its last.
        first_segments = run_of(segment_starts, firsts)
        pieces = run_of(segment_starts, stops - 1) - first_segments + 1
        run = np.repeat(np.arange(len(firsts)), pieces)
        piece_in_run = np.arange(len(run)) - offsets_of(pieces)[run]
        segments = first_segments[run] + piece_in_run

        piece_firsts = np.maximum(firsts[run], segment_starts[segments])
        piece_lengths = np.minimum(stops[run], segment_starts[segments + 1]) - piece_firsts
        return SegmentRuns(piece_firsts, piece_lengths, segments).where(piece_lengths > 0).joined()

    def identity(self) -> str:
        return digest(self.firsts.tobytes() + b"|" + self.starts.tobytes())


class Stepped(Rows):
    """A slice of other rows, with any step. It takes no memory."""

    def __init__(self, rows: Rows, steps: range) -> None:
        self._rows = rows
        self._steps = steps
        self.total = len(steps)

    def lookup(self, at: Any) -> Any:
        return self._rows.lookup(self._steps.start + at * self._steps.step)

    def sliced(self, part: slice) -> Rows:
        return Stepped(self._rows, self._steps[part])


class Listed(Rows):
    """Any list of rows. Each is kept as its distance from the lowest of its group, in the narrowest type that fits.

    So the rows of a split, which ascend, take one or two bytes each.
    """

    def __init__(self, blocks: Iterable[Indices], total: int) -> None:
        self.total = total
        self._bits = LIMITS.row_group_bits
        group = 1 << self._bits
        self._bases = np.empty(-(-total // group), np.int64)
        self._distances: Array = np.empty(total, np.uint8)

        done = 0
        waiting = np.empty(0, np.int64)  # the rows of a group that is not yet full
        for block in blocks:
            waiting = np.concatenate([waiting, block])
            ready = len(waiting) // group * group
            self._put(done, waiting[:ready])
            done += ready
            waiting = waiting[ready:]
        self._put(done, waiting)

    def _put(self, start: int, rows: Indices) -> None:
        """Store rows, starting at a position that is the first of a group."""
        if not len(rows):
            return
        group = 1 << self._bits
        bases = np.minimum.reduceat(rows, np.arange(0, len(rows), group))
        distances = rows - np.repeat(bases, group)[: len(rows)]
        farthest = int(distances.max())
        if farthest > np.iinfo(self._distances.dtype).max:
            wider = np.empty(self.total, np.min_scalar_type(farthest) if farthest < 2**32 else np.int64)
            wider[:start] = self._distances[:start]
            self._distances = wider
        first_group = start >> self._bits
        self._bases[first_group : first_group + len(bases)] = bases
        self._distances[start : start + len(rows)] = distances

    def lookup(self, at: Any) -> Any:
        return self._bases[at >> self._bits] + self._distances[at]


class Bitmap:
    """A set of positions that takes one bit for each."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._bytes = np.zeros(-(-total // 8), np.uint8)

    @staticmethod
    def of_mask(mask: Array) -> "Bitmap":
        bitmap = Bitmap(len(mask))
        bitmap._bytes[:] = np.packbits(mask, bitorder="little")
        return bitmap

    def add(self, at: Indices) -> None:
        np.bitwise_or.at(self._bytes, at >> 3, (1 << (at & 7)).astype(np.uint8))

    def update(self, other: "Bitmap") -> None:
        self._bytes |= other._bytes

    def invert(self) -> None:
        np.invert(self._bytes, out=self._bytes)

    def blocks(self) -> Iterator[Indices]:
        """Yield the positions in the set in ascending order, a block at a time."""
        step = -(-LIMITS.block_rows // 8)
        for byte in range(0, len(self._bytes), step):
            bits = np.unpackbits(self._bytes[byte : byte + step], bitorder="little")
            start = byte * 8
            yield start + np.flatnonzero(bits[: self._total - start].view(bool))

    def pick(self, rows: Rows) -> Rows:
        """Return the stored rows that a view has at the positions in this set."""
        return Listed(map(rows.lookup, self.blocks()), sum(map(len, self.blocks())))
