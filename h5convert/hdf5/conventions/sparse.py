"""Sparse matrices of AnnData, Cell Ranger and MATLAB: a group with the values, their indices, and a pointer to each
line.
"""

from typing import NamedTuple

import numpy as np
from h5py import h5g

from h5convert.hdf5.conventions import matlab
from h5convert.hdf5.file.datasets import Datasets, is_integer_vector
from h5convert.hdf5.file.tree import join
from h5convert.model.catalog import Attrs, Leaf, Node, Placement, in_memory
from h5convert.model.structures import SparseMatrix

COMPRESSED_AXIS = {"csr_matrix": 0, "csc_matrix": 1, "csr": 0, "csc": 1}


class _DeclaredMatrix(NamedTuple):
    """What a group says about the matrix in it. None of this has been checked yet."""

    shape: object
    compressed: int
    data: Node | None
    indices: Node | None
    pointers: Node | None
    names: tuple[str, str, str] = ("data", "indices", "indptr")  # of those three


def find(datasets: Datasets, group: h5g.GroupID, path: str, attrs: Attrs) -> Node | None:
    """Return the node of a sparse matrix, if this group is one."""
    declared = _anndata(datasets, path, attrs) or _matlab(datasets, path, attrs) or _tenx(datasets, group, path)
    if not declared:
        return None
    shape, compressed, data, indices, pointers, names = declared
    parts = zip(names, (data, indices, pointers), strict=True)
    if lacking := [name for name, part in parts if part is None and datasets.get(join(path, name)) is None]:
        datasets.refuse(path, f"this sparse matrix is damaged: it lacks {' and '.join(lacking)}")
    if not (data and indices and pointers) or any(datasets.excluded(part.path) for part in (data, indices, pointers)):
        return None
    if not isinstance(shape, list) or len(shape) != 2 or not all(type(size) is int and size >= 0 for size in shape):
        datasets.refuse(path, f"this sparse matrix gives its shape as {shape}, which is not two lengths")
        return None
    matrix = SparseMatrix(data, indices, pointers, compressed, tuple(shape))
    if fault := _fault(matrix, shape[compressed]):
        datasets.refuse(path, f"this sparse matrix is damaged: {fault}")
        return None
    placement = Placement(data.placement.kind, filters=data.placement.filters)
    stored = sum(part.stored for part in matrix.parts)
    leaf = Leaf("sparse", data.leaf.dtype)
    return Node(datasets.tree.file, path, tuple(shape), leaf, placement, stored=stored, structure=matrix)


def _fault(matrix: SparseMatrix, lines: int) -> str | None:
    """Return what is wrong with the parts of a matrix, or None."""
    data = matrix.data
    if len(data.shape) != 1 or data.leaf.element != "number":
        return f"{data.path} is not a vector of numbers"
    for part in (matrix.indices, matrix.pointers):
        if not is_integer_vector(part):
            return f"{part.path} is not a vector of integers"
    if matrix.indices.shape != data.shape:
        return f"it has {data.shape[0]:,} values and {matrix.indices.shape[0]:,} indices"
    if matrix.pointers.shape[0] != lines + 1:
        return f"{matrix.pointers.path} has {matrix.pointers.shape[0]:,} entries, and its shape needs {lines + 1:,}"
    return None


def _anndata(datasets: Datasets, path: str, attrs: Attrs) -> _DeclaredMatrix | None:
    kind = attrs.get("encoding-type") or attrs.get("h5sparse_format")
    if not isinstance(kind, str) or kind not in COMPRESSED_AXIS:
        return None
    data, indices, pointers = (datasets.plain(join(path, name)) for name in ("data", "indices", "indptr"))
    shape = attrs.get("shape", attrs.get("h5sparse_shape"))
    return _DeclaredMatrix(shape, COMPRESSED_AXIS[kind], data, indices, pointers)


def _tenx(datasets: Datasets, group: h5g.GroupID, path: str) -> _DeclaredMatrix | None:
    """Recognize Cell Ranger's matrix, which is genes by cells in columns.

    We give its transpose, so that a row is a cell.
    """
    names = ("indptr", "indices", "data", "shape")
    if not all(group.links.exists(name.encode()) for name in names):
        return None
    pointers, indices, data, lengths = (datasets.plain(join(path, name)) for name in names)
    if not (pointers and lengths) or lengths.shape != (2,) or not is_integer_vector(lengths):
        return None
    genes, cells = datasets.values(lengths).tolist()
    # No attribute declares this form. With the same names, other programs store rows, or do not say which.
    if pointers.shape != (cells + 1,) or (genes == cells and not group.links.exists(b"barcodes")):
        return None
    return _DeclaredMatrix([cells, genes], 0, data, indices, pointers)


def _matlab(datasets: Datasets, path: str, attrs: Attrs) -> _DeclaredMatrix | None:
    """Recognize MATLAB's matrix, which is stored in columns.

    We give its transpose, as HDF5 does for MATLAB's dense arrays.
    """
    if "MATLAB_sparse" not in attrs:
        return None
    pointers = datasets.plain(join(path, "jc"))
    if pointers and not pointers.shape:
        return None
    data: Node | None = in_memory("data", np.empty(0))  # a matrix of zeros has neither dataset
    indices: Node | None = in_memory("ir", np.empty(0, np.int64))
    if datasets.get(join(path, "data")) is not None:
        data = datasets.plain(join(path, "data"))
        indices = datasets.plain(join(path, "ir"))
    if data and attrs.get("MATLAB_class") == "logical":
        data = matlab.as_logical(data)
    shape = pointers and [pointers.shape[0] - 1, attrs["MATLAB_sparse"]]
    return _DeclaredMatrix(shape, 0, data, indices, pointers, ("data", "ir", "jc"))
