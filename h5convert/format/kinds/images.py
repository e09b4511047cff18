"""Rows that are stored as JPEG, PNG or WebP files, and read as pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypedDict

import numpy as np

from h5convert.common.memory import Array, Indices, objects
from h5convert.common.runs import groups
from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.format import images
from h5convert.format.encoding import Encoding, ImageCoding, type_name
from h5convert.format.kinds.base import (
    Block,
    ColumnFiles,
    Kind,
    PartRows,
    Settled,
    ShardSoFar,
    UnreadableRow,
    same_bits,
)
from h5convert.format.kinds.linked import LinkedFiles
from h5convert.format.kinds.ragged import Strings, require_sound
from h5convert.format.shards import ArraySpec, ParallelMap

SIZE = np.dtype("<i4")  # of the part `sizes`
BEST_PSNR = 100.0  # dB, for an image that lost nothing. JSON has no infinity
_COLOURS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


class ImageFacts(TypedDict):
    """What only the images of a shard can tell. The field's type and shape follow from the facts of all shards."""

    heights: list[int]  # the least and the greatest
    widths: list[int]
    channels: list[int]  # each that occurs
    itemsizes: list[int]
    pixels: int
    psnr: float  # the worst, if we encoded them
    uneven_row: int | None  # a row that holds images of several sizes


class Images(Kind):
    """A column of files, stored or linked, and the part `sizes` with the height and the width of each.

    The sources' own files are not read while a conversion is planned. So their encoding describes bytes until the
    shards are written, and `settled` then gives it the type and the shape of the pixels.
    """

    feature = "images"
    holds_files = True

    def __init__(self, encoding: Encoding, files: ColumnFiles | None = None) -> None:
        super().__init__(encoding, files)
        assert encoding.image
        self._coding = encoding.image
        self._outer_axes = len(encoding.shape) - len(self._coding.axes)  # those that count the images of a row
        self._as_files: Kind = (LinkedFiles if encoding.linked else Strings)(self.undecoded, files)

    @staticmethod
    def claims(encoding: Encoding) -> bool:
        return encoding.image is not None

    @cached_property
    def parts(self) -> dict[str, ArraySpec]:
        return self._as_files.parts | ({} if self.encoding.linked else {"sizes": self._part(SIZE, (2,))})

    @property
    def features(self) -> set[str]:
        return {self.feature, *self._as_files.features}

    @property
    def undecoded(self) -> Encoding:
        return replace(
            self.encoding, element="bytes", dtype="|u1", shape=self.encoding.shape[: self._outer_axes], image=None
        )

    @property
    def as_in_sources(self) -> Encoding:
        return self.encoding if self._coding.codec else self.undecoded

    @property
    def decoding(self) -> str:
        return f" {self.encoding.shape[-1]} {self._coding.axes} {self._coding.bgr}"

    def summary(self) -> dict[str, Any]:
        return {"image": self._coding.codec or "original"} | ({} if self._coding.axes else {"dtype": "image"})

    def _with_channels_last(self, pixels: Array) -> Array:
        """Return a view of some images with the axes (..., height, width, channels)."""
        if self._coding.axes == "hw":
            return pixels[..., None]
        return np.moveaxis(pixels, -3, -1) if self._coding.axes == "chw" else pixels

    # Writing

    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        assert isinstance(block, np.ndarray)
        blank = ImageFacts(heights=[], widths=[], channels=[], itemsizes=[], pixels=0, psnr=BEST_PSNR, uneven_row=None)
        facts: ImageFacts = shard.facts.setdefault("images", blank)
        if self._coding.codec and block.dtype == object:
            rows = [self._encoded(row, shard.parallel_map, facts) for row in block]
            block = objects(rows) if None in self.undecoded.shape else np.stack(rows)
        elif self._coding.codec:
            block = self._encoded(block, shard.parallel_map, facts)

        shapes, files = Strings(self.undecoded).shapes_and_elements(block)
        headers = np.array(list(map(images.header_of, files.tolist())), np.int64).reshape(-1, 4)
        _note_headers(facts, headers)
        owners = np.arange(len(block)).repeat(shapes.prod(axis=1))
        is_uneven = (owners[1:] == owners[:-1]) & (headers[1:, :2] != headers[:-1, :2]).any(axis=1)
        if is_uneven.any():
            facts["uneven_row"] = shard.rows + int(owners[is_uneven.argmax()])

        if self.encoding.linked:
            yield "sizes", np.column_stack([headers[:, :2], list(map(len, files))])
        else:
            yield "sizes", headers[:, :2]
            yield from self._as_files.pack(block, shard)

    def _encoded(self, pixels: Array, parallel_map: ParallelMap, facts: ImageFacts) -> Array:
        """Encode images, and return an array of files with the axes that come before those of an image."""
        codec = str(self._coding.codec)

        def encode(picture: Array) -> tuple[bytes, float]:
            file = images.encode(picture, codec)
            return file, BEST_PSNR if codec == "png" else _psnr(picture, images.decode(file))

        pixels = self._with_channels_last(pixels)
        results = parallel_map(encode, [pixels[place] for place in np.ndindex(pixels.shape[:-3])])
        facts["psnr"] = min([facts["psnr"], *(psnr for _, psnr in results)])
        return objects([file for file, _ in results]).reshape(pixels.shape[:-3])

    def settled(self, name: str, shards: Sequence[tuple[int, Any]], place_of: Callable[[int], str]) -> Settled:
        facts: list[ImageFacts] = [each["images"] for _, each in shards]
        pixels = sum(each["pixels"] for each in facts)
        colours = sorted({count for each in facts for count in each["channels"]}) or [1]
        if self._coding.codec:
            psnr = None if self._coding.codec == "png" else min(each["psnr"] for each in facts)
            return Settled(self.encoding, pixels * colours[-1], psnr)

        itemsizes: set[int] = set()
        for first, each in zip(accumulate((rows for rows, _ in shards), initial=0), facts, strict=False):
            itemsizes.update(each["itemsizes"])
            if len(itemsizes) > 1:
                raise Refused(
                    f"{place_of(first)}: the field {name!r} has images of 8 bits and of 16, whose values do not mean "
                    "the same. Convert them apart, or keep the files with :bytes."
                )
            if each["uneven_row"] is not None:
                raise Refused(
                    f"{place_of(first + each['uneven_row'])}: one sample of {name!r} holds images of several sizes, so "
                    "it is no array. Make each image a sample or a field of its own, or keep the files with :bytes."
                )
        channels = (3 if colours[-1] >= 3 else 1) + any(count % 2 == 0 for count in colours)
        heights = {size for each in facts for size in each["heights"]}
        widths = {size for each in facts for size in each["widths"]}
        sides = [min(sizes) if len(sizes) == 1 else None for sizes in (heights, widths)]
        encoding = replace(
            self.encoding,
            element="number",
            dtype=np.dtype(f"u{max(itemsizes, default=1)}").str,
            shape=(*self.encoding.shape, *sides, *([channels] if channels > 1 else [])),
            image=replace(self._coding, axes="hwc" if channels > 1 else "hw"),
        )
        listed = " and ".join(_COLOURS[count] for count in colours)
        mixed = f"the images of {name!r} are {listed}; all read as {_COLOURS[channels]}"
        return Settled(encoding, pixels * channels, notes=[mixed] if len(colours) > 1 else [])

    def as_read(self, row: Array) -> Array:
        if self._coding.codec in (None, "png"):
            return row
        result = np.array(row)
        pictures = self._with_channels_last(result)
        for place in np.ndindex(pictures.shape[:-3]):
            file = images.encode(pictures[place], str(self._coding.codec))
            pictures[place] = images.decode(file).reshape(pictures.shape[-3:])
        return result

    def stats_axis(self, axis: int | None, asked: str) -> int | None:
        # Until the files have shown their shape there is nothing to check. The writer asks again then.
        return super().stats_axis(axis, asked) if self._coding.axes else axis

    def from_source(self, value: Any) -> Any:
        return value if self._coding.codec else images.decode_all(value, self._coding.bgr)

    # Reading

    def shapes(self, rows: Indices) -> Indices:
        if self.encoding.uniform:
            return super().shapes(rows)
        sizes = self.arrays["sizes"]
        shapes = np.tile(np.array([length or 0 for length in self.encoding.shape], np.int64), (len(rows), 1))
        firsts, has_images = rows, np.ones(len(rows), bool)
        if self._outer_axes:
            assert isinstance(self._as_files, Strings)
            files = self._as_files.elements(rows)
            shapes[:, : self._outer_axes] = files.shapes
            has_images = files.counts > 0
            firsts = (sizes.starts[files.shards] + files.firsts)[has_images]
        sides = sizes.take(firsts)[:, :2].astype(np.int64)
        require_sound(
            sizes, sizes.shard_of(firsts), (sides > 0).all(axis=1) & (sides.prod(axis=1) <= images.MOST_PIXELS)
        )
        height = self._outer_axes + self._coding.axes.index("h")
        shapes[has_images, height : height + 2] = sides
        return shapes

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        distinct, places = np.unique(rows, return_inverse=True)
        files, shapes = self._as_files.take(distinct), self.shapes(distinct).tolist()
        for number, members in groups(places):
            try:
                if len(members) == 1:
                    self._fill_one(files[number], shapes[number], corners[members[0]].tolist(), outs[members[0]])
                    continue
                whole = np.empty(shapes[number], self.dtype)  # so that a row is decoded once, however many want it
                self._fill_one(files[number], shapes[number], [0] * whole.ndim, whole)
                for member in members.tolist():
                    outs[member][...] = whole[tuple(map(slice, corners[member], corners[member] + outs[member].shape))]
            except images.BadImage as error:
                raise UnreadableRow(distinct.item(number), str(error)) from None

    def _fill_one(self, files: Any, shape: list[int], corner: list[int], out: Array) -> None:
        """Fill `out` with a box of a row, which is one file or an array of them."""
        outer = self._outer_axes
        if not outer:
            self._decode(files, tuple(shape), corner, out)
            return
        for place in np.ndindex(out.shape[:outer]):
            file = files[tuple(np.add(place, corner[:outer]))]
            self._decode(file, tuple(shape[outer:]), corner[outer:], out[place])

    def _decode(self, file: bytes, shape: tuple[int, ...], corner: list[int], out: Array) -> None:
        """Fill `out` with the box at a corner of an image that has this shape."""
        axes, bgr = self._coding.axes, self._coding.bgr
        target = self._with_channels_last(out)
        if out.shape == shape and target.flags.c_contiguous:
            images.decode_into(file, target, bgr)
            return
        pixels = np.empty([shape[axes.index(axis)] if axis in axes else 1 for axis in "hwc"], out.dtype)
        images.decode_into(file, pixels, bgr)
        starts = [corner[axes.index(axis)] if axis in axes else 0 for axis in "hwc"]
        target[...] = pixels[tuple(map(slice, starts, np.add(starts, target.shape)))]

    def prefetch(self, rows: Indices) -> None:
        if not self.encoding.uniform:
            self.shapes(rows)  # so that reading finds the sizes in the cache too
        self._as_files.prefetch(rows)

    def holds(self, rows: Indices, block: Block) -> bool:
        assert isinstance(block, np.ndarray)
        try:
            return all(
                same_bits(self.read(row, row + 1)[0], self.as_read(each))
                for row, each in zip(rows.tolist(), block, strict=True)
            )
        except UnreadableRow:
            return False


def _note_headers(facts: ImageFacts, headers: Indices) -> None:
    heights, widths, channels, itemsizes = headers.T
    if len(headers):
        facts["heights"] = [int(pick([*facts["heights"], pick(heights)])) for pick in (min, max)]
        facts["widths"] = [int(pick([*facts["widths"], pick(widths)])) for pick in (min, max)]
    facts["channels"] = sorted({*facts["channels"], *channels.tolist()})
    facts["itemsizes"] = sorted({*facts["itemsizes"], *itemsizes.tolist()})
    facts["pixels"] += int(heights @ widths)


def _psnr(original: Array, decoded: Array) -> float:
    errors = np.subtract(original.reshape(decoded.shape), decoded, dtype=np.int32)
    mean_square = float(np.square(errors, out=errors).mean())
    return min(BEST_PSNR, round(10 * math.log10(255**2 / mean_square), 2)) if mean_square else BEST_PSNR


def as_images(encoding: Encoding, codec: str, asked: str) -> Encoding:
    """Return an encoding that stores rows of pixels as PNG or JPEG files. `asked` begins a refusal."""
    if encoding.image:
        raise Refused(f"{asked}: its values are image files, which are kept as they are. Leave that --codec out.")
    dtypes, channels = (("uint8", "uint16"), (1, 2, 3, 4)) if codec == "png" else (("uint8",), (1, 3))
    shape = encoding.shape
    kind = type_name(encoding.element, encoding.dtype)
    if kind not in dtypes or len(shape) < 2:
        raise Refused(
            f"{asked} takes pixels of {' or '.join(dtypes)} on two axes or more, and a sample is {kind} "
            f"{format_shape(shape)}. Cast it if its values fit, or use Zarr's zstd or blosc-lz4."
        )
    axes = "hw"
    if len(shape) > 2 and shape[-1] in (1, 2, 3, 4):
        axes = "hwc"
    elif len(shape) > 2 and shape[-3] in channels:
        axes = "chw"
    lengths = dict(zip(axes, shape[-len(axes) :], strict=True))
    if lengths.get("c", 1) not in channels:
        raise Refused(f"{asked}: JPEG has 1 or 3 channels, and a sample is {format_shape(shape)}. Use png.")
    if 0 in shape or not images.can_be(lengths["h"] or 1, lengths["w"] or 1):
        raise Refused(f"{asked}: no image can be {format_shape(shape)}. Use Zarr, with --chunk-shape if it is large.")
    return replace(encoding, image=ImageCoding(axes, codec=codec))
