"""Statistics of a field's values as the reader gives them."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Array
from h5convert.common.moments import Accumulator
from h5convert.common.quantiles import Quantiles, bands_of
from h5convert.common.words import format_shape
from h5convert.errors import InvalidArgument
from h5convert.format.sparse import SparseRows

Stats = dict[str, Any]
"""`count`, `nan_count`, `min`, `max`, `mean` and `std`: each a number, or a list with one for each index of an axis."""


Block = Array | SparseRows | list[Any]


def stats_of(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int | None, ...],
    axis: int | None,
    blocks: Callable[[], Iterable[Block]],
    quantiles: ArrayLike | None = None,
) -> Stats:
    """Of the samples that `blocks` gives, which have this type and shape. For quantiles it is called several times."""
    if dtype.kind not in "biuf":
        kind = {"U": "text", "S": "bytes"}.get(dtype.kind, dtype.name)
        raise InvalidArgument(f"statistics need real numbers, and {name!r} is {kind}.")
    width = 1
    if axis is not None:
        axis, width = _axis_and_width(name, shape, axis)

    def one_pass(takers: Sequence[Accumulator | Quantiles]) -> None:
        sparse_rows = 0
        for block in blocks():
            if isinstance(block, SparseRows):
                sparse_rows += len(block)
                for taker in takers:
                    taker.add_sparse(block.values, block.indices)
                continue
            for array in _arrays_of_ragged(name, block, axis) if isinstance(block, list) else [block]:
                for taker in takers:
                    taker.add(array)
        for taker in takers if sparse_rows else ():
            taker.add_zeros(sparse_rows, shape[0] or 0)

    moments = Accumulator(axis, width)
    if quantiles is None:
        one_pass([moments])
        return moments.stats()
    shares = _checked(quantiles)
    found = np.empty((len(shares), width))
    waiting = [moments]
    for band in bands_of(width, len(shares)):
        search = Quantiles(shares, dtype, axis, band)
        while not search.is_done:
            one_pass([*waiting, search])
            search.end_pass()
            waiting = []
        found[:, band] = search.result()
    return moments.stats() | {"quantiles": (found[:, 0] if axis is None else found).tolist()}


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


def _arrays_of_ragged(name: str, samples: list[Any], axis: int | None) -> Iterator[Array]:
    if axis is None:
        while samples and isinstance(samples[0], list):
            samples = [item for sample in samples for item in sample]
        if samples:
            yield np.concatenate(samples, axis=None)
        return
    for sample in samples:
        if isinstance(sample, list):
            raise InvalidArgument(f"a sample of {name!r} is a list of arrays, so its statistics take no axis.")
        yield sample[None]
