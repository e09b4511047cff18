"""Cuts the samples into sample ranges, and says where a shuffle puts each sample."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.randomness import Permutation, key_of
from h5convert.limits import LIMITS
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import chunk_rows
from h5convert.prepare.spill import Page, PageColumn
from h5convert.prepare.values import Shape
from h5convert.storage.base import Stamp

SPILL = "spill"
RECEIPT = "lot"

_WASTE = 16  # a task reads this many times what it decodes in common with its neighbour
_ON_DISK = -2  # in the place of the epoch, so that no loader with the same seed repeats this order


class SampleRange(NamedTuple):
    start: int
    stop: int
    key: str  # a hash of all that decides its samples


class SampleRangeResult(NamedTuple):
    """What a transform made of a sample range. The record keeps it, so that an update can plan without the spill."""

    shapes: dict[str, Shape]
    sizes: dict[str, int]
    changed: list[str]  # of the watched fields

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> "SampleRangeResult":
        shapes = {name: tuple(shape) for name, shape in content["shapes"].items()}
        return SampleRangeResult(shapes, content["sizes"], content["changed"])


class Spilled(NamedTuple):
    """The receipt of a spill."""

    result: SampleRangeResult
    pages: list[Page]
    checksum: str
    opened: dict[str, Stamp | None]  # the files that the transform first opened for it, as they were then

    def to_json(self) -> list[Any]:
        return [self.result._asdict(), self.pages, self.checksum, self.opened]

    @staticmethod
    def from_json(receipt: Sequence[Any]) -> "Spilled":
        result, pages, checksum, opened = receipt
        typed = [Page(first, rows, [PageColumn(*column) for column in columns]) for first, rows, columns in pages]
        stamps = {file: stamp and Stamp(*stamp) for file, stamp in opened.items()}
        return Spilled(SampleRangeResult.from_json(result), typed, checksum, stamps)


def destinations(start: int, stop: int, samples: int, seed: int) -> Indices:
    """Where a shuffle stores these samples. Outputs rely on it, so it never changes; a test pins it."""
    places = np.arange(start, stop)
    for network in _networks(samples, seed):
        places = network(places)
    return places


@functools.lru_cache(1)
def _networks(samples: int, seed: int) -> list[Permutation]:
    """Two in a row, for one alone favours some orders of few samples."""
    return [Permutation(samples, key_of(seed, _ON_DISK)), Permutation(samples, key_of(seed, _ON_DISK, 1))]


def power_of_two_up_to(number: float) -> int:
    return 1 << max(0, int(number).bit_length() - 1)


def sample_range_bounds(samples: int, sample_bytes: float, shuffle: bool) -> Iterator[tuple[int, int]]:
    """Without a shuffle, a range's size depends on its position alone, so added sources leave earlier ones alone."""
    sample_bytes = max(1, sample_bytes)
    start = 0
    while start < samples:
        if shuffle:
            size = min(
                max(LIMITS.first_range_samples, -(-samples // LIMITS.shuffled_ranges)),
                int(LIMITS.shuffled_range_bytes / sample_bytes),
            )
        else:
            size = power_of_two_up_to(
                min(
                    max(LIMITS.first_range_samples, start / 4),
                    LIMITS.range_samples,
                    LIMITS.range_bytes / sample_bytes,
                )
            )
        stop = min(samples, start + max(1, size))
        yield start, stop
        start = stop


def in_tasks(sample_ranges: Sequence[SampleRange], columns: Sequence[ColumnPlan], jobs: int) -> list[list[SampleRange]]:
    """Neighbours together, as far as they come from the same chunks and there are tasks enough for all jobs."""
    per_sample = [column for column in columns if column.column.per == "sample"]
    shared_bytes = sum(max(map(chunk_rows, column.pieces)) * column.nbytes for column in per_sample)
    shared = shared_bytes / max(1, sum(column.nbytes for column in per_sample))  # samples, weighted by their bytes
    least = min(_WASTE * shared, sum(sample_range.stop - sample_range.start for sample_range in sample_ranges) / jobs)
    tasks: list[list[SampleRange]] = []
    for sample_range in sample_ranges:
        if tasks and tasks[-1][-1].stop == sample_range.start and sample_range.start - tasks[-1][0].start < least:
            tasks[-1].append(sample_range)
        else:
            tasks.append([sample_range])
    return tasks
