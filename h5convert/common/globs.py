"""Glob patterns over the paths inside an HDF5 file, and over the names in a bucket."""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence

_WILDCARDS = "*?["
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def escape(name: str) -> str:
    """Return a pattern that matches only `name`."""
    return re.sub(r"[\\*?\[]|^@", r"\\\g<0>", name)


def levels(path: str) -> list[str]:
    """Split a path at its slashes, and drop the empty levels and `.`."""
    return [level for level in path.split("/") if level not in ("", ".")]


def groups_above(path: str) -> list[str]:
    """Return the groups that lead to an absolute path, from the top down. `/a/b/c` gives `/a` and `/a/b`."""
    return [path[: slash.start()] for slash in re.finditer("(?<=.)/", path)]


def literal(level: str) -> str | None:
    """Return the name that one level of a pattern spells, or None if it has a wildcard."""
    unescaped_characters = _ESCAPED.sub("", level)
    if any(wildcard in unescaped_characters for wildcard in _WILDCARDS):
        return None
    return _ESCAPED.sub(r"\1", level)


def _quoted_for_fnmatch(escaped: re.Match[str]) -> str:
    """Rewrite a character that follows a backslash for fnmatch, which quotes wildcards with brackets."""
    character = escaped[1]
    return f"[{character}]" if character in _WILDCARDS else character


@functools.cache
def matcher(level: str) -> Callable[[str], bool]:
    """Return a function that tests a name against one level of a pattern.

    A name with brackets also matches as it is typed.
    """
    expression = re.compile(fnmatch.translate(_ESCAPED.sub(_quoted_for_fnmatch, level)))
    return lambda name: name == level or expression.match(name) is not None


def matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Return whether the levels of a pattern match those of a path. `**` stands for any number of levels."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    if not path or not matcher(pattern[0])(path[0]):
        return False
    return matches(pattern[1:], path[1:])


def covers(pattern: str, path: str, root: str) -> bool:
    """Return whether a pattern matches the absolute `path` or a group above it. A relative pattern starts at `root`."""
    wanted = [*levels(pattern), "**"]
    found = levels(path)
    if pattern.startswith("/"):
        return matches(wanted, found)
    if pattern.startswith("*") and "/" not in pattern:  # `*depth` means at any level
        wanted.insert(0, "**")
    above = levels(root)
    if found[: len(above)] != above:
        return False
    return matches(wanted, found[len(above) :])
