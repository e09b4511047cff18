"""The only code that touches files or buckets. `storage.of(location)` gives the back end of a path or a URL."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from h5convert.common.shared_state import while_any_is_inside
from h5convert.errors import InvalidArgument
from h5convert.storage import paths
from h5convert.storage.base import OpenFile, Stamp, Storage
from h5convert.storage.local import LOCAL

StorageOptions = Mapping[str, Any]

# The module of each scheme's back end, which has `connect(location, options) -> Storage`. It loads on first use.
BACK_ENDS: dict[str, str] = {
    "s3": "h5convert.storage.objects",
    "gs": "h5convert.storage.objects",
    "az": "h5convert.storage.objects",
    "http": "h5convert.storage.objects",
    "https": "h5convert.storage.objects",
}

# The option that holds the secret parts of web addresses: for each location, the URL as it was typed.
SIGNED_URLS = "signed_urls"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/?#]*)")  # two letters at least, so C:// is a drive
_SIGNATURE = re.compile(r"[?&](sig|[\w-]*signature)=", re.IGNORECASE)
_registered: dict[str, StorageOptions] = {}  # by bucket
_forking_process = 0


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_web(location: str) -> bool:
    """Return whether this is a web address. Those cannot be listed or written, and their names are percent-encoded."""
    return location.startswith(("http://", "https://"))


def location_of(given: str | os.PathLike[str]) -> str:
    """Turn what a user typed into a location: an absolute path, or a URL that a back end serves.

    A location is safe to print and to store, since the query and the password of a web address are kept aside.
    """
    text = os.fspath(given)
    _refuse_collapsed_url(text)
    match = _URL.match(text)
    if not match:
        return paths.absolute(os.path.expanduser(text))
    scheme = match[1].lower()
    if scheme == "file":
        return paths.absolute(unquote(text[match.end() :]))
    if scheme not in BACK_ENDS:
        known = ", ".join(f"{each}://" for each in (*BACK_ENDS, "file"))
        raise InvalidArgument(f"{scheme}:// is not a kind of storage that h5convert knows. Use a path, or {known}.")
    if not match[2]:
        raise InvalidArgument(f"{scheme}:// must be followed by the name of a bucket or a host.")
    url = scheme + text[len(scheme) :]
    if is_web(url):
        return _keep_secrets_aside(url)
    if "@" in match[2] or _SIGNATURE.search(url):
        raise InvalidArgument(
            f"A {scheme}:// URL holds only a bucket and a name. Give credentials as variables or storage options, "
            "or give a signed URL as https://."
        )
    return url.rstrip("/")


def without_secrets(text: str) -> str:
    """Return a web address without its query and password. Any other text is returned as it is."""
    match = _URL.match(text)
    if not match or not is_web(text.lower()):
        return text
    host = match[2].rpartition("@")[2]
    path = text[match.end() :].partition("?")[0]
    return f"{match[1]}://{host}{path}"


def _keep_secrets_aside(url: str) -> str:
    plain = without_secrets(url)
    location = plain.rstrip("/")
    if plain != url:
        bucket = _bucket_of(location)
        _registered[bucket] = _with_signed_urls(bucket, _registered.get(bucket, {}), {location: url})
    return location


def _refuse_collapsed_url(text: str) -> None:
    """Refuse s3:/bucket, which is what pathlib makes of s3://bucket. It would be a local folder named `s3:`."""
    scheme, colon, rest = text.partition(":/")
    if colon and not rest.startswith("/") and scheme.lower() in BACK_ENDS:
        raise InvalidArgument(
            f"{scheme}:/...: a URL needs two slashes, and pathlib drops one. Give {scheme}://... as a str."
        )


def _bucket_of(url: str) -> str:
    return "/".join(url.split("/")[:3])


def _with_signed_urls(bucket: str, options: StorageOptions, newer: Mapping[str, str]) -> StorageOptions:
    """Return storage options with the signed URLs added that have been seen for their host."""
    known = _registered.get(bucket, {}).get(SIGNED_URLS, {})
    signed = {**known, **options.get(SIGNED_URLS, {}), **newer}
    return {**options, SIGNED_URLS: signed} if signed else dict(options)


def of(location: str, options: StorageOptions | None = None) -> Storage:
    """Return the back end that holds a location. Without `options`, those registered for its bucket apply."""
    match = _URL.match(location)
    if not match:
        return LOCAL
    bucket = match[0]
    connect: Callable[[str, StorageOptions], Storage] = import_module(BACK_ENDS[match[1]]).connect
    if options is None:
        return connect(location, _registered.get(bucket, {}))
    return connect(location, _with_signed_urls(bucket, options, {}))


def register(location: str, options: StorageOptions | None) -> None:
    """Have all code in this process reach a location's bucket with these options.

    A source names other files, and those name more, so a conversion passes locations around rather than back ends.
    """
    if is_url(location):
        bucket = _bucket_of(location_of(location))
        _registered[bucket] = _with_signed_urls(bucket, options or {}, {})


@while_any_is_inside
@contextlib.contextmanager
def forgetting_options() -> Iterator[None]:
    """Forget on leaving the storage options that were registered inside, so that no later call gets their keys."""
    before = dict(_registered)
    try:
        yield
    finally:
        for bucket in _registered.keys() - before.keys():
            del _registered[bucket]
        _registered.update(before)


def registered() -> dict[str, StorageOptions]:
    """Return the registered storage options by bucket, for a worker to `register` in turn. They may hold secrets."""
    return dict(_registered)


def expect_forks() -> None:
    """Say that this process will fork workers that move much data, and moves little itself.

    If it has not used a bucket yet, it then leaves its own requests to a helper, so that the workers need none.
    """
    global _forking_process
    _forking_process = os.getpid()


def expects_forks() -> bool:
    return _forking_process == os.getpid()


def stamp(location: str) -> Stamp | None:
    return of(location).stamp(location)


def open_file(location: str, expected: Stamp | None = None) -> OpenFile:
    return of(location).open(location, expected)


def stamps_of(locations: Iterable[str]) -> dict[str, Stamp | None]:
    """Return the stamp of each file, or None for one that is absent."""
    locations = list(locations)
    slowest = of(next(filter(is_url, locations), ""))
    return dict(zip(locations, slowest.map(stamp, locations), strict=True))


def joined(folder: str, name: str) -> str:
    """Return the location of a name that is relative to a folder. An absolute name or a URL stays as it is."""
    if is_url(name) or os.path.isabs(name):
        return name
    return f"{folder.rstrip('/')}/{name}" if is_url(folder) else os.path.normpath(os.path.join(folder, name))


def local_folder(given: str | os.PathLike[str], option: str) -> str:
    """Return what a user typed as an absolute path, and refuse a URL."""
    folder = location_of(given)
    if is_url(folder):
        raise InvalidArgument(f"{option}={folder!r}: the {option} must be a folder on a local disk.")
    return folder


def writable_location(typed: str) -> str:
    """Return the location of an output that a user typed, and refuse a web address."""
    location = location_of(typed)
    if is_web(location):
        raise InvalidArgument(
            f"{location}: a web server can only be read. Give -o a folder, or a bucket such as s3://NAME."
        )
    return location


def local_ones(locations: Iterable[str]) -> list[str]:
    """Return those of these locations that are paths on this machine."""
    return [location for location in locations if not is_url(location)]


def as_recorded(typed: str) -> str:
    """Return what a user typed, in a form that is safe to print and to store. A path keeps its spelling."""
    return location_of(typed) if is_url(typed) else typed


def absolute(typed: str) -> str:
    """Return a path or a glob as an absolute one. A URL stays as it is."""
    return typed if is_url(typed) else paths.absolute(typed)


def from_working_folder(typed: str, start: str) -> str:
    """Rewrite a path or a glob that is relative to `start` for the working directory. A URL stays as it is."""
    return typed if is_url(typed) else paths.from_working_folder(typed, start)


def relative(location: str, start: str) -> str:
    """Return a location as seen from a folder, with `/` between its levels. If no way leads there, it stays whole."""
    if is_url(location) or is_url(start):
        return location.removeprefix(start) if start.endswith("/") else location
    return paths.relative(location, start).replace(os.sep, "/") if start else location


def moved_along(location: str, old_folder: str, new_folder: str) -> str:
    """Return where a file would be if it had moved together with a folder. Nothing moves in or out of a bucket."""
    if any(map(is_url, (location, old_folder, new_folder))):
        return location
    return os.path.normpath(os.path.join(new_folder, paths.relative(location, old_folder)))


def real(location: str) -> str:
    """Return a path with its symbolic links resolved. A URL stays as it is."""
    return location if is_url(location) else os.path.realpath(location)


def parse_options(pairs: Sequence[str]) -> dict[str, str]:
    """Parse KEY=VALUE texts into storage options. A faulty one is not quoted in the error, since it may be a secret."""
    options = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise InvalidArgument("--storage-option takes KEY=VALUE, such as region=eu-west-1.")
        options[key] = value
    return options
