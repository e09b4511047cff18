"""Tests the values of a root against a condition of `--where`."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np
from h5py import h5d

from h5convert.common.memory import Array
from h5convert.common.words import decode, format_shape, some
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.links import Object
from h5convert.hdf5.file.tree import Tree
from h5convert.hdf5.scan.fields import Unfit
from h5convert.model.boxes import Box, crop
from h5convert.model.catalog import Node
from h5convert.model.syntax import COMPARISONS, Condition, escape, number_in, time_in

_SEARCHED = 200  # objects, for the names that a message lists
_LISTED = 30


def subject_values(
    condition: Condition, nodes: list[Node], has_episodes: bool, read: Callable[[Node, Box], Array]
) -> Array:
    """Return the one value that a condition names or, with `has_episodes`, perhaps one for each episode.

    Raises Unfit.
    """
    node = nodes[0]
    if len(nodes) > 1 or node.entry_shape or node.leaf.element not in ("number", "text"):
        raise Unfit(f"{node.path} is neither a number nor a text. Name an attribute or a scalar dataset.")
    try:
        cropped = crop(node.shape, condition.subject.crop)
    except IndexError as error:
        raise Unfit(f"it does not fit the shape {format_shape(node.shape)} of {node.full_path}: {error}.") from None
    size = math.prod(cropped.shape)
    takes_one_row = bool(node.shape) and (size == 1 < math.prod(node.shape) or len(cropped.box[0]) == 1 < node.shape[0])
    if has_episodes and takes_one_row and condition.subject.attribute is None:
        raise Unfit(
            f"a crop counts in all of {node.full_path}, and not in each episode of --segments. Name a dataset with one "
            "value for each episode; or convert them all, and use ds.select with a mask."
        )
    if size > 1 and not (has_episodes and size in cropped.shape):
        raise Unfit(
            f"{node.full_path} has the shape {format_shape(cropped.shape)}, and --where needs one value for a whole "
            f"segment, such as '{condition.subject.text}[-1]'. To choose among rows, convert them all, and use "
            "ds.select with a mask."
        )
    return read(node, cropped.box).reshape(-1)


def passing(condition: Condition, node: Node, values: Array, warn: Callable[[str], None]) -> Array:
    """Return whether each of these values of a node passes a condition. Raises Unfit."""
    names = {number: name for name, number in node.leaf.enum or ()}
    is_by_name = names and any(number_in(each) is None or each in names.values() for each in condition.values)
    if node.leaf.element == "text":
        texts = [decode(value).strip() for value in values]
    elif is_by_name:
        texts = [names.get(value, "") for value in values.tolist()]
    else:
        return _numbers_passing(condition, values)
    verdicts = {text: _text_passes(condition, text, warn) for text in dict.fromkeys(texts)}
    return np.array([verdicts[text] for text in texts], bool)


def _numbers_passing(condition: Condition, values: Array) -> Array:
    if values.dtype.kind not in "biufM":
        raise Unfit(f"its values are {values.dtype}, which cannot be compared. Name another.")
    if not condition.operator:
        return np.where(np.isnan(values), False, values.astype(bool))
    compare = COMPARISONS[condition.operator]
    # Python's integers compare exactly, whatever the range of their dtype.
    own = values.astype(object) if values.dtype.kind in "biu" else values
    passes: Array = np.any([compare(own, _literal(text, values.dtype)) for text in condition.values], axis=0)
    return passes.astype(bool)


def _literal(text: str, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "M":
        time = time_in(text)
        if time is None:
            raise Unfit(f"its values are times, and {text!r} is none. Write it like 2020-12-31 or 2020-12-31T06:00.")
        return np.datetime64(_in_utc(time))
    number = number_in(text)
    if number is None:
        raise Unfit(f"its values are numbers, and {text!r} is none. Compare it with a number, or with true or false.")
    with np.errstate(over="ignore"):  # the 0.1 of a float32 is not that of a float64
        return dtype.type(number) if dtype.kind == "f" else number


def _in_utc(time: datetime) -> datetime:
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


def _text_passes(condition: Condition, text: str, warn: Callable[[str], None]) -> bool:
    number = number_in(text)
    if not condition.operator:
        if text and number is None:
            raise Unfit(f"{text!r} is neither true nor false. Compare it, as in '{condition.text} == VALUE'.")
        return bool(number) and not math.isnan(number or 0)
    if condition.operator in ("==", "!="):
        is_equal = text in condition.values
        for wanted in () if is_equal else condition.values:
            if _meaning(wanted) == _meaning(text):
                warn(f"--where {condition.text!r} tells {text!r} from {wanted!r}. If both are meant, use `in A,B`")
        return is_equal == (condition.operator == "==")
    if not text:  # which is how many files say that a value is missing
        return False
    (wanted,) = condition.values
    compare = COMPARISONS[condition.operator]
    if number is not None and (bound := number_in(wanted)) is not None:
        return bool(compare(number, bound))
    if (time := time_in(text)) and (limit := time_in(wanted)):
        return bool(compare(_in_utc(time), _in_utc(limit)))
    raise Unfit(
        f"{text!r} and {wanted!r} are not both numbers, nor both dates like 2020-12-31, so neither comes first. "
        "Name the values that are wanted, with `in A,B`."
    )


def _meaning(text: str) -> object:
    """Return a value that is the same for two spellings of a number, a time or a word."""
    number, time = number_in(text), time_in(text)
    return number if number is not None else _in_utc(time) if time else text.casefold()


def spelled(condition: Condition, values: Array) -> str:
    """Describe the value that failed a condition, for a message."""
    value = repr(decode(values[0])) if values.dtype == object else values[0]
    return f"{condition.subject.name} is {value}"


def names_in(tree: Tree, root: Object, path: str) -> str:
    """Return a sentence that lists the attributes and scalars which a condition on this root could name."""
    names = []
    for place, member in islice(tree.walk(root, path, lambda path: False), _SEARCHED):
        below = escape(place[len(path) :].lstrip("/"))
        if below and isinstance(member, h5d.DatasetID) and math.prod(member.shape or ()) == 1:
            names.append(below)
        names += [f"{below}@{escape(name)}" for name in attributes.names(member)]
    return f"Its attributes and scalars are {some(names, _LISTED)}." if names else "It has no attribute and no scalar."
