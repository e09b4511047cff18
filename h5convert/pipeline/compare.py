"""Compares the rows of a feed with those that an output stores, for `verify --source`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from h5convert import storage
from h5convert.common.memory import Indices
from h5convert.events import Listener
from h5convert.execute import progress
from h5convert.execute.workers import Step, Workers
from h5convert.format.kinds.base import Block, Kind
from h5convert.format.manifest import Column
from h5convert.limits import LIMITS
from h5convert.output.folder import Output
from h5convert.pipeline.feeds import Allowance, Feed, as_indices
from h5convert.pipeline.transform import Misfit
from h5convert.reader.store import Store
from h5convert.storage.base import Stamp


class CompareJob(NamedTuple):
    """A feed, and the column of an output that each of its columns should equal."""

    feed: Feed
    out: str
    columns: Sequence[tuple[str, str]]  # for each: what a message calls it, and its folder
    memory: int


def compare(workers: Workers, jobs: Sequence[CompareJob], listener: Listener, most_at_once: int) -> list[str]:
    """Run these jobs, and return the first difference that each finds."""
    step = Step("comparing", [job.feed.nbytes for job in jobs])
    batch = LIMITS.block_bytes // max([1, *step.sizes])  # small jobs travel several at a time
    try:
        return list(filter(None, workers.metered(_first_difference, jobs, step, listener, batch, most_at_once)))
    finally:
        _opened.cache_clear()


@functools.lru_cache(maxsize=1)
def _opened(out: str, manifest: Stamp | None) -> tuple[Store, dict[str, Column]]:
    """Open an output once for all jobs of a worker, since its manifest may be long. Return its columns by folder."""
    store = Store(out, cache=False)
    return store, {column.folder: column for column in store.manifest.columns()}


def _first_difference(job: CompareJob) -> str | None:
    store, columns = _opened(job.out, storage.stamp(Output(job.out).manifest))
    stored = (columns[folder] for _, folder in job.columns)
    kinds = [store.reader(replace(column, encoding=column.kind.as_in_sources)) for column in stored]
    try:
        with job.feed.reading(Allowance(job.memory // 2)) as batches:  # the stored rows take the other half
            for batch in batches:
                rows = as_indices(batch.rows)
                for number, block in batch.blocks.items():
                    if not kinds[number].holds(rows, block):
                        at = _first_differing(kinds[number], rows, block)
                        return f"{job.columns[number][0]}: row {rows[at]:,} differs from {batch.place_of(at)}"
                    progress.count(block.nbytes)
    except Misfit as error:
        return str(error)
    return None


def _first_differing(kind: Kind, rows: Indices, block: Block) -> int:
    """Return the position of the first row that differs, in a block that does not equal what is stored."""
    start, stop = 0, len(rows)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if kind.holds(rows[start:middle], block[start:middle]) else (start, middle)
    return start
