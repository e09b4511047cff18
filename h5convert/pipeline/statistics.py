"""Computes the statistics of fields.

Each shard is summed by itself in fixed blocks, so no job count or resume changes a bit.
"""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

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
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.output.reconcile import PlannedOutput
from h5convert.output.record import ShardMoments
from h5convert.output.staging import Finished
from h5convert.pipeline.feeds import rows_of
from h5convert.pipeline.source import Context
from h5convert.plan.tasks import ShardRange

_STEPS_IN_A_BLOCK = 4  # of summing, in one read


class StatsJob(NamedTuple):
    """One shard of a field, whose values are to be summed."""

    encoding: Encoding
    rows: int
    files: dict[str, ShardFile]  # by part
    axis: int | None  # of a sample, counted from 0

    @property
    def nbytes(self) -> int:
        return self.files["values"].size


class SourceStatsJob(NamedTuple):
    """Some rows of a linked field, which has no shards and is summed from its sources."""

    rows: ShardRange
    axis: int | None

    @property
    def nbytes(self) -> int:
        encoding = self.rows.encoding
        return (
            (self.rows.cuts[-1] - self.rows.cuts[0])
            * math.prod(encoding.fixed_shape)
            * np.dtype(encoding.dtype).itemsize
        )


def _source_moments(job: SourceStatsJob) -> ShardMoments:
    accumulator = Accumulator(job.axis, 1 if job.axis is None else job.rows.encoding.shape[job.axis] or 0)
    with Reader() as reader:
        for _, block in rows_of(job.rows, reader, None):
            assert isinstance(block, np.ndarray)
            for values in (row[None] for row in block) if block.dtype == object else [block]:
                accumulator.add(values)
    progress.count(job.nbytes)
    return [member.tolist() for member in accumulator.moments()]


def shard_moments(job: StatsJob | SourceStatsJob) -> ShardMoments:
    """Sum the values of one shard."""
    if isinstance(job, SourceStatsJob):
        return _source_moments(job)
    kind = kind_of(job.encoding).open(ColumnFiles([job.rows], [job.files], Opener.of_shards([job.files])))
    width = 1 if job.axis is None else job.encoding.shape[job.axis] or 0
    stored_values = job.files["values"].rows * math.prod(kind.parts["values"].shape)
    row_values = max(1, stored_values // job.rows, math.prod(job.encoding.fixed_shape) * job.encoding.uniform)

    def blocks() -> Iterator[Values | SparseRows]:
        step = max(1, _STEPS_IN_A_BLOCK * LIMITS.summed_values // row_values)
        for start in range(0, job.rows, step):
            rows = np.arange(start, min(start + step, job.rows))
            yield from kind.value_blocks(rows, job.axis)
            progress.count(job.nbytes * len(rows) // job.rows)

    # Exact sums pay for images. Tables are summed faster as floats.
    accumulator = Accumulator(job.axis, width, exact=row_values > width)
    try:
        add_blocks([accumulator], blocks(), job.axis, "")
    except UnreadableRow as error:
        raise Refused(
            f"--stats met an image that {error.cause}. Reading it, as `h5convert show` does, names its source."
        ) from None
    return [member.tolist() for member in accumulator.moments()]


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
) -> tuple[dict[str, ShardMoments], dict[str, dict[str, Any]]]:
    """Return the moments of each shard, for the record, and the statistics of each field.

    `known` are the moments that the last conversion recorded. `linked` has the rows of each linked field, cut as its
    shards would be.
    """
    moments: dict[str, ShardMoments] = {}
    labels: dict[str, list[str]] = {}
    jobs: dict[str, StatsJob | SourceStatsJob] = {}
    for name, axis in planned_output.stats.items():
        column = planned_output.manifest.fields[name]
        labels[name] = []
        in_sources = {rows.keys[0]: rows for rows in linked.get(name, ())}
        for key in [rows.keys[0] for rows in linked.get(name, ())] or planned_output.keys[column.folder]:
            label = f"{key} {axis}{column.kind.decoding}"
            labels[name].append(label)
            if label in known and key not in rewritten:
                moments[label] = known[label]
            elif key in in_sources:
                jobs[label] = SourceStatsJob(in_sources[key], axis)
            else:
                jobs[label] = StatsJob(column.encoding, shards[key].receipt["rows"], _files(shards[key]), axis)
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
