"""Side arrays and the segment tables, as columns."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import encode
from h5convert.format.columns import objects
from h5convert.model.boxes import Piece, as_rows
from h5convert.model.catalog import Node, Scan, in_memory
from h5convert.plan.drafts import Draft, common_attrs, draft
from h5convert.plan.select import Selection

_TABLE_PIECE = 4096  # rows; a task carries its pieces, so none should be the whole of a large table


class SideDraft(NamedTuple):
    columns: list[Draft]
    shape: list[int] | None
    spans: Draft | None


def distinct(nodes: Sequence[Node | None]) -> list[Node]:
    return list({(node.file, node.path): node for node in nodes if node}.values())


def look_alike(nodes: Sequence[Node | None]) -> bool:
    """Whether every root has this array, in one shape and type, so that only its values can differ."""
    return len({node and (node.shape, node.leaf.element, node.leaf.dtype, node.leaf.enum) for node in nodes}) == 1


def side_drafts(selection: Selection, scans: Sequence[Scan], same: set[str]) -> dict[str, SideDraft]:
    """`same` names the side arrays that have the same values in all roots."""
    file_attrs = {scan.file: scan.attrs for scan in scans}

    def shared(name: str, nodes: list[Node]) -> SideDraft:
        column = draft(name, "row", [as_rows(nodes[0])])
        column.attrs = common_attrs(
            (root.attrs or {}).get(node.path) or file_attrs[root.file].get(node.path)
            for root, node in zip(selection.roots, nodes, strict=True)
        )
        return SideDraft([column], list(nodes[0].shape), None)

    return {
        name: shared(name, list(filter(None, nodes))) if name in same else _for_each_root(name, nodes)
        for name, nodes in selection.side_arrays.items()
    }


def _for_each_root(name: str, nodes: Sequence[Node | None]) -> SideDraft:
    arrays = distinct(nodes)
    groups: dict[object, list[Node]] = {}
    for node in arrays:
        groups.setdefault((node.leaf.element, node.leaf.dtype, node.leaf.enum, len(node.shape)), []).append(node)
    rank = max(len(node.shape) for node in arrays)
    columns, spans = [], {}
    for number, group in enumerate(groups.values()):
        pieces, row = list(map(as_rows, group)), 0
        columns.append(draft(name, "row", pieces, ragged=True))
        for node, view, _ in pieces:
            spans[node.file, node.path] = (number, row, len(node.shape), *node.shape, *[0] * (rank - len(node.shape)))
            row += view.rows
    absent = (-1, *[0] * (2 + rank))
    table = np.array([spans[node.file, node.path] if node else absent for node in nodes], np.int64)
    return SideDraft(columns, None, _table(name, table))


def table_drafts(selection: Selection, scans: Sequence[Scan], names: Mapping[str, str]) -> dict[str, Draft]:
    """`names` has each source's name below the common folder."""
    roots = np.repeat(np.arange(len(selection.roots)), selection.episodes)
    sources = np.repeat(np.arange(len(scans)), [len(scan.roots) for scan in scans])
    tables = {
        "segments": np.stack([np.cumsum(selection.lengths) - selection.lengths, roots, sources[roots]], axis=1),
        "roots": _named([(root.path, root.attrs) for root in selection.roots]),
        "sources": _named([(names[scan.file], scan.attrs) for scan in scans]),
    }
    return {name: _table(name, values) for name, values in tables.items()}


def _named(rows: list[tuple[str, dict[str, str] | None]]) -> Array:
    """A text table of a name and a JSON object of attributes by path."""

    def document(attrs: dict[str, str] | None) -> bytes:
        members = (f"{json.dumps(path)}:{attrs[path]}" for path in sorted(attrs)) if attrs else ()
        return f"{{{','.join(members)}}}".encode()

    return objects([cell for name, attrs in rows for cell in (encode(name), document(attrs))]).reshape(-1, 2)


def _table(name: str, values: Array) -> Draft:
    pieces: list[Piece] = []
    for start in range(0, len(values), _TABLE_PIECE):
        part = values[start : start + _TABLE_PIECE]
        measured = sum(map(len, part.flat)) if part.dtype == object else None
        pieces.append(as_rows(in_memory(name, part))._replace(measured=measured))
    return draft(name, "row", pieces)
