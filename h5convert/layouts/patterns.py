"""Names that follow a pattern, and short globs for them."""

import os
import re
from collections.abc import Collection, Iterable, Sequence

from h5convert.common.words import natural
from h5convert.model import globs
from h5convert.model.splits import SPLIT, words_in

_TARGET = re.compile(r"y|ys|gt|hr|(label|target|mask|seg|segmentation|truth|groundtruth|annotation|output)s?")
_FEW = 6  # names that are clearer listed than matched
_LONGEST_WORD = 12  # a longer prefix that names share is an accident, such as a date


def stem(name: str) -> str:
    """A name with its numbers blanked."""
    return re.sub(r"[0-9]+", "*", name)


def target_in(path: str) -> str:
    """The word by which a path such as `y_train`, `ytest` or `masks/7` says that it holds targets, if any."""
    words = words_in(path)
    return next((word for word in (*words, *(SPLIT.sub("", each) for each in words)) if _TARGET.fullmatch(word)), "")


def globs_for(names: Sequence[str], among: Collection[str]) -> list[str]:
    """Globs of one level that match these names, and no other of `among`."""
    wanted = set(names)
    prefix = re.split(r"[0-9]", os.path.commonprefix(list(names)))[0]  # noqa: RUF071 (names, not paths)
    is_word = len(names) > 1 and 1 < len(prefix) <= _LONGEST_WORD and prefix.rstrip("_-").isalpha()
    candidates = [
        globs.escape(prefix if is_word else "") + "*",
        globs.escape(prefix) + "*",
        "[0-9]*".join(map(globs.escape, re.split(r"[0-9]+", names[0]))),
    ]
    for glob in candidates:
        if set(filter(globs.matcher(glob), among)) == wanted:
            return [glob]
    if len(names) <= _FEW:
        return list(map(globs.escape, names))
    return _by_first_letters(names, set(among) - wanted)


def _by_first_letters(names: Iterable[str], others: Collection[str]) -> list[str]:
    """Each name is told from the others by the letter at which it parts from them all."""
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
    """`--root` globs for these absolute paths. `among` has a path at or below everything else in the file."""
    by_parent: dict[str, list[str]] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        by_parent.setdefault(f"{parent}/", []).append(name)
    if len(by_parent) > 1 and (glob := _one_glob(paths, among)):
        return (glob,)
    members: dict[str, set[str]] = {parent: set(names) for parent, names in by_parent.items()}
    for path in set(among).difference(paths):
        for slash in re.finditer("/", path):
            if (parent := path[: slash.end()]) in members:
                members[parent].add(path[slash.end() :].partition("/")[0])
    return tuple(
        globs.escape(parent[1:]) + glob
        for parent, names in by_parent.items()
        for glob in globs_for(names, members[parent])
    )


def _one_glob(paths: Sequence[str], among: Collection[str]) -> str | None:
    """For paths of one depth below several groups, if there is one that matches no other."""
    depth = paths[0].count("/")
    if any(path.count("/") != depth for path in paths):
        return None
    others = {"/".join(path.split("/")[: depth + 1]) for path in among if path.count("/") >= depth}.difference(paths)
    names = [list(dict.fromkeys(level)) for level in zip(*(path[1:].split("/") for path in paths), strict=True)]
    levels = [globs.escape(each[0]) if len(each) == 1 else globs_for(each, each)[0] for each in names]
    return None if any(globs.matches(levels, globs.levels(path)) for path in others) else "/".join(levels)


def globs_beside(roots: Iterable[str], datasets: Iterable[str]) -> tuple[str, ...]:
    """`--keep` globs for the datasets that lie beside these roots. All are absolute paths."""
    inside = set(roots)
    above = {root[: slash.start()] for root in inside for slash in re.finditer("/", root)}
    beside: dict[str, bool] = {}  # whether each is a group
    for path in datasets:
        ends = [*(slash.start() for slash in re.finditer("/", path)), len(path)]
        top = next(path[:end] for end in ends if path[:end] not in above)
        if top not in inside:
            beside[top] = top != path
    if len(beside) > _FEW:
        return tuple(f"/{glob}" for glob in globs_for_paths(list(beside), [*inside, *beside]))
    kept = (globs.escape(path) + ("/*" if is_group else "") for path, is_group in beside.items())
    return tuple(sorted(kept, key=natural))


def glob_for_files(files: Sequence[str]) -> str:
    """A * between what the names of each level begin and end with. It may match other files as well."""
    levels = []
    for names in zip(*(file.split("/") for file in files), strict=False):
        prefix = os.path.commonprefix(names)  # noqa: RUF071 (names, not paths)
        if len(set(names)) == 1:
            levels.append(_literal(prefix))
            continue
        prefix = prefix.rstrip("0123456789")
        suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]  # noqa: RUF071
        levels.append(f"{_literal(prefix)}*{_literal(suffix.lstrip('0123456789'))}")
    return "/".join(levels) if len(files) > 1 else files[0]


def _literal(name: str) -> str:
    return "".join(f"[{letter}]" if letter in "*?[" else letter for letter in name)
