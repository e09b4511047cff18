"""Gives each categorical one numbering over all roots, in the order in which its names first appear."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.words import encode
from h5convert.errors import Refused
from h5convert.model.catalog import Node, Root, in_memory, number_leaf
from h5convert.model.structures import Categorical, Runs, held_values, values_of

_Place = tuple[str, str]  # a file, and a full path in it


def with_one_numbering(roots: Sequence[Root]) -> list[Root]:
    """Return the roots with the codes of each categorical renumbered, and its lists of names changed to match."""
    columns: dict[str, list[Node]] = {}
    for name, node in _all_nodes(roots):
        if isinstance(values_of(node).structure, Categorical):
            columns.setdefault(name, []).append(values_of(node))
    if not columns:
        return list(roots)
    _refuse_bare_codes(roots, columns)

    new_codes: dict[int, Node] = {}  # by the id of the old node
    new_lists: dict[_Place, Node] = {}
    for nodes in columns.values():
        names = _in_one_spelling(nodes)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(chain.from_iterable(names)))}
        new_codes |= _renumbered(nodes, names, numbers)
        new_lists |= _joined_lists(nodes, names, numbers)

    def updated(node: Node) -> Node:
        if joined := new_lists.get((node.file, node.full_path)):
            return joined._replace(spec=node.spec)
        if isinstance(node.structure, Runs) and (codes := new_codes.get(id(node.structure.values))):
            return replace(node.structure, values=codes).as_node()
        return new_codes.get(id(node), node)

    def all_updated(nodes: dict[str, Node]) -> dict[str, Node]:
        return {name: updated(node) for name, node in nodes.items()}

    return [root._replace(nodes=all_updated(root.nodes), kept=root.kept and all_updated(root.kept)) for root in roots]


def _all_nodes(roots: Sequence[Root]) -> Iterator[tuple[str, Node]]:
    for root in roots:
        yield from root.nodes.items()
        if root.kept:
            yield from ((f"--keep {name}", node) for name, node in root.kept.items())


def _categorical(node: Node) -> Categorical:
    assert isinstance(node.structure, Categorical)
    return node.structure


def _refuse_bare_codes(roots: Sequence[Root], columns: dict[str, list[Node]]) -> None:
    for root in roots:
        for name in columns.keys() & root.nodes.keys():
            node = root.nodes[name]
            if not isinstance(values_of(node).structure, Categorical) and node.nbytes:
                raise Refused(
                    f"{name!r} is a categorical in {columns[name][0].place}, but not in {node.place}. "
                    "Save it in the same way in all sources, or leave it out."
                )


def _in_one_spelling(nodes: Sequence[Node]) -> list[tuple[str, ...]]:
    """Return the category names of each node.

    Equal numbers get one spelling, since a missing value turns 1 into 1.0.
    """
    spellings: dict[float, str] = {}
    spelled = []
    for categorical in map(_categorical, nodes):
        names = categorical.names
        kind = held_values(categorical.categories).dtype.kind if categorical.categories else "O"
        if kind in "iuf":
            names = tuple(spellings.setdefault(float(name) if kind == "f" else int(name), name) for name in names)
        spelled.append(names)
    return spelled


def _renumbered(nodes: Sequence[Node], names: Sequence[tuple[str, ...]], numbers: dict[str, int]) -> dict[int, Node]:
    stored = np.result_type(*{node.leaf.dtype for node in nodes})
    extreme = max(1, len(numbers)) - 1 if stored.kind == "u" else -max(1, len(numbers))
    leaf = number_leaf(np.result_type(stored, np.min_scalar_type(extreme)))._replace(enum=tuple(numbers.items()))
    leaf = leaf._replace(members=nodes[0].leaf.members, shape=nodes[0].leaf.shape)
    renumbered = {}
    for node, own_names in zip(nodes, names, strict=True):
        categorical = _categorical(node)
        own = tuple(numbers[name] for name in own_names)
        stays = own == tuple(range(len(own)))
        structure = replace(categorical, numbers=None if stays else own)
        # Roots share one leaf where they can, since a column's type is worked out once for each leaf.
        is_alike = (node.leaf.members, node.leaf.shape) == (leaf.members, leaf.shape)
        renumbered[id(node)] = (
            node._replace(leaf=leaf, structure=structure) if is_alike else node.made_by(structure, leaf)
        )
    return renumbered


def _joined_lists(
    nodes: Sequence[Node], spelled: Sequence[tuple[str, ...]], numbers: dict[str, int]
) -> dict[_Place, Node]:
    """Return the joined list of names that replaces each file's own, by its place.

    It is empty if all files have that list.
    """
    categoricals = [_categorical(node) for node in nodes]
    lists = [each.categories for each in categoricals if each.categories]
    names = tuple(numbers)
    if not lists or all(each.names == names for each in categoricals):
        return {}
    values: Array
    if all(each.leaf.element == "number" for each in lists):
        listed = chain.from_iterable(spelled)
        by_name = dict(zip(listed, np.concatenate([held_values(each) for each in lists]), strict=True))
        values = np.array([by_name[name] for name in names])
    else:
        values = objects([encode(name) for name in names])
    joined = in_memory(lists[0].full_path, values)
    return {(each.file, each.full_path): joined for each in lists}
