"""Side arrays as columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5convert.model.boxes import as_rows
from h5convert.model.catalog import Node, Root, Scan
from h5convert.plan.column_specs import ColumnSpec, column_attrs, column_spec
from h5convert.plan.select import Selection
from h5convert.plan.tables import table

_SPAN_HEAD = 3  # in a row of the spans: the column, the first row and the rank. The shape follows


class SideArraySpec(NamedTuple):
    """One array for all roots, with its `shape`; or one for each, end to end, with their `spans`."""

    columns: list[ColumnSpec]
    shape: list[int] | None
    spans: ColumnSpec | None


def distinct(nodes: Sequence[Node | None]) -> list[Node]:
    """Each array once, though several roots may share it."""
    return list({(node.file, node.path): node for node in nodes if node}.values())


def look_alike(nodes: Sequence[Node | None]) -> bool:
    """Whether every root has this array, in one shape and type, so that only its values can differ."""
    return len({node and (node.shape, *_kind(node)) for node in nodes}) == 1


def _kind(node: Node) -> tuple[object, ...]:
    """What the arrays in one column have in common."""
    return node.leaf.element, node.leaf.dtype, node.leaf.enum, len(node.shape), len(node.entry_shape)


def side_array_specs(selection: Selection, scans: Sequence[Scan], same: set[str]) -> dict[str, SideArraySpec]:
    """`same` names the side arrays that have the same values in all roots."""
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
