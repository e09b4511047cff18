"""Glob patterns over the paths inside an HDF5 file."""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence


def escape(name: str) -> str:
    """A pattern that matches `name` alone."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", name)


def levels(path: str) -> list[str]:
    return [level for level in path.split("/") if level not in ("", ".")]


def literal(level: str) -> str | None:
    """The name that one level of a pattern spells, if it has no wildcard."""
    if set(re.sub(r"\\.", "", level, flags=re.DOTALL)) & set("*?["):
        return None
    return re.sub(r"\\(.)", r"\1", level, flags=re.DOTALL)


@functools.cache
def matcher(level: str) -> Callable[[str], bool]:
    """A test of names against one level. A name with brackets also matches as it is typed."""
    pattern = re.sub(r"\\(.)", lambda m: f"[{m[1]}]" if m[1] in "*?[" else m[1], level, flags=re.DOTALL)
    match = re.compile(fnmatch.translate(pattern)).match
    return lambda name: name == level or match(name) is not None


def matches(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether the levels of a pattern match those of a path. `**` stands for any number of levels."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    return bool(path) and matcher(pattern[0])(path[0]) and matches(pattern[1:], path[1:])


def covers(pattern: str, path: str, root: str) -> bool:
    """Whether a pattern, absolute or below `root`, matches the absolute `path` or a group above it."""
    wanted, found = [*levels(pattern), "**"], levels(path)
    if pattern.startswith("/"):
        return matches(wanted, found)
    if pattern.startswith("*") and "/" not in pattern:  # `*depth` means at any level
        wanted.insert(0, "**")
    above = levels(root)
    return found[: len(above)] == above and matches(wanted, found[len(above) :])
