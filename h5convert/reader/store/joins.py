"""An output's fields, and those that `ds.join` adds from a user's table."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from h5convert.common.key_index import ABSENT, REPEATED, KeyIndex
from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.texts import Texts
from h5convert.common.words import count, nearest, some
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.reader.store.fields import POSITIONS, Field, Fields
from h5convert.reader.store.join_keys import Key, key_for, spelled
from h5convert.reader.store.rows import Bitmap, Rows, in_blocks
from h5convert.reader.store.user_tables import columns_of, is_filled, typed

On = str | Iterable[str] | Mapping[str, str]

_EXAMINED = 1000  # samples without a row, for a message


class JoinedFields(Fields):
    """A forked worker shares the table's row of each sample. That is not pickled: other workers look the keys up."""

    def __init__(self, base: Fields, rows: Rows, table: Any, on: On) -> None:
        """For the samples in these rows."""
        super().__init__(base.store, base.decode_images)
        self.tables = base.tables
        self._base = base
        columns = columns_of(table)
        headers = _headers(base, on, columns)
        filled = np.logical_and.reduce([is_filled(columns[header]) for header in headers.values()])
        if not filled.any():
            raise InvalidArgument(f"the table has no row with a value in {some([*map(repr, headers.values())])}.")
        values = {header: typed(header, column[filled]) for header, column in columns.items()}

        pairs = [key_for(base, name, rows, header, values[header]) for name, header in headers.items()]
        self._keys: list[Key] = [key for key, _ in pairs]
        usable = np.flatnonzero(np.logical_and.reduce([theirs.can_match for _, theirs in pairs]))
        self._index = KeyIndex([theirs.codes[usable] for _, theirs in pairs], usable)
        self._table_keys = {name: values[header] for name, header in headers.items()}  # for the messages of `match`
        self._length = int(filled.sum())
        self._table_rows: Array | None = None  # by stored row

        self.columns: dict[str, Array | Texts] = {}
        for header, column in values.items():
            if header in headers.values():
                continue
            if header in base.names or header in POSITIONS:
                raise InvalidArgument(
                    f"{base.store.path}: there is a field {header!r} already. Rename the table's column, or drop it."
                )
            self.columns[header] = Texts(column) if isinstance(column, list) else column

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table_rows": None}

    def match(self, rows: Rows, may_drop: bool) -> Rows:
        """Find the table's row of each of these samples, and give those that have one. It is called once."""
        table_rows = np.zeros(self.store.manifest.samples, np.min_scalar_type(self._length))
        unmatched = Bitmap(rows.total)
        lost = 0
        examples: list[int] = []
        for at in in_blocks(rows.total):
            block = rows.lookup(at)
            found = self._look_up(block)
            if found.min() < 0:
                if (found == REPEATED).any():
                    raise InvalidArgument(
                        f"{self.store.path}: the table has two rows or more for "
                        f"{self._named(block[found == REPEATED][:_EXAMINED])}. Keep one of each, or join on more keys."
                    )
                absent = np.flatnonzero(found == ABSENT)
                unmatched.add(at[absent])
                lost += len(absent)
                examples += block[absent[: _EXAMINED - len(examples)]].tolist()
            table_rows[block] = found
        self._table_rows = table_rows
        if lost:
            self._report(np.array(examples), lost, rows.total, may_drop)
            unmatched.invert()
            rows = unmatched.pick(rows).compact()
        del self._table_keys
        return rows

    def _report(self, examples: Indices, lost: int, total: int, may_drop: bool) -> None:
        problem = f"{self.store.path}: {lost:,} of {count(total, 'sample')} have no row in the table: "
        problem += self._named(examples)
        near_miss = self._near_miss(examples)
        if may_drop and lost < total:
            if near_miss:
                warnings.warn(f"{problem}. {near_miss}", H5ConvertWarning, stacklevel=4)
            return
        firsts = ", ".join(spelled(column[0]) for column in self._table_keys.values())
        cause = near_miss or f"The table's first key is {firsts}."
        remedy = "" if lost == total else ' Add their rows, or leave them out with missing="drop".'
        raise InvalidArgument(f"{problem}. {cause}{remedy}")

    def _named(self, rows: Indices) -> str:
        """The distinct keys of these samples."""
        by_key = [
            [f"{key.name}={spelled(each)}" for each in self.values(key.name, rows, np.empty)] for key in self._keys
        ]
        return some(list(dict.fromkeys(map(" ".join, zip(*by_key, strict=True)))), 4)

    def _near_miss(self, rows: Indices) -> str:
        """Ids may well differ in letter case alone, so that is named, and not matched."""
        for name, column in self._table_keys.items():
            if not isinstance(column, list) or self.field(name).dtype.kind != "U":
                continue
            theirs = {_loosely(text): text for text in column}
            for text in self.values(name, rows, np.empty):
                other = theirs.get(_loosely(text))
                if other is not None and _last_part(other) != _last_part(text):
                    return f"The table has {other!r}, which differs from {text!r} in letter case or leading zeros."
                if other is not None and "/" in other.replace("\\", "/"):
                    return (
                        f"The table has {other!r}, which is in another folder. If it is the same, give it as {text!r}."
                    )
        return ""

    def _look_up(self, rows: Indices) -> Indices:
        return self._index.find([key.codes(rows) for key in self._keys])

    @property
    def names(self) -> Collection[str]:
        return [*self._base.names, *self.columns]

    def field(self, name: str) -> Field:
        column = self.columns.get(name)
        if column is None:
            return self._base.field(name)
        return Field(np.dtype("U"), ()) if isinstance(column, Texts) else Field(column.dtype, column.shape[1:])

    def row_bytes(self, name: str) -> int:
        column = self.columns.get(name)
        return column[:1].nbytes if isinstance(column, np.ndarray) else self._base.row_bytes(name)

    def values(self, name: str, rows: Indices, allocate: Allocator) -> Array | list[Any]:
        column = self.columns.get(name)
        if column is None:
            return self._base.values(name, rows, allocate)
        at = self._look_up(rows) if self._table_rows is None else self._table_rows.take(rows)
        if isinstance(column, Texts):
            return column.take(at)
        return column.take(at, axis=0, out=allocate((len(at), *column.shape[1:]), column.dtype), mode="clip")

    def prefetch(self, name: str, rows: Indices) -> None:
        if name not in self.columns:
            self._base.prefetch(name, rows)
        elif self._table_rows is None:
            for key in self._keys:
                self._base.prefetch(key.name, rows)


def _headers(fields: Fields, on: On, columns: Mapping[str, Array]) -> dict[str, str]:
    """The table's column for each field that is a key."""
    headers = {}
    for name in fields.known(on):
        header = str(on[name]) if isinstance(on, Mapping) else name
        if header not in columns:
            raise InvalidArgument(
                f"the table has no column {header!r}. {nearest(header, columns)} Say which one holds the key, as in "
                f"on={{{name!r}: COLUMN}}; if it is the index, call reset_index() first."
            )
        headers[name] = header
    return headers


def _last_part(text: str) -> str:
    """Of a path, and without its suffix."""
    return text.strip().rpartition("/")[2].partition(".")[0]


def _loosely(text: str) -> str:
    return _last_part(text).casefold().lstrip("0")
