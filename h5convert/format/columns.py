"""Dense, ragged, text and sparse values as plain arrays. docs/format.md specifies the encoding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.format.base import ArraySpec
from h5convert.format.sparse import SparseRows, index_dtype

Element = Literal["number", "text", "bytes", "sequence", "sparse"]
"""What one element of a row is: a number, or a run of values of any length. A sparse row is a single element."""

INDEX = np.dtype("<i8")  # of the parts `offsets` and `index`


@dataclass(frozen=True)
class Encoding:
    """Everything but the values that decides the bytes of a column's shards."""

    element: Element
    dtype: str
    shape: tuple[int | None, ...]  # of one row; None where rows differ
    format: str
    codec: str | None
    chunk_bytes: int
    shard_rows: int | None  # of a dense column

    @cached_property
    def dense(self) -> bool:
        """Whether the rows are numbers of one shape, stored as they are."""
        return self.element == "number" and None not in self.shape

    @cached_property
    def sparse(self) -> bool:
        return self.element == "sparse"

    @cached_property
    def ragged(self) -> bool:
        """Whether each row is one array of numbers, in a shape of its own. Such rows can be padded."""
        if self.element == "sequence":
            return self.shape == ()
        return self.element == "number" and None in self.shape

    @cached_property
    def fixed_shape(self) -> tuple[int, ...]:
        """The axes of `shape` on which all rows agree."""
        return tuple(length for length in self.shape if length is not None)

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        """The plain arrays that one shard consists of."""
        dtype = np.dtype(self.dtype)
        if self.dense:
            return {"values": self._spec(dtype, self.fixed_shape)}
        parts = {"values": self._spec(dtype, ())}
        if self.sparse:
            parts["indices"] = self._spec(index_dtype(self.fixed_shape[0]), ())
        if self.element != "number":
            parts["offsets"] = self._spec(INDEX, ())
        if None in self.shape:
            parts["index"] = self._spec(INDEX, (1 + len(self.shape),))
        return parts

    def _spec(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> ArraySpec:
        row_bytes = math.prod(shape) * dtype.itemsize
        chunk_rows = max(1, self.chunk_bytes // max(1, row_bytes))
        return ArraySpec(self.format, self.codec, dtype, shape, chunk_rows, self.shard_rows)


class Packer:
    """Turns blocks of rows into what each part of one shard appends."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._elements = 0  # so far in this shard
        self._values = 0
        self._has_offsets = False

    def pack(self, block: Array | SparseRows) -> Iterator[tuple[str, Array]]:
        """Pairs of a part's name and the next rows of that part.

        Rows that differ in shape may come as a one-dimensional object array, which has an array for each.
        """
        if isinstance(block, SparseRows):
            yield "offsets", self._offsets(np.diff(block.offsets))
            yield "indices", block.indices
            yield "values", block.values
            return
        if self._encoding.sparse:
            raise TypeError("a sparse column is written from SparseRows")
        if self._encoding.dense:
            yield "values", block
            return
        if not len(block):
            return
        elements = block.reshape(-1)
        if None in self._encoding.shape:
            shapes, elements = _shapes_and_elements(block)
            yield "index", self._index(shapes)
        if self._encoding.element == "number":
            yield "values", elements
            return
        values, lengths = flatten(elements, np.dtype(self._encoding.dtype))
        yield "offsets", self._offsets(lengths)
        yield "values", values

    def _index(self, shapes: Indices) -> Indices:
        """For each row its first element, and then its shape."""
        bounds = self._elements + offsets_of(shapes.prod(axis=1))
        self._elements = int(bounds[-1])
        return np.column_stack([bounds[:-1], shapes])

    def _offsets(self, lengths: Indices) -> Indices:
        """Where each of these elements ends. The first block of a shard also gives the 0 at which it starts."""
        ends = self._values + np.cumsum(lengths, dtype=np.int64)
        self._values += int(lengths.sum())
        if self._has_offsets:
            return ends
        self._has_offsets = True
        return np.append(0, ends)


def _shapes_and_elements(block: Array) -> tuple[Indices, Array]:
    """The shape of each row of a block, and all their elements end to end."""
    if block.ndim > 1:
        return np.tile(np.array(block.shape[1:], np.int64), (len(block), 1)), block.reshape(-1)
    rows = block.tolist()
    return np.array([row.shape for row in rows], np.int64), np.concatenate(rows, axis=None)


def flatten(block: Array, dtype: np.dtype[Any]) -> tuple[Array, Indices]:
    """The values of elements of any length end to end, and each element's length."""
    elements = block.reshape(-1).tolist()
    lengths = np.fromiter(map(len, elements), np.int64, len(elements))
    if elements and isinstance(elements[0], np.ndarray):
        return np.concatenate(elements, dtype=dtype), lengths
    return np.frombuffer(b"".join(elements), dtype), lengths


def objects(items: list[Any]) -> Array:
    """A one-dimensional object array, even of arrays that could be stacked."""
    return np.fromiter(items, object, len(items))
