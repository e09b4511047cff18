"""Turns blocks of rows into what each part of one shard appends."""

import math
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.format import images, tiles
from h5convert.format.base import ParallelMap, in_turn
from h5convert.format.columns import Encoding, ImageCoding, flatten, objects
from h5convert.format.sparse import SparseRows

BEST_PSNR = 100.0  # dB, for an image that lost nothing. JSON has no infinity

Parts = Iterator[tuple[str, Array]]
"""Pairs of a part's name and the next rows of that part."""


class ImageFacts(TypedDict):
    """What only the images of a shard can tell. The field's type and shape follow from those of all its shards."""

    heights: list[int]  # the least and the greatest
    widths: list[int]
    channels: list[int]  # each that occurs
    itemsizes: list[int]
    pixels: int
    psnr: float  # the worst, if we encoded them
    uneven_row: int | None  # one that holds images of several sizes


class Packer:
    """For one shard."""

    def __init__(self, encoding: Encoding, parallel_map: ParallelMap = in_turn) -> None:
        self._encoding = encoding
        self._parallel_map = parallel_map
        self._rows = 0  # so far in this shard
        self._elements = 0
        self._values = 0
        self._has_offsets = False
        self._headers: list[Indices] = []
        self._psnr = BEST_PSNR
        self._uneven_row: int | None = None

    def pack(self, block: Array | SparseRows) -> Parts:
        """Rows that differ in shape may come as a one-dimensional object array, which has an array for each."""
        encoding = self._encoding
        if isinstance(block, SparseRows):
            yield "offsets", self._offsets(np.diff(block.offsets))
            yield "indices", block.indices
            yield "values", block.values
        elif encoding.sparse:
            raise TypeError("a sparse column is written from SparseRows")
        elif encoding.dense:
            yield "values", block
        elif encoding.tile:
            yield from self._pack_tiles(block, encoding.tile)
        elif len(block) and encoding.image:
            yield from self._pack_images(block, encoding.image)
        elif len(block):
            yield from self._pack_elements(block, encoding)
        self._rows += len(block)

    def image_facts(self) -> ImageFacts:
        heights, widths, channels, itemsizes = np.concatenate([np.empty((0, 4), np.int64), *self._headers]).T
        return ImageFacts(
            heights=_least_and_greatest(heights),
            widths=_least_and_greatest(widths),
            channels=np.unique(channels).tolist(),
            itemsizes=np.unique(itemsizes).tolist(),
            pixels=int(heights @ widths),
            psnr=self._psnr,
            uneven_row=self._uneven_row,
        )

    def _pack_elements(self, block: Array, encoding: Encoding) -> Parts:
        shapes, elements = _shapes_and_elements(block, encoding)
        if None in encoding.shape:
            yield "index", self._index(shapes, shapes.prod(axis=1))
        if encoding.element == "number":
            yield "values", elements
            return
        values, lengths = flatten(elements, np.dtype(encoding.dtype))
        yield "offsets", self._offsets(lengths)
        yield "values", values

    def _pack_tiles(self, block: Array, tile: tuple[int, ...]) -> Parts:
        if not self._encoding.uniform:
            shapes = np.array([row.shape for row in block], np.int64).reshape(-1, len(tile))
            yield "index", self._index(shapes, (-(-shapes // tile)).prod(axis=1))
        if block.dtype != object:  # all rows at once, as an array whose tiles are one row thick
            yield from (("values", some[:, 0]) for some in tiles.cut(block, (1, *tile)))
            return
        for row in block:
            for _, values in tiles.in_slabs(row, tile, np.dtype(self._encoding.dtype).itemsize):
                yield from (("values", some) for some in tiles.cut(values, tile))
                del values  # so that its memory serves the next

    def _pack_images(self, block: Array, image: ImageCoding) -> Parts:
        undecoded = self._encoding.undecoded
        if image.codec:
            rows = (
                [self._encoded(row, image) for row in block] if block.dtype == object else self._encoded(block, image)
            )
            block = rows if isinstance(rows, np.ndarray) else _stacked(rows, undecoded)
        shapes, files = _shapes_and_elements(block, undecoded)
        headers = np.array(list(map(images.header_of, files.tolist())), np.int64).reshape(-1, 4)
        self._headers.append(headers)
        owners = np.arange(len(block)).repeat(shapes.prod(axis=1))
        uneven = (owners[1:] == owners[:-1]) & (headers[1:, :2] != headers[:-1, :2]).any(axis=1)
        if uneven.any():
            self._uneven_row = self._rows + int(owners[uneven.argmax()])
        if self._encoding.linked:
            yield "sizes", np.column_stack([headers[:, :2], list(map(len, files))])
            return
        yield "sizes", headers[:, :2]
        yield from self._pack_elements(block, undecoded)

    def _encoded(self, pixels: Array, image: ImageCoding) -> Array:
        """An array of files, with the axes that come before those of an image."""

        def encode(picture: Array) -> tuple[bytes, float]:
            file = images.encode(picture, str(image.codec))
            return file, BEST_PSNR if image.codec == "png" else _psnr(picture, images.decode(file))

        pixels = image.with_channels_last(pixels)
        shape = pixels.shape[:-3]
        results = self._parallel_map(encode, [pixels[place] for place in np.ndindex(shape)])
        self._psnr = min([self._psnr, *(psnr for _, psnr in results)])
        return objects([file for file, _ in results]).reshape(shape)

    def _index(self, shapes: Indices, counts: Indices) -> Indices:
        """For each row its first element or tile, and then its shape."""
        bounds = self._elements + offsets_of(counts)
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


def _shapes_and_elements(block: Array, encoding: Encoding) -> tuple[Indices, Array]:
    """The shape of each row of a block, and all their elements end to end."""
    if block.ndim > 1 or not encoding.shape:
        return np.broadcast_to(np.array(block.shape[1:], np.int64), (len(block), block.ndim - 1)), block.reshape(-1)
    rows = block.tolist()
    return np.array([row.shape for row in rows], np.int64), np.concatenate(rows, axis=None)


def _stacked(rows: list[Array], encoding: Encoding) -> Array:
    return objects(rows) if None in encoding.shape else np.stack(rows)


def _least_and_greatest(numbers: Indices) -> list[int]:
    return [int(numbers.min()), int(numbers.max())] if len(numbers) else []


def _psnr(original: Array, decoded: Array) -> float:
    errors = np.subtract(original.reshape(decoded.shape), decoded, dtype=np.int32)
    mean_square = float(np.square(errors, out=errors).mean())
    return min(BEST_PSNR, round(10 * math.log10(255**2 / mean_square), 2)) if mean_square else BEST_PSNR
