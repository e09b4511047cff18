"""MATLAB 7.3 (.mat). Every variable names its `MATLAB_class`, and has at least two axes, in the reverse order.

Nothing says which axis counts samples, so it is the one on whose length the variables agree.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.hdf5.scan.source import ScanRequest, scan_file
from h5convert.layouts.conventions.base import GLANCE, FileLayout, along
from h5convert.layouts.patterns import target_in
from h5convert.model.selector import Selector
from h5convert.model.splits import split_word, words_in
from h5convert.plan.roles import dataset_bytes

_FAR_LONGER = 16  # with nothing else to go by, an axis this many times as long as the first one counts the samples
_STATISTIC = re.compile(r"mu|sd|sigma|avg|(mean|std|stdev|var|variance|scale|min|max|median|center|centre)s?")
_REVERSED = "axes are in HDF5's order, which is the reverse of MATLAB's"


class _MatlabVariable(NamedTuple):
    path: str  # a field of a struct is a variable of its own
    shape: tuple[int, ...]  # as the scan gives it: a cell vector has one axis, and the letters of a text are none
    nbytes: int

    def axis_like(self, main: "_MatlabVariable", axis: int) -> int | None:
        """Return its first or last axis if that is as long as this axis of `main`.

        MATLAB code keeps its samples on one of those.
        """
        ends = (len(self.shape) - 1, 0) if axis else (0, len(self.shape) - 1)
        return next((end for end in ends if self.shape and self.shape[end] == main.shape[axis]), None)


def read(root: Item) -> FileLayout | None:
    if not (root.holds("#refs#") or any(member.has("MATLAB_class") for member in root.members(GLANCE))):
        return None
    # Only the scan can tell what a cell array holds, and so whether it is text, ragged numbers or neither.
    scan = scan_file(ScanRequest(Selector(), {}), root.file)
    nodes = {node.path: node for each in scan.roots for node in each.nodes.values()}
    variables = [
        _MatlabVariable(path[1:], node.shape, dataset_bytes(node)) for path, node in nodes.items() if all(node.shape)
    ]
    left_out = [f"{each.path[1:]} ({each.reason})" for each in scan.skipped if "@" not in each.path]
    left_out += [f"{path[1:]} (it is empty)" for path, node in nodes.items() if not all(node.shape)]
    in_parts = {path.rpartition("/")[0] for path in nodes if path.endswith("/jc")}
    in_parts = {path[1:] for path in in_parts if (group := root.get(path[1:])) and group.has("MATLAB_sparse")}
    left_out += [f"{path} (it is a sparse matrix of complex numbers)" for path in sorted(in_parts)]
    variables = [each for each in variables if each.path.rpartition("/")[0] not in in_parts]
    if not variables:
        causes = [*left_out, *(f"{error.path} ({error.cause})" for error in scan.bad)]
        return FileLayout("nothing", refusal=f"it has no variable that is an array: {some(causes, 3) or 'it is empty'}")

    def with_the_rest(layout: FileLayout, *alternatives: FileLayout) -> FileLayout:
        return replace(
            layout,
            side_arrays=(*layout.side_arrays, *(error.path for error in scan.bad if error.path)),  # to be reported
            not_data=("/#refs#", "/#subsystem#"),
            notes=(_REVERSED,),
            warnings=tuple(f"left out: {each}" for each in left_out),
            alternatives=alternatives,
        )

    best, *others = _layouts(variables)
    layout = with_the_rest(best, *others)
    sides = _squeezed(nodes[f"/{best.main}"].shape) if best.doubt and not best.refusal else ()
    if len(sides) == 2 and sides[0] == sides[1]:  # a picture rather than a table, if a folder is full of them
        picture = replace(others[-1], main=best.main, side_arrays=best.side_arrays)  # the whole file
        return replace(layout, in_many_files=with_the_rest(picture, layout, *others[:-1]))
    return layout


def _layouts(variables: Sequence[_MatlabVariable]) -> list[FileLayout]:
    """Return the possible layouts of these variables, the likeliest first."""
    largest_first = sorted(variables, key=lambda each: -each.nbytes)
    splits = list(dict.fromkeys(filter(None, (split_word(each.path) for each in largest_first))))
    if len(splits) < 2:
        return _by_axis(variables)
    layouts = []
    for split in splits:
        own = [each for each in variables if split_word(each.path) == split]
        shared = tuple(f"/{each.path}" for each in variables if not split_word(each.path))
        layout = _by_axis(own)[0]
        layouts.append(replace(layout, side_arrays=layout.side_arrays + shared))
    layouts[0] = replace(layouts[0], refusal=f"it has variables for each split ({some(splits)})")
    return layouts


def _by_axis(variables: Sequence[_MatlabVariable]) -> list[FileLayout]:
    arrays = (each for each in variables if _squeezed(each.shape))
    main = max(arrays, key=lambda each: each.nbytes, default=None)
    whole = replace(along("a whole file", {each.path: 0 for each in variables}), is_one_sample=True)
    if main is None:
        return [whole]
    axes = [axis for axis, size in enumerate(main.shape) if size > 1]
    voters = {axis: _voters(main, axis, variables) for axis in axes}
    # Labels outweigh any number of other variables, which may as well describe the features.
    votes = {axis: (any(target_in(each.path) for each in own), len(own)) for axis, own in voters.items()}
    ends = [axis for axis in axes if axis in (axes[0], axes[-1]) or votes[axis] > max(votes[axes[0]], votes[axes[-1]])]
    if main.shape[ends[-1]] >= _FAR_LONGER * main.shape[ends[0]]:
        ends.reverse()
    ends.sort(key=lambda axis: votes[axis], reverse=True)
    layouts = [_along(main, axis, variables) for axis in ends]
    if len(ends) == 1 or votes[ends[0]][0] > votes[ends[1]][0] or (voters[ends[0]] and not voters[ends[1]]):
        return layouts[:1]
    doubt = "its variables do not settle which axis counts the samples"
    return [replace(layouts[0], doubt=doubt), *layouts[1:], whole]


def _voters(main: _MatlabVariable, axis: int, variables: Sequence[_MatlabVariable]) -> list[_MatlabVariable]:
    """Return the other variables that have a value for each index of this axis."""
    # One that is shaped like a single sample along another axis, as a mean image is, speaks against this one.
    rest = [_squeezed(main.shape[1:]), _squeezed(main.shape[:-1])]
    voters = []
    for each in variables:
        is_like_a_sample = len(_squeezed(each.shape)) > 1 and _squeezed(each.shape) in rest
        is_statistic = any(map(_STATISTIC.fullmatch, words_in(each.path)))
        has_axis = each.axis_like(main, axis) is not None
        if each is not main and has_axis and not is_like_a_sample and not is_statistic:
            voters.append(each)
    return voters


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _along(main: _MatlabVariable, axis: int, variables: Sequence[_MatlabVariable]) -> FileLayout:
    axes = {each.path: axis if each is main else each.axis_like(main, axis) for each in variables}
    indices = ["i" if each == axis else ":" for each in reversed(range(len(main.shape)))]
    return along(f"{main.path}({', '.join(indices)})", axes, main.path)
