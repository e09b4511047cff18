"""Resolves the paths and URLs in a config file, which are relative to that file and may have been typed on Windows."""

import os
import posixpath
import re

from h5convert import storage
from h5convert.errors import InvalidArgument
from h5convert.storage import paths

_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_WILDCARD = re.compile(r"[*?[]")


def resolve_path(path: str, file: str) -> str:
    """Return a path in a config file as it is seen from the working directory. A URL stays as it is."""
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


def resolve_glob(source: str, file: str) -> str:
    """Do as `resolve_path` for a path that may be a glob."""
    resolved = resolve_path(source, file)
    if not _WILDCARD.search(source) or storage.is_url(resolved) or _exists(resolved):
        return resolved
    # The source is a glob, and the name of the config's own folder is not.
    return resolve_path(source, _WILDCARD.sub(r"[\g<0>]", file))


def _beside(file: str, path: str) -> str:
    if storage.is_url(file):
        scheme, _, rest = file.partition("://")
        if not posixpath.isabs(path):
            return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))}"
        return path
    folder = os.path.dirname(os.path.expanduser(file))
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _exists(path: str) -> bool:
    return storage.stamp(storage.location_of(path)) is not None


def as_seen_from(folder: str, source: str) -> str:
    """Return a source as a config file in `folder` should name it.

    A relative path stays relative, so that the project can move.
    """
    if storage.is_url(source) or os.path.isabs(source) or source.startswith("~"):
        return storage.without_secrets(source)
    location = storage.location_of(source)
    if storage.is_url(folder):
        return location
    return paths.relative(location, folder).replace(os.sep, "/")
