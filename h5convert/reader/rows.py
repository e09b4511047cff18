"""Which rows of an output a view has, and indices as users give them."""

import contextlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices

IndexLike = slice | Sequence[Any] | np.ndarray[Any, Any]


def positions(indices: IndexLike, length: int) -> Indices:
    """A slice, integers or a mask as checked, non-negative positions."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    if type(indices) is list and indices and type(indices[0]) is int:
        with contextlib.suppress(struct.error):  # a sampler's batch, three times as fast as through numpy
            indices = np.frombuffer(struct.pack(f"{len(indices)}q", *indices), np.int64)
    array = np.asarray(indices)
    if array.dtype == bool and array.shape == (length,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise IndexError(f"indices must be a slice, a list of integers, or a mask of {length} booleans")
    if not array.size:
        return np.empty(0, np.int64)
    low, high = int(array.min()), int(array.max())
    if low < -length or high >= length:
        raise IndexError(f"index {high if high >= length else low} is out of range for {length} samples")
    array = array.astype(np.int64, copy=False)
    return array % length if low < 0 else array


def starts_of(lengths: Indices) -> Indices:
    """Where each of several runs starts, and then their total."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def run_of(starts: Indices, at: Any) -> Any:
    """The run that holds each position. Empty runs hold none."""
    return starts.searchsorted(at, "right") - 1


class Rows(NamedTuple):
    """Runs of consecutive rows; or, without `starts`, one row for each position."""

    firsts: Indices
    starts: Indices | None = None

    @staticmethod
    def of_runs(firsts: Any, lengths: Any) -> "Rows":
        return Rows(np.asarray(firsts, np.int64), starts_of(np.asarray(lengths)))

    @property
    def total(self) -> int:
        return len(self.firsts) if self.starts is None else int(self.starts[-1])

    def lookup(self, at: Any) -> Any:
        if self.starts is None:
            return self.firsts[at]
        run = run_of(self.starts, at) if len(self.firsts) != 1 else 0
        return at + (self.firsts[run] - self.starts[run])

    def take(self, indices: IndexLike) -> "Rows":
        if isinstance(indices, slice) and indices.step in (None, 1) and self.starts is not None:
            start, stop, _ = indices.indices(self.total)
            bounds = self.starts.clip(start, max(start, stop))
            return Rows.of_runs(self.firsts + bounds[:-1] - self.starts[:-1], np.diff(bounds))
        return Rows(self.lookup(positions(indices, self.total)).copy())

    def runs(self, segment_starts: Indices) -> tuple[Indices, Indices, Indices]:
        """The longest runs that stay within a segment: their first rows, their lengths and their segments."""
        if self.starts is None:
            cuts = np.arange(self.total)
        else:
            inside = [
                segment_starts[slice(*segment_starts.searchsorted([first, first + stop - start]))] + start - first
                for first, start, stop in zip(self.firsts, self.starts, self.starts[1:], strict=False)
            ]
            cuts = np.unique(np.concatenate([self.starts, *inside]))[:-1]
        firsts = self.lookup(cuts)
        segments = run_of(segment_starts, firsts)
        new = np.ones(len(cuts), bool)
        new[1:] = (np.diff(firsts) != np.diff(cuts)) | (np.diff(segments) != 0)
        return firsts[new], np.diff(cuts[new], append=self.total), segments[new]

    def identity(self) -> str:
        return digest(self.firsts.tobytes() + (b"" if self.starts is None else b"|" + self.starts.tobytes()))
