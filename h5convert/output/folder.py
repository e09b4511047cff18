"""Output: the folder or the prefix that a conversion writes. It owns the lock, the record, staging and the commit.

The hidden folder `.h5convert` marks it as ours, and holds those. At every moment, readers see the old whole output,
the new whole output, or no manifest.
"""

import contextlib
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from h5convert import storage as storages
from h5convert.common.words import format_size, some
from h5convert.errors import Damaged, Failed, Refused
from h5convert.events import Listener
from h5convert.format.names import MANIFEST, RECORD, ZARR_METADATA, is_inside
from h5convert.output.record import Record
from h5convert.output.staging import Receipt, Staging, files_of
from h5convert.storage.base import Lock, Stamp, Storage
from h5convert.storage.content import digest_file
from h5convert.storage.search import WORK

_HARMLESS = {"lost+found", ".DS_Store"}  # a folder that holds only these counts as empty
_WAIT_SECONDS = 0.25  # between two tries for the lock
_BEST_RATIO = 100  # no codec is trusted to shrink data by more than this
_CLAIMS = "claims"  # the staged list of the files that are being written straight to their places


class Move(NamedTuple):
    """A file that a commit moves from the staging folder to its place."""

    staged: str  # a name in the staging folder
    name: str  # below the output


@dataclass
class Journal:
    """Everything that a commit will do.

    Once the journal is written, the commit will happen, if need be in a later run.
    """

    remove: list[str]
    move: list[Move]


class Output:
    """The output at a location. Workers get a copy of this object, through which they stage their shards."""

    def __init__(self, out: str) -> None:
        self.out = out
        self.manifest = self.location(MANIFEST)
        self.work = self.location(WORK)
        self.record = self.location(RECORD)
        self.journal = os.path.join(self.work, "commit.json")
        self.staging = Staging(os.path.join(self.work, "staged"))
        self._lock_file = os.path.join(self.work, "lock")
        self._lock: Lock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Output, (self.out,)

    @property
    def storage(self) -> Storage:
        return storages.of(self.out)

    def location(self, name: str) -> str:
        """Return the location of a file of the output."""
        return os.path.join(self.out, name)

    def exists(self, location: str) -> bool:
        return self.storage.stamp(location) is not None

    def stamps(self, names: Collection[str]) -> dict[str, Stamp | None]:
        """Return the stamps of these files of the output. A bucket gives them all in one listing."""
        found = self.storage.stamps_below(self.out, list(map(self.location, names))) if names else []
        return dict(zip(names, found, strict=True))

    def load_record(self) -> Record | None:
        """Return what the output was built from, or None if that record is absent or damaged."""
        try:
            return Record.loads(self.storage.read(self.record))
        except (FileNotFoundError, NotADirectoryError):
            return None

    # Before anything is written

    def refuse_if_foreign(self) -> None:
        """Refuse to write into a folder unless it is absent, empty, or an output of h5convert."""
        storage, out = self.storage, self.out
        names = sorted({entry.name for entry in storage.children(out)} - _HARMLESS)
        if WORK in names and storage.is_folder(self.work):
            return
        if not names:
            if storage.is_taken(out) and not storage.is_folder(out):
                raise Refused(f"{out}: this is not a folder. Give another -o.")
            return
        from h5convert.format import manifest  # it imports numpy, which a run with nothing to do must not

        try:
            manifest.load(out)  # a copy may have left the hidden folder behind
        except Damaged:
            raise Refused(
                f"{out}: this folder is not empty ({some(names, 3)}), and h5convert did not write it. "
                "Give another -o, or empty it yourself. --force does not empty it."
            ) from None

    def check_space(self, nbytes: int, largest: str, compresses: bool, scratch: int = 0) -> list[str]:
        """Refuse a conversion that cannot fit on the disk, and return a warning if that depends on compression.

        `largest` names the largest dataset. `scratch` counts the temporary files that stay until the end.
        """
        free = self.storage.free_space(self.out)
        if free is None or nbytes + scratch <= free:
            return []
        also = f" and {format_size(scratch)} of scratch files" if scratch else ""
        facts = f"{format_size(nbytes)}{also} are to be written, most for {largest}, and {format_size(free)} are free"
        if compresses and nbytes <= (free - scratch) * _BEST_RATIO:
            return [f"{self.out}: the disk may fill up: before compression {facts}"]
        raise Refused(
            f"{self.out}: not enough disk space: {facts}. Free some, give another -o, or select less with -f."
        )

    def refuse_to_overwrite(self, incoming: Mapping[str, str | None], owned: Collection[str]) -> None:
        """Refuse if a file that we do not own lies where a new one goes, unless it already has the same bytes."""
        new = [name for name in incoming if name not in owned and name != MANIFEST and not name.startswith(WORK + "/")]
        for name, stamp in self.stamps(new).items():
            location, origin = self.location(name), incoming[name]
            if stamp and self.storage.is_file(location):
                obstacles = [] if origin and digest_file(location) == digest_file(origin) else [name]
            else:
                obstacles = self.storage.obstacles(self.out, name)
            for obstacle in obstacles:
                if obstacle not in owned:
                    raise Refused(
                        f"{self.location(obstacle)}: h5convert has no record of this file, and needs its place. "
                        "Move it away."
                    )

    def restrict_folders(self, inputs: Iterable[str]) -> bool:
        """Deny access to the output's folder to anyone who may not read every input. Return whether any was denied."""
        return self.storage.restrict([self.out, self.work], self.work, dict.fromkeys(inputs))

    def restrict_files(self, inputs: Collection[str]) -> None:
        """Close each file of the output as well, so that a copy of one is just as private."""
        if self.restrict_folders(inputs) and (record := self.load_record()):
            files = [*map(self.location, record.files), *self._folders(record.files)]
            self.storage.restrict([*files, self.record, self._lock_file, self.staging.folder], self.work, inputs)

    # The lock

    @contextlib.contextmanager
    def locked(self, wait: bool, listener: Listener) -> Iterator[None]:
        """Mark the folder as ours, and keep other conversions out.

        A first conversion that fails early leaves no trace.
        """
        created = self.storage.absent_folders(self.work)
        self._lock = lock = self._acquire(wait, listener)
        try:
            if not lock.enforced:
                listener.warn(f"{self.out}: this file system has no locks. Run one conversion into it at a time.")
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._remove_if_unused(created)
            raise
        finally:
            self._lock = None
            lock.release()

    def _check_lock(self) -> None:
        assert self._lock
        self._lock.check()

    def _acquire(self, wait: bool, listener: Listener) -> Lock:
        lock = self._try_lock()
        if lock is None:
            busy = f"{self.out}: another conversion is running in this folder, and has locked it"
            if not wait:
                raise Refused(f"{busy}. Wait for it, or add --wait.")
            listener.note(f"{busy}; waiting for it")
        while lock is None:
            time.sleep(_WAIT_SECONDS)
            lock = self._try_lock()
        return lock

    def _try_lock(self) -> Lock | None:
        try:
            self.storage.make_folder(self.staging.folder)
            return self.storage.try_lock(self._lock_file)
        except FileNotFoundError:  # a conversion that gave up is removing the folder
            return None
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise Refused(f"{self.out}: the output cannot be written: {error.strerror}. Give another -o.") from None

    def _remove_if_unused(self, created: list[str]) -> None:
        if not created or self.exists(self.journal) or self.exists(self.record):
            return
        if self.staging.has_finished_work():
            return
        self.staging.clear()
        self.storage.delete([self._lock_file])
        for folder in created:
            self.storage.remove_if_empty(folder)

    def tidy(self, record: Record, record_stamp: Stamp | None) -> None:
        """Save a new record, and delete what an abandoned conversion has staged.

        Do nothing if another conversion is at work.
        """
        self.storage.make_folder(self.staging.folder)
        lock = self.storage.try_lock(self._lock_file)
        if lock is None:
            return
        try:
            if self.storage.stamp(self.record) == record_stamp and not self.exists(self.journal):
                self.staging.clear()
                self.storage.move(self.staging.write(record.dumps()), self.record)
        finally:
            lock.release()

    # Staging

    def start_writing(self, places: Mapping[str, dict[str, str]], keep: Collection[str]) -> "Destination":
        """Delete what is staged, except under the keys in `keep`, and decide where new shards go.

        `places` has the final names of each new shard's files, by its key. In a bucket a move is a copy, and a first
        conversion has no old output to protect, so it writes straight to those. It puts their names down beforehand:
        a later run then knows such files for ours, whenever this one is killed.
        """
        self.staging.clear(keep={_CLAIMS, *keep})
        if self.storage.renames or self.exists(self.record) or self.exists(self.manifest) or not places:
            return Destination(self, {}, None)
        names = [name for files in places.values() for name in files.values()]
        claimed = self.claimed_names()
        self.refuse_to_overwrite(dict.fromkeys(names), claimed)
        self.storage.put(os.path.join(self.staging.folder, _CLAIMS), json.dumps(sorted(claimed.union(names))).encode())
        return Destination(self, places, self.staging.write(b""))

    def claimed_names(self) -> set[str]:
        """Return the files that an unfinished conversion has written straight to their places, or was about to."""
        try:
            return set(filter(is_inside, json.loads(self.storage.read(os.path.join(self.staging.folder, _CLAIMS)))))
        except (FileNotFoundError, ValueError):
            return set()

    # The commit

    def commit(self, incoming: Mapping[str, str], obsolete: Collection[str], owned: Collection[str]) -> None:
        """Replace the old output by the new one, in a way that a later run can finish if this one is killed.

        `incoming` maps each new name to the finished file that it will be. Only the files in `owned` may be replaced,
        and those in `obsolete` are deleted.
        """
        self.refuse_to_overwrite(incoming, owned)
        journal = Journal(sorted(obsolete), self._staged_moves(incoming))
        staged = self.staging.write(json.dumps(vars(journal)).encode())
        self.storage.sync_folder(self.staging.folder)
        self._check_lock()
        self.storage.move(staged, self.journal)
        self.storage.sync_folder(self.work)
        self.finish_commit()

    def _staged_moves(self, incoming: Mapping[str, str]) -> list[Move]:
        """Return the moves for a journal.

        A file that is already published, or is wanted under two names, is copied first.
        """
        staging = self.staging
        moves = []
        copies = {}
        used = set()
        for name, origin in incoming.items():
            if origin in used or os.path.dirname(origin) != staging.folder:
                copy = staging.temporary()
                copies[copy] = origin
                origin = copy
            used.add(origin)
            moves.append(Move(os.path.basename(origin), name))
        storage = self.storage
        storage.map(lambda copy: storage.copy(copies[copy], copy), copies)
        return moves

    def finish_commit(self) -> bool:
        """Carry out the journal, and return False if there is none.

        Every step can be repeated, so a rerun ends what was cut short.
        """
        journal = self._read_journal()
        if journal is None:
            return False
        storage = self.storage
        still_staged = set(self.staging.names())
        moves = [move for move in journal.move if move.staged in still_staged]

        # Zarr reads a missing shard as zeros, so its metadata leaves with the manifest, and returns just before it.
        self._delete([move.name for move in moves if move.name == MANIFEST])
        self._delete(filter(_is_zarr_metadata, [*(move.name for move in reversed(moves)), *journal.remove]))
        storage.sync_folder(self.out)
        self._delete(journal.remove)
        for folder in sorted(self._folders(journal.remove), reverse=True):
            storage.remove_if_empty(folder)

        shards = [move for move in moves if not _describes_others(move.name)]
        self._move(shards)
        self._move([move for move in moves if _is_zarr_metadata(move.name) and move.name != ZARR_METADATA])
        self._move([move for move in moves if move.name == ZARR_METADATA or move.name.startswith(WORK + "/")])
        for folder in (*self._folders([move.name for move in journal.move]), self.out):
            storage.sync_folder(folder)
        self._check_lock()
        self._move([move for move in moves if move.name == MANIFEST])
        storage.sync_folder(self.out)
        storage.sync_folder(os.path.dirname(self.out))

        storage.delete([self.journal])
        self.staging.clear()
        storage.clear_temporary_folder(self.staging.folder)
        return True

    def _read_journal(self) -> Journal | None:
        try:
            journal = msgspec.convert(json.loads(self.storage.read(self.journal)), Journal)
            if all(map(is_inside, [*journal.remove, *(name for move in journal.move for name in move)])):
                return journal
        except FileNotFoundError:
            return None
        except (ValueError, msgspec.ValidationError):
            pass
        self.storage.delete([self.journal])  # not one of ours
        return None

    def _delete(self, names: Iterable[str]) -> None:
        self.storage.delete([self.location(name) for name in names])

    def _move(self, moves: list[Move]) -> None:
        storage = self.storage

        def place(move: Move) -> None:
            target = self.location(move.name)
            storage.make_folder(os.path.dirname(target))
            storage.remove_if_empty(target)  # an array of another rank had a folder there
            storage.move(os.path.join(self.staging.folder, move.staged), target)

        storage.map(place, moves)

    def _folders(self, names: Collection[str]) -> set[str]:
        """Return the folders below the output that lead to these files."""
        folders = set()
        for parent in {name.rpartition("/")[0] for name in names}:
            while parent:
                folders.add(self.location(parent))
                parent = parent.rpartition("/")[0]
        return folders


def _is_zarr_metadata(name: str) -> bool:
    return name.rpartition("/")[2] == ZARR_METADATA


def _describes_others(name: str) -> bool:
    return name == MANIFEST or name.startswith(WORK + "/") or _is_zarr_metadata(name)


class Destination(NamedTuple):
    """Where finished shards go."""

    output: Output
    in_place: Mapping[str, dict[str, str]]  # by key, the final names of the shards that skip staging
    token: str | None  # a staged file that exists as long as this conversion is the output's writer

    def only(self, keys: list[str]) -> "Destination":
        """Return a copy with only what a task that writes these shards needs."""
        return self._replace(in_place={key: self.in_place[key] for key in keys if key in self.in_place})

    def locations(self, key: str, receipt: Receipt) -> dict[str, str]:
        """Return where each file of a finished shard goes."""
        names = self.in_place.get(key)
        if names is None:
            return {file: self.output.staging.location(key, file) for file in files_of(receipt)}
        if not (self.token and self.output.exists(self.token)):
            # A task of a dead coordinator must not write into what its successor has published.
            raise Failed(f"{self.output.out}: another conversion has taken this output over.")
        return {file: self.output.location(names[file]) for file in files_of(receipt)}
