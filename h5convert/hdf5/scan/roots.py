"""Matches `--root` in one file, and notes what lies around the matches."""

from collections.abc import Callable, Mapping

from h5convert.common.words import natural
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import join
from h5convert.hdf5.scan.nodes import NodeFinder
from h5convert.hdf5.structures import matlab
from h5convert.model import globs
from h5convert.model.catalog import Mistake
from h5convert.model.selector import Selector


def match_roots(finder: NodeFinder, selector: Selector, excluded: Callable[[str], bool]) -> list[str]:
    """The paths of the roots, in order."""
    tree = finder.tree
    patterns = selector.root or ("/",)
    found: dict[str, None] = {}
    try:
        for glob in patterns:
            for path in tree.glob(tree.get("/"), "/", globs.levels(glob)):
                tree.scan.matched.add(("--root", glob))
                if not excluded(path) and not is_internal(path, glob):
                    found[path] = None
        if not found:
            hint = tree.hint(patterns[0], "/")
            tree.scan.mistakes.append(Mistake(tree.file, f"--root {patterns[0]!r} matches nothing. {hint}"))
        elif "/" not in found:
            _look_around(finder, selector, found, excluded)
    except HDF5_ERRORS as error:
        raise tree.damaged("/", error) from None
    return list(found)


def is_internal(path: str, glob: str) -> bool:
    """Whether a glob has matched something of MATLAB's own without naming it."""
    return path.startswith(matlab.INTERNAL) and "#" not in glob


def _look_around(
    finder: NodeFinder, selector: Selector, roots: Mapping[str, None], excluded: Callable[[str], bool]
) -> None:
    """Keep the attributes of the groups above the roots, and note what else they hold."""
    tree = finder.tree
    one_for_each_parent = {path.rpartition("/")[0]: path for path in roots}
    above = {"/"}.union(*map(globs.groups_above, one_for_each_parent.values()))
    kept = [globs.levels(glob) for glob in selector.keep if glob.startswith("/")]
    for path in sorted(above, key=natural):
        group = tree.get(path)
        finder.attrs(group, path, tree.scan.attrs)
        if selector.fields:
            continue
        for name in tree.names(group, path):
            other = join(path, name)
            if other in roots or other in above or other in matlab.INTERNAL or excluded(other):
                continue
            levels = globs.levels(other)
            if not any(globs.matches([*glob[: len(levels)], "**"], levels) for glob in kept):
                tree.scan.outside.append(other)
