"""The encoding of a column: all that decides the bytes of its shards, apart from its values. See docs/format.md."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

Element = Literal["number", "text", "bytes", "sequence", "sparse"]
"""What one element of a row is: a number, or a run of values of any length. A sparse row is a single element."""


@dataclass(frozen=True)
class ImageCoding:
    """How the rows of a column are kept as image files. A row is one image, or an array of equally large images."""

    axes: str  # the last axes of a row: "hw", "hwc" or "chw". Empty until the files have been seen
    bgr: bool = False
    codec: str | None = None  # by which we made the files. None if they are the sources' own


@dataclass(frozen=True)
class Encoding:
    """How a column is stored. `kinds.kind_of` gives the class that writes and reads such a column."""

    element: Element
    dtype: str
    shape: tuple[int | None, ...]  # of one row; None where rows differ
    format: str
    codec: str | None = None
    chunk_bytes: int = 0
    shard_rows: int | None = None  # of a column that is one array
    image: ImageCoding | None = None
    tile: tuple[int, ...] | None = None  # a length for each axis of a row
    linked: bool = False  # whether its values stay in the sources

    @cached_property
    def uniform(self) -> bool:
        """Whether all rows are numbers of one shape."""
        return self.element == "number" and None not in self.shape

    @cached_property
    def fixed_shape(self) -> tuple[int, ...]:
        """The axes of `shape` on which all rows agree."""
        return tuple(length for length in self.shape if length is not None)


class Field(NamedTuple):
    """The type of one sample's value. In `shape`, None marks an axis whose length differs between samples.

    Text has the dtype `U`, and bytes have `S`.
    """

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    @property
    def stacked_shape(self) -> tuple[int, ...] | None:
        """The shape, if a batch has this field as one array. None if a batch has it as a list."""
        sizes = tuple(size for size in self.shape if size is not None)
        return None if sizes != self.shape or self.dtype.kind in "US" else sizes


def type_name(element: Element, dtype: str) -> str:
    """Return the name of a type as messages show it, such as "float32" or "sparse int64"."""
    if element in ("text", "bytes"):
        return element
    name = np.dtype(dtype).name
    if element == "sequence":
        return f"variable-length {name}"
    if element == "sparse":
        return f"sparse {name}"
    return name
