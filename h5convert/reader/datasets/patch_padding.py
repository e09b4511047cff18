"""Patches of samples that are smaller than the box."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.reader.batching.padding import fill_value
from h5convert.reader.datasets.patch_fields import CutField, CutWindowField, Places
from h5convert.reader.store.fields import Field

Pad = str | Mapping[str, Any]
"""It is "zero" or "edge"; or for each field one of those or a number."""

_EDGE = "edge"


def fills_of(pad: Pad, fields: Mapping[str, Field]) -> dict[str, Any]:
    """For each field that is cut, its number; or None for the values at its edge."""
    if not isinstance(pad, Mapping) and pad not in ("zero", _EDGE):
        raise InvalidArgument(f'pad must be None, "zero", "edge" or like {{"image": -1000, "label": 0}}, not {pad!r}.')
    given = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(fields, pad)
    for name in given.keys() - fields.keys():
        raise InvalidArgument(f"pad names {name!r}, which is no field that is cut. {nearest(str(name), fields)}")
    numbers = {name: each for name, each in given.items() if each not in ("zero", _EDGE)}
    return {
        name: None if given.get(name) == _EDGE else fill_value(numbers, name, field.dtype)
        for name, field in fields.items()
    }


def read_padded(
    field: CutField | CutWindowField,
    places: Places,
    real: Indices,
    box: tuple[int, ...],
    fill: Any,
    allocate: Allocator,
) -> Array | list[Any]:
    """`real` has the lengths of the part of each box that lies in its sample."""
    out: Any = None
    shapes, kinds = np.unique(real, axis=0, return_inverse=True)
    for kind, shape in enumerate(map(tuple, shapes.tolist())):
        members = np.flatnonzero(kinds.reshape(-1) == kind)
        parts = field.read(Places(places.samples[members], places.corners[members]), shape, np.empty)
        if out is None and isinstance(parts, list):  # an axis before those of the box is ragged
            out = [None] * len(real)
        elif out is None:
            assert not isinstance(parts, list)
            out = allocate((len(real), *parts.shape[1 : -len(box)], *box), parts.dtype)
        for member, part in zip(members.tolist(), parts, strict=True):
            if isinstance(out, list):
                out[member] = _padded(part, box, fill)
            else:
                _paste(part, out[member], fill)
    return out  # type: ignore[no-any-return]


def _padded(part: Array | list[Any], box: tuple[int, ...], fill: Any) -> Array | list[Any]:
    if isinstance(part, list):  # the rows of a window
        return [_padded(row, box, fill) for row in part]
    target = np.empty((*part.shape[: -len(box)], *box), part.dtype)
    _paste(part, target, fill)
    return target


def _paste(part: Array, target: Array, fill: Any) -> None:
    """Put it at the start of each axis, and fill the rest."""
    filled = list(map(slice, part.shape))
    target[tuple(filled)] = part
    for axis, length in enumerate(part.shape):
        if length < target.shape[axis]:
            lines = np.moveaxis(target[(*filled[:axis], slice(None), *filled[axis + 1 :])], axis, 0)
            lines[length:] = lines[length - 1] if fill is None else fill
        filled[axis] = slice(None)


def masks_of(real: Indices, box: tuple[int, ...], allocate: Allocator) -> Array:
    """For each patch, true where its box lies in its sample."""
    masks = allocate((len(real), *box), np.dtype(bool))
    masks[...] = True
    for patch, axis in np.argwhere(real < box).tolist():
        np.moveaxis(masks[patch], axis, 0)[real[patch, axis] :] = False
    return masks
