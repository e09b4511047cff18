"""Parses the values of `-f`, `--segments`, `--stats` and `--where`. Nothing is ever evaluated as code."""

import functools
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, NamedTuple

from h5convert.common.globs import levels
from h5convert.errors import InvalidArgument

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


Slice = tuple[int | None, int | None, int | None]
CropItem = int | Slice | Literal["*", "...", "None"]
Crop = tuple[CropItem, ...]

IMAGE_CASTS = ("image", "image-bgr")
CASTS = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bytes", "str"),
    *IMAGE_CASTS,
)
_ALIASES = {
    "int": "int64",
    "long": "int64",
    "float": "float64",
    "double": "float64",
    "half": "float16",
    "i1": "int8",
    "i2": "int16",
    "i4": "int32",
    "i8": "int64",
    "u1": "uint8",
    "u2": "uint16",
    "u4": "uint32",
    "u8": "uint64",
    "f2": "float16",
    "f4": "float32",
    "f8": "float64",
    "c8": "complex64",
    "c16": "complex128",
}
ORIGINS = ("folder", "file", "root", "parent", "split")

_LETTER = r"(?:\\.|[^\\=:@\[\]])"  # of a name: anything behind a backslash, or what is no part of the syntax
_NAMED = rf"(?:(?P<name>{_LETTER}+)=)?"
_CAST = r"(?::(?P<cast>[\w.-]+))?"
_FIELD = re.compile(
    _NAMED
    + r"(?:(?P<file>(?:\\.|[^\\=])+?)::)?"
    + rf"(?P<path>{_LETTER}*)"
    + rf"(?:@(?P<attribute>{_LETTER}+))?"
    + r"(?:\[(?P<crop>[^\[\]]*)\])?"
    + _CAST,
    re.DOTALL,
)
_ORIGIN_FIELD = re.compile(_NAMED + r"@@(?P<origin>\w*)" + _CAST, re.DOTALL)


_LOOKUP = re.compile(
    rf"\s*(?P<index>(?![\d\s*+-]|\.\.\.|None\b)(?:(?!,){_LETTER})*?(?:@(?:(?!,){_LETTER})+?)?)"
    r"(?:\s*//\s*(?P<divisor>\d{1,18}))?(?:\s*(?P<sign>[+-])\s*(?P<shift>\d{1,18}))?\s*(?:,(?P<crop>.*))?",
    re.DOTALL,
)
ROW = "_row"


class Lookup(NamedTuple):
    """`[INDEX // DIVISOR + SHIFT]`, which picks a row of a table for each sample."""

    by: "FieldSpec | None"  # the index. None stands for `_row`
    divisor: int
    shift: int


@dataclass(frozen=True)
class FieldSpec:
    """One `-f`, parsed: `[NAME=][FILE::]PATH[@ATTRIBUTE][CROP][:DTYPE]`, or `[NAME=]@@ORIGIN[:DTYPE]`."""

    text: str
    name: str
    file: str | None
    path: str  # "" for the root itself; with a leading slash from the top of the file
    attribute: str | None
    crop: Crop
    cast: str | None
    origin: str | None = None  # one of ORIGINS, whose name is the value
    around_stars: tuple[str, ...] = ()  # the path cut at each `*`, if it has one
    lookup: Lookup | None = None  # if the path is that of a table

    def with_cast(self, cast: str) -> str:
        """Return this field as it is typed, but with another cast."""
        uncast = self.text.rpartition(":")[0] if self.cast else self.text
        return f"{uncast}:{cast}"


def escape(name: str) -> str:
    """Quote a name for use in a field, with a backslash before each character of the syntax."""
    return re.sub(r"[\\=:@\[\],*]", r"\\\g<0>", name)


def escape_file(name: str) -> str:
    """Quote a file name for use before the `::` of a field."""
    return re.sub(r"[\\=]", r"\\\g<0>", name)


def public_name(file: str) -> str:
    """Return the FILE of `FILE::PATH` as an output shows it to its readers: without its folder, if that is absolute."""
    return os.path.basename(file) if os.path.isabs(file) else file


def _unescape(text: str | None) -> str:
    return re.sub(r"\\(.)", r"\1", text or "", flags=re.DOTALL)


@functools.cache
def parse_field(text: str) -> FieldSpec:
    """Parse the value of one `-f`."""
    if match := _ORIGIN_FIELD.fullmatch(text):
        return _origin_field(match, text)
    match = _FIELD.fullmatch(text)
    if not match or not (match["path"] or match["attribute"]):
        raise InvalidArgument(
            f"-f {text!r} is not of the form [NAME=]PATH[CROP][:DTYPE]. "
            "Put a backslash before any = : @ [ ] or \\ that is part of a name."
        )
    path = _unescape(match["path"])
    below = "/".join(levels(path))
    attribute = _unescape(match["attribute"])
    name = _unescape(match["name"]) or attribute or below
    lookup, crop = _parse_lookup(match["crop"], name)
    return FieldSpec(
        text=text,
        name=name,
        file=_unescape(match["file"]) or None,
        path=f"/{below}" if path.startswith("/") else below,
        attribute=attribute or None,
        crop=() if crop is None else _parse_crop(crop, text),
        lookup=lookup,
        cast=_parse_cast(match["cast"], text),
        around_stars=_cut_at_stars(match["path"]),
    )


def _parse_lookup(brackets: str | None, name: str) -> tuple[Lookup | None, str | None]:
    """Split what stands in a field's brackets into a lookup, if it begins with one, and the crop."""
    match = _LOOKUP.fullmatch(brackets or "")
    if not match or not match["index"]:
        return None, brackets
    if re.match(rf"{ROW}\b.", match["index"]):
        raise InvalidArgument(
            f"[{brackets}] is no lookup. {ROW} takes only // and then + or -, as in [{ROW} // 26 + 1]."
        )
    index = None if match["index"] == ROW else replace(parse_field(match["index"]), name=f"{name}[{match['index']}]")
    lookup = Lookup(index, int(match["divisor"] or 1), int(f"{match['sign'] or ''}{match['shift'] or 0}"))
    if not lookup.divisor:
        raise InvalidArgument(
            f"the lookup [{brackets}] divides by 0. Give the samples that share a row, as in _row // 26."
        )
    return lookup, f":,{match['crop']}" if match["crop"] else None


def parse_fold(text: str) -> tuple[str, int]:
    """Parse `FIELD=N`, the value of one `--fold`."""
    name, rows = parse_for_field(text)
    if not name or not re.fullmatch("[1-9][0-9]{0,17}", rows):
        raise InvalidArgument(f"--fold takes a field and a number of rows from 1 on, as in eeg=3000, not {text!r}.")
    return name, int(rows)


def _origin_field(match: re.Match[str], text: str) -> FieldSpec:
    origin = match["origin"]
    if origin not in ORIGINS:
        raise InvalidArgument(f"-f {text!r}: @@{origin} is none of @@folder, @@file, @@root, @@parent and @@split.")
    name = _unescape(match["name"]) or origin
    return FieldSpec(text, name, None, "", None, (), _parse_cast(match["cast"], text), origin)


def _cut_at_stars(typed: str) -> tuple[str, ...]:
    parts = [""]
    for letter in re.findall(r"\\.|.", typed, re.DOTALL):
        if letter == "*":
            parts.append("")
        else:
            parts[-1] += letter[-1]
    return tuple(parts) if len(parts) > 1 else ()


def _parse_cast(name: str | None, text: str) -> str | None:
    if name is None:
        return None
    cast = _ALIASES.get(name.lower(), name.lower())
    if cast not in CASTS:
        raise InvalidArgument(
            f"-f {text!r}: {name!r} is not a dtype. Use one of {', '.join(CASTS)}; "
            "or put a backslash before a colon that is part of the name."
        )
    return cast


def _parse_crop(crop: str, text: str) -> Crop:
    words = crop.strip().removesuffix(",").split(",")
    try:
        items = tuple(_crop_item(word.strip()) for word in words)
    except ValueError:
        items = ()
    if not items or items.count("*") > 1 or items.count("...") > 1:
        raise InvalidArgument(
            f"-f {text!r}: [{crop}] is not a crop. Use integers, slices such as 2:10 or ::2, None, one ... "
            "and one *; or a lookup by a dataset or a field, such as [ids], [ids - 1, :4] or [_row // 26]; "
            "or put a backslash before brackets that are part of the name."
        )
    return items


def _crop_item(word: str) -> CropItem:
    """Parse one item of a crop. Raises ValueError."""
    marks: tuple[CropItem, ...] = ("*", "...", "None")
    if word in marks:
        return marks[marks.index(word)]
    if ":" not in word:
        return int(word)
    bounds = [int(bound) if bound.strip() else None for bound in word.split(":")]
    if len(bounds) == 2:
        bounds.append(None)
    start, stop, step = bounds
    if step == 0:
        raise ValueError("a slice has no step of 0")
    return start, stop, step


class EpisodeRule(NamedTuple):
    """How `--segments` finds the episodes in a root."""

    kind: str  # ends, offsets, stops, lengths or axis
    specs: tuple[FieldSpec, ...]


@functools.cache
def parse_segments(text: str) -> EpisodeRule:
    """Parse the value of `--segments`."""
    kind, _, rest = text.partition(":")
    paths = re.findall(r"(?:\\.|\[[^\]]*\]|[^,])+", rest)  # a comma in a crop or behind a backslash does not separate
    if kind == "axis":
        is_valid = not paths
    elif kind == "ends":
        is_valid = bool(paths)
    else:
        is_valid = kind in ("offsets", "stops", "lengths") and len(paths) == 1
    if not is_valid:
        raise InvalidArgument(
            f"--segments {text!r} is none of ends:PATH[,PATH], offsets:PATH, stops:PATH, lengths:PATH and axis."
        )
    specs = tuple(parse_field(path.strip()) for path in paths)
    if any(spec.lookup for spec in specs):
        raise InvalidArgument(f"--segments {text!r} takes a crop of integers and slices, and no lookup.")
    return EpisodeRule(kind, specs)


def parse_stats(text: str) -> tuple[str, int | None]:
    """Parse `FIELD[:AXIS]` into the field, and the axis or None."""
    match = re.fullmatch(r"(?P<field>(?:\\.|[^\\])*?)(?::(?P<axis>-?[0-9]+))?", text, re.DOTALL)
    if not match or not match["field"]:
        raise InvalidArgument(f"--stats {text!r} is not of the form FIELD[:AXIS].")
    axis = None if match["axis"] is None else int(match["axis"])
    return _unescape(match["field"]), axis


def parse_for_field(text: str) -> tuple[str | None, str]:
    """Parse `[FIELD=]VALUE` into the field or None, and the value."""
    name, equals, value = text.rpartition("=")
    return _unescape(name.strip()) if equals else None, value.strip()


class Condition(NamedTuple):
    """`NAME`, `NAME OPERATOR VALUE`, or `NAME in VALUE,VALUE`, which is `==` with several values."""

    text: str
    subject: FieldSpec
    operator: str  # one of COMPARISONS; empty if the subject is to be true
    values: tuple[str, ...]


@functools.cache
def parse_condition(text: str) -> Condition:
    """Parse the value of one `--where`."""
    match = next(filter(None, (form.fullmatch(text.strip()) for form in _FORMS)), None)
    if match and not _LOGIC.search(re.sub(r""""[^"]*"|'[^']*'""", "", text)):
        sign, listed = match["operator"].lower(), match["values"]
        pattern = f"{_VALUE}(?:,{_VALUE})*" if sign == "in" else _VALUE
        if not sign or re.fullmatch(pattern, listed):
            values = tuple(map("".join, re.findall(f"{_VALUE}(?:,|$)", listed)))
            return Condition(text, _subject(match["name"], text), "==" if sign in ("=", "in") else sign, values)
    raise InvalidArgument(
        f"--where {text!r} is none of NAME, NAME == VALUE (or != < <= > >=) and NAME in A,B. For `and`, give --where "
        "again. For `not`, write NAME == false. Put quotes around a value that has a comma, an operator or such a word."
    )


def _subject(name: str, text: str) -> FieldSpec:
    try:
        subject = parse_field(name)
    except InvalidArgument:
        subject = None
    if subject is None or subject.cast or subject.lookup:
        raise InvalidArgument(
            f"--where {text!r}: {name!r} is none of @ATTRIBUTE, PATH and PATH@ATTRIBUTE. "
            "Put a backslash before any : @ [ ] or \\ that is part of a name."
        )
    return parse_field(f"{name}:str") if subject.origin else subject


def number_in(text: str) -> int | float | None:
    """Parse a number or a word such as "true", or return None.

    An integer stays one, since a float would round a long id.
    """
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            continue
    return TRUTHS.get(text.lower())


def time_in(text: str) -> datetime | None:
    """Parse an ISO date or time, or return None."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None
