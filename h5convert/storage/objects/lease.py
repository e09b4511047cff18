"""A lock in a bucket: an object that is made by a conditional write, and rewritten as long as its holder lives."""

import contextlib
import errno
import json
import os
import threading

from h5convert.errors import H5ConvertError
from h5convert.limits import LIMITS
from h5convert.storage.base import Lock
from h5convert.storage.machine import ProcessName, has_ended, this_process
from h5convert.storage.objects.connection import Connection
from h5convert.storage.objects.requests import Cause, ObjectVersion, RequestFailed


class _LeaseObject:
    """The object in the bucket that stands for a lease, as one claimant reads and writes it."""

    def __init__(self, connection: Connection, location: str) -> None:
        self._connection = connection
        self.location = location
        self.token = os.urandom(12).hex()

    def read(self, patient: bool = True) -> tuple[dict[str, object], ObjectVersion | None]:
        try:
            reply = self._connection.call("get_versioned", self.location, patient=patient)
        except FileNotFoundError:
            return {}, None
        try:
            return dict(json.loads(bytes(reply.body))), reply.value
        except (ValueError, TypeError):  # such as the empty lock file of a folder that was copied here
            return {}, reply.value

    def write(self, current: ObjectVersion | None) -> bool:
        """Claim the lease if its object is still at the version `current`, and return whether it is ours now."""
        # Each write differs, so that the ETag does.
        content = {"token": self.token, "process": this_process(), "renewal": os.urandom(6).hex()}
        try:
            data = json.dumps(content).encode()
            self._connection.call("put_if", self.location, data, current, expect=[Cause.CONFLICT, Cause.ABSENT])
        except RequestFailed:  # a retry after a lost reply conflicts with its own first attempt
            return self.read()[0].get("token") == self.token
        return True

    def age(self, version: ObjectVersion) -> float:
        """Return the seconds since a version was written, by the server's clock. Those of two machines may differ."""
        clock = f"{self.location}.clock"
        self._connection.call("put", clock, b"")
        try:
            now = self._connection.call("head", clock).value
        except FileNotFoundError:  # another claimant is at it
            return 0
        self.remove(clock)
        return float(now.modified - version.stamp.modified) / 1e9

    def remove(self, location: str, patient: bool = True) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._connection.call("delete", location, [location.split("/", 3)[3]], patient=patient)


def try_lease(connection: Connection, location: str) -> "Lease | None":
    """Take the lease at a location, or return None if another writer holds it."""
    record = _LeaseObject(connection, location)
    content, version = record.read()
    if content and version and not _holder_has_ended(content) and record.age(version) <= LIMITS.lease_lifetime:
        return None
    if not record.write(version):
        return None
    lease = Lease(record)
    threading.Thread(target=lease.keep, name="h5convert-lease", daemon=True).start()
    return lease


def _holder_has_ended(content: dict[str, object]) -> bool:
    process = content.get("process")
    if not isinstance(process, list) or len(process) != len(ProcessName._fields):
        return False
    return has_ended(ProcessName(*process))


class Lease(Lock):
    """A lease that this process holds. A thread renews it until it is released."""

    def __init__(self, record: _LeaseObject) -> None:
        self._record = record
        self._pid = os.getpid()
        self._released = threading.Event()
        self._renewing = threading.Lock()
        self._lost = False

    def keep(self) -> None:
        while not self._released.wait(LIMITS.lease_renewal) and not self._lost:
            with contextlib.suppress(OSError, H5ConvertError):  # `check` tells the holder
                self.check()

    def check(self) -> None:
        """Renew the lease, so that it lasts for a whole lifetime from now, or raise OSError if it has been lost."""
        with self._renewing:
            if not self._lost and not self._released.is_set():
                self._lost = not self._renew()
        if self._lost or self._released.is_set():
            raise OSError(errno.ENOLCK, "the lease was lost to another writer", self._record.location)

    def _renew(self) -> bool:
        # Read first: MinIO lets a conditional write revive a lease that another writer has taken and given up.
        content, version = self._record.read()
        return content.get("token") == self._record.token and self._record.write(version)

    def release(self) -> None:
        if self._released.is_set() or os.getpid() != self._pid:
            return
        self._released.set()
        # If the network is down, the lease ends by itself.
        if self._renewing.acquire(timeout=LIMITS.lease_renewal):
            with contextlib.suppress(OSError, H5ConvertError):
                if self._record.read(patient=False)[0].get("token") == self._record.token:
                    self._record.remove(self._record.location, patient=False)
            self._renewing.release()
