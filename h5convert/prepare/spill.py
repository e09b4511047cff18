"""The scratch file of a sample range: pages of as many samples as memory held, one column after another.

For a shuffle, a page's rows are sorted by their destinations. So the rows of any range of the output are one run in
each page. A dense column is its rows end to end; any other is int64 offsets and then its blobs.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.format.kinds.base import Block
from h5convert.limits import LIMITS
from h5convert.prepare.values import ValueType, blobs_of, shape_bytes
from h5convert.storage.base import OpenFile
from h5convert.storage.scratch import NewFile

_BLOB_OVERHEAD = 64  # what Python needs for each, beside its bytes
INDEX_TYPE = ValueType("number", "<i8", ())


class PageColumn(NamedTuple):
    offset: int
    shape: Sequence[int | None] | None  # of every row, if the page has them dense


class Page(NamedTuple):
    first: int  # its first sample, in the order of the sources
    rows: int
    columns: Sequence[PageColumn]  # for a shuffle, the last two are the source indices and the destinations


class PageRows:
    """The rows of one column for the next page."""

    def __init__(self, value_type: ValueType) -> None:
        self.type = value_type
        self.nbytes = 0  # in memory now
        self._dense = bytearray()  # kept from page to page, since fresh memory costs more than the copy
        self._blobs: list[bytes] = []

    def add_dense(self, data: bytes | memoryview) -> None:
        if self.nbytes + len(data) <= len(self._dense):
            memoryview(self._dense)[self.nbytes : self.nbytes + len(data)] = data  # a bytearray would copy it twice
        else:
            del self._dense[self.nbytes :]
            self._dense += data
        self.nbytes += len(data)

    def add_blobs(self, blobs: list[bytes]) -> None:
        size = sum(map(len, blobs))
        self._blobs += blobs
        self.nbytes += size + _BLOB_OVERHEAD * len(blobs)

    def add_block(self, block: Block) -> None:
        if self.type.is_dense:
            self.add_dense(as_bytes(np.ascontiguousarray(block, self.type.dtype)))
        else:
            self.add_blobs(blobs_of(block, self.type))

    def write(self, spill: "SpillWriter", count: int, order: Indices | None) -> PageColumn:
        """Empty these rows into a spill."""
        column = PageColumn(spill.size, self.type.shape if self.type.is_dense else None)
        if self.type.is_dense:
            rows = np.frombuffer(self._dense, np.uint8, self.nbytes).reshape(count, self.type.row_bytes)
            step = max(1, LIMITS.hot_bytes // max(1, self.type.row_bytes))
            for start in range(0, count if rows.size else 0, step):
                part = rows[start : start + step] if order is None else rows.take(order[start : start + step], axis=0)
                spill.write(as_bytes(part))
        else:
            blobs = self._blobs if order is None else [self._blobs[row] for row in order.tolist()]
            spill.write(as_bytes(np.cumsum([0, *map(len, blobs)], dtype=np.int64)))
            for blob in blobs:
                spill.write(blob)
        self._blobs = []
        self.nbytes = 0
        return column


class SpillWriter:
    """Hashes what it writes. A spill is not synced, so a later run checks that hash before it trusts one."""

    def __init__(self, file: NewFile) -> None:
        self.pages: list[Page] = []
        self.size = 0
        self._file = file
        self._hasher = Hasher()

    def write(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        self._file.append(data)
        self.size += len(data)

    def add_page(self, first: int, stop: int, columns: Sequence[PageRows], destinations: Indices | None) -> None:
        """The samples from `first` to `stop` are in `columns`."""
        order = None if destinations is None else np.argsort(destinations)
        placed = [rows.write(self, stop - first, order) for rows in columns]
        if order is not None and destinations is not None:
            for indices in (order + first, destinations[order]):
                placed.append(PageColumn(self.size, ()))
                self.write(as_bytes(indices.astype(INDEX_TYPE.dtype, copy=False)))
        self.pages.append(Page(first, stop - first, placed))

    def checksum(self) -> str:
        return self._hasher.hexdigest()


def read_dense(file: OpenFile, column: PageColumn, value_type: ValueType, start: int, stop: int) -> Array:
    """These rows of a page. `value_type` has the page's shape."""
    rows = np.empty((stop - start, *(size or 0 for size in value_type.shape)), value_type.dtype)
    if rows.size:
        file.read_into(column.offset + start * value_type.row_bytes, as_bytes(rows))
    return rows


def read_blobs(
    file: OpenFile, page: Page, column: PageColumn, value_type: ValueType, start: int, stop: int
) -> list[bytes]:
    if column.shape is not None:  # its shapes came to differ only in other pages
        header = shape_bytes(column.shape)
        rows = read_dense(file, column, value_type._replace(shape=tuple(column.shape)), start, stop)
        return [header + row.tobytes() for row in rows]
    offsets = read_dense(file, column, INDEX_TYPE, start, stop + 1)
    origin = column.offset + (page.rows + 1) * INDEX_TYPE.row_bytes
    size = int(offsets[-1] - offsets[0])
    data = file.read(origin + int(offsets[0]), size) if size else b""
    return [data[first:end] for first, end in pairwise((offsets - offsets[0]).tolist())]


def in_steps(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(start, stop, step), stop])
