"""The coordinator's side of writing: hands tasks to the workers, and collects shards and statistics."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from h5convert.common.words import format_size
from h5convert.execute import statistics as stats
from h5convert.execute.task import WriteJob, run_job
from h5convert.execute.workers import Context, InputStamps, Step
from h5convert.execute.writer import Destination
from h5convert.format.shards import ShardFile
from h5convert.limits import LIMITS
from h5convert.output.reconcile import PlannedOutput, ShardInventory, claim_places, keys_to_keep
from h5convert.output.record import Moments
from h5convert.output.space import check_space
from h5convert.output.staging import Finished, files_of
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange, Task, plan_tasks
from h5convert.storage.content import has_checksum
from h5convert.storage.machine import descriptor_budget

_MOST_PROBES = 100  # files that each worker is asked to see before work starts
_FILES_OF_A_COLUMN = 3  # that a task keeps open: its parts
_MOST_TASKS_IN_A_CALL = 16


def check_workers(context: Context, sources: Sequence[str], may_write: bool) -> None:
    """Workers must see one source in each folder, and a file that only this very output has."""
    locations = list({os.path.dirname(file): file for file in sources}.values())[:_MOST_PROBES]
    if may_write and not context.workers.inherits_memory:
        locations.insert(0, context.workspace.staging.write(b""))
    context.workers.check(locations)


def undamaged(context: Context, staged: dict[str, Finished]) -> dict[str, Finished]:
    """Those of these staged shards whose files still have their checksums."""
    if not staged:
        return {}
    sizes = [sum(file["bytes"] for file in shard.receipt["files"].values()) for shard in staged.values()]
    step = Step("checking staged shards", sizes)
    verdicts = context.workers.metered(_is_undamaged, list(staged.values()), step, context.listener)
    return {key: shard for (key, shard), is_whole in zip(staged.items(), verdicts, strict=True) if is_whole}


def _is_undamaged(shard: Finished) -> bool:
    return all(has_checksum(shard.locations[kind], file["xxh3"]) for kind, file in files_of(shard.receipt).items())


def make_room(context: Context, inventory: ShardInventory, other_keys: Collection[str]) -> Destination:
    """Delete what is staged and of no more use, and settle where new shards go."""
    workspace = context.workspace
    workspace.staging.clear(keep={*keys_to_keep(inventory), *other_keys})
    in_place = claim_places(workspace, inventory)
    return Destination(workspace, in_place, workspace.staging.write(b"") if in_place else None)


def write_columns(
    context: Context,
    columns: Sequence[ColumnPlan],
    planned_output: PlannedOutput,
    inventory: ShardInventory,
    stamps: InputStamps,
    destination: Destination,
) -> tuple[dict[str, Finished], list[str]]:
    """Write the missing shards of these columns straight from the sources. Returns them by key, and warnings."""
    workers = context.workers
    wanted = [
        (column, inventory.wanted(column.column, planned_output.keys[column.column.folder])) for column in columns
    ]
    budget = workers.budget([column for column, keys in wanted if any(keys)], context.memory)
    warnings = []
    if budget.hungriest and budget.need > context.memory:
        warnings.append(
            f"{budget.hungriest.node.place}: one chunk or sample needs about {format_size(budget.need)} of memory, "
            f"more than --memory {format_size(context.memory)}; it is converted all the same, by one job"
        )
    tasks = plan_tasks(wanted, budget.jobs, max(1, descriptor_budget() // _FILES_OF_A_COLUMN))
    total = sum(task.nbytes for task in tasks)
    warnings += check_space(context.workspace, total, largest_source(columns), planned_output.compresses)

    jobs = []
    for task in tasks:
        keys = [key for shards in task.runs for key in shards.keys]
        threads = workers.threads(task.nbytes / max(total, 1), budget.jobs)
        jobs.append(WriteJob(task, destination.only(keys), _stamps_of(task, stamps), budget.memory, threads))
    largest = max((task.nbytes for task in tasks), default=0)
    batch = min(LIMITS.block_bytes // max(1, largest), _MOST_TASKS_IN_A_CALL)
    step = Step("converting", [task.nbytes for task in tasks])
    results = workers.metered(run_job, jobs, step, context.listener, batch, budget.jobs)
    warnings += sorted({warning for _, own in results for warning in own})
    return {key: shard for shards, _ in results for key, shard in shards.items()}, warnings


def _stamps_of(task: Task, stamps: InputStamps) -> InputStamps:
    files = {piece.node.file for shards in task.runs for piece in shards.pieces}
    return {file: stamps[file] for file in files if file}


def largest_source(columns: Sequence[ColumnPlan]) -> str:
    """Where the largest of these columns comes from, for a message."""
    largest = max(columns, key=lambda column: column.nbytes, default=None)
    if largest is None:
        return "the tables"
    return largest.pieces[0].node.place if largest.pieces else largest.name


def statistics(
    context: Context,
    planned_output: PlannedOutput,
    shards: Mapping[str, Finished],
    known: Mapping[str, Moments],
    rewritten: Collection[str],
    linked: Mapping[str, Sequence[ShardRange]],
) -> tuple[dict[str, Moments], dict[str, dict[str, Any]]]:
    """The moments of each shard, for the record, and the statistics of each field. `known` are those of last time.

    `linked` has the rows of each linked field, as the shards that it would have.
    """
    moments: dict[str, Moments] = {}
    labels: dict[str, list[str]] = {}
    jobs: dict[str, stats.StatsJob | stats.SourceStatsJob] = {}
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
                jobs[label] = stats.SourceStatsJob(in_sources[key], axis)
            else:
                jobs[label] = stats.StatsJob(column.encoding, shards[key].receipt["rows"], _files(shards[key]), axis)
    if jobs:
        step = Step("statistics", [job.nbytes for job in jobs.values()])
        results = context.workers.metered(stats.shard_moments, list(jobs.values()), step, context.listener)
        moments.update(zip(jobs, results, strict=True))
    summaries = {
        name: stats.summarize((moments[label] for label in own), planned_output.stats[name] is not None)
        for name, own in labels.items()
        if own
    }
    return moments, summaries


def _files(shard: Finished) -> dict[str, ShardFile]:
    files = shard.receipt["files"]
    return {part: ShardFile(shard.locations[part], file["rows"], file["bytes"]) for part, file in files.items()}
