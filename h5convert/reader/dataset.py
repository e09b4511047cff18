"""ShardDataset."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.format.manifest import Column
from h5convert.reader.arrays import LazyArray
from h5convert.reader.batches import BatchDataset, Columns
from h5convert.reader.order import permutation
from h5convert.reader.rows import IndexLike, Rows, run_of
from h5convert.reader.segments import Patterns, Segments, Tables
from h5convert.reader.store import Store

POSITIONS = ("_index", "_segment", "_row")


class Field(NamedTuple):
    """The type of one sample's value. `None` marks an axis whose length differs between samples."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


class ShardDataset(BatchDataset):
    """The samples of an output of `h5convert convert`, as dicts of numpy values.

    `fields` names those to read, and may add `_index`, `_segment` and `_row`. `transform` is applied to each
    sample. With `as_tuple`, samples and a DataLoader's batches are tuples in the order of `fields`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fields: str | Iterable[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        as_tuple: bool = False,
    ) -> None:
        self.store, self.transform, self.as_tuple = Store(os.fspath(path)), transform, as_tuple
        manifest = self.store.manifest
        self._names = self.known(manifest.fields if fields is None else fields)
        self._tables = Tables(self.store)
        self._set_rows(None, manifest.samples)
        stored = [manifest.fields[name] for name in self._names if name in manifest.fields]
        self.store.check([*stored, *manifest.tables.values()])

    def _set_rows(self, rows: Rows | None, length: int) -> None:
        self._rows, self._length = rows, length
        self.segments = Segments(self._tables, rows)

    def known(self, fields: str | Iterable[str]) -> list[str]:
        """These names, if each is a field."""
        names, manifest = [fields] if isinstance(fields, str) else list(fields), self.store.manifest
        for name in names:
            if name in manifest.arrays and name not in manifest.fields:
                raise InvalidArgument(f"{self.store.path}: {name!r} is a side array, not a field. See `.arrays`.")
            if name not in manifest.fields and name not in POSITIONS:
                raise InvalidArgument(
                    f"{self.store.path}: there is no field {name!r}. {nearest(name, manifest.fields)}"
                )
        if not names or len(set(names)) < len(names):
            raise InvalidArgument(f"{self.store.path}: name at least one field, and each once, not {names}.")
        return names

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.store.path!r}: {len(self):,} samples of {self._names}>"

    @property
    def fields(self) -> dict[str, Field]:
        return {name: _field(self.store.manifest.fields.get(name)) for name in self._names}

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes at the top of the sources, as far as all agree."""
        return self.store.manifest.attrs

    @property
    def field_attrs(self) -> dict[str, dict[str, Any]]:
        """The attributes of each field's dataset, as far as all segments agree."""
        return {name: column.attrs for name, column in self.store.manifest.fields.items()}

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        """The names of the values of each field that was an enum."""
        return {name: column.enum for name, column in self.store.manifest.fields.items() if column.enum}

    @property
    def stats(self) -> dict[str, dict[str, Any]]:
        """What `--stats` computed, over the whole output."""
        return {
            name: {key: np.array(value, int if "count" in key else float).tolist() for key, value in stats.items()}
            for name, stats in self.store.manifest.stats.items()
        }

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """The side arrays that are the same for all segments."""
        return {
            name: LazyArray(self.store, array.columns[0], 0, tuple(array.shape))
            for name, array in self.store.manifest.arrays.items()
            if array.shape is not None
        }

    def column(self, name: str) -> Array | list[Any]:
        """One whole field."""
        column = self.store.manifest.fields.get(self.known(name)[0])
        if column and column.per == "sample" and column.encoding.dense and self._rows is None:
            return self.store.reader(column).read(0, column.rows)
        return self.values(name, np.arange(len(self)))

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        """One field at checked positions."""
        return self._values(name, self._rows.lookup(at) if self._rows else at, allocate)

    def _values(self, name: str, rows: Indices, allocate: Allocator) -> Array | list[Any]:
        column = self.store.manifest.fields.get(name)
        if column is None:
            out = allocate(rows.shape, np.dtype(np.int64))
            segments = None if name == "_index" else run_of(self._tables.starts, rows)
            out[...] = (
                rows if segments is None else segments if name == "_segment" else rows - self._tables.starts[segments]
            )
            return out
        if column.per != "sample":
            rows = run_of(self._tables.starts, rows)
            rows = self._tables.owners("roots")[rows] if column.per == "root" else rows
        values = self.store.reader(column).take(rows, allocate)
        if column.encoding.element != "number" and column.encoding.shape:
            return [value.tolist() for value in values]
        return values

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        rows = self._rows.lookup(at) if self._rows else at
        return {name: self._values(name, rows, allocate) for name in self._names}

    def _one(self, position: int) -> Columns:
        row, columns = int(self._rows.lookup(position)) if self._rows else position, {}
        for name in self._names:
            column = self.store.manifest.fields.get(name)
            if column and column.per == "sample" and column.encoding.dense:  # twice as fast for one row
                columns[name] = self.store.reader(column).read(row, row + 1)
            else:
                columns[name] = self._values(name, np.array([row]), np.empty)
        return columns

    def select(self, rows: IndexLike | None = None, file: Patterns | None = None, path: Patterns | None = None) -> Self:
        """A view of these rows, as far as their segments match `file` and `path`: globs, or lists of names."""
        view = self if rows is None else self._view(self._all_rows().take(rows))
        wanted = np.ones(len(self.segments), bool)
        for table, patterns in (("sources", file), ("roots", path)):
            if patterns is not None:
                wanted &= self._tables.matching(table, patterns)
        return view if file is path is None else view._of_segments(wanted)

    def split(self, fractions: Sequence[float], seed: int = 0, by: str = "row") -> list[Self]:
        """Disjoint random views, with these fractions or counts of the rows, or of the segments."""
        if by not in ("row", "segment"):
            raise InvalidArgument(f'by must be "row" or "segment", not {by!r}.')
        present = np.unique(self.segment_runs()[1]) if by == "segment" else None
        total = len(self) if present is None else len(present)
        parts = np.split(permutation(total, seed, -1), np.cumsum(_shares(fractions, total, by))[:-1])
        if present is None:
            return [self.select(rows=np.sort(part)) for part in parts]
        return [self._of_segments(np.isin(np.arange(len(self.segments)), present[part])) for part in parts]

    def _all_rows(self) -> Rows:
        return self._rows or Rows.of_runs([0], [len(self)])

    def _view(self, rows: Rows) -> Self:
        view = copy.copy(self)
        view._set_rows(rows, rows.total)
        return view

    def _of_segments(self, wanted: Array) -> Self:
        firsts, lengths, segments = self._all_rows().runs(self._tables.starts)
        return self._view(Rows.of_runs(firsts[wanted[segments]], lengths[wanted[segments]]))

    def segment_runs(self) -> tuple[Indices, Indices]:
        return self._all_rows().runs(self._tables.starts)[1:]

    def identity(self) -> str:
        return f"{self.store.manifest.id} {self._all_rows().identity()}"

    def sample_bytes(self, names: Iterable[str] | None = None) -> int:
        columns = [self.store.manifest.fields.get(name) for name in names or self._names]
        return sum(column.row_bytes() if column else 8 for column in columns)


def _field(column: Column | None) -> Field:
    if column is None:
        return Field(np.dtype(np.int64), ())
    element, shape = column.encoding.element, column.encoding.shape
    dtype = np.dtype({"text": "U", "bytes": "S"}.get(element, column.encoding.dtype))
    return Field(dtype, (*shape, None) if element == "sequence" else shape)


def _shares(fractions: Sequence[float], total: int, unit: str) -> Indices:
    """Counts that add up to `total`. A part that asks for something gets something, if there is enough."""
    wanted = np.array(fractions, float)
    counts = (wanted == wanted.round()).all() and wanted.sum() == total
    if (wanted < 0).any() or not (counts or math.isclose(wanted.sum(), 1)):
        raise InvalidArgument(f"give fractions that add up to 1, or counts of the {total} {unit}s, not {fractions}.")
    exact = wanted if counts else wanted * total
    shares: Indices = np.floor(exact + 1e-9).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    for empty in np.flatnonzero((shares == 0) & (wanted > 0)):
        if shares.max() > 1:
            shares[shares.argmax()] -= 1
            shares[empty] = 1
    return shares
