"""Describes one value of a sample in a few words, with the names of its classes where the output has them."""

import re
from typing import Any, TypedDict

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.statistics import Accumulator
from h5convert.common.words import format_size, some
from h5convert.events import Listener
from h5convert.format import images
from h5convert.reader.dataset import view_of
from h5convert.reader.datasets.shards import ShardDataset

MOST_LISTED = 8  # an array of more values is summed up, and drawn
_LONGEST_TEXT = 200


Names = dict[int, str]

_LABEL = re.compile(r"(.*_)?(labels?|class(es)?|targets?|category|y)")
_NAME_LIST = re.compile(r"(list_)?(class|label|target|category)(e?s|_?names)|categories")
_MOST_CLASSES = 100_000
_LABELS_CHECKED = 10_000  # at each end


def value_names(dataset: ShardDataset, listener: Listener) -> dict[str, Names]:
    """Return the names of each field's values.

    A note says so if a list of class names is only assumed to belong to a field.
    """
    names = {field: {value: name for name, value in enum.items()} for field, enum in dataset.enums.items()}
    lists = _name_lists(dataset)
    labels = [field for field in _integer_fields(dataset) if _LABEL.fullmatch(_last_level(field))]
    for field in dataset.fields:
        if field in names or field not in labels:
            continue
        own = [name for name in lists if name in (f"{field}_names", f"{field.removesuffix('s')}_names")]
        if not own and len(labels) == 1:  # with two, a list of "classes" could be of either
            own = [name for name in lists if _NAME_LIST.fullmatch(_last_level(name))]
        if len(own) == 1 and _counts_from_zero(dataset, field, len(lists[own[0]])):
            names[field] = dict(enumerate(lists[own[0]]))
            listener.note(f"the values of {field} are named after {own[0]}")
    return names


def _last_level(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _integer_fields(dataset: ShardDataset) -> list[str]:
    """Return the fields that have one integer for each sample, whether they are shown or not."""
    return [
        name
        for name, column in view_of(dataset).stores[0].manifest.fields.items()
        if column.encoding.uniform
        and column.encoding.shape in ((), (1,))
        and np.dtype(column.encoding.dtype).kind in "iu"
    ]


def _name_lists(dataset: ShardDataset) -> dict[str, list[str]]:
    """Return the side arrays and attributes that hold a list of texts, and are named like a list of class names."""

    def is_called_so(name: str) -> bool:
        return name.endswith("_names") or bool(_NAME_LIST.fullmatch(_last_level(name)))

    candidates = {name: value for name, value in dataset.attrs.items() if is_called_so(name)}
    for name, array in dataset.arrays.items():
        if is_called_so(name) and len(array.shape) == 1 and array.shape[0] <= _MOST_CLASSES:
            candidates[name] = list(array[:])
    return {
        name: value
        for name, value in candidates.items()
        if isinstance(value, list) and all(isinstance(item, str) for item in value)
    }


def _counts_from_zero(dataset: ShardDataset, field: str, classes: int) -> bool:
    """Return whether a field's labels start at 0.

    Those that start at 1, as MATLAB's do, would each get the next class's name.
    """
    labels = ShardDataset(view_of(dataset).stores[0].path, field, cache=False, split="all")
    if not len(labels):
        return False
    ends = (slice(_LABELS_CHECKED), slice(-_LABELS_CHECKED, None))  # both, since data is often sorted by class
    seen = np.concatenate([labels.select(rows=end).column(field) for end in ends])
    return bool((seen == 0).any() and seen.max() < classes)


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
    """Return the format of the image file that some bytes hold, or None if they hold none."""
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
