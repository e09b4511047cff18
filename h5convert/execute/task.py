"""One task: read some pieces, and stage their shards. Threads, processes and clusters all run this."""

import contextlib
import heapq
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

from h5convert.common.memory import Array
from h5convert.errors import Failed, Refused
from h5convert.format.arrays import shard_writer
from h5convert.format.base import ParallelMap, ShardWriter, in_turn
from h5convert.format.columns import Encoding, Packer
from h5convert.format.manifest import Shard
from h5convert.hdf5.blocks import blocks
from h5convert.hdf5.read import Reader
from h5convert.model.boxes import Piece
from h5convert.output.workspace import Staging
from h5convert.plan.tasks import ShardRange, Task
from h5convert.storage import stamp
from h5convert.storage.base import Stamp


class Job(NamedTuple):
    """A task, and all that a worker needs to run it."""

    task: Task
    staging: Staging
    stamps: Mapping[str, Mapping[str, Stamp | None]]  # for each file opened: itself and those it leads to
    memory: int
    threads: int


def run_job(job: Job) -> dict[str, Shard]:
    """The receipt of each shard, by its key."""
    receipts: dict[str, Shard] = {}
    with (
        _threads(job.threads) as parallel_map,
        Reader(job.memory, len(job.task.runs), parallel_map, job.threads) as reader,
        contextlib.ExitStack() as stack,
    ):
        runs = [
            stack.enter_context(contextlib.closing(_write(run, job, reader, parallel_map, receipts)))
            for run in job.task.runs
        ]
        try:
            for _ in heapq.merge(*runs):  # the column that is furthest behind goes next, while its chunks are cached
                pass
        except (Refused, OSError):
            for stamps in job.stamps.values():
                check_unchanged(stamps)  # a source that is being rewritten looks damaged
            raise
    return receipts


def rows_of(run: ShardRange, reader: Reader, scratch: str | None) -> Iterator[tuple[Piece, Array]]:
    """The rows of a run, in blocks."""
    skip, left = run.skip, run.cuts[-1] - run.cuts[0]
    for piece in run.pieces:
        stop = min(piece.view.rows, skip + left)
        for block in blocks(reader, piece, run.encoding.dtype, skip, stop, scratch):
            yield piece, block
            del block
        skip, left = 0, left - (stop - skip)


def _write(run: ShardRange, job: Job, reader: Reader, parallel_map: ParallelMap, receipts: dict[str, Shard]) -> Any:
    """Write a run's shards. Yields the row reached after each block."""
    shards, row = zip(run.keys, (b - a for a, b in pairwise(run.cuts)), strict=True), run.cuts[0]
    shard: _OpenShard | None = None
    try:
        for piece, block in rows_of(run, reader, job.staging.folder):
            while len(block):
                shard = shard or _OpenShard(job.staging, run.encoding, *next(shards), parallel_map)
                taken = shard.append(block, piece.node.file)
                block, row = block[taken:], row + taken
                if not shard.missing:
                    for file in shard.sources - {""}:
                        check_unchanged(job.stamps[file])
                    receipts[shard.key], shard = shard.finish(), None
            del block
            yield row
    finally:
        if shard:
            shard.abandon()


def check_unchanged(stamps: Mapping[str, Stamp | None]) -> None:
    for file, before in stamps.items():
        if stamp(file) != before:
            raise Failed(f"{file}: it changed while it was being read. Run the command again once it is at rest.")


class _OpenShard:
    """Files under temporary names, so that a task may run twice at once."""

    def __init__(self, staging: Staging, encoding: Encoding, key: str, rows: int, parallel_map: ParallelMap) -> None:
        self.key, self.missing = key, rows
        self.sources: set[str] = set()
        self._staging, self._rows, self._packer = staging, rows, Packer(encoding)
        self._writers: dict[str, ShardWriter] = {
            part: shard_writer(
                staging.temporary(), spec, rows if encoding.dense or part == "index" else None, parallel_map
            )
            for part, spec in encoding.parts.items()
        }

    def append(self, block: Array, source: str) -> int:
        block = block[: self.missing]
        for part, values in self._packer.pack(block):
            self._writers[part].append(values)
        self.sources.add(source)
        self.missing -= len(block)
        return len(block)

    def finish(self) -> Shard:
        receipt: Shard = {"rows": self._rows, "files": {part: each.finish() for part, each in self._writers.items()}}
        for part, writer in self._writers.items():
            os.replace(writer.path, self._staging.path(self.key, part))
        self._staging.write_receipt(self.key, json.dumps(receipt))
        return receipt

    def abandon(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.abandon()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ParallelMap]:
    """Lets one large task use the cores that have no task of their own."""
    if count == 1:
        yield in_turn
        return
    with ThreadPoolExecutor(count - 1) as pool:

        def parallel_map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
            size = -(-len(items) // count)
            others = [pool.submit(in_turn, function, items[at : at + size]) for at in range(size, len(items), size)]
            return in_turn(function, items[:size]) + [result for other in others for result in other.result()]

        yield parallel_map
