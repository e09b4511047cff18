"""Decides from its shape how a value is drawn, and shrinks it to what a small panel can show."""

import io
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from h5convert.commands.show.words import MOST_LISTED, Described, Names, picture_format
from h5convert.common.memory import Array

MOST_PIXELS = 640  # along a side; a panel has about 250
MOST_POINTS = 2000  # of a line
_MOST_LINES = 16
_MOST_CHANNELS = 4  # RGBA; a longer axis counts slices or frames
_MASK = re.compile(r"mask|label|seg", re.IGNORECASE)
_MOST_CLASSES = 256

Style = Literal["colour", "grey", "heat", "classes", "lines"]


class Panel(NamedTuple):
    """What is drawn for one field of one sample."""

    style: Style
    values: Array  # (height, width), with a last axis of 3 in colour; for lines (points, lines)
    part: str = ""  # which part of the value this is, as an index such as [12, :, :]
    length: int = 0  # of the lines, before they were thinned


class Card(NamedTuple):
    """One sample on the sheet."""

    sample_index: int
    panels: dict[str, Panel]  # by field
    captions: dict[str, str]  # for the fields that are not drawn


def card_of(
    index: int, sample: Mapping[str, Any], described: Mapping[str, Described], names: Mapping[str, Names]
) -> Card:
    card = Card(index, {}, {})
    for field in sorted(sample, key=lambda field: field not in names):  # labels first: a card has little room
        panel = panel_of(sample[field], may_be_classes=field in names or bool(_MASK.search(field)))
        if panel:
            card.panels[field] = panel
        else:
            card.captions[field] = described[field]["summary"]
    return card


def panel_of(value: Any, may_be_classes: bool = False) -> Panel | None:
    """Return how to draw a value, or None if it is better described in words."""
    if picture_format(value):
        return _of_encoded(bytes(value))
    if not isinstance(value, np.ndarray) or value.size <= MOST_LISTED or value.dtype.kind not in "biufc":
        return None
    array = np.abs(value) if value.dtype.kind == "c" else value
    axes = [axis for axis, length in enumerate(array.shape) if length > 1]  # those that are left, by their old numbers
    array = array.squeeze()
    if array.ndim == 1 or _is_signals(array.shape):
        return _of_lines(array)

    index = [":" if length > 1 else "0" for length in value.shape]
    is_volume = False
    while array.ndim > 2 and not _is_colour(array.shape):
        axis = _axis_to_cut(array.shape)
        is_volume = array.shape[axis] > _MOST_CHANNELS
        at = array.shape[axis] // 2 if is_volume else 0
        array = np.moveaxis(array, axis, 0)[at]
        index[axes.pop(axis)] = str(at)
    part = f"[{', '.join(index)}]" if array.size < value.size else ""
    if array.ndim == 3:
        return _of_colour(array, part)
    style = _style_of_plane(array, may_be_classes, is_volume)
    return Panel(style, _thinned(array).astype(np.float64), part)


def _is_signals(shape: tuple[int, ...]) -> bool:
    """Return whether a shape is a few channels over many steps, either way round, rather than a picture."""
    if len(shape) != 2:
        return False
    channels, steps = sorted(shape)
    if channels < MOST_LISTED:
        return steps > MOST_LISTED
    return channels <= _MOST_LINES and steps >= 8 * channels


def _is_colour(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (shape[0] in (3, 4) or shape[2] in (3, 4))


def _axis_to_cut(shape: tuple[int, ...]) -> int:
    """Choose the axis along which to slice an array for display.

    For a volume that is the axis whose length differs from the other two, or else the shortest. With more axes it is
    the first.
    """
    if len(shape) > 3:
        return 0
    if shape[1] == shape[2]:
        return 0
    if shape[0] == shape[1]:
        return 2
    return shape.index(min(shape))


def _style_of_plane(plane: Array, may_be_classes: bool, is_volume: bool) -> Style:
    if plane.dtype.kind == "f":
        return "grey" if is_volume else "heat"
    if may_be_classes and plane.min() >= -1 and plane.max() < _MOST_CLASSES:
        return "classes"
    return "grey"


def _thinned(picture: Array) -> Array:
    """Return every few pixels of a large picture. A long, thin one keeps its short side whole."""
    row_step, column_step = (-(-side // MOST_PIXELS) for side in picture.shape[:2])
    if max(picture.shape[:2]) <= 4 * min(picture.shape[:2]):
        row_step = column_step = max(row_step, column_step)
    return picture[::row_step, ::column_step]


def _of_colour(array: Array, part: str = "") -> Panel:
    if array.shape[2] not in (3, 4):
        array = np.moveaxis(array, 0, 2)
    rgb = _thinned(array)[:, :, :3].astype(np.float64)
    finite = rgb[np.isfinite(rgb)]
    low = finite.min(initial=0)
    high = finite.max(initial=1)
    if array.dtype == np.uint8:
        high = 255
    return Panel("colour", np.nan_to_num((rgb - low) / (high - low), nan=0, posinf=1, neginf=0), part)


def _of_encoded(data: bytes) -> Panel | None:
    from PIL import Image  # matplotlib depends on it

    try:
        picture = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
        picture.thumbnail((MOST_PIXELS, MOST_PIXELS))
        if picture.mode in ("L", "I", "I;16"):
            return Panel("grey", np.asarray(picture, np.float64))
        return _of_colour(np.asarray(picture.convert("RGB")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # then its caption says what it is
        return None


def _of_lines(array: Array) -> Panel:
    lines = array.reshape(len(array), -1)
    if lines.shape[0] < lines.shape[1]:
        lines = lines.T
    length = len(lines)
    if length > MOST_POINTS:
        # The lowest and the highest value of each stretch, so that no spike is lost.
        starts = np.arange(MOST_POINTS // 2) * length // (MOST_POINTS // 2)
        extremes = np.stack([np.fmin.reduceat(lines, starts), np.fmax.reduceat(lines, starts)], axis=1)
        lines = extremes.reshape(-1, lines.shape[1])
    return Panel("lines", lines.astype(np.float64), length=length)
