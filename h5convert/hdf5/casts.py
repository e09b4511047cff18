"""Casts that refuse to change a value, apart from rounding a float."""

import warnings
from typing import Any

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import Refused
from h5convert.format.columns import objects
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node


def cast(values: Array, dtype: str, node: Node, box: Box, axis: int) -> Array:
    """`values`, which are this box of a node, as `dtype`. A refusal names the row along `axis`."""
    if dtype == node.leaf.dtype:
        return values
    target = np.dtype(dtype)

    def checked(numbers: Array, position: int | None = None) -> Array:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = numbers.astype(target)
            wrong = _changed(numbers, result)
        if wrong is None or not wrong.any():
            return result
        at = int(wrong.argmax())
        row = box[axis][np.unravel_index(at if position is None else position, values.shape)[axis]] if box else 0
        raise Refused(
            f"{node.place}: row {row} holds {numbers.flat[at]}, which {target.name} cannot hold. "
            "Cast to a wider dtype, or mend the value in the source."
        )

    if node.leaf.element == "number":
        return checked(values)
    return objects([checked(item, at) for at, item in enumerate(values.flat)]).reshape(values.shape)


def _changed(before: Array, after: Array) -> Any:
    """Where a cast lost more than a float's precision; None if it cannot have."""
    if np.can_cast(before.dtype, after.dtype) or before.dtype.kind in "mM":
        return None
    if before.dtype.kind == "c":
        lost = before.imag != 0 if after.dtype.kind != "c" else _changed(before.imag, after.imag)
        real = _changed(before.real, after.real)
        return lost if real is None else lost | real
    if after.dtype.kind in "fc":
        return np.isinf(after) & ~np.isinf(before)
    low, high = (0, 1) if after.dtype.kind == "b" else (np.iinfo(after.dtype).min, np.iinfo(after.dtype).max)
    if before.dtype.kind == "f":  # the powers of two are exact in any float that is wide enough for them
        wide = before.astype(np.promote_types(before.dtype, np.float32), copy=False)
        return ~((wide >= float(low)) & (wide < float(high + 1)) & (wide == np.trunc(wide)))
    own = np.iinfo(before.dtype)
    return (before < before.dtype.type(max(low, own.min))) | (before > before.dtype.type(min(high, own.max)))
