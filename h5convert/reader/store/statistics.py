"""Statistics of a field's values as the reader gives them."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.moments import Accumulator
from h5convert.common.words import format_shape
from h5convert.errors import InvalidArgument
from h5convert.format.sparse import SparseRows

Stats = dict[str, Any]
"""`count`, `nan_count`, `min`, `max`, `mean` and `std`: each a number, or a list with one for each index of an axis."""


def stats_of(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int | None, ...],
    axis: int | None,
    blocks: Iterable[Array | SparseRows | list[Any]],
) -> Stats:
    """Of the samples in `blocks`, which have this type and shape."""
    if dtype.kind not in "biuf":
        kind = {"U": "text", "S": "bytes"}.get(dtype.kind, dtype.name)
        raise InvalidArgument(f"statistics need real numbers, and {name!r} is {kind}.")
    width = 1
    if axis is not None:
        axis, width = _axis_and_width(name, shape, axis)

    accumulator = Accumulator(axis, width)
    sparse_rows = 0
    for block in blocks:
        if isinstance(block, SparseRows):
            accumulator.add_sparse(block.values, block.indices)
            sparse_rows += len(block)
        elif isinstance(block, list):
            _add_ragged(accumulator, name, block, axis)
        else:
            accumulator.add(block)
    if sparse_rows:
        accumulator.add_zeros(sparse_rows, shape[0] or 0)
    return accumulator.stats()


def _axis_and_width(name: str, shape: tuple[int | None, ...], axis: int) -> tuple[int, int]:
    width = shape[axis] if -len(shape) <= operator.index(axis) < len(shape) else None
    if width is None:
        raise InvalidArgument(
            f"a sample of {name!r} has the shape {format_shape(shape)}. "
            f"Give an axis of it whose length is fixed, or none, and not {axis}."
        )
    return axis % len(shape), width


def _add_ragged(accumulator: Accumulator, name: str, samples: list[Any], axis: int | None) -> None:
    if axis is None:
        while samples and isinstance(samples[0], list):
            samples = [item for sample in samples for item in sample]
        if samples:
            accumulator.add(np.concatenate(samples, axis=None))
        return
    for sample in samples:
        if isinstance(sample, list):
            raise InvalidArgument(f"a sample of {name!r} is a list of arrays, so its statistics take no axis.")
        accumulator.add(sample[None])
