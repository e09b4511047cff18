"""`--genes`: gives all cell files one list of genes, in the order in which the names first appear."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.model.catalog import Node, Root
from h5convert.model.labels import Declarations, Genes
from h5convert.model.structures import categories_of, picked
from h5convert.plan.agreement import Objection

_NONE_IN_COMMON = "{} and the others have no gene in common. If some use symbols and some ids, give them one kind"


def with_the_same_genes(roots: Sequence[Root], declared: Declarations, how: str) -> tuple[list[Root], list[Objection]]:
    """Rearrange the matrices and the gene annotations of all roots to one list of genes.

    Return the roots, and objections.
    """
    if len(roots) > 1 and (odd := next((root for root in roots if not declared.genes.get(root.file)), None)):
        raise Refused(f"{odd.place}: --genes is for AnnData, MuData, 10x and Loom files, and this names no genes.")
    aligned = [root._replace(nodes=dict(root.nodes), kept=root.kept and dict(root.kept)) for root in roots]
    by_matrices: dict[tuple[str, ...], list[tuple[Root, Genes]]] = {}
    for root in aligned:
        for genes in declared.genes.get(root.file, ()):
            if any(_is_below(node, genes.matrices) for node in root.nodes.values()):
                by_matrices.setdefault(genes.matrices, []).append((root, genes))
    objections = []
    for members in by_matrices.values():
        if len({genes.names for _, genes in members}) > 1 and (apart := _align(members, how)):
            fields = [name for name, node in apart.nodes.items() if _is_below(node, members[0][1].matrices)]
            objections.append(Objection(fields, _NONE_IN_COMMON.format(apart.place)))
    return aligned, objections


def _align(members: Sequence[tuple[Root, Genes]], how: str) -> Root | None:
    """Rearrange these roots in place. Return the first whose genes are in no other list, or None."""
    lists = {genes.names: _distinct_names(root, genes) for root, genes in members}
    counts = Counter(chain.from_iterable(lists.values()))
    names = [name for name, count in counts.items() if how == "union" or count == len(lists)]
    if not names:
        raise Refused(f"{_NONE_IN_COMMON.format(members[0][0].place)}.")
    picks = {key: np.array([own.get(name, -1) for name in names]) for key, own in lists.items()}

    annotations: dict[str, list[tuple[Root, Node, Indices]]] = {}
    for root, genes in members:
        size = len(lists[genes.names])
        for name, node in root.nodes.items():
            if _is_below(node, genes.matrices):
                if len(node.shape) != 2 or node.shape[genes.axis] != size:
                    raise Refused(f"{node.place} does not have the {size:,} genes of its file. Leave it out.")
                root.nodes[name] = picked([node], genes.axis, picks[genes.names])
        kept = root.kept or {}
        categories = {each.path for each in map(categories_of, kept.values()) if each}
        for name, node in kept.items():
            if _is_below(node, genes.annotations) and node.shape[:1] == (size,) and node.path not in categories:
                annotations.setdefault(name, []).append((root, node, picks[genes.names]))
    for name, holders in annotations.items():
        donors: dict[object, list[tuple[Node, Indices]]] = {}
        for _, node, own in holders:
            donors.setdefault(_type(node), []).append((node, own))
        merged = {kind: _merged(each) for kind, each in donors.items()}
        for root, node, own in holders:
            assert root.kept
            root.kept[name] = _completed(node, own, *merged[_type(node)])
    apart = {key for key, own in lists.items() if all(counts[name] == 1 for name in own)}
    return next((root for root, genes in members if genes.names in apart), None)


def _distinct_names(root: Root, genes: Genes) -> dict[str, int]:
    """Return the position of each gene, and refuse a file that has one twice."""
    names = genes.names.split("\0")
    places = {name: place for place, name in enumerate(names)}
    if len(places) < len(names):
        twice = next(name for place, name in enumerate(names) if places[name] != place)
        raise Refused(
            f"{short_path(root.file)} has the gene {twice!r} twice, so it cannot be aligned by name. "
            "Make the names unique, as var_names_make_unique does."
        )
    return places


def _merged(donors: Sequence[tuple[Node, Indices]]) -> tuple[Node, Indices]:
    """Merge the annotations of several files, so that each gene has the entry of the first file that has it.

    Return the merged annotation, and the genes that have an entry.
    """
    arrays: list[Node] = []
    picks, rows = np.full_like(donors[0][1], -1), 0
    for node, theirs in donors:
        new = (picks < 0) & (theirs >= 0)
        if new.any() or not arrays:
            picks[new] = theirs[new] + rows
            rows += node.shape[0]
            arrays.append(node)
    return _picked(arrays, picks), np.flatnonzero(picks >= 0)


def _completed(node: Node, picks: Indices, merged: Node, known: Indices) -> Node:
    """Return a file's own annotation, completed from the merged one for the genes that the file lacks."""
    borrowed = known[picks[known] < 0]
    if not len(borrowed):
        return _picked([node], picks)
    picks = picks.copy()
    picks[borrowed] = node.shape[0] + borrowed
    return _picked([node, merged], picks)


def _picked(arrays: Sequence[Node], picks: Indices) -> Node:
    node = arrays[0]
    missing = b"" if node.leaf.element != "number" else -1 if node.leaf.enum and node.structure else 0
    return picked(arrays, 0, picks, np.nan if np.dtype(node.leaf.dtype).kind == "f" else missing)


def _type(node: Node) -> object:
    return node.leaf.element, node.leaf.dtype, node.shape[1:]


def _is_below(node: Node, paths: Sequence[str]) -> bool:
    return any(f"{node.path}/".startswith(f"{path}/") for path in paths)
