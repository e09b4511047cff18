"""Casts that refuse to change a value, apart from rounding a float."""

from dataclasses import replace

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.errors import Refused
from h5convert.format.sparse import SparseRows
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node


class _Changed(Exception):
    """A cast would change a value. This holds the first such value, and its position."""

    def __init__(self, position: int, value: object) -> None:
        self.position = position
        self.value = value

    def refusal(self, node: Node, row: int, dtype: str) -> Refused:
        return Refused(
            f"{node.place}: row {row} holds {self.value}, which {np.dtype(dtype).name} cannot hold. "
            "Cast to a wider dtype, or mend the value in the source."
        )


def cast(values: Array, dtype: str, node: Node, box: Box, axis: int) -> Array:
    """Cast the values of a box of a node to `dtype`. If one would change, refuse and name its row along `axis`."""
    if dtype == node.leaf.dtype:
        return values
    try:
        return _each_checked(values, dtype) if values.dtype == object else _checked(values, dtype)
    except _Changed as changed:
        row = box[axis][np.unravel_index(changed.position, values.shape)[axis]] if box else 0
        raise changed.refusal(node, row, dtype) from None


def cast_sparse(block: SparseRows, dtype: str, node: Node, rows: range) -> SparseRows:
    """Cast a block of sparse rows to `dtype`, as `cast` does. `rows` are the node's rows from the block's first on."""
    if dtype == node.leaf.dtype:
        return block
    try:
        return replace(block, values=_checked(block.values, dtype))
    except _Changed as changed:
        row = rows[int(np.searchsorted(block.offsets, changed.position, "right")) - 1]
        raise changed.refusal(node, row, dtype) from None


def _each_checked(arrays: Array, dtype: str) -> Array:
    results = []
    for position, numbers in enumerate(arrays.flat):
        try:
            results.append(_checked(numbers, dtype))
        except _Changed as changed:
            raise _Changed(position, changed.value) from None
    return objects(results).reshape(arrays.shape)


def _checked(numbers: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        drops_imaginary = numbers.dtype.kind == "c" and np.dtype(dtype).kind != "c"  # of which numpy would warn
        result = (numbers.real if drops_imaginary else numbers).astype(dtype)
        wrong = _where_changed(numbers, result)
    if wrong is not None and wrong.any():
        position = int(wrong.argmax())
        raise _Changed(position, numbers.flat[position])
    return result


def _where_changed(before: Array, after: Array) -> Array | None:
    """Return a mask of where a cast lost more than a float's precision, or None if it cannot have."""
    if before.dtype.kind in "mM":  # a finer unit spans fewer years
        return (
            np.asarray((after.astype(before.dtype) != before) & ~np.isnat(before)) if after.dtype.kind in "mM" else None
        )
    if np.can_cast(before.dtype, after.dtype):
        return None
    if before.dtype.kind == "c":
        return _where_complex_changed(before, after)
    if after.dtype.kind in "fc":
        return np.asarray(np.isinf(after) & ~np.isinf(before))
    low, high = _limits(after)
    if before.dtype.kind == "f":
        # `low` and `high + 1` are powers of two, which are exact in any float that is wide enough for them.
        wide = before.astype(np.promote_types(before.dtype, np.float32), copy=False)
        fits = (wide >= float(low)) & (wide < float(high + 1)) & (wide == np.trunc(wide))
        return np.asarray(~fits)
    own_low, own_high = _limits(before)
    return np.asarray(
        (before < before.dtype.type(max(low, own_low))) | (before > before.dtype.type(min(high, own_high)))
    )


def _where_complex_changed(before: Array, after: Array) -> Array | None:
    real = _where_changed(before.real, after.real)
    imaginary = _where_changed(before.imag, after.imag) if after.dtype.kind == "c" else before.imag != 0
    if real is None or imaginary is None:
        return imaginary if real is None else real
    return np.asarray(real | imaginary)


def _limits(integers: Array) -> tuple[int, int]:
    if integers.dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(integers.dtype)
    return limits.min, limits.max
