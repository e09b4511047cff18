"""Sequences and episodes inside flat arrays."""

import re

import numpy as np

from h5convert.common.words import some
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.guesses.contents import Contents, as_field, last_name, length
from h5convert.layouts.layout import Confidence, Layout
from h5convert.model.boxes import crop
from h5convert.model.catalog import Node
from h5convert.model.selector import Selector

SHORTEST_SEQUENCE = 3  # shorter arrays differ by one for many reasons
_MOST_OFFSETS = 10_000_000  # that are read for a guess
_FLAG = re.compile(r"(is_)?(terminals?|timeouts?|dones?|terminat(ed|ions?)|truncat(ed|ions?)|last|(episode_)?ends?)")
_BOUNDARY = re.compile(r"episode|traj|demo|seq|ends|len")


def compressed_rows(contents: Contents) -> list[Layout]:
    """The entries of a sparse matrix are no samples, even if it does not declare its shape."""
    parent = contents.main.path.rpartition("/")[0]
    values, indices, starts = (contents.datasets.get(f"{parent}/{name}") for name in ("data", "indices", "indptr"))
    if not (values and indices and starts and starts.shape and contents.main.path in (values.path, indices.path)):
        return []
    per_row = [node for node in contents.datasets.values() if length(node) == starts.shape[0] - 1 != contents.rows]
    fields = [values, indices, *per_row]
    selector = Selector(
        fields=tuple(as_field(node.path) for node in fields),
        keep=contents.keep_all_but([*fields, starts]),
        segments=f"offsets:{as_field(starts.path)}",
        sample="segment",
    )
    return [Layout(f"a sparse matrix in {parent or '/'}", selector, Confidence.CERTAIN)]


def off_by_one(contents: Contents) -> list[Layout]:
    """T+1 observations beside T actions. As flat rows, one of the two would be in no sample."""
    for other in (contents.rows - 1, contents.rows + 1):
        odd = [node for node in contents.datasets.values() if length(node) == other and _may_be_steps(node, contents)]
        if not odd or min(contents.rows, other) < SHORTEST_SEQUENCE:
            continue
        steps = min(contents.rows, other)
        used = [node for node in contents.datasets.values() if length(node) == contents.rows or node in odd]
        fields = []
        for node in used:
            if length(node) == steps:
                fields.append(as_field(node.path))
            else:
                fields += shifted_fields(node.path[1:], f"/next_{node.path[1:]}" in contents.datasets)
        names = some([node.path[1:] for node in odd], 3)
        what = f"a sequence with lengths off by one ({names}: {other:,} rows, against {contents.rows:,})"
        return [Layout(what, Selector(tuple(fields), contents.keep_all_but(used)), Confidence.CERTAIN)]
    return []


def _may_be_steps(node: Node, contents: Contents) -> bool:
    """Not offsets; not the coordinates of another axis; and not the same dataset of another episode."""
    if node.leaf.element != "number" or node.path.endswith(("indptr", "offsets")):
        return False
    if len(node.shape) == 1 and node.shape[0] in contents.main.shape[1:] and not _is_named_like_a_step(node):
        return False
    parent = node.path.rpartition("/")[0]
    main_parent, _, main_name = contents.main.path.rpartition("/")
    is_twin_group = parent != main_parent and f"{parent}/{main_name}" in contents.datasets
    return not is_twin_group


def _is_named_like_a_step(node: Node) -> bool:
    return last_name(node).startswith(("act", "reward")) or bool(_FLAG.fullmatch(last_name(node)))


def shifted_fields(name: str, next_is_taken: bool) -> list[str]:
    """This step and the next, of a sequence that is one longer than the samples."""
    path = as_field(name)
    following = f"{path}+1" if next_is_taken else f"next_{path}"
    return [f"{path}={path}[:-1]", f"{following}={path}[1:]"]


def boundaries(contents: Contents) -> list[Layout]:
    """Integers that cover all rows exactly, as offsets, stops or lengths, mark episodes."""
    layouts = []
    for node in contents.datasets.values():
        if contents.rows and (rule := _boundary_rule(node, contents.rows)):
            selector = Selector(segments=f"{rule}:{as_field(node.path)}")
            layouts.append(Layout(f"episodes with {rule} in {node.path[1:]}", selector, Confidence.LIKELY))
    return layouts


def _boundary_rule(node: Node, rows: int) -> str | None:
    if not node.shape or node.leaf.element != "number" or np.dtype(node.leaf.dtype).kind not in "iu":
        return None
    is_list = len(node.shape) == 1
    is_ranges = node.shape[1:] == (2,)
    count = node.shape[0] * (2 if is_ranges else 1)
    if not (is_list or is_ranges) or not 1 < count <= _MOST_OFFSETS or node.shape[0] == rows:
        return None
    with Reader() as reader:
        values = reader.read(node, crop(node.shape).box).reshape(-1).astype(np.int64)
    steps = np.diff(values, prepend=0)
    rises_to_the_end = (steps >= 0).all() and values[-1] == rows
    gaps = steps[:1] if is_list else steps[::2]  # before the first offset, or before each range
    if rises_to_the_end and not gaps.any():
        return "offsets"
    # Stops and lengths fit by chance too easily, so their name must speak for them.
    if not is_list or not _BOUNDARY.search(node.path.lower()):
        return None
    if rises_to_the_end:
        return "stops"
    return "lengths" if (values >= 0).all() and values.sum() == rows else None


def flags(contents: Contents) -> list[Layout]:
    """A flag for each row, named like `terminals` or `done`, ends episodes."""
    names = [
        node.path[1:]
        for node in contents.as_long_as_main()
        if node.leaf.element == "number" and node.shape[1:] in ((), (1,)) and _FLAG.fullmatch(last_name(node))
    ]
    if not names:
        return []
    selector = Selector(segments="ends:" + ",".join(map(as_field, names)))
    return [Layout(f"episodes that end at the flags in {' and '.join(names)}", selector, Confidence.LIKELY)]
