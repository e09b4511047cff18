"""Plans a whole output: its manifest without the shards, and how each column is filled."""

import json
import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5convert.common.words import nearest, some
from h5convert.errors import Refused
from h5convert.format.manifest import SPLITS, Column, Manifest, SideArray, lookup_table
from h5convert.format.names import ARRAYS, TABLES, folders
from h5convert.model.catalog import Scan
from h5convert.model.options import Options
from h5convert.model.selector import Selector
from h5convert.model.splits import DEV, NUMBERS, OTHER, split_of, split_word, words_in
from h5convert.model.syntax import parse_stats
from h5convert.plan.agreement import Objection
from h5convert.plan.column_specs import ColumnSpec, common_attrs
from h5convert.plan.encodings import check_names
from h5convert.plan.preflight import Survey
from h5convert.plan.select import Selection
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.side_data import SideArraySpec, public_skipped, table, table_column_specs, with_public_attrs

_TABLE_OPTIONS = Options(Selector(), chunk_size=0)  # always npy: the reader maps them


@dataclass
class Plan:
    """Everything that a conversion is to write."""

    manifest: Manifest
    data: list[ColumnPlan]  # fields and side arrays
    tables: list[ColumnPlan]
    stats: dict[str, int | None]  # the axis, by field
    linked: list[ColumnPlan] = field(default_factory=list)  # the fields that stay in the sources, as if they did not

    @property
    def columns(self) -> list[ColumnPlan]:
        return self.data + self.tables

    @property
    def nbytes(self) -> int:
        """The uncompressed size of the fields and side arrays that are written."""
        return sum(column.nbytes for column in self.data if not column.column.link)

    @property
    def is_estimate(self) -> bool:
        """Whether `nbytes` and `shards` rest on a guess at the length of text or sequences."""
        return any(column.is_estimate for column in self.data)

    @property
    def shards(self) -> int:
        return sum(len(column.firsts) for column in self.data)


class _ColumnPlanner:
    """Plans columns one by one, and returns each as the manifest lists it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.data: list[ColumnPlan] = []
        self.tables: list[ColumnPlan] = []

    def column(self, column_spec: ColumnSpec, folder: str, snug: bool = False) -> Column:
        self.data.append(ColumnPlan(column_spec, folder, self._options, snug))
        return self.data[-1].column

    def table(self, column_spec: ColumnSpec, folder: str) -> Column:
        self.tables.append(plan_table(column_spec, folder))
        return self.tables[-1].column

    def side_array(self, side: SideArraySpec, folder: str) -> SideArray:
        if not side.spans:
            return SideArray([self.column(side.columns[0], f"{ARRAYS}/{folder}", snug=True)], side.shape)
        columns = [self.column(each, f"{ARRAYS}/{folder}/{n}", snug=True) for n, each in enumerate(side.columns)]
        return SideArray(columns, None, self.table(side.spans, f"spans/{folder}"))


def plan_table(spec: ColumnSpec, name: str) -> ColumnPlan:
    """Plan one of the output's own tables."""
    return ColumnPlan(spec, f"{TABLES}/{name}", _TABLE_OPTIONS)


def plan_output(
    survey: Survey,
    selection: Selection,
    side_arrays: Mapping[str, SideArraySpec],
    names: Mapping[str, str],
    options: Options,
) -> Plan:
    """Plan the output of a selection. `names` has each source's name below the common folder."""
    scans = with_public_attrs(survey.scans, options.selector)
    if not options.transform:
        check_names(options, selection.fields)
    columns = _ColumnPlanner(options)
    fields = {name: columns.column(selection.fields[name], to) for name, to in folders(selection.fields).items()}
    arrays = {name: columns.side_array(side_arrays[name], to) for name, to in folders(side_arrays).items()}
    table_specs = table_column_specs(selection, scans, names)
    splits, split_table = _splits(survey, selection, names, options.selector)
    tables = {name: columns.table(spec, name) for name, spec in (table_specs | split_table).items()}
    for column in columns.data[: len(fields)]:
        if numbers := selection.row_numbers.get(column.name):
            name = lookup_table(column.column.folder)
            column.index = plan_table(numbers, name)
            if not options.transform:  # which stores what it makes of each sample
                columns.tables.append(column.index)
                tables[name] = column.index.column
    manifest = Manifest(
        format=options.format,
        samples=selection.samples,
        segments=len(selection.lengths),
        sources=len(scans),
        options=options.to_public_json(),
        attrs=common_attrs(map(_file_attrs, scans)),
        fields=fields,
        arrays=arrays,
        tables=tables,
        skipped=public_skipped(survey.skipped, names),
        splits=splits,
        filtered=survey.filtered + selection.filtered,
    )
    stats = dict(stats_axis(text, fields) for text in options.stats)
    return Plan(manifest, columns.data, columns.tables, stats)


def _splits(
    survey: Survey, selection: Selection, names: Mapping[str, str], selector: Selector
) -> tuple[dict[str, int], dict[str, ColumnSpec]]:
    """Return the number of samples in each split, and a table with the split of each root.

    Both are empty for a single split.
    """
    if any(spec.origin == "split" for spec in selector.specs):
        return {}, {}
    sizes = np.bincount(
        np.repeat(np.arange(len(selection.roots)), selection.episodes), selection.lengths, len(selection.roots)
    )
    of_roots = [
        split_of(root.file[: len(root.file) - len(names[root.file])], names[root.file], root.path) or OTHER
        for root in selection.roots
    ]
    counts: Counter[str] = Counter()
    for split, size in zip(of_roots, sizes.tolist(), strict=True):
        counts[split] += int(size)
    present = [split for split in (*NUMBERS, OTHER) if counts[split]]
    if len(set(present) - {OTHER}) < 2:
        return {}, {}
    if survey.acceptance.overrules(Objection(["@@split"], f"the splits {some(present)} are joined into one dataset")):
        return {}, {}
    numbers = np.array([present.index(split) if counts[split] else -1 for split in of_roots], np.int8)
    names_of = {"val": DEV} if "train" not in present and _is_all_dev(selection, names, of_roots) else {}
    return {names_of.get(split, split): counts[split] for split in present}, {SPLITS: table(SPLITS, numbers)}


def _is_all_dev(selection: Selection, names: Mapping[str, str], splits: list[str]) -> bool:
    """Return whether the roots of the split "val" are all called `dev`. With no "train", that is what one trains on."""
    own = (root for root, split in zip(selection.roots, splits, strict=True) if split == "val")
    return all(DEV in map(split_word, words_in(f"{names[root.file]}/{root.path}")) for root in own)


def _file_attrs(scan: Scan) -> str:
    """Return the attributes of a file as JSON: those at its top, and those of the groups that lead down to all its
    roots.
    """
    documents = scan.attrs | (scan.roots[0].attrs or {})
    group = posixpath.commonpath({posixpath.dirname(root.path) for root in scan.roots})
    merged: dict[str, Any] = json.loads(documents.get(group, "{}"))
    while group != "/":
        group = posixpath.dirname(group)
        merged |= json.loads(documents.get(group, "{}"))
    return json.dumps(merged)


def stats_axis(text: str, fields: Mapping[str, Column]) -> tuple[str, int | None]:
    """Check one `--stats`, and return its field and its axis."""
    name, axis = (text, None) if text in fields else parse_stats(text)
    if name not in fields:
        raise Refused(f"--stats {text!r}: there is no such field. {nearest(name, fields)}")
    return name, fields[name].kind.stats_axis(axis, f"--stats {text!r}")
