"""Plans what an output stores besides its fields: side arrays, the tables of segments and sources, and attributes."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.words import encode
from h5convert.errors import Skipped
from h5convert.model.boxes import as_rows
from h5convert.model.catalog import Node, Root, Scan, in_memory
from h5convert.model.selector import ALL_ATTRIBUTES, Selector
from h5convert.model.structures import values_of
from h5convert.plan.column_specs import ColumnSpec, column_attrs, column_spec
from h5convert.plan.select import Selection

_SPAN_HEAD = 3  # in a row of the spans: the column, the first row and the rank. The shape follows

_TABLE_PIECE = 4096  # rows; a task carries its pieces, so none should be the whole of a large table

_FOLDER_OF_A_FILE = re.compile(r"(?<![\w.:/*])/(?:[^\s/'\":]+/)+(?=[^\s/]*\.\w)")


class SideArraySpec(NamedTuple):
    """A side array as columns: one array for all roots with its `shape`, or one for each root, end to end, with their
    `spans`.
    """

    columns: list[ColumnSpec]
    shape: list[int] | None
    spans: ColumnSpec | None


def distinct(nodes: Sequence[Node | None]) -> list[Node]:
    """Return each array once, though several roots may share it."""
    return list({(node.file, node.path): node for node in nodes if node}.values())


def look_alike(nodes: Sequence[Node | None]) -> bool:
    """Return whether every root has this array in the same shape and type, so that only its values can differ."""
    return len({node and (node.shape, *_kind(node)) for node in nodes}) == 1


def _kind(node: Node) -> tuple[object, ...]:
    """Return what arrays must have in common to share a column."""
    return node.leaf.element, node.leaf.dtype, node.leaf.enum, len(node.shape), len(node.entry_shape)


def side_array_specs(selection: Selection, scans: Sequence[Scan], same: set[str]) -> dict[str, SideArraySpec]:
    """Return the columns of each side array. `same` names those that have the same values in all roots."""
    file_attrs = {scan.file: scan.attrs for scan in scans}

    def document(root: Root, node: Node) -> str | None:
        return (root.attrs or {}).get(node.path) or file_attrs[root.file].get(node.path)

    column_specs = {}
    for name, nodes in selection.side_arrays.items():
        if name not in same:
            column_specs[name] = _for_each_root(name, nodes)
            continue
        present = [node for node in nodes if node]
        column = column_spec(name, "row", [as_rows(present[0])])
        column.attrs = column_attrs(map(document, selection.roots, present), present[0])
        column_specs[name] = SideArraySpec([column], list(present[0].shape), None)
    return column_specs


def _for_each_root(name: str, nodes: Sequence[Node | None]) -> SideArraySpec:
    arrays = distinct(nodes)
    by_kind: dict[object, list[Node]] = {}
    for node in arrays:
        by_kind.setdefault(_kind(node), []).append(node)
    columns = []
    spans = {}
    for number, group in enumerate(by_kind.values()):
        pieces = list(map(as_rows, group))
        columns.append(column_spec(name, "row", pieces, ragged=True))
        row = 0
        for node, view, _ in pieces:
            spans[node.file, node.path] = (number, row, len(node.shape), *node.shape)
            row += view.rows

    values = np.zeros((len(nodes), _SPAN_HEAD + max(len(node.shape) for node in arrays)), np.int64)
    for number, each in enumerate(nodes):
        span = spans[each.file, each.path] if each else (-1,)
        values[number, : len(span)] = span
    return SideArraySpec(columns, None, table(name, values))


def table_column_specs(selection: Selection, scans: Sequence[Scan], names: Mapping[str, str]) -> dict[str, ColumnSpec]:
    """Return the tables of segments, roots and sources. `names` has each source's name below the common folder."""
    starts = np.cumsum(selection.lengths) - selection.lengths
    root_of_segment = np.repeat(np.arange(len(selection.roots)), selection.episodes)
    source_of_root = np.repeat(np.arange(len(scans)), [len(scan.roots) for scan in scans])
    tables = {
        "segments": np.stack([starts, root_of_segment, source_of_root[root_of_segment]], axis=1),
        "roots": _names_and_attrs([(root.path, root.attrs or {}) for scan in scans for root in scan.roots]),
        "sources": _names_and_attrs([(names[scan.file], scan.attrs) for scan in scans]),
    }
    return {name: table(name, values) for name, values in tables.items()}


def _names_and_attrs(rows: list[tuple[str, dict[str, str]]]) -> Array:
    """Return a table of text with two columns: a name, and a JSON object of attributes by path."""
    cells = []
    for name, attrs in rows:
        members = ",".join(f"{json.dumps(path)}:{attrs[path]}" for path in sorted(attrs))
        cells += [encode(name), f"{{{members}}}".encode()]
    return objects(cells).reshape(-1, 2)


def table(name: str, values: Array) -> ColumnSpec:
    """Return a column of values that are already in memory."""
    pieces = []
    for start in range(0, len(values), _TABLE_PIECE):
        part = values[start : start + _TABLE_PIECE]
        measured = sum(map(len, part.flat)) if part.dtype == object else None
        pieces.append(as_rows(in_memory(name, part))._replace(measured=measured))
    return column_spec(name, "row", pieces)


def with_public_attrs(scans: Sequence[Scan], selector: Selector) -> Sequence[Scan]:
    """Drop the attributes that were not selected, so that an output publishes nothing unasked.

    With `-f`, only the selected datasets keep theirs. Files and groups keep those that `--keep @NAME` names.
    """
    if not selector.fields or ALL_ATTRIBUTES in selector.keep:
        return scans

    def public(attrs: Mapping[str, str], selected: Collection[str]) -> dict[str, str]:
        documents = {
            path: document if path.rpartition("::")[2] in selected else _named_alone(document, selector)
            for path, document in attrs.items()
        }
        return {path: document for path, document in documents.items() if document}

    published = []
    for scan in scans:
        roots = [
            root._replace(attrs=public(root.attrs, _selected_paths(root))) if root.attrs else root
            for root in scan.roots
        ]
        selected = {path for root in scan.roots for path in _selected_paths(root)} if scan.attrs else set()
        published.append(replace(scan, roots=roots, attrs=public(scan.attrs, selected)))
    return published


def _selected_paths(root: Root) -> set[str]:
    nodes: Iterable[Node] = (*root.nodes.values(), *(root.kept or {}).values())
    return {values_of(node).path for node in nodes}


def _named_alone(document: str, selector: Selector) -> str:
    if not selector.attribute_globs:
        return ""
    named = {name: value for name, value in json.loads(document).items() if selector.naming_attribute(name)}
    return json.dumps(named, separators=(",", ":")) if named else ""


def public_skipped(skipped: Iterable[Skipped], names: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the manifest's list of what was left out. Files that a reason names lose their absolute folders."""
    entries = []
    for file, path, reason in skipped:
        folder = os.path.dirname(file)
        while os.path.isabs(folder) and (parent := os.path.dirname(folder)) != folder:
            reason, folder = reason.replace(folder + os.sep, ""), parent
        name = names.get(file, os.path.basename(file))
        entries.append({"file": name, "path": path, "reason": _FOLDER_OF_A_FILE.sub("", reason)})
    return entries
