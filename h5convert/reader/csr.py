"""Sparse fields as scipy's CSR arrays, for `ShardDataset(..., sparse=True)`. Only that option imports scipy."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from h5convert.common.memory import Allocator, Array, copied
from h5convert.errors import Refused
from h5convert.format.sparse import SparseRows

Csr = Any  # a scipy.sparse.csr_array


def scipy_sparse() -> Any:
    """Return the module `scipy.sparse`, or refuse."""
    try:
        return import_module("scipy.sparse")
    except ModuleNotFoundError:
        raise Refused("sparse=True needs scipy. Install it, as with `pip install h5convert[sparse]`.") from None


def is_sparse(value: object) -> bool:
    """Return whether this is a sparse array or matrix of scipy."""
    module = sys.modules.get("scipy.sparse")
    return hasattr(value, "nnz") and module is not None and bool(module.issparse(value))


def _csr(values: Array, indices: Array, offsets: Array, columns: int) -> Csr:
    """Wrap arrays that are known to be sound. scipy's constructor would copy any that is a slice of a larger one."""
    matrix = scipy_sparse().csr_array((len(offsets) - 1, columns), dtype=values.dtype)
    matrix.data, matrix.indices, matrix.indptr = values, indices, offsets
    return matrix


def as_csr(rows: SparseRows, allocate: Allocator) -> Csr:
    """Return rows as scipy and torch want them: with 32-bit indices where those fit, in order within each row."""
    index = np.dtype(np.int32 if max(rows.columns, len(rows.indices)) < 2**31 else np.int64)
    indices = allocate(rows.indices.shape, index)
    indices[...] = rows.indices
    values = rows.values.astype(_in_scipy(rows.dtype), copy=False)
    matrix = _csr(values, indices, copied(rows.offsets.astype(index), allocate), rows.columns)
    if not rows.is_sorted:
        matrix.sort_indices()
    return matrix


def rows_of(matrix: Csr, rows: slice) -> Csr:
    """Return consecutive rows, which share their memory with the matrix."""
    start, stop, _ = rows.indices(matrix.shape[0])
    if stop - start == matrix.shape[0]:
        return matrix
    offsets = matrix.indptr[start : stop + 1]
    entries = slice(offsets[0], offsets[-1])
    return _csr(matrix.data[entries], matrix.indices[entries], offsets - offsets[0], matrix.shape[1])


def stacked(matrices: Sequence[Any], dtype: np.dtype[Any] | None = None) -> Csr:
    """Return the rows of several sparse matrices, one after the other."""
    sparse = scipy_sparse()
    return sparse.csr_array(sparse.vstack(matrices, "csr", None if dtype is None else _in_scipy(dtype)))


def as_rows(matrix: Csr) -> SparseRows:
    return SparseRows(matrix.indptr.astype(np.int64), matrix.indices, matrix.data, matrix.shape[1])


def _in_scipy(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if dtype == np.float16 else dtype  # scipy has no float16
