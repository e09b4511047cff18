"""JPEG, PNG and WebP files: what their headers say, and their pixels. The libraries are the extra `images`.

simplejpeg takes the usual JPEGs, since it decodes into a buffer without the GIL and notices a cut file. imagecodecs
does the same for PNG and WebP, and keeps all 16 bits. Pillow reads their headers, and the JPEGs that are unusual.
"""

import functools
import io
import logging
import re
import struct
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import Refused

MOST_PIXELS = 1 << 27  # in one image. A header of a few bytes can claim gigabytes
_LONGEST_JPEG_SIDE = 65_500
SIGNATURE_BYTES = 12
_SIGNATURES = re.compile(rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)", re.DOTALL)
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "WebP": b""}
_RIFF = struct.Struct("<4xI")  # the size of all that follows it
_CHUNK = struct.Struct("<4sI")  # of a WebP file: its kind and its size
_WEBP_END = bytes(8)  # longer than what an encoder writes behind the last pixel
_PNG_DEPTH_AT = 24
# JFIF's segment, tables of quantisation, and the frame's size and channels: how libjpeg begins a file.
_PLAIN_JPEG_START = re.compile(
    rb"\xff\xd8\xff\xe0\0\x10.{14}(\xff\xdb\0C.{65})+\xff[\xc0\xc2]\0(\x0b\x08.{8}|\x11\x08.{14})", re.DOTALL
)
_UNUSUAL_JPEG_FRAME = re.compile(rb"\xff([\xc1\xc2]\0.[^\x08]|[\xc3\xc5-\xc7\xc9-\xcf])", re.DOTALL)  # as of 12 bits
_JPEG_DAMAGE = re.compile("premature|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)  # in libjpeg's words
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error)

# libpng remarks on each interlaced file and odd profile. What imagecodecs logs for other callers stays.
logging.getLogger("imagecodecs").addFilter(lambda record: record.pathname != __file__)


class BadImage(ValueError):
    """An image file that cannot be decoded. The message is a predicate, such as "is cut short", for a row's number."""


class Header(NamedTuple):
    """The size and the depth of an image, as its file declares them."""

    height: int
    width: int
    channels: int  # grey, grey and alpha, RGB or RGBA. Palettes and CMYK count as what they show
    itemsize: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.itemsize}")


_latest: tuple[bytes, Header | None] = (b"", None)  # the start of a JPEG file, and what it says


def format_of(data: bytes) -> str | None:
    """Return "JPEG", "PNG" or "WebP" by the first bytes of a file, or None."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def without_padding(data: bytes) -> bytes:
    """Return an image file without the zeros that pad it. Raises BadImage unless the file is whole."""
    format = format_of(data)
    if format is None:
        start = f"begins with {data[:8]!r}" if data.strip(b"\0") else "is empty"
        raise BadImage(f"is no JPEG, PNG or WebP file: it {start}")
    if format == "WebP":  # which may itself end in zeros
        size = _RIFF.size + _RIFF.unpack_from(data)[0]
        if len(data) < size:
            raise BadImage(f"is cut short: it has {len(data):,} of {size:,} bytes")
        data = data[:size]
        if data.endswith(_WEBP_END) and _is_filled_up(data):
            raise BadImage("is cut short: it ends in zeros that are no part of it")
    else:
        data = data.rstrip(b"\0")
    header_of(data)
    is_unusual = format == "JPEG" and not _PLAIN_JPEG_START.match(data) and _UNUSUAL_JPEG_FRAME.search(data)
    if is_unusual or not data.endswith(_ENDINGS[format]):  # cameras append notes, so only decoding can tell
        decode(data)
    return data


def _is_filled_up(webp: bytes) -> bool:
    """Return whether a WebP file was cut short and then filled up with zeros.

    A whole file may end in zeros too, but then it needs them: changing them changes the pixels.
    """
    at, kind = SIGNATURE_BYTES, b""
    while at + _CHUNK.size <= len(webp):
        kind, size = _CHUNK.unpack_from(webp, at)
        at += _CHUNK.size + size + size % 2
    if kind not in (b"VP8 ", b"VP8L"):
        return not kind.strip(b"\0")
    pixels = decode(webp)
    try:
        return np.array_equal(pixels, decode(webp.removesuffix(_WEBP_END) + b"\x5a" * len(_WEBP_END)))
    except BadImage:
        return False


def header_of(data: bytes) -> Header:
    """Read the size and the depth of an image from its file. Raises BadImage."""
    header = _header_of_usual_jpeg(data)
    if header is None:
        image = _opened(data)
        has_colour = image.mode not in ("1", "L", "LA", "I", "I;16")
        channels = (3 if has_colour else 1) + image.has_transparency_data
        is_deep = image.format == "PNG" and data[_PNG_DEPTH_AT] == 16
        if is_deep and data[_PNG_DEPTH_AT + 1] == 4:  # grey and alpha, which Pillow calls RGBA at this depth
            channels = 2
        header = Header(image.height, image.width, channels, 2 if is_deep else 1)
    if header.height * header.width > MOST_PIXELS:
        raise BadImage(f"claims {header.height:,} x {header.width:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    return header


def _header_of_usual_jpeg(data: bytes) -> Header | None:
    """Return the header of a JPEG that simplejpeg can decode, or None. Frames of one camera are parsed only once."""
    global _latest
    start, header = _latest
    if header and data.startswith(start):
        return header
    try:
        height, width, colours, _ = _library("simplejpeg").decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if colours in ("CMYK", "YCCK"):
        return None
    header = Header(height, width, 1 if colours == "Gray" else 3, 1)
    if plain := _PLAIN_JPEG_START.match(data):
        _latest = (plain[0], header)
    return header


def decode(data: bytes, bgr: bool = False) -> Array:
    """Decode an image to (height, width), or with its channels last. Raises BadImage."""
    header = header_of(data)
    pixels = np.empty(header[:3], header.dtype)
    decode_into(data, pixels, bgr)
    return pixels[..., 0] if header.channels == 1 else pixels


def decode_all(files: Any, bgr: bool) -> Any:
    """Decode one image file, or nested lists of them. Images of one size are stacked."""
    if isinstance(files, bytes):
        return decode(files, bgr)
    each = [decode_all(file, bgr) for file in files]
    return np.stack(each) if len({np.shape(pixels) for pixels in each}) == 1 else each


def decode_into(data: bytes, out: Array, bgr: bool = False) -> None:
    """Decode an image into a contiguous (height, width, channels) array, which may have more channels than
    the image.
    """
    header = header_of(data)
    if header[:2] != out.shape[:2] or header.channels > out.shape[2] or header.itemsize != out.itemsize:
        raise BadImage(f"has {header.height} x {header.width} x {header.channels} values, and should have {out.shape}")
    format = format_of(data)
    if format == "JPEG" and _decode_usual_jpeg(data, out, bgr):
        return
    is_in_place = header.channels == out.shape[2] and format != "JPEG" and not bgr
    pixels = out if is_in_place else np.empty(header[:3], out.dtype)
    jpeg = _opened(data) if format == "JPEG" else None
    try:
        if jpeg:
            pixels = np.asarray(jpeg.convert("L" if header.channels == 1 else "RGB")).reshape(pixels.shape)
        elif format == "PNG":
            _library("imagecodecs").png_decode(data, out=pixels[..., 0] if header.channels == 1 else pixels)
        else:
            _library("imagecodecs").webp_decode(data, index=0, hasalpha=header.channels == 4, out=pixels)
    except (*_PILLOW_ERRORS, RuntimeError) as error:
        raise BadImage(f"is cut short or damaged ({error})") from None
    if not is_in_place:
        _widen(pixels, out, bgr)


def _decode_usual_jpeg(data: bytes, out: Array, bgr: bool) -> bool:
    """Decode a JPEG with simplejpeg. Return False to leave it to Pillow, which forgives the stray bytes of webcams."""
    colours = {1: "GRAY", 3: "BGR" if bgr else "RGB"}.get(out.shape[2])
    if colours is None or _header_of_usual_jpeg(data) is None:
        return False
    try:
        _library("simplejpeg").decode_jpeg(data, colours, buffer=out)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise BadImage(f"is cut short or damaged ({error})") from None
        return False
    return True


def _widen(pixels: Array, out: Array, bgr: bool) -> None:
    """Copy pixels into an array with more channels. Grey goes into each colour, and a missing alpha is opaque."""
    colours = pixels[..., :1] if pixels.shape[2] < 3 else pixels[..., :3]
    out[..., : 1 if out.shape[2] < 3 else 3] = colours[..., ::-1] if bgr else colours
    if out.shape[2] % 2 == 0:
        out[..., -1] = pixels[..., -1] if pixels.shape[2] % 2 == 0 else np.iinfo(out.dtype).max


def can_be(height: int, width: int) -> bool:
    """Return whether an image of this size can be written and read."""
    return 0 < height * width <= MOST_PIXELS and max(height, width) <= _LONGEST_JPEG_SIDE


def encode(pixels: Array, codec: str) -> bytes:
    """Encode a (height, width, channels) array as an image file, by the codec `png` or `jpeg:QUALITY`."""
    name, _, quality = codec.partition(":")
    height, width, _ = pixels.shape
    if not can_be(height, width):
        raise Refused(
            f"a field with --codec {name} has a sample of {height:,} x {width:,} pixels, which no image can be. "
            "Use Zarr's zstd or blosc-lz4 for it."
        )
    pixels = np.ascontiguousarray(pixels)
    if name == "png":
        return bytes(_library("imagecodecs").png_encode(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    colours, sampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "444")
    return bytes(_library("simplejpeg").encode_jpeg(pixels, int(quality), colours, sampling, fastdct=False))


def _opened(data: bytes) -> Any:
    """Open an image with Pillow's plugin for its format.

    `Image.open` would apply Pillow's size limit in place of ours.
    """
    name = {"JPEG": "Jpeg", "PNG": "Png", "WebP": "WebP"}.get(format_of(data) or "")
    if name is None:
        raise BadImage("is no JPEG, PNG or WebP file")
    opener = getattr(_library(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    try:
        return opener(io.BytesIO(data))
    except _PILLOW_ERRORS as error:
        raise BadImage(f"is cut short, damaged or of a rare kind ({error})") from None


@functools.cache
def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = "Pillow" if name.startswith("PIL") else name
        raise Refused(f"images need {package}, which is not installed. Run: pip install 'h5convert[images]'") from None
