"""Dense, ragged, text and sparse values as plain arrays. docs/format.md specifies the encoding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import decode
from h5convert.format.base import ArraySpec, StoredArray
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
        """Pairs of a part's name and the next rows of that part."""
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
        if None in self._encoding.shape:
            yield "index", self._index(block)
        if self._encoding.element == "number":
            yield "values", block.reshape(-1)
            return
        values, lengths = flatten(block, np.dtype(self._encoding.dtype))
        yield "offsets", self._offsets(lengths)
        yield "values", values

    def _index(self, block: Array) -> Indices:
        """For each row its first element, and then its shape."""
        row_shape = block.shape[1:]
        index = np.empty((len(block), 1 + len(row_shape)), INDEX)
        index[:, 0] = self._elements + np.arange(len(block)) * math.prod(row_shape)
        index[:, 1:] = row_shape
        self._elements += block.size
        return index

    def _offsets(self, lengths: Indices) -> Indices:
        """Where each of these elements ends. The first block of a shard also gives the 0 at which it starts."""
        ends = self._values + np.cumsum(lengths, dtype=np.int64)
        self._values += int(lengths.sum())
        if self._has_offsets:
            return ends
        self._has_offsets = True
        return np.append(0, ends)


def flatten(block: Array, dtype: np.dtype[Any]) -> tuple[Array, Indices]:
    """The values of elements of any length end to end, and each element's length."""
    elements = block.reshape(-1).tolist()
    lengths = np.fromiter(map(len, elements), np.int64, len(elements))
    if elements and isinstance(elements[0], np.ndarray):
        return np.concatenate(elements, dtype=dtype), lengths
    return np.frombuffer(b"".join(elements), dtype), lengths


def unpack(encoding: Encoding, parts: Mapping[str, StoredArray], rows: Indices) -> list[Any]:
    """These rows of one shard of a column that is not dense. Several elements come as an object array."""
    if "index" in parts:
        index = parts["index"].take(rows)
        firsts, shapes, sizes = index[:, 0], index[:, 1:].tolist(), index[:, 1:].prod(axis=1)
    else:
        size = math.prod(encoding.shape)  # type: ignore[arg-type]
        firsts, shapes, sizes = rows * size, [encoding.shape] * len(rows), np.full(len(rows), size)
    if encoding.element == "number":
        spans = parts["values"].spans(firsts, firsts + sizes)
        return [span.reshape(shape) for span, shape in zip(spans, shapes, strict=True)]

    ends = np.cumsum(sizes)
    numbers = np.repeat(firsts - ends + sizes, sizes) + np.arange(sizes.sum())
    bounds = parts["offsets"].take(np.concatenate([numbers, numbers + 1]))
    elements: list[Any] = parts["values"].spans(bounds[: len(numbers)], bounds[len(numbers) :])
    if encoding.element == "text":
        elements = [decode(element.tobytes()) for element in elements]
    elif encoding.element == "bytes":
        elements = [element.tobytes() for element in elements]
    if not encoding.shape:
        return elements
    flat = objects(elements)
    return [flat[end - size : end].reshape(shape) for end, size, shape in zip(ends, sizes, shapes, strict=True)]


def objects(items: list[Any]) -> Array:
    """A one-dimensional object array, even of arrays that could be stacked."""
    return np.fromiter(items, object, len(items))
