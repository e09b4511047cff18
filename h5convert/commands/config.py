"""Reads config files, which are TOML with the keywords of `convert()`, and writes one for `inspect --config-out`."""

import json
import os
import re
from collections.abc import Sequence
from enum import Enum
from typing import Any

from h5convert import storage
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument, Refused
from h5convert.model.options import parse_options
from h5convert.storage.config_paths import as_seen_from, resolve_glob, resolve_path


class _Takes(Enum):
    """The type of a key's value, in the words of a message."""

    FLAG = "true or false, without quotes"
    NUMBER = "a whole number, without quotes"
    SIZE = 'a size, such as "64MiB"'
    TEXT = "text in quotes"
    TEXTS = "text in quotes, or a list of texts"
    BY_FIELD = 'text such as "x=VALUE", a list of such texts, or a table by field'
    TABLE = 'a table, such as { region = "eu-west-1" }'


KEYS = {
    name: takes
    for takes, names in {
        _Takes.FLAG: "ragged decode no_decode skip_incomplete skip_bad shuffle link check dry_run force wait",
        _Takes.NUMBER: "axis seed jobs",
        _Takes.SIZE: "shard_size chunk_size memory spool",
        _Takes.TEXT: "out sample segments genes transform format fingerprint depfile scheduler",
        _Takes.TEXTS: "sources fields keep exclude root where accept depends stats",
        _Takes.BY_FIELD: "codec chunk_shape fold",
        _Takes.TABLE: "storage_options",
    }.items()
    for name in names.split()
}
"""The keywords of `convert()` that a config file may have, each with the type of its value."""

_PLAIN_TYPES: dict[_Takes, list[type]] = {
    _Takes.FLAG: [bool],
    _Takes.NUMBER: [int],
    _Takes.SIZE: [int, str],
    _Takes.TEXT: [str],
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("src", "source"), "sources"),
    **dict.fromkeys(("o", "output"), "out"),
    **dict.fromkeys(("f", "field"), "fields"),
    "j": "jobs",
    "storage_option": "storage_options",
}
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


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the checked keywords of `convert()` that a TOML file holds.

    Its paths are taken from the file's own folder.
    """
    file = os.fspath(path)
    keywords: dict[str, Any] = {}
    for key, value in _parse(_read(file), file).items():
        name = _checked_name(key, value, file)
        if name in keywords:
            raise InvalidArgument(f"{file}: {name} is set twice, the second time as {key!r}. Keep one.")
        keywords[name] = _checked_value(key, value, KEYS[name], file)
        for swallowed in value if isinstance(value, dict) else ():  # in TOML, every line below a heading belongs to it
            if keyword_of(swallowed) in KEYS and not _suits_a_field(name, value[swallowed]):
                raise InvalidArgument(f"{file}: {swallowed} stands below [{key}], and so belongs to it. Move it above.")

    for name in ("sources", "depends"):
        if name in keywords:
            keywords[name] = [resolve_glob(source, file) for source in keywords[name]]
    for name in ("out", "depfile"):
        if name in keywords:
            keywords[name] = resolve_path(keywords[name], file)
    if "transform" in keywords:
        keywords["transform"] = _resolve_transform(keywords["transform"], file)
    return keywords


def _suits_a_field(name: str, value: object) -> bool:
    """Return whether a table by field can hold this value, in which case a key that looks like an option names
    a field.
    """
    try:
        parse_options({name: {"field": value}, "format": "zarr"}, "", None)
    except InvalidArgument:
        return False
    return KEYS[name] is _Takes.BY_FIELD


def keyword_of(spelling: str) -> str:
    """Return the keyword that `--shard-size`, `shard-size` or `-f` stands for."""
    word = spelling.strip().lower().lstrip("-").replace("-", "_")
    return _OTHER_SPELLINGS.get(word, word)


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
    import tomllib  # most runs have no config file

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


def _checked_name(key: str, value: object, file: str) -> str:
    name = keyword_of(key)
    if name in KEYS:
        return name
    if name in _COMMAND_LINE_ONLY:
        raise InvalidArgument(f"{file}: {key!r} cannot be set in a config file. Give --{name} to the command.")
    advice = nearest(name, KEYS)
    if isinstance(value, dict) and "storage_options" not in advice:
        advice = "Options stand at the top of the file, under no [heading]."
    raise InvalidArgument(f"{file}: {key!r} is not an option of convert. {advice}")


def _checked_value(key: str, value: Any, takes: _Takes, file: str) -> Any:
    texts = _as_texts(value)
    if takes in (_Takes.TEXTS, _Takes.BY_FIELD) and texts is not None:
        return texts
    if takes is _Takes.TABLE and texts is not None:
        return storage.parse_options(texts)
    if takes in (_Takes.TABLE, _Takes.BY_FIELD) and isinstance(value, dict):
        return value
    if type(value) in _PLAIN_TYPES.get(takes, []):  # not isinstance: a bool is an int
        return value
    raise InvalidArgument(f"{file}: {key} takes {takes.value}, not {_described(value)}.")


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


def _resolve_transform(transform: str, file: str) -> str:
    path, _, name = transform.rpartition(":")
    if not path.endswith(".py"):  # a module
        return transform
    return f"{resolve_path(path, file)}:{name}"


_TomlValue = bool | int | str | list[str]

_HEADER = """\
# Run it with `h5convert convert --config FILE`. Paths are relative to this file.
# Any option of convert may be added, such as: shard_size = "256MiB"
"""
_DEFAULT_OUT = "shards"  # as in the command that inspect prints
_LARGEST_CONFIG = 16 << 20  # a larger file is data, and is not read to find out
_LONGEST_LINE = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def check_replaceable(file: str) -> None:
    """Refuse to write over anything but a config file. `--config-out raw/*.h5` would otherwise destroy a source."""
    stamp = storage.stamp(storage.location_of(file))
    if stamp is None or (stamp.size <= _LARGEST_CONFIG and _is_config(file)):
        return
    raise Refused(f"{file}: it exists, and is no config file. Give --config-out another name, such as convert.toml.")


def _is_config(file: str) -> bool:
    try:
        load_config(file)
    except InvalidArgument:
        return False
    return True


def save_config(command: Sequence[str], file: str) -> None:
    """Write a command as a config file. `command` is a list of words that starts with "convert", and has no -o."""
    location = storage.location_of(file)
    folder = os.path.dirname(location)
    sources, options = _split_command(command)
    keywords: dict[str, _TomlValue] = {
        "sources": [as_seen_from(folder, source) for source in sources],
        "out": _DEFAULT_OUT,
    }
    lines = [_assignment(name, value) for name, value in (keywords | options).items()]
    try:
        data = (_HEADER + "\n".join(lines) + "\n").encode()
    except UnicodeEncodeError:
        raise Refused(f"{file}: TOML cannot hold a name that is not UTF-8. Use the printed command instead.") from None
    try:
        storage.of(location).make_folder(folder)
        storage.of(location).put(location, data)
    except OSError as error:
        raise Refused(f"{file}: it cannot be written: {error.strerror or error}. Give another --config-out.") from None


def _split_command(command: Sequence[str]) -> tuple[list[str], dict[str, _TomlValue]]:
    sources: list[str] = []
    options: dict[str, _TomlValue] = {}
    repeated: dict[str, list[str]] = {}
    words = iter(command[1:])
    for word in words:
        if not word.startswith("-"):
            sources.append(word)
            continue
        name = keyword_of(word)
        if KEYS[name] is _Takes.FLAG:
            options[name] = True
        elif KEYS[name] is _Takes.NUMBER:
            options[name] = int(next(words))
        elif KEYS[name] is _Takes.TEXTS:
            repeated.setdefault(name, []).append(next(words))
            options[name] = repeated[name]
        else:
            options[name] = next(words)
    return sources, options


def _assignment(name: str, value: _TomlValue) -> str:
    if isinstance(value, bool):
        return f"{name} = {str(value).lower()}"
    if isinstance(value, int):
        return f"{name} = {value}"
    if isinstance(value, str):
        return f"{name} = {_quoted(value)}"
    items = [_quoted(item) for item in value]
    one_line = f"{name} = [{', '.join(items)}]"
    if len(one_line) <= _LONGEST_LINE:
        return one_line
    return "\n".join([f"{name} = [", *(f"    {item}," for item in items), "]"])


def _quoted(text: str) -> str:
    """Quote text for TOML, with only the escapes that `load_config` takes as escapes."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped) + '"'
