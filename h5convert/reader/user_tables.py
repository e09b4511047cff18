"""Turns a user's table, a DataFrame or a dict of columns, into plain arrays. pandas is never imported."""

import contextlib
import math
from collections import Counter
from datetime import UTC, date, datetime
from pathlib import PurePath
from typing import Any

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.words import decode
from h5convert.errors import InvalidArgument

_LARGEST_EXACT = 2**53  # in float64


def columns_of(table: Any) -> dict[str, Array]:
    """Return the columns of a table as arrays of one length.

    What numpy has no type for is an object, or None if missing.
    """
    if not hasattr(table, "items") or getattr(table, "ndim", 2) != 2:  # a Series has items too
        raise InvalidArgument(
            f"join needs a DataFrame or a dict of columns, not a {type(table).__name__}. For a CSV file, give "
            "pandas.read_csv(path)."
        )
    pairs = [(str(name), column) for name, column in table.items()]
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise InvalidArgument(f"the table has {times} columns named {name!r}. Rename them, or keep one.")
    columns = {name: _as_array(column) for name, column in pairs}
    lengths = {name: len(column) if column.ndim else None for name, column in columns.items()}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise InvalidArgument(f"the table needs columns of one length, and its lengths are {lengths}.")
    return columns


def _as_array(column: Any) -> Array:
    if hasattr(column, "to_numpy") and not isinstance(column.dtype, np.dtype):  # as floats, long ids would be rounded
        column = column.to_numpy(object, na_value=None)
    array = objects(list(column)) if isinstance(column, list | tuple) else np.asarray(column)
    if array.ndim != 1 or array.dtype.kind not in "OUST":
        return array
    return objects([_plain(value) for value in array.tolist()])


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, PurePath):
        return value.as_posix()
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, date):
        return np.datetime64(value.isoformat())
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def is_filled(column: Array) -> Array:
    """Return a mask of the cells of a key column that have a value."""
    if column.dtype == object:
        return np.array([value is not None and bool(str(value).strip()) for value in column], bool)
    return ~np.isnan(column) if column.dtype.kind in "fMm" else np.ones(len(column), bool)


def typed(name: str, column: Array) -> Array | list[str]:
    """Return a column as numbers, times or a list of texts. A missing value becomes NaN, NaT or the empty text."""
    if column.dtype.kind in "biufcMm":
        return column.astype(column.dtype.newbyteorder("="))
    values = column.tolist()
    kinds = {type(value) for value in values if value is not None}
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return [value or "" for value in values]
    integers = [int(value) for value in values if isinstance(value, int | np.integer)]
    if any(abs(value) > _LARGEST_EXACT for value in integers):
        for dtype in (np.int64, np.uint64) if len(integers) == len(values) else ():
            with contextlib.suppress(OverflowError):
                return np.array(integers, dtype)
        raise InvalidArgument(
            f"the table's column {name!r} holds {max(integers, key=abs)}, which would be rounded beside its missing "
            "values or other numbers. Fill in what is missing, or make the column text."
        )
    gap = np.datetime64("NaT", "s") if np.datetime64 in kinds else np.nan
    with contextlib.suppress(ValueError):  # arrays of different shapes
        array = np.array([gap if value is None else value for value in values])
        if array.dtype.kind in "biufcMm":
            return array
    raise InvalidArgument(
        f"the table's column {name!r} holds {' and '.join(sorted(kind.__name__ for kind in kinds))}, and a field is "
        "all text, or all numbers of one shape. Give it one type, or leave it out."
    )
