"""The contents of the sources, with repeated siblings and files folded."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from h5convert.common.words import count, format_shape, natural, some
from h5convert.layouts.guesses import stem
from h5convert.model.catalog import Node, Scan, type_name

_FOLD_NUMBERED = 3  # siblings whose names differ only in numbers
_FOLD_ANY = 24  # siblings of one kind, whatever their names

Tree = dict[str, Any]
"""Nested by name; a dataset's leaves are a list under the key ""."""


def _nodes(scan: Scan) -> Iterable[Node]:
    return (node for root in scan.roots for node in root.nodes.values())


def outline(scans: Sequence[Scan]) -> list[dict[str, Any]]:
    """One entry for each line of the tree."""
    tree: Tree = {}
    for scan in scans:
        for node in _nodes(scan):
            branch = tree
            for level in node.full_path[1:].split("/"):
                branch = branch.setdefault(level, {})
            branch.setdefault("", []).append(node)
    return list(_entries(tree, ""))


def _entries(tree: Tree, path: str, depth: int = 0) -> Iterable[dict[str, Any]]:
    for name, (names, branch) in _folded(tree).items():
        entry = {"path": f"{path}/{name}", "name": name, "depth": depth, "count": names}
        yield entry | _dataset(branch[""]) if "" in branch else entry
        yield from _entries(branch, entry["path"], depth + 1)  # type: ignore[arg-type]


def _folded(tree: Tree) -> dict[str, tuple[int, Tree]]:
    def kind(branch: Tree) -> object:
        node = branch[""][0] if "" in branch else None
        return (node.leaf.element, node.leaf.dtype, len(node.shape)) if node else None

    members = {name: (stem(name), kind(branch)) for name, branch in tree.items() if name}
    numbered = Counter(members.values())
    alike = Counter(each[1] for each in members.values() if numbered[each] < _FOLD_ANY)
    groups: dict[tuple[str, object], list[str]] = {}
    for name, key in members.items():
        if numbered[key] < _FOLD_ANY and alike[key[1]] >= _FOLD_ANY:
            key = ("*", key[1])
        elif numbered[key] < _FOLD_NUMBERED:
            key = (name, key[1])
        groups.setdefault(key, []).append(name)
    folded: dict[str, tuple[int, Tree]] = {}
    for (label, _), names in sorted(groups.items(), key=lambda group: natural(group[1][0])):
        label = re.sub(r"\*.*\*", "*", label) if len(names) > 1 else label
        merged: Tree = {}
        for name in names:
            _merge(merged, tree[name])
        folded[label if label not in folded else f"{label} (like {names[0]})"] = len(names), merged
    return folded


def _merge(target: Tree, other: Tree) -> None:
    for name, branch in other.items():
        if name:
            _merge(target.setdefault(name, {}), branch)
        else:
            target.setdefault("", []).extend(branch)


def _dataset(nodes: list[Node]) -> dict[str, Any]:
    first, shapes = nodes[0], {node.shape for node in nodes}
    sizes = zip(*(shape for shape in shapes if len(shape) == len(first.shape)), strict=True)
    member = bool(first.leaf.members)
    return {
        "dtype": " or ".join(sorted(type_name(*each) for each in {node.leaf[:2] for node in nodes})),
        "shape": [low if (low := min(axis)) == max(axis) else [low, max(axis)] for axis in sizes],
        "storage": first.placement.kind,
        "chunks": list(first.placement.chunks) or None,
        "filters": [each.name.split(";")[0].split(" ")[0] or str(each.id) for each in first.placement.filters],
        "datasets": len(nodes),
        "bytes": sum(node.nbytes for node in nodes),
        "stored_bytes": None if member or not first.leaf.width else sum(node.stored for node in nodes),
    }


def differences(scans: Sequence[Scan], names: Mapping[str, str]) -> list[str]:
    """How the files disagree, other than in their lengths and the numbers in their names."""
    seen: dict[str, dict[str, dict[str, None]]] = {}
    for scan in scans if len(scans) > 1 else ():
        for node in _nodes(scan):
            kind = f"{type_name(*node.leaf[:2])} {format_shape((None, *node.shape[1:])[: len(node.shape)])}"
            path = node.full_path
            seen.setdefault(path, {}).setdefault(kind.replace("?", "N"), {})[names[scan.file]] = None
    present: dict[str, set[str]] = {}
    lines = []
    for path, kinds in seen.items():
        present.setdefault(stem(path), set()).update(*kinds.values())
        if len(kinds) > 1:
            ways = [f"{kind} in {some(list(files), 1)}" for kind, files in kinds.items()]
            lines.append(f"{path} is {some(ways, 3)}")
    for path, files in present.items():
        if lacking := [names[scan.file] for scan in scans if names[scan.file] not in files]:
            lines.append(f"{path} is missing from {count(len(lacking), 'file')}: {some(lacking, 2)}")
    return lines
