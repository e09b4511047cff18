"""Recognizes names that follow a pattern, and finds short globs for them."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence

from h5convert.common import globs
from h5convert.common.words import natural, short_path
from h5convert.model.splits import SPLIT, words_in

_TARGET = re.compile(r"y|ys|gt|hr|(label|target|mask|seg|segmentation|truth|groundtruth|annotation|output)s?")
_FEW = 6  # names that are clearer listed than matched
_LONGEST_WORD = 12  # a longer prefix that names share is an accident, such as a date


def stem(name: str) -> str:
    """Return a name with each of its numbers replaced by `*`."""
    return re.sub(r"[0-9]+", "*", name)


def blanked(path: str) -> str:
    """Return a path with its numbers and its words for splits replaced by `*`.

    Episodes then look alike, and partners do not.
    """
    return stem(SPLIT.sub("*", path))


def target_in(path: str) -> str:
    """Return the word by which a path such as `y_train`, `ytest` or `masks/7` says that it holds targets, or an empty
    string.
    """
    words = words_in(path)
    return next((word for word in (*words, *(SPLIT.sub("", each) for each in words)) if _TARGET.fullmatch(word)), "")


def globs_for(names: Sequence[str], among: Collection[str]) -> list[str]:
    """Return globs of one level that match these names, and no other name in `among`."""
    wanted = set(names)
    prefix = re.split(r"[0-9]", os.path.commonprefix(list(names)))[0]  # noqa: RUF071 (names, not paths)
    is_word = len(names) > 1 and 1 < len(prefix) <= _LONGEST_WORD and prefix.rstrip("_-").isalpha()
    candidates = [
        globs.escape(prefix if is_word else "") + "*",
        globs.escape(prefix) + "*",
        "[0-9]*".join(map(globs.escape, re.split(r"[0-9]+", names[0]))),
    ]
    for candidate in candidates:
        if set(filter(globs.matcher(candidate), among)) == wanted:
            return [candidate]
    if len(names) <= _FEW:
        return list(map(globs.escape, names))
    return _by_first_letters(names, set(among) - wanted)


def _by_first_letters(names: Iterable[str], others: Collection[str]) -> list[str]:
    """Return globs that tell each name from the `others` by the shortest prefix that none of those has."""
    taken = {other[:end] for other in others for end in range(len(other) + 1)}
    letters: dict[str, set[str]] = {}
    found = set()
    for name in names:
        end = next((end for end in range(len(name)) if name[: end + 1] not in taken), None)
        if end is None:
            found.add(globs.escape(name))
        elif name[end].isalnum():
            letters.setdefault(name[:end], set()).add(name[end])
        else:
            found.add(globs.escape(name[: end + 1]) + "*")
    found.update(f"{globs.escape(start)}[{''.join(sorted(each))}]*" for start, each in letters.items())
    return sorted(found, key=natural)


def globs_for_paths(paths: Sequence[str], among: Collection[str]) -> tuple[str, ...]:
    """Return `--root` globs for these absolute paths. `among` has a path at or below everything else in the file."""
    by_parent: dict[str, list[str]] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        by_parent.setdefault(f"{parent}/", []).append(name)
    if len(by_parent) > 1 and len({path.count("/") for path in paths}) == 1:  # then one glob may do
        levels = [list(dict.fromkeys(level)) for level in zip(*(path[1:].split("/") for path in paths), strict=True)]
        single = "/".join(globs.escape(each[0]) if len(each) == 1 else globs_for(each, each)[0] for each in levels)
        if not strays(single, paths, among):
            return (single,)
    members = {parent: set(names) for parent, names in by_parent.items()}
    for path in set(among).difference(paths):
        for step in (*globs.groups_above(path), path):
            parent, _, name = step.rpartition("/")
            if f"{parent}/" in members:
                members[f"{parent}/"].add(name)
    own = ((parent, each) for parent, names in by_parent.items() for each in globs_for(names, members[parent]))
    return tuple(globs.escape(parent[1:]) + each for parent, each in own)


def strays(pattern: str, meant: Iterable[str], among: Iterable[str]) -> list[str]:
    """Return the paths that a `--root` glob matches although they are not `meant`."""
    levels = globs.levels(pattern)
    others = {"/".join(path.split("/")[: len(levels) + 1]) for path in among}.difference(meant)
    return sorted(path for path in others if globs.matches(levels, globs.levels(path)))


def globs_beside(roots: Iterable[str], datasets: Iterable[str]) -> tuple[str, ...]:
    """Return `--keep` globs for the datasets that lie outside these roots. All paths are absolute."""
    inside = set(roots)
    above = {group for root in inside for group in globs.groups_above(root)}
    beside: dict[str, bool] = {}  # whether each is a group
    for path in datasets:
        top = next((group for group in globs.groups_above(path) if group not in above), path)
        if top not in inside:
            beside[top] = top != path
    paths = sorted(beside, key=natural)
    if len(paths) > _FEW:
        return tuple(f"/{each}" for each in globs_for_paths(paths, [*inside, *paths]))
    return tuple(globs.escape(path) + ("/*" if beside[path] else "") for path in paths)


def glob_for_files(files: Sequence[str]) -> str:
    """Return a glob for some files, with a `*` where their names differ. It may match other files as well."""
    levels = []
    for names in zip(*(file.split("/") for file in files), strict=False):
        prefix = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (names, not paths)
        suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]  # noqa: RUF071
        parts = [names[0]] if len(set(names)) == 1 else [prefix, suffix.lstrip("0123456789")]
        levels.append("*".join(map(glob.escape, parts)))
    return "/".join(levels) if len(files) > 1 else files[0]


def partner_glob(files: Sequence[str], source: str) -> str:
    """Return a relative glob for partner files: from the working directory, or else from the folder of the first
    source.
    """
    if not os.path.isabs(short_path(files[0])):
        return glob_for_files(list(map(short_path, files)))
    try:
        base = os.path.commonpath([source, *files])
    except ValueError:  # on another drive
        return glob_for_files([file.replace(os.sep, "/") for file in files])
    below = glob_for_files([os.path.relpath(file, base) for file in files])
    return f"{os.path.relpath(base, os.path.dirname(source))}/{below}"
