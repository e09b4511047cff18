"""Writes the file of dependencies that `--depfile` gives to Make."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from h5convert.common.digests import digest
from h5convert.common.words import short_path
from h5convert.storage import paths
from h5convert.storage.local import LOCAL

_STALE = ".h5convert-run-again"  # a phony target, so that whatever depends on it is never up to date


class Prerequisites(NamedTuple):
    """Everything that should make Make run a conversion again."""

    files: Sequence[str]
    folders: Sequence[str]
    absent: Sequence[str]  # files that the conversion would have read, had they been there
    has_remote: bool  # Make cannot see into a bucket, so it then always runs the conversion, which can


def write_depfile(path: str, target: str, inputs: Prerequisites) -> None:
    """Write the rules that make `target` depend on these inputs.

    A file that already says the same is left untouched.
    """
    files = [_alias(file, path) if file.endswith(")") else file for file in inputs.files]
    text = os.fsencode("\n".join(_lines(target, inputs._replace(files=files))) + "\n")
    with contextlib.suppress(FileNotFoundError):
        if LOCAL.read(path) == text:  # Make starts over when a file that it includes is rewritten
            return
    LOCAL.make_folder(os.path.dirname(path) or ".")
    LOCAL.put(path, text, durable=False)


def _alias(file: str, depfile: str) -> str:
    """Return a symbolic link to a file whose name ends in `)`.

    Make would take `train.h5 (1)` for a member of an archive.
    """
    folder, name = os.path.split(paths.absolute(depfile))
    link = os.path.join(folder, f".{name}.links", digest(file))
    LOCAL.make_folder(os.path.dirname(link))
    LOCAL.link_symbolically(link, file)
    return link


def _lines(target: str, inputs: Prerequisites) -> Iterable[str]:
    file_names = [_escaped(short_path(file)) for file in dict.fromkeys(inputs.files)]
    # As `data/.`, so that no built-in rule can make it from a data.sh or a data.c beside it.
    folder_names = [_escaped(short_path(os.path.join(folder, "."))) for folder in dict.fromkeys(inputs.folders)]
    # A file that arrives may keep an old time, so its presence alone makes the target stale.
    awaited = [
        _escaped(short_path(os.path.realpath(file))).replace(",", "?").replace("\\#", "?") for file in inputs.absent
    ]
    phonies = [_STALE] if inputs.has_remote else [f"$(if $(wildcard {name}),{_STALE})" for name in awaited]

    yield " \\\n  ".join([_as_target(_escaped(os.path.normpath(target))) + ":", *file_names, *folder_names, *phonies])
    yield ""
    # With an empty rule, a deleted input rebuilds the target rather than stopping Make.
    for name in (*file_names, *folder_names):
        yield f"{_as_target(name)}:"
    if phonies:
        yield f".PHONY: {_STALE}"
    # Make tries its built-in rules, which would write x.h5 from an x.h5.sh, only on a name that no pattern matches.
    for pattern in dict.fromkeys(filter(None, map(_pattern, file_names))):
        yield f"{pattern}: %.h5convert-never-exists ; @:"


def _pattern(name: str) -> str | None:
    """Return a Make pattern that matches this file, and as few of the user's own targets as it can."""
    suffix = re.search(r"(?<=[^/])\.\w+$", name)
    if suffix:
        return "%" + suffix[0]
    return name[:-1] + "%" if re.fullmatch(r"[\w/.-]{2,}", name) else None


def _escaped(name: str) -> str:
    name = name.replace(os.sep, "/").replace("\\", "\0")
    name = re.sub(r"[ #:\[\]*?]", r"\\\g<0>", name)
    # Make has no way to quote these, but it does expand a wildcard in their place.
    return re.sub(r"[=;|()\x00-\x1f]|^~|&$", "?", name).replace("$", "$$")


def _as_target(name: str) -> str:
    return name.replace("%", "\\%")
