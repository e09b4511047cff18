"""How a column is to be stored: its codec, its tiles or images, and the sizes of its chunks and shards."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from h5convert.common.words import format_shape, format_size, nearest
from h5convert.errors import Refused
from h5convert.format import images
from h5convert.format.codecs import CODECS, IMAGE_CODECS, UNCOMPRESSED
from h5convert.format.encoding import Encoding, ImageCoding
from h5convert.format.kinds import kind_of
from h5convert.model.catalog import type_name
from h5convert.model.options import Options

_MOST_CHANNELS = 16  # values on the axes before a tile's, if each tile is to hold them all
_COLOURS = (1, 2, 3, 4)
_MOST_TILES = 1 << 22  # of a sample. Their index takes 16 bytes for each


def check_names(options: Options, fields: Collection[str]) -> None:
    for option, by_field in (("--codec", options.codecs), ("--chunk-shape", options.tiles)):
        for name in by_field:
            if name not in fields:
                raise Refused(f"{option} names {name!r}, and there is no such field. {nearest(name, fields)}")


def as_asked(encoding: Encoding, name: str, place: str, options: Options) -> Encoding:
    """With what `--codec FIELD=` and `--chunk-shape` say of this field."""
    codec = options.codecs.get(name)
    if codec and codec.partition(":")[0] in IMAGE_CODECS:
        encoding = replace(encoding, image=_image_coding(encoding, codec, f"{place}: --codec {name}={codec}"))
    elif codec and encoding.codec:
        encoding = replace(encoding, codec=codec)
    if encoding.image and encoding.codec and encoding.codec != codec:  # the files are compressed already
        encoding = replace(encoding, codec=UNCOMPRESSED)
    if name in options.tiles:
        encoding = replace(encoding, tile=_tile(encoding, options.tiles[name], f"{place}: --chunk-shape for {name!r}"))
    return encoding


def with_sizes(encoding: Encoding, options: Options, most_rows: int | None) -> Encoding:
    """With the rows of its chunks and shards. With `most_rows`, neither has room for more."""
    if not kind_of(encoding).is_one_array:
        return encoding
    row_bytes = max(1, math.prod(encoding.fixed_shape) * np.dtype(encoding.dtype).itemsize)
    chunk_size = 0 if encoding.tile else options.chunk_size
    chunk_rows = max(1, min(chunk_size // row_bytes, most_rows or chunk_size))
    chunks = max(1, options.shard_size // row_bytes // chunk_rows)
    if most_rows is not None:
        chunks = min(chunks, max(1, math.ceil(most_rows / chunk_rows)))
    return replace(encoding, chunk_bytes=chunk_rows * row_bytes if chunk_size else 0, shard_rows=chunks * chunk_rows)


def check_storable(encoding: Encoding, place: str) -> None:
    """Refuse values that the chosen format or codec cannot hold."""
    dtype = np.dtype(encoding.dtype)
    if encoding.format == "zarr" and dtype.char in "gG":
        raise Refused(
            f"{place}: Zarr has no long double. Use --format npy, leave it out with --exclude, "
            f"or round it with a cast to :{'float64' if dtype.kind == 'f' else 'complex128'}."
        )
    name = (encoding.codec or UNCOMPRESSED).partition(":")[0]
    most = None if name == UNCOMPRESSED else CODECS[name].most_chunk_bytes
    if most is not None and kind_of(encoding).parts["values"].chunk_bytes > most:
        raise Refused(f"{place}: {name} cannot compress chunks of {format_size(most)} or more. Use --codec zstd.")


def _image_coding(encoding: Encoding, codec: str, asked: str) -> ImageCoding:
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
    return ImageCoding(axes, codec=codec)


def _tile(encoding: Encoding, given: tuple[int, ...], asked: str) -> tuple[int, ...]:
    """A length for every axis. A few channels before the given axes stay together, and more are cut apart."""
    shape = encoding.shape
    if encoding.element != "number" or encoding.image or 0 in shape:
        kind = "an image" if encoding.image else f"{type_name(encoding.element, encoding.dtype)} {format_shape(shape)}"
        raise Refused(f"{asked}: only arrays of numbers can be cut into tiles, and a sample is {kind}. Leave it out.")
    if len(given) > len(shape):
        raise Refused(
            f"{asked} has {len(given)} lengths, and a sample has the shape {format_shape(shape)}. Give one for each of "
            "its last axes. If a sample is the whole dataset, and not one row of it, add --sample segment."
        )
    ends_in_colours = len(shape) > 2 and shape[-1] in _COLOURS and shape[-2] not in _COLOURS
    if ends_in_colours and len(given) == len(shape) - 1 and given[-1] >= _MOST_CHANNELS:
        lengths_meant = ",".join(map(str, (*given, shape[-1])))
        raise Refused(
            f"{asked} gives lengths for the last axes of {format_shape(shape)}, and the very last looks like channels. "
            f"Give a length for that too: {lengths_meant}."
        )
    before = shape[: -len(given)]
    are_channels = None not in before and math.prod(filter(None, before)) <= _MOST_CHANNELS
    lengths = (*((length or 1) if are_channels else 1 for length in before), *given)
    tile = tuple(min(length, size or length) for length, size in zip(lengths, shape, strict=True))
    if math.prod(filter(None, shape)) > _MOST_TILES * math.prod(tile):
        raise Refused(
            f"{asked} cuts a sample into more than {_MOST_TILES:,} tiles. Give larger ones, such as 32,32,32."
        )
    return tile
