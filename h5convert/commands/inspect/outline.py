"""Outlines the contents of the sources as a tree, in which repeated siblings and files are folded into one line."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from h5convert.common.words import count, format_shape, natural, some
from h5convert.format.encoding import type_name
from h5convert.layouts.patterns import stem
from h5convert.model.catalog import Node, Scan

_FOLD_NUMBERED = 3  # siblings whose names differ only in numbers
_FOLD_ANY = 24  # siblings of one kind, whatever their names

_DatasetType = tuple[str, str, int] | None
"""The type and the rank of a dataset. None for a group."""


@dataclass
class Branch:
    """What lies at one path, in all files."""

    nodes: list[Node] = field(default_factory=list)
    members: dict[str, "Branch"] = field(default_factory=dict)
    count: int = 1  # the siblings that it stands for

    def member(self, name: str) -> "Branch":
        if name not in self.members:
            self.members[name] = Branch()
        return self.members[name]

    def absorb(self, other: "Branch") -> None:
        self.nodes += other.nodes
        for name, branch in other.members.items():
            self.member(name).absorb(branch)

    @property
    def kind(self) -> _DatasetType:
        if not self.nodes:
            return None
        node = self.nodes[0]
        return node.leaf.element, node.leaf.dtype, len(node.shape)


def outline(scans: Sequence[Scan]) -> list[dict[str, Any]]:
    """Return an entry for each line of the tree."""
    top = Branch()
    for scan in scans:
        for node in _nodes(scan):
            branch = top
            for name in node.full_path[1:].split("/"):
                branch = branch.member(name)
            branch.nodes.append(node)
    return list(_entries(top, "", 0))


def _nodes(scan: Scan) -> Iterator[Node]:
    return (node for root in scan.roots for node in root.nodes.values())


def _entries(parent: Branch, path: str, depth: int) -> Iterator[dict[str, Any]]:
    for name, branch in _folded(parent).items():
        entry = {"path": f"{path}/{name}", "name": name, "depth": depth, "count": branch.count}
        yield entry | _dataset(branch.nodes) if branch.nodes else entry
        yield from _entries(branch, f"{path}/{name}", depth + 1)


def _folded(parent: Branch) -> dict[str, Branch]:
    """Return the members of a branch, with those that are alike merged under a pattern."""
    folded: dict[str, Branch] = {}
    for (label, _), names in sorted(_alike(parent).items(), key=lambda group: natural(group[1][0])):
        if len(names) > 1:
            label = re.sub(r"\*.*\*", "*", label)
        if label in folded:
            label = f"{label} (like {names[0]})"
        folded[label] = Branch(count=len(names))
        for name in names:
            folded[label].absorb(parent.members[name])
    return folded


def _alike(parent: Branch) -> dict[tuple[str, _DatasetType], list[str]]:
    """Group the names of a branch's members by the label of their line and by their type."""
    patterns = {name: (stem(name), branch.kind) for name, branch in parent.members.items()}
    numbered = Counter(patterns.values())
    scattered = Counter(kind for pattern, kind in patterns.values() if numbered[pattern, kind] < _FOLD_ANY)
    groups: dict[tuple[str, _DatasetType], list[str]] = {}
    for name, (pattern, kind) in patterns.items():
        if numbered[pattern, kind] < _FOLD_ANY <= scattered[kind]:
            label = "*"
        elif numbered[pattern, kind] < _FOLD_NUMBERED:
            label = name
        else:
            label = pattern
        groups.setdefault((label, kind), []).append(name)
    return groups


def _dataset(nodes: list[Node]) -> dict[str, Any]:
    first = nodes[0]
    shapes = {node.shape for node in nodes if len(node.shape) == len(first.shape)}
    types = {(node.leaf.element, node.leaf.dtype) for node in nodes}
    # HDF5 does not say what one member of a compound takes in the file, nor what lies in its heaps.
    knows_stored = first.leaf.width and not first.leaf.members
    return {
        "dtype": " or ".join(sorted(type_name(*each) for each in types)),
        "shape": [_span(sizes) for sizes in zip(*shapes, strict=True)],
        "storage": first.placement.kind,
        "chunks": list(first.placement.chunks) or None,
        "filters": [each.short_name for each in first.placement.filters],
        "datasets": len(nodes),
        "bytes": sum(node.nbytes for node in nodes),
        "stored_bytes": sum(node.stored for node in nodes) if knows_stored else None,
    }


def _span(sizes: Sequence[int]) -> int | list[int]:
    return sizes[0] if min(sizes) == max(sizes) else [min(sizes), max(sizes)]


def differences(scans: Sequence[Scan], names: Mapping[str, str]) -> list[str]:
    """Return sentences on how the files differ, other than in their lengths and in the numbers in their names."""
    if len(scans) < 2:
        return []
    files_by_form: dict[str, dict[str, list[str]]] = {}  # for each path
    for scan in scans:
        for node in _nodes(scan):
            files_by_form.setdefault(node.full_path, {}).setdefault(_form(node), []).append(names[scan.file])

    lines = []
    holders: dict[str, set[str]] = {}
    for path, forms in files_by_form.items():
        holders.setdefault(stem(path), set()).update(*forms.values())
        if len(forms) > 1:
            ways = [f"{form} in {some(files, 1)}" for form, files in forms.items()]
            lines.append(f"{path} is {some(ways, 3)}")
    for path, files in holders.items():
        if lacking := [names[scan.file] for scan in scans if names[scan.file] not in files]:
            lines.append(f"{path} is missing from {count(len(lacking), 'file')}: {some(lacking, 2)}")
    return lines


def _form(node: Node) -> str:
    """Describe a node's type and shape, with N for its length."""
    shape = format_shape([None, *node.shape[1:]] if node.shape else []).replace("?", "N")
    return f"{type_name(node.leaf.element, node.leaf.dtype)} {shape}"
