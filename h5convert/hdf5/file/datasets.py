"""Describes the datasets of one open file as plain nodes, before any convention is applied."""

import posixpath
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from h5py import h5a, h5d, h5g, h5r, h5t

from h5convert.common import globs
from h5convert.common.memory import Array
from h5convert.common.words import encode, shell_command
from h5convert.errors import BadSource
from h5convert.hdf5.file import attributes, placement, types
from h5convert.hdf5.file.links import Absent, Dangling, Object
from h5convert.hdf5.file.opening import Unreadable
from h5convert.hdf5.file.tree import Tree, join
from h5convert.model.boxes import Box, crop
from h5convert.model.catalog import Leaf, Node

Read = Callable[[Node, Box], Array]
"""A function that returns the values in a box of a node, as `Reader.read` does."""

_VARIABLE_ELEMENT = 16  # the bytes that the file holds for one: its length, and where its values are


class Opened(NamedTuple):
    """An open dataset with its shape and type. A file may have millions, so HDF5 is asked for these only once."""

    id: h5d.DatasetID
    path: str
    shape: tuple[int, ...] | None  # None for a null dataspace
    type_id: h5t.TypeID


def opened(dataset: h5d.DatasetID, path: str) -> Opened:
    return Opened(dataset, path, dataset.shape, dataset.get_type())


class Datasets:
    """Looks up the datasets of one file by path, and reports those that cannot be read."""

    def __init__(self, tree: Tree, direct: bool, excluded: Callable[[str], bool], read: Read) -> None:
        self.tree = tree
        self.excluded = excluded
        self._direct = direct
        self._read = read
        self._last_group: tuple[str, Object] = ("", None)

    def nodes(self, dataset: Opened, leaves: Sequence[Leaf]) -> list[Node]:
        """Return a node for each of these leaves of a dataset, and report those that cannot be read."""
        _, path, shape, type_id = dataset
        readable = []
        for leaf in leaves:
            if leaf.problem:
                self.refuse("/".join((path, *leaf.members)), leaf.problem)
            else:
                readable.append(leaf)
        if not readable or shape is None:
            return []
        itemsize = _size_in_file(type_id, readable[0])
        try:
            where, address, stored = placement.examine(self.tree, dataset.id, path, shape, itemsize)
        except Unreadable as error:
            self.refuse(path, str(error), error.passing)
            return []
        if not self._direct:
            where = where._replace(direct=False)
        return [Node(self.tree.file, path, shape + leaf.shape, leaf, where, address, stored) for leaf in readable]

    def refuse(self, path: str, cause: str, passing: bool = False) -> None:
        """Report an object that makes the file a bad source, unless the user excludes that object."""
        remedy = f"To convert the rest, add {shell_command(['--exclude', globs.escape(path)])}"
        self.tree.scan.bad.append(BadSource(self.tree.file, path, f"{cause}. {remedy}", passing=passing))

    def get(self, path: str) -> Object | None:
        """Return the object at an absolute path, or None."""
        try:
            obj, _, members = self.tree.descend(self.tree.get("/"), "/", globs.levels(path))
        except (Absent, Dangling):
            return None
        return None if members else obj

    def has(self, path: str) -> bool:
        """Return whether an object exists at this path. Its group must exist."""
        return bool(self._group_of(path).links.exists(encode(posixpath.basename(path))))

    def _group_of(self, path: str) -> h5g.GroupID:
        parent = posixpath.dirname(path)
        if parent != self._last_group[0]:
            self._last_group = (parent, self.tree.get(parent))
        return self._last_group[1]

    def plain(self, path: str, members: tuple[str, ...] = ()) -> Node | None:
        """Return the node of the dataset at an absolute path, or of one of its members.

        Return None if there is none.
        """
        obj = self.get(path)
        if not isinstance(obj, h5d.DatasetID):
            return None
        dataset = opened(obj, path)
        leaves = [leaf for leaf in types.leaves(dataset.type_id) if leaf.members == members and not leaf.skip]
        return next(iter(self.nodes(dataset, leaves)), None)

    def attribute_of_group(self, path: str, name: str) -> object:
        """Return an attribute of the group that holds the object at this path, or None."""
        return attributes.value(self._group_of(path), name)

    def sibling_named_by(self, obj: Object, path: str, attribute: str) -> str | None:
        """Follow a reference in an attribute, and return the path of its target if that lies in the same group as
        `path`.
        """
        if not h5a.exists(obj, encode(attribute)):
            return None
        reference = h5a.open(obj, encode(attribute))
        if reference.shape != () or reference.get_type().get_class() != h5t.REFERENCE:
            return None
        value = np.empty((), reference.dtype)
        reference.read(value)
        target = h5r.dereference(value[()], obj)
        group = posixpath.dirname(path)
        siblings = (join(group, name) for name in self.tree.names(self._group_of(path), group))
        return next((sibling for sibling in siblings if target is not None and self.get(sibling) == target), None)

    def values(self, node: Node, box: Box | None = None) -> Array:
        """Return a copy of a node's values: those in a box, or by default all."""
        return self._read(node, box or crop(node.shape).box).copy()


def _size_in_file(type_id: h5t.TypeID, leaf: Leaf) -> int:
    if leaf.width or leaf.members or leaf.shape:
        return int(type_id.get_size())
    return _VARIABLE_ELEMENT


def is_integer_vector(node: Node) -> bool:
    return len(node.shape) == 1 and node.leaf.element == "number" and node.leaf.dtype[1] in "iu"
