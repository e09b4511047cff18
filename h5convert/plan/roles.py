"""Decides, once for all roots, what each dataset is: a value of each row, of each episode, or a side array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum

from h5convert.common.words import format_shape, shell_command, some
from h5convert.errors import Refused
from h5convert.model import globs
from h5convert.model.boxes import Cropped, crop
from h5convert.model.catalog import Node, Root
from h5convert.model.selector import Mendable, Selector


class Role(Enum):
    ROW = "row"
    EPISODE = "episode"
    WHOLE = "whole"  # one value for the whole root
    SIDE = "side"


class Roles:
    def __init__(self, roots: Sequence[Root], selector: Selector) -> None:
        self.selector = selector
        self.stacked = selector.segments == "axis"  # axis 0 counts episodes, and the next one rows
        self.axis = (selector.axis or 1) if self.stacked else selector.axis or 0
        self.has_rows = selector.sample != "segment" or selector.segments is not None
        self._check_names(roots)
        first = next((root for root in roots if any(node.nbytes for node in root.nodes.values())), roots[0])
        if not self.has_rows:
            self.of = dict.fromkeys(first.nodes, Role.WHOLE)
        elif selector.fields:
            self.of = self._named(first, roots)
        else:
            self.of = self._by_length(first)
        self.row_fields = [name for name, role in self.of.items() if role is Role.ROW]
        counted = [self.cropped(first.nodes[name]) for name in self.row_fields]
        only_vectors = self.axis not in (0, -1) and all(len(each.axes) == 1 and each.marked is None for each in counted)
        if self.has_rows and (not counted or only_vectors):
            raise Mendable(
                f"{first.place}: nothing that is selected has an axis {self.axis} to count samples along. "
                "Choose another --axis, or make each segment one sample with --sample segment.",
                replace(selector, sample="segment", segments=None, axis=None),
            )

    def doubts(self, root: Root) -> Iterator[str]:
        """Stacked fields that are taken as one value for each episode, though they nearly have one for each row."""
        extent = self.extent(root.nodes[self.row_fields[0]]) if self.stacked else None
        for name, role in self.of.items() if extent else ():
            own = self.extent(root.nodes[name])
            if extent and own and role is Role.EPISODE and abs(own[1] - extent[1]) <= 1:
                yield (
                    f"{root.nodes[name].place} does not always have as many rows as {self.row_fields[0]!r}, so it is "
                    "one value for each episode. If that is wrong, crop the longer one, as in 'obs[:, :-1]'"
                )

    def cropped(self, node: Node) -> Cropped:
        if node.spec < 0:
            return crop(node.shape)
        spec = self.selector.specs[node.spec]
        try:
            return crop(node.shape, spec.crop)
        except IndexError as error:
            raise Refused(
                f"{node.place}: -f {spec.text!r} does not fit the shape {format_shape(node.shape)}: {error}."
            ) from None

    def row_axis(self, cropped: Cropped) -> int | None:
        axis = cropped.sample_axis(self.axis)
        return None if self.stacked and (axis == 0 or cropped.axes[:1] == (None,)) else axis

    def extent(self, node: Node) -> tuple[int, ...] | None:
        """A node's rows, behind its episodes if those are an axis."""
        cropped = self.cropped(node)
        axis = self.row_axis(cropped)
        return None if axis is None else (*cropped.shape[: self.stacked], cropped.shape[axis])

    def episode_axis(self, cropped: Cropped) -> int | None:
        if self.stacked:
            return 0 if cropped.axes[:1] not in ((), (None,)) else None
        return cropped.sample_axis(self.axis)

    def _largest(self, nodes: Sequence[Node]) -> tuple[int, ...] | None:
        counted = [node for node in nodes if self.extent(node)]
        return self.extent(max(counted, key=dataset_bytes)) if counted else None

    def _by_length(self, root: Root) -> dict[str, Role]:
        extent = self._largest(list(root.nodes.values()))

        def role(node: Node) -> Role:
            if extent and self.extent(node) == extent:
                return Role.ROW
            return Role.EPISODE if self.stacked and extent and node.shape[:1] == extent[:1] else Role.SIDE

        return {name: role(node) for name, node in root.nodes.items()}

    def _named(self, first: Root, roots: Sequence[Root]) -> dict[str, Role]:
        roles = {}
        for name, node in first.nodes.items():
            cropped = self.cropped(node)
            attribute = self.selector.specs[node.spec].attribute
            if attribute or (cropped.marked is None and cropped.axes[:1] in ((), (None,))):
                roles[name] = Role.WHOLE
            elif self.extent(node):
                roles[name] = Role.ROW
            elif self.stacked:
                roles[name] = Role.EPISODE
            else:
                raise Refused(
                    f"{node.place}: the shape {format_shape(cropped.shape)} has no axis {self.axis}. "
                    "Mark this field's sample axis with *, as in 'x[:, *]'."
                )
        if self.selector.segments:
            counted = [name for name, role in roles.items() if role is Role.ROW]
            for root in roots:
                roles |= dict.fromkeys(self._per_episode(root, counted), Role.EPISODE)
        return roles

    def _per_episode(self, root: Root, names: list[str]) -> list[str]:
        """The fields of a root that cannot be per row, and have one row for each episode."""
        extents = {name: self.extent(root.nodes[name]) for name in names}
        if not root.episodes:
            rows = self._largest([root.nodes[name] for name in names])
            return [name for name, extent in extents.items() if extent != rows]
        episodes = (len(root.episodes.bounds),)
        if root.episodes.rows == episodes[0] or set(extents.values()) == {episodes}:
            return []
        return [name for name, extent in extents.items() if extent == episodes]

    def _check_names(self, roots: Sequence[Root]) -> None:
        first = roots[0]
        for root in roots:
            if root.nodes.keys() == first.nodes.keys():
                continue
            odd = sorted(root.nodes.keys() ^ first.nodes.keys())
            has, lacks = (root, first) if odd[0] in root.nodes else (first, root)
            theirs = some([repr(name) for name in odd if name in has.nodes])
            message = f"{has.place} has {theirs}, and {lacks.place} does not. Every segment needs the same datasets"
            shared = set(first.nodes).intersection(*(each.nodes for each in roots))
            if not shared or self.selector.fields:
                raise Refused(f"{message}: name the shared ones with -f, or convert these sources apart.")
            extra = sorted({globs.escape(name) for each in roots for name in each.nodes.keys() - shared})
            options = shell_command(word for name in extra[:8] for word in ("--keep", name))
            raise Mendable(
                f"{message}: store all that some lack as side arrays with {options}, or use --exclude.",
                replace(self.selector, keep=(*self.selector.keep, *extra)),
            )


def dataset_bytes(node: Node) -> int:
    """The uncompressed size of the whole dataset, of which a node may be one member."""
    if not node.leaf.members:
        return node.nbytes
    return max(node.nbytes, math.prod(node.shape[: node.rank]) * node.placement.itemsize)
