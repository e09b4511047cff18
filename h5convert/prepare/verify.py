"""Compares the fields of a prepared output with its sources, without any spill."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.events import Listener
from h5convert.execute.workers import Step, Workers
from h5convert.format.manifest import SOURCE_INDEX, Column
from h5convert.limits import LIMITS
from h5convert.model.options import Options
from h5convert.model.transform import Function, Transform, parse_transform
from h5convert.plan.output import Plan
from h5convert.prepare.sample_ranges import SampleRange, destinations, in_tasks, sample_range_bounds
from h5convert.prepare.sources import Cursor, SourceRun, all_segments, cursors, input_columns, side_by_side, source_run
from h5convert.prepare.spill import in_steps
from h5convert.prepare.transforming import Stored, Transformer, samples
from h5convert.prepare.values import EMPTY_LIST, ValueType, as_stored, sample_values
from h5convert.reader.store import Store

_MOST_COMPARED = 1 << 16  # samples at a time


class _Job(NamedTuple):
    store: Store
    run: SourceRun
    transform: Transform | None
    memory: int


def compare_prepared(
    store: Store, plan: Plan, transform: str | Function | None, workers: Workers, memory: int, listener: Listener
) -> list[str]:
    """The first difference in each run of samples. `plan` is that of the sources, with no transform or shuffle.

    It covers every field of a transformed output, and the per-sample fields of one that is only shuffled.
    """
    manifest = store.manifest
    made_with = manifest.options.get("transform")
    if manifest.samples != plan.manifest.samples:
        return [f"the output has {manifest.samples:,} samples, and the sources {plan.manifest.samples:,}"]
    inputs = input_columns(plan, transforms=bool(made_with))
    stored = {name for name, column in manifest.fields.items() if column.per == "sample"}
    if not made_with and stored != inputs.keys():
        return [f"the output has the fields {sorted(stored)}, and the sources {sorted(inputs)}"]

    function = parse_transform(transform) if made_with and transform else None
    segments = all_segments(plan)
    columns = list(inputs.values())
    budget = workers.budget(columns, memory)
    sample_bytes = sum(column.nbytes for column in columns) / manifest.samples
    sample_ranges = [
        SampleRange(start, stop, "")
        for start, stop in sample_range_bounds(manifest.samples, sample_bytes, shuffle=True)
    ]
    runs = [
        source_run(inputs, segments, each[0].start, each[-1].stop)
        for each in in_tasks(sample_ranges, columns, budget.jobs)
    ]
    jobs = [_Job(store, run, function, budget.memory // 2) for run in runs]
    step = Step("comparing", [sum(field.nbytes for field in run.fields) for run in runs])
    return list(filter(None, workers.metered(_first_difference, jobs, step, listener, jobs=budget.jobs)))


def _first_difference(job: _Job) -> str | None:
    manifest, run = job.store.manifest, job.run
    options = Options.from_json(manifest.options)
    step = max(
        1, min(_MOST_COMPARED, LIMITS.block_bytes // max(1, sum(map(Column.sample_bytes, manifest.fields.values()))))
    )
    with cursors(run.fields, job.memory, None) as fields:
        transformer = Transformer(job.transform, options.seed) if job.transform else None
        for start, stop in in_steps(run.start, run.stop, step):
            rows = (
                destinations(start, stop, manifest.samples, options.seed) if options.shuffle else np.arange(start, stop)
            )
            if options.shuffle:
                recorded = job.store.reader(manifest.tables[SOURCE_INDEX]).take(rows)
                if not np.array_equal(recorded, np.arange(start, stop)):
                    return f"{SOURCE_INDEX}: it is not the order that the seed {options.seed} gives"
            if transformer:
                results = map(transformer, samples(fields, run.segments, start, stop))
                difference = _among_results(job.store, rows, results)
            else:
                difference = _among_blocks(job.store, rows, fields, start, stop)
            if difference:
                name, at = difference
                origin = "what the transform makes of " if transformer else ""
                return f"{name}: row {rows[at]:,} differs from {origin}{run.segments.place(start + at)}"
    return None


def _among_results(store: Store, rows: Indices, results: Iterator[Stored]) -> tuple[str, int] | None:
    """The field and the place in `rows` of the first difference."""
    stored = {name: store.reader(column).take(rows) for name, column in store.manifest.fields.items()}
    for at, result in enumerate(results):
        for name in {*stored, *result}:
            if name not in stored or name not in result:
                return name, at
            if not _same(as_stored(stored[name][at]), _as_read(store.manifest.fields[name], result[name])):
                return name, at
    return None


def _among_blocks(
    store: Store, rows: Indices, fields: Sequence[Cursor], start: int, stop: int
) -> tuple[str, int] | None:
    for first, end, blocks in side_by_side(fields, start, stop):
        for cursor, block in zip(fields, blocks, strict=True):
            name, value_type = cursor.field.name, cursor.field.type
            column = store.manifest.fields[name]
            if value_type.element == "bytes":
                column = column.undecoded
            stored = store.reader(column).take(rows[first - start : end - start])
            if value_type.is_dense and as_stored(stored) == as_stored(block):
                continue
            for at, value in enumerate(sample_values(block, value_type)):
                if not _same(as_stored(stored[at]), _as_read(column, as_stored(value))):
                    return name, first - start + at
    return None


def _as_read(column: Column, value: tuple[ValueType, bytes]) -> tuple[ValueType, bytes]:
    """After what a lossy codec does to it."""
    (element, dtype, shape), data = value
    encoding = column.encoding
    if not encoding.image or (element, dtype, len(shape)) != (encoding.element, encoding.dtype, len(encoding.shape)):
        return value
    return as_stored(column.kind.as_read(np.frombuffer(data, dtype).reshape([size or 0 for size in shape])))


def _same(one: tuple[ValueType, bytes], other: tuple[ValueType, bytes]) -> bool:
    """Whether a stored value equals what it was made from."""
    if one == other:
        return True
    (one_type, one_data), (other_type, other_data) = one, other
    if one_type.shape == other_type.shape and 0 in one_type.shape:  # without items, any dtype will do
        return True
    if other_type == EMPTY_LIST and one_type.shape[:1] == (0,):
        return True
    if one_type == other_type and np.dtype(one_type.dtype).char in "gG":  # a long double's padding is no value
        dtype = one_type.dtype
        return np.array_equal(np.frombuffer(one_data, dtype), np.frombuffer(other_data, dtype), equal_nan=True)
    return False
