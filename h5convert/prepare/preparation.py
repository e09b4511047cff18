"""The plan of a prepared output: its sample ranges, and the columns and shards that they come to."""

import functools
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from h5convert.common.digests import digest
from h5convert.execute.workers import InputStamps
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import kind_of
from h5convert.format.manifest import SOURCE_INDEX, Column
from h5convert.format.names import TABLES
from h5convert.model.options import Options
from h5convert.output.reconcile import PlannedOutput, ShardInventory, Slot
from h5convert.plan.encodings import as_asked, check_names, check_storable
from h5convert.plan.folders import folders
from h5convert.plan.output import Plan, stats_axis
from h5convert.plan.shards import ColumnPlan
from h5convert.prepare.first_pass import Recipe
from h5convert.prepare.sample_ranges import SampleRange, SampleRangeResult, Spilled, power_of_two_up_to
from h5convert.prepare.sources import SourceSegments
from h5convert.prepare.spill import INDEX_TYPE
from h5convert.prepare.values import ValueType, joined_shape
from h5convert.storage.base import Stamp


@dataclass(frozen=True)
class Preparation:
    """All prepared columns are cut at the same rows. The shards of one such range are a *group*."""

    options: Options
    plan: Plan  # of the sources as they are
    plain: PlannedOutput  # of the same
    inputs: dict[str, ColumnPlan]
    segments: SourceSegments
    stamps: InputStamps
    recipe: Recipe
    sample_ranges: list[SampleRange]
    results: Mapping[
        str, SampleRangeResult
    ]  # by key, of the sample ranges that have been transformed, now or in an earlier run
    estimate: SampleRangeResult  # of one sample, for the other sample ranges
    staged: Mapping[str, Spilled]  # left by an earlier run, and not yet checked
    fresh: Mapping[str, Spilled]  # written by this one
    opened: dict[str, Stamp | None]  # the files that the transform has read, as they were then

    @property
    def sample_range_keys(self) -> list[str]:
        return [sample_range.key for sample_range in self.sample_ranges]

    @property
    def untouched_columns(self) -> list[ColumnPlan]:
        """Side arrays, tables, and without a transform the fields of whole segments."""
        prepared = {column.column.folder for column in self.inputs.values()}
        return [column for column in self.plan.columns if column.column.folder not in prepared]

    def recorded(self) -> dict[str, dict[str, Any]]:
        return {
            sample_range.key: self.results[sample_range.key]._asdict()
            for sample_range in self.sample_ranges
            if sample_range.key in self.results
        }

    def sample_ranges_of(self, start: int, stop: int) -> list[SampleRange]:
        """Those that have samples for these rows of the output."""
        if self.recipe.shuffle:
            return self.sample_ranges
        first = bisect_right(self.sample_ranges, start, key=lambda sample_range: sample_range.stop)
        return self.sample_ranges[
            first : bisect_left(self.sample_ranges, stop, key=lambda sample_range: sample_range.start)
        ]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each prepared field."""
        if not self.recipe.transform:
            return {name: column.nbytes for name, column in self.inputs.items()}
        known = [
            self.results[sample_range.key] for sample_range in self.sample_ranges if sample_range.key in self.results
        ]
        unknown = sum(
            sample_range.stop - sample_range.start
            for sample_range in self.sample_ranges
            if sample_range.key not in self.results
        )
        return {
            name: sum(result.sizes[name] for result in known) + unknown * self.estimate.sizes[name]
            for name in self.recipe.types
        }

    @cached_property
    def cuts(self) -> list[int]:
        """The first row of each group, and the end of the last.

        A group's rows are a power of two. So every Zarr chunk divides them, and an update seldom moves them.
        """
        samples = self.recipe.samples
        rows = power_of_two_up_to(self.options.shard_size * samples / max(1, *self.sizes.values()))
        return [*range(0, samples, rows), samples]

    @cached_property
    def columns(self) -> list[Column]:
        """In the order of a page's columns."""
        samples = self.recipe.samples
        if self.recipe.transform:
            check_names(self.options, self.recipe.types)
        columns = []
        for name, folder in self._folders.items():
            column = Column(folder, "sample", samples, self._encoding(name, self._type(name), self.options))
            if self._keeps_meaning(name):
                column = replace(column, enum=self.inputs[name].column.enum, attrs=self.inputs[name].column.attrs)
            columns.append(column)
        if self.recipe.shuffle:  # always npy, as the other tables are
            encoding = self._encoding(SOURCE_INDEX, INDEX_TYPE, Options(self.options.selector, chunk_size=0))
            columns.append(Column(f"{TABLES}/{SOURCE_INDEX}", "row", samples, encoding))
        return columns

    @cached_property
    def keys(self) -> dict[str, list[str]]:
        """Of each prepared column's shards, by its folder."""
        everything = digest(" ".join(self.sample_range_keys))
        groups = []
        for start, stop in zip(self.cuts, self.cuts[1:], strict=False):
            sample_ranges = (
                everything
                if self.recipe.shuffle
                else " ".join(sample_range.key for sample_range in self.sample_ranges_of(start, stop))
            )
            groups.append(f"{sample_ranges} {start} {stop}")
        keys = {}
        for column in self.columns:
            encoding = column.encoding
            cut: list[object] = [encoding.format, encoding.codec, encoding.chunk_bytes, encoding.shard_rows]
            if encoding.image or encoding.tile:
                cut += [encoding.image and encoding.image.codec, encoding.tile]
            own = json.dumps([column.folder, encoding.element, encoding.dtype, encoding.shape, *cut])
            keys[column.folder] = [digest(f"{own} {group}") for group in groups]
        return keys

    def planned_output(self) -> PlannedOutput:
        manifest = self.plain.manifest
        prepared = dict(zip(self.recipe.types, self.columns, strict=False))
        fields = prepared if self.recipe.transform else manifest.fields | prepared
        tables = manifest.tables | ({SOURCE_INDEX: self.columns[-1]} if self.recipe.shuffle else {})
        replaced = sum(column.nbytes for column in self.inputs.values())
        return PlannedOutput(
            manifest=replace(manifest, fields=fields, tables=tables),
            keys=self.plain.keys | self.keys,
            stats=dict(stats_axis(text, fields) for text in self.options.stats),
            nbytes=self.plain.nbytes - replaced + sum(self.sizes.values()),
        )

    def missing_groups(self, inventory: ShardInventory) -> list[int]:
        groups = range(len(self.cuts) - 1)
        return [group for group in groups if any(keys[group] in inventory.missing for keys in self.keys.values())]

    def in_whole_groups(self, inventory: ShardInventory) -> ShardInventory:
        """A sample's fields must come from one call of a transform that may be random. So a group is written whole."""
        if not self.recipe.transform:
            return inventory
        missing = dict(inventory.missing)
        for group in self.missing_groups(inventory):
            for column in self.columns:
                key = self.keys[column.folder][group]
                missing[key] = Slot(column, group, key)
        staged = {key: shard for key, shard in inventory.staged.items() if key not in missing}
        return ShardInventory(inventory.published, staged, missing)

    @property
    def _folders(self) -> dict[str, str]:
        if self.recipe.transform:
            return folders(self.recipe.types)
        return {name: column.column.folder for name, column in self.inputs.items()}

    def _type(self, name: str) -> ValueType:
        results = [self.results.get(sample_range.key, self.estimate) for sample_range in self.sample_ranges]
        shape = functools.reduce(joined_shape, (result.shapes[name] for result in results))
        return self.recipe.types[name]._replace(shape=shape)

    def _keeps_meaning(self, name: str) -> bool:
        """Names of labels, or units, would mislead once the transform has changed the numbers."""
        if not self.recipe.transform:
            return True
        return name in self.recipe.watched and not any(name in result.changed for result in self.results.values())

    def _encoding(self, name: str, value_type: ValueType, options: Options) -> Encoding:
        place = f"the field {name!r}"
        image = self.inputs[name].encoding.image if name in self.inputs and not self.recipe.transform else None
        encoding = Encoding(*value_type, options.format, options.codec, options.chunk_size, None, image)
        encoding = as_asked(encoding, name, place, options)
        if kind_of(encoding).is_one_array:
            is_one_group = len(self.cuts) == 2
            shard_rows = power_of_two_up_to(2 * self.cuts[1] - 1) if is_one_group else self.cuts[1]
            row_bytes = max(1, value_type.row_bytes)
            chunk_bytes = 0
            if options.format == "zarr" and not encoding.tile:
                chunk_bytes = row_bytes * min(shard_rows, power_of_two_up_to(options.chunk_size / row_bytes))
            encoding = replace(encoding, chunk_bytes=chunk_bytes, shard_rows=shard_rows)
        check_storable(encoding, place)
        return encoding
