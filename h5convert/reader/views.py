"""A view is a map of indices. It says where its samples lie, and `read_batch` reads them from there.

A view of rows picks stored rows, windows pick several for each sample, patches add a box, and a concatenation deals
the samples out to its parts. None of them reads anything itself.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, copied
from h5convert.common.words import format_shape
from h5convert.errors import InvalidArgument
from h5convert.format.encoding import Field
from h5convert.format.kinds.base import Values
from h5convert.format.origins import one_batch
from h5convert.format.sparse import SparseRows
from h5convert.limits import LIMITS
from h5convert.reader import csr
from h5convert.reader.fields import FieldReader, MemoryField, StoredField
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.rows import Rows, in_blocks
from h5convert.reader.samples import Columns
from h5convert.reader.segments import SegmentTables
from h5convert.reader.store import Store

MASK = "_mask"
_OBJECT_BYTES = 128  # what each sample takes beyond its values

LabelledRuns = tuple[Indices, Indices]
"""The lengths of runs of consecutive samples, and a label for each. Runs with one label belong together."""

RunsOf = Callable[[SegmentTables, Rows], LabelledRuns]
"""Cuts some rows of an output into labelled runs, such as by their segments."""


class BoxCut(NamedTuple):
    """The box that each of some samples takes from the last axes of its rows."""

    corners: Indices  # (samples, axes of the box)
    box: tuple[int, ...]
    lengths: Indices | None = None  # if boxes are padded, the lengths of the part of each that lies within its row
    in_window: Array | None = None  # if they are padded along the window too, false for the rows beyond its end
    fill: Any = None  # the number to pad with. None repeats the edge


@dataclass(slots=True)
class Picks:
    """Where one field of some samples lies."""

    source: FieldReader
    rows: Indices  # (samples,), or for windows (samples, rows of a window)
    real: Array | None = None  # for padded windows, false where `rows` repeats the nearest real row
    blanks: bool = False  # whether those rows are to be zero
    cut: BoxCut | None = None

    @staticmethod
    def of_values(values: Array) -> "Picks":
        """Return picks for values that a view has computed itself."""
        return Picks(MemoryField(values), np.arange(len(values)))

    @property
    def stored(self) -> StoredField:
        assert isinstance(self.source, StoredField)
        return self.source

    @property
    def is_csr(self) -> bool:
        return self.source.is_csr

    @property
    def holds_arrays(self) -> bool:
        """Whether each row is one stored array, which can be padded or cut."""
        return isinstance(self.source, StoredField) and self.source.column.kind.holds_arrays

    def read(self, allocate: Allocator = np.empty) -> Values:
        """Read the values: one array from `allocate`, or a list for text and for values whose shapes differ."""
        if self.cut and self.cut.box:
            values = self._read_boxes(self.cut, allocate)
        else:
            values = self.as_windows(self.source.take(self.rows.reshape(-1), allocate))
        if self.cut and self.cut.in_window is not None and self.cut.fill is not None:
            np.asarray(values)[~self.cut.in_window] = self.cut.fill
        return values

    def as_windows(self, values: Values) -> Values:
        """Give values that lie end to end, one for each of `rows`, the shape of `rows`."""
        if self.rows.ndim == 1:
            return values
        if isinstance(values, list):
            if self.blanks and self.real is not None:
                values = [value if real else _blank(value) for value, real in zip(values, self.real.flat, strict=True)]
            length = self.rows.shape[1]
            return [values[start : start + length] for start in range(0, len(values), length)]
        stacked = values.reshape(*self.rows.shape, *values.shape[1:])
        if self.blanks and self.real is not None:
            stacked[~self.real] = 0
        return stacked

    def _read_boxes(self, cut: BoxCut, allocate: Allocator) -> Values:
        rows, rows_in_each = self.rows.reshape(-1), math.prod(self.rows.shape[1:])
        dtype, shape = self.source.field
        shapes = self.stored.shapes(rows)
        whole_axes = len(shape) - len(cut.box)
        corners = np.zeros_like(shapes)
        corners[:, whole_axes:] = cut.corners.repeat(rows_in_each, axis=0)
        lengths = np.array([cut.box]) if cut.lengths is None else cut.lengths.repeat(rows_in_each, axis=0)
        if (corners[:, whole_axes:] + lengths > shapes[:, whole_axes:]).any():
            raise IndexError(f"a box of {cut.box} reaches outside its row")

        outs: Values
        if None in shape[:whole_axes]:
            outs = [np.empty((*whole, *cut.box), dtype) for whole in shapes[:, :whole_axes].tolist()]
        else:
            outs = allocate((len(rows), *(length or 0 for length in shape[:whole_axes]), *cut.box), dtype)
        if (lengths == cut.box).all():
            self.stored.fill(rows, corners, outs)
            return self.as_windows(outs)
        inner = [out[(..., *map(slice, each))] for out, each in zip(outs, lengths.tolist(), strict=True)]
        self.stored.fill(rows, corners, inner)
        values = self.as_windows(outs)
        for out, part in zip(outs, inner, strict=True):
            _pad(out, part.shape, cut.fill)
        return values

    def mask(self, allocate: Allocator = np.empty) -> Array | None:
        """Return what is true where the values are real: by row of a window, and within a box. None if all are."""
        cut = self.cut
        if cut is None or cut.lengths is None:
            return None if self.real is None else copied(self.real, allocate)
        by_row = [each for each in (self.real, cut.in_window) if each is not None]
        mask = allocate((*(self.rows.shape if by_row else self.rows.shape[:1]), *cut.box), np.dtype(bool))
        mask[...] = True
        for sample, axis in np.argwhere(cut.lengths < cut.box).tolist():
            np.moveaxis(mask[sample], axis - len(cut.box), 0)[cut.lengths[sample, axis] :] = False
        for is_real in by_row:
            mask[~is_real] = False
        return mask

    def shapes(self) -> Indices:
        """Return the shape of each row, on a last axis behind those of `rows`. No value is read."""
        shapes = self.stored.shapes(self.rows.reshape(-1))
        return shapes.reshape(*self.rows.shape, shapes.shape[1])

    def prefetch(self) -> None:
        """Have the rows fetched ahead. A large row is not fetched whole for the sake of one box."""
        if self.cut is None:
            self.source.prefetch(self.rows.reshape(-1))
        elif self.source.row_bytes <= LIMITS.block_bytes:
            self.source.prefetch(np.unique(self.rows))


def _blank(value: Any) -> Any:
    """Return an empty text or array in the place of each that a value holds."""
    return [_blank(item) for item in value] if isinstance(value, list) else value[:0]


def _pad(target: Array, filled: Sequence[int], fill: Any) -> None:
    """Pad an array that has values up to these lengths, with a number or else with the values at their edge."""
    done = list(map(slice, filled))
    for axis, length in enumerate(filled):
        done[axis] = slice(None)
        if length < target.shape[axis]:
            lines = np.moveaxis(target[tuple(done)], axis, 0)
            lines[length:] = lines[length - 1] if fill is None else fill


@dataclass(slots=True)
class Scattered:
    """Where one field of some samples lies, if those come from several views. Its values take the type of `field`."""

    field: Field
    parts: list[tuple[Indices, "Picks | Scattered"]]  # the places of each part's samples in the batch, and their picks
    scratch: Allocator = np.empty

    @property
    def is_csr(self) -> bool:
        return self.parts[0][1].is_csr

    def read(self, allocate: Allocator = np.empty) -> Values:
        if self.is_csr:
            order = np.concatenate([places for places, _ in self.parts]).argsort()
            matrix: Values = csr.stacked([picks.read() for _, picks in self.parts], self.field.dtype)[order]
            return matrix
        samples = sum(len(places) for places, _ in self.parts)
        shape = self.field.stacked_shape
        if shape is None:
            by_place = {
                place: _widened(value, self.field.dtype)
                for places, picks in self.parts
                for place, value in zip(places.tolist(), picks.read(), strict=True)
            }
            return [by_place[place] for place in range(samples)]
        out = allocate((samples, *shape), self.field.dtype)
        for places, picks in self.parts:
            _scatter(out, places, np.asarray(picks.read(self.scratch)))
        return out

    def mask(self, allocate: Allocator = np.empty) -> Array | None:
        masks = [(places, mask) for places, picks in self.parts if (mask := picks.mask()) is not None]
        if not masks:
            return None
        out = allocate((sum(len(places) for places, _ in self.parts), *masks[0][1].shape[1:]), np.dtype(bool))
        out[...] = True
        for places, mask in masks:
            out[places] = mask
        return out

    def prefetch(self) -> None:
        for _, picks in self.parts:
            picks.prefetch()


def _scatter(target: Array, places: Indices, values: Array) -> None:
    """`target[places] = values`. numpy does it up to twice as fast when it takes each row for one item."""
    if values.ndim == 1 or not values.size or values.dtype != target.dtype or values.dtype.hasobject:
        target[places] = values
        return
    row = np.dtype((np.void, values[0].nbytes))
    target.reshape(-1).view(row)[places] = np.ascontiguousarray(values).reshape(-1).view(row)


def _widened(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return a ragged value in a type that is at least as wide as `dtype`."""
    if isinstance(value, list):
        return [_widened(item, dtype) for item in value]
    return value.astype(np.promote_types(value.dtype, dtype), copy=False) if isinstance(value, np.ndarray) else value


class SharedValues(NamedTuple):
    """A whole field, as one value for each run of samples that share it. No run is empty."""

    values: Values
    lengths: Indices


class View(ABC):
    """The samples of a dataset before any transform. `at` always means positions that have been checked, as int64."""

    one_value_remedy = "Choose a field with one number or text for each sample."

    def __init__(self, size: int, names: Iterable[str], stores: Iterable[Store]) -> None:
        self.size = size
        self.names = list(names)  # the fields of a sample
        self.stores = tuple(dict.fromkeys(stores))  # the outputs that it reads

    @abstractmethod
    def field(self, name: str) -> Field:
        """Return the type of a field, which need not be among `names`. An unknown name is refused."""

    @abstractmethod
    def locate(self, names: Iterable[str], at: Indices) -> Mapping[str, Picks | Scattered]:
        """Say where these fields of these samples lie."""

    @abstractmethod
    def field_bytes(self, name: str) -> int:
        """Return about how much memory a field takes in one sample."""

    @abstractmethod
    def runs(self, runs_of: RunsOf) -> LabelledRuns:
        """Cut the samples into runs, as `runs_of` cuts the stored rows beneath them. A run may be empty."""

    @abstractmethod
    def group_runs(self, groups: GroupNumbers) -> LabelledRuns:
        """Cut the samples into runs that each lie in one group, labelled by its number. A run may be empty."""

    @abstractmethod
    def identity(self) -> str:
        """Return text that differs between views whose positions mean different data. Saved states hold its hash."""

    @property
    @abstractmethod
    def enums(self) -> dict[str, dict[str, int]]:
        """The names of the values of each field that has them."""

    def shared_values(self, name: str) -> SharedValues | None:
        """Return a whole field in less memory than `values` takes, if long runs of samples share each value."""
        return None

    # The rest follows from the above.

    @property
    def fields(self) -> dict[str, Field]:
        return {name: self.field(name) for name in self.names}

    @property
    def streams(self) -> bool:
        """Whether it reads through a cache."""
        return any(store.streams for store in self.stores)

    def sample_bytes(self) -> int:
        return sum(map(self.field_bytes, self.names))

    def batch(self, at: Indices) -> Mapping[str, Picks | Scattered]:
        """Say where all fields of these samples lie."""
        return self.locate(self.names, at)

    def prefetch(self, at: Indices) -> None:
        """Have these samples downloaded into the cache, or read into the page cache. This waits for neither."""
        for picks in self.batch(at).values():
            picks.prefetch()

    def values(self, name: str, at: Indices | None = None) -> Values:
        """Read one field of these samples, or of all."""
        self.field(name)
        return self.locate([name], np.arange(self.size) if at is None else at)[name].read()

    def value_blocks(self, name: str, axis: int | None) -> Iterator[Values | SparseRows]:
        """Yield one whole field for statistics, a block at a time."""
        blocks = (self.values(name, at) for at in self._blocks(self.field_bytes(name)))
        return (csr.as_rows(block) if csr.is_sparse(block) else block for block in blocks)

    def _blocks(self, sample_bytes: int) -> Iterator[Indices]:
        return in_blocks(self.size, max(1, 2 * LIMITS.block_bytes // (sample_bytes + _OBJECT_BYTES)))

    def lengths(self, name: str) -> Indices:
        """Return each sample's length on the first axis of a field that varies, or else on its first axis."""
        dtype, shape = self.field(name)
        if shape and None not in shape:
            return np.full(self.size, shape[0], np.int64)
        picks = self.locate([name], np.empty(0, np.int64))[name]
        assert isinstance(picks, Picks)
        if not isinstance(picks.source, StoredField) or not (shape or dtype.kind in "US"):
            raise InvalidArgument(
                f"{self.stores[0].path}: {name!r} is a single value for each sample, so it has no length."
            )
        stored_shape = picks.source.column.encoding.shape
        axis = stored_shape.index(None) if None in stored_shape else 0
        lengths = np.empty(self.size, np.int64)
        for at in in_blocks(self.size):
            picks = self.locate([name], at)[name]
            assert isinstance(picks, Picks)
            lengths[at] = picks.shapes()[..., axis].reshape(len(at), -1).max(axis=1)  # of a window, its longest row
        return lengths

    def require_one_value(self, name: str, purpose: str) -> None:
        """Refuse a field of arrays by its shape, before all of it is read."""
        shape = self.field(name).shape
        if any(length != 1 for length in shape):
            what = "is ragged" if None in shape else f"has the shape {format_shape(shape)}"
            raise InvalidArgument(
                f"{purpose} needs one value for each sample, but the field {name!r} {what}. {self.one_value_remedy}"
            )


def read_batch(located: Mapping[str, Picks | Scattered], allocate: Allocator = np.empty) -> Columns:
    """Read the fields of a batch, and under `_mask` the masks of those that are padded."""
    with one_batch():
        columns: Columns = {name: picks.read(allocate) for name, picks in located.items()}
    if masks := {name: mask for name, picks in located.items() if (mask := picks.mask(allocate)) is not None}:
        columns[MASK] = masks
    return columns
