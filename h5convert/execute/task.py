"""One task: read some pieces, and stage their shards. Threads, processes and clusters all run this."""

import contextlib
import heapq
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from h5convert import storage
from h5convert.errors import Refused
from h5convert.execute.workers import InputStamps
from h5convert.execute.writer import Destination, Shards, write_shards
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import Block
from h5convert.format.shards import ParallelMap, in_turn
from h5convert.hdf5.read.blocks import blocks, large_rows
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Piece
from h5convert.output.fingerprints import check_unchanged
from h5convert.output.staging import Finished
from h5convert.plan.tasks import ShardRange, Task


class WriteJob(NamedTuple):
    """A task, and all that a worker needs to run it."""

    task: Task
    destination: Destination
    stamps: InputStamps
    memory: int
    threads: int


def run_job(job: WriteJob) -> tuple[dict[str, Finished], set[str]]:
    """The shards that it wrote, by key; and warnings."""
    finished: dict[str, Finished] = {}
    with (
        _threads(job.threads) as parallel_map,
        Reader(job.memory, len(job.task.runs), parallel_map, job.threads) as reader,
        blaming_changes(job.stamps),
        contextlib.ExitStack() as stack,
    ):
        writers = [_write(shards, job, reader, parallel_map, finished) for shards in job.task.runs]
        for writer in writers:
            stack.callback(writer.close)
        for _ in heapq.merge(*writers):  # the column that is furthest behind goes next, while its chunks are cached
            pass
    return finished, reader.warnings


@contextlib.contextmanager
def blaming_changes(stamps: InputStamps) -> Iterator[None]:
    """A source that is being rewritten looks damaged. Then say that it changed."""
    try:
        yield
    except (Refused, OSError):
        for reached in stamps.values():
            check_unchanged(reached)
        raise


def check_sources(stamps: InputStamps, files: Iterable[str]) -> None:
    """Before a receipt vouches for what was read from these files. A read from a bucket checks that by itself."""
    for file in files:
        if file and not storage.is_url(file):  # our own tables come from no file
            check_unchanged(stamps[file])


def rows_of(shards: ShardRange, reader: Reader, scratch: str | None) -> Iterator[tuple[Piece, Block]]:
    """The rows of a range of shards, in blocks, each with the piece that it comes from."""
    reader.will_read(_cut(piece, start, stop) for piece, start, stop in _parts(shards))
    for piece, start, stop in _parts(shards):
        dtype = shards.encoding.dtype
        in_slabs = large_rows(reader, piece, dtype, start, stop) if kind_of(shards.encoding).slab_unit else None
        for block in in_slabs or blocks(reader, piece, dtype, start, stop, scratch):
            yield piece, block
            del block  # so that its memory serves the next


def _parts(shards: ShardRange) -> Iterator[tuple[Piece, int, int]]:
    """Each piece, with the start and the stop of its rows that belong to these shards."""
    start = shards.skip
    left = shards.cuts[-1] - shards.cuts[0]
    for piece in shards.pieces:
        stop = min(piece.view.rows, start + left)
        yield piece, start, stop
        left -= stop - start
        start = 0


def _cut(piece: Piece, start: int, stop: int) -> Piece:
    """About these rows of a piece, as a hint of what to fetch."""
    view = piece.view
    if view.axis is None or stop - start == view.rows:
        return piece
    measured = piece.measured * (stop - start) // view.rows if piece.measured else piece.measured
    return piece._replace(view=view.cut(start // view.fold, -(-stop // view.fold)), measured=measured)


def _write(
    shards: ShardRange, job: WriteJob, reader: Reader, parallel_map: ParallelMap, finished: dict[str, Finished]
) -> Generator[int, None, None]:
    """`write_shards`, fed from the sources."""
    read_from: list[str] = []  # since the last shard was finished

    def from_sources() -> Iterator[Block]:
        for piece, block in rows_of(shards, reader, job.destination.workspace.staging.temporary_folder):
            read_from.append(piece.node.file)
            yield block
            del block

    def vouch() -> None:
        check_sources(job.stamps, set(read_from))
        del read_from[:-1]  # the last block may go on into the next shard

    row_bytes = job.task.nbytes / len(job.task.runs) / (shards.cuts[-1] - shards.cuts[0])
    target = Shards(shards.encoding, shards.cuts, shards.keys, row_bytes)
    return write_shards(from_sources(), target, job.destination, finished, parallel_map, vouch)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[ParallelMap]:
    """Lets one large task use the cores that have no task of their own."""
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
