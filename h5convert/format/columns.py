"""Dense, ragged, text and sparse values as plain arrays. docs/format.md specifies the encoding."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.format import images
from h5convert.format.base import ArraySpec
from h5convert.format.sparse import index_dtype
from h5convert.format.tiles import grid_of

Element = Literal["number", "text", "bytes", "sequence", "sparse"]
"""What one element of a row is: a number, or a run of values of any length. A sparse row is a single element."""

INDEX = np.dtype("<i8")  # of the parts `offsets` and `index`
SIZE = np.dtype("<i4")  # of the part `sizes`: each image's height and width, and if it is linked its bytes


class ImageCoding(NamedTuple):
    """How a column's rows are kept as image files. A row is one image, or an array of them that are equally large."""

    axes: str  # the last ones of a row: "hw", "hwc" or "chw". Empty while the rows are the files themselves
    bgr: bool = False
    codec: str | None = None  # by which we made the files. None if they are the sources' own

    def with_channels_last(self, pixels: Array) -> Array:
        """A view of some images as (..., height, width, channels)."""
        if self.axes == "hw":
            return pixels[..., None]
        return np.moveaxis(pixels, -3, -1) if self.axes == "chw" else pixels

    def as_read(self, pixels: Array) -> Array:
        """What a reader gets of a row that we encode."""
        if self.codec in (None, "png"):
            return pixels
        result = np.array(pixels)
        pictures = self.with_channels_last(result)
        for place in np.ndindex(pictures.shape[:-3]):
            pictures[place] = images.decode(images.encode(pictures[place], str(self.codec))).reshape(
                pictures.shape[-3:]
            )
        return result


@dataclass(frozen=True)
class Encoding:
    """Everything but the values that decides the bytes of a column's shards."""

    element: Element
    dtype: str
    shape: tuple[int | None, ...]  # of one row; None where rows differ
    format: str
    codec: str | None
    chunk_bytes: int
    shard_rows: int | None  # of a column that is one array
    image: ImageCoding | None = None
    tile: tuple[int, ...] | None = None  # a length for each axis of a row
    linked: bool = False  # whether its values stay in the sources

    @cached_property
    def uniform(self) -> bool:
        """Whether the rows are numbers of one shape."""
        return self.element == "number" and None not in self.shape

    @cached_property
    def dense(self) -> bool:
        """Whether they are also stored as they are."""
        return self.is_one_array and not self.tile

    @cached_property
    def is_one_array(self) -> bool:
        """Whether its shards have a single part, and together make an array."""
        return self.uniform and not self.image and not self.linked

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
    def undecoded(self) -> "Encoding":
        """Of an image column seen as the bytes of its files. Any other is itself."""
        if not self.image:
            return self
        shape = self.shape[: len(self.shape) - len(self.image.axes)]
        return replace(self, element="bytes", dtype="|u1", shape=shape, image=None)

    @cached_property
    def as_numbers(self) -> "Encoding":
        """Of a linked column's rows as they lie in the sources, where an image file is a padded row of bytes."""
        if self.image or self.element == "bytes":
            return replace(self, element="number", dtype="|u1", shape=(None,), image=None)
        return self

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        """The plain arrays that one shard consists of."""
        dtype = np.dtype(self.dtype)
        if self.linked:
            return {"sizes": self._spec(SIZE, (3,))} if self.image or self.element == "bytes" else {}
        if self.image:
            return self.undecoded.parts | {"sizes": self._spec(SIZE, (2,))}
        if self.tile and self.uniform:
            tiles = (self.shard_rows or 0) * math.prod(grid_of(self.fixed_shape, self.tile))
            return {"values": ArraySpec(self.format, self.codec, dtype, self.tile, 1, tiles)}
        if self.tile:
            values = ArraySpec(self.format, self.codec, dtype, self.tile, 1, None)
            return {"values": values, "index": self._spec(INDEX, (1 + len(self.shape),))}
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
