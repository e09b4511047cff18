"""The plan of a whole output: its manifest without the shards, and how each column is filled."""

import json
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.words import format_shape, nearest
from h5convert.errors import Refused, Skipped
from h5convert.format.manifest import Column, Manifest, SideArray
from h5convert.format.names import ARRAYS, TABLES
from h5convert.model.catalog import Scan, type_name
from h5convert.model.options import Options
from h5convert.model.selector import Selector
from h5convert.model.syntax import parse_stats
from h5convert.plan.drafts import Draft, common_attrs
from h5convert.plan.folders import folders
from h5convert.plan.select import Selection
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.side_arrays import SideDraft, table_drafts

_TABLE_OPTIONS = Options(Selector(), chunk_size=0)  # always npy: the reader maps them


@dataclass
class Plan:
    manifest: Manifest
    data: list[ColumnPlan]  # fields and side arrays
    tables: list[ColumnPlan]
    stats: dict[str, int | None]  # the axis, by field

    @property
    def columns(self) -> list[ColumnPlan]:
        return self.data + self.tables

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.data)

    @property
    def shards(self) -> int:
        return sum(len(column.firsts) for column in self.data)


def plan_output(
    scans: Sequence[Scan],
    selection: Selection,
    side_arrays: Mapping[str, SideDraft],
    names: Mapping[str, str],
    skipped: Sequence[Skipped],
    options: Options,
) -> Plan:
    data: list[ColumnPlan] = []
    tables: list[ColumnPlan] = []

    def column(draft: Draft, folder: str, snug: bool = False) -> Column:
        data.append(ColumnPlan(draft, folder, options, snug))
        return data[-1].column

    def table(draft: Draft, folder: str) -> Column:
        tables.append(ColumnPlan(draft, f"{TABLES}/{folder}", _TABLE_OPTIONS))
        return tables[-1].column

    def array(side: SideDraft, folder: str) -> SideArray:
        if not side.spans:
            return SideArray([column(side.columns[0], f"{ARRAYS}/{folder}", snug=True)], side.shape)
        columns = [column(each, f"{ARRAYS}/{folder}/{n}", snug=True) for n, each in enumerate(side.columns)]
        return SideArray(columns, None, table(side.spans, f"spans/{folder}"))

    manifest = Manifest(
        format=options.format,
        samples=selection.samples,
        segments=len(selection.lengths),
        sources=len(scans),
        options=options.to_json(),
        attrs=common_attrs(map(_file_attrs, scans)),
        fields={name: column(selection.fields[name], folder) for name, folder in folders(selection.fields).items()},
        arrays={name: array(side_arrays[name], folder) for name, folder in folders(side_arrays).items()},
        tables={name: table(draft, name) for name, draft in table_drafts(selection, scans, names).items()},
        skipped=[item._replace(file=names.get(item.file, os.path.basename(item.file)))._asdict() for item in skipped],
    )
    return Plan(manifest, data, tables, dict(stats_axis(text, manifest.fields) for text in options.stats))


def _file_attrs(scan: Scan) -> str:
    """The attributes at the top of a file, over those of the groups that lead down to all its roots."""
    above = posixpath.commonpath({posixpath.dirname(root.path) for root in scan.roots}).split("/")
    paths = ["/".join(above[:depth]) for depth in range(len(above), 1, -1)]
    attrs = scan.attrs | ((scan.roots[0].attrs or {}) if scan.roots else {})
    merged: dict[str, Any] = {}
    for path in (*paths, "/"):
        merged |= json.loads(attrs.get(path, "{}"))
    return json.dumps(merged)


def stats_axis(text: str, fields: Mapping[str, Column]) -> tuple[str, int | None]:
    name, axis = (text, None) if text in fields else parse_stats(text)
    if name not in fields:
        raise Refused(f"--stats {text!r}: there is no such field. {nearest(name, fields)}")
    encoding = fields[name].encoding
    if encoding.element in ("text", "bytes") or np.dtype(encoding.dtype).kind not in "biuf":
        kind = type_name(encoding.element, encoding.dtype)
        raise Refused(f"--stats {text!r}: statistics need real numbers, and this field is {kind}.")
    if axis is None:
        return name, None
    shape = encoding.shape if encoding.element == "number" else ()
    if not -len(shape) <= axis < len(shape) or shape[axis] is None:
        raise Refused(
            f"--stats {text!r}: a sample has the shape {format_shape(encoding.shape)}. "
            "Give one of its axes of fixed length, counted from 0, or none."
        )
    return name, axis % len(shape)
