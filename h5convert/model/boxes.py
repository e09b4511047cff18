"""Crops and sample axes, as arithmetic on ranges."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from h5convert.model.catalog import Node
from h5convert.model.syntax import Crop

Box = tuple[range, ...]
"""The indices taken on each axis of a dataset."""


class RowBox(NamedTuple):
    """A box seen as rows: move `axis` to the front, and reshape to `(rows, *shape)`."""

    box: Box
    axis: int | None  # None: the whole box is one row
    shape: tuple[int, ...]
    fold: int = 1  # the rows that one index of the axis gives

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else len(self.box[self.axis]) * self.fold

    def cut(self, start: int, stop: int) -> "RowBox":
        """These indices of the axis alone."""
        assert self.axis is not None
        return RowBox(with_axis(self.box, self.axis, self.box[self.axis][start:stop]), *self[1:])


class Piece(NamedTuple):
    """Consecutive rows of a column that come from one place."""

    node: Node
    view: RowBox
    measured: int | None = None  # its bytes, if its elements have variable lengths


class Cropped(NamedTuple):
    box: Box
    axes: tuple[int | None, ...]  # for each axis of the result the source's axis, or None for a new one
    marked: int | None  # the axis of the result with the `*`
    is_whole: bool  # whether it starts with `None`, which says that it is one value for a whole segment

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else len(self.box[axis]) for axis in self.axes)

    def sample_axis(self, default: int) -> int | None:
        """The axis of the result that counts rows, if it has one. A vector has no other to choose."""
        if self.marked is not None:
            return self.marked
        rank = len(self.axes)
        axis = 0 if rank == 1 else default % rank if -rank <= default < rank else None
        return None if axis is None or self.axes[axis] is None else axis

    def whole(self) -> RowBox:
        """All of it as one row. A leading `None` adds no axis."""
        return RowBox(self.box, None, self.shape[self.is_whole :])

    def along(self, axis: int) -> RowBox:
        return RowBox(self.box, self.axes[axis], self.shape[:axis] + self.shape[axis + 1 :])

    def part(self, axis: int, start: int, stop: int) -> "Cropped":
        return self._replace(box=self.along(axis).cut(start, stop).box)


@functools.lru_cache(4096)
def crop(shape: tuple[int, ...], items: Crop = ()) -> Cropped:
    """numpy's basic indexing. Raises IndexError."""
    used = sum(item not in ("None", "...") for item in items)
    if used > len(shape):
        raise IndexError(f"it indexes {used} axes, and there are {len(shape)}")
    at = items.index("...") if "..." in items else len(items)
    box: list[range] = []
    axes: list[int | None] = []
    marked = None
    for item in (*items[:at], *[(None, None, None)] * (len(shape) - used), *items[at + 1 :]):
        if item == "None":
            axes.append(None)
            continue
        size = shape[len(box)]
        if isinstance(item, int):
            if not -size <= item < size:
                raise IndexError(f"index {item} is outside axis {len(box)}, whose length is {size}")
            box.append(range(item % size, item % size + 1))
            continue
        if item == "*":
            marked = len(axes)
        axes.append(len(box))
        box.append(range(size)[slice(*item)] if isinstance(item, tuple) else range(size))
    return Cropped(tuple(box), tuple(axes), marked, items[:1] == ("None",))


def as_rows(node: Node) -> Piece:
    """A whole array along its first axis. A scalar is one row."""
    whole = crop(node.shape)
    return Piece(node, whole.along(0) if node.shape else whole.whole())


def with_axis(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


def cells(box: Box) -> int:
    return math.prod(map(len, box))


def as_slice(indices: range, origin: int = 0) -> slice:
    """The slice that takes `indices` from an array which starts at `origin`."""
    if not indices:
        return slice(0, 0)
    stop = indices[-1] - origin + (1 if indices.step > 0 else -1)
    return slice(indices[0] - origin, stop if stop >= 0 else None, indices.step)


def on_grid(indices: range, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range where it crosses a multiple of `step`. Gives positions in the range, not its values."""
    start = 0
    while start < len(indices):
        within = indices[start] % step
        room = step - 1 - within if indices.step > 0 else within
        stop = min(start + room // abs(indices.step) + 1, len(indices))
        yield start, stop
        start = stop
