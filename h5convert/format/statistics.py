"""Statistics of a field, from blocks of its values as a reader gives them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Array
from h5convert.common.statistics import Accumulator, Quantiles, bands_of
from h5convert.common.words import format_shape
from h5convert.errors import InvalidArgument
from h5convert.format.encoding import Field
from h5convert.format.kinds.base import Values
from h5convert.format.sparse import SparseRows

Stats = dict[str, Any]
"""`count`, `nan_count`, `min`, `max`, `mean` and `std`: each a number, or a list with one for each index of an axis."""


def stats_of(
    name: str,
    field: Field,
    axis: int | None,
    blocks: Callable[[], Iterable[Values | SparseRows]],
    quantiles: ArrayLike | None = None,
) -> Stats:
    """Compute the statistics of the samples that `blocks` yields. For quantiles, `blocks` is called several times."""
    if field.dtype.kind not in "biuf":
        kind = {"U": "text", "S": "bytes"}.get(field.dtype.kind, field.dtype.name)
        raise InvalidArgument(f"statistics need real numbers, and {name!r} is {kind}.")
    width = 1
    if axis is not None:
        axis, width = _axis_and_width(name, field.shape, axis)
    moments = Accumulator(axis, width)
    if quantiles is None:
        add_blocks([moments], blocks(), axis, name)
        return moments.stats()

    shares = _checked(quantiles)
    found = np.empty((len(shares), width))
    waiting = [moments]
    for band in bands_of(width, len(shares)):
        search = Quantiles(shares, field.dtype, axis, band)
        while not search.is_done:
            add_blocks([*waiting, search], blocks(), axis, name)
            search.end_pass()
            waiting = []
        found[:, band] = search.result()
    return moments.stats() | {"quantiles": (found[:, 0] if axis is None else found).tolist()}


def add_blocks(
    takers: Sequence[Accumulator | Quantiles], blocks: Iterable[Values | SparseRows], axis: int | None, name: str
) -> None:
    """Give all values of a field to each of `takers`, in one pass."""
    sparse_rows = columns = 0
    for block in blocks:
        if isinstance(block, SparseRows):
            sparse_rows, columns = sparse_rows + len(block), block.columns
            for taker in takers:
                taker.add_sparse(block.values, block.indices)
        elif len(block):
            array = _joined(name, block, axis) if isinstance(block, list) else block
            for taker in takers:
                taker.add(array)
    for taker in takers if sparse_rows else ():
        taker.add_zeros(sparse_rows, columns)


def _joined(name: str, samples: list[Any], axis: int | None) -> Array:
    """Concatenate the values of ragged samples into an array that looks like a batch of one sample.

    The axis of the statistics keeps its position and its length, and all other values go on one last axis.
    """
    if axis is None:
        while samples and isinstance(samples[0], list):
            samples = [item for sample in samples for item in sample]
        return np.concatenate(samples, axis=None) if samples else np.empty(0)
    if isinstance(samples[0], list):
        raise InvalidArgument(f"a sample of {name!r} is a list of arrays, so its statistics take no axis.")
    by_index = [sample.swapaxes(0, axis).reshape(sample.shape[axis], -1) for sample in samples if sample.size]
    joined = np.concatenate(by_index, axis=1) if by_index else np.empty(0)
    return joined.reshape((1,) * (1 + axis) + joined.shape)


def _checked(quantiles: ArrayLike) -> Array:
    shares = np.ravel(quantiles)
    if not len(shares) or shares.dtype.kind not in "iuf" or not ((shares >= 0) & (shares <= 1)).all():
        raise InvalidArgument(f"quantiles must be numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r}.")
    return shares.astype(np.float64)


def _axis_and_width(name: str, shape: tuple[int | None, ...], axis: int) -> tuple[int, int]:
    width = shape[axis] if -len(shape) <= operator.index(axis) < len(shape) else None
    if width is None:
        raise InvalidArgument(
            f"a sample of {name!r} has the shape {format_shape(shape)}. "
            f"Give an axis of it whose length is fixed, or none, and not {axis}."
        )
    return axis % len(shape), width
