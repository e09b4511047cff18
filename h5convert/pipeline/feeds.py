"""Feeds, which yield the rows of one task in batches. The feeds here read HDF5 files, or shuffle another feed."""

import contextlib
import heapq
import itertools
import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from h5convert import storage
from h5convert.common.digests import digest
from h5convert.common.memory import Indices, Lru
from h5convert.common.randomness import Permutation, key_of
from h5convert.common.words import decode
from h5convert.errors import Refused
from h5convert.execute.workers import InputStamps
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import Block
from h5convert.format.manifest import Per
from h5convert.format.shards import ParallelMap, in_turn
from h5convert.hdf5.read.blocks import blocks, large_rows
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.model.boxes import Piece
from h5convert.output.fingerprints import check_unchanged
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange, Task
from h5convert.storage.machine import descriptor_budget

_LEAST_READER_MEMORY = 4 << 20
_FILES_OF_A_READER = 3
_ON_DISK = -2  # stands in the place of the epoch, so that no loader with the same seed repeats the order of a shuffle


class RowBatch(NamedTuple):
    """The same rows of one column or of several."""

    rows: range | Indices  # their rows in the output
    blocks: dict[int, Block]  # by the number of the column within its feed
    place_of: Callable[[int], str]  # names the source of the k-th of these rows, for a message


class Allowance(NamedTuple):
    """The memory, the scratch folder and the threads that one task may use."""

    memory: int
    scratch: str | None = None  # a local folder
    parallel_map: ParallelMap = in_turn
    threads: int = 1


class Feed(ABC):
    """Some rows of some columns. It is pickled to a worker, which reads them once."""

    def __init__(self, nbytes: int, stamps: InputStamps) -> None:
        self.nbytes = nbytes  # about how much it reads, for the progress bar
        self.stamps = stamps  # of the sources that it reads, as they were when they were scanned
        self.warnings: set[str] = set()

    @abstractmethod
    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        """Yield all rows. A caller drops each batch before it asks for the next, so that the memory is used again."""

    def check_sources(self) -> None:
        """Raise if a source has changed since it was scanned. A writer calls this before it stages a shard."""
        self._check(self.stamps)

    def _check(self, files: Iterable[str]) -> None:
        for file in files:
            if file in self.stamps and not storage.of(file).checks_each_read:
                check_unchanged(self.stamps[file])

    @contextlib.contextmanager
    def reading(self, allowance: Allowance) -> Iterator[Iterator[RowBatch]]:
        """Provide the batches. If reading fails because a source is being rewritten, the error says so."""
        try:
            with contextlib.closing(self.batches(allowance)) as batches:
                yield batches
        except (Refused, OSError):
            for reached in self.stamps.values():
                check_unchanged(reached)
            raise


def stamps_for(runs: Iterable[ShardRange], stamps: InputStamps) -> InputStamps:
    """Return the stamps of the files that these rows come from."""
    return {file: stamps[file] for file in {piece.node.file for run in runs for piece in run.pieces} & stamps.keys()}


class ColumnFeed(Feed):
    """Runs of rows straight from the sources, each of one column. Columns that share chunks decode them once."""

    def __init__(self, task: Task, stamps: InputStamps) -> None:
        super().__init__(task.nbytes, stamps_for(task.runs, stamps))
        self._runs = task.runs
        self._latest: dict[int, str] = {}  # the file of each column's latest block
        self._unchecked: set[str] = set()

    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        with Reader(allowance.memory, len(self._runs), allowance.parallel_map, allowance.threads) as reader:
            streams = [rows_of(run, reader, allowance.scratch) for run in self._runs]
            # The column that is furthest behind goes next, while its chunks are still cached.
            waiting = sorted((run.cuts[0], number) for number, run in enumerate(self._runs))
            while waiting:
                row, number = heapq.heappop(waiting)
                for piece, block in itertools.islice(streams[number], 1):
                    heapq.heappush(waiting, (row + len(block), number))
                    self._latest[number] = piece.node.file
                    self._unchecked.add(piece.node.file)
                    yield RowBatch(range(row, row + len(block)), {number: block}, partial(_place_of_piece, piece))
                    del block
        self.warnings |= reader.warnings

    def check_sources(self) -> None:
        self._check(self._unchecked)
        self._unchecked = set(self._latest.values())  # those blocks may go on into the next shards


def _place_of_piece(piece: Piece, row: int) -> str:
    return piece.node.place if piece.node.file else "the sources' segments, names or attributes"


def rows_of(shards: ShardRange, reader: Reader, scratch: str | None) -> Iterator[tuple[Piece, Block]]:
    """Yield (piece, block) for the rows of a range of shards. The piece says which source the block came from."""
    reader.will_read(_cut(piece, start, stop) for piece, start, stop in _parts(shards))
    for piece, start, stop in _parts(shards):
        dtype = shards.encoding.dtype
        in_slabs = large_rows(reader, piece, dtype, start, stop) if kind_of(shards.encoding).slab_unit else None
        for block in in_slabs or blocks(reader, piece, dtype, start, stop, scratch):
            yield piece, block
            del block  # so that its memory serves the next


def _parts(shards: ShardRange) -> Iterator[tuple[Piece, int, int]]:
    """Yield each piece with the start and the stop of those of its rows that belong to these shards."""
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


@dataclass(frozen=True)
class SourceSegments:
    """Some consecutive segments, and where they come from."""

    first: int  # the number of the first
    starts: Indices  # the first sample of each, and then the end of the last
    roots: Indices
    root_starts: Indices  # for each segment, the first sample of its root
    files: list[str]
    paths: list[str]

    def of(self, sample: int) -> int:
        """Return the position in these lists of the segment that holds a sample."""
        return int(self.starts.searchsorted(sample, "right")) - 1

    def around(self, start: int, stop: int) -> "SourceSegments":
        """Return the segments that hold samples `start` to `stop`."""
        first, end = self.of(start), self.of(stop - 1) + 1
        cut = slice(first, end)
        starts = self.starts[first : end + 1]
        return SourceSegments(
            self.first + first, starts, self.roots[cut], self.root_starts[cut], self.files[cut], self.paths[cut]
        )

    def rows(self, per: Per) -> tuple[int, int]:
        """Return their first and end row in a column that has one row for each segment, or for each root."""
        if per == "root":
            return int(self.roots[0]), int(self.roots[-1]) + 1
        return self.first, self.first + len(self.roots)

    def place(self, sample: int) -> str:
        """Name the file, the group and the row of a sample, for a message."""
        at = self.of(sample)
        path = "" if self.paths[at] == "/" else f": {self.paths[at]}"
        return f"{self.files[at]}{path}: row {sample - self.root_starts[at]}"

    def digest(self) -> str:
        """Return a hash of all that a transform can learn from them.

        Their end is left out, because added rows move it.
        """
        return digest(json.dumps([self.first, self.starts[:-1].tolist(), self.files]))


def all_segments(plan: Plan) -> SourceSegments:
    """Return the segments of a plan."""
    table, roots, sources = (_table(plan, name) for name in ("segments", "roots", "sources"))
    firsts, root_numbers, source_numbers = table.T
    files = [decode(name) for name in sources[:, 0]]
    paths = [decode(name) for name in roots[:, 0]]
    return SourceSegments(
        first=0,
        starts=np.append(firsts, plan.manifest.samples),
        roots=root_numbers,
        root_starts=firsts[root_numbers.searchsorted(root_numbers)],
        files=[files[number] for number in source_numbers.tolist()],
        paths=[paths[number] for number in root_numbers.tolist()],
    )


def _table(plan: Plan, name: str) -> np.ndarray:
    column = next(each for each in plan.tables if each.column is plan.manifest.tables[name])
    with Reader() as reader:
        blocks = [block for _, block in rows_of(_rows(column, 0, column.rows), reader, None)]
    return np.concatenate([block for block in blocks if isinstance(block, np.ndarray)])


def _rows(column: ColumnPlan, start: int, stop: int) -> ShardRange:
    numbers = column.overlapping(start, stop)
    pieces = column.pieces[numbers.start : numbers.stop]
    return ShardRange(column.encoding, pieces, start - column.starts[numbers.start], [start, stop], [])


class SourceField(NamedTuple):
    """The rows of one field that some consecutive samples need."""

    name: str
    per: Per
    rows: ShardRange
    nbytes: int
    numbers: "SourceField | None" = None  # of a lookup, whose `rows` are then all of its tables


class _Cursor:
    """Walks through the rows of one field."""

    def __init__(self, field: SourceField, reader: Reader, scratch: str | None) -> None:
        self._blocks = rows_of(field.rows, reader, scratch)
        self._block: Block = np.empty(0)
        self._first = field.rows.cuts[0]  # the row at which the block starts

    def from_row(self, row: int) -> Block:
        """Return this row, and as many after it as are in memory. Rows must be asked for in ascending order."""
        while row >= self._first + len(self._block):
            self._first += len(self._block)
            self._block = np.empty(0)  # so that its memory serves the next
            _, self._block = next(self._blocks)
        return self._block[row - self._first :]


class _TableCursor:
    """Reads any row of a lookup's tables. The latest rows are kept, since many samples share each."""

    def __init__(self, field: SourceField, reader: Reader, scratch: str | None) -> None:
        self._rows, self._reader, self._scratch = field.rows, reader, scratch
        self._starts = list(itertools.accumulate((piece.view.rows for piece in field.rows.pieces), initial=0))
        self._kept: Lru[Block] = Lru(reader.largest_block)

    def from_row(self, row: int) -> Block:
        """Return this one row."""
        block = self._kept.get(row)
        if block is None:
            at = bisect_right(self._starts, row) - 1
            piece, own = self._rows.pieces[at], row - self._starts[at]
            (block,) = blocks(self._reader, piece, self._rows.encoding.dtype, own, own + 1, self._scratch)
            block = block.copy() if isinstance(block, np.ndarray) else block  # or it would hold a larger buffer
            self._kept.put(row, block, max(block.nbytes, LIMITS.hot_bytes // 16))
        return block


_Cursors = dict[int, _Cursor | _TableCursor]  # by the id of each field


class SampleFeed(Feed):
    """Whole samples from the sources: every batch has all fields. No batch crosses one of the `cuts`.

    A field that has one row for a segment or a root comes as that one row, and then no batch crosses a segment. So does
    the row of a lookup.
    """

    def __init__(
        self, columns: Mapping[str, ColumnPlan], segments: SourceSegments, cuts: Sequence[int], stamps: InputStamps
    ) -> None:
        self.cuts = cuts
        self.segments = segments.around(cuts[0], cuts[-1])
        self.fields = [self._field(name, column) for name, column in columns.items()]
        self._read = [*self.fields, *(field.numbers for field in self.fields if field.numbers)]
        super().__init__(
            sum(field.nbytes for field in self._read), stamps_for((field.rows for field in self._read), stamps)
        )

    def _field(self, name: str, column: ColumnPlan) -> SourceField:
        per = column.column.per
        if column.index:
            index = self._field(name, column.index)
            rows = index.rows.cuts[-1] - index.rows.cuts[0]
            return SourceField(
                name, per, _rows(column, 0, column.rows), column.nbytes * rows // max(1, column.rows), index
            )
        first, end = (self.cuts[0], self.cuts[-1]) if per == "sample" else self.segments.rows(per)
        return SourceField(name, per, _rows(column, first, end), column.bytes_before(end) - column.bytes_before(first))

    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        with self._cursors(allowance) as cursors:
            start = self.cuts[0]
            while start < self.cuts[-1]:
                found = [self._from_sample(field, cursors, start) for field in self.fields]
                stop = min([self.cuts[bisect_right(self.cuts, start)], *(end for _, end in found)])
                blocks = {number: block[: stop - start] for number, (block, _) in enumerate(found)}
                del found
                yield RowBatch(range(start, stop), blocks, partial(place_of_sample, self.segments, start))
                del blocks
                start = stop

    def _from_sample(self, field: SourceField, cursors: _Cursors, start: int) -> tuple[Block, int]:
        """Return a field's rows from a sample on, and the sample before which they end."""
        cursor, segments = cursors[id(field)], self.segments
        if field.numbers:
            numbers, end = self._from_sample(field.numbers, cursors, start)
            assert isinstance(numbers, np.ndarray)
            return cursor.from_row(numbers.item(0)), start + 1 if field.numbers.per == "sample" else end
        if field.per == "sample":
            block = cursor.from_row(start)
            return block, start + len(block)
        own = segments.of(start)
        row = int(segments.roots[own]) if field.per == "root" else segments.first + own
        return cursor.from_row(row)[:1], int(segments.starts[own + 1])

    @contextlib.contextmanager
    def _cursors(self, allowance: Allowance) -> Iterator[_Cursors]:
        """Provide a cursor for each field. Those of one dataset share a reader, so that its chunks are decoded once."""
        most_readers = max(1, descriptor_budget() // _FILES_OF_A_READER)
        datasets: dict[tuple[str, str], int] = {}
        by_reader: dict[int, list[SourceField]] = {}
        for field in self._read:
            node = field.rows.pieces[0].node
            by_reader.setdefault(datasets.setdefault((node.file, node.path), len(datasets)) % most_readers, []).append(
                field
            )
        with contextlib.ExitStack() as stack:
            readers: dict[int, Reader] = {}
            for fields in by_reader.values():
                memory = allowance.memory * sum(field.nbytes for field in fields) // max(1, self.nbytes)
                reader = stack.enter_context(Reader(max(memory, _LEAST_READER_MEMORY), len(fields)))
                readers |= {id(field): reader for field in fields}
            yield {
                id(field): (_TableCursor if field.numbers else _Cursor)(field, readers[id(field)], allowance.scratch)
                for field in self._read
            }
            self.warnings.update(*(reader.warnings for reader in readers.values()))


def place_of_sample(segments: SourceSegments, first: int, number: int) -> str:
    """Name the source of the sample that comes so many after the sample `first`."""
    return segments.place(first + number)


class ShuffledFeed(Feed):
    """Wraps another feed, and gives each of its samples the row that it has in the shuffled output.

    It adds a last column with each sample's original row.
    """

    def __init__(self, inner: Feed, samples: int, seed: int) -> None:
        super().__init__(inner.nbytes, inner.stamps)
        self.warnings = inner.warnings
        self._inner = inner
        self._samples = samples
        self._seed = seed

    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        # Outputs rely on this order, so it never changes. One permutation alone favours some orders of few samples.
        first, second = (Permutation(self._samples, key_of(self._seed, _ON_DISK, *more)) for more in ((), (1,)))
        with contextlib.closing(self._inner.batches(allowance)) as batches:
            for batch in batches:
                before = as_indices(batch.rows)
                yield RowBatch(second(first(before)), batch.blocks | {len(batch.blocks): before}, batch.place_of)
                del batch


def as_indices(rows: range | Indices) -> Indices:
    """Return the rows of a batch as an array."""
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
