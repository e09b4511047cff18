"""Publishes staged files. OUT is the old whole output, or the new one, or has no manifest."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Mapping

from h5convert.common.digests import digest_file
from h5convert.errors import Refused
from h5convert.format.names import MANIFEST, WORK, ZARR_METADATA, is_inside
from h5convert.output.workspace import Workspace
from h5convert.storage.local import sync_folder


def commit(space: Workspace, incoming: Mapping[str, str], obsolete: Collection[str], owned: Collection[str]) -> None:
    """`incoming` maps each path in OUT to the synced file that it will be, with the manifest last."""
    for name, origin in incoming.items():
        _refuse_to_overwrite(space.out, name, origin, owned)
    moves: list[tuple[str, str]] = []
    used: set[str] = set()
    for name, origin in incoming.items():
        if origin in used or os.path.dirname(origin) != space.staging.folder:
            origin = _duplicate(origin, space.staging.temporary())
        used.add(origin)
        moves.append((os.path.basename(origin), name))
    journal = space.staging.write(json.dumps({"remove": sorted(obsolete), "move": moves}).encode())
    sync_folder(space.staging.folder)
    os.replace(journal, space.journal)
    sync_folder(space.work)
    finish_commit(space)


def finish_commit(space: Workspace) -> bool:
    """Carry out the journal, if there is one. Every step can be repeated, so a rerun ends what was cut short."""
    try:
        with open(space.journal, "rb") as file:
            journal = json.load(file)
        names = [*journal["remove"], *(name for move in journal["move"] for name in move)]
        if not all(map(is_inside, names)):
            raise ValueError
    except FileNotFoundError:
        return False
    except (ValueError, LookupError, TypeError, AttributeError):
        os.unlink(space.journal)  # not one of ours
        return False
    staged = [(os.path.join(space.staging.folder, origin), name) for origin, name in journal["move"]]
    moves = [(origin, os.path.join(space.out, name)) for origin, name in staged if os.path.exists(origin)]

    # Zarr reads a missing shard as zeros, so its metadata leaves with the manifest, and returns just before it.
    for _, path in reversed(moves):
        if os.path.basename(path) in (MANIFEST, ZARR_METADATA):
            _remove(path)
    sync_folder(space.out)
    for name in sorted(journal["remove"], key=lambda name: os.path.basename(name) != ZARR_METADATA):
        _remove(os.path.join(space.out, name))
    for folder in sorted(_folders(space.out, journal["remove"]), reverse=True):
        with contextlib.suppress(OSError):  # it holds other files
            os.rmdir(folder)
    for origin, path in moves:
        if path == space.manifest:
            for folder in (*_folders(space.out, [name for _, name in staged]), space.out):
                sync_folder(folder)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        for empty, _, _ in os.walk(path, topdown=False):
            os.rmdir(empty)
        os.replace(origin, path)
    sync_folder(space.out)
    sync_folder(os.path.dirname(space.out))
    os.unlink(space.journal)
    space.staging.clear()
    return True


def _folders(out: str, names: Collection[str]) -> set[str]:
    """The folders below `out` that lead to these files."""
    parents = {name.rpartition("/")[0] for name in names} - {""}
    levels = [parent.split("/") for parent in parents]
    return {os.path.join(out, *each[: depth + 1]) for each in levels for depth in range(len(each))}


def _remove(path: str) -> None:
    if not os.path.isdir(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def _duplicate(origin: str, target: str) -> str:
    try:
        os.link(origin, target)
    except (OSError, AttributeError):
        shutil.copyfile(origin, target)
        with open(target, "rb+") as file:
            os.fsync(file.fileno())
    return target


def _refuse_to_overwrite(out: str, name: str, origin: str, owned: Collection[str]) -> None:
    if name in owned or name == MANIFEST or name.startswith(WORK + "/"):
        return
    path = os.path.join(out, name)
    if os.path.isdir(path):
        in_the_way = [os.path.join(folder, file) for folder, _, files in os.walk(path) for file in files]
    elif os.path.lexists(path):
        in_the_way = [] if os.path.isfile(path) and digest_file(path) == digest_file(origin) else [path]
    else:
        in_the_way = [folder for folder in _folders(out, [name]) if os.path.isfile(folder)]
    for path in in_the_way:
        if os.path.relpath(path, out).replace(os.sep, "/") not in owned:
            raise Refused(f"{path}: h5convert has no record of this file, and needs its place. Move it away.")
