"""An output folder, and the hidden folder inside it: the mark that it is ours, the lock, the record and staging."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from h5convert import storage as storages
from h5convert.common.words import some
from h5convert.errors import Damaged, Refused
from h5convert.events import Listener
from h5convert.format.names import MANIFEST, RECORD, WORK
from h5convert.output.staging import Staging
from h5convert.storage.base import Lock, Stamp, Storage

_HARMLESS = {"lost+found", ".DS_Store"}  # a folder that holds only these counts as empty
WAIT_SECONDS = 0.25  # between two tries for the lock


class Workspace(NamedTuple):
    out: str  # a location

    @property
    def storage(self) -> Storage:
        return storages.of(self.out)

    def location(self, name: str) -> str:
        return os.path.join(self.out, name)

    @property
    def manifest(self) -> str:
        return self.location(MANIFEST)

    @property
    def work(self) -> str:
        return self.location(WORK)

    @property
    def record(self) -> str:
        return self.location(RECORD)

    @property
    def journal(self) -> str:
        return os.path.join(self.work, "commit.json")

    @property
    def lock(self) -> str:
        return os.path.join(self.work, "lock")

    @property
    def staging(self) -> Staging:
        return Staging(os.path.join(self.work, "staged"))

    def exists(self, location: str) -> bool:
        return self.storage.stamp(location) is not None

    def stamps(self, names: Collection[str]) -> dict[str, Stamp | None]:
        """Of these files of the output. A bucket gives them all in one listing."""
        storage = self.storage
        if storage.is_local or not names:
            return {name: storage.stamp(self.location(name)) for name in names}
        listed = storage.files_below(self.out)
        return {name: listed.get(name) for name in names}


def refuse_foreign_folder(workspace: Workspace) -> None:
    """We write only into a folder that is absent, empty, or ours."""
    storage, out = workspace.storage, workspace.out
    names = sorted({entry.name for entry in storage.children(out)} - _HARMLESS)
    if WORK in names and storage.is_folder(workspace.work):
        return
    if not names:
        if storage.is_taken(out) and not storage.is_folder(out):
            raise Refused(f"{out}: this is not a folder. Give another -o.")
        return
    from h5convert.format import manifest

    try:
        manifest.load(out)  # a copy may have left the hidden folder behind
    except Damaged:
        raise Refused(
            f"{out}: this folder is not empty ({some(names, 3)}), and h5convert did not write it. "
            "Give another -o, or empty it yourself: not even --force will."
        ) from None


@contextlib.contextmanager
def locked(workspace: Workspace, wait: bool, listener: Listener) -> Iterator[Lock]:
    """Mark the folder as ours, and keep other conversions out. One that fails with nothing to show leaves no trace."""
    created = _absent_folders(workspace)
    lock = _acquire(workspace, wait, listener)
    try:
        if not lock.enforced:
            listener.warn(f"{workspace.out}: this file system has no locks. Run one conversion into it at a time.")
        yield lock
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_if_unused(workspace, created)
        raise
    finally:
        lock.release()


def _absent_folders(workspace: Workspace) -> list[str]:
    """The hidden folder and those above it, as far as we shall have to create them."""
    absent = []
    folder = workspace.work
    while workspace.storage.is_local and not workspace.exists(folder):
        absent.append(folder)
        folder = os.path.dirname(folder)
    return absent


def _acquire(workspace: Workspace, wait: bool, listener: Listener) -> Lock:
    lock = _try_lock(workspace)
    if lock is None:
        busy = f"{workspace.out}: another conversion is running in this folder, and has locked it"
        if not wait:
            raise Refused(f"{busy}. Wait for it, or add --wait.")
        listener.note(f"{busy}; waiting for it")
    while lock is None:
        time.sleep(WAIT_SECONDS)
        lock = _try_lock(workspace)
    return lock


def _try_lock(workspace: Workspace) -> Lock | None:
    try:
        workspace.storage.make_folder(workspace.staging.folder)
        return workspace.storage.try_lock(workspace.lock)
    except FileNotFoundError:  # a conversion that gave up is removing the folder
        return None
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise Refused(f"{workspace.out}: the output cannot be written: {error.strerror}. Give another -o.") from None


def _remove_if_unused(workspace: Workspace, created: list[str]) -> None:
    if not created or workspace.exists(workspace.journal) or workspace.exists(workspace.record):
        return
    if workspace.staging.has_finished_work():
        return
    workspace.staging.clear()
    workspace.storage.delete([workspace.lock])
    for folder in created:
        workspace.storage.remove_if_empty(folder)
