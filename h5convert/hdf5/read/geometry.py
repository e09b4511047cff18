"""Works out which chunks or which bytes of a dataset a box touches. All boxes here are ascending and not empty."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, as_slice, cells, on_grid, with_axis


class Span(NamedTuple):
    """The consecutive elements of a contiguous dataset that surround a box."""

    start: int  # in elements
    shape: tuple[int, ...]
    within: tuple[slice, ...]  # the box, as part of that shape; empty if it is all of it
    is_dense: bool  # whether the box is enough of it to be worth reading whole


@functools.lru_cache(256)
def span_of(shape: tuple[int, ...], box: Box) -> Span:
    """Return the consecutive elements that surround a box.

    Leading axes with one index each fix the start. The next axis is cut to the box, and all later axes are whole.
    """
    if not box:
        return Span(0, (), (), is_dense=True)
    cut_axis = next((axis for axis, indices in enumerate(box) if len(indices) > 1), len(box) - 1)
    start = 0
    lengths = []
    within = []
    for axis, indices in enumerate(box):
        if axis <= cut_axis:
            start += indices[0] * math.prod(shape[axis + 1 :])
            lengths.append(indices[-1] + 1 - indices[0])
            within.append(as_slice(indices, origin=indices[0]))
        else:
            lengths.append(shape[axis])
            within.append(as_slice(indices))
    if math.prod(lengths) == cells(box):
        return Span(start, tuple(lengths), (), is_dense=True)
    return Span(start, tuple(lengths), tuple(within), is_dense=math.prod(lengths) <= 2 * cells(box))


class ChunkCut(NamedTuple):
    """Where a box meets one chunk, along one axis."""

    number: int  # of the chunk
    taken: slice  # from the chunk
    target: slice  # in the box
    is_whole: bool  # whether it takes all of the chunk that is inside the dataset
    is_edge: bool  # whether the chunk juts out of the dataset


@functools.lru_cache(16)
def cuts_along(indices: range, chunk: int, size: int) -> list[ChunkCut]:
    """Return where some indices of one axis meet each chunk. `size` is the length of that axis."""
    cuts = []
    for start, stop in on_grid(indices, chunk):
        number = indices[start] // chunk
        inside = min(chunk, size - number * chunk)
        taken = as_slice(indices[start:stop], origin=number * chunk)
        cuts.append(ChunkCut(number, taken, slice(start, stop), stop - start == inside, inside < chunk))
    return cuts


def chunk_numbers(indices: range, chunk: int) -> Sequence[int]:
    """Return the numbers of the chunks that some indices of one axis touch."""
    if indices.step > chunk:
        return [index // chunk for index in indices]
    return range(indices[0] // chunk, indices[-1] // chunk + 1)


def count_chunks(box: Box, chunks: tuple[int, ...]) -> int:
    """Return how many chunks a box touches."""
    total = 1
    for indices, chunk in zip(box, chunks, strict=False):
        total *= min(len(indices), indices[-1] // chunk - indices[0] // chunk + 1)
    return total


def halves(box: Box, axis: int, chunk: int = 1) -> list[Box]:
    """Cut a box in two between chunks, near the middle of one axis.

    Return no boxes if it lies within one chunk there.
    """
    indices = box[axis]
    first = indices[0] // chunk
    last = indices[-1] // chunk
    if first == last:
        return []
    boundary = (first + last + 1) // 2 * chunk
    before = len(range(indices[0], boundary, indices.step))
    return [with_axis(box, axis, indices[:before]), with_axis(box, axis, indices[before:])]


def parts(box: Box, chunks: tuple[int, ...], is_small: Callable[[Box], bool], axes: Sequence[int]) -> Iterator[Box]:
    """Halve a box along the first of `axes` that allows it, until each part is small or can be cut no further."""
    if not is_small(box):
        for axis in axes:
            pair = halves(box, axis, chunks[axis] if chunks else 1)
            if pair:
                for half in pair:
                    yield from parts(half, chunks, is_small, axes)
                return
    yield box


def in_few_chunks(box: Box, chunks: tuple[int, ...]) -> Iterator[Box]:
    """Cut a box into parts that each touch a bounded number of chunks."""
    return parts(box, chunks, lambda part: count_chunks(part, chunks) <= LIMITS.objects_at_once, range(len(chunks)))


def place_of(part: Box, box: Box) -> tuple[slice, ...]:
    """Return the slices at which a part lies within the array of a box."""
    starts = [whole.index(indices[0]) for indices, whole in zip(part, box, strict=True)]
    return tuple(slice(start, start + len(indices)) for start, indices in zip(starts, part, strict=True))


def part_at(box: Box, place: Sequence[slice]) -> Box:
    """Return the part of a box that lies at these slices of its array."""
    return tuple(indices[cut] for indices, cut in zip(box, place, strict=True))


def assemble(box: Box, pieces: Iterator[tuple[Box, Array]]) -> Array:
    """Put the array of a box together from the arrays of its parts."""
    part, values = next(pieces)
    if part == box:
        return values
    out = np.empty((*map(len, box), *values.shape[len(box) :]), values.dtype)
    out[place_of(part, box)] = values
    for part, values in pieces:
        out[place_of(part, box)] = values
    return out
