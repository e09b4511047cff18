"""A task of the second pass: gathers consecutive shards of every prepared column from the spills."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices, Lru
from h5convert.errors import Failed
from h5convert.execute.writer import Destination, Shards, write_shards
from h5convert.format.kinds.base import Block
from h5convert.limits import LIMITS
from h5convert.output.staging import Finished
from h5convert.prepare.spill import INDEX_TYPE, Page, PageColumn, in_steps, read_blobs, read_dense
from h5convert.prepare.values import ValueType, block_of, type_of
from h5convert.storage.base import OpenFile, Storage
from h5convert.storage.machine import descriptor_budget

_ROW_OVERHEAD = 16  # a dense row's destination, twice
_BLOB_OVERHEAD = 96  # what Python needs for each, beside its bytes


class SecondPassJob(NamedTuple):
    targets: Sequence[Shards]  # in the order of a page's columns
    cuts: Sequence[int]  # the first row of each shard, and the end of the last
    pages: Sequence[tuple[str, Page]]  # with the location of each one's spill
    shuffle: bool
    destination: Destination
    memory: int


class _Spills:
    """The spills of a task, never too many of them open."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._open: Lru[OpenFile] = Lru(descriptor_budget())

    def __getitem__(self, location: str) -> OpenFile:
        return self._open.get(location) or self._open.put(location, self.storage.open(location))


def assemble(job: SecondPassJob) -> dict[str, Finished]:
    """The shards that it wrote, by key."""
    spills = _Spills(job.destination.workspace.storage)
    if job.shuffle:
        buckets = [_buckets(job, target) for target in job.targets]
        runs = _runs_in_pages(job, spills, np.unique(np.concatenate(buckets)))
    finished: dict[str, Finished] = {}
    for number, target in enumerate(job.targets):
        blocks = (
            _shuffled(job, spills, number, buckets[number], runs) if job.shuffle else _in_order(job, spills, number)
        )
        for _ in write_shards(blocks, target, job.destination, finished):
            pass
    return finished


def _in_order(job: SecondPassJob, spills: _Spills, number: int) -> Iterator[Block]:
    value_type = type_of(job.targets[number].encoding)
    for location, page in job.pages:
        start, stop = max(job.cuts[0] - page.first, 0), min(job.cuts[-1] - page.first, page.rows)
        column = _checked(page.columns[number], value_type)
        if value_type.is_dense:
            yield read_dense(spills[location], column, value_type, start, stop)
        else:
            yield block_of(read_blobs(spills[location], page, column, value_type, start, stop), value_type)


def _checked(column: PageColumn, value_type: ValueType) -> PageColumn:
    """A sample range that is transformed a second time might not come out as the record remembers it."""
    if value_type.is_dense and (column.shape is None or tuple(column.shape) != value_type.shape):
        raise Failed("the transform gives other shapes than it did before for the same samples. Run with --force.")
    return column


def _buckets(job: SecondPassJob, target: Shards) -> Indices:
    """The task's rows, cut into ranges that fit into memory."""
    overhead = _ROW_OVERHEAD if target.encoding.uniform else _BLOB_OVERHEAD
    rows = max(1, int(job.memory * LIMITS.buffered_share / (target.row_bytes + overhead)))
    return np.append(np.arange(job.cuts[0], job.cuts[-1], rows), job.cuts[-1])


def _runs_in_pages(job: SecondPassJob, spills: _Spills, rows: Indices) -> dict[int, Indices]:
    """For each of these rows of the output: how many rows of each page go before it."""

    def search(spilled: tuple[str, Page]) -> Indices:
        location, page = spilled
        return read_dense(spills[location], page.columns[-1], INDEX_TYPE, 0, page.rows).searchsorted(rows)

    table = np.stack(spills.storage.map(search, job.pages), axis=1)
    return dict(zip(rows.tolist(), table, strict=True))


def _shuffled(
    job: SecondPassJob, spills: _Spills, number: int, buckets: Indices, runs: dict[int, Indices]
) -> Iterator[Block]:
    """Each page has one run of a bucket's rows, and knows where in the bucket they go."""
    target = job.targets[number]
    value_type = type_of(target.encoding)
    most = int(np.diff(buckets).max())
    shape = [size or 0 for size in value_type.shape]
    bucket: Array = np.empty((most, *shape), value_type.dtype) if value_type.is_dense else np.empty(most, object)

    def fill(share: tuple[str, Page, int, int, int]) -> None:
        location, page, start, stop, first_row = share
        file, column = spills[location], _checked(page.columns[number], value_type)
        places = read_dense(file, page.columns[-1], INDEX_TYPE, start, stop) - first_row
        if value_type.is_dense:
            bucket[places] = read_dense(file, column, value_type, start, stop)
        else:
            bucket[places] = np.fromiter(read_blobs(file, page, column, value_type, start, stop), object)

    for first_row, end_row in pairwise(buckets.tolist()):
        bounds = zip(job.pages, runs[first_row].tolist(), runs[end_row].tolist(), strict=True)
        shares = [(location, page, start, stop, first_row) for (location, page), start, stop in bounds if start < stop]
        spills.storage.map(fill, shares)
        for start, stop in in_steps(0, end_row - first_row, max(1, int(LIMITS.hot_bytes / max(1, target.row_bytes)))):
            if value_type.is_dense:
                yield bucket[start:stop]
            else:
                yield block_of(bucket[start:stop].tolist(), value_type)
                bucket[start:stop] = None
