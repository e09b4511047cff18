"""The only code that touches files or buckets. `storage.of(location)` gives the back end of a path or a URL."""

import os
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from h5convert.errors import InvalidArgument
from h5convert.storage.base import OpenFile, Stamp, Storage
from h5convert.storage.local import LOCAL

StorageOptions = Mapping[str, Any]

# The module of each scheme's back end, which has `connect(location, options) -> Storage`. It loads on first use.
BACK_ENDS: dict[str, str] = {}

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/?#]*)")  # two letters at least, so C:// is a drive
_registered: dict[str, StorageOptions] = {}  # by bucket


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def location_of(given: str | os.PathLike[str]) -> str:
    """What a user typed, as an absolute path or as a URL that a back end serves."""
    text = os.fspath(given)
    _refuse_collapsed_url(text)
    match = _URL.match(text)
    if not match:
        return os.path.abspath(os.path.expanduser(text))
    scheme = match[1].lower()
    if scheme == "file":
        return os.path.abspath(unquote(text[match.end() :]))
    if scheme not in BACK_ENDS:
        known = ", ".join(f"{each}://" for each in (*BACK_ENDS, "file"))
        raise InvalidArgument(f"{scheme}:// is not a kind of storage that h5convert knows. Use a path, or {known}.")
    return scheme + text[len(scheme) :].rstrip("/")


def _refuse_collapsed_url(text: str) -> None:
    """pathlib turns s3://bucket into s3:/bucket, which would be a local folder named `s3:`."""
    scheme, colon, rest = text.partition(":/")
    if colon and not rest.startswith("/") and scheme.lower() in ("s3", "gs", "az", "http", "https"):
        raise InvalidArgument(f"{text}: a URL needs two slashes, and pathlib drops one. Give {scheme}://... as a str.")


def of(location: str, options: StorageOptions | None = None) -> Storage:
    """The back end that holds a location. Without `options`, those registered for its bucket apply."""
    match = _URL.match(location)
    if not match:
        return LOCAL
    connect: Callable[[str, StorageOptions], Storage] = import_module(BACK_ENDS[match[1]]).connect
    return connect(location, _registered.get(match[0], {}) if options is None else options)


def register(location: str, options: StorageOptions | None) -> None:
    """Have all code in this process reach a location's bucket with these options.

    A source names other files, and those name more, so a conversion passes locations around rather than back ends.
    """
    if match := _URL.match(location):
        _registered[match[0]] = dict(options or {})


def registered() -> dict[str, StorageOptions]:
    """What a worker has to `register` in turn."""
    return dict(_registered)


def stamp(location: str) -> Stamp | None:
    return of(location).stamp(location)


def open_file(location: str, expected: Stamp | None = None) -> OpenFile:
    return of(location).open(location, expected)
