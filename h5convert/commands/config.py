"""Config files: TOML that holds the keywords of `convert()`."""

import json
import os
import posixpath
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from h5convert import storage
from h5convert.commands.options import Kind, Option
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.model.options import parse_options

_PLAIN_TYPES: dict[Kind, list[type]] = {Kind.FLAG: [bool], Kind.NUMBER: [int], Kind.SIZE: [int, str], Kind.TEXT: [str]}
_SOURCES = Option(Kind.TEXTS, "", None, "", ["--src", "--source"])  # an argument of the command, and a key here
_COMMAND_LINE_ONLY = ("config", "json", "quiet", "debug")

# Comments and the other kinds of string are matched too, so that a quote inside them starts nothing.
_TOKENS = re.compile(
    r"""
      \#[^\n]* | '{3}.*?'{3} | "{3}.*?"{3} | '[^'\n]*'
    | "(?: [^"\\\n] | \\["\\] | \\u[0-9A-Fa-f]{4} | \\U[0-9A-Fa-f]{8} )*" (?= [ \t\xa0]* (?: [,\]}\#=] | $ ) )
    | (?P<unescaped> "[^"\n]*" )
    | (?P<no_break_space> \xa0 )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_WILDCARD = re.compile(r"[*?[]")


def load_config(path: str | os.PathLike[str], options: Mapping[str, Option]) -> dict[str, Any]:
    """The keywords of `convert()` that a TOML file holds, checked, with its paths taken from the file's folder."""
    file = os.fspath(path)
    keywords: dict[str, Any] = {}
    keys = {"sources": _SOURCES, **{name: each for name, each in options.items() if name not in _COMMAND_LINE_ONLY}}
    for key, value in _parse(_read(file), file).items():
        name = _checked_name(key, value, keys, file)
        if name in keywords:
            raise InvalidArgument(f"{file}: {name} is set twice, the second time as {key!r}. Keep one.")
        keywords[name] = _checked_value(key, value, keys[name].kind, file)
        for swallowed in value if isinstance(value, dict) else ():  # in TOML, every line below a heading belongs to it
            if keyword_of(swallowed, keys) in keys and not _suits_a_field(name, keys[name], value[swallowed]):
                raise InvalidArgument(f"{file}: {swallowed} stands below [{key}], and so belongs to it. Move it above.")

    for name in ("sources", "depends"):
        if name in keywords:
            keywords[name] = [_resolve_source(source, file) for source in keywords[name]]
    for name in ("out", "depfile"):
        if name in keywords:
            keywords[name] = _resolve(keywords[name], file)
    if "transform" in keywords:
        keywords["transform"] = _resolve_transform(keywords["transform"], file)
    return keywords


def _suits_a_field(name: str, option: Option, value: object) -> bool:
    """Whether a table by field can hold this value. A field may be called like an option."""
    try:
        parse_options({name: {"field": value}, "format": "zarr"}, "", None)
    except InvalidArgument:
        return False
    return option.kind is Kind.BY_FIELD


def keyword_of(spelling: str, options: Mapping[str, Option]) -> str:
    """The keyword that `--shard-size`, `shard-size` or `-f` stands for."""
    word = spelling.strip().lower().lstrip("-").replace("_", "-")
    by_flag = {flag.lstrip("-"): name for name, option in options.items() for flag in option.flags}
    return by_flag.get(word, word.replace("-", "_"))


def parse_storage_options(pairs: Sequence[str]) -> dict[str, str]:
    """A mapping from KEY=VALUE texts. A faulty one is not quoted, since it may be a secret."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise InvalidArgument("--storage-option takes KEY=VALUE, such as region=eu-west-1.")
        options[key] = value
    return options


def _read(file: str) -> str:
    location = storage.location_of(file)
    try:
        raw = storage.of(location).read(location)
    except OSError as error:
        cause = error.strerror or error
        raise InvalidArgument(f"{file}: the config file cannot be read: {cause}. Give --config a TOML file.") from None
    try:
        text = raw.decode(json.detect_encoding(raw))  # with a byte-order mark, as Windows' editors and shells write
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(f"{file}: line {line} is not UTF-8. A config file is TOML, saved as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, file: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_TOKENS.sub(_mended, text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgument(
            f"{file}: it is not valid TOML: {error}. "
            'Write each key once, like: out = "shards", fields = ["x", "y"], jobs = 4 or ragged = true'
        ) from None


def _mended(match: re.Match[str]) -> str:
    if match["no_break_space"]:  # from a web page
        return " "
    if match["unescaped"]:
        # TOML refuses "raw\data", and finds a line feed in "raw\new". No option wants one, so take both as typed.
        return match[0].replace("\\", "\\\\")
    return match[0]


def _checked_name(key: str, value: object, keys: Mapping[str, Option], file: str) -> str:
    name = keyword_of(key, keys)
    if name in keys:
        return name
    if name in _COMMAND_LINE_ONLY:
        raise InvalidArgument(f"{file}: {key!r} cannot be set in a config file. Give --{name} to the command.")
    advice = nearest(name, keys)
    if isinstance(value, dict) and "storage_options" not in advice:
        advice = "Options stand at the top of the file, under no [heading]."
    raise InvalidArgument(f"{file}: {key!r} is not an option of convert. {advice}")


def _checked_value(key: str, value: Any, kind: Kind, file: str) -> Any:
    texts = _as_texts(value)
    if kind in (Kind.TEXTS, Kind.BY_FIELD) and texts is not None:
        return texts
    if kind is Kind.TABLE and texts is not None:
        return parse_storage_options(texts)
    if kind in (Kind.TABLE, Kind.BY_FIELD) and isinstance(value, dict):
        return value
    if type(value) in _PLAIN_TYPES.get(kind, []):  # not isinstance: a bool is an int
        return value
    raise InvalidArgument(f"{file}: {key} takes {kind.value}, not {_described(value)}.")


def _as_texts(value: object) -> list[str] | None:
    if isinstance(value, str):
        return [value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    return None


def _described(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f"the text {value!r}"
    if isinstance(value, int | float):
        return f"the number {value}"
    if isinstance(value, list):
        others = [item for item in value if not isinstance(item, str)]
        return f"a list with {_described(others[0])}" if others else "a list"
    return "a table" if isinstance(value, dict) else "a date or a time"


def _exists(path: str) -> bool:
    return storage.stamp(storage.location_of(path)) is not None


def _resolve(path: str, file: str) -> str:
    """A path in a config file, as seen from the working directory."""
    if not path or storage.is_url(path):
        return path
    if "\0" in path:
        raise InvalidArgument(f"{file}: {path!r} is not a path. Write it with / between its folders.")
    path = os.fsdecode(path.encode())  # the name in UTF-8, even where the locale is ASCII
    is_from_windows = os.sep == "/" and ("\\" in path or _WINDOWS_ROOT.match(path))
    if is_from_windows and not _exists(_beside(file, path)):  # or else a backslash is part of its name
        if _WINDOWS_ROOT.match(path):
            raise InvalidArgument(f"{file}: {path} is a path on Windows. Give one from the folder of this file.")
        path = path.replace("\\", "/")
    return _beside(file, path)


def _beside(file: str, path: str) -> str:
    if storage.is_url(file):
        scheme, _, rest = file.partition("://")
        if not posixpath.isabs(path):
            return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))}"
        return path
    folder = os.path.dirname(os.path.expanduser(file))
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _resolve_source(source: str, file: str) -> str:
    resolved = _resolve(source, file)
    if not _WILDCARD.search(source) or storage.is_url(resolved) or _exists(resolved):
        return resolved
    # The source is a glob, and the name of the config's own folder is not.
    return _resolve(source, _WILDCARD.sub(r"[\g<0>]", file))


def _resolve_transform(transform: str, file: str) -> str:
    path, _, name = transform.rpartition(":")
    if not path.endswith(".py"):  # a module
        return transform
    return f"{_resolve(path, file)}:{name}"
