"""Computes the statistics of fields.

Each shard is summed by itself in fixed blocks, so no job count or resume changes a bit.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.runs import groups
from h5convert.common.statistics import Accumulator, Moments
from h5convert.errors import Refused
from h5convert.execute import progress
from h5convert.execute.workers import Step
from h5convert.format.encoding import Encoding
from h5convert.format.files import Opener
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import ColumnFiles, UnreadableRow, Values
from h5convert.format.shards import ShardFile
from h5convert.format.sparse import SparseRows
from h5convert.format.statistics import add_blocks
from h5convert.hdf5.read.blocks import array_blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.output.reconcile import PlannedOutput
from h5convert.output.record import ShardMoments
from h5convert.output.staging import Finished
from h5convert.pipeline.feeds import all_segments, rows_of
from h5convert.pipeline.source import Context
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange

_STEPS_IN_A_BLOCK = 4  # of summing, in one read


class StatsJob(NamedTuple):
    """One shard of a field, whose values are to be summed."""

    encoding: Encoding
    rows: int
    files: dict[str, ShardFile]  # by part
    axis: int | None  # of a sample, counted from 0
    uses: Indices | None = None  # of a lookup: how many samples have each row

    @property
    def nbytes(self) -> int:
        return self.files["values"].size


class SourceStatsJob(NamedTuple):
    """Some rows of a linked field, which has no shards and is summed from its sources."""

    rows: ShardRange
    axis: int | None
    uses: Indices | None = None

    @property
    def nbytes(self) -> int:
        encoding = self.rows.encoding
        return (
            (self.rows.cuts[-1] - self.rows.cuts[0])
            * math.prod(encoding.fixed_shape)
            * np.dtype(encoding.dtype).itemsize
        )


def _source_moments(job: SourceStatsJob) -> ShardMoments:
    width = 1 if job.axis is None else job.rows.encoding.shape[job.axis] or 0
    by_uses: defaultdict[int, Accumulator] = defaultdict(lambda: Accumulator(job.axis, width))
    done = 0
    with Reader() as reader:
        for _, block in rows_of(job.rows, reader, None):
            assert isinstance(block, np.ndarray)
            for uses, rows in [(1, slice(None))] if job.uses is None else groups(job.uses[done : done + len(block)]):
                for values in (row[None] for row in block[rows]) if block.dtype == object else [block[rows]]:
                    by_uses[uses].add(values)
            done += len(block)
    progress.count(job.nbytes)
    return _counted(by_uses, width)


def _counted(by_uses: Mapping[int, Accumulator], width: int) -> ShardMoments:
    """Return the moments of values of which each counts as often as samples use it."""
    each = (accumulator.moments().repeated(uses) for uses, accumulator in sorted(by_uses.items()) if uses)
    first = next(each, Moments.of_nothing(width))
    return [member.tolist() for member in functools.reduce(Moments.merged, each, first)]


def shard_moments(job: StatsJob | SourceStatsJob) -> ShardMoments:
    """Sum the values of one shard."""
    if isinstance(job, SourceStatsJob):
        return _source_moments(job)
    kind = kind_of(job.encoding).open(ColumnFiles([job.rows], [job.files], Opener.of_shards([job.files])))
    width = 1 if job.axis is None else job.encoding.shape[job.axis] or 0
    stored_values = job.files["values"].rows * math.prod(kind.parts["values"].shape)
    row_values = max(1, stored_values // job.rows, math.prod(job.encoding.fixed_shape) * job.encoding.uniform)

    def blocks(wanted: Indices) -> Iterator[Values | SparseRows]:
        step = max(1, _STEPS_IN_A_BLOCK * LIMITS.summed_values // row_values)
        for start in range(0, len(wanted), step):
            rows = wanted[start : start + step]
            yield from kind.value_blocks(rows, job.axis)
            progress.count(job.nbytes * len(rows) // job.rows)

    by_uses = {}
    try:
        for uses, rows in [(1, np.arange(job.rows))] if job.uses is None else groups(job.uses):
            # Exact sums pay for images. Tables are summed faster as floats.
            by_uses[uses] = Accumulator(job.axis, width, exact=row_values > width)
            add_blocks([by_uses[uses]], blocks(rows) if uses else (), job.axis, "")
    except UnreadableRow as error:
        raise Refused(
            f"--stats met an image that {error.cause}. Reading it, as `h5convert show` does, names its source."
        ) from None
    return _counted(by_uses, width)


def uses_of_rows(plan: Plan, column: ColumnPlan) -> Indices:
    """Return how many samples have each row of a lookup."""
    assert column.index
    per, weights = column.index.column.per, None
    if per != "sample":
        segments = all_segments(plan)
        weights = np.diff(segments.starts)
        weights = np.bincount(segments.roots, weights, column.index.rows) if per == "root" else weights
    uses, done = np.zeros(column.rows, np.int64), 0
    with Reader() as reader:
        for piece in column.index.pieces:
            for numbers in array_blocks(reader, piece, "<i8"):
                np.add.at(uses, numbers, 1 if weights is None else weights[done : done + len(numbers)].astype(np.int64))
                done += len(numbers)
    return uses


def summarize(shards: Iterable[ShardMoments], per_index: bool) -> dict[str, Any]:
    """Combine the moments of a field's shards, in their order, into its entry in the manifest's `stats`."""
    each_shard = (Moments(*np.array(shard, np.float64)) for shard in shards)
    total = next(each_shard)
    for shard in each_shard:
        total = total.merged(shard)
    return {name: _strict_json(value) for name, value in total.stats(per_index).items()}


def _strict_json(value: float | list[float]) -> Any:
    if isinstance(value, list):
        return [_strict_json(number) for number in value]
    return value if math.isfinite(value) else json.dumps(value)


def output_statistics(
    context: Context,
    planned_output: PlannedOutput,
    shards: Mapping[str, Finished],
    known: Mapping[str, ShardMoments],
    rewritten: Collection[str],
    linked: Mapping[str, Sequence[ShardRange]],
    uses: Mapping[str, Indices],
) -> tuple[dict[str, ShardMoments], dict[str, dict[str, Any]]]:
    """Return the moments of each shard, for the record, and the statistics of each field.

    `known` are the moments that the last conversion recorded. `linked` has the rows of each linked field, cut as its
    shards would be. `uses` says of each lookup how many samples have each of its rows.
    """
    moments: dict[str, ShardMoments] = {}
    labels: dict[str, list[str]] = {}
    jobs: dict[str, StatsJob | SourceStatsJob] = {}
    for name, axis in planned_output.stats.items():
        column = planned_output.manifest.fields[name]
        labels[name] = []
        in_sources = {rows.keys[0]: rows for rows in linked.get(name, ())}
        first = 0
        for key in [rows.keys[0] for rows in linked.get(name, ())] or planned_output.keys[column.folder]:
            stop = in_sources[key].cuts[-1] if key in in_sources else first + shards[key].receipt["rows"]
            own, first = uses[name][first:stop] if name in uses else None, stop
            label = f"{key} {axis}{column.kind.decoding}{'' if own is None else digest(own.tobytes())}"
            labels[name].append(label)
            if label in known and key not in rewritten:
                moments[label] = known[label]
            elif key in in_sources:
                jobs[label] = SourceStatsJob(in_sources[key], axis, own)
            else:
                jobs[label] = StatsJob(column.encoding, shards[key].receipt["rows"], _files(shards[key]), axis, own)
    if jobs:
        step = Step("statistics", [job.nbytes for job in jobs.values()])
        results = context.workers.metered(shard_moments, list(jobs.values()), step, context.listener)
        moments.update(zip(jobs, results, strict=True))
    summaries = {
        name: summarize((moments[label] for label in own), planned_output.stats[name] is not None)
        for name, own in labels.items()
        if own
    }
    return moments, summaries


def _files(shard: Finished) -> dict[str, ShardFile]:
    files = shard.receipt["files"]
    return {part: ShardFile(shard.locations[part], file["rows"], file["bytes"]) for part, file in files.items()}
