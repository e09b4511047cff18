"""The Storage interface on a bucket or a web server."""

import contextlib
import errno
import os
from collections.abc import Iterable
from typing import Any

from h5convert import storage
from h5convert.common.digests import digest
from h5convert.errors import Refused
from h5convert.limits import LIMITS
from h5convert.storage.base import Entry, Lock, OpenFile, Stamp, Storage
from h5convert.storage.local import LOCAL
from h5convert.storage.machine import private_folder, temporary_folder
from h5convert.storage.objects.connection import Connection
from h5convert.storage.objects.lease import try_lease
from h5convert.storage.objects.requests import Cause, RequestFailed
from h5convert.storage.ranges import RemoteFile


class ObjectFile(OpenFile):
    """One version of an object. Each read is a request."""

    def __init__(self, connection: Connection, location: str, stamp: Stamp) -> None:
        self._connection = connection
        self._location = location
        self._stamp = stamp

    def size(self) -> int:
        return self._stamp.size

    def version(self) -> Stamp:
        return self._stamp

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view(offset, size))

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self.view(offset, target.nbytes)

    def view(self, offset: int, size: int) -> memoryview:
        if not size:
            return memoryview(b"")
        if offset + size > self._stamp.size:
            raise EOFError
        span = None if size == self._stamp.size else (offset, offset + size)  # a whole file needs no Range
        replaced = OSError(errno.ESTALE, "it was replaced or removed while it was being read", self._location)
        try:
            reply = self._connection.call("get", self._location, span, expect=[Cause.ABSENT, Cause.PAST_THE_END])
        except RequestFailed:
            raise replaced from None
        if not _same_content(reply.value, self._stamp):
            raise replaced
        if len(reply.body) != size:
            raise EOFError
        return reply.body

    def will_need(self, offset: int, size: int) -> None:
        pass  # there is nowhere to keep it


def _same_content(one: Stamp, other: Stamp) -> bool:
    if one.version and other.version:
        return one.version == other.version and one.size == other.size
    return one.modified == other.modified and one.size == other.size  # a web server may send no ETag


class ObjectStorage(Storage):
    """One bucket or host. It pickles as its options, and so may carry secrets to a worker."""

    def __init__(self, connection: Connection, options: storage.StorageOptions) -> None:
        self._connection = connection
        self._options = options
        self._root = connection.settings.root
        self._is_web = storage.is_web(self._root)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.of, (self._root, self._options)

    def get_ready(self) -> None:
        self._connection.runner(self._connection.settings)

    def buffered(self, file: OpenFile) -> OpenFile:
        return RemoteFile(file, "", None)

    def quote(self, name: str) -> str:
        return name.replace("%", "%25") if self._is_web else name

    def stamp(self, location: str) -> Stamp | None:
        if location == self._root:
            return None
        # The refusal of a HEAD has no body, so it cannot tell an absent object from an absent bucket.
        operation = "head" if self._connection.bucket_exists and not self._is_web else "peek"
        try:
            stamp: Stamp = self._connection.call(operation, location).value
        except FileNotFoundError:
            return None
        return stamp

    def is_folder(self, location: str) -> bool:
        return not self._is_web and bool(self._list("has_any", location, False))

    def children(self, folder: str) -> list[Entry]:
        return list(self._list("children", folder, []))

    def files_below(self, folder: str) -> dict[str, Stamp]:
        return dict(self._list("files_below", folder, {}))

    def _list(self, operation: str, folder: str, nothing: object) -> Any:
        if self._is_web:
            raise Refused(f"{folder}: a web server cannot be listed. Give the URL of each file, or a bucket's URL.")
        try:
            return self._connection.call(operation, folder.rstrip("/")).value
        except FileNotFoundError:
            return nothing

    def open(self, location: str, expected: Stamp | None = None) -> ObjectFile:
        stamp = expected or self.stamp(location)
        if stamp is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", location)
        return ObjectFile(self._connection, location, stamp)

    def read(self, location: str) -> bytes:
        return bytes(self._connection.call("get", location, None).body)

    def put(self, location: str, data: bytes, durable: bool = True) -> None:
        self._writer(location).call("put", location, data)

    def move_in(self, path: str, location: str) -> None:
        self._writer(location).call("upload", location, path)
        os.unlink(path)

    def move(self, origin: str, target: str) -> None:
        self.copy(origin, target)
        self.delete([origin])

    def copy(self, origin: str, target: str) -> None:
        try:
            self._writer(target).call("copy", origin, self._key(target), expect=[Cause.REJECTED])
        except RequestFailed:  # S3 copies at most 5 GB in one request, and obstore cannot copy in parts
            self._connection.call("copy_through_here", origin, self._key(target))

    def delete(self, locations: Iterable[str]) -> None:
        locations = list(locations)
        for start in range(0, len(locations), LIMITS.deleted_at_once):
            some = locations[start : start + LIMITS.deleted_at_once]
            try:
                self._delete(some)
            except FileNotFoundError:  # unlike S3, the other clouds stop at an absent object
                for location in some:
                    with contextlib.suppress(FileNotFoundError):
                        self._delete([location])

    def _delete(self, locations: list[str]) -> None:
        self._writer(locations[0]).call("delete", locations[0], [self._key(location) for location in locations])

    def try_lock(self, location: str) -> Lock | None:
        return try_lease(self._writer(location), location)

    def temporary_folder(self, folder: str) -> str:
        """Return a folder that is the same for each run on this machine, so that one clears what a killed one left."""
        name = digest(f"{self._connection.settings.endpoint} {folder}")[:16]
        path = os.path.join(private_folder(temporary_folder()), f"uploads-{name}")
        os.makedirs(path, exist_ok=True)
        return path

    def clear_temporary_folder(self, folder: str) -> None:
        path = self.temporary_folder(folder)
        LOCAL.delete(os.path.join(path, name) for name in LOCAL.files_below(path))
        LOCAL.remove_if_empty(path)

    def _key(self, location: str) -> str:
        if not location.startswith(self._root + "/"):
            raise ValueError(f"{location} is not in {self._root}")
        return location[len(self._root) + 1 :]

    def _writer(self, location: str) -> Connection:
        if self._is_web:
            raise Refused(
                f"{location}: a web address can only be read. Write to a folder, or to s3://, gs:// or az://."
            )
        return self._connection
