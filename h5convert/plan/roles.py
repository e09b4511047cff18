"""Decides, once for all roots, what each dataset is: a value of each row, of each episode, or a side array."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from h5convert.common import globs
from h5convert.common.words import format_shape, shell_command, some
from h5convert.errors import Refused
from h5convert.model.boxes import Cropped, crop
from h5convert.model.catalog import Node, Root
from h5convert.model.selector import FixableRefusal, Selector
from h5convert.model.structures import categories_of, fold_of

_MOST_OPTIONS = 8  # in a message

Extent = tuple[int, ...]
"""The number of rows of a node. If its episodes are stacked on an axis, their number comes first."""


class Role(Enum):
    """What a dataset holds: a value for each row, for each episode or for the whole root, or else a side array."""

    ROW = "row"
    EPISODE = "episode"
    WHOLE = "whole"  # one value for the whole root
    TABLE = "table"  # the rows that a lookup picks from
    SIDE = "side"


class Axes:
    """Works out which axis of a node counts rows, and which counts episodes, under a selection."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.stacked = selector.segments == "axis"  # axis 0 counts episodes, and the next one rows
        self.axis = selector.axis or (1 if self.stacked else 0)
        self.has_rows = selector.sample != "segment" or selector.segments is not None

    def cropped(self, node: Node) -> Cropped:
        if node.spec < 0 or fold_of(node):  # a fold has applied its crop
            return crop(node.shape)
        spec = self.selector.specs[node.spec]
        try:
            return crop(node.shape, spec.crop)
        except IndexError as error:
            raise Refused(
                f"{node.place}: -f {spec.text!r} does not fit the shape {format_shape(node.shape)}: {error}."
            ) from None

    def is_table(self, node: Node) -> bool:
        return node.spec >= 0 and self.selector.specs[node.spec].lookup is not None

    def row_axis(self, cropped: Cropped) -> int | None:
        axis = cropped.sample_axis(self.axis)
        if self.stacked and (axis == 0 or not cropped.has_first_axis):
            return None
        return axis

    def episode_axis(self, cropped: Cropped) -> int | None:
        if self.stacked:
            return 0 if cropped.has_first_axis else None
        return cropped.sample_axis(self.axis)

    def extent(self, node: Node) -> Extent | None:
        cropped = self.cropped(node)
        axis = self.row_axis(cropped)
        if axis is None:
            return None
        shape = cropped.shape
        return (shape[0], shape[axis]) if self.stacked else (shape[axis],)

    def extent_of_largest(self, nodes: Iterable[Node]) -> Extent | None:
        counted = [node for node in nodes if self.extent(node)]
        return self.extent(max(counted, key=dataset_bytes)) if counted else None


@dataclass(frozen=True)
class Roles:
    """The role of each dataset by name. It is the same in all roots."""

    axes: Axes
    of: dict[str, Role]

    def named(self, role: Role) -> list[str]:
        return [name for name, own in self.of.items() if own is role]

    def doubts(self, root: Root) -> Iterator[str]:
        """Yield a warning for each stacked field that is taken as one value per episode, though it nearly has one per
        row.
        """
        if not self.axes.stacked:
            return
        leader = self.named(Role.ROW)[0]
        extent = self.axes.extent(root.nodes[leader])
        for name in self.named(Role.EPISODE):
            own = self.axes.extent(root.nodes[name])
            if extent and own and abs(own[1] - extent[1]) <= 1:
                yield (
                    f"{root.nodes[name].place} does not always have as many rows as {leader!r}, so it is "
                    "one value for each episode. If that is wrong, crop the longer one, as in 'obs[:, :-1]'"
                )


def assign_roles(roots: Sequence[Root], selector: Selector) -> Roles:
    """Decide the role of each dataset, by the first root that holds any data."""
    _check_names(roots, selector)
    axes = Axes(selector)
    first = next((root for root in roots if any(node.nbytes for node in root.nodes.values())), roots[0])
    if not axes.has_rows:
        return Roles(
            axes, {name: Role.TABLE if axes.is_table(node) else Role.WHOLE for name, node in first.nodes.items()}
        )
    roles = Roles(axes, _by_crop(axes, first, roots) if selector.fields else by_length(axes, first))
    counted = [axes.cropped(first.nodes[name]) for name in roles.named(Role.ROW)]
    only_vectors = all(len(each.axes) == 1 and each.marked is None for each in counted)
    if not counted and roles.named(Role.TABLE):
        raise Refused(f"{first.place}: nothing that is selected says how many samples there are. Add a field with -f.")
    if not counted or (only_vectors and axes.axis not in (0, -1) and not selector.fold and not roles.named(Role.TABLE)):
        raise FixableRefusal(
            f"{first.place}: nothing that is selected has an axis {axes.axis} to count samples along. "
            "Choose another --axis, or make each segment one sample with --sample segment.",
            replace(selector, sample="segment", segments=None, axis=None),
        )
    return roles


def by_length(axes: Axes, root: Root) -> dict[str, Role]:
    """Assign roles without `-f`: what is as long as the largest dataset is a field, unless it names the values of a
    categorical.
    """
    name_lists = set()
    for categories in filter(None, map(categories_of, root.nodes.values())):
        name_lists |= {categories.path, categories.full_path}
    extent = axes.extent_of_largest(node for node in root.nodes.values() if node.path not in name_lists)

    def role(node: Node) -> Role:
        if not extent or node.path in name_lists:
            return Role.SIDE
        if axes.extent(node) == extent:
            return Role.ROW
        if axes.stacked and node.shape[:1] == extent[:1]:
            return Role.EPISODE
        return Role.SIDE

    return {name: role(node) for name, node in root.nodes.items()}


def _by_crop(axes: Axes, first: Root, roots: Sequence[Root]) -> dict[str, Role]:
    """Assign roles with `-f`: everything named is a field, and its crop decides of which kind."""
    roles = {}
    for name, node in first.nodes.items():
        cropped = axes.cropped(node)
        is_attribute = axes.selector.specs[node.spec].attribute is not None
        if axes.is_table(node):
            roles[name] = Role.TABLE
        elif is_attribute or (cropped.marked is None and not cropped.has_first_axis):
            roles[name] = Role.WHOLE
        elif axes.extent(node):
            roles[name] = Role.ROW
        elif axes.stacked:
            roles[name] = Role.EPISODE
        else:
            raise Refused(
                f"{node.place}: the shape {format_shape(cropped.shape)} has no axis {axes.axis}. "
                "Mark this field's sample axis with *, as in 'x[:, *]'."
            )
    if axes.selector.segments:
        counted = [name for name, role in roles.items() if role is Role.ROW]
        for root in roots:
            roles |= dict.fromkeys(_per_episode(axes, root, counted), Role.EPISODE)
    return roles


def _per_episode(axes: Axes, root: Root, names: list[str]) -> list[str]:
    """Return the fields of a root that have one row for each episode, and cannot have one for each row."""
    extents = {name: axes.extent(root.nodes[name]) for name in names}
    if not root.episodes:
        rows = axes.extent_of_largest(root.nodes[name] for name in names)
        return [name for name, extent in extents.items() if extent != rows]
    episodes = len(root.episodes.bounds)
    if root.episodes.rows == episodes or set(extents.values()) == {(episodes,)}:
        return []  # each episode is one row
    return [name for name, extent in extents.items() if extent == (episodes,)]


def _check_names(roots: Sequence[Root], selector: Selector) -> None:
    first = roots[0]
    other = next((root for root in roots if root.nodes.keys() != first.nodes.keys()), None)
    if other is None:
        return
    odd = sorted(other.nodes.keys() ^ first.nodes.keys())
    has, lacks = (other, first) if odd[0] in other.nodes else (first, other)
    theirs = some([repr(name) for name in odd if name in has.nodes])
    message = f"{has.place} has {theirs}, and {lacks.place} does not. Every segment needs the same datasets"
    shared = set(first.nodes).intersection(*(root.nodes for root in roots))
    if not shared or selector.fields:
        raise Refused(f"{message}: name the shared ones with -f, or convert these sources apart.")
    extra = sorted({globs.escape(name) for root in roots for name in root.nodes.keys() - shared})
    options = shell_command(word for name in extra[:_MOST_OPTIONS] for word in ("--keep", name))
    remedy = f"store all that some lack as side arrays with {options}, or use --exclude."
    if not selector.skip_incomplete:
        remedy += " --skip-incomplete leaves out the segments that lack a field."
    raise FixableRefusal(f"{message}: {remedy}", replace(selector, keep=(*selector.keep, *extra)), is_harmless=True)


def dataset_bytes(node: Node) -> int:
    """Return the uncompressed size of the whole dataset, of which a node may be one member."""
    if not node.leaf.members:
        return node.nbytes
    return max(node.nbytes, math.prod(node.shape[: node.rank]) * node.placement.itemsize)
