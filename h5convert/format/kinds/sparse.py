"""The rows of a sparse matrix. Each shard is a CSR matrix."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from h5convert.common.memory import Allocator, Array, Buffers, Indices, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.format.encoding import Encoding
from h5convert.format.kinds.base import INDEX, Block, Kind, PartRows, ShardSoFar, same_bits
from h5convert.format.kinds.ragged import Indexed, RowElements
from h5convert.format.pieces import kernel
from h5convert.format.shards import ArraySpec
from h5convert.format.sparse import SparseRows, index_dtype

_SPARE_BUFFERS = 8  # for the indices and the values of a few threads


class Sparse(Indexed):
    """A row is one element: its stored values. The part `indices` has the column of each, and is cut like `values`."""

    feature = "sparse"
    is_sparse = True

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.element == "sparse"

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        indices = index_dtype(self.encoding.fixed_shape[0])
        return {"values": self._part(self.dtype), "indices": self._part(indices), "offsets": self._part(INDEX)}

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        assert isinstance(block, SparseRows)
        yield "offsets", self._next_offsets(np.diff(block.offsets), shard)
        yield "indices", block.indices
        yield "values", block.values

    def elements(self, rows: Indices) -> RowElements:
        return RowElements(*self._shards_of(rows), np.ones_like(rows), Kind.shapes(self, rows))

    def take_sparse(self, rows: Indices, allocate: Allocator = np.empty) -> SparseRows:
        (columns,) = self.encoding.fixed_shape
        shards, within = self._shards_of(rows)
        runs = self._element_runs(shards, within)
        bounds = offsets_of(runs.lengths)
        indices = self.arrays["indices"].read_end_to_end(*runs, self._scratch)
        odd_row, is_sorted = kernel().check_rows(bounds, as_uint8(indices), indices.itemsize, columns)
        if odd_row >= 0:
            own = indices[bounds[odd_row] : bounds[odd_row + 1]]
            cause = f"is damaged: it has the column {own.min() if own.min() < 0 else own.max()}, of {columns:,}"
            raise self.arrays["indices"].files.damaged(shards.item(odd_row), cause)
        return SparseRows(bounds, indices, self.arrays["values"].read_end_to_end(*runs, allocate), columns, is_sorted)

    @cached_property
    def _scratch(self) -> Allocator:
        return Buffers(_SPARE_BUFFERS)

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        return self.take_sparse(rows, self._scratch).to_dense(allocate)

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        boxes = self.take_sparse(rows).cut(corners[:, 0], max(map(len, outs), default=0)).to_dense()
        for out, box in zip(outs, boxes, strict=True):
            out[...] = box[: len(out)]

    def value_blocks(self, rows: Indices, axis: int | None) -> Iterator[SparseRows]:
        yield self.take_sparse(rows)

    def holds(self, rows: Indices, block: Block) -> bool:
        assert isinstance(block, SparseRows)
        stored = self.take_sparse(rows)
        return all(same_bits(getattr(stored, part), getattr(block, part)) for part in ("offsets", "indices", "values"))
