"""The source of a conversion with `--transform` or `--shuffle`. It wraps the plain source, and works in two passes.

The first pass reads the sources once, and leaves each range of samples in a spill. The second writes the shards from
the spills. All prepared columns are cut into shards at the same rows, and the shards of one such range are a *group*.
"""

import functools
import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from h5convert.common.digests import digest
from h5convert.common.runs import power_of_two_within, runs_among
from h5convert.events import Listener, warn_of_all
from h5convert.execute.workers import Step, Workers
from h5convert.format.encoding import Encoding, ImageCoding
from h5convert.format.kinds import kind_of
from h5convert.format.manifest import SOURCE_INDEX, Column, Manifest
from h5convert.format.names import REVISION, TABLES, folders
from h5convert.limits import LIMITS
from h5convert.model.options import Options, Request
from h5convert.model.transform import Transform
from h5convert.output.fingerprints import changed_since
from h5convert.output.folder import Destination, Output
from h5convert.output.reconcile import PlannedOutput, ShardInventory, Slot
from h5convert.output.staging import Finished
from h5convert.output.status import Status
from h5convert.pipeline.compare import CompareJob, compare
from h5convert.pipeline.feeds import Feed, SampleFeed, ShuffledFeed, all_segments
from h5convert.pipeline.function import for_workers
from h5convert.pipeline.source import Context, Source, largest_source, run_writes
from h5convert.pipeline.spill import (
    INDEX_TYPE,
    SPILL,
    SPILL_RECEIPT,
    SampleRange,
    Spilled,
    SpillFeed,
    SpillJob,
    spill_job,
)
from h5convert.pipeline.transform import Expected, Probe, RangeResult, TransformedFeed, probe
from h5convert.pipeline.values import EMPTY_LIST, ValueType, joined_shape, type_of
from h5convert.pipeline.write import Shards, WriteJob
from h5convert.plan.encodings import as_asked, check_names, check_storable
from h5convert.plan.output import Plan, stats_axis
from h5convert.plan.shards import ColumnPlan, SourceIdentities, encoding_text
from h5convert.plan.tasks import chunk_rows
from h5convert.storage.content import have_checksums

_DRY_RUN_PROBES = 16  # samples from which a dry run judges sizes, and the axes that vary
_MOST_EMPTY_LISTS = 1024  # samples that are tried to learn the type of a field whose first value is []
_TASKS_FOR_A_JOB = 4  # of a shuffle's second pass. Each reads all destinations, so there are few
_MOST_BUCKETS = 256  # in one such task, which keeps a number for each of them and each page
_WASTE = 16  # a task reads this many times what it decodes in common with its neighbour


class PreparedSource(Source):
    """A source whose samples pass through a transform, a shuffle, or both."""

    def __init__(
        self,
        plain: Source,
        context: Context,
        request: Request,
        status: Status,
        identities: SourceIdentities,
        dependencies: Sequence[str],
    ) -> None:
        """`dependencies` has a hash for each file of `--depends`."""
        super().__init__(plain.plan, plain.planned, plain.stamps)
        self._options = request.options
        self._samples = self.plan.manifest.samples
        self._inputs = _input_columns(self.plan, request.transform is not None)
        self._direct = [column for column in self.plan.columns if column not in self._inputs.values()]
        self._segments = all_segments(self.plan)
        self._transform = request.transform and for_workers(request.transform, context.workers)
        self._types = {name: type_of(column.encoding) for name, column in self._inputs.items()}  # of the stored fields
        self._watched: list[str] = []
        self._expected: Expected | None = None
        if self._transform:
            self._try_transform(self._transform, context.workers, _DRY_RUN_PROBES if request.dry_run else 1)
        self._ranges = self._keyed_ranges(identities, dependencies)
        self._fresh: dict[str, Spilled] = {}  # the spills of this run, by key
        self._staged = self._staged_spills(context.output, request)  # those of an earlier run, not yet checked

        if status.reuses_shards and status.record.transform_digest == (request.transform and request.transform.digest):
            self.opened |= {file: status.fingerprints[file].stamp for file in status.opened}
        known = msgspec.convert(status.record.range_results if status.reuses_shards else {}, dict[str, RangeResult])
        known |= {key: spilled.result for key, spilled in self._staged.items() if spilled.result}
        self._results = {key: known[key] for _, _, key in self._ranges if key in known and self._transform}
        if (
            self._expected
            and self._expected.may_vary
            and len(self._results) < len(self._ranges)
            and not request.dry_run
        ):
            context.listener.note(
                "these shapes and sizes are judged from the first sample; `h5convert info` has the final ones"
            )
        self._lay_out()

    # Planning

    def _try_transform(self, transform: Transform, workers: Workers, count: int) -> None:
        """Run the transform on a few samples, to learn its fields and what to expect of any one sample."""

        def probes_of(ranges: Iterable[tuple[int, int]]) -> list[Probe]:
            feeds = (SampleFeed(self._inputs, self._segments, each, {}) for each in ranges)
            return workers.apart(probe, [(transform, self._options.seed, feed) for feed in feeds])

        indices = np.unique(np.linspace(0, self._samples - 1, count).astype(int)).tolist()
        probes = probes_of((index, index + 1) for index in indices)
        if EMPTY_LIST in probes[0].types.values():
            probes[:1] = probes_of([(0, min(self._samples, _MOST_EMPTY_LISTS))])
        first = probes[0]
        varies_already = any(column.column.kind.field.stacked_shape is None for column in self._inputs.values())
        self._expected = Expected(first.types, self._segments.place(0), self._options.selector.ragged or varies_already)
        shapes = {name: each.shape for name, each in first.types.items()}
        for index, other in zip(indices, probes, strict=True):
            found = self._expected.conformed(
                {name: (each, b"") for name, each in other.types.items()}, self._segments, index
            )
            shapes = {name: joined_shape(shape, found[name][0].shape) for name, shape in shapes.items()}

        # A sparse field stays sparse if the transform leaves it a vector of mostly zeros.
        sparse = {name for name, each in self._types.items() if each.element == "sparse"} & first.sparse_sizes.keys()
        self._types = {
            name: each._replace(element="sparse") if name in sparse else each for name, each in first.types.items()
        }
        sizes = [
            each.sizes | {name: each.sparse_sizes[name] for name in sparse & each.sparse_sizes.keys()}
            for each in probes
        ]
        self._estimate = RangeResult(
            shapes, {name: sum(each[name] for each in sizes) // len(sizes) for name in shapes}, []
        )
        described = (name for name, each in self._inputs.items() if each.column.enum or each.column.attrs)
        self._watched = sorted(name for name in described if name in self._types)

    def _keyed_ranges(self, identities: SourceIdentities, dependencies: Sequence[str]) -> list[SampleRange]:
        common = [
            REVISION,
            self._transform.digest if self._transform else None,
            self._types,
            self._watched,
            self._expected.may_vary if self._expected else None,
            self._options.seed,
            self._samples if self._options.shuffle else None,
            *dependencies,
        ]
        tables = {name: each.key_of(0, each.rows, identities) for name, each in self._inputs.items() if each.index}
        ranges = []
        for start, stop in _range_bounds(self._inputs.values(), self._samples, self._options.shuffle):
            own = self._segments.around(start, stop)
            sources = {}
            for name, column in self._inputs.items():
                rows = column.index or column
                bounds = (start, stop) if rows.column.per == "sample" else own.rows(rows.column.per)
                sources[name] = rows.key_of(*bounds, identities) + tables.get(name, "")
            ranges.append(SampleRange(start, stop, digest(json.dumps([common, start, stop, own.digest(), sources]))))
        return ranges

    def _staged_spills(self, output: Output, request: Request) -> dict[str, Spilled]:
        if request.force:  # which is how to say that something has changed that we cannot see
            return {}
        receipts = output.staging.receipts(SPILL_RECEIPT)
        staged = {key: msgspec.convert(receipts[key], Spilled) for _, _, key in self._ranges if key in receipts}
        opened = {file: stamp for spilled in staged.values() for file, stamp in spilled.opened.items()}
        if changed_since(opened):  # any staged file may hold what the transform made of the old ones
            if not request.dry_run:
                output.staging.clear()
            return {}
        self.opened = opened
        return staged

    def _lay_out(self) -> None:
        """Work out the sizes, the columns, the groups and the keys, from what is known of the ranges so far."""
        options = self._options
        if self._transform:
            check_names(options, self._types)
            known = self._results.values()
            unknown = sum(stop - start for start, stop, key in self._ranges if key not in self._results)
            self._sizes = {
                name: sum(each.sizes[name] for each in known) + unknown * size
                for name, size in self._estimate.sizes.items()
            }
            names = folders(self._types)
        else:
            self._sizes = {name: column.nbytes for name, column in self._inputs.items()}
            names = {name: column.column.folder for name, column in self._inputs.items()}
        # A group's rows are a power of two. So every Zarr chunk divides them, and an update seldom moves them.
        group_rows = power_of_two_within(int(options.shard_size * self._samples / max([1, *self._sizes.values()])))
        self._cuts = [*range(0, self._samples, group_rows), self._samples]
        self._columns = [self._column(name, folder) for name, folder in names.items()]  # in the order of a page's
        if options.shuffle:  # always npy, as the other tables are
            encoding = self._encoding(SOURCE_INDEX, INDEX_TYPE, Options(options.selector, chunk_size=0))
            self._columns.append(Column(f"{TABLES}/{SOURCE_INDEX}", "row", self._samples, encoding))

        everything = digest(" ".join(self.scratch_keys))
        groups = []
        for start, stop in pairwise(self._cuts):
            made_of = everything if options.shuffle else " ".join(each.key for each in self._ranges_for(start, stop))
            groups.append(f"{made_of} {start} {stop}")
        texts = {column.folder: f"{column.folder!a} {encoding_text(column.encoding)}" for column in self._columns}
        self._keys = {folder: [digest(f"{text} {group}") for group in groups] for folder, text in texts.items()}

    def _column(self, name: str, folder: str) -> Column:
        value_type, source = self._types[name], self._inputs.get(name)
        if self._transform:
            shapes = (self._results.get(key, self._estimate).shapes[name] for _, _, key in self._ranges)
            value_type = value_type._replace(shape=functools.reduce(joined_shape, shapes))
            # The names of labels, or units, would mislead once the transform has changed the numbers.
            if name not in self._watched or any(name in result.changed for result in self._results.values()):
                source = None
        image = source.encoding.image if source and not self._transform else None
        column = Column(folder, "sample", self._samples, self._encoding(name, value_type, self._options, image))
        return replace(column, enum=source.column.enum, attrs=source.column.attrs) if source else column

    def _encoding(
        self, name: str, value_type: ValueType, options: Options, image: ImageCoding | None = None
    ) -> Encoding:
        place = f"the field {name!r}"
        encoding = as_asked(
            Encoding(*value_type, options.format, options.codec, options.chunk_size, None, image), name, place, options
        )
        if kind_of(encoding).is_one_array:
            is_one_group = len(self._cuts) == 2
            shard_rows = power_of_two_within(2 * self._cuts[1] - 1) if is_one_group else self._cuts[1]
            row_bytes = max(1, value_type.row_bytes)
            chunk_bytes = 0
            if options.format == "zarr" and not kind_of(encoding).slab_unit:
                chunk_bytes = row_bytes * min(shard_rows, power_of_two_within(options.chunk_size // row_bytes))
            encoding = replace(encoding, chunk_bytes=chunk_bytes, shard_rows=shard_rows)
        check_storable(encoding, place)
        return encoding

    def _ranges_for(self, start: int, stop: int) -> list[SampleRange]:
        """Return the ranges of the sources that have samples for these rows of the output."""
        if self._options.shuffle:
            return self._ranges
        first = bisect_right(self._ranges, start, key=lambda each: each.stop)
        return self._ranges[first : bisect_left(self._ranges, stop, key=lambda each: each.start)]

    @property
    def planned(self) -> PlannedOutput:
        plain = self._planned
        prepared = dict(zip(self._types, self._columns, strict=False))
        fields = prepared if self._transform else plain.manifest.fields | prepared
        tables = plain.manifest.tables | ({SOURCE_INDEX: self._columns[-1]} if self._options.shuffle else {})
        return PlannedOutput(
            manifest=replace(plain.manifest, fields=fields, tables=tables),
            keys=plain.keys | self._keys,
            stats=dict(stats_axis(text, fields) for text in self._options.stats),
            nbytes=plain.nbytes - sum(column.nbytes for column in self._inputs.values()) + sum(self._sizes.values()),
        )

    @property
    def scratch_keys(self) -> list[str]:
        return [each.key for each in self._ranges]

    def recorded(self) -> dict[str, dict[str, Any]]:
        return {key: asdict(self._results[key]) for key in self.scratch_keys if key in self._results}

    def _missing_groups(self, inventory: ShardInventory) -> list[int]:
        by_group = zip(*self._keys.values(), strict=True)
        return [group for group, keys in enumerate(by_group) if not inventory.missing.keys().isdisjoint(keys)]

    def to_write(self, inventory: ShardInventory) -> ShardInventory:
        # The fields of a sample must come from one call of a transform that may be random. So a group is written whole.
        missing = dict(inventory.missing)
        for group in self._missing_groups(inventory) if self._transform else ():
            slots = (Slot(column, group, self._keys[column.folder][group]) for column in self._columns)
            missing |= {slot.key: slot for slot in slots}
        staged = {key: shard for key, shard in inventory.staged.items() if key not in missing}
        return ShardInventory(inventory.published, staged, missing)

    # The first pass

    def prepare(self, context: Context) -> None:
        """Transform the ranges whose results are not known. A shuffle alone changes no type, so its spills can wait."""
        if not self._transform:
            return
        context.output.staging.clear(keep=set(self.scratch_keys), kinds=(SPILL, SPILL_RECEIPT))
        self._fresh = self._spill(context, [each for each in self._ranges if each.key not in self._results])
        self._results |= {key: spilled.result for key, spilled in self._fresh.items() if spilled.result}
        self.opened = {
            file: stamp for spilled in self._fresh.values() for file, stamp in spilled.opened.items()
        } | self.opened
        self._lay_out()

    def _spill(self, context: Context, ranges: list[SampleRange]) -> dict[str, Spilled]:
        if not ranges:
            return {}
        shuffle, columns = self._options.shuffle, list(self._inputs.values())
        samples = sum(each.stop - each.start for each in ranges)
        nbytes = sum(self._sizes.values()) * samples // self._samples
        indices = INDEX_TYPE.row_bytes * samples * shuffle
        warnings = context.output.check_space(
            nbytes + indices, largest_source(columns), self._planned.compresses, nbytes + 2 * indices
        )
        warn_of_all(context.listener, warnings)

        budget = context.workers.budget(columns, context.memory)
        types = [*self._types.values(), *[INDEX_TYPE] * shuffle]
        jobs = []
        for task in _in_tasks(ranges, columns, budget.jobs):
            sources = SampleFeed(
                self._inputs, self._segments, [task[0].start, *(each.stop for each in task)], self.stamps
            )
            transformed = None
            if self._transform and self._expected:
                transformed = TransformedFeed(
                    sources, self._transform, self._options.seed, self._expected, self._types, self._watched
                )
            feed: Feed = transformed or sources
            feed = ShuffledFeed(feed, self._samples, self._options.seed) if shuffle else feed
            jobs.append(SpillJob(feed, transformed, task, types, shuffle, context.output.staging, budget.memory))
        step = Step("transforming" if self._transform else "reading", [job.feed.nbytes for job in jobs])
        results = context.workers.metered(spill_job, jobs, step, context.listener, jobs=budget.jobs)
        warn_of_all(context.listener, sorted({warning for _, own in results for warning in own}))
        return {key: spilled for own, _ in results for key, spilled in own.items()}

    def _spills_of(self, context: Context, ranges: list[SampleRange]) -> dict[str, Spilled]:
        """Return the spills of these ranges: from this run, from an earlier one if they are undamaged, or made now."""
        spills = dict(self._fresh)
        if staged := [key for _, _, key in ranges if key in self._staged and key not in spills]:
            files = [{context.output.staging.location(key, SPILL): self._staged[key].checksum} for key in staged]
            step = Step("checking scratch files", [1] * len(files), "file")
            verdicts = context.workers.metered(have_checksums, files, step, context.listener)
            spills |= {key: self._staged[key] for key, is_whole in zip(staged, verdicts, strict=True) if is_whole}
        return spills | self._spill(context, [each for each in ranges if each.key not in spills])

    # The second pass

    def write(
        self, context: Context, inventory: ShardInventory, destination: Destination
    ) -> tuple[dict[str, Finished], list[str]]:
        shuffle, cuts = self._options.shuffle, self._cuts
        budget = context.workers.budget(list(self._inputs.values()), context.memory)
        missing = self._missing_groups(inventory)
        longest = 1
        if shuffle:
            tasks = budget.jobs * (_TASKS_FOR_A_JOB if context.output.storage.can_map else 1)  # requests are dear
            longest = max(
                1, min(math.ceil(len(missing) / tasks), _MOST_BUCKETS * budget.memory // self._options.shard_size)
            )
        runs = runs_among(missing, longest=longest)
        spills = self._spills_of(
            context, sorted({each for run in runs for each in self._ranges_for(cuts[run.start], cuts[run.stop])})
        )

        row_bytes = [*(size / self._samples for size in self._sizes.values()), INDEX_TYPE.row_bytes]
        jobs = []
        for run in runs:
            start, stop = cuts[run.start], cuts[run.stop]
            targets = [
                Shards(
                    column.encoding,
                    cuts[run.start : run.stop + 1],
                    self._keys[column.folder][run.start : run.stop],
                    size,
                )
                for column, size in zip(self._columns, row_bytes, strict=False)
            ]
            pages = [
                (context.output.staging.location(key, SPILL), page)
                for _, _, key in self._ranges_for(start, stop)
                for page in spills[key].pages
                if shuffle or (page.first < stop and start < page.first + page.rows)
            ]
            own = destination.only([key for target in targets for key in target.keys])
            jobs.append(WriteJob(SpillFeed(targets, pages, shuffle), targets, own, budget.memory))
        prepared = run_writes(context, jobs, "shuffling" if shuffle else "writing", budget.jobs)[0] if jobs else {}
        direct, warnings = super().write(context, inventory, destination)
        return prepared | direct, warnings


def compare_prepared(
    out: str,
    manifest: Manifest,
    plan: Plan,
    transform: Transform | None,
    workers: Workers,
    memory: int,
    listener: Listener,
) -> list[str]:
    """Compare the fields of a transformed or shuffled output with the same feeds that made them. No spill is written.

    `plan` is that of the sources as they are. The result has the first difference of each task.
    """
    options = Options.from_json(manifest.options)
    if manifest.samples != plan.manifest.samples:
        return [f"the output has {manifest.samples:,} samples, and the sources {plan.manifest.samples:,}"]
    inputs = _input_columns(plan, transform is not None)
    stored = {name: column for name, column in manifest.fields.items() if column.per == "sample"}
    if not transform and stored.keys() != inputs.keys():
        return [f"the output has the fields {sorted(stored)}, and the sources {sorted(inputs)}"]
    columns = [(name, stored[name].folder) for name in (stored if transform else inputs)]
    if options.shuffle:
        columns.append((SOURCE_INDEX, manifest.tables[SOURCE_INDEX].folder))
    types = {name: type_of(column.encoding) for name, column in stored.items()}
    expected = Expected({name: each.as_returned() for name, each in types.items()}, "the output", may_vary=True)

    segments, budget = all_segments(plan), workers.budget(list(inputs.values()), memory)
    ranges = [
        SampleRange(start, stop, "") for start, stop in _range_bounds(inputs.values(), manifest.samples, shuffle=True)
    ]
    jobs = []
    for task in _in_tasks(ranges, list(inputs.values()), budget.jobs):
        sources = SampleFeed(inputs, segments, [task[0].start, task[-1].stop], {})
        feed = TransformedFeed(sources, transform, options.seed, expected, types) if transform else sources
        jobs.append(
            CompareJob(
                ShuffledFeed(feed, manifest.samples, options.seed) if options.shuffle else feed,
                out,
                columns,
                budget.memory,
            )
        )
    return compare(workers, jobs, listener, budget.jobs)


def _input_columns(plan: Plan, transforms: bool) -> dict[str, ColumnPlan]:
    """Return the fields that pass through the transform or the shuffle.

    A shuffle alone skips those of whole segments.
    """
    by_folder = {column.column.folder: column for column in plan.data}
    fields = plan.manifest.fields.items()
    return {name: by_folder[field.folder] for name, field in fields if transforms or field.per == "sample"}


def _range_bounds(columns: Iterable[ColumnPlan], samples: int, shuffle: bool) -> Iterator[tuple[int, int]]:
    """Cut the samples into ranges. These depend on neither jobs nor memory, so any run can resume from their spills.

    Without a shuffle, the size of a range depends on its position alone, so added sources leave earlier ranges alone.
    """
    sample_bytes = max(1, sum(each.nbytes / (max(1, each.rows) if each.index else samples) for each in columns))
    start = 0
    while start < samples:
        if shuffle:
            size = max(LIMITS.first_range_samples, -(-samples // LIMITS.shuffled_ranges))
            size = max(1, min(size, int(LIMITS.shuffled_range_bytes / sample_bytes)))
        else:
            size = min(max(LIMITS.first_range_samples, start // 4), LIMITS.range_samples)
            size = power_of_two_within(min(size, int(LIMITS.range_bytes / sample_bytes)))
        yield start, min(samples, start + size)
        start += size


def _in_tasks(ranges: Sequence[SampleRange], columns: Sequence[ColumnPlan], jobs: int) -> list[list[SampleRange]]:
    """Group neighbouring ranges that share source chunks into tasks, but leave enough tasks for all jobs."""
    per_sample = [column for column in columns if column.column.per == "sample"]
    shared_bytes = sum(max(map(chunk_rows, column.pieces)) * column.nbytes for column in per_sample)
    shared = shared_bytes / max(1, sum(column.nbytes for column in per_sample))  # samples, weighted by their bytes
    least = min(_WASTE * shared, sum(each.stop - each.start for each in ranges) / jobs)
    tasks: list[list[SampleRange]] = []
    for each in ranges:
        if tasks and tasks[-1][-1].stop == each.start and each.start - tasks[-1][0].start < least:
            tasks[-1].append(each)
        else:
            tasks.append([each])
    return tasks
