"""The keys of a join: a field and a table's column, both as integers that are equal where the values match."""

import functools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import format_shape, some
from h5convert.errors import InvalidArgument
from h5convert.reader.store.fields import FILE, PATH, Fields
from h5convert.reader.store.rows import Rows
from h5convert.reader.store.segments import segment_sizes

_NO_CODE = -1


class Key(ABC):
    """The samples' side."""

    def __init__(self, fields: Fields, name: str) -> None:
        self.fields = fields
        self.name = name

    @abstractmethod
    def codes(self, rows: Indices) -> Indices: ...


class TableCodes(NamedTuple):
    """The table's side."""

    codes: Indices
    can_match: Array


class NumberKey(Key):
    def codes(self, rows: Indices) -> Indices:
        return _bits_of(np.asarray(self.fields.values(self.name, rows, np.empty)).reshape(-1))


class TextKey(Key):
    """Each sample has a text of its own."""

    def __init__(self, fields: Fields, name: str, codes: dict[str, int]) -> None:
        super().__init__(fields, name)
        self._codes = codes

    def codes(self, rows: Indices) -> Indices:
        return _coded(map(str.strip, self.fields.values(self.name, rows, np.empty)), self._codes)


class SharedTextKey(Key):
    """The samples of a segment share a text, so it is looked up once."""

    def __init__(self, fields: Fields, name: str, by_text: Indices) -> None:
        super().__init__(fields, name)
        self._by_text = by_text

    def codes(self, rows: Indices) -> Indices:
        return self._by_text[_text_numbers(self.fields, self.name, self.fields.tables.segments_of(rows))]


def key_for(fields: Fields, name: str, rows: Rows, header: str, column: Array | list[str]) -> tuple[Key, TableCodes]:
    """For the samples in these rows, and the table's column of this header."""
    dtype, shape = fields.field(name)
    if dtype.kind not in "biufMmU" or shape not in ([()] if dtype.kind == "U" else [(), (1,)]) or np.ndim(column) != 1:
        raise InvalidArgument(
            f"a key is one number, time or text, but the field {name!r} is {dtype.name} of the shape "
            f"{format_shape(shape)}, and the table's {header!r} has the shape {format_shape(np.shape(column)[1:])}."
        )
    stored = fields.column(name)
    if isinstance(column, list) and stored and stored.enum:
        numbers = [stored.enum.get(text.strip()) for text in column]
        codes = _bits_of(np.array([number or 0 for number in numbers], dtype))
        return NumberKey(fields, name), TableCodes(codes, np.array([number is not None for number in numbers]))

    ours, theirs = _kind(dtype), "text" if isinstance(column, list) else _kind(column.dtype)
    if ours != theirs:
        example = fields.values(name, rows.lookup(np.arange(min(rows.total, 1))), np.empty)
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
    """A key, for a message."""
    return repr(value) if isinstance(value, str) else str(np.ravel(value)[0])


def _bits_of(values: Array) -> Indices:
    if values.dtype.kind == "f":
        return (values.astype(np.float64) + 0.0).view(np.int64)  # which makes -0.0 into 0.0
    return values.astype(np.int64, copy=False)


def _coded(texts: Iterable[str], codes: dict[str, int]) -> Indices:
    return np.fromiter(map(codes.get, texts, repeat(_NO_CODE)), np.int64)


def _text_key(fields: Fields, name: str, rows: Rows, keys: list[str]) -> tuple[Key, TableCodes]:
    stored = fields.column(name)
    shared = None
    if stored and stored.per != "sample":
        shared = [text.strip() for text in fields.store.reader(stored).read(0, stored.rows)]
    elif stored is None and name in (FILE, PATH):
        shared = fields.tables.names("sources" if name == FILE else "roots")
        present = _text_numbers(fields, name, np.flatnonzero(segment_sizes(fields.tables, rows)))
        folder = functools.cache(fields.tables.source_folder) if name == FILE else None
        keys = _in_full(keys, {shared[number] for number in np.unique(present).tolist()}, folder)
    codes = {text: code for code, text in enumerate(dict.fromkeys(keys))}
    key = TextKey(fields, name, codes) if shared is None else SharedTextKey(fields, name, _coded(shared, codes))
    return key, TableCodes(_coded(keys, codes), np.ones(len(keys), bool))


def _text_numbers(fields: Fields, name: str, segments: Indices) -> Indices:
    """Which of a field's shared texts each of these segments has."""
    stored = fields.column(name)
    if stored and stored.per == "segment":
        return segments
    return fields.tables.owners("sources" if stored is None and name == FILE else "roots")[segments]


def _in_full(keys: list[str], paths: set[str], folder: Callable[[], str] | None) -> list[str]:
    """Each key as the one of these paths that it stands for. One that stands for none stays as it is.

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
