"""Crops and sample axes, computed as ranges of indices without touching any data."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from h5convert.model.catalog import Node, Shape
from h5convert.model.syntax import Crop

Box = tuple[range, ...]
"""A part of a dataset: one range of indices for each of its axes."""

_ALL = (None, None, None)  # the slice `:`


class RowBox(NamedTuple):
    """A box that is seen as rows. To get them, move `axis` to the front and reshape to `(rows, *shape)`."""

    box: Box
    axis: int | None  # None: the whole box is one row
    shape: tuple[int, ...]
    fold: int = 1  # the rows that one index of the axis gives

    @property
    def rows(self) -> int:
        if self.axis is None:
            return 1
        return len(self.box[self.axis]) * self.fold

    def cut(self, start: int, stop: int) -> "RowBox":
        """Return the rows that positions `start` to `stop` of the axis give."""
        assert self.axis is not None
        box = with_axis(self.box, self.axis, self.box[self.axis][start:stop])
        return RowBox(box, self.axis, self.shape, self.fold)

    def part_of_row(self, part: Sequence[slice]) -> Box:
        """Return the box of a part of a row, where this box is one row.

        A crop adds and drops only axes of length 1, so the other axes of the row and of the box pair up in order.
        """
        cuts = (along for along, size in zip(part, self.shape, strict=True) if size > 1)
        return tuple(indices[next(cuts)] if len(indices) > 1 else indices for indices in self.box)


class Piece(NamedTuple):
    """Consecutive rows of a column that come from one box of one node."""

    node: Node
    view: RowBox
    measured: int | None = None  # its bytes, if its elements have variable lengths

    @property
    def row_shape(self) -> Shape:
        return self.view.shape + self.node.entry_shape


class Cropped(NamedTuple):
    """The result of cropping a dataset: the box that is taken, and how its axes appear in the result."""

    box: Box
    axes: tuple[int | None, ...]  # for each axis of the result the source's axis, or None for a new one
    marked: int | None  # the axis of the result with the `*`
    is_whole: bool  # whether it starts with `None`, which says that it is one value for a whole segment

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else len(self.box[axis]) for axis in self.axes)

    @property
    def has_first_axis(self) -> bool:
        """Whether the result starts with an axis of the source."""
        return bool(self.axes) and self.axes[0] is not None

    def sample_axis(self, default: int) -> int | None:
        """Return the axis of the result that counts rows, or None.

        That is the marked one, the only one, or else `default`.
        """
        if self.marked is not None:
            return self.marked
        rank = len(self.axes)
        if rank == 1:
            axis = 0
        elif -rank <= default < rank:
            axis = default % rank
        else:
            return None
        return None if self.axes[axis] is None else axis

    def whole(self) -> RowBox:
        """Return all of it as one row. A leading `None` adds no axis."""
        shape = self.shape[1:] if self.is_whole else self.shape
        return RowBox(self.box, None, shape)

    def along(self, axis: int) -> RowBox:
        """Return it as rows along this axis of the result."""
        shape = self.shape
        return RowBox(self.box, self.axes[axis], shape[:axis] + shape[axis + 1 :])

    def part(self, axis: int, start: int, stop: int) -> "Cropped":
        """Return only positions `start` to `stop` of one axis of the result."""
        return self._replace(box=self.along(axis).cut(start, stop).box)


@functools.lru_cache(4096)
def crop(shape: tuple[int, ...], items: Crop = ()) -> Cropped:
    """Apply numpy's basic indexing to a shape. Raises IndexError."""
    box: list[range] = []
    axes: list[int | None] = []
    marked = None
    for item in _without_ellipsis(items, len(shape)):
        if item == "None":
            axes.append(None)
            continue
        axis = len(box)
        size = shape[axis]
        if isinstance(item, int):
            if not -size <= item < size:
                raise IndexError(f"index {item} is outside axis {axis}, whose length is {size}")
            box.append(range(item % size, item % size + 1))
            continue
        if isinstance(item, tuple):
            box.append(range(size)[slice(*item)])
        else:
            marked = len(axes)
            box.append(range(size))
        axes.append(axis)
    return Cropped(tuple(box), tuple(axes), marked, is_whole=items[:1] == ("None",))


def _without_ellipsis(items: Crop, rank: int) -> Crop:
    """Return a crop that has an item for every axis."""
    used = sum(item not in ("None", "...") for item in items)
    if used > rank:
        raise IndexError(f"it indexes {used} axes, and there are {rank}")
    at = items.index("...") if "..." in items else len(items)
    return items[:at] + (_ALL,) * (rank - used) + items[at + 1 :]


def as_rows(node: Node) -> Piece:
    """Return a whole array as rows along its first axis. A scalar is one row."""
    whole = crop(node.shape)
    return Piece(node, whole.along(0) if node.shape else whole.whole())


def with_axis(box: Box, axis: int, indices: range) -> Box:
    """Return a box with other indices on one axis."""
    return (*box[:axis], indices, *box[axis + 1 :])


def cells(box: Box) -> int:
    """Return the number of elements in a box."""
    return math.prod(map(len, box))


def as_slice(indices: range, origin: int = 0) -> slice:
    """Return the slice that takes `indices` from an array whose first element has the index `origin`."""
    if not indices:
        return slice(0, 0)
    start = indices[0] - origin
    last = indices[-1] - origin
    if indices.step > 0:
        return slice(start, last + 1, indices.step)
    # Going down to element 0, the stop would be -1, which a slice counts from the end.
    return slice(start, last - 1 if last else None, indices.step)


def on_grid(indices: range, step: int) -> Iterator[tuple[int, int]]:
    """Cut a range wherever it crosses a multiple of `step`.

    Yield the start and stop of each part, as positions in the range.
    """
    start = 0
    while start < len(indices):
        within = indices[start] % step
        room = step - 1 - within if indices.step > 0 else within  # from here to the edge of the cell
        stop = min(start + room // abs(indices.step) + 1, len(indices))
        yield start, stop
        start = stop
