"""One value of a sample, in a few words."""

from typing import Any, TypedDict

import numpy as np

from h5convert.commands.show.labels import Names
from h5convert.common.memory import Array
from h5convert.common.statistics import Accumulator
from h5convert.common.words import format_size, some
from h5convert.format import images

MOST_LISTED = 8  # an array of more values is summed up, and drawn
_LONGEST_TEXT = 200


class Described(TypedDict):
    dtype: str
    shape: list[int]
    summary: str


def describe(value: Any, names: Names | None) -> Described:
    if isinstance(value, str):
        return {"dtype": "str", "shape": [], "summary": _quoted(value)}
    if isinstance(value, bytes):
        return {"dtype": "bytes", "shape": [], "summary": _of_bytes(value)}
    if isinstance(value, list):  # of texts, bytes or sequences, perhaps nested
        items = [describe(item, names) for item in value[:MOST_LISTED]]
        summary = ", ".join(item["summary"] for item in items)
        if len(value) > len(items):
            summary += f" and {len(value) - len(items):,} more"
        return {"dtype": "list", "shape": [len(value)], "summary": f"[{summary}]"}
    array = np.asarray(value)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "summary": _of_array(array, names or {})}


def picture_format(value: Any) -> str | None:
    """Whether bytes, or a vector of them, are an encoded picture, and in which format."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        value = value[: images.SIGNATURE_BYTES].tobytes()
    return images.format_of(value) if isinstance(value, bytes) else None


def _quoted(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        return f'"{text[:_LONGEST_TEXT]}..." ({len(text):,} characters)'
    return f'"{text}"'


def _of_bytes(value: bytes) -> str:
    kind = picture_format(value)
    if kind:
        return f"a {kind} of {format_size(len(value))}"
    if len(value) <= 2 * MOST_LISTED:
        return repr(value)
    return f"{value[: 2 * MOST_LISTED]!r}... ({format_size(len(value))})"


def _of_array(array: Array, names: Names) -> str:
    if array.ndim == 0:
        return _of_number(array[()], names)
    if array.size <= MOST_LISTED:
        return "[" + ", ".join(_of_number(number, names) for number in array.flat) + "]"
    if picture_format(array):
        return _of_bytes(array.tobytes())
    if names:
        return some([_of_number(number, names) for number in np.unique(array)])
    if array.dtype.kind in "mM":
        return f"{array.flat[0]} ... {array.flat[-1]}"
    if array.dtype.kind == "c":
        return "magnitudes " + _of_reals(np.abs(array))
    return _of_reals(array)


def _of_number(number: Any, names: Names) -> str:
    if number.dtype.kind in "fc":
        return f"{number:.5g}"
    if number.dtype.kind in "iu" and int(number) in names:
        return f"{names[int(number)]} ({number})"
    return str(number)


def _of_reals(array: Array) -> str:
    accumulator = Accumulator()
    accumulator.add(array)
    stats = accumulator.stats()
    if not stats["count"]:
        return "all NaN"
    form = ".5g" if array.dtype.kind == "f" else ".0f"
    facts = [f"{stats['min']:{form}} to {stats['max']:{form}}", f"mean {stats['mean']:.5g}"]
    non_zero = np.count_nonzero(array)
    if 0 < non_zero < array.size / 2:
        facts.append(f"{non_zero:,} not zero")
    if stats["nan_count"]:
        facts.append(f"{stats['nan_count']:,} NaN")
    return ", ".join(facts)
