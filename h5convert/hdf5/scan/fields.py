"""Looks up what the options name within a root: the fields of `-f`, the episodes of `--segments`, and legends."""

import contextlib
import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import h5py
import numpy as np
from h5py import h5a, h5d, h5g

from h5convert.common import globs
from h5convert.common.memory import Array, Indices, objects
from h5convert.common.words import encode, format_shape, nearest, some
from h5convert.errors import Refused
from h5convert.hdf5.conventions import images
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets
from h5convert.hdf5.file.links import Absent, Dangling, Object
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import Tree, join
from h5convert.hdf5.read.blocks import array_blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.scan.nodes import NodeFinder, NodeOptions
from h5convert.model import splits
from h5convert.model.boxes import Piece, crop
from h5convert.model.captures import captures, fill
from h5convert.model.catalog import MEMORY, Episodes, Node, in_memory, number_leaf
from h5convert.model.settings import must_agree
from h5convert.model.structures import Categorical
from h5convert.model.syntax import IMAGE_CASTS, FieldSpec, escape

_SEARCHED_FOR_ATTRIBUTES = 200  # objects

_MOST_MEMBERS = 256  # of a group that is searched. A larger one holds samples
_MOST_VALUES = 1 << 14


class Unfit(Exception):
    """A file cannot give a field. The message says why."""


class Lacking(Unfit):
    """A field does not exist in a file."""


def look_up(finder: NodeFinder, start: Object, origin: str, spec: FieldSpec, reading: NodeOptions) -> dict[str, Node]:
    """Return the nodes of a field by name, or raise Unfit. Its path begins at `start`, whose own path is `origin`."""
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
    """Return a sentence that helps with an attribute which is mistyped, or belongs to an object further down."""
    if own := attributes.names(obj):
        return nearest(name, own)
    below = islice(tree.walk(obj, path, lambda path: False), _SEARCHED_FOR_ATTRIBUTES)
    found = {f"{escape(place)}@{escape(each)}": each for place, member in below for each in attributes.names(member)}
    if not found:
        return "It has no attributes, nor has anything below it."
    likely = [field for field, each in found.items() if each.casefold() == name.casefold()]
    return f"It has no attributes, but below it there {'is' if likely else 'are'} {some(likely or list(found))}."


def with_captures(spec: FieldSpec, root_globs: Sequence[str], root: str, tree: Tree, start: Object) -> FieldSpec:
    """Replace the stars in a field's path by what the stars of `--root` matched, unless a name really has a `*`."""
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
    """Return the node of a field such as `@@folder`. `base` is the folder that all sources have in common.

    Its value is the name as text if the field is cast to text, and otherwise a number that stands for the name.
    """
    folder, file_name = os.path.split(file)
    if spec.origin == "folder":
        name = os.path.basename(folder)
    elif spec.origin == "file":
        name = os.path.splitext(file_name)[0]
    elif spec.origin == "root":
        name = posixpath.basename(root) or "/"
    elif spec.origin == "parent":
        name = posixpath.basename(posixpath.dirname(root)) or "/"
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


def read_episodes(kind: str, marks: Sequence[tuple[FieldSpec, list[Node]]], axis: int) -> Episodes:
    """Return the episodes that a `--segments` rule marks. `marks` has each path of the rule with its nodes."""
    if kind == "ends":
        return _from_flags([_piece(spec, nodes, axis) for spec, nodes in marks])
    spec, nodes = marks[0]
    return _from_offsets(kind, _piece(spec, nodes, 0))


def _piece(spec: FieldSpec, nodes: list[Node], axis: int) -> Piece:
    node = nodes[0]
    is_numeric = node.leaf.element == "number" and np.dtype(node.leaf.dtype).kind in "biuf"
    if len(nodes) > 1 or not is_numeric or node.entry_shape:
        raise Refused(f"{node.place}: --segments needs one dataset of numbers here.")
    try:
        cropped = crop(node.shape, spec.crop)
    except IndexError as error:
        raise Refused(f"{node.place}: {spec.text!r} does not fit its shape: {error}.") from None
    along = cropped.sample_axis(axis)
    if along is None:
        raise Refused(f"{node.place}: --segments needs an array, and this has the shape {format_shape(node.shape)}.")
    return Piece(node, cropped.along(along))


def _values(piece: Piece, dtype: str) -> Iterator[Array]:
    with Reader() as reader:
        yield from array_blocks(reader, piece, dtype)


def _between(edges: Indices) -> Indices:
    """Return a start and a stop for each stretch between two edges."""
    return np.stack([edges[:-1], edges[1:]], axis=1)


def _from_flags(pieces: list[Piece]) -> Episodes:
    rows = pieces[0].view.rows
    edges = [np.array([0, rows])]  # an unfinished tail counts
    for piece in pieces:
        if piece.view.rows != rows or math.prod(piece.view.shape) != 1:
            raise Refused(
                f"{piece.node.place}: --segments ends: needs one flag for each of the {rows:,} rows, "
                f"and this has the shape {format_shape(piece.node.shape)}."
            )
        done = 0
        for block in _values(piece, piece.node.leaf.dtype):
            if np.isnan(block).any():
                raise Refused(f"{piece.node.place}: a flag is NaN, which neither ends an episode nor continues it.")
            edges.append(np.flatnonzero(block) + done + 1)
            done += len(block)
    return Episodes(_between(np.unique(np.concatenate(edges))), rows, pieces[0].node.place)


def _from_offsets(kind: str, piece: Piece) -> Episodes:
    place = piece.node.place
    are_ranges = kind == "offsets" and piece.view.shape == (2,)
    if not are_ranges and piece.view.shape not in ((), (1,)):
        needs = "E+1 boundaries or (E, 2) ranges" if kind == "offsets" else "one number for each episode"
        raise Refused(
            f"{place}: --segments {kind}: needs {needs}, and this has the shape {format_shape(piece.node.shape)}."
        )
    start = np.array([] if kind == "offsets" else [0], np.int64)
    offsets = np.concatenate([start, *(block.reshape(-1) for block in _values(piece, "<i8"))])
    if kind == "lengths":
        offsets = np.cumsum(offsets)
    decreases = np.diff(offsets, prepend=0) < 0
    if decreases.any():
        at = int(decreases.argmax())
        row = at // 2 if are_ranges else at
        fault = "is negative" if offsets[at] < 0 else f"comes after {offsets[at - 1]:,}"
        raise Refused(
            f"{place}: the offset {offsets[at]:,} in row {row:,} {fault}. "
            "Offsets must not decrease, and episodes must not overlap."
        )
    return Episodes(offsets.reshape(-1, 2) if are_ranges else _between(offsets), None, place)


def legends_in(datasets: Datasets, group: Object, path: str) -> dict[str, str]:
    """Return the legends in a group as JSON, by path.

    A legend is a small dataset, such as `class_names` or `sampling_rate`, that says what the numbers beside it mean.
    Sources must agree in their legends even if those are not converted.
    """
    if not isinstance(group, h5g.GroupID) or group.get_num_objs() > _MOST_MEMBERS:
        return {}
    found = {}
    for name in datasets.tree.names(group, path):
        below = join(path, name)
        dataset = datasets.get(below) if must_agree(name, of_one_sample=True) and not datasets.excluded(below) else None
        if isinstance(dataset, h5d.DatasetID) and dataset.shape is not None and _is_small(dataset.shape):
            with contextlib.suppress(*HDF5_ERRORS):
                is_text = h5py.check_string_dtype(dataset.dtype) is not None
                if is_text or (dataset.dtype.kind in "iuf" and math.prod(dataset.shape) == 1):
                    found[below] = attributes.dumps(attributes.plain(np.asarray(h5py.Dataset(dataset)[()])))
    return found


def _is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= _MOST_VALUES and sum(length > 1 for length in shape) <= 1
