"""The segments of an output or a view. They live in tables, and become objects only when asked for."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.format.manifest import Column, SideArray
from h5convert.model.globs import levels
from h5convert.reader.store.rows import Bitmap, Rows, SegmentRuns, in_blocks
from h5convert.reader.store.side_arrays import LazyArray
from h5convert.reader.store.tables import Tables


def segment_runs(tables: Tables, rows: Rows) -> tuple[Indices, Indices]:
    """The lengths of the runs of these rows that share a segment, and their segments."""
    if tables.is_shuffled:
        blocks = (
            SegmentRuns(at, np.ones_like(at), tables.segments_of(rows.lookup(at))) for at in in_blocks(rows.total)
        )
        runs = SegmentRuns.end_to_end(blocks).joined()
    else:
        runs = rows.runs(tables.starts)
    return runs.lengths, runs.segments


def segment_sizes(tables: Tables, rows: Rows) -> Indices:
    """How many of these rows each segment has."""
    sizes = np.zeros(tables.store.manifest.segments, np.int64)
    if tables.is_shuffled:
        for block in rows.blocks():
            np.add.at(sizes, tables.segments_of(block), 1)
    else:
        runs = rows.runs(tables.starts)
        np.add.at(sizes, runs.segments, runs.lengths)
    return sizes


def rows_in_segments(tables: Tables, rows: Rows, masks: Iterable[Array]) -> Iterator[Rows]:
    """For each mask over the segments, those of the rows that lie in its segments, in their order."""
    if not tables.is_shuffled:
        runs = rows.runs(tables.starts)
        for mask in masks:
            kept = runs.where(mask[runs.segments])
            yield Rows.of_runs(kept.firsts, kept.lengths)
        return
    for mask in masks:
        is_kept = np.empty(rows.total, bool)
        for at in in_blocks(rows.total):
            is_kept[at] = mask[tables.segments_of(rows.lookup(at))]
        yield Bitmap.of_mask(is_kept).pick(rows)


class Bounds(NamedTuple):
    """Where each segment starts and stops in a dataset or view."""

    starts: Indices
    stops: Indices


class Segments(Sequence["Segment"]):
    """The segments, numbered as `_segment` is. So a view has them all, and those that it leaves out are empty."""

    def __init__(self, tables: Tables, view: Rows | None) -> None:
        self.tables = tables
        self._view = view

    def __len__(self) -> int:
        return self.tables.store.manifest.segments

    def __repr__(self) -> str:
        return f"<{len(self):,} segments>"

    @overload
    def __getitem__(self, index: int) -> "Segment": ...
    @overload
    def __getitem__(self, index: slice) -> list["Segment"]: ...
    def __getitem__(self, index: int | slice) -> "Segment | list[Segment]":
        if isinstance(index, slice):
            return [Segment(self, number) for number in range(len(self))[index]]
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"segment {index} is out of range for {len(self)} segments")
        return Segment(self, number % len(self))

    @cached_property
    def bounds(self) -> Bounds | None:
        """None if the rows of the segments are mixed."""
        if self._view is None and not self.tables.is_shuffled:
            return Bounds(self.tables.starts[:-1], self.tables.starts[1:])
        rows = self._view or Rows.of_runs([0], [self.tables.store.manifest.samples])
        lengths, segments = segment_runs(self.tables, rows)
        sizes = np.zeros(len(self), np.int64)
        np.add.at(sizes, segments, lengths)
        stretches = np.count_nonzero(np.diff(segments, prepend=-1))  # of positions with one segment
        if stretches != np.count_nonzero(sizes):
            return None
        stops = np.zeros(len(self), np.int64)
        np.maximum.at(stops, segments, np.cumsum(lengths))
        return Bounds(stops - sizes, stops)


class Segment:
    """A run of samples that belong together, such as those of one file or one episode."""

    def __init__(self, segments: Segments, index: int) -> None:
        self._segments = segments
        self._tables = segments.tables
        self.index = index

    def __repr__(self) -> str:
        bounds = f", start={self.start}, stop={self.stop}" if self._segments.bounds else ""
        return f"Segment(file={self.file!r}, path={self.path!r}{bounds})"

    @property
    def start(self) -> int:
        """The position of its first sample in the dataset or view."""
        return int(self._bounds().starts[self.index])

    @property
    def stop(self) -> int:
        """The position after its last sample."""
        return int(self._bounds().stops[self.index])

    def _bounds(self) -> Bounds:
        if self._segments.bounds is None:
            subject = "a shuffled output" if self._tables.is_shuffled else "this view"
            raise InvalidArgument(
                f"{subject} mixes the rows of its segments, so they have no start and stop in it. "
                'Use select(), or column("_segment").'
            )
        return self._segments.bounds

    @property
    def file(self) -> str:
        """The name of its source, below the folder that the sources have in common."""
        return self._tables.name("sources", self.index)

    @property
    def path(self) -> str:
        """The path of its root in that file."""
        return self._tables.name("roots", self.index)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of its root."""
        return self.attrs_of(".")

    def attrs_of(self, path: str) -> dict[str, Any]:
        """The attributes of an object that was converted, or of a group above one: below the root, or absolute."""
        if not path.startswith("/"):
            path = f"{self.path}/{path}"
        by_path = self._tables.attrs("sources", self.index) | self._tables.attrs("roots", self.index)
        return dict(by_path.get("/" + "/".join(levels(path)), {}))

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """The side arrays that differ between segments."""
        arrays = {}
        for name, array in self._tables.store.manifest.arrays.items():
            own = self._own_part(array, array.spans) if array.spans else None
            if own is not None:
                arrays[name] = own
        return arrays

    def _own_part(self, array: SideArray, spans: Column) -> LazyArray | None:
        root = int(self._tables.owners("roots")[self.index])
        number, first, rank, *sizes = self._tables.read(spans, root, root + 1)[0].tolist()
        if number < 0:  # this root has no such array
            return None
        shape = tuple(sizes[:rank])
        stop = first + (shape[0] if shape else 1)
        if number >= len(array.columns) or not 0 <= first <= stop <= array.columns[number].rows:
            raise self._tables.damaged(spans, "refers to rows that are not there")
        return LazyArray(self._tables.store, array.columns[number], first, shape)
