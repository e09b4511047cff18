"""Source: all that a conversion writes, as the coordinator sees it. This one comes straight from the HDF5 files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from h5convert.common.words import format_size
from h5convert.events import Listener
from h5convert.execute.workers import InputStamps, Step, Workers
from h5convert.format.manifest import Column
from h5convert.limits import LIMITS
from h5convert.output.folder import Destination, Output
from h5convert.output.reconcile import PlannedOutput, ShardInventory
from h5convert.output.staging import Finished
from h5convert.pipeline.compare import CompareJob, compare
from h5convert.pipeline.feeds import ColumnFeed
from h5convert.pipeline.write import Shards, WriteJob, write_job
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import plan_tasks
from h5convert.storage.base import Stamp
from h5convert.storage.machine import descriptor_budget

_FILES_OF_A_COLUMN = 3  # that a task keeps open: its parts
_MOST_TASKS_IN_A_CALL = 16


class Context(NamedTuple):
    """What every step of a conversion works with."""

    output: Output
    workers: Workers
    memory: int
    listener: Listener


class Source:
    """The schema of an output, the keys of its shards, and the means to write any of those shards."""

    def __init__(self, plan: Plan, planned: PlannedOutput, stamps: InputStamps) -> None:
        self.plan = plan
        self.stamps = stamps
        self.opened: dict[str, Stamp | None] = {}  # the files that a transform has read, as they were then
        self._planned = planned
        self._direct = plan.columns  # the columns that are copied row for row

    @property
    def planned(self) -> PlannedOutput:
        """The manifest without its shards, and the key of each shard. It is final after `prepare`."""
        return self._planned

    @property
    def scratch_keys(self) -> list[str]:
        """The keys of staged files that it still needs, other than shards."""
        return []

    def recorded(self) -> dict[str, dict[str, Any]]:
        """Return what the output's record should keep for the next conversion."""
        return {}

    def prepare(self, context: Context) -> None:
        """Do whatever has to be done before the schema is certain."""

    def to_write(self, inventory: ShardInventory) -> ShardInventory:
        """Return the inventory of shards, with any further ones marked as missing that this source must write again.

        A random transform, for example, writes all fields of a sample together.
        """
        return inventory

    def place_of(self, column: Column, row: int) -> str | None:
        """Name the source of a row of a column, if the column is copied row for row."""
        return next((each.place_of(row) for each in self._direct if each.column.folder == column.folder), None)

    def write(
        self, context: Context, inventory: ShardInventory, destination: Destination
    ) -> tuple[dict[str, Finished], list[str]]:
        """Write the missing shards. Return them by key, and warnings."""
        workers, keys = context.workers, self.planned.keys
        wanted = [(column, inventory.wanted(column.column, keys[column.column.folder])) for column in self._direct]
        budget = workers.budget([column for column, own in wanted if any(own)], context.memory)
        warnings = []
        if budget.hungriest and budget.need > context.memory:
            warnings.append(
                f"{budget.hungriest.node.place}: one chunk or sample needs about {format_size(budget.need)} of memory, "
                f"more than --memory {format_size(context.memory)}; it is converted all the same, by one job"
            )
        tasks = plan_tasks(wanted, budget.jobs, max(1, descriptor_budget() // _FILES_OF_A_COLUMN))
        total = sum(task.nbytes for task in tasks)
        warnings += context.output.check_space(total, largest_source(self._direct), self.planned.compresses)
        jobs = []
        for task in tasks:
            share = task.nbytes / len(task.runs)
            targets = [
                Shards(run.encoding, run.cuts, run.keys, share / (run.cuts[-1] - run.cuts[0])) for run in task.runs
            ]
            own = destination.only([key for target in targets for key in target.keys])
            threads = workers.threads(task.nbytes / max(total, 1), budget.jobs)
            jobs.append(WriteJob(ColumnFeed(task, self.stamps), targets, own, budget.memory, threads))
        batch = min(LIMITS.block_bytes // max([1, *(task.nbytes for task in tasks)]), _MOST_TASKS_IN_A_CALL)
        shards, of_the_sources = run_writes(context, jobs, "converting", budget.jobs, batch)
        return shards, warnings + of_the_sources


def run_writes(
    context: Context, jobs: Sequence[WriteJob], step: str, most_at_once: int, batch: int = 1
) -> tuple[dict[str, Finished], list[str]]:
    """Have the workers write the shards of these jobs. Return the shards by key, and warnings."""
    sizes = [job.feed.nbytes for job in jobs]
    results = context.workers.metered(write_job, jobs, Step(step, sizes), context.listener, batch, most_at_once)
    shards = {key: shard for own, _ in results for key, shard in own.items()}
    return shards, sorted({warning for _, own in results for warning in own})


def compare_columns(
    out: str, columns: Sequence[ColumnPlan], workers: Workers, memory: int, listener: Listener
) -> list[str]:
    """Compare the columns that an output stores row for row with their sources. Return each task's first difference."""
    budget = workers.budget(columns, memory)
    wanted = [(each, [each.column.folder] * len(each.firsts)) for each in columns]  # its folder stands in for each key
    jobs = [
        CompareJob(ColumnFeed(task, {}), out, [(run.keys[0], run.keys[0]) for run in task.runs], budget.memory)
        for task in plan_tasks(wanted, budget.jobs, 1)
    ]
    return compare(workers, jobs, listener, budget.jobs)


def largest_source(columns: Sequence[ColumnPlan]) -> str:
    """Name the dataset that the largest of these columns comes from, for a message."""
    largest = max(columns, key=lambda column: column.nbytes, default=None)
    if largest is None:
        return "the tables"
    return largest.pieces[0].node.place if largest.pieces else largest.name
