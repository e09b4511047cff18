"""A run of samples in the sources: what a task must know of it, and how it reads all fields side by side."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.words import decode
from h5convert.execute.task import rows_of
from h5convert.format.kinds.base import Block
from h5convert.format.manifest import Per
from h5convert.hdf5.read.reader import Reader
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange
from h5convert.prepare.values import ValueType, type_of
from h5convert.storage.machine import descriptor_budget

_LEAST_READER_MEMORY = 4 << 20
_FILES_OF_A_READER = 3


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
        """The place in these lists of a sample's segment."""
        return int(self.starts.searchsorted(sample, "right")) - 1

    def around(self, start: int, stop: int) -> "SourceSegments":
        """Those that hold these samples."""
        first, end = self.of(start), self.of(stop - 1) + 1
        cut = slice(first, end)
        starts = self.starts[first : end + 1]
        return SourceSegments(
            self.first + first, starts, self.roots[cut], self.root_starts[cut], self.files[cut], self.paths[cut]
        )

    def rows(self, per: Per) -> tuple[int, int]:
        """Their rows in a column that has one for each segment, or for each root."""
        if per == "root":
            return int(self.roots[0]), int(self.roots[-1]) + 1
        return self.first, self.first + len(self.roots)

    def place(self, sample: int) -> str:
        """Where a user finds this sample."""
        at = self.of(sample)
        path = "" if self.paths[at] == "/" else f": {self.paths[at]}"
        return f"{self.files[at]}{path}: row {sample - self.root_starts[at]}"

    def digest(self) -> str:
        """Of all that a transform can learn from them. The end of the last, which added rows move, is left out."""
        return digest(json.dumps([self.first, self.starts[:-1].tolist(), self.files]))


def all_segments(plan: Plan) -> SourceSegments:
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


def input_columns(plan: Plan, transforms: bool) -> dict[str, ColumnPlan]:
    """The fields that are prepared. A shuffle alone leaves those of whole segments as they are."""
    by_folder = {column.column.folder: column for column in plan.data}
    fields = plan.manifest.fields.items()
    return {name: by_folder[field.folder] for name, field in fields if transforms or field.per == "sample"}


class SourceField(NamedTuple):
    name: str
    type: ValueType
    per: Per
    rows: ShardRange
    nbytes: int


class SourceRun(NamedTuple):
    """The samples from `start` to `stop`."""

    start: int
    stop: int
    fields: list[SourceField]
    segments: SourceSegments

    @property
    def files(self) -> set[str]:
        return {piece.node.file for field in self.fields for piece in field.rows.pieces} - {""}


def source_run(columns: Mapping[str, ColumnPlan], segments: SourceSegments, start: int, stop: int) -> SourceRun:
    own = segments.around(start, stop)
    fields = []
    for name, column in columns.items():
        per = column.column.per
        first, end = (start, stop) if per == "sample" else own.rows(per)
        nbytes = column.bytes_before(end) - column.bytes_before(first)
        fields.append(SourceField(name, type_of(column.encoding), per, _rows(column, first, end), nbytes))
    return SourceRun(start, stop, fields, own)


def _rows(column: ColumnPlan, start: int, stop: int) -> ShardRange:
    numbers = column.overlapping(start, stop)
    pieces = column.pieces[numbers.start : numbers.stop]
    return ShardRange(column.encoding, pieces, start - column.starts[numbers.start], [start, stop], [])


class Cursor:
    """Walks through the rows of one field."""

    def __init__(self, field: SourceField, reader: Reader, scratch: str | None) -> None:
        self.field = field
        self.reader = reader
        self._blocks = rows_of(field.rows, reader, scratch)
        self._block: Block = np.empty(0)
        self._first = field.rows.cuts[0]  # the row at which the block starts

    def from_row(self, row: int) -> Block:
        """This row, and as many after it as are in memory. Rows are asked for in ascending order."""
        while row >= self._first + len(self._block):
            self._first += len(self._block)
            self._block = np.empty(0)  # so that its memory serves the next
            _, self._block = next(self._blocks)
        return self._block[row - self._first :]


@contextlib.contextmanager
def cursors(fields: Sequence[SourceField], memory: int, scratch: str | None) -> Iterator[list[Cursor]]:
    """One for each field. Those of one dataset share a reader, so that its chunks are decoded once."""
    most_readers = max(1, descriptor_budget() // _FILES_OF_A_READER)
    datasets: dict[tuple[str, str], int] = {}
    groups: dict[int, list[SourceField]] = {}
    for field in fields:
        node = field.rows.pieces[0].node
        number = datasets.setdefault((node.file, node.path), len(datasets))
        groups.setdefault(number % most_readers, []).append(field)
    total = max(1, sum(field.nbytes for field in fields))
    with contextlib.ExitStack() as stack:
        made: dict[str, Cursor] = {}
        for group in groups.values():
            share = memory * sum(field.nbytes for field in group) // total
            reader = stack.enter_context(Reader(max(share, _LEAST_READER_MEMORY), len(group)))
            made |= {field.name: Cursor(field, reader, scratch) for field in group}
        yield [made[field.name] for field in fields]


def side_by_side(fields: Sequence[Cursor], start: int, stop: int) -> Iterator[tuple[int, int, list[Block]]]:
    """Runs of samples, each with its start, its stop, and a block of each of these per-sample fields."""
    while start < stop:
        blocks = [cursor.from_row(start) for cursor in fields]
        count = min([stop - start, *map(len, blocks)])
        yield start, start + count, [block[:count] for block in blocks]
        start += count
