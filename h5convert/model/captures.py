"""Lets a `*` in a field's path stand for what a wildcard of `--root` matched.

With `--root 'event_*'`, the field `/labels/*` of the root `event_7` is `/labels/7`.
"""

import functools
import re
from collections.abc import Sequence

from h5convert.common import globs
from h5convert.model.syntax import escape

# Adjoining wildcards count as one, so that `[0-9]*` stands for the whole number and not for its tail.
_TOKEN = re.compile(r"(?P<wild>(?:\*|\?|\[!?\]?[^\]]*\])+)|\\(?P<escaped>.)|(?P<plain>.)", re.DOTALL)
_WILDCARD = re.compile(r"\*|\?|\[!?\]?[^\]]*\]")


def captures(patterns: Sequence[str], path: str) -> tuple[str, ...]:
    """Return what each `*` or `**` matched, in the first of these globs that matches a root's path."""
    found = globs.levels(path)
    for pattern in patterns:
        if globs.matches(globs.levels(pattern), found):
            match = _expression(pattern).fullmatch("".join(f"/{level}" for level in found))
            return tuple(group or "" for group in match.groups()) if match else ()
    return ()


@functools.cache
def _expression(pattern: str) -> re.Pattern[str]:
    levels = globs.levels(pattern)
    parts = ("(?:/(.+?))??" if level == "**" else "/" + _TOKEN.sub(_translate, level) for level in levels)
    return re.compile("".join(parts), re.DOTALL)


def _translate(token: re.Match[str]) -> str:
    if not token["wild"]:
        return re.escape(token["escaped"] or token["plain"])
    wildcards = _WILDCARD.findall(token["wild"])
    expression = "".join(map(_wildcard, wildcards))
    return f"({expression})" if "*" in wildcards else expression


def _wildcard(wildcard: str) -> str:
    if wildcard == "*":
        return "[^/]*"
    if wildcard == "?":
        return "[^/]"
    members = wildcard[1:-1]
    is_negated = members.startswith("!")
    listed = "-".join(map(re.escape, members.removeprefix("!").split("-")))
    if not listed:
        return re.escape(wildcard)
    return f"[^/{listed}]" if is_negated else f"[{listed}]"


def fill(around_stars: Sequence[str], captured: Sequence[str]) -> str:
    """Put a path together again, with the k-th capture in place of its k-th `*`."""
    first, *rest = around_stars
    return first + "".join(capture + text for capture, text in zip(captured, rest, strict=False))


def path_above(patterns: Sequence[str], depth: int) -> str | None:
    """Return the `-f` path, such as `/event_*`, of the group at this depth on the way to each `--root`.

    Return None if the patterns differ down to that depth, or use a wildcard that `-f` lacks.
    """

    def as_in_a_field(token: re.Match[str]) -> str:
        if not token["wild"]:
            return escape(token["escaped"] or token["plain"])
        return "*" if "*" in _WILDCARD.findall(token["wild"]) else "\0"

    paths = {
        "/" + "/".join(_TOKEN.sub(as_in_a_field, level) for level in globs.levels(each)[:depth]) for each in patterns
    }
    return paths.pop() if len(paths) == 1 and "\0" not in min(paths) else None
