"""Local paths as the operating system sees them: symbolic links, the working directory and globs."""

import glob
import os
from typing import NamedTuple


class Member(NamedTuple):
    """A file or a folder in a local folder."""

    path: str
    name: str
    is_folder: bool  # or a link to one
    is_link: bool


def absolute(path: str, start: str | None = None) -> str:
    """Return a tidy absolute path to the same file. A relative path begins at `start`, or at the working directory.

    `os.path.abspath` takes `link/..` for the folder that holds the link, where the system goes to the parent of its
    target. So a link is resolved here if `..` follows it, and otherwise keeps its name.
    """
    if not os.path.isabs(path):
        path = os.path.join(start or os.getcwd(), path)
    if os.pardir not in path or os.name == "nt":  # Windows does drop `..` before it looks at links
        return os.path.abspath(path)
    result = os.sep
    for name in path.split(os.sep):
        if name == os.pardir and os.path.isdir(result):
            folder = os.path.realpath(result) if os.path.islink(result) else result
            result = os.path.dirname(folder)
        elif name not in ("", os.curdir):
            result = os.path.join(result, name)
    return result


def relative(path: str, start: str) -> str:
    """Return `path` relative to `start`. On another drive of Windows it stays absolute."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return path


def nearest_folder(path: str) -> str:
    """Return the closest existing folder above an absent file, whose time changes when the file appears."""
    folder = os.path.dirname(os.path.realpath(path))
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder


def members(folder: str) -> list[Member]:
    """List a folder, or raise OSError."""
    with os.scandir(folder) as entries:
        return [Member(entry.path, entry.name, _is_folder(entry), entry.is_symlink()) for entry in entries]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a circle, or into a folder that is closed to us
        return False


def expand(pattern: str, start: str | None = None) -> list[str]:
    """Return the absolute paths that a glob matches, in no particular order. `**` stands for any number of levels."""
    return [absolute(match, start) for match in glob.glob(pattern, root_dir=start, recursive=True)]


def from_working_folder(argument: str, start: str) -> str:
    """Rewrite a path or a glob that is relative to `start`, so that it means the same in the working directory."""
    argument = os.path.expanduser(argument)
    if start == os.getcwd():
        return argument
    path = os.path.join(start, argument)
    return path if os.path.lexists(path) else os.path.join(glob.escape(start), argument)


def resolved(location: str) -> str:
    """Return a path with all symbolic links resolved, so that it is the same for every way to one file. A URL stays."""
    return location.rstrip("/") if "://" in location else os.path.realpath(location)
