"""Groups the shards to write into tasks that follow the sources' chunks, and fits them into memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from h5convert.format.columns import Encoding
from h5convert.model.boxes import Piece
from h5convert.plan.shards import ColumnPlan

_WASTE = 16  # a task spans this many times the rows that its neighbour decodes too, if there are tasks enough
_MOST_TASKS = 20_000  # of one dataset; more would only burden the coordinator
_JOB_OVERHEAD = 24 << 20  # a worker's own memory, its caches of HDF5 metadata, and its smallest buffers


class ShardRange(NamedTuple):
    """Consecutive shards of one column."""

    encoding: Encoding
    pieces: Sequence[Piece]
    skip: int  # rows of the first piece that belong to earlier shards
    cuts: Sequence[int]  # the first row of each shard, and the end of the last
    keys: Sequence[str]


class Task(NamedTuple):
    """Runs that are read side by side, because they come from the same chunks."""

    runs: tuple[ShardRange, ...]
    nbytes: int


Wanted = Sequence[str]
"""For each shard of a column its key if it is to be written, and else ""."""


def plan_tasks(wanted: Sequence[tuple[ColumnPlan, Wanted]], jobs: int, most_runs: int) -> list[Task]:
    """Tasks, the largest first. They depend on the job count; the shards that they write do not."""
    families: dict[object, list[tuple[ColumnPlan, Wanted]]] = {}
    for column, keys in wanted:
        if any(keys):
            node = column.pieces[0].node
            families.setdefault((node.file, node.path, column.rows), []).append((column, keys))
    tasks = [
        task
        for family in families.values()
        for start in range(0, len(family), most_runs)
        for task in _family_tasks(family[start : start + most_runs], jobs)
    ]
    return sorted(tasks, key=lambda task: -task.nbytes)


def _family_tasks(family: Sequence[tuple[ColumnPlan, Wanted]], jobs: int) -> Iterator[Task]:
    columns = [column for column, _ in family]
    for start, stop in pairwise([*_task_firsts(columns, jobs), columns[0].rows]):
        sized = [each for column, keys in family for each in _runs(column, keys, start, stop)]
        if sized:
            yield Task(tuple(run for run, _ in sized), sum(size for _, size in sized))


def _task_firsts(columns: Sequence[ColumnPlan], jobs: int) -> Sequence[int]:
    """The first row of each task: shard boundaries of the column with the longest shards."""
    leader = min(columns, key=lambda column: len(column.firsts))
    shared = max(map(chunk_rows, leader.pieces))  # rows that both sides of a cut have to decode
    for column in columns:
        if column is not leader and leader.bounds(0)[1] % column.bounds(0)[1]:
            shared = max(shared, column.bounds(0)[1])
    count = max(1, leader.rows // (_WASTE * shared), min(jobs, leader.rows // (2 * shared)))
    count = min(count, max(_MOST_TASKS, 16 * jobs))
    if count >= len(leader.firsts):
        return leader.firsts
    count -= count % jobs if count > jobs else 0
    return [leader.firsts[round(task * len(leader.firsts) / count)] for task in range(count)]


def chunk_rows(piece: Piece) -> int:
    node, view, _ = piece
    if view.axis is None or view.axis >= len(node.placement.chunks):
        return 1
    return max(1, min(view.rows, node.placement.chunks[view.axis] * view.fold // abs(view.box[view.axis].step)))


def _runs(column: ColumnPlan, keys: Wanted, start: int, stop: int) -> Iterator[tuple[ShardRange, int]]:
    """The wanted shards that begin within these rows, and their bytes."""
    first = bisect_left(column.firsts, start)
    for wanted, group in groupby(keys[first : bisect_left(column.firsts, stop)], bool):
        own = list(group)
        if wanted:
            cuts = array("q", [*column.firsts[first : first + len(own)], column.bounds(first + len(own) - 1)[1]])
            pieces = column.overlapping(cuts[0], cuts[-1])
            skip = cuts[0] - column.starts[pieces.start]
            run = ShardRange(column.encoding, column.pieces[pieces.start : pieces.stop], skip, cuts, own)
            yield run, column.bytes_before(cuts[-1]) - column.bytes_before(cuts[0])
        first += len(own)


class Budget(NamedTuple):
    jobs: int
    memory: int  # for the buffers of each job
    need: int  # the least that one job can do with
    hungriest: Piece | None


def most_jobs(jobs: int, memory: int, need: int = 0) -> int:
    return max(1, min(jobs, memory // (need + _JOB_OVERHEAD)))


def fit_memory(columns: Sequence[ColumnPlan], jobs: int, memory: int) -> Budget:
    """Memory wins: there are no more jobs than can each hold a source chunk, a sample and an output chunk."""
    need, hungriest = 0, None
    for column in columns:
        previous = None
        for piece in column.pieces:
            node, view, measured = piece
            if (alike := (node.placement, view.shape, measured)) == previous:
                continue
            previous = alike
            chunk = math.prod(node.placement.chunks) * node.placement.itemsize if node.placement.chunks else 0
            row = measured or max(column.piece_bytes(piece) // view.rows, math.prod(view.shape) * node.leaf.width)
            if (size := 3 * (chunk + row + column.encoding.chunk_bytes)) > need:
                need, hungriest = size, piece
    jobs = most_jobs(jobs, memory, need)
    return Budget(jobs, max(memory // jobs - _JOB_OVERHEAD, 4 << 20), need, hungriest)
