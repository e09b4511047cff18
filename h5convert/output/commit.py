"""Publishes staged files. OUT is the old whole output, or the new one, or has no manifest."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from h5convert.errors import Refused
from h5convert.format.names import MANIFEST, WORK, ZARR_METADATA, is_inside
from h5convert.output.workspace import Workspace
from h5convert.storage.base import Lock
from h5convert.storage.content import digest_file


class Move(NamedTuple):
    staged: str  # a name in the staging folder
    name: str  # below the output


class Journal(NamedTuple):
    """All that a commit does. Once it is written, the commit will happen, if need be in a later run."""

    remove: list[str]
    move: list[Move]


def commit(
    workspace: Workspace, lock: Lock, incoming: Mapping[str, str], obsolete: Collection[str], owned: Collection[str]
) -> None:
    """`incoming` maps each name in OUT to the finished file that it will be. Only `owned` files are replaced."""
    refuse_to_overwrite(workspace, incoming, owned)
    journal = Journal(sorted(obsolete), _staged_moves(workspace, incoming))
    staged = workspace.staging.write(json.dumps(journal._asdict()).encode())
    workspace.storage.sync_folder(workspace.staging.folder)
    lock.check()
    workspace.storage.move(staged, workspace.journal)
    workspace.storage.sync_folder(workspace.work)
    finish_commit(workspace, lock)


def _staged_moves(workspace: Workspace, incoming: Mapping[str, str]) -> list[Move]:
    """A file that is published already, or wanted under two names, is copied first."""
    staging = workspace.staging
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
    storage = workspace.storage
    storage.map(lambda copy: storage.copy(copies[copy], copy), copies)
    return moves


def finish_commit(workspace: Workspace, lock: Lock) -> bool:
    """Carry out the journal, if there is one. Every step can be repeated, so a rerun ends what was cut short."""
    journal = _read_journal(workspace)
    if journal is None:
        return False
    storage = workspace.storage
    still_staged = set(workspace.staging.names())
    moves = [move for move in journal.move if move.staged in still_staged]

    # Zarr reads a missing shard as zeros, so its metadata leaves with the manifest, and returns just before it.
    _delete(workspace, [move.name for move in moves if move.name == MANIFEST])
    _delete(workspace, filter(_is_zarr_metadata, [*(move.name for move in reversed(moves)), *journal.remove]))
    storage.sync_folder(workspace.out)
    _delete(workspace, journal.remove)
    for folder in sorted(_folders(workspace, journal.remove), reverse=True):
        storage.remove_if_empty(folder)

    shards = [move for move in moves if not _describes_others(move.name)]
    _move(workspace, shards)
    _move(workspace, [move for move in moves if _is_zarr_metadata(move.name) and move.name != ZARR_METADATA])
    _move(workspace, [move for move in moves if move.name == ZARR_METADATA or move.name.startswith(WORK + "/")])
    for folder in (*_folders(workspace, [move.name for move in journal.move]), workspace.out):
        storage.sync_folder(folder)
    lock.check()
    _move(workspace, [move for move in moves if move.name == MANIFEST])
    storage.sync_folder(workspace.out)
    storage.sync_folder(os.path.dirname(workspace.out))

    storage.delete([workspace.journal])
    workspace.staging.clear()
    workspace.staging.clear_temporary_folder()
    return True


def _read_journal(workspace: Workspace) -> Journal | None:
    try:
        content = json.loads(workspace.storage.read(workspace.journal))
        journal = Journal(content["remove"], [Move(*move) for move in content["move"]])
        if all(map(is_inside, [*journal.remove, *(name for move in journal.move for name in move)])):
            return journal
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    workspace.storage.delete([workspace.journal])  # not one of ours
    return None


def _is_zarr_metadata(name: str) -> bool:
    return name.rpartition("/")[2] == ZARR_METADATA


def _describes_others(name: str) -> bool:
    return name == MANIFEST or name.startswith(WORK + "/") or _is_zarr_metadata(name)


def _delete(workspace: Workspace, names: Iterable[str]) -> None:
    workspace.storage.delete([workspace.location(name) for name in names])


def _move(workspace: Workspace, moves: list[Move]) -> None:
    storage = workspace.storage

    def place(move: Move) -> None:
        target = workspace.location(move.name)
        storage.make_folder(os.path.dirname(target))
        storage.remove_if_empty(target)  # an array of another rank had a folder there
        storage.move(os.path.join(workspace.staging.folder, move.staged), target)

    storage.map(place, moves)


def _folders(workspace: Workspace, names: Collection[str]) -> set[str]:
    """The folders below the output that lead to these files."""
    folders = set()
    for parent in {name.rpartition("/")[0] for name in names}:
        while parent:
            folders.add(workspace.location(parent))
            parent = parent.rpartition("/")[0]
    return folders


def refuse_to_overwrite(workspace: Workspace, incoming: Mapping[str, str | None], owned: Collection[str]) -> None:
    """Refuse if a file that is not ours lies where one of these goes, unless it already has the same bytes."""
    new = [name for name in incoming if name not in owned and name != MANIFEST and not name.startswith(WORK + "/")]
    stamps = workspace.stamps(new)
    for name in new:
        for obstacle in _obstacles(workspace, name, stamps[name] is not None, incoming[name]):
            if obstacle not in owned:
                raise Refused(
                    f"{workspace.location(obstacle)}: h5convert has no record of this file, and needs its place. "
                    "Move it away."
                )


def _obstacles(workspace: Workspace, name: str, exists: bool, origin: str | None) -> list[str]:
    storage, location = workspace.storage, workspace.location(name)
    if exists and storage.is_file(location):
        return [] if origin and digest_file(location) == digest_file(origin) else [name]
    if not storage.is_local:  # where a name may be an object and a prefix at once
        return []
    if storage.is_folder(location):
        return [f"{name}/{below}" for below in storage.files_below(location)]
    if storage.is_taken(location):
        return [name]
    parents = [name[:end] for end in range(len(name)) if name[end] == "/"]
    return [parent for parent in parents if storage.is_file(workspace.location(parent))]
