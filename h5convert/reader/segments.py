"""The segments of an output. They live in tables, and become objects only when asked for."""

import fnmatch
import json
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, overload

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import decode, nearest
from h5convert.errors import InvalidArgument
from h5convert.model.globs import levels
from h5convert.reader.arrays import LazyArray
from h5convert.reader.rows import Rows
from h5convert.reader.store import Store

Patterns = str | PurePath | Iterable[str | PurePath]


class Tables:
    def __init__(self, store: Store) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self.store,)

    def _read(self, name: str, start: int = 0, stop: int | None = None) -> Any:
        column = self.store.manifest.tables[name]
        return self.store.reader(column).read(start, column.rows if stop is None else stop)

    @cached_property
    def _segments(self) -> Array:
        return np.ascontiguousarray(self._read("segments").T)

    @cached_property
    def starts(self) -> Indices:
        """The first sample of each segment, and then the number of samples."""
        return np.append(self._segments[0], self.store.manifest.samples)

    def owners(self, table: str) -> Indices:
        """For each segment its row in "roots" or "sources"."""
        owners: Indices = self._segments[1 if table == "roots" else 2]
        return owners

    def entry(self, table: str, segment: int) -> Any:
        """A name and the JSON of attributes."""
        row = int(self.owners(table)[segment])
        return self._read(table, row, row + 1)[0]

    def names(self, table: str) -> list[str]:
        rows = self.store.manifest.tables[table].rows
        return [entry[0] for at in range(0, rows, 4096) for entry in self._read(table, at, min(at + 4096, rows))]

    def matching(self, table: str, patterns: Patterns) -> Array:
        """For each segment, whether its path or file matches one of these names or globs."""
        names = [name.lstrip("/") for name in self.names(table)]
        known, wanted = set(names), set()
        for pattern in [patterns] if isinstance(patterns, str | PurePath) else patterns:
            text = (decode(pattern) if isinstance(pattern, bytes) else str(pattern)).lstrip("/")
            hits = [text] if text in known else [name for name in known if fnmatch.fnmatchcase(name, text)]
            if not hits:
                what = "path" if table == "roots" else "file"
                raise InvalidArgument(
                    f"{self.store.path}: no segment has the {what} {pattern!r}. {nearest(text, dict.fromkeys(names))}"
                )
            wanted.update(hits)
        return np.array([name in wanted for name in names], bool)[self.owners(table)]


class Segments(Sequence["Segment"]):
    """Numbered as `_segment` is, so a view has them all. Those that it leaves out are empty."""

    def __init__(self, tables: Tables, rows: Rows | None) -> None:
        self.tables, self._rows = tables, rows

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
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"segment {index} is out of range for {len(self)} segments")
        return Segment(self, operator.index(index) % len(self))

    @cached_property
    def bounds(self) -> tuple[Indices, Indices]:
        """Where each segment starts and stops in this dataset or view."""
        starts = self.tables.starts
        if self._rows is None:
            return starts[:-1], starts[1:]
        _, lengths, segments = self._rows.runs(starts)
        sizes = np.bincount(segments, lengths, len(self)).astype(np.int64)
        stops = np.zeros(len(self), np.int64)
        stops[segments] = np.cumsum(lengths)
        if len(segments) and np.count_nonzero(np.diff(segments)) + 1 != np.count_nonzero(sizes):
            raise InvalidArgument("this view mixes the rows of its segments, so they have no start and stop in it.")
        return stops - sizes, stops


class Segment:
    """A run of samples that belong together."""

    def __init__(self, segments: Segments, index: int) -> None:
        self._segments, self._tables, self.index = segments, segments.tables, index

    def __repr__(self) -> str:
        return f"Segment(file={self.file!r}, path={self.path!r}, start={self.start}, stop={self.stop})"

    @property
    def start(self) -> int:
        return int(self._segments.bounds[0][self.index])

    @property
    def stop(self) -> int:
        return int(self._segments.bounds[1][self.index])

    @property
    def file(self) -> str:
        """Relative to the folder that the sources have in common."""
        return str(self._tables.entry("sources", self.index)[0])

    @property
    def path(self) -> str:
        return str(self._tables.entry("roots", self.index)[0])

    @property
    def attrs(self) -> dict[str, Any]:
        return self.attrs_of(".")

    def attrs_of(self, path: str) -> dict[str, Any]:
        """The attributes of an object that was converted, or of a group above one: below the root, or absolute."""
        root, inside = self._tables.entry("roots", self.index)
        names = levels(path if path.startswith("/") else f"{root}/{path}")
        known = json.loads(self._tables.entry("sources", self.index)[1]) | json.loads(inside)
        return dict(known.get("/" + "/".join(names), {}))

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """The side arrays that differ between segments."""
        store, root, arrays = self._tables.store, int(self._tables.owners("roots")[self.index]), {}
        for name, array in store.manifest.arrays.items():
            if array.spans:
                column, first, rank, *shape = store.reader(array.spans).read(root, root + 1)[0].tolist()
                if column >= 0:
                    arrays[name] = LazyArray(store, array.columns[column], first, tuple(shape[:rank]))
        return arrays
