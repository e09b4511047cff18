"""The tables that say which segment, root and file each sample comes from."""

import fnmatch
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.texts import Texts
from h5convert.common.words import decode, nearest
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format.manifest import SOURCE_INDEX, SPLITS, Column
from h5convert.format.names import RECORD
from h5convert.limits import LIMITS
from h5convert.reader.store.rows import run_of
from h5convert.reader.store.store import Store

Patterns = str | PurePath | Iterable[str | PurePath]
Owner = Literal["roots", "sources"]


class SegmentTable(NamedTuple):
    starts: Indices  # the place of each segment's first sample, and then the number of samples
    roots: Indices
    sources: Indices


class Tables:
    """Reads each table when it is first needed.

    A sample's *place* is its row, or in a shuffled output the row that it had before. Segments go by places.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self.store,)

    def read(self, column: Column, start: int, stop: int) -> Any:
        """Rows of a table. Other reads go by them, so its checksums are checked first."""
        reader = self.store.reader(column)
        reader.verify()
        return reader.read(start, stop)

    def damaged(self, column: Column, cause: str) -> Damaged:
        return Damaged(
            f"{self.store.path}: the table {column.folder!r} {cause}. "
            "Run `h5convert verify`, and convert again to rewrite it."
        )

    @cached_property
    def _segments(self) -> SegmentTable:
        manifest = self.store.manifest
        column = manifest.tables["segments"]
        firsts, roots, sources = np.ascontiguousarray(self.read(column, 0, column.rows).T)
        starts = np.append(firsts, manifest.samples)
        if len(firsts) != manifest.segments or starts[0] != 0 or (starts[1:] < starts[:-1]).any():
            raise self.damaged(column, "has segments that do not follow one another")
        for table, owners in (("roots", roots), ("sources", sources)):
            if not _all_below(owners, manifest.tables[table].rows):
                raise self.damaged(column, f"refers to {table} that are not there")
        return SegmentTable(starts, roots, sources)

    @property
    def starts(self) -> Indices:
        return self._segments.starts

    def owners(self, table: Owner) -> Indices:
        """For each segment its row in that table."""
        return self._segments.roots if table == "roots" else self._segments.sources

    @property
    def is_shuffled(self) -> bool:
        return SOURCE_INDEX in self.store.manifest.tables

    def places(self, rows: Indices) -> Indices:
        column = self.store.manifest.tables.get(SOURCE_INDEX)
        if column is None:
            return rows
        reader = self.store.reader(column)
        reader.verify()
        places = np.asarray(reader.take(rows))
        if not _all_below(places, column.rows):
            raise self.damaged(column, "refers to samples that are not there")
        return places

    def segments_of(self, rows: Indices) -> Indices:
        segments: Indices = run_of(self.starts, self.places(rows))
        return segments

    def name(self, table: Owner, segment: int) -> str:
        return str(self._entry(table, segment)[0])

    def attrs(self, table: Owner, segment: int) -> dict[str, dict[str, Any]]:
        """The attributes in a segment's root, or in the rest of its file, by the absolute path of their object."""
        try:
            return dict(json.loads(self._entry(table, segment)[1]))
        except (ValueError, TypeError):
            raise self.damaged(self.store.manifest.tables[table], "has attributes that are not JSON") from None

    def _entry(self, table: Owner, segment: int) -> Any:
        row = int(self.owners(table)[segment])
        return self.read(self.store.manifest.tables[table], row, row + 1)[0]

    def names(self, table: Owner) -> list[str]:
        """The path of each root, or the name of each file."""
        column = self.store.manifest.tables[table]
        names: list[str] = []
        for start in range(0, column.rows, LIMITS.objects_at_once):
            entries = self.read(column, start, min(start + LIMITS.objects_at_once, column.rows))
            names += [entry[0] for entry in entries]
        return names

    @cached_property
    def files(self) -> list[str]:
        return self.names("sources")

    @cached_property
    def paths(self) -> Texts:
        """Of the roots, of which there may be millions."""
        return Texts(self.names("roots"))

    def in_splits(self, choice: str | Iterable[str] | None) -> Array | None:
        """For each segment, whether it belongs to one of these splits. None if that is all of the output."""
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
        """The folder in which the sources lay. Only the writer's record says so; without it, this is empty."""
        try:
            return str(json.loads(self.store.storage.read(f"{self.store.path}/{RECORD}"))["base"])
        except (OSError, ValueError, LookupError, TypeError):
            return ""

    def matching(self, table: Owner, patterns: Patterns) -> Array:
        """For each segment, whether its path or file is one of these names or matches one of these globs."""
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
