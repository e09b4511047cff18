"""The hidden folder inside an output: the mark that it is ours, the lock, and finished shards that await the commit."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from h5convert.common.words import some
from h5convert.errors import Damaged, Refused
from h5convert.events import Listener
from h5convert.format.names import MANIFEST, WORK
from h5convert.storage.local import BINARY, try_lock

_locks: set[int] = set()


def _leave_locks() -> None:
    """A forked child would keep a lock alive after its parent's death."""
    while _locks:
        os.close(_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_locks)


class Staging(NamedTuple):
    """Finished shards, named by their keys. A receipt is written after its files are synced."""

    folder: str

    def path(self, key: str, part: str) -> str:
        return os.path.join(self.folder, f"{key}.{part}")

    def temporary(self) -> str:
        return os.path.join(self.folder, f"{os.urandom(12).hex()}.tmp")

    def write(self, data: bytes, sync: bool = True) -> str:
        """A new temporary file."""
        with open(path := self.temporary(), "xb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        return path

    def write_receipt(self, key: str, receipt: str) -> None:
        os.replace(self.write(receipt.encode(), sync=False), self.path(key, "receipt"))

    def receipts(self) -> dict[str, Any]:
        """Those whose files are all there."""
        found = {}
        for name in self._names():
            key, _, kind = name.partition(".")
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if kind == "receipt":
                    with open(self.path(key, kind), "rb") as file:
                        receipt = json.load(file)
                    files = receipt["files"].items()
                    if all(os.path.getsize(self.path(key, part)) == record["bytes"] for part, record in files):
                        found[key] = receipt
        return found

    def clear(self, keep: Any = ()) -> None:
        """Delete all but the shards with these keys."""
        for name in self._names():
            if name.partition(".")[0] not in keep:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.folder, name))

    def _names(self) -> list[str]:
        return os.listdir(self.folder) if os.path.isdir(self.folder) else []


class Workspace:
    def __init__(self, out: str) -> None:
        self.out = os.path.abspath(out)
        self.work = os.path.join(self.out, WORK)
        self.manifest = os.path.join(self.out, MANIFEST)
        self.record = os.path.join(self.work, "build.json")
        self.journal = os.path.join(self.work, "commit.json")
        self.lock = os.path.join(self.work, "lock")
        self.staging = Staging(os.path.join(self.work, "staged"))

    def check_ours(self) -> None:
        if os.path.isdir(self.work) or not os.path.lexists(self.out):
            return
        if not os.path.isdir(self.out):
            raise Refused(f"{self.out}: this is not a folder. Give another -o.")
        if names := sorted(set(os.listdir(self.out)) - {"lost+found", ".DS_Store"}):
            from h5convert.format import manifest

            try:
                manifest.load(self.out)  # a copy may have left the hidden folder behind
            except Damaged:
                raise Refused(
                    f"{self.out}: this folder is not empty ({some(names, 3)}), and h5convert did not write it. "
                    "Give another -o, or empty it yourself: not even --force will."
                ) from None

    @contextlib.contextmanager
    def locked(self, listener: Listener) -> Iterator[None]:
        """Mark the folder as ours, and keep other conversions out. A run that stages nothing leaves no trace."""
        created, folder = [], self.work
        while not os.path.exists(folder):
            created.append(folder)
            folder = os.path.dirname(folder)
        try:
            os.makedirs(self.staging.folder, exist_ok=True)
            fd = os.open(self.lock, os.O_RDWR | os.O_CREAT | BINARY, 0o666)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise Refused(f"{self.out}: the output cannot be written: {error.strerror}. Give another -o.") from None
        _locks.add(fd)
        try:
            self._lock(fd, listener)
            try:
                yield
            except BaseException:
                if created and not os.path.exists(self.journal) and not os.path.exists(self.record):
                    self._undo(created)
                raise
        finally:
            _locks.discard(fd)
            os.close(fd)

    def _lock(self, fd: int, listener: Listener) -> None:
        try:
            if try_lock(fd) and os.path.exists(self.lock) and os.path.samestat(os.fstat(fd), os.stat(self.lock)):
                return
        except OSError:
            listener.warn(f"{self.out}: this file system has no locks. Run one conversion into it at a time.")
            return
        raise Refused(f"{self.out}: another conversion is running in this folder, and has locked it. Wait for it.")

    def _undo(self, created: list[str]) -> None:
        with contextlib.suppress(OSError):
            if not self.staging.receipts():
                shutil.rmtree(self.work)
                for folder in created[1:]:
                    os.rmdir(folder)
