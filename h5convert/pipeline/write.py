"""Writes the rows of a feed into shards. Threads, processes and clusters all run this."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple, cast

from h5convert.common.digests import digest
from h5convert.execute import progress
from h5convert.format.block_checksums import SUFFIX
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import Block, ShardSoFar
from h5convert.format.shards import ParallelMap, ShardWriter, in_turn, shard_writer
from h5convert.output.folder import Destination
from h5convert.output.staging import Finished, Receipt
from h5convert.pipeline.feeds import Allowance, Feed


class Shards(NamedTuple):
    """Consecutive shards of one column that are to be written."""

    encoding: Encoding
    cuts: Sequence[int]  # the first row of each, and the end of the last
    keys: Sequence[str]
    row_bytes: float  # on average, for the progress bar


class WriteJob(NamedTuple):
    """A feed whose rows ascend, and the shards that each of its columns fills."""

    feed: Feed
    targets: Sequence[Shards]
    destination: Destination
    memory: int
    threads: int = 1


def write_job(job: WriteJob) -> tuple[dict[str, Finished], set[str]]:
    """Write and stage the shards of a job. Return them by key, and warnings about the sources."""
    with _threads(job.threads) as parallel_map, contextlib.ExitStack() as stack:
        writers = [_ColumnWriter(target, job, parallel_map) for target in job.targets]
        for writer in writers:
            stack.callback(writer.abandon)
        scratch = job.destination.output.staging.temporary_folder
        with job.feed.reading(Allowance(job.memory, scratch, parallel_map, job.threads)) as batches:
            for batch in batches:
                for number in batch.blocks:
                    writers[number].add(batch.blocks[number])
                del batch
    return {key: shard for writer in writers for key, shard in writer.finished.items()}, job.feed.warnings


class _ColumnWriter:
    """Cuts the rows of one column into shards, and stages each as soon as it is full."""

    def __init__(self, shards: Shards, job: WriteJob, parallel_map: ParallelMap) -> None:
        self.finished: dict[str, Finished] = {}
        self._kind = kind_of(shards.encoding)
        self._coming = zip(shards.keys, pairwise(shards.cuts), strict=True)
        self._row_bytes = shards.row_bytes
        self._job = job
        self._parallel_map = parallel_map
        self._parts: dict[str, ShardWriter] = {}  # of the open shard. Its files have temporary names

    def add(self, block: Block) -> None:
        while len(block):
            if not self._parts:
                self._start_shard()
            taken = min(len(block), self._rows - self._shard.rows)
            for part, values in self._kind.pack(block[:taken], self._shard):
                self._parts[part].append(values)
                del values  # so that its memory serves the next
            block = block[taken:]
            self._shard.rows += taken
            if self._shard.rows == self._rows:
                self._job.feed.check_sources()
                self.finished[self._key] = self._stage()
            progress.count(int(taken * self._row_bytes))

    def _start_shard(self) -> None:
        self._key, (start, stop) = next(self._coming)
        self._rows = stop - start
        self._shard = ShardSoFar(self._parallel_map)
        for part, spec in self._kind.parts.items():
            path = self._job.destination.output.staging.temporary_path()
            self._parts[part] = shard_writer(path, spec, self._kind.part_rows(part, self._rows), self._parallel_map)

    def _stage(self) -> Finished:
        """Leave the full shard where the commit will find it. Its receipt is written last."""
        destination, parts = self._job.destination, self._parts
        files = {part: writer.finish() for part, writer in parts.items()}
        side_files = {part + SUFFIX: sums for part, writer in parts.items() if (sums := writer.summer.side_file())}
        records = {name: {"rows": 0, "bytes": len(sums), "xxh3": digest(sums)} for name, sums in side_files.items()}
        receipt = cast(Receipt, {"rows": self._rows, "files": files, **self._shard.facts, "side_files": records})
        locations = destination.locations(self._key, receipt)
        for part, writer in parts.items():
            destination.output.storage.move_in(writer.path, locations[part])
        for name, sums in side_files.items():
            destination.output.storage.put(locations[name], sums)
        destination.output.staging.write_receipt(
            self._key, {"shard": receipt, "in_place": destination.in_place.get(self._key)}
        )
        self._parts = {}
        return Finished(receipt, locations)

    def abandon(self) -> None:
        """Remove the files of a shard that was left unfinished."""
        for writer in self._parts.values():
            with contextlib.suppress(OSError):
                writer.abandon()


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ParallelMap]:
    """Provide a map over `count` threads, so that one large task can use the cores that have no task of their own."""
    if count == 1:
        yield in_turn
        return
    with ThreadPoolExecutor(count - 1) as pool:

        def parallel_map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
            share = max(1, -(-len(items) // count))
            others = [pool.submit(in_turn, function, items[at : at + share]) for at in range(share, len(items), share)]
            results = in_turn(function, items[:share])
            for other in others:
                results += other.result()
            return results

        yield parallel_map
