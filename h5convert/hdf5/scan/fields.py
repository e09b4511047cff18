"""Looks up what one `-f` names: a dataset, a group, an attribute, or where a sample comes from."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from h5py import h5a

from h5convert.common.memory import objects
from h5convert.common.words import encode, nearest, some
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.links import Absent, Dangling, Object
from h5convert.hdf5.file.tree import Tree, join
from h5convert.hdf5.scan.nodes import NodeFinder, NodeOptions
from h5convert.hdf5.structures import images
from h5convert.model import globs, splits
from h5convert.model.captures import captures, fill
from h5convert.model.catalog import MEMORY, Node, in_memory, number_leaf
from h5convert.model.structures import Categorical
from h5convert.model.syntax import IMAGE_CASTS, FieldSpec, escape

_SEARCHED_FOR_ATTRIBUTES = 200  # objects


class Unfit(Exception):
    """A field that cannot be had from a file. The message says why."""


class Lacking(Unfit):
    """A field that is not there."""


def look_up(finder: NodeFinder, start: Object, origin: str, spec: FieldSpec, reading: NodeOptions) -> dict[str, Node]:
    """The nodes of a field whose path begins at `start`, which lies at `origin`. Raises Unfit."""
    tree = finder.tree
    try:
        obj, path, members = tree.descend(start, origin, globs.levels(spec.path))
        if spec.attribute:
            nodes = _attribute(tree, obj, path, members, spec, reading.spec)
        else:
            nodes = finder.named(obj, path, members, spec.name, reading)
        if spec.cast in IMAGE_CASTS:
            return {name: images.find(node, name) or node for name, node in nodes.items()}
        return nodes
    except Absent as error:
        hint = str(error) or tree.hint(spec.path, origin)
        raise Lacking(f"{_wanted(origin, spec)} does not exist. {hint}") from None
    except (Dangling, attributes.Unusable) as error:
        raise Unfit(f"{_wanted(origin, spec)} cannot be converted: {error}. Leave it out.") from None


def _wanted(origin: str, spec: FieldSpec) -> str:
    path = join(origin, spec.path.lstrip("/"))
    return f"{path}@{spec.attribute}" if spec.attribute else path


def _attribute(tree: Tree, obj: Object, path: str, members: list[str], spec: FieldSpec, number: int) -> dict[str, Node]:
    name = spec.attribute or ""
    if members or not h5a.exists(obj, encode(name)):
        raise Absent(_attribute_hint(tree, obj, path, name))
    leaves = attributes.read(h5a.open(obj, encode(name)), lambda lost, cause: tree.skip(f"{path}@{lost}", cause))
    is_empty = not leaves or all(leaf.element == "text" and values.tolist() == b"" for leaf, values in leaves)
    if is_empty and spec.cast and spec.cast.startswith("float"):  # which is how many files say that a label is missing
        leaves = [(number_leaf(np.dtype(spec.cast)), np.array(np.nan, spec.cast))]
    if not leaves:
        raise Dangling("a null dataspace holds no data")
    nodes = {}
    for leaf, values in leaves:
        node = Node(tree.file, f"{path}@{name}", values.shape, leaf, MEMORY, spec=number, values=values)
        nodes["/".join((spec.name, *leaf.members))] = node
    return nodes


def _attribute_hint(tree: Tree, obj: Object, path: str, name: str) -> str:
    """Help with an attribute that is mistyped, or that belongs to something below."""
    if own := attributes.names(obj):
        return nearest(name, own)
    below = islice(tree.walk(obj, path, lambda path: False), _SEARCHED_FOR_ATTRIBUTES)
    found = {f"{escape(place)}@{escape(each)}": each for place, member in below for each in attributes.names(member)}
    if not found:
        return "It has no attributes, nor has anything below it."
    likely = [field for field, each in found.items() if each.casefold() == name.casefold()]
    return f"It has no attributes, but below it there {'is' if likely else 'are'} {some(likely or list(found))}."


def with_captures(spec: FieldSpec, root_globs: Sequence[str], root: str, tree: Tree, start: Object) -> FieldSpec:
    """A field with what the root's stars matched in place of its own. A name that really has a `*` goes first."""
    captured = captures(root_globs, root)
    if not captured or _exists(tree, start, spec.path):
        return spec
    stars = len(spec.around_stars) - 1
    if stars > len(captured):
        raise Unfit(f"-f {spec.text!r} has {stars} stars, and the glob of --root only {len(captured)}.")
    return replace(spec, path=fill(spec.around_stars, captured))


def _exists(tree: Tree, start: Object, path: str) -> bool:
    try:
        _, _, members = tree.descend(start, "/", globs.levels(path))
    except (Absent, Dangling):
        return False
    return not members


def origin_node(spec: FieldSpec, number: int, file: str, root: str, base: str) -> Node:
    """`@@folder` and the like: a number with one name, or that name as text. `base` is the folder of all sources."""
    folder, file_name = os.path.split(file)
    if spec.origin == "folder":
        name = os.path.basename(folder)
    elif spec.origin == "file":
        name = os.path.splitext(file_name)[0]
    elif spec.origin == "root":
        name = posixpath.basename(root) or "/"
    elif split := splits.split_of(base, file.removeprefix(base).replace(os.sep, "/"), root):
        name = split
    else:
        subject = "its name does not say" if root == "/" else f"neither its name nor {root} says"
        raise Unfit(
            f"-f {spec.text!r}: {subject} whether it is train, val or test. "
            "Rename it, move it into a folder of that name, or leave it out."
        )
    path = f"@@{spec.origin}"
    if spec.cast in ("str", "bytes"):
        return in_memory(path, objects([encode(name)]).reshape(()))._replace(spec=number)
    if spec.origin == "split":
        code = in_memory(path, np.array(splits.NUMBERS[name], np.int64))
        return code._replace(leaf=code.leaf._replace(enum=((name, splits.NUMBERS[name]),)), spec=number)
    code = in_memory(path, np.zeros((), np.int64))  # the plan numbers these
    return code.made_by(Categorical(code, (name,)), code.leaf)._replace(spec=number)
