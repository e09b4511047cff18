"""Saves the command that `inspect` suggests as a config file."""

import os
import re
from collections.abc import Sequence

from h5convert import storage
from h5convert.commands.config import keyword_of, load_config
from h5convert.commands.convert import OPTIONS
from h5convert.commands.options import Kind
from h5convert.errors import InvalidArgument, Refused
from h5convert.storage import paths

Value = bool | int | str | list[str]

_HEADER = """\
# Run it with `h5convert convert --config FILE`. Paths are relative to this file.
# Any option of convert may be added, such as: shard_size = "256MiB"
"""
_DEFAULT_OUT = "shards"  # as in the command that inspect prints
_LARGEST_CONFIG = 16 << 20  # a larger file is data, and is not read to find out
_LONGEST_LINE = 100
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def check_replaceable(file: str) -> None:
    """Only a config file is written over: `--config-out raw/*.h5` would otherwise cost a source."""
    stamp = storage.stamp(storage.location_of(file))
    if stamp is None or (stamp.size <= _LARGEST_CONFIG and _is_config(file)):
        return
    raise Refused(f"{file}: it exists, and is no config file. Give --config-out another name, such as convert.toml.")


def _is_config(file: str) -> bool:
    try:
        load_config(file, OPTIONS)
    except InvalidArgument:
        return False
    return True


def save_config(command: Sequence[str], file: str) -> None:
    """`command` is an argument list that starts with "convert", and has no -o."""
    location = storage.location_of(file)
    folder = os.path.dirname(location)
    sources, options = _split_command(command)
    keywords: dict[str, Value] = {"sources": [_seen_from(folder, source) for source in sources], "out": _DEFAULT_OUT}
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


def _split_command(command: Sequence[str]) -> tuple[list[str], dict[str, Value]]:
    sources: list[str] = []
    options: dict[str, Value] = {}
    repeated: dict[str, list[str]] = {}
    words = iter(command[1:])
    for word in words:
        if not word.startswith("-"):
            sources.append(word)
            continue
        name = keyword_of(word, OPTIONS)
        if OPTIONS[name].kind is Kind.FLAG:
            options[name] = True
        elif OPTIONS[name].kind is Kind.NUMBER:
            options[name] = int(next(words))
        elif OPTIONS[name].kind is Kind.TEXTS:
            repeated.setdefault(name, []).append(next(words))
            options[name] = repeated[name]
        else:
            options[name] = next(words)
    return sources, options


def _seen_from(folder: str, source: str) -> str:
    """A source that was typed relative to the working directory stays relative, so that the project can move."""
    if storage.is_url(source) or os.path.isabs(source) or source.startswith("~"):
        return storage.without_secrets(source)
    location = storage.location_of(source)
    if storage.is_url(folder):
        return location
    return paths.relative(location, folder).replace(os.sep, "/")


def _assignment(name: str, value: Value) -> str:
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
    """With only the escapes that `load_config` takes as escapes."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped) + '"'
