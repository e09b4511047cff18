"""Cuts a column into shards, and keys each by its content."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate

import numpy as np

from h5convert.common.digests import Hasher, digest
from h5convert.errors import Refused
from h5convert.format.columns import Encoding
from h5convert.format.manifest import Column
from h5convert.format.names import FORMAT_VERSION, REVISION
from h5convert.model.boxes import Piece
from h5convert.model.options import Options
from h5convert.plan.drafts import Draft

_MOST_BLOSC_BYTES = 2**31 - 64


class ColumnPlan:
    """A column, the pieces that fill it, and where its shards begin."""

    def __init__(self, draft: Draft, folder: str, options: Options, snug: bool = False) -> None:
        """With `snug`, a column of one shard gets no room to grow in its Zarr index."""
        self.name, self.pieces = draft.name, draft.pieces
        self.starts = [0, *accumulate(piece.view.rows for piece in draft.pieces)]
        self.rows = self.starts[-1]
        self._shard_size = options.shard_size
        self.encoding = _encoding(draft, options, self.rows if snug else None)
        self.column = Column(folder, draft.per, self.rows, self.encoding, draft.enum, draft.attrs)

    def piece_bytes(self, piece: Piece) -> int:
        """Uncompressed, with its offsets and index."""
        parts, elements = self.encoding.parts, piece.view.rows * math.prod(piece.view.shape)
        if piece.measured is not None:
            values = piece.measured
        elif self.encoding.element == "number":
            values = elements * parts["values"].dtype.itemsize
        else:
            values = elements * (piece.node.leaf.width or piece.node.width or 16)
        index = piece.view.rows * parts["index"].row_bytes if "index" in parts else 0
        return values + index + 8 * elements * ("offsets" in parts)

    @cached_property
    def _byte_starts(self) -> list[int]:
        return [0, *accumulate(map(self.piece_bytes, self.pieces))]

    def bytes_before(self, row: int) -> int:
        if self.encoding.dense:
            return row * self.encoding.parts["values"].row_bytes
        if row >= self.rows:
            return self._byte_starts[-1]
        at = bisect_right(self.starts, row) - 1
        size, rows = self._byte_starts[at + 1] - self._byte_starts[at], self.starts[at + 1] - self.starts[at]
        return self._byte_starts[at] + size * (row - self.starts[at]) // rows

    @property
    def nbytes(self) -> int:
        return self.bytes_before(self.rows)

    @cached_property
    def firsts(self) -> range | list[int]:
        """The first row of each shard."""
        if self.encoding.shard_rows:
            return range(0, self.rows, self.encoding.shard_rows)
        firsts, row = [], 0
        while row < self.rows:
            firsts.append(row)
            full = self.bytes_before(row) + self._shard_size
            row = max(row + 1, bisect_right(range(self.rows + 1), full, lo=row, key=self.bytes_before) - 1)
        return firsts

    def bounds(self, number: int) -> tuple[int, int]:
        return self.firsts[number], self.firsts[number + 1] if number + 1 < len(self.firsts) else self.rows

    def overlapping(self, start: int, stop: int) -> range:
        """The numbers of the pieces that hold these rows."""
        return range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))

    def keys(self, fingerprints: Mapping[str, str]) -> Iterator[str]:
        """For each shard a hash of all that decides its bytes. Its name and position are not among that."""
        common = f"{FORMAT_VERSION} {REVISION} {self.encoding}".encode()
        current, identity = -1, b""
        for number in range(len(self.firsts)):
            start, stop = self.bounds(number)
            hasher = Hasher(common)
            for at in self.overlapping(start, stop):
                if at != current:
                    current, identity = at, _identity(self.pieces[at], fingerprints)
                origin, end = self.starts[at : at + 2]
                hasher.update(b"%b %d %d;" % (identity, max(start - origin, 0), min(stop, end) - origin))
            yield hasher.hexdigest()


def _identity(piece: Piece, fingerprints: Mapping[str, str]) -> bytes:
    node = piece.node
    if node.file:
        return f"{fingerprints[node.file]} {node.path!a} {node.leaf.members!a} {piece.view[:]}".encode()
    table = node.values
    values = repr(table.tolist()).encode() if table.dtype == object else table.tobytes()
    return f"{digest(values)} {piece.view[:]}".encode()


def _encoding(draft: Draft, options: Options, most_rows: int | None) -> Encoding:
    dtype = np.dtype(draft.dtype)
    place = draft.pieces[0].node.place if draft.pieces else draft.name
    if options.format == "zarr" and dtype.char in "gG":
        raise Refused(
            f"{place}: Zarr has no long double. Use --format npy, leave it out with --exclude, "
            f"or round it with a cast to :{'float64' if dtype.kind == 'f' else 'complex128'}."
        )
    chunk_bytes, shard_rows = options.chunk_size, None
    if draft.element == "number" and None not in draft.shape:
        row_bytes = max(1, math.prod(draft.shape) * dtype.itemsize)  # type: ignore[arg-type]
        chunk_rows = max(1, min(chunk_bytes // row_bytes, most_rows or chunk_bytes))
        chunks = max(1, options.shard_size // row_bytes // chunk_rows)
        shard_rows = chunk_rows * (chunks if most_rows is None else min(chunks, -(-most_rows // chunk_rows) or 1))
        chunk_bytes = chunk_rows * row_bytes if options.format == "zarr" else 0
    if str(options.codec).startswith("blosc") and chunk_bytes > _MOST_BLOSC_BYTES:
        raise Refused(f"{place}: Blosc cannot compress chunks of 2 GiB or more. Use --codec zstd.")
    return Encoding(draft.element, draft.dtype, draft.shape, options.format, options.codec, chunk_bytes, shard_rows)
