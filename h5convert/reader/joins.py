"""`ds.join`: matches the samples of a dataset with the rows of a user's table, whose columns become fields."""

import functools
import posixpath
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.runs import Texts
from h5convert.common.words import count, format_shape, nearest, some
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.kinds.base import Values
from h5convert.reader.fields import FILE, PATH, POSITIONS, FieldReader, MemoryField, OutputFields
from h5convert.reader.key_index import ABSENT, REPEATED, KeyIndex
from h5convert.reader.rows import Bitmap, Rows, in_blocks
from h5convert.reader.segments import segment_sizes
from h5convert.reader.user_tables import columns_of, is_filled, typed

_NO_CODE = -1


On = str | Iterable[str] | Mapping[str, str]

_EXAMINED = 1000  # samples without a row, for a message


class JoinedField(MemoryField):
    """A column of the user's table."""

    def __init__(self, values: Array | Texts, join: "Join") -> None:
        super().__init__(values)
        self._join = join

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        return super().take(self._join.table_rows(rows), allocate)

    def prefetch(self, rows: Indices) -> None:
        self._join.prefetch(rows)


def joined(fields: OutputFields, rows: Rows, table: Any, on: On, may_drop: bool) -> tuple[dict[str, FieldReader], Rows]:
    """Match these rows with a table. Return the table's other columns as fields, and the rows that have a match."""
    columns = columns_of(table)
    headers = _headers(fields, on, columns)
    filled = np.logical_and.reduce([is_filled(columns[header]) for header in headers.values()])
    if not filled.any():
        raise InvalidArgument(f"the table has no row with a value in {some([*map(repr, headers.values())])}.")
    values = {header: typed(header, column[filled]) for header, column in columns.items()}
    join = Join(fields, rows, headers, values)
    new_fields: dict[str, FieldReader] = {}
    for header in (header for header in values if header not in headers.values()):
        if header in fields.names or header in POSITIONS:
            raise InvalidArgument(
                f"{fields.store.path}: there is a field {header!r} already. Rename the table's column, or drop it."
            )
        column = values[header]
        new_fields[header] = JoinedField(Texts(column) if isinstance(column, list) else column, join)
    return new_fields, join.match(rows, may_drop)


class Join:
    """Finds the table's row for each sample.

    Forked workers share those matches. They are not pickled, so other workers look the keys up as they go.
    """

    def __init__(
        self, fields: OutputFields, rows: Rows, headers: Mapping[str, str], values: Mapping[str, Array | list[str]]
    ) -> None:
        """`headers` names the table's column for each field that is a key, and `values` has all its columns."""
        self._fields = fields
        pairs = [key_for(fields, name, rows, header, values[header]) for name, header in headers.items()]
        self._keys = [key for key, _ in pairs]
        usable = np.flatnonzero(np.logical_and.reduce([theirs.can_match for _, theirs in pairs]))
        self._index = KeyIndex([theirs.codes[usable] for _, theirs in pairs], usable)
        self._table_keys = {name: values[header] for name, header in headers.items()}  # for the messages of `match`
        self._length = len(pairs[0][1].codes)
        self._table_rows: Array | None = None  # by stored row

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table_rows": None}

    def table_rows(self, rows: Indices) -> Indices:
        """Return the table's row for each of these stored rows."""
        return self._look_up(rows) if self._table_rows is None else self._table_rows.take(rows)

    def prefetch(self, rows: Indices) -> None:
        for key in self._keys if self._table_rows is None else ():
            self._fields[key.name].prefetch(rows)

    def match(self, rows: Rows, may_drop: bool) -> Rows:
        """Find the table's row for each of these rows, and return the rows that have one. Call it once."""
        table_rows = np.zeros(self._fields.store.manifest.samples, np.min_scalar_type(self._length))
        unmatched = Bitmap(rows.total)
        lost = 0
        examples: list[int] = []
        for at in in_blocks(rows.total):
            block = rows.lookup(at)
            found = self._look_up(block)
            if found.min() < 0:
                if (found == REPEATED).any():
                    raise InvalidArgument(
                        f"{self._fields.store.path}: the table has two rows or more for "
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
        problem = f"{self._fields.store.path}: {lost:,} of {count(total, 'sample')} have no row in the table: "
        problem += self._named(examples)
        near_miss = self._near_miss(examples)
        if may_drop and lost < total:
            if near_miss:
                warnings.warn(f"{problem}. {near_miss}", H5ConvertWarning, stacklevel=5)
            return
        firsts = ", ".join(spelled(column[0]) for column in self._table_keys.values())
        cause = near_miss or f"The table's first key is {firsts}."
        remedy = "" if lost == total else ' Add their rows, or leave them out with missing="drop".'
        raise InvalidArgument(f"{problem}. {cause}{remedy}")

    def _named(self, rows: Indices) -> str:
        """Return the distinct keys of these rows as text, for a message."""
        by_key = [[f"{key.name}={spelled(each)}" for each in self._fields[key.name].take(rows)] for key in self._keys]
        return some(list(dict.fromkeys(map(" ".join, zip(*by_key, strict=True)))), 4)

    def _near_miss(self, rows: Indices) -> str:
        """Return a hint if a key of the table differs from a missing one only in case, leading zeros or folder."""
        for name, column in self._table_keys.items():
            if not isinstance(column, list) or self._fields[name].field.dtype.kind != "U":
                continue
            theirs = {_loosely(text): text for text in column}
            for text in self._fields[name].take(rows):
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


def _headers(fields: OutputFields, on: On, columns: Mapping[str, Array]) -> dict[str, str]:
    """Return the name of the table's column for each field that is a key."""
    headers = {}
    for name in fields.checked(on):
        header = str(on[name]) if isinstance(on, Mapping) else name
        if header not in columns:
            raise InvalidArgument(
                f"the table has no column {header!r}. {nearest(header, columns)} Say which one holds the key, as in "
                f"on={{{name!r}: COLUMN}}; if it is the index, call reset_index() first."
            )
        headers[name] = header
    return headers


def _last_part(text: str) -> str:
    """Return the last level of a path, without its suffix."""
    return text.strip().rpartition("/")[2].partition(".")[0]


def _loosely(text: str) -> str:
    return _last_part(text).casefold().lstrip("0")


class JoinKey(ABC):
    """Reads one key field of the samples as integer codes, which equal the table's codes where the values match."""

    def __init__(self, fields: OutputFields, name: str) -> None:
        self.fields = fields
        self.name = name

    @abstractmethod
    def codes(self, rows: Indices) -> Indices: ...


class TableCodes(NamedTuple):
    """One key column of the table as integer codes, and whether each can match any sample at all."""

    codes: Indices
    can_match: Array


class NumberKey(JoinKey):
    """A key of numbers or times, coded by their bits."""

    def codes(self, rows: Indices) -> Indices:
        return _bits_of(np.asarray(self.fields[self.name].take(rows)).reshape(-1))


class TextKey(JoinKey):
    """A key of text that each sample has for itself."""

    def __init__(self, fields: OutputFields, name: str, codes: dict[str, int]) -> None:
        super().__init__(fields, name)
        self._codes = codes

    def codes(self, rows: Indices) -> Indices:
        return _coded(map(str.strip, self.fields[self.name].take(rows)), self._codes)


class SharedTextKey(JoinKey):
    """A key of text that all samples of a segment share, so that it is looked up only once."""

    def __init__(self, fields: OutputFields, name: str, by_text: Indices) -> None:
        super().__init__(fields, name)
        self._by_text = by_text

    def codes(self, rows: Indices) -> Indices:
        return self._by_text[_text_numbers(self.fields, self.name, self.fields.tables.segments_of(rows))]


def key_for(
    fields: OutputFields, name: str, rows: Rows, header: str, column: Array | list[str]
) -> tuple[JoinKey, TableCodes]:
    """Code a key field of these rows and the table's column for it, and refuse them if their types cannot match."""
    dtype, shape = fields[name].field
    if dtype.kind not in "biufMmU" or shape not in ([()] if dtype.kind == "U" else [(), (1,)]) or np.ndim(column) != 1:
        raise InvalidArgument(
            f"a key is one number, time or text, but the field {name!r} is {dtype.name} of the shape "
            f"{format_shape(shape)}, and the table's {header!r} has the shape {format_shape(np.shape(column)[1:])}."
        )
    stored = fields.store.manifest.fields.get(name)
    if isinstance(column, list) and stored and stored.enum:
        numbers = [stored.enum.get(text.strip()) for text in column]
        codes = _bits_of(np.array([number or 0 for number in numbers], dtype))
        return NumberKey(fields, name), TableCodes(codes, np.array([number is not None for number in numbers]))

    ours, theirs = _kind(dtype), "text" if isinstance(column, list) else _kind(column.dtype)
    if ours != theirs:
        example = fields[name].take(rows.lookup(np.arange(min(rows.total, 1))))
        raise InvalidArgument(
            f"the keys differ in type: the field {name!r} is {ours}, such as {some([*map(spelled, example)])}, and the "
            f"table's {header!r} is {theirs}, such as {spelled(column[0])}. {_CURES[ours].format(header)}"
        )
    if isinstance(column, list):
        return _text_key(fields, name, rows, [text.strip() for text in column])
    if (
        dtype.kind in "iu"
        and column.dtype.kind == "f"
        and (np.abs(column) >= 2 ** (np.finfo(column.dtype).nmant + 1)).any()
    ):
        raise InvalidArgument(
            f"the table's {header!r} holds floats that are too large to tell neighbouring integers apart. Read it as "
            f'integers, with read_csv(dtype={{{header!r}: "Int64"}}).'
        )
    with np.errstate(all="ignore"):
        cast = column.astype(dtype)
        # The 0.1 of a table is the 0.1 of a float32, but no long id is its rounded neighbour.
        is_rounded = (column % 1 != 0) & (dtype.kind == "f") if column.dtype.kind == "f" else False
        can_match = is_rounded | ((cast == column) & (cast.astype(column.dtype) == column))
    return NumberKey(fields, name), TableCodes(_bits_of(cast), can_match)


_CURES = {
    "text": "Read it as text, with read_csv(dtype={{{!r}: str}}), which also keeps leading zeros.",
    "a number": "Make it a number, as with pandas.to_numeric(table[{!r}]).",
    "a time": "Make it a time, as with pandas.to_datetime(table[{!r}]).",
    "a duration": "Make it a duration, as with pandas.to_timedelta(table[{!r}]).",
}


def _kind(dtype: np.dtype[Any]) -> str:
    return {"U": "text", "M": "a time", "m": "a duration"}.get(dtype.kind, "a number")


def spelled(value: Any) -> str:
    """Return the value of a key as a message shows it."""
    return repr(value) if isinstance(value, str) else str(np.ravel(value)[0])


def _bits_of(values: Array) -> Indices:
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # which makes -0.0 into 0.0
    return values.astype(np.int64, copy=False)


def _coded(texts: Iterable[str], codes: dict[str, int]) -> Indices:
    return np.fromiter(map(codes.get, texts, repeat(_NO_CODE)), np.int64)


def _text_key(fields: OutputFields, name: str, rows: Rows, keys: list[str]) -> tuple[JoinKey, TableCodes]:
    stored = fields.store.manifest.fields.get(name)
    shared = None
    if stored and stored.per in ("segment", "root"):
        shared = [text.strip() for text in fields.store.reader(stored).read(0, stored.rows)]
    elif stored is None and name in (FILE, PATH):
        shared = fields.tables.names("sources" if name == FILE else "roots")
        present = _text_numbers(fields, name, np.flatnonzero(segment_sizes(fields.tables, rows)))
        folder = functools.cache(fields.tables.source_folder) if name == FILE else None
        keys = _in_full(keys, {shared[number] for number in np.unique(present).tolist()}, folder)
    codes = {text: code for code, text in enumerate(dict.fromkeys(keys))}
    key = TextKey(fields, name, codes) if shared is None else SharedTextKey(fields, name, _coded(shared, codes))
    return key, TableCodes(_coded(keys, codes), np.ones(len(keys), bool))


def _text_numbers(fields: OutputFields, name: str, segments: Indices) -> Indices:
    """Return which of a field's shared texts each of these segments has."""
    stored = fields.store.manifest.fields.get(name)
    if stored and stored.per == "segment":
        return segments
    return fields.tables.owners("sources" if stored is None and name == FILE else "roots")[segments]


def _in_full(keys: list[str], paths: set[str], folder: Callable[[], str] | None) -> list[str]:
    """Expand each key to the one of these paths that it abbreviates. A key that fits none stays as it is.

    Paths of files come with the `folder` that they lie below, which a key may spell out in part or in full.
    """
    has_suffix = folder is not None
    whole = {path.lstrip("/"): path for path in paths}
    short: dict[str, set[str]] = {}
    for text, path in whole.items():
        for form in {text, posixpath.splitext(text)[0] if has_suffix else text}:
            short.setdefault(form, set()).add(path)
            short.setdefault(posixpath.basename(form), set()).add(path)

    def path_of(key: str) -> str:
        text = (key.replace("\\", "/") if has_suffix and key not in whole else key).removeprefix("./").strip("/")
        if text not in whole and len(fitting := sorted(short.get(text, ()))) > 1:
            raise InvalidArgument(
                f"the table's key {key!r} fits {some(fitting, 3)}. Give it as the whole path, or select first."
            )
        if text not in whole and text in short:
            return min(short[text])
        levels = [level for level in text.split("/") if level not in (".", "..")]
        for depth in range(1, len(levels)) if folder and text not in whole else ():
            above, below = "/".join(levels[:depth]), "/".join(levels[depth:])
            if below in whole and folder and f"/{folder()}".replace("\\", "/").endswith(f"/{above}/"):
                return whole[below]
        return whole.get(text, key)

    full = {key: path_of(key) for key in dict.fromkeys(keys)}
    return [full[key] for key in keys]
