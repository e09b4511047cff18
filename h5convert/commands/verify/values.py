"""Compares the columns of an output with what its sources hold now."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from h5convert.common.words import format_shape
from h5convert.events import Listener
from h5convert.execute import progress
from h5convert.execute.task import rows_of
from h5convert.execute.workers import Step, Workers
from h5convert.format.encoding import Encoding
from h5convert.format.files import Opener
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import Block, ColumnFiles, Kind
from h5convert.format.manifest import Column, Manifest
from h5convert.format.shards import ShardFile
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange, plan_tasks
from h5convert.reader.store import Store


class _StoredShard(NamedTuple):
    start: int  # its rows in the column
    stop: int
    files: dict[str, ShardFile]  # by part


class _Comparison(NamedTuple):
    """Some rows of the sources, and the shards that should hold them. A worker needs no manifest, which may be long."""

    folder: str
    encoding: Encoding
    source: ShardRange
    shards: Sequence[_StoredShard]
    row_bytes: int  # on average, for the progress bar
    store: Store | None  # for a linked column, in place of shards


def compare_structure(stored: Iterable[Column], planned: Iterable[Column]) -> list[str]:
    """How the columns differ in their types and lengths, and in the names of their values."""
    in_output = {column.folder: column for column in stored}
    in_sources = {column.folder: column for column in planned}
    problems = []
    for name in in_output | in_sources:
        ours = _outline(in_output.get(name))
        theirs = _outline(in_sources.get(name))
        if ours != theirs:
            problems.append(f"{name}: the output has {ours}, and the sources {theirs}")
        elif in_output[name].enum != in_sources[name].enum:
            problems.append(f"{name}: its values have other names in the sources")
    return problems


def _outline(column: Column | None) -> str:
    if column is None:
        return "nothing"
    encoding = column.kind.as_in_sources
    return f"{column.rows:,} rows of {encoding.element} {np.dtype(encoding.dtype)} {format_shape(encoding.shape)}"


def compare_values(
    location: str, manifest: Manifest, columns: Sequence[ColumnPlan], workers: Workers, memory: int, listener: Listener
) -> list[str]:
    """The first difference in each stretch of rows. The columns have passed `compare_structure`."""
    budget = workers.budget(columns, memory)
    stored = {column.folder: column for column in manifest.columns()}
    shards = {folder: _stored_shards(location, column) for folder, column in stored.items()}

    # In place of a key, each shard carries the folder of its column.
    wanted = [(each, [each.column.folder] * len(each.firsts)) for each in columns]
    tasks = plan_tasks(wanted, budget.jobs, 1)
    work = []
    store = Store(location, cache=False)
    for task in tasks:
        [run] = task.runs  # each column is read by itself, and here every shard is wanted
        folder = run.keys[0]
        overlapping = _overlapping(shards[folder], run.cuts[0], run.cuts[-1])
        row_bytes = task.nbytes // (run.cuts[-1] - run.cuts[0])
        encoding = stored[folder].kind.as_in_sources
        work.append(_Comparison(folder, encoding, run, overlapping, row_bytes, store if stored[folder].link else None))

    step = Step("comparing", [task.nbytes for task in tasks])
    batch = LIMITS.block_bytes // max([1, *step.sizes])
    compare = functools.partial(_first_difference, budget.memory // 2)  # the stored rows take the other half
    differences = workers.metered(compare, work, step, listener, batch, budget.jobs)
    return [difference for difference in differences if difference]


def _stored_shards(location: str, column: Column) -> list[_StoredShard]:
    starts = [0, *accumulate(shard["rows"] for shard in column.shards)]
    return [
        _StoredShard(starts[number], starts[number + 1], column.shard_files(location, number))
        for number in range(len(column.shards))
    ]


def _overlapping(shards: list[_StoredShard], start: int, stop: int) -> list[_StoredShard]:
    """Where the sizes of rows have changed in the sources, they would be cut into other shards today."""
    first = bisect_right(shards, start, key=lambda shard: shard.stop)
    last = bisect_left(shards, stop, key=lambda shard: shard.start)
    return shards[first:last]


def _first_difference(memory: int, comparison: _Comparison) -> str | None:
    readers = _readers(comparison)
    stored = next(readers)
    row = comparison.source.cuts[0]
    with Reader(memory) as source:
        for piece, block in rows_of(comparison.source, source, None):
            while len(block):
                if row == stored.shard.stop:
                    stored = next(readers)
                part = block[: stored.shard.stop - row]
                if not stored.holds(row, part):
                    origin = piece.node.place if piece.node.file else "the sources' segments, names or attributes"
                    return f"{comparison.folder}: row {_first_differing(stored, row, part):,} differs from {origin}"
                block = block[len(part) :]
                row += len(part)
                progress.count(len(part) * comparison.row_bytes)
    return None


class _OpenShard(NamedTuple):
    """A shard, or a whole linked column, ready to be compared."""

    shard: _StoredShard
    kind: Kind

    def holds(self, row: int, block: Block) -> bool:
        return self.kind.holds(row - self.shard.start, block)


def _readers(comparison: _Comparison) -> Iterator[_OpenShard]:
    if store := comparison.store:
        column = next(each for each in store.manifest.fields.values() if each.folder == comparison.folder)
        yield _OpenShard(_StoredShard(0, column.rows, {}), store.reader(column.undecoded))
    for shard in comparison.shards:
        files = ColumnFiles([shard.stop - shard.start], [shard.files], Opener.of_shards([shard.files]))
        yield _OpenShard(shard, kind_of(comparison.encoding).open(files))


def _first_differing(stored: _OpenShard, row: int, block: Block) -> int:
    """Of a block that the shard does not hold."""
    while len(block) > 1:
        half = len(block) // 2
        if stored.holds(row, block[:half]):
            row += half
            block = block[half:]
        else:
            block = block[:half]
    return row
