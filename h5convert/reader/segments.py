"""The segments of an output: which file and group each sample comes from.

They are stored in small tables, and become Python objects only when a user asks for one.
"""

import fnmatch
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from h5convert.common.globs import levels
from h5convert.common.memory import Array, Indices
from h5convert.common.runs import Texts
from h5convert.common.words import decode, nearest
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format.manifest import SOURCE_INDEX, SPLITS, Column, SideArray
from h5convert.format.names import RECORD
from h5convert.limits import LIMITS
from h5convert.reader.rows import Bitmap, Rows, SegmentRuns, in_blocks, run_of
from h5convert.reader.side_arrays import LazyArray
from h5convert.reader.store import Store

Patterns = str | PurePath | Iterable[str | PurePath]
Owner = Literal["roots", "sources"]


class _SegmentRows(NamedTuple):
    starts: Indices  # the place of each segment's first sample, and then the number of samples
    roots: Indices
    sources: Indices


class SegmentTables:
    """The tables that give each sample's segment, root and file. Each is read when it is first needed.

    A sample's *place* is its stored row; or in a shuffled output, the row that it had before the shuffle. Segments are
    runs of places.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return SegmentTables, (self.store,)

    def read(self, column: Column, start: int, stop: int) -> Any:
        """Read rows of a table, after checking its checksums, since other reads depend on it."""
        reader = self.store.reader(column)
        reader.verify()
        return reader.read(start, stop)

    def damaged(self, column: Column, cause: str) -> Damaged:
        return Damaged(
            f"{self.store.path}: the table {column.folder!r} {cause}. "
            "Run `h5convert verify`, and convert again to rewrite it."
        )

    @cached_property
    def _segments(self) -> _SegmentRows:
        manifest = self.store.manifest
        column = manifest.tables["segments"]
        firsts, roots, sources = np.ascontiguousarray(self.read(column, 0, column.rows).T)
        starts = np.append(firsts, manifest.samples)
        if len(firsts) != manifest.segments or starts[0] != 0 or (starts[1:] < starts[:-1]).any():
            raise self.damaged(column, "has segments that do not follow one another")
        for table, owners in (("roots", roots), ("sources", sources)):
            if not _all_below(owners, manifest.tables[table].rows):
                raise self.damaged(column, f"refers to {table} that are not there")
        return _SegmentRows(starts, roots, sources)

    @property
    def starts(self) -> Indices:
        return self._segments.starts

    def owners(self, table: Owner) -> Indices:
        """Return the number of the root, or of the source file, that each segment belongs to."""
        return self._segments.roots if table == "roots" else self._segments.sources

    @property
    def is_shuffled(self) -> bool:
        return SOURCE_INDEX in self.store.manifest.tables

    def places(self, rows: Indices) -> Indices:
        """Return the place of each stored row: its row before any shuffle."""
        column = self.store.manifest.tables.get(SOURCE_INDEX)
        return rows if column is None else self.numbers(column, rows, column.rows)

    def numbers(self, table: Column, rows: Indices, limit: int) -> Indices:
        """Read some rows of a table of row numbers, and check that they lie below a limit."""
        reader = self.store.reader(table)
        reader.verify()
        numbers = np.asarray(reader.take(rows))
        if not _all_below(numbers, limit):
            raise self.damaged(table, "refers to samples that are not there")
        return numbers

    def segments_of(self, rows: Indices) -> Indices:
        segments: Indices = run_of(self.starts, self.places(rows))
        return segments

    def name(self, table: Owner, segment: int) -> str:
        """Return the path of a segment's root, or the name of its source file."""
        return str(self._entry(table, segment)[0])

    def attrs(self, table: Owner, segment: int) -> dict[str, dict[str, Any]]:
        """Return the attributes in a segment's root, or in the rest of its file, by the absolute path of
        their object.
        """
        try:
            return dict(json.loads(self._entry(table, segment)[1]))
        except (ValueError, TypeError):
            raise self.damaged(self.store.manifest.tables[table], "has attributes that are not JSON") from None

    def _entry(self, table: Owner, segment: int) -> Any:
        row = int(self.owners(table)[segment])
        return self.read(self.store.manifest.tables[table], row, row + 1)[0]

    def names(self, table: Owner) -> list[str]:
        """Return the path of each root, or the name of each source file."""
        column = self.store.manifest.tables[table]
        names: list[str] = []
        for start in range(0, column.rows, LIMITS.objects_at_once):
            entries = self.read(column, start, min(start + LIMITS.objects_at_once, column.rows))
            names += [entry[0] for entry in entries]
        return names

    @cached_property
    def files(self) -> list[str]:
        """The name of each source file."""
        return self.names("sources")

    @cached_property
    def paths(self) -> Texts:
        """The path of each root. There may be millions."""
        return Texts(self.names("roots"))

    def in_splits(self, choice: str | Iterable[str] | None) -> Array | None:
        """Return a mask of the segments in the chosen splits, or None if the choice is the whole output."""
        manifest = self.store.manifest
        wanted = [choice] if isinstance(choice, str) else list(choice or ())
        if "all" in wanted or not (wanted or manifest.splits):
            return None
        listed = ", ".join(f"{name} ({samples:,} samples)" for name, samples in manifest.splits.items())
        if not wanted:
            raise InvalidArgument(
                f"{self.store.path} holds the splits {listed}. Choose one, as in "
                f'split="{next(iter(manifest.splits))}", or give a list of them; split="all" takes them together.'
            )
        if absent := [name for name in wanted if name not in manifest.splits]:
            has = (
                f"It has {listed}."
                if listed
                else "The names of its sources tell of none, so use ds.split or ds.select."
            )
            raise InvalidArgument(f"{self.store.path} has no split {absent[0]!r}. {has}")
        column = manifest.tables[SPLITS]
        numbers = [list(manifest.splits).index(name) for name in wanted]
        return np.isin(self.read(column, 0, column.rows), numbers)[self.owners("roots")]

    def source_folder(self) -> str:
        """Return the folder in which the sources lay, from the writer's record. Without that, return an empty text."""
        try:
            return str(json.loads(self.store.storage.read(f"{self.store.path}/{RECORD}"))["base"])
        except (OSError, ValueError, LookupError, TypeError):
            return ""

    def matching(self, table: Owner, patterns: Patterns) -> Array:
        """Return a mask of the segments whose root or file has one of these names, or matches one of these globs."""
        if isinstance(patterns, str | PurePath):
            patterns = [patterns]
        names = [name.lstrip("/") for name in self.names(table)]
        known = dict.fromkeys(names)
        wanted: set[str] = set()
        for pattern in patterns:
            text = decode(pattern) if isinstance(pattern, bytes) else str(pattern)
            text = text.lstrip("/")
            hits = [text] if text in known else [name for name in known if fnmatch.fnmatchcase(name, text)]
            if not hits:
                what = "path" if table == "roots" else "file"
                hint = nearest(text, known)
                raise InvalidArgument(f"{self.store.path}: no segment has the {what} {pattern!r}. {hint}")
            wanted.update(hits)
        is_wanted = np.array([name in wanted for name in names], bool)
        return is_wanted[self.owners(table)]


def _all_below(numbers: Indices, limit: int) -> bool:
    return not len(numbers) or bool(numbers.min() >= 0 and numbers.max() < limit)


def segment_runs(tables: SegmentTables, rows: Rows) -> tuple[Indices, Indices]:
    """Cut rows into runs that each lie in one segment. Return the length and the segment of each run."""
    if tables.is_shuffled:
        blocks = (
            SegmentRuns(at, np.ones_like(at), tables.segments_of(rows.lookup(at))) for at in in_blocks(rows.total)
        )
        runs = SegmentRuns.end_to_end(blocks).joined()
    else:
        runs = rows.runs(tables.starts)
    return runs.lengths, runs.segments


def segment_sizes(tables: SegmentTables, rows: Rows) -> Indices:
    """Return how many of these rows each segment has."""
    sizes = np.zeros(tables.store.manifest.segments, np.int64)
    if tables.is_shuffled:
        for block in rows.blocks():
            np.add.at(sizes, tables.segments_of(block), 1)
    else:
        runs = rows.runs(tables.starts)
        np.add.at(sizes, runs.segments, runs.lengths)
    return sizes


def rows_in_segments(tables: SegmentTables, rows: Rows, masks: Iterable[Array]) -> Iterator[Rows]:
    """For each mask over the segments, yield those of the rows that lie in the masked segments, in their order."""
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
    """The segments of a dataset, numbered as `_segment` is. A view has them all: those that it leaves out are empty."""

    def __init__(self, tables: SegmentTables, view: Rows | None) -> None:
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
        """Where each segment starts and stops, or None if the rows of different segments are mixed."""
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
        """The attributes of its root, which is the HDF5 group that it comes from."""
        return self.attrs_of(".")

    def attrs_of(self, path: str) -> dict[str, Any]:
        """Return the attributes of a converted dataset, or of a group above one.

        `path` is absolute, or below the root.
        """
        if not path.startswith("/"):
            path = f"{self.path}/{path}"
        by_path = self._tables.attrs("sources", self.index) | self._tables.attrs("roots", self.index)
        return dict(by_path.get("/" + "/".join(levels(path)), {}))

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """Its own side arrays: those that differ between segments."""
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
