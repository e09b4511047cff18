"""Decodes the rows of an image column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.format import images
from h5convert.format.base import ByteRanges
from h5convert.format.columns import Encoding
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.decoded import Decoder, UnreadableRow, same_shapes
from h5convert.format.read.locator import Locator
from h5convert.format.read.packed import PackedColumn


class LinkedFiles:
    """Image files that lie in padded rows of the sources. The part `sizes` has their lengths."""

    def __init__(self, rows: Decoder, sizes: ChunkReader) -> None:
        self._rows = rows
        self._sizes = sizes

    def shapes(self, rows: Indices) -> Indices:
        return np.clip(self._sizes.take(rows)[:, 2:].astype(np.int64), 0, self._rows.shapes(rows))

    def take(self, rows: Indices) -> list[Any]:
        files = [np.empty(shape, np.uint8) for shape in self.shapes(rows).tolist()]
        self._rows.fill(rows, np.zeros((len(rows), 1), np.int64), files)
        return [file.tobytes() for file in files]

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        return self._rows.ranges(rows)


class ImageDecoder(Decoder):
    def __init__(
        self,
        encoding: Encoding,
        shard_rows: Sequence[int],
        parts: Mapping[str, ChunkReader],
        files: PackedColumn | LinkedFiles,
    ) -> None:
        assert encoding.image
        self._encoding = encoding
        self._image = encoding.image
        self._outer_axes = len(encoding.undecoded.shape)
        self._sizes = parts["sizes"]
        self._files = files
        self._locator = Locator(encoding.undecoded, shard_rows, parts)

    def shapes(self, rows: Indices) -> Indices:
        if self._encoding.uniform:
            return same_shapes(self._encoding.fixed_shape, len(rows))
        shapes = same_shapes([length or 0 for length in self._encoding.shape], len(rows))
        elements = self._locator.elements(rows)
        shapes[:, : self._outer_axes] = elements.shapes
        has_images = elements.counts > 0
        shards = elements.shards[has_images]
        sizes = self._sizes.take(self._sizes.starts[shards] + elements.firsts[has_images])[:, :2].astype(np.int64)
        self._locator.require("sizes", shards, (sizes > 0).all(axis=1) & (sizes.prod(axis=1) <= images.MOST_PIXELS))
        height = self._outer_axes + self._image.axes.index("h")
        shapes[has_images, height : height + 2] = sizes
        return shapes

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        outer = self._outer_axes
        each_row = zip(rows.tolist(), self._files.take(rows), self.shapes(rows).tolist(), corners.tolist(), strict=True)
        for (row, files, shape, corner), out in zip(each_row, outs, strict=True):
            try:
                if not outer:
                    self._decode(files, tuple(shape), corner, out)
                    continue
                for place in np.ndindex(out.shape[:outer]):
                    file = files[tuple(np.add(place, corner[:outer]))]
                    self._decode(file, tuple(shape[outer:]), corner[outer:], out[place])
            except images.BadImage as error:
                raise UnreadableRow(row, str(error)) from None

    def _decode(self, file: bytes, shape: tuple[int, ...], corner: list[int], out: Array) -> None:
        target = self._image.with_channels_last(out)
        if out.shape == shape and target.flags.c_contiguous:
            images.decode_into(file, target, self._image.bgr)
            return
        axes = self._image.axes
        pixels = np.empty([shape[axes.index(axis)] if axis in axes else 1 for axis in "hwc"], out.dtype)
        images.decode_into(file, pixels, self._image.bgr)
        starts = [corner[axes.index(axis)] if axis in axes else 0 for axis in "hwc"]
        target[...] = pixels[tuple(map(slice, starts, np.add(starts, target.shape)))]

    def ranges(self, rows: Indices) -> Iterator[ByteRanges]:
        return self._files.ranges(rows)
