"""The coordinator's side of preparing: plans the sample ranges, and hands out both passes."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from h5convert.common.digests import digest
from h5convert.execute.workers import Context, InputStamps, Step
from h5convert.execute.writer import Destination, Shards
from h5convert.execute.writing import largest_source
from h5convert.format.names import REVISION
from h5convert.model.options import Request
from h5convert.output.fingerprints import changed_since
from h5convert.output.reconcile import PlannedOutput, ShardInventory
from h5convert.output.space import check_space
from h5convert.output.staging import Finished
from h5convert.output.status import Status
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.prepare.first_pass import FirstPassJob, Probe, Recipe, probe, spill_sample_ranges
from h5convert.prepare.function import for_workers
from h5convert.prepare.preparation import Preparation
from h5convert.prepare.sample_ranges import (
    RECEIPT,
    SPILL,
    SampleRange,
    SampleRangeResult,
    Spilled,
    in_tasks,
    sample_range_bounds,
)
from h5convert.prepare.second_pass import SecondPassJob, assemble
from h5convert.prepare.sources import SourceSegments, all_segments, input_columns, source_run
from h5convert.prepare.spill import INDEX_TYPE
from h5convert.prepare.transforming import Model
from h5convert.prepare.values import EMPTY_LIST, ValueType, joined_shape, type_of
from h5convert.storage.content import has_checksum

_DRY_RUN_PROBES = 16  # samples from which a dry run judges sizes, and the axes that vary
_MOST_EMPTY_LISTS = 1024  # samples that are tried to learn the type of a field whose first value is []
_TASKS_FOR_A_JOB = 4  # of a shuffle's second pass. Each reads all destinations, so there are few
_MOST_BUCKETS = 256  # in one such task, which keeps a number for each of them and each page


def plan_preparation(
    context: Context,
    request: Request,
    status: Status,
    plan: Plan,
    plain: PlannedOutput,
    identities: Mapping[str, str],
    stamps: InputStamps,
    dependencies: Sequence[str],
) -> Preparation:
    """`dependencies` has a hash for each file of `--depends`."""
    options = request.options
    inputs = input_columns(plan, transforms=request.transform is not None)
    segments = all_segments(plan)
    types = {name: type_of(column.encoding) for name, column in inputs.items()}
    recipe = Recipe(None, None, types, frozenset(), options.shuffle, options.seed, plan.manifest.samples)
    estimate = SampleRangeResult({name: each.shape for name, each in types.items()}, {}, [])
    if request.transform:
        recipe = recipe._replace(transform=for_workers(request.transform, context.workers))
        recipe, estimate = _try_transform(context, request, recipe, inputs, segments)

    sample_ranges = _sample_ranges(recipe, inputs, segments, identities, dependencies)
    staged = {}
    if not request.force:  # which is how to say that something has changed that we cannot see
        receipts = context.workspace.staging.receipts(RECEIPT)
        keys = {sample_range.key for sample_range in sample_ranges}
        staged = {key: Spilled.from_json(receipt) for key, receipt in receipts.items() if key in keys}
    opened = {file: stamp for spilled in staged.values() for file, stamp in spilled.opened.items()}
    if changed_since(opened):  # any of the staged files may hold what the transform made of the old ones
        staged, opened = {}, {}
        if not request.dry_run:
            context.workspace.staging.clear()
    if status.reuses_shards and status.record.transform_digest == (request.transform and request.transform.digest):
        opened |= {file: status.fingerprints[file].stamp for file in status.opened}
    recorded = status.record.lots if status.reuses_shards else {}
    known = {key: SampleRangeResult.from_json(result) for key, result in recorded.items()}
    known |= {key: spilled.result for key, spilled in staged.items()}
    results = {
        sample_range.key: known[sample_range.key]
        for sample_range in sample_ranges
        if sample_range.key in known and request.transform
    }
    if recipe.model and recipe.model.may_vary and len(results) < len(sample_ranges) and not request.dry_run:
        context.listener.note(
            "these shapes and sizes are judged from the first sample; `h5convert info` has the final ones"
        )
    return Preparation(
        options, plan, plain, inputs, segments, stamps, recipe, sample_ranges, results, estimate, staged, {}, opened
    )


def _try_transform(
    context: Context, request: Request, recipe: Recipe, inputs: dict[str, ColumnPlan], segments: SourceSegments
) -> tuple[Recipe, SampleRangeResult]:
    """Run it on the first sample, to learn its fields. Also returns what to expect of any one sample."""
    assert recipe.transform is not None
    indices = np.unique(np.linspace(0, recipe.samples - 1, _DRY_RUN_PROBES if request.dry_run else 1).astype(int))
    jobs = [(recipe.transform, recipe.seed, source_run(inputs, segments, at, at + 1)) for at in indices.tolist()]
    probes = context.workers.apart(probe, jobs)
    if EMPTY_LIST in probes[0].types.values():
        run = source_run(inputs, segments, 0, min(recipe.samples, _MOST_EMPTY_LISTS))
        probes[0] = context.workers.apart(probe, [(recipe.transform, recipe.seed, run)])[0]
    first = probes[0]
    varies_already = any(column.column.kind.field.stacked_shape is None for column in inputs.values())
    model = Model(first.types, segments.place(0), request.options.selector.ragged or varies_already)

    shapes = {name: each.shape for name, each in first.types.items()}
    for index, other in zip(indices.tolist(), probes, strict=True):
        found = model.conformed({name: (each, b"") for name, each in other.types.items()}, segments, index)
        shapes = {name: joined_shape(shape, found[name][0].shape) for name, shape in shapes.items()}
    types = {name: _stored_type(name, first, inputs) for name in first.types}
    sizes = {name: _mean_size(name, probes, types[name]) for name in types}
    watched = {name for name, each in inputs.items() if name in types and (each.column.enum or each.column.attrs)}
    return recipe._replace(model=model, types=types, watched=frozenset(watched)), SampleRangeResult(shapes, sizes, [])


def _stored_type(name: str, first: Probe, inputs: dict[str, ColumnPlan]) -> ValueType:
    """A sparse field stays so, if the transform leaves it a vector of mostly zeros."""
    found = first.types[name]
    was_sparse = name in inputs and inputs[name].encoding.element == "sparse"
    if was_sparse and name in first.sparse_sizes:
        return found._replace(element="sparse")
    return found


def _mean_size(name: str, probes: Sequence[Probe], stored: ValueType) -> int:
    if stored.element == "sparse":
        return sum(each.sparse_sizes.get(name, each.sizes[name]) for each in probes) // len(probes)
    return sum(each.sizes[name] for each in probes) // len(probes)


def _sample_ranges(
    recipe: Recipe,
    inputs: dict[str, ColumnPlan],
    segments: SourceSegments,
    identities: Mapping[str, str],
    dependencies: Sequence[str],
) -> list[SampleRange]:
    common = [
        REVISION,
        recipe.transform.digest if recipe.transform else None,
        recipe.types,
        sorted(recipe.watched),
        recipe.model.may_vary if recipe.model else None,
        recipe.seed,
        recipe.samples if recipe.shuffle else None,
        *dependencies,
    ]
    sample_bytes = sum(column.nbytes for column in inputs.values()) / recipe.samples
    sample_ranges = []
    for start, stop in sample_range_bounds(recipe.samples, sample_bytes, recipe.shuffle):
        own = segments.around(start, stop)
        sources = {}
        for name, column in inputs.items():
            per = column.column.per
            sources[name] = column.key_of(*((start, stop) if per == "sample" else own.rows(per)), identities)
        sample_ranges.append(SampleRange(start, stop, digest(json.dumps([common, start, stop, own.digest(), sources]))))
    return sample_ranges


def first_pass(context: Context, preparation: Preparation) -> Preparation:
    """Transform the sample ranges whose results are not known. A shuffle alone changes no type, so it can wait."""
    if not preparation.recipe.transform:
        return preparation
    context.workspace.staging.clear(keep=set(preparation.sample_range_keys), kinds=(SPILL, RECEIPT))
    fresh = _spill(
        context,
        preparation,
        [sample_range for sample_range in preparation.sample_ranges if sample_range.key not in preparation.results],
    )
    results = {**preparation.results, **{key: spilled.result for key, spilled in fresh.items()}}
    opened = {file: stamp for spilled in fresh.values() for file, stamp in spilled.opened.items()}
    return replace(preparation, results=results, fresh=fresh, opened=opened | preparation.opened)


def _spill(context: Context, preparation: Preparation, sample_ranges: list[SampleRange]) -> dict[str, Spilled]:
    if not sample_ranges:
        return {}
    recipe, inputs = preparation.recipe, preparation.inputs
    samples = sum(sample_range.stop - sample_range.start for sample_range in sample_ranges)
    nbytes = sum(preparation.sizes.values()) * samples // recipe.samples
    indices = INDEX_TYPE.row_bytes * samples if recipe.shuffle else 0
    columns = list(inputs.values())
    compresses = preparation.plain.compresses
    for warning in check_space(
        context.workspace, nbytes + indices, largest_source(columns), compresses, nbytes + 2 * indices
    ):
        context.listener.warn(warning)

    budget = context.workers.budget(columns, context.memory)
    jobs = []
    for task in in_tasks(sample_ranges, columns, budget.jobs):
        run = source_run(inputs, preparation.segments, task[0].start, task[-1].stop)
        stamps = {file: preparation.stamps[file] for file in run.files}
        jobs.append(FirstPassJob(recipe, task, run, context.workspace.staging, stamps, budget.memory))
    sizes = [sum(field.nbytes for field in job.run.fields) for job in jobs]
    step = Step("transforming" if recipe.transform else "reading", sizes)
    results = context.workers.metered(spill_sample_ranges, jobs, step, context.listener, jobs=budget.jobs)
    for warning in sorted({warning for _, own in results for warning in own}):
        context.listener.warn(warning)
    return {key: spilled for each, _ in results for key, spilled in each.items()}


def second_pass(
    context: Context, preparation: Preparation, inventory: ShardInventory, destination: Destination
) -> dict[str, Finished]:
    """Write the missing groups of shards. Returns those by key."""
    cuts = preparation.cuts
    budget = context.workers.budget(list(preparation.inputs.values()), context.memory)
    tasks_for_a_job = _TASKS_FOR_A_JOB if context.workspace.storage.is_local else 1  # in a bucket, reads are dear
    wanted = tasks_for_a_job * budget.jobs
    tasks = _second_pass_tasks(preparation, preparation.missing_groups(inventory), wanted, budget.memory)
    if not tasks:
        return {}
    needed = {
        sample_range
        for groups in tasks
        for sample_range in preparation.sample_ranges_of(cuts[groups.start], cuts[groups.stop])
    }
    spills = _spills(context, preparation, sorted(needed))

    samples = preparation.recipe.samples
    row_bytes = [*(size / samples for size in preparation.sizes.values()), INDEX_TYPE.row_bytes]
    jobs = []
    for groups in tasks:
        start, stop = cuts[groups.start], cuts[groups.stop]
        bounds = cuts[groups.start : groups.stop + 1]
        targets = [
            Shards(column.encoding, bounds, preparation.keys[column.folder][groups.start : groups.stop], size)
            for column, size in zip(preparation.columns, row_bytes, strict=False)
        ]
        pages = [
            (context.workspace.staging.location(sample_range.key, SPILL), page)
            for sample_range in preparation.sample_ranges_of(start, stop)
            for page in spills[sample_range.key].pages
            if preparation.recipe.shuffle or (page.first < stop and start < page.first + page.rows)
        ]
        own = destination.only([key for target in targets for key in target.keys])
        jobs.append(SecondPassJob(targets, bounds, pages, preparation.recipe.shuffle, own, budget.memory))
    sizes = [round((job.cuts[-1] - job.cuts[0]) * sum(target.row_bytes for target in job.targets)) for job in jobs]
    step = Step("shuffling" if preparation.recipe.shuffle else "writing", sizes)
    results = context.workers.metered(assemble, jobs, step, context.listener, jobs=budget.jobs)
    return {key: shard for shards in results for key, shard in shards.items()}


def _second_pass_tasks(preparation: Preparation, missing: list[int], wanted: int, memory: int) -> list[range]:
    """Ranges of consecutive groups. A shuffle aims at `wanted` of them."""
    most = 1
    if preparation.recipe.shuffle:
        by_memory = _MOST_BUCKETS * memory // preparation.options.shard_size
        most = max(1, min(math.ceil(len(missing) / wanted), by_memory))
    tasks: list[range] = []
    for group in missing:
        if tasks and tasks[-1].stop == group and len(tasks[-1]) < most:
            tasks[-1] = range(tasks[-1].start, group + 1)
        else:
            tasks.append(range(group, group + 1))
    return tasks


def _spills(context: Context, preparation: Preparation, sample_ranges: list[SampleRange]) -> dict[str, Spilled]:
    """The spills of these sample ranges: from this run, from an earlier one if they are undamaged, or made now."""
    spills = dict(preparation.fresh)
    staged = [
        sample_range
        for sample_range in sample_ranges
        if sample_range.key in preparation.staged and sample_range.key not in spills
    ]
    if staged:
        staging = context.workspace.staging
        files = [
            (staging.location(sample_range.key, SPILL), preparation.staged[sample_range.key].checksum)
            for sample_range in staged
        ]
        step = Step("checking scratch files", [1] * len(files), "file")
        verdicts = context.workers.metered(_is_undamaged, files, step, context.listener)
        spills |= {
            sample_range.key: preparation.staged[sample_range.key]
            for sample_range, ok in zip(staged, verdicts, strict=True)
            if ok
        }
    return spills | _spill(
        context, preparation, [sample_range for sample_range in sample_ranges if sample_range.key not in spills]
    )


def _is_undamaged(file: tuple[str, str]) -> bool:
    return has_checksum(*file)
