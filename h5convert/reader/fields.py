"""The fields of an output, read by stored row: those in columns, and those that say where a sample comes from."""

import contextlib
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, copied
from h5convert.common.runs import Texts
from h5convert.common.words import nearest
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format.encoding import Field
from h5convert.format.kinds.base import Kind, UnreadableRow, Values
from h5convert.format.manifest import SOURCE_INDEX, Column, lookup_table
from h5convert.format.sparse import SparseRows
from h5convert.reader.csr import Csr, as_csr
from h5convert.reader.rows import run_of
from h5convert.reader.segments import SegmentTables

FILE = "_file"
PATH = "_path"
POSITIONS = ("_index", "_segment", "_row", "_source_index", FILE, PATH)
"""Fields that every output has. A stored field of the same name comes first."""

INTEGER = Field(np.dtype(np.int64), ())
TEXT = Field(np.dtype("U"), ())


class FieldReader(ABC):
    """Reads the values of one field for any rows of an output."""

    is_csr = False

    def __init__(self, field: Field) -> None:
        self.field = field

    @property
    def row_bytes(self) -> int:
        """About how much memory one value takes."""
        return (self.field.dtype.itemsize or INTEGER.dtype.itemsize) * math.prod(self.field.stacked_shape or ())

    @abstractmethod
    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        """Read these rows, in this order."""

    def value_blocks(self, rows: Indices, axis: int | None) -> Iterator[Values | SparseRows]:
        """Yield the values of these rows for statistics."""
        yield self.take(rows)

    def prefetch(self, rows: Indices) -> None:
        """Have these rows fetched ahead, without waiting for them."""


class StoredField(FieldReader):
    """A field in a column. That has a row for each sample, segment or root, or rows that samples look up."""

    def __init__(self, tables: SegmentTables, name: str, column: Column) -> None:
        super().__init__(column.kind.field)
        self.name = name
        self.column = column
        self.store = tables.store
        self._tables = tables

    @cached_property
    def kind(self) -> Kind:
        return self.store.reader(self.column)

    @cached_property
    def row_bytes(self) -> int:
        return self.column.sample_bytes()

    def _column_rows(self, rows: Indices) -> Indices:
        if self.column.per != "lookup":
            return self._rows_in(self.column, rows)
        # The table of row numbers is never shuffled.
        table = self.store.manifest.tables[lookup_table(self.column.folder)]
        own = self._tables.places(rows) if table.per == "sample" else self._rows_in(table, rows)
        return self._tables.numbers(table, own, self.column.rows)

    def _rows_in(self, column: Column, rows: Indices) -> Indices:
        if column.per == "sample":
            return rows
        segments = self._tables.segments_of(rows)
        return self._tables.owners("roots")[segments] if column.per == "root" else segments

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        rows = self._column_rows(rows)
        try:
            if self.column.per == "sample" or self._repeats_are_cheap:
                return self.kind.for_samples(self.kind.take(rows, allocate))
            distinct, places = np.unique(rows, return_inverse=True)
            values = self.kind.take(distinct)
        except UnreadableRow as error:
            raise self._with_source(error) from None
        if isinstance(values, list):
            return self.kind.for_samples([copy.copy(values[place]) for place in places.tolist()])
        return values.take(places, 0, allocate((len(rows), *values.shape[1:]), values.dtype), "clip")

    @cached_property
    def _repeats_are_cheap(self) -> bool:
        """Whether a row that a batch has twice is only copied twice. Chunks and images are decoded once in any case."""
        return not self.store.streams and self.store.storage.can_map

    def read_all(self) -> Values:
        """Read every row of the column, which takes less memory than `take` of them all."""
        with self._naming_sources():
            return self.kind.for_samples(self.kind.read(0, self.column.rows))

    def shapes(self, rows: Indices) -> Indices:
        """Return a row with the shape of each value, without reading the values."""
        return self.kind.shapes(self._column_rows(rows))

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        """Fill each of `outs` with the box of its shape at a corner of a value."""
        with self._naming_sources():
            self.kind.fill(self._column_rows(rows), corners, outs)

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator
    ) -> list[tuple[Array, Indices]]:
        """Read batches of ragged values that are padded with `value`. Each comes with the shapes of its values."""
        with self._naming_sources():
            return self.kind.take_padded(self._column_rows(rows), batch_size, value, allocate)

    def value_blocks(self, rows: Indices, axis: int | None) -> Iterator[Values | SparseRows]:
        with self._naming_sources():
            yield from self.kind.value_blocks(self._column_rows(rows), axis)

    def prefetch(self, rows: Indices) -> None:
        self.store.prefetch(self.column, self._column_rows(rows))

    @contextlib.contextmanager
    def _naming_sources(self) -> Iterator[None]:
        try:
            yield
        except UnreadableRow as error:
            raise self._with_source(error) from None

    def _with_source(self, error: UnreadableRow) -> Damaged:
        """Return an error that names the source of a row which cannot be decoded."""
        if self.column.per == "lookup":
            return Damaged(
                f"{self.store.path}: the image in row {error.row:,} of the table of {self.name!r} {error.cause}. "
                "If `h5convert verify` finds no damage, the source is at fault: mend it."
            )
        segment, row = error.row, ""
        if self.column.per == "sample":
            rows = np.array([error.row])
            segment = int(self._tables.segments_of(rows)[0])
            row = f", row {PositionField(self._tables, '_row').take(rows)[0]:,}"
        elif self.column.per == "root":
            segment = int(self._tables.owners("roots").searchsorted(error.row))
        file, path = (self._tables.name(table, segment) for table in ("sources", "roots"))
        origin = file if path == "/" else f"{file}: {path}"
        return Damaged(
            f"{self.store.path}: the image of {self.name!r} from {origin}{row} {error.cause}. If `h5convert verify` "
            "finds no damage, the source is at fault: mend it, or leave that sample out with ds.select."
        )


class CsrField(StoredField):
    """A sparse field whose rows come as one CSR array."""

    is_csr = True

    @cached_property
    def row_bytes(self) -> int:
        return self.column.stored_row_bytes()

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Csr:
        return as_csr(self.kind.take_sparse(self._column_rows(rows), allocate), allocate)

    def read_all(self) -> Csr:
        return self.take(np.arange(self.column.rows))


class PositionField(FieldReader):
    """One of `POSITIONS`, computed from the tables of segments."""

    def __init__(self, tables: SegmentTables, name: str) -> None:
        super().__init__(TEXT if name in (FILE, PATH) else INTEGER)
        self._tables = tables
        self._name = name

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        tables = self._tables
        if self._name == FILE:
            return [tables.files[source] for source in tables.owners("sources")[tables.segments_of(rows)].tolist()]
        if self._name == PATH:
            return tables.paths.take(tables.owners("roots")[tables.segments_of(rows)])
        if self._name == "_index":
            return copied(rows, allocate)
        if self._name == "_segment":
            return copied(tables.segments_of(rows), allocate)
        places = tables.places(rows)
        if self._name == "_row":
            places = places - tables.starts[run_of(tables.starts, places)]
        return copied(places, allocate)

    def prefetch(self, rows: Indices) -> None:
        store = self._tables.store
        if self._tables.is_shuffled and self._name != "_index":
            store.prefetch(store.manifest.tables[SOURCE_INDEX], rows)


class MemoryField(FieldReader):
    """A field whose values are in memory, as an array or as texts."""

    def __init__(self, values: Array | Texts) -> None:
        super().__init__(TEXT if isinstance(values, Texts) else Field(values.dtype, values.shape[1:]))
        self._values = values

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        if isinstance(self._values, Texts):
            return self._values.take(rows)
        out = allocate((len(rows), *self._values.shape[1:]), self._values.dtype)
        return self._values.take(rows, axis=0, out=out, mode="clip")


class OutputFields:
    """The reader of each field of an output, by name. `joined` are further fields, from the tables of a user."""

    def __init__(
        self, tables: SegmentTables, decode_images: bool, sparse: bool, joined: Mapping[str, FieldReader] = {}
    ) -> None:
        self.tables = tables
        self.store = tables.store
        self._decode_images = decode_images
        self._sparse = sparse
        self._joined = joined
        self._readers = dict(joined)

    def __reduce__(self) -> tuple[Any, ...]:
        return OutputFields, (self.tables, self._decode_images, self._sparse, self._joined)

    def with_joined(self, joined: Mapping[str, FieldReader]) -> "OutputFields":
        return OutputFields(self.tables, self._decode_images, self._sparse, {**self._joined, **joined})

    @property
    def names(self) -> list[str]:
        """The names of all fields but the positions."""
        return [*self.store.manifest.fields, *self._joined]

    def __getitem__(self, name: str) -> FieldReader:
        """Return the reader of a field, or refuse its name."""
        return self._readers.get(name) or self._readers.setdefault(name, self._new_reader(name))

    def _new_reader(self, name: str) -> FieldReader:
        manifest = self.store.manifest
        if column := manifest.fields.get(name):
            reader = CsrField if self._sparse and column.kind.is_sparse else StoredField
            return reader(self.tables, name, column if self._decode_images else column.undecoded)
        if name in POSITIONS:
            return PositionField(self.tables, name)
        if name in manifest.arrays:
            raise InvalidArgument(f"{self.store.path}: {name!r} is a side array, not a field. See `.arrays`.")
        raise InvalidArgument(f"{self.store.path}: there is no field {name!r}. {nearest(name, self.names)}")

    def checked(self, fields: str | Iterable[str]) -> list[str]:
        """Return one name or several as a list, once it is clear that each is a field."""
        names = [fields] if isinstance(fields, str) else list(fields)
        if len({id(self[name]) for name in names}) < max(1, len(names)):
            raise InvalidArgument(f"{self.store.path}: name at least one field, and each once, not {names}.")
        return names
