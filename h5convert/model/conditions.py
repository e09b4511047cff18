"""The conditions of `--where`: their syntax, and how a value is held against one. Nothing is evaluated as code."""

import functools
import operator
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from h5convert.errors import InvalidArgument
from h5convert.model.syntax import FieldSpec, parse_field

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}

_NAME = r"""(?P<name>(?:\\.|[^\\=!<>"'&|()])+?)"""
_FORMS = (
    re.compile(rf"{_NAME}\s*(?P<operator>[=!<>]=|[=<>])(?P<values>.*)", re.DOTALL),
    re.compile(rf"{_NAME}\s+(?P<operator>in|IN)[\s\[(]+(?P<values>.*?)[\])]?", re.DOTALL),
    re.compile(rf"{_NAME}(?P<operator>)(?P<values>)", re.DOTALL),
)
_VALUE = r"""\s*(?:"([^"]*)"|'([^']*)'|([^\s=!<>"'&|,][^=!<>"'&|,]*?))\s*"""
_LOGIC = re.compile(r"(^|\s)(and|or|not)(\s|$)", re.IGNORECASE)


class Condition(NamedTuple):
    """`NAME`, `NAME OPERATOR VALUE`, or `NAME in VALUE,VALUE`, which is `==` with several values."""

    text: str
    subject: FieldSpec
    operator: str  # one of COMPARISONS; empty if the subject is to be true
    values: tuple[str, ...]


@functools.cache
def parse_condition(text: str) -> Condition:
    """One `--where`."""
    match = next(filter(None, (form.fullmatch(text.strip()) for form in _FORMS)), None)
    if match and not _LOGIC.search(re.sub(r""""[^"]*"|'[^']*'""", "", text)):
        sign, listed = match["operator"].lower(), match["values"]
        pattern = f"{_VALUE}(?:,{_VALUE})*" if sign == "in" else _VALUE
        if not sign or re.fullmatch(pattern, listed):
            values = tuple(map("".join, re.findall(f"{_VALUE}(?:,|$)", listed)))
            return Condition(text, _subject(match["name"], text), "==" if sign in ("=", "in") else sign, values)
    raise InvalidArgument(
        f"--where {text!r} is none of NAME, NAME == VALUE (or != < <= > >=) and NAME in A,B. Give --where again for "
        "each further condition, and put quotes around a value that has a comma, an operator, or `and`, `or`, `not`."
    )


def _subject(name: str, text: str) -> FieldSpec:
    try:
        subject = parse_field(name)
    except InvalidArgument:
        subject = None
    if subject is None or subject.cast:
        raise InvalidArgument(
            f"--where {text!r}: {name!r} is none of @ATTRIBUTE, PATH and PATH@ATTRIBUTE. "
            "Put a backslash before any : @ [ ] or \\ that is part of a name."
        )
    return parse_field(f"{name}:str") if subject.origin else subject


def number_in(text: str) -> int | float | None:
    """An integer stays one, since a float would round a long id."""
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            continue
    return TRUTHS.get(text.lower())


def time_in(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None
