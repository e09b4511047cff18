"""The calls to obstore. Arguments and results can be pickled, so that a helper process can make them for us."""

import base64
import errno
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from h5convert.errors import InvalidArgument, Refused
from h5convert.limits import LIMITS
from h5convert.storage import is_web
from h5convert.storage.base import Entry, Stamp
from h5convert.storage.objects.requests import Call, Cause, ObjectVersion, Reply, RequestFailed, explain
from h5convert.storage.objects.settings import RenewedKeys, Settings, without_empty_variables

PART_BYTES = 8 << 20  # of a multipart upload. S3 takes no less than 5 MiB
PARTS_AT_ONCE = 4  # so an upload holds 32 MiB
_MOST_PARTS = 10_000  # S3's limit
_STORES: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}

# obstore's own retries repeat one part of an upload, or resume a body. The long wait is the connection's job.
_BACKOFF = {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=1), "base": 2}


class _Target(NamedTuple):
    store: Any
    key: str


class Client:
    """Makes requests to one bucket or host through obstore, in this process."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stores: dict[tuple[float, str], Any] = {}  # by timeout and signed URL

    def run(self, call: Call) -> Reply:
        """Make one attempt at a request, and raise RequestFailed if it fails."""
        target = self._target(call.location, call.timeout)
        try:
            reply: Reply = _OPERATIONS[call.operation](target, *call.arguments)
        except ValueError as error:
            if "Could not parse path" not in str(error):
                raise RequestFailed(Cause.REJECTED, "the request could not be made") from None
            raise InvalidArgument(
                f"{call.location}: a name in a bucket cannot hold `//`, `..` or a control character."
            ) from None
        except (BaseError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # a local file's, not a request's
            if odd := re.search(r'Path "(.*?)" contained (empty|illegal)|Error parsing Path "(.*?)"', str(error)):
                raise Refused(
                    f"{call.location}: this cannot be listed, since the key {odd[1] or odd[3]!r} holds `//`, `..` or "
                    "a control character. Rename that object, or name the sources by a prefix without it."
                ) from None
            raise explain(error) from None
        return reply

    def _target(self, location: str, timeout: float) -> _Target:
        key = location[len(self._settings.root) + 1 :]
        signed_url = ""
        if is_web(location):
            key = unquote(key)
            signed_url = self._signed_url(location)
        if (timeout, signed_url) not in self._stores:
            self._stores.setdefault((timeout, signed_url), self._new_store(timeout, signed_url))
        return _Target(self._stores[timeout, signed_url], key)

    def _signed_url(self, location: str) -> str:
        """Return the signed URL that the user gave for this location, or for the nearest folder above it."""
        while location and location not in self._settings.signed_urls:
            location = location.rpartition("/")[0]
        return self._settings.signed_urls.get(location, "")

    def _new_store(self, timeout: float, signed_url: str) -> Any:
        settings = self._settings
        client_options: Any = {
            "allow_http": True,  # only an http:// endpoint makes use of it
            "connect_timeout": timedelta(seconds=timeout / 3),
            "read_timeout": timedelta(seconds=timeout),
            "timeout": timedelta(days=1),  # of a whole request: a slow body is fine as long as it moves
        }
        client_options |= settings.client_options
        quick = {
            "max_retries": LIMITS.quick_retries,
            "retry_timeout": timedelta(seconds=timeout / 2),
            "backoff": _BACKOFF,
        }
        retry_config: Any = settings.retry_config or quick
        if isinstance(settings.credential_provider, RenewedKeys):
            settings.credential_provider()  # inside obstore, its refusal would lose its words
        try:
            if is_web(settings.root):
                return _web_store(settings.root, signed_url, client_options, retry_config)
            with without_empty_variables():
                return _STORES[settings.scheme](
                    settings.bucket,
                    config=settings.config,
                    client_options=client_options,
                    retry_config=retry_config,
                    credential_provider=settings.credential_provider,
                )
        except (BaseError, ValueError, TypeError) as error:
            raise InvalidArgument(f"{settings.root}: {_complaint(error, settings)}") from None


def _web_store(root: str, signed_url: str, client_options: Any, retry_config: Any) -> HTTPStore:
    parts = urlsplit(signed_url)
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        headers = {**client_options.get("default_headers", {}), "Authorization": f"Basic {login}"}
        client_options = client_options | {"default_headers": headers}
    url = f"{root}/?{parts.query}" if parts.query else root  # obstore adds each key to the path, and keeps the query
    return HTTPStore(url, client_options=client_options, retry_config=retry_config)


def _complaint(error: Exception, settings: Settings) -> str:
    """Say what obstore finds wrong with the storage options, without showing their values."""
    if unknown := re.search(r"Configuration key: '(\w+)'", str(error)):
        return f"{unknown[1]!r} is not a storage option of {settings.scheme}://. They have obstore's names."
    text = str(error).partition("\n")[0]
    for value in (*settings.config.values(), *settings.client_options.values()):
        if isinstance(value, str) and value:
            text = text.replace(value, "...")
    return f"the storage options or variables are not valid: {text}."


def _stamp(meta: Any) -> Stamp:
    # Listings and replies must agree, but only listings have fractions of a second, and Azure's lack the quotes.
    seconds = int(meta["last_modified"].timestamp())
    return Stamp(meta["size"], seconds * 10**9, (meta["e_tag"] or "").strip('"'))


def _head(target: _Target) -> Reply:
    return Reply(_stamp(obstore.head(*target)))


def _peek(target: _Target) -> Reply:
    """Get an object's stamp by a GET of one byte. A signed URL allows no HEAD, and only a refused GET says why."""
    try:
        result = obstore.get(*target, options={"range": (0, 1)})
    except BaseError as error:
        if explain(error).cause not in (Cause.PAST_THE_END, Cause.NO_RANGES):
            raise
        return Reply(_stamp(obstore.get(*target).meta))
    stamp = _stamp(result.meta)
    result.bytes()  # a connection is reused only once its reply has been read
    return Reply(stamp)


def _get(target: _Target, span: tuple[int, int] | None) -> Reply:
    result = obstore.get(*target, options={"range": span} if span else None)
    stamp = _stamp(result.meta)
    start, stop = result.range
    body = memoryview(result.bytes())
    if len(body) != stop - start:
        raise RequestFailed(Cause.PASSING, "a short reply")
    return Reply(stamp, body)


def _get_versioned(target: _Target) -> Reply:
    result = obstore.get(*target)
    version = ObjectVersion(result.meta["e_tag"], result.meta["version"], _stamp(result.meta))
    return Reply(version, memoryview(result.bytes()))


def _has_any(target: _Target) -> Reply:
    return Reply(any(obstore.list(target.store, target.key or None, chunk_size=1)))


def _children(target: _Target) -> Reply:
    listing = obstore.list_with_delimiter(target.store, target.key or None)
    folders = _names(target.key, listing["common_prefixes"])
    files = _names(target.key, (meta["path"] for meta in listing["objects"]))
    return Reply([Entry(name, True) for name in folders if name] + [Entry(name, False) for name in files if name])


def _files_below(target: _Target) -> Reply:
    listing = obstore.list(target.store, target.key or None, chunk_size=1000).collect()
    names = _names(target.key, (meta["path"] for meta in listing))
    # Consoles mark a folder with an empty object, which obstore lists under the folder's own name.
    folders = {name[: slash.start()] for name in names for slash in re.finditer("/", name)} | {""}
    found = zip(names, map(_stamp, listing), strict=True)
    return Reply({name: stamp for name, stamp in found if stamp.size or name not in folders})


def _names(folder: str, keys: Iterable[str]) -> list[str]:
    return [key[len(folder) :].removeprefix("/") for key in keys]


def _put(target: _Target, data: bytes) -> Reply:
    obstore.put(*target, data, chunk_size=_part_bytes(len(data)), max_concurrency=PARTS_AT_ONCE)
    return Reply(None)


def _put_if(target: _Target, data: bytes, current: ObjectVersion | None) -> Reply:
    mode: Any = "create"
    if current:
        known = {"e_tag": current.e_tag, "version": current.generation}
        mode = {name: value for name, value in known.items() if value}
    obstore.put(*target, data, mode=mode, use_multipart=False)
    return Reply(None)


def _upload(target: _Target, path: str) -> Reply:
    size = Path(path).stat().st_size
    obstore.put(*target, Path(path), chunk_size=_part_bytes(size), max_concurrency=PARTS_AT_ONCE)
    return Reply(None)


def _part_bytes(size: int) -> int:
    return max(PART_BYTES, -(-size // _MOST_PARTS))


def _copy(origin: _Target, key: str) -> Reply:
    obstore.copy(*origin, key)
    return Reply(None)


def _copy_through_here(origin: _Target, key: str) -> Reply:
    result = obstore.get(*origin)
    size = result.meta["size"]
    writer = obstore.open_writer(origin.store, key, buffer_size=_part_bytes(size), max_concurrency=PARTS_AT_ONCE)
    copied = sum(writer.write(piece) for piece in result.stream(PART_BYTES))
    if copied != size:
        raise OSError(errno.EIO, f"only {copied:,} of {size:,} bytes could be copied", key)
    writer.close()  # the object appears only now
    return Reply(None)


def _delete(root: _Target, keys: list[str]) -> Reply:
    obstore.delete(root.store, keys)
    return Reply(None)


_OPERATIONS: dict[str, Any] = {
    "head": _head,
    "peek": _peek,
    "get": _get,
    "get_versioned": _get_versioned,
    "has_any": _has_any,
    "children": _children,
    "files_below": _files_below,
    "put": _put,
    "put_if": _put_if,
    "upload": _upload,
    "copy": _copy,
    "copy_through_here": _copy_through_here,
    "delete": _delete,
}
