"""One value of a sample in its three forms: in a block of a source, as a transform sees it, and as bytes in a spill.

The bytes of a row, its *blob*, are:

- numbers: the shape as int64, and then the values;
- one text, bytes or sequence: its values alone;
- an array of those: the shape and each one's length as int64, and then the values;
- a sparse row: the indices, and then the values.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.common.words import decode, encode, format_shape
from h5convert.format.encoding import Element, Encoding, type_name
from h5convert.format.kinds.base import Block
from h5convert.format.sparse import SparseRows, index_dtype
from h5convert.model.catalog import Shape

_BYTE = "|u1"
_INT64 = np.dtype("<i8")


class ValueType(NamedTuple):
    element: Element
    dtype: str
    shape: Shape  # None marks an axis that varies

    @property
    def is_dense(self) -> bool:
        return self.element == "number" and None not in self.shape

    @property
    def row_bytes(self) -> int:
        """Return the size of one value. It is 0 if the shape varies."""
        return math.prod(size or 0 for size in self.shape) * np.dtype(self.dtype).itemsize

    def as_returned(self) -> "ValueType":
        """Return the type of one value as a transform returns it, for a field that is stored with this type."""
        element = "number" if self.element == "sparse" else self.element
        return ValueType(element, self.dtype, tuple(size or 0 for size in self.shape))

    def __str__(self) -> str:
        return f"{type_name(self.element, self.dtype)} of the shape {format_shape(self.shape)}"


EMPTY_LIST = ValueType("number", np.dtype(float).str, (0,))
"""What numpy makes of `[]`, which tells neither the type of its items nor their axes."""


def emptied(value_type: ValueType) -> ValueType:
    """Return the type that `[]` has among values of this type."""
    return value_type._replace(shape=(0, *value_type.shape[1:]))


def type_of(encoding: Encoding) -> ValueType:
    return ValueType(encoding.element, encoding.dtype, encoding.shape)


def joined_shape(one: Shape, other: Shape) -> Shape:
    """Return the shape that fits two shapes, with None on each axis where they differ."""
    return tuple(size if size == theirs else None for size, theirs in zip(one, other, strict=True))


class NotStorable(Exception):
    """A transform returned something that no field can hold. The message describes it."""


def as_stored(value: Any) -> tuple[ValueType, bytes]:
    """Return the type of a value that a transform returned, and its bytes.

    Those of numbers do not include the shape.
    """
    if isinstance(value, str):
        return ValueType("text", _BYTE, ()), encode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return ValueType("bytes", _BYTE, ()), bytes(value)
    array = value if isinstance(value, np.ndarray) else _as_array(value)
    if isinstance(array, np.ma.MaskedArray):
        raise NotStorable("a masked array, whose mask would be lost; fill it, or return the mask as a field")
    if array.dtype.kind in "biufcmM":
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return ValueType("number", array.dtype.str, array.shape), array.tobytes()
    if array.dtype.kind == "V":
        raise NotStorable("a structured array; return each member as a field")
    if array.dtype == object and isinstance(value, int):
        raise NotStorable("an integer of more than 64 bits")
    if array.dtype == object and not array.ndim:
        raise NotStorable("None" if value is None else f"a {type(value).__name__}")
    return _elements_as_stored(array) if array.ndim else as_stored(array.item())


def empty_as_stored(value_type: ValueType) -> tuple[ValueType, bytes]:
    """Return what `as_stored` would for an empty array of this type."""
    return value_type, b"" if value_type.element == "number" else shape_bytes(value_type.shape)


def _as_array(value: Any) -> Array:
    if isinstance(value, list | tuple) and _holds_text(value):
        return np.array(value, object)  # numpy's own strings would lose their trailing NULs
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)  # a tensor of torch
    except ValueError:  # a list of arrays that differ in length
        return objects([np.asarray(item) for item in value])
    except TypeError as error:
        raise NotStorable(f"a {type(value).__name__} that numpy cannot take ({error})") from None


def _holds_text(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, str | bytes) or (isinstance(item, list | tuple) and _holds_text(item[:1])) for item in items
    )


def _elements_as_stored(array: Array) -> tuple[ValueType, bytes]:
    """Do as `as_stored` for an array of texts, of bytes, or of vectors."""
    stored = [as_stored(item) for item in array.reshape(-1).tolist()]
    kinds = {(each.element, each.dtype, len(each.shape)) for each, _ in stored} or {("text", _BYTE, 0)}
    element, dtype, rank = kinds.pop()
    if kinds or rank != (1 if element == "number" else 0):
        raise NotStorable("a list or array whose items are not all text, all bytes, or all vectors of one dtype")
    value_type = ValueType("sequence" if element == "number" else element, dtype, array.shape)
    return value_type, _elements_blob(array.shape, [data for _, data in stored])


def shape_bytes(shape: Sequence[int | None]) -> bytes:
    return np.array(shape, _INT64).tobytes()


def _elements_blob(shape: tuple[int, ...], elements: list[bytes]) -> bytes:
    return shape_bytes([*shape, *map(len, elements)]) + b"".join(elements)


def sparse_blob(data: bytes, value_type: ValueType) -> bytes:
    """Convert the bytes of a dense row into those of a sparse one.

    Values are compared as bytes, so that a -0.0 is kept.
    """
    values = np.frombuffer(data, value_type.dtype)
    indices = np.flatnonzero(values.view(f"V{values.itemsize}") != np.zeros((), f"V{values.itemsize}"))
    return indices.astype(index_dtype(len(values))).tobytes() + values[indices].tobytes()


def blobs_of(block: Block, value_type: ValueType) -> list[bytes]:
    """Return each row of a block as bytes. This is for every type but the dense ones."""
    if isinstance(block, SparseRows):
        indices = block.indices.astype(index_dtype(block.columns))
        values = block.values.astype(value_type.dtype, copy=False)
        return [indices[a:b].tobytes() + values[a:b].tobytes() for a, b in pairwise(block.offsets.tolist())]
    if value_type.element == "number":
        return [shape_bytes(row.shape) + row.tobytes() for row in block]
    if not value_type.shape:
        return _raw_elements(block)
    return [_elements_blob(row.shape, _raw_elements(row)) for row in block]


def _raw_elements(elements: Array) -> list[bytes]:
    return [each if isinstance(each, bytes) else each.tobytes() for each in elements.reshape(-1).tolist()]


def block_of(blobs: list[bytes], value_type: ValueType) -> Block:
    """Join the blobs that `blobs_of` returned into a block again."""
    if value_type.element == "sparse":
        return _sparse_rows(blobs, value_type)
    if value_type.element != "number" and not value_type.shape:
        return objects([_element(blob, value_type) for blob in blobs])
    rows = [_row(blob, value_type) for blob in blobs]
    return objects(rows) if None in value_type.shape else np.stack(rows)


def block_of_values(values: Sequence[tuple[ValueType, bytes]], value_type: ValueType) -> tuple[Block, int]:
    """Join values from `as_stored` into a block of this type. Also return the bytes that they will take in a shard."""
    data = [sparse_blob(each, found) if value_type.element == "sparse" else each for found, each in values]
    size = sum(map(len, data))
    if value_type.is_dense:
        return np.frombuffer(b"".join(data), value_type.dtype).reshape(len(values), *values[0][0].shape), size
    if value_type.element == "number":
        data = [shape_bytes(found.shape) + each for found, each in values]
    return block_of(data, value_type), size


def _element(data: bytes, value_type: ValueType) -> bytes | Array:
    return np.frombuffer(data, value_type.dtype) if value_type.element == "sequence" else data


def _row(blob: bytes, value_type: ValueType) -> Array:
    shape = np.frombuffer(blob, _INT64, len(value_type.shape))
    if value_type.element == "number":
        return np.frombuffer(blob, value_type.dtype, offset=shape.nbytes).reshape(shape)
    lengths = np.frombuffer(blob, _INT64, math.prod(shape), shape.nbytes)
    ends = shape.nbytes + lengths.nbytes + np.cumsum(lengths)
    elements = [_element(blob[end - length : end], value_type) for end, length in zip(ends, lengths, strict=True)]
    return objects(elements).reshape(shape)


def _sparse_rows(blobs: list[bytes], value_type: ValueType) -> SparseRows:
    columns = value_type.shape[0] or 0
    index, value = index_dtype(columns), np.dtype(value_type.dtype)
    counts = [len(blob) // (index.itemsize + value.itemsize) for blob in blobs]
    splits = [count * index.itemsize for count in counts]
    indices = b"".join(memoryview(blob)[:split] for blob, split in zip(blobs, splits, strict=True))
    values = b"".join(memoryview(blob)[split:] for blob, split in zip(blobs, splits, strict=True))
    return SparseRows(np.cumsum([0, *counts]), np.frombuffer(indices, index), np.frombuffer(values, value), columns)


def sample_values(block: Block, value_type: ValueType) -> Iterator[Any]:
    """Yield the rows of a block as `ShardDataset` would give them. Each is a copy that may be written to."""
    if isinstance(block, SparseRows):
        for row in range(len(block)):
            yield block.dense_row(row)
    elif value_type.element == "number":
        for row in block:
            yield row.copy()
    elif value_type.shape:
        for row in block:
            yield objects(_sample_elements(row, value_type)).reshape(row.shape).tolist()
    else:
        yield from _sample_elements(block, value_type)


def _sample_elements(elements: Array, value_type: ValueType) -> list[Any]:
    if value_type.element == "sequence":
        return [each.copy() for each in elements.reshape(-1)]
    raw = _raw_elements(elements)
    return list(map(decode, raw)) if value_type.element == "text" else raw
