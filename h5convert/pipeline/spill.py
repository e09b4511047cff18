"""Spills: the scratch files that hold samples between a transform or a shuffle and their shards.

A spill has one range of consecutive samples of the sources, in pages of as many samples as memory held. A page has one
column after another: a dense one as its rows end to end, and any other as int64 offsets and then its blobs. For a
shuffle, the rows of a page are sorted by their rows in the output, which follow as a last column. So any range of the
output is one run in each page.

Only the writing of shards from spills decides stored bytes, so those depend on neither jobs nor memory.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from h5convert import storage
from h5convert.common.digests import Hasher
from h5convert.common.memory import Array, Indices, Lru, as_bytes, objects
from h5convert.errors import Failed
from h5convert.execute import progress
from h5convert.format.kinds.base import Block
from h5convert.limits import LIMITS
from h5convert.model.catalog import Shape
from h5convert.output.staging import Staging
from h5convert.pipeline.feeds import Allowance, Feed, RowBatch, as_indices
from h5convert.pipeline.transform import RangeResult, TransformedFeed
from h5convert.pipeline.values import ValueType, blobs_of, block_of, shape_bytes, type_of
from h5convert.pipeline.write import Shards
from h5convert.storage.base import OpenFile, Stamp
from h5convert.storage.machine import descriptor_budget
from h5convert.storage.scratch import NewFile

SPILL = "spill"  # the kinds of staged file
SPILL_RECEIPT = "lot"
INDEX_TYPE = ValueType("number", "<i8", ())
_SORT_BYTES = 40  # of memory for each row of a page, while it is sorted
_ROW_OVERHEAD = 16  # for each dense row while it is put in its place
_BLOB_OVERHEAD = 96  # what Python needs for each blob, beside its bytes


class SampleRange(NamedTuple):
    """Consecutive samples of the sources, which go into one spill."""

    start: int
    stop: int
    key: str  # a hash of all that decides those samples


class PageColumn(NamedTuple):
    """Where one column of a page lies in its spill."""

    offset: int
    shape: tuple[int | None, ...] | None  # of every row, if the page has them dense


class Page(NamedTuple):
    """Where one page lies in its spill."""

    first: int  # its first sample, in the order of the sources
    rows: int
    columns: list[PageColumn]


class Spilled(NamedTuple):
    """The receipt of a spill. A spill is not synced, so a later run checks its checksum before trusting it."""

    result: RangeResult | None  # of the transform
    pages: list[Page]
    checksum: str
    opened: dict[str, Stamp | None]  # the files that the transform first opened for it, as they were then


# Writing spills


class SpillJob(NamedTuple):
    """A feed of whole samples, and the consecutive ranges that it is cut into."""

    feed: Feed
    transformed: TransformedFeed | None  # the feed within it that applies the transform
    ranges: Sequence[SampleRange]
    types: Sequence[ValueType]  # of the feed's columns, as far as they are known
    shuffle: bool
    staging: Staging
    memory: int


def spill_job(job: SpillJob) -> tuple[dict[str, Spilled], set[str]]:
    """Write and stage a spill for each range of a job. Return their receipts by key, and warnings about the sources."""
    page_bytes = int(job.memory * LIMITS.buffered_share) if job.shuffle else min(LIMITS.block_bytes, job.memory // 2)
    columns = [_ColumnBuffer(value_type) for value_type in job.types]
    sample_bytes = job.feed.nbytes / (job.ranges[-1].stop - job.ranges[0].start)
    spilled = {}
    with job.feed.reading(Allowance(job.memory - page_bytes, job.staging.temporary_folder)) as batches:
        for start, stop, key in job.ranges:
            file = NewFile.create(job.staging.temporary_path())
            try:
                writer = _SpillWriter(file, columns, start, page_bytes, job.shuffle)
                while writer.stop < stop:
                    progress.count(round(writer.add(next(batches)) * sample_bytes))
                writer.flush()
                job.feed.check_sources()
                file.finish(durable=False)
            except BaseException:
                file.abandon()
                raise
            job.staging.storage.move_in(file.path, job.staging.location(key, SPILL))
            result, opened = job.transformed.take_result() if job.transformed else (None, {})
            spilled[key] = Spilled(result, writer.pages, writer.hasher.hexdigest(), opened)
            job.staging.write_receipt(key, msgspec.to_builtins(spilled[key]), SPILL_RECEIPT)
        next(batches, None)  # which lets the feed finish
    return spilled, job.feed.warnings


class _ColumnBuffer:
    """Holds the rows of one column until their page is written."""

    def __init__(self, value_type: ValueType) -> None:
        self.type = value_type
        self.nbytes = 0  # in memory now
        self._dense = bytearray()  # kept from page to page, since fresh memory costs more than the copy
        self._blobs: list[bytes] = []

    def fits(self, block: Block) -> bool:
        """Return whether a block can join these rows. A dense column takes only rows of its own shape."""
        return not self.type.is_dense or (block.dtype != object and block.shape[1:] == self.type.shape)

    def add(self, block: Block) -> None:
        if not self.type.is_dense:
            blobs = blobs_of(block, self.type)
            self._blobs += blobs
            self.nbytes += sum(map(len, blobs)) + _BLOB_OVERHEAD * len(blobs)
            return
        data = as_bytes(np.ascontiguousarray(block, self.type.dtype))
        if self.nbytes + len(data) <= len(self._dense):
            memoryview(self._dense)[self.nbytes : self.nbytes + len(data)] = data  # a bytearray would copy it twice
        else:
            del self._dense[self.nbytes :]
            self._dense += data
        self.nbytes += len(data)

    def drain(self, count: int, order: Indices | None) -> Iterator[bytes | memoryview]:
        """Yield the bytes of this column in a page of `count` rows, in this order, and clear the buffer."""
        if self.type.is_dense:
            rows = np.frombuffer(self._dense, np.uint8, self.nbytes).reshape(count, self.type.row_bytes)
            # A little at a time, so that the page is never in memory twice.
            step = max(1, LIMITS.hot_bytes // max(1, self.type.row_bytes))
            for start in range(0, count if rows.size else 0, step):
                yield as_bytes(
                    rows[start : start + step] if order is None else rows.take(order[start : start + step], axis=0)
                )
        else:
            blobs = self._blobs if order is None else [self._blobs[row] for row in order.tolist()]
            yield as_bytes(np.cumsum([0, *map(len, blobs)], dtype=np.int64))
            yield from blobs
        self._blobs, self.nbytes = [], 0


class _SpillWriter:
    """Collects the samples of one range, and writes a page whenever its share of memory is full."""

    def __init__(self, file: NewFile, columns: list[_ColumnBuffer], first: int, page_bytes: int, sorts: bool) -> None:
        self.pages: list[Page] = []
        self.hasher = Hasher()
        self.stop = self._first = first  # of the samples of the next page
        self._file = file
        self._size = 0
        self._columns = columns
        self._page_bytes = page_bytes
        self._sorts = sorts
        self._destinations: list[Indices] = []

    def add(self, batch: RowBatch) -> int:
        """Add a batch, and return the number of its samples."""
        for number, column in enumerate(self._columns):
            if not column.fits(batch.blocks[number]):  # its shapes have begun to vary. A page has it in one form only
                self.flush()
                column.type = column.type._replace(shape=(None,) * len(column.type.shape))
        for number, column in enumerate(self._columns):
            column.add(batch.blocks[number])
        if self._sorts:
            self._destinations.append(as_indices(batch.rows))
        self.stop += len(batch.rows)
        if sum(column.nbytes for column in self._columns) + (self.stop - self._first) * _SORT_BYTES >= self._page_bytes:
            self.flush()
        return len(batch.rows)

    def flush(self) -> None:
        """Write the buffered samples as a page."""
        count = self.stop - self._first
        if not count:
            return
        destinations = np.concatenate(self._destinations) if self._sorts else None
        order = None if destinations is None else np.argsort(destinations)
        placed = [
            self._write(column.drain(count, order), column.type.shape if column.type.is_dense else None)
            for column in self._columns
        ]
        if destinations is not None:
            placed.append(self._write([as_bytes(destinations[order].astype(INDEX_TYPE.dtype, copy=False))], ()))
        self.pages.append(Page(self._first, count, placed))
        self._first, self._destinations = self.stop, []

    def _write(self, pieces: Iterable[bytes | memoryview], shape: Shape | None) -> PageColumn:
        column = PageColumn(self._size, shape)
        for data in pieces:
            self.hasher.update(data)
            self._file.append(data)
            self._size += len(data)
        return column


# Reading spills


class SpillFeed(Feed):
    """Consecutive rows of the output, gathered from spills: all rows of one column, and then those of the next."""

    def __init__(self, targets: Sequence[Shards], pages: Sequence[tuple[str, Page]], shuffle: bool) -> None:
        """Each page comes with the location of its spill."""
        self._start, self._stop = targets[0].cuts[0], targets[0].cuts[-1]
        super().__init__(round((self._stop - self._start) * sum(target.row_bytes for target in targets)), {})
        self._targets = targets
        self._pages = pages
        self._shuffle = shuffle

    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        self._storage = storage.of(self._pages[0][0])
        self._files: Lru[OpenFile] = Lru(descriptor_budget())
        if self._shuffle:
            buckets = [self._buckets(target, allowance.memory) for target in self._targets]
            runs = self._runs_in_pages(np.unique(np.concatenate(buckets)))
        for number in range(len(self._targets)):
            row = self._start
            for block in self._shuffled(number, buckets[number], runs) if self._shuffle else self._in_order(number):
                yield RowBatch(range(row, row + len(block)), {number: block}, str)
                row += len(block)

    def _file(self, location: str) -> OpenFile:
        return self._files.get(location) or self._files.put(location, self._storage.open(location))

    def _read(self, location: str, page: Page, number: int, start: int, stop: int) -> Array:
        """Read some rows of one column of a page: as an array if the output has them dense, and else as blobs."""
        file, column, value_type = self._file(location), page.columns[number], type_of(self._targets[number].encoding)
        if not value_type.is_dense:
            return objects(_read_blobs(file, page, column, value_type, start, stop))
        if column.shape != value_type.shape:  # a range that was transformed again came out otherwise
            raise Failed("the transform gives other shapes than it did before for the same samples. Run with --force.")
        return _read_dense(file, column, value_type, start, stop)

    def _as_block(self, number: int, rows: Array) -> Block:
        value_type = type_of(self._targets[number].encoding)
        return rows if value_type.is_dense else block_of(rows.tolist(), value_type)

    def _in_order(self, number: int) -> Iterator[Block]:
        for location, page in self._pages:
            start, stop = max(self._start - page.first, 0), min(self._stop - page.first, page.rows)
            yield self._as_block(number, self._read(location, page, number, start, stop))

    def _buckets(self, target: Shards, memory: int) -> Indices:
        """Cut our rows into buckets, each of which fits into memory for this column."""
        overhead = _ROW_OVERHEAD if target.encoding.uniform else _BLOB_OVERHEAD
        rows = max(1, int(memory * LIMITS.buffered_share / (target.row_bytes + overhead)))
        return np.append(np.arange(self._start, self._stop, rows), self._stop)

    def _destinations(self, location: str, page: Page, start: int, stop: int) -> Indices:
        return _read_dense(self._file(location), page.columns[-1], INDEX_TYPE, start, stop)

    def _runs_in_pages(self, rows: Indices) -> dict[int, Indices]:
        """For each of these rows of the output, return how many rows of each page go before it."""
        found = self._storage.map(
            lambda each: self._destinations(*each, 0, each[1].rows).searchsorted(rows), self._pages
        )
        return dict(zip(rows.tolist(), np.stack(found, axis=1), strict=True))

    def _shuffled(self, number: int, buckets: Indices, runs: Mapping[int, Indices]) -> Iterator[Block]:
        """Fill one bucket after another. Each page has one run of a bucket's rows, and knows where they go."""
        target = self._targets[number]
        encoding, most = target.encoding, int(np.diff(buckets).max())
        bucket = np.empty((most, *encoding.fixed_shape), encoding.dtype) if encoding.uniform else np.empty(most, object)

        def fill(share: tuple[tuple[str, Page], int, int], first_row: int) -> None:
            page, start, stop = share
            bucket[self._destinations(*page, start, stop) - first_row] = self._read(*page, number, start, stop)

        step = max(1, int(LIMITS.hot_bytes / max(1, target.row_bytes)))
        for first_row, end_row in pairwise(buckets.tolist()):
            shares = zip(self._pages, runs[first_row].tolist(), runs[end_row].tolist(), strict=True)
            self._storage.map(partial(fill, first_row=first_row), [share for share in shares if share[1] < share[2]])
            for start in range(0, end_row - first_row, step):
                rows = bucket[start : min(start + step, end_row - first_row)]
                yield self._as_block(number, rows)
                if not encoding.uniform:
                    rows[:] = None  # which frees those blobs


def _read_dense(file: OpenFile, column: PageColumn, value_type: ValueType, start: int, stop: int) -> Array:
    """Read some rows of a dense column of a page. `value_type` has the shape of its rows in that page."""
    rows = np.empty((stop - start, *(size or 0 for size in value_type.shape)), value_type.dtype)
    if rows.size:
        file.read_into(column.offset + start * value_type.row_bytes, as_bytes(rows))
    return rows


def _read_blobs(
    file: OpenFile, page: Page, column: PageColumn, value_type: ValueType, start: int, stop: int
) -> list[bytes]:
    if column.shape is not None:  # its shapes came to differ only in other pages
        header = shape_bytes(column.shape)
        rows = _read_dense(file, column, value_type._replace(shape=tuple(column.shape)), start, stop)
        return [header + row.tobytes() for row in rows]
    offsets = _read_dense(file, column, INDEX_TYPE, start, stop + 1)
    origin = column.offset + (page.rows + 1) * INDEX_TYPE.row_bytes
    size = int(offsets[-1] - offsets[0])
    data = file.read(origin + int(offsets[0]), size) if size else b""
    return [data[first:end] for first, end in pairwise((offsets - offsets[0]).tolist())]
