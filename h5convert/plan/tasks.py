"""Groups the shards to write into tasks that follow the sources' chunks, and fits them into memory."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from h5convert.format.encoding import Encoding
from h5convert.model.boxes import Piece
from h5convert.model.catalog import Node
from h5convert.model.structures import Runs, SparseMatrix, episodes_of, uneven_entries
from h5convert.plan.shards import ColumnPlan

_WASTE = 16  # a task spans this many times the rows that its neighbour decodes too, if there are tasks enough
_MOST_TASKS = 20_000  # of one dataset; more would only burden the coordinator
_TASKS_PER_JOB = 16  # but so many are never too many
_JOB_OVERHEAD = 24 << 20  # a worker's own memory, its caches of HDF5 metadata, and its smallest buffers
_LEAST_BUFFERS = 4 << 20
_COPIES = 3  # of a chunk or a sample at one time: as stored, as decoded, and as written


class ShardRange(NamedTuple):
    """Consecutive shards of one column."""

    encoding: Encoding
    pieces: Sequence[Piece]
    skip: int  # rows of the first piece that belong to earlier shards
    cuts: Sequence[int]  # the first row of each shard, and the end of the last
    keys: Sequence[str]


class Task(NamedTuple):
    """Ranges of shards that are read side by side, because they come from the same chunks."""

    runs: tuple[ShardRange, ...]
    nbytes: int


Wanted = Sequence[str]
"""For each shard of a column: its key if it is to be written, and an empty string if not."""

_Family = Sequence[tuple[ColumnPlan, Wanted]]
"""Columns from the same datasets, such as the members of a compound."""


def plan_tasks(wanted: Sequence[tuple[ColumnPlan, Wanted]], jobs: int, most_runs: int) -> list[Task]:
    """Group the wanted shards into tasks, the largest first.

    The tasks depend on the number of jobs, and the shards do not.
    """
    families: dict[object, list[tuple[ColumnPlan, Wanted]]] = {}
    for column, keys in wanted:
        if any(keys):
            node = column.pieces[0].node
            families.setdefault((node.file, node.path, column.rows), []).append((column, keys))
    tasks: list[Task] = []
    for family in families.values():
        for start in range(0, len(family), most_runs):
            tasks += _family_tasks(family[start : start + most_runs], jobs)
    return sorted(tasks, key=lambda task: -task.nbytes)


def _family_tasks(family: _Family, jobs: int) -> Iterator[Task]:
    columns = [column for column, _ in family]
    for start, stop in pairwise([*_task_firsts(columns, jobs), columns[0].rows]):
        ranges = []
        nbytes = 0
        for column, keys in family:
            for shards in _wanted_ranges(column, keys, start, stop):
                ranges.append(shards)
                nbytes += column.bytes_before(shards.cuts[-1]) - column.bytes_before(shards.cuts[0])
        if ranges:
            yield Task(tuple(ranges), nbytes)


def _task_firsts(columns: Sequence[ColumnPlan], jobs: int) -> Sequence[int]:
    """Return the first row of each task. Tasks begin at shards of the column whose shards are longest."""
    leader = min(columns, key=lambda column: len(column.firsts))
    leader_rows = leader.bounds(0)[1]
    shared = max(map(chunk_rows, leader.pieces))  # rows that both sides of a cut have to decode
    for column in columns:
        shard_rows = column.bounds(0)[1]
        if leader_rows % shard_rows:  # then its shards straddle the cuts
            shared = max(shared, shard_rows)
    thrifty = leader.rows // (_WASTE * shared)
    one_for_each_job = min(jobs, leader.rows // (2 * shared))
    count = min(max(1, thrifty, one_for_each_job), max(_MOST_TASKS, _TASKS_PER_JOB * jobs))
    if count >= len(leader.firsts):
        return leader.firsts
    if count > jobs:
        count -= count % jobs  # so that no job idles in the last round
    return [leader.firsts[round(task * len(leader.firsts) / count)] for task in range(count)]


def chunk_rows(piece: Piece) -> int:
    """Return how many rows of a piece share a source chunk, so that reading fewer would decode as much."""
    node, view, _ = piece
    structure = node.structure
    if view.axis is None:
        return 1
    if isinstance(structure, SparseMatrix):
        if view.axis != structure.compressed:
            return max(1, view.rows)  # any of its rows takes a pass over the whole matrix
        rows = _chunk_length(structure.data, 0) * node.shape[view.axis] // max(1, structure.data.shape[0])
    elif isinstance(structure, Runs):
        length = _chunk_length(structure.values, structure.cropped.axes[structure.axis] or 0)
        rows = length * view.rows // max(1, int(structure.lengths(view.box[0]).sum()))
    elif view.axis < len(node.placement.chunks):
        rows = node.placement.chunks[view.axis] * view.fold // abs(view.box[view.axis].step)
    else:
        rows = 1
    return max(1, min(view.rows, rows))


def _chunk_length(node: Node, axis: int) -> int:
    chunks = node.placement.chunks
    return chunks[axis] if axis < len(chunks) else 1


def each_shard(column: ColumnPlan, keys: Wanted) -> list[ShardRange]:
    """Return a range of its own for each wanted shard."""
    return [rows for first in column.firsts for rows in _wanted_ranges(column, keys, first, first + 1)]


def _wanted_ranges(column: ColumnPlan, keys: Wanted, start: int, stop: int) -> Iterator[ShardRange]:
    """Yield the runs of wanted shards that begin within these rows."""
    first = bisect_left(column.firsts, start)
    for is_wanted, group in groupby(keys[first : bisect_left(column.firsts, stop)], bool):
        own = list(group)
        after = first + len(own)
        if is_wanted:
            cuts = array("q", [*column.firsts[first:after], column.bounds(after - 1)[1]])
            pieces = column.overlapping(cuts[0], cuts[-1])
            skip = cuts[0] - column.starts[pieces.start]
            yield ShardRange(column.encoding, column.pieces[pieces.start : pieces.stop], skip, cuts, own)
        first = after


class Budget(NamedTuple):
    """How `--memory` is shared out among the jobs."""

    jobs: int
    memory: int  # for the buffers of each job
    need: int  # the least that one job can do with
    hungriest: Piece | None


def most_jobs(jobs: int, memory: int, need: int = 0) -> int:
    """Return how many of these jobs fit in memory if each needs `need` bytes. That is at least one."""
    return max(1, min(jobs, memory // (need + _JOB_OVERHEAD)))


def fit_memory(columns: Sequence[ColumnPlan], jobs: int, memory: int) -> Budget:
    """Share memory out, with no more jobs than can each hold a source chunk, a sample and an output chunk."""
    need = 0
    hungriest = None
    for column in columns:
        previous = None
        for piece in column.pieces:
            likeness = (piece.node.placement, piece.view.shape, piece.measured, piece.node.structure)
            if likeness == previous:  # as most of many small pieces are
                continue
            previous = likeness
            own = _COPIES * (_chunk_bytes(piece.node) + _row_bytes(column, piece) + column.encoding.chunk_bytes)
            if own > need:
                need = own
                hungriest = piece
    jobs = most_jobs(jobs, memory, need)
    return Budget(jobs, max(memory // jobs - _JOB_OVERHEAD, _LEAST_BUFFERS), need, hungriest)


def _chunk_bytes(node: Node) -> int:
    """Return the size of one chunk of each dataset that is read for a node."""
    if node.structure:
        return sum(map(_chunk_bytes, node.structure.parts))
    if not node.placement.chunks:
        return 0
    return math.prod(node.placement.chunks) * node.placement.itemsize


def _row_bytes(column: ColumnPlan, piece: Piece) -> int:
    """Return at least the size of the largest row of a piece. Of a tiled row, only one tile has to be in memory."""
    node, view, measured = piece
    if column.column.kind.slab_unit and (not node.entry_shape or episodes_of(node)):
        return column.column.kind.parts["values"].row_bytes
    mean = column.piece_bytes(piece) // view.rows
    if isinstance(node.structure, SparseMatrix):
        return mean
    if uneven := uneven_entries(node):
        return max(mean, int(uneven.sizes(view.box[0]).max()) * node.element_bytes)
    return measured or max(mean, math.prod(view.shape) * node.leaf.width)
