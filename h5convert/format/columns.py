"""Dense, ragged and text values as plain arrays. docs/format.md specifies the encoding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import decode
from h5convert.format.base import ArraySpec, StoredArray

Element = Literal["number", "text", "bytes", "sequence"]
"""What one element is: a number, or a run of values of any length."""

_INDEX = np.dtype("<i8")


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
        return self.element == "number" and None not in self.shape

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        """The plain arrays that one shard consists of."""
        shapes: dict[str, tuple[Any, ...]] = {"values": self.shape if self.dense else ()}
        if self.element != "number":
            shapes["offsets"] = ()
        if None in self.shape:
            shapes["index"] = (1 + len(self.shape),)
        return {
            part: self._spec(np.dtype(self.dtype) if part == "values" else _INDEX, shape)
            for part, shape in shapes.items()
        }

    def _spec(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> ArraySpec:
        chunk_rows = max(1, self.chunk_bytes // max(1, math.prod(shape) * dtype.itemsize))
        return ArraySpec(self.format, self.codec, dtype, shape, chunk_rows, self.shard_rows)


class Packer:
    """Turns blocks of rows into what each part of one shard appends."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._elements = 0
        self._values: int | None = None

    def pack(self, block: Array) -> Iterator[tuple[str, Array]]:
        if self._encoding.dense:
            yield "values", block
            return
        if None in self._encoding.shape:
            index = np.empty((len(block), block.ndim), _INDEX)
            index[:, 0] = self._elements + np.arange(len(block)) * math.prod(block.shape[1:])
            index[:, 1:] = block.shape[1:]
            self._elements += block.size
            yield "index", index
        if self._encoding.element == "number":
            yield "values", block.reshape(-1)
            return
        if self._values is None:
            self._values = 0
            yield "offsets", np.zeros(1, _INDEX)
        values, lengths = flatten(block, np.dtype(self._encoding.dtype))
        yield "offsets", self._values + np.cumsum(lengths)
        yield "values", values
        self._values += len(values)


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
