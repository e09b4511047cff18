"""Groups the shards to write into tasks that follow the sources' chunks, and fits them into memory."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from h5convert.columns import Encoding
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.views import Piece

_WASTE = 16  # a task spans this many times the rows that its neighbour decodes too, if there are tasks enough
_JOB_OVERHEAD = 24 << 20  # a worker's own memory, its caches of HDF5 metadata, and its smallest buffers


class Run(NamedTuple):
    """Consecutive shards of one column."""

    encoding: Encoding
    pieces: Sequence[Piece]
    skip: int  # rows of the first piece that belong to earlier shards
    first_row: int
    shards: Sequence[tuple[str, int]]  # key and rows


class Task(NamedTuple):
    """Runs that are read side by side, because they come from the same chunks."""

    runs: tuple[Run, ...]
    nbytes: int


Wanted = Mapping[int, str]
"""The keys of the shards to write, by their numbers."""


def plan_tasks(wanted: Sequence[tuple[ColumnPlan, Wanted]], jobs: int, most_runs: int) -> list[Task]:
    """Tasks, the largest first. They depend on the job count; the shards that they write do not."""
    families: dict[object, list[tuple[ColumnPlan, Wanted]]] = {}
    for column, keys in wanted:
        if keys:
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
    firsts = _task_firsts([column for column, _ in family], jobs)
    groups: dict[int, list[tuple[ColumnPlan, Wanted, list[int]]]] = {}
    for column, keys in family:
        for number in keys:
            runs = groups.setdefault(bisect_right(firsts, column.firsts[number]), [])
            if runs and runs[-1][0] is column and runs[-1][2][-1] == number - 1:
                runs[-1][2].append(number)
            else:
                runs.append((column, keys, [number]))
    for runs in groups.values():
        sized = [_run(*run) for run in runs]
        yield Task(tuple(run for run, _ in sized), sum(size for _, size in sized))


def _task_firsts(columns: Sequence[ColumnPlan], jobs: int) -> Sequence[int]:
    """The first row of each task: shard boundaries of the column with the longest shards."""
    leader = min(columns, key=lambda column: len(column.firsts))
    shared = max(map(_chunk_rows, leader.pieces))  # rows that both sides of a cut have to decode
    for column in columns:
        if column is not leader and leader.bounds(0)[1] % column.bounds(0)[1]:
            shared = max(shared, column.bounds(0)[1])
    count = max(1, leader.rows // (_WASTE * shared), min(jobs, leader.rows // (2 * shared)))
    if count >= len(leader.firsts):
        return leader.firsts
    count -= count % jobs if count > jobs else 0
    return [leader.firsts[round(task * len(leader.firsts) / count)] for task in range(count)]


def _chunk_rows(piece: Piece) -> int:
    node, view, _ = piece
    if view.axis is None or view.axis >= len(node.storage.chunks):
        return 1
    return max(1, min(view.rows, node.storage.chunks[view.axis] * view.fold // abs(view.box[view.axis].step)))


def _run(column: ColumnPlan, keys: Wanted, numbers: list[int]) -> tuple[Run, int]:
    bounds = list(map(column.bounds, numbers))
    start, stop = bounds[0][0], bounds[-1][1]
    pieces = column.overlapping(start, stop)
    shards = [(keys[number], last - first) for number, (first, last) in zip(numbers, bounds, strict=True)]
    skip = start - column.starts[pieces.start]
    run = Run(column.encoding, column.pieces[pieces.start : pieces.stop], skip, start, shards)
    return run, column.bytes_before(stop) - column.bytes_before(start)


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
            if (alike := (node.storage, view.shape, measured)) == previous:
                continue
            previous = alike
            chunk = math.prod(node.storage.chunks) * node.storage.itemsize if node.storage.chunks else 0
            row = measured or max(column.piece_bytes(piece) // view.rows, math.prod(view.shape) * node.leaf.width)
            if (size := 3 * (chunk + row + column.encoding.chunk_bytes)) > need:
                need, hungriest = size, piece
    jobs = most_jobs(jobs, memory, need)
    return Budget(jobs, max(memory // jobs - _JOB_OVERHEAD, 4 << 20), need, hungriest)
