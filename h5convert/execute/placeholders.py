"""Finds text such as "None" in the place of numbers, by which a writer says that a segment lacks that property."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from h5convert.errors import BadSource, Skipped
from h5convert.hdf5.read.reader import Reader
from h5convert.model.catalog import Node, Root, Scan, in_memory
from h5convert.model.selector import Selector
from h5convert.plan.preflight import Survey

_WORDS = {b"", b"none", b"null", b"nan", b"na", b"n/a"}


def may_be_placeholder(node: Node) -> bool:
    return not node.shape and node.leaf.element in ("text", "bytes") and bool(node.file)


def is_placeholder(reader: Reader, node: Node) -> bool:
    """Return whether a node is one text that says that there is no value."""
    try:
        return may_be_placeholder(node) and bytes(reader.read(node, ()).item()).strip().lower() in _WORDS
    except BadSource:  # the conversion will say what is wrong
        return False


def complete_placeholders(survey: Survey, selector: Selector) -> None:
    """Leave out the roots that have a placeholder, if `--skip-incomplete` says so. Or else put NaN in its place."""
    models = _models(survey.scans)
    is_whole = selector.sample == "segment" and not selector.segments
    if not models or not (selector.skip_incomplete or is_whole):
        return
    scans = []
    with Reader() as reader:
        for scan in survey.scans:
            roots = []
            for root in scan.roots:
                lacks = [name for name in models if name in root.nodes and is_placeholder(reader, root.nodes[name])]
                if lacks and selector.skip_incomplete:
                    survey.skipped.append(Skipped(scan.file, root.path, f"it has no {', '.join(lacks)}"))
                    continue
                roots.append(_completed(root, {name: models[name] for name in lacks}) if lacks else root)
                survey.notes += {f"where {name!r} is a text such as None, it is NaN" for name in lacks} - set(
                    survey.notes
                )
            scans += [replace(scan, roots=roots)] if roots else []
    survey.scans = scans or survey.scans


def _models(scans: Sequence[Scan]) -> dict[str, tuple[Root, Node]]:
    """For each field that is one text in some roots and numbers in others, return a root and a node to stand in."""
    roots = [root for scan in scans for root in scan.roots]
    texts = {name for root in roots for name, node in root.nodes.items() if not node.shape and may_be_placeholder(node)}
    models = {}
    for name in sorted(texts):
        holders = [root for root in roots if name in root.nodes and root.nodes[name].leaf.element == "number"]
        if holders:
            models[name] = holders[0], _nothing_like(root.nodes[name] for root in holders)
    return models


def _nothing_like(nodes: Iterable[Node]) -> Node:
    """Return NaNs in the shape of these nodes, with no length on an axis where they differ."""
    first, *others = nodes
    shape = [
        length * all(each.shape[axis:][:1] == (length,) for each in others) for axis, length in enumerate(first.shape)
    ]
    dtype = first.leaf.dtype if np.dtype(first.leaf.dtype).kind in "fc" else np.float64
    return in_memory(first.path, np.full(shape, np.nan, dtype))


def _completed(root: Root, models: dict[str, tuple[Root, Node]]) -> Root:
    nodes, attrs = dict(root.nodes), dict(root.attrs or {})
    for name, (holder, nothing) in models.items():
        nodes[name] = nothing._replace(path=nodes[name].path, spec=nodes[name].spec)
        if document := (holder.attrs or {}).get(nothing.path):  # such as its units, in which all must agree
            attrs[nodes[name].path] = document
    return root._replace(nodes=nodes, attrs=attrs or None)
