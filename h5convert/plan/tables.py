"""The tables of segments, roots and sources, as columns."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.words import encode
from h5convert.model.boxes import as_rows
from h5convert.model.catalog import Scan, in_memory
from h5convert.plan.column_specs import ColumnSpec, column_spec
from h5convert.plan.select import Selection

_TABLE_PIECE = 4096  # rows; a task carries its pieces, so none should be the whole of a large table


def table_column_specs(selection: Selection, scans: Sequence[Scan], names: Mapping[str, str]) -> dict[str, ColumnSpec]:
    """`names` has each source's name below the common folder."""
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
    """A text table of a name, and a JSON object of attributes by path."""
    cells = []
    for name, attrs in rows:
        members = ",".join(f"{json.dumps(path)}:{attrs[path]}" for path in sorted(attrs))
        cells += [encode(name), f"{{{members}}}".encode()]
    return objects(cells).reshape(-1, 2)


def table(name: str, values: Array) -> ColumnSpec:
    """A column of values that we hold."""
    pieces = []
    for start in range(0, len(values), _TABLE_PIECE):
        part = values[start : start + _TABLE_PIECE]
        measured = sum(map(len, part.flat)) if part.dtype == object else None
        pieces.append(as_rows(in_memory(name, part))._replace(measured=measured))
    return column_spec(name, "row", pieces)
