"""The small languages of the options: fields, episode rules and statistics."""

import functools
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from h5convert.errors import InvalidArgument
from h5convert.model.globs import levels

Slice = tuple[int | None, int | None, int | None]
Crop = tuple[int | Slice | Literal["*", "...", "None"], ...]

CASTS = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bytes", "str"),
)
_ALIASES = {"int": "int64", "long": "int64", "float": "float64", "double": "float64", "half": "float16"}
_ALIASES |= {f"{name[0]}{bits // 8}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}
_ALIASES |= {"f2": "float16", "f4": "float32", "f8": "float64", "c8": "complex64", "c16": "complex128"}

_NAME = r"(?:\\.|[^\\=:@\[\]])"
_FIELD = re.compile(
    rf"(?:(?P<name>{_NAME}+)=)?(?:(?P<file>(?:\\.|[^\\=])+?)::)?(?P<path>{_NAME}*)"
    rf"(?:@(?P<attribute>{_NAME}+))?(?:\[(?P<crop>[^\[\]]*)\])?(?::(?P<cast>[\w.]+))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class FieldSpec:
    """`[NAME=][FILE::]PATH[@ATTRIBUTE][CROP][:DTYPE]`"""

    text: str
    name: str
    file: str | None
    path: str  # "" for the root itself; with a leading slash from the top of the file
    attribute: str | None
    crop: Crop
    cast: str | None

    def with_cast(self, cast: str) -> str:
        return f"{self.text.rpartition(':')[0] if self.cast else self.text}:{cast}"


def escape(name: str) -> str:
    """`name` as it is written in a field."""
    return re.sub(r"[\\=:@\[\],]", r"\\\g<0>", name)


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text, flags=re.DOTALL)


@functools.cache
def parse_field(text: str) -> FieldSpec:
    match = _FIELD.fullmatch(text)
    if not match or not (match["path"] or match["attribute"]):
        raise InvalidArgument(
            f"-f {text!r} is not of the form [NAME=]PATH[CROP][:DTYPE]. "
            "Put a backslash before any = : @ [ ] or \\ that is part of a name."
        )
    name, file, path, attribute = (_unescape(match[key] or "") for key in ("name", "file", "path", "attribute"))
    below = "/".join(levels(path))
    return FieldSpec(
        text=text,
        name=name or attribute or below,
        file=file or None,
        path="/" * path.startswith("/") + below,
        attribute=attribute or None,
        crop=() if match["crop"] is None else _parse_crop(match["crop"], text),
        cast=match["cast"] and _parse_cast(match["cast"], text),
    )


def _parse_cast(name: str, text: str) -> str:
    cast = _ALIASES.get(name.lower(), name.lower())
    if cast not in CASTS:
        raise InvalidArgument(
            f"-f {text!r}: {name!r} is not a dtype. Use one of {', '.join(CASTS)}; "
            "or put a backslash before a colon that is part of the name."
        )
    return cast


def _parse_crop(crop: str, text: str) -> Crop:
    def item(word: str) -> int | Slice | str:
        if word in ("*", "...", "None"):
            return word
        if ":" not in word:
            return int(word)
        start, stop, step = [int(bound) if bound.strip() else None for bound in word.split(":")] + [None] * (
            word.count(":") == 1
        )
        if step == 0:
            raise ValueError
        return start, stop, step

    try:
        items = tuple(item(word.strip()) for word in crop.strip().removesuffix(",").split(","))
        if items.count("*") > 1 or items.count("...") > 1:
            raise ValueError
    except ValueError:
        raise InvalidArgument(
            f"-f {text!r}: [{crop}] is not a crop. Use integers, slices such as 2:10 or ::2, None, one ... "
            "and one *; or put a backslash before brackets that are part of the name."
        ) from None
    return items  # type: ignore[return-value]


class EpisodeRule(NamedTuple):
    kind: str  # ends, offsets, stops, lengths or axis
    specs: tuple[FieldSpec, ...]


@functools.cache
def parse_segments(text: str) -> EpisodeRule:
    kind, _, rest = text.partition(":")
    paths = re.findall(r"(?:\\.|\[[^\]]*\]|[^,])+", rest)
    if (kind, len(paths)) not in {"axis": 0, "offsets": 1, "stops": 1, "lengths": 1, "ends": len(paths) or 1}.items():
        raise InvalidArgument(
            f"--segments {text!r} is none of ends:PATH[,PATH], offsets:PATH, stops:PATH, lengths:PATH and axis."
        )
    return EpisodeRule(kind, tuple(parse_field(path.strip()) for path in paths))


def parse_stats(text: str) -> tuple[str, int | None]:
    """The field and the axis of `FIELD[:AXIS]`."""
    match = re.fullmatch(r"((?:\\.|[^\\])*?)(?::(-?[0-9]+))?", text, re.DOTALL)
    if not match or not match[1]:
        raise InvalidArgument(f"--stats {text!r} is not of the form FIELD[:AXIS].")
    return _unescape(match[1]), None if match[2] is None else int(match[2])
