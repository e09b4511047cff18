"""Compares the columns of an output with what its sources hold now."""

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import format_shape
from h5convert.events import Listener
from h5convert.execute import progress
from h5convert.execute.task import rows_of
from h5convert.execute.workers import Step, Workers
from h5convert.format import tiles
from h5convert.format.arrays import open_array
from h5convert.format.base import ShardFile
from h5convert.format.columns import Encoding
from h5convert.format.manifest import Column, Manifest
from h5convert.format.packer import Packer
from h5convert.format.read.columns import ColumnReader
from h5convert.format.read.decoded import UnreadableRow
from h5convert.format.read.files import Files
from h5convert.hdf5.read.blocks import Block
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import ShardRange, plan_tasks
from h5convert.reader.store.store import Store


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
    encoding = _as_in_the_sources(column.encoding)
    return f"{column.rows:,} rows of {encoding.element} {np.dtype(encoding.dtype)} {format_shape(encoding.shape)}"


def _as_in_the_sources(encoding: Encoding) -> Encoding:
    """Images that the sources hold as files are compared as files."""
    return encoding.undecoded if encoding.image and not encoding.image.codec else encoding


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
        encoding = _as_in_the_sources(stored[folder].encoding)
        work.append(_Comparison(folder, encoding, run, overlapping, row_bytes, store if encoding.linked else None))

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


def _readers(comparison: _Comparison) -> Iterator["_FlatShard | _DecodedShard"]:
    encoding, store = comparison.encoding, comparison.store
    if store:
        column = next(each for each in store.manifest.fields.values() if each.folder == comparison.folder)
        yield _DecodedShard(store.reader(column.undecoded), _StoredShard(0, column.rows, {}))
    for shard in comparison.shards:
        if encoding.image or encoding.tile:
            yield _DecodedShard(ColumnReader(encoding, [shard.stop - shard.start], [shard.files], Files()), shard)
        else:
            yield _FlatShard(encoding, shard)


def _first_differing(stored: "_FlatShard | _DecodedShard", row: int, block: Block) -> int:
    """Of a block that the shard does not hold."""
    while len(block) > 1:
        half = len(block) // 2
        if stored.holds(row, block[:half]):
            row += half
            block = block[half:]
        else:
            block = block[:half]
    return row


class _DecodedShard:
    """Compares rows with what a reader makes of one shard's images or tiles, or of a whole linked column."""

    def __init__(self, reader: ColumnReader, shard: _StoredShard) -> None:
        self.shard = shard
        self._reader = reader

    def holds(self, row: int, block: Block) -> bool:
        assert isinstance(block, np.ndarray)
        encoding = self._reader.encoding
        if encoding.linked and (encoding.uniform or encoding.element == "bytes"):
            stored_rows = self._reader.read(row, row + len(block))
            return (
                stored_rows == block.tolist() if isinstance(stored_rows, list) else _bits(stored_rows) == _bits(block)
            )
        for at, expected in enumerate(block, row - self.shard.start):
            if tuple(self._reader.shapes(np.array([at]))[0]) != expected.shape:
                return False
            for slab, values in tiles.in_slabs(expected, encoding.tile or (), np.dtype(encoding.dtype).itemsize):
                try:
                    stored = self._reader.take_slab(at, slab)
                except UnreadableRow:
                    return False
                if _bits(stored) != _bits(encoding.image.as_read(values) if encoding.image else values):
                    return False
        return True


class _FlatShard:
    """Compares rows with one shard in the flat form that it stores, so that no string has to be decoded."""

    def __init__(self, encoding: Encoding, shard: _StoredShard) -> None:
        self.shard = shard
        self._encoding = encoding
        files = Files()
        self._parts = {part: open_array(spec, [shard.files[part]], files) for part, spec in encoding.parts.items()}

    def holds(self, row: int, block: Block) -> bool:
        """Whether these are the rows of the column from `row` on.

        A row leads to its first element through `index`, and an element to its first value through `offsets`. Both
        count from the start of the shard there, and from the start of the block in `expected`.
        """
        expected = dict(Packer(self._encoding).pack(block))
        first = row - self.shard.start
        if "index" in expected:
            index = self._read("index", first, len(block))
            first = int(index[0, 0])
            index[:, 0] -= first
            if not np.array_equal(index, expected["index"]):
                return False
        elif not self._encoding.dense and not self._encoding.sparse:
            first *= math.prod(self._encoding.fixed_shape)
        if "offsets" in expected:
            offsets = self._read("offsets", first, len(expected["offsets"]))
            if len(offsets) == 0 or not np.array_equal(offsets - offsets[0], expected["offsets"]):
                return False
            first = int(offsets[0])
        return all(self._has(part, first, expected[part]) for part in ("indices", "values") if part in expected)

    def _has(self, part: str, first: int, values: Array) -> bool:
        stored = self._read(part, first, len(values))
        return _bits(stored) == _bits(np.asarray(values, stored.dtype))

    def _read(self, part: str, first: int, count: int) -> Array:
        """Fewer rows, if the shard ends before."""
        rows = self.shard.files[part].rows
        start = first if 0 <= first <= rows else rows
        return self._parts[part].read(start, min(start + count, rows))


def _bits(values: Array) -> bytes | list[str]:
    """Equal for equal values, NaNs and signed zeros included. A long double's padding is no part of its value."""
    if values.dtype.char in "gG":
        return [repr(value) for value in values.flat]
    return values.tobytes()
