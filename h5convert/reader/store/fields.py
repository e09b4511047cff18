"""The fields of an output by stored row: those in columns, and those that say where a sample comes from."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import nearest
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format.manifest import SOURCE_INDEX, Column
from h5convert.format.read.decoded import UnreadableRow
from h5convert.limits import LIMITS
from h5convert.model.syntax import parse_stats
from h5convert.reader.store.rows import Rows, in_blocks, run_of
from h5convert.reader.store.statistics import Block, Stats, stats_of
from h5convert.reader.store.store import Store
from h5convert.reader.store.tables import Tables

FILE = "_file"
PATH = "_path"
POSITIONS = ("_index", "_segment", "_row", "_source_index", FILE, PATH)
"""Fields that every output has. A stored field of the same name comes first."""

_POSITION_DTYPE = np.dtype(np.int64)


_OBJECT_BYTES = 128


class Field(NamedTuple):
    """The type of one sample's value. `None` marks an axis whose length differs between samples."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


def samples_in_pass(sample_bytes: int) -> int:
    """How many samples of this size a pass over a whole dataset reads at a time."""
    return max(1, LIMITS.block_bytes // (sample_bytes + _OBJECT_BYTES))


class Fields:
    """A dataset and all its views share one of these."""

    def __init__(self, store: Store, decode_images: bool = True) -> None:
        self.store = store
        self.decode_images = decode_images
        self.tables = Tables(store)

    @property
    def names(self) -> Collection[str]:
        """Of all fields but the positions."""
        return self.store.manifest.fields

    def known(self, fields: str | Iterable[str]) -> list[str]:
        """These names, if each is a field."""
        names = [fields] if isinstance(fields, str) else list(fields)
        manifest = self.store.manifest
        for name in names:
            if name in self.names or name in POSITIONS:
                continue
            if name in manifest.arrays:
                raise InvalidArgument(f"{self.store.path}: {name!r} is a side array, not a field. See `.arrays`.")
            raise InvalidArgument(f"{self.store.path}: there is no field {name!r}. {nearest(name, self.names)}")
        if not names or len(set(names)) < len(names):
            raise InvalidArgument(f"{self.store.path}: name at least one field, and each once, not {names}.")
        return names

    def column(self, name: str) -> Column | None:
        """None for a field that is not stored, such as a position."""
        column = self.store.manifest.fields.get(name)
        return column if self.decode_images or column is None else column.undecoded

    def field(self, name: str) -> Field:
        column = self.column(name)
        if column is None:
            return Field(np.dtype("U") if name in (FILE, PATH) else _POSITION_DTYPE, ())
        encoding = column.encoding
        if encoding.element == "text":
            return Field(np.dtype("U"), encoding.shape)
        if encoding.element == "bytes":
            return Field(np.dtype("S"), encoding.shape)
        if encoding.element == "sequence":
            return Field(np.dtype(encoding.dtype), (*encoding.shape, None))
        return Field(np.dtype(encoding.dtype), encoding.shape)

    def row_bytes(self, name: str) -> int:
        """About what one sample's value takes in memory."""
        column = self.column(name)
        if column is None:
            return _POSITION_DTYPE.itemsize
        if column.encoding.sparse:
            return math.prod(column.encoding.fixed_shape) * np.dtype(column.encoding.dtype).itemsize
        return column.row_bytes()

    def column_rows(self, column: Column, rows: Indices) -> Indices:
        """Where the values of these samples lie in a column, which may have a row for each segment or each root."""
        if column.per == "sample":
            return rows
        segments = self.tables.segments_of(rows)
        return self.tables.owners("roots")[segments] if column.per == "root" else segments

    def values(self, name: str, rows: Indices, allocate: Allocator) -> Array | list[Any]:
        column = self.column(name)
        if column is None:
            return self._positions(name, rows, allocate)
        return self._take(column, self.column_rows(column, rows), allocate)

    def value(self, name: str, row: int) -> Any:
        column = self.column(name)
        if column and column.per == "sample" and column.encoding.dense:  # twice as fast as a batch of one
            return self.store.reader(column).read(row, row + 1)[0]
        return self.values(name, np.array([row]), np.empty)[0]

    def boxes(
        self, name: str, rows: Indices, corners: Indices, box: Sequence[int], allocate: Allocator
    ) -> Array | list[Any]:
        """See `ColumnReader.take_boxes`."""
        column = self.store.manifest.fields[name]
        try:
            return self.store.reader(column).take_boxes(self.column_rows(column, rows), corners, box, allocate)
        except UnreadableRow as error:
            raise self._unreadable(column, error) from None

    def padded(
        self, name: str, rows: Indices, batch_size: int, value: Any, allocate: Allocator
    ) -> list[tuple[Array, Indices]]:
        """See `ColumnReader.take_padded`."""
        column = self.store.manifest.fields[name]
        try:
            return self.store.reader(column).take_padded(self.column_rows(column, rows), batch_size, value, allocate)
        except UnreadableRow as error:
            raise self._unreadable(column, error) from None

    def _unreadable(self, column: Column, error: UnreadableRow) -> Damaged:
        name = next(name for name, each in self.store.manifest.fields.items() if each.folder == column.folder)
        if column.per == "sample":
            rows = np.array([error.row])
            segment = int(self.tables.segments_of(rows)[0])
            row = f", row {self._positions('_row', rows, np.empty)[0]:,}"
        else:
            segment = int(self.tables.owners("roots").searchsorted(error.row)) if column.per == "root" else error.row
            row = ""
        file, path = (self.tables.name(table, segment) for table in ("sources", "roots"))
        origin = file if path == "/" else f"{file}: {path}"
        return Damaged(
            f"{self.store.path}: the image of {name!r} from {origin}{row} {error.cause}. If `h5convert verify` finds "
            "no damage, the source is at fault: mend it, or leave that sample out with ds.select."
        )

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """None for a field that a batch has as a list."""
        dtype, shape = self.field(name)
        sizes = tuple(size for size in shape if size is not None)
        return None if sizes != shape or dtype.kind in "US" else sizes

    def _take(self, column: Column, rows: Indices, allocate: Allocator) -> Array | list[Any]:
        reader = self.store.reader(column)
        encoding = column.encoding
        try:
            values = reader.take(rows, allocate)
        except UnreadableRow as error:
            raise self._unreadable(column, error) from None
        if encoding.element not in ("number", "sparse") and encoding.shape:  # several texts or sequences
            return [value.tolist() for value in values]
        return values

    def _positions(self, name: str, rows: Indices, allocate: Allocator) -> Array | list[Any]:
        tables = self.tables
        if name == FILE:
            sources = tables.owners("sources")[tables.segments_of(rows)]
            return [tables.files[source] for source in sources.tolist()]
        if name == PATH:
            return tables.paths.take(tables.owners("roots")[tables.segments_of(rows)])

        out = allocate(rows.shape, _POSITION_DTYPE)
        if name == "_index":
            out[...] = rows
        elif name == "_source_index":
            out[...] = tables.places(rows)
        elif name == "_segment":
            out[...] = tables.segments_of(rows)
        else:
            places = tables.places(rows)
            out[...] = places - tables.starts[run_of(tables.starts, places)]
        return out

    def prefetch(self, name: str, rows: Indices) -> None:
        column = self.column(name)
        if column is not None:
            self.store.prefetch(column, self.column_rows(column, rows))
        elif self.tables.is_shuffled and name != "_index":
            self.store.prefetch(self.store.manifest.tables[SOURCE_INDEX], rows)

    def compute_stats(self, name: str, axis: int | None, rows: Rows, quantiles: ArrayLike | None) -> Stats:
        """Of the samples in these rows."""
        column = self.column(name)

        def blocks() -> Iterator[Block]:
            for at in in_blocks(rows.total, samples_in_pass(column.row_bytes() if column else self.row_bytes(name))):
                if column is None:
                    yield self.values(name, rows.lookup(at), np.empty)
                else:
                    yield self._block(column, self.column_rows(column, rows.lookup(at)))

        return stats_of(name, *self.field(name), axis, blocks, quantiles)

    def _block(self, column: Column, rows: Indices) -> Block:
        if column.encoding.sparse:
            return self.store.reader(column).take_sparse(rows)
        return self._take(column, rows, np.empty)

    def stats(self, name: str) -> Stats:
        """What `--stats` stored for a field. JSON has no NaN or infinity, so those are stored as text."""
        stored = self.store.manifest.stats[name].items()
        return {key: np.array(value, int if "count" in key else float).tolist() for key, value in stored}

    def stats_axis(self, name: str) -> int | None:
        """The axis that `--stats` named for a field."""
        manifest = self.store.manifest
        asked = (parse_stats(text) for text in manifest.options["stats"] if text not in manifest.fields)
        return dict(asked).get(name)
