"""MATLAB's cell arrays, and the members of its struct arrays: references to one dataset for each entry."""

import math
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5r, h5s, h5t

from h5convert.common.memory import Array, objects
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets, Opened
from h5convert.hdf5.structures import matlab
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import Leaf, Node, Placement, Shape
from h5convert.model.structures import Cells

_REFERENCE = Leaf(width=8)


class Mixed(Exception):
    """Why the entries of a cell array make no field."""


class _Entry(NamedTuple):
    kind: str  # its MATLAB class
    shape: tuple[int, ...] | None  # None if it is empty


def is_cell_array(datasets: Datasets, dataset: Opened, attrs: Attrs) -> bool:
    if not dataset.shape or not dataset.type_id.equal(h5t.STD_REF_OBJ):
        return False
    return attrs.get("MATLAB_class") == "cell" or datasets.attribute_of_group(dataset.path, "MATLAB_class") == "struct"


def find(datasets: Datasets, dataset: Opened) -> Node | None:
    """A cell array as text, or as arrays of numbers. A row or a column of cells is a vector. Raises Mixed."""
    found = datasets.nodes(dataset, [_REFERENCE])
    if not found:
        return None
    references = found[0]
    shape = references.shape
    if len(shape) == 2 and 1 in shape:
        shape = (math.prod(shape),)
    entries = [_describe(_follow(dataset.id, reference)) for reference in h5py.Dataset(dataset.id)[...].flat]
    leaf, entry_shape = _common_type(entries)
    if entry_shape and len(shape) > 1:
        raise Mixed("it holds matrices, and has more than one row and column itself")
    counts = np.array([math.prod(entry.shape or (0,)) for entry in entries], np.int64).reshape(shape)
    nbytes = int(counts.sum()) * np.dtype(leaf.dtype).itemsize
    cells = Cells(references, counts, nbytes)
    placement = Placement(references.placement.kind)
    width = max(1, nbytes // max(1, counts.size))
    return Node(
        references.file, dataset.path, shape, leaf, placement, width=width, structure=cells, entry_shape=entry_shape
    )


def _follow(dataset: h5d.DatasetID, reference: h5r.Reference) -> h5d.DatasetID:
    entry = h5r.dereference(reference, dataset)
    if not isinstance(entry, h5d.DatasetID):
        raise Mixed("it holds something other than text and numbers")
    return entry


def _describe(entry: h5d.DatasetID) -> _Entry:
    kind = str(attributes.value(entry, "MATLAB_class"))
    if attributes.value(entry, "MATLAB_empty"):
        return _Entry(kind, None)
    if kind not in ("char", *matlab.DTYPES) or entry.shape is None:
        raise Mixed(f"it holds an entry of the class {kind!r}")
    if entry.dtype.kind not in "biuf":
        raise Mixed("it holds complex numbers")
    return _Entry(kind, entry.shape)


def _common_type(entries: list[_Entry]) -> tuple[Leaf, Shape]:
    """The leaf of the entries, and their shape if they are matrices. Empty ones fit any."""
    shapes = {entry.shape for entry in entries if entry.shape is not None}
    kinds = {entry.kind for entry in entries if entry.shape is not None}
    if not kinds:
        kinds = {"char" if any(entry.kind == "char" for entry in entries) else "double"}
    if len(kinds) > 1:
        raise Mixed(f"it mixes the classes {' and '.join(sorted(kinds))}")
    kind = kinds.pop()
    if kind == "char":
        if any(math.prod(shape[1:]) > 1 for shape in shapes):
            raise Mixed("it holds text of several rows")
        return Leaf("text"), ()
    dtype = np.dtype(matlab.DTYPES[kind])
    if all(math.prod(shape) == max(shape, default=1) for shape in shapes):
        return Leaf("sequence", dtype.str), ()
    rank = max(map(len, shapes))
    axes = zip(*(_padded(shape, rank) for shape in shapes), strict=True)
    common = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
    if None not in common and any(entry.shape is None for entry in entries):
        common[0] = None
    return Leaf("number", dtype.str, width=dtype.itemsize), tuple(common)


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """MATLAB drops its last axes of length 1, which are HDF5's first."""
    return (1,) * (rank - len(shape)) + shape


def read(dataset: h5d.DatasetID, node: Node, cells: Cells, box: Box) -> Array:
    """The entries in a box, as an object array."""
    stored = cells.references.shape
    stored_box = box
    if len(box) < len(stored):
        stored_box = (range(1), *box) if stored[0] == 1 else (*box, range(1))
    rising = tuple(as_slice(indices if indices.step > 0 else indices[::-1]) for indices in stored_box)
    flips = tuple(slice(None, None, 1 if indices.step > 0 else -1) for indices in stored_box)
    references = h5py.Dataset(dataset)[rising][flips]
    counts = cells.counts[tuple(map(as_slice, box))]
    pairs = zip(references.flat, counts.flat, strict=True)
    entries = [_values(dataset, reference, node) if count else _empty(node) for reference, count in pairs]
    return objects(entries).reshape(counts.shape)


def _values(dataset: h5d.DatasetID, reference: h5r.Reference, node: Node) -> Array | bytes:
    entry = _follow(dataset, reference)
    values = np.zeros(entry.shape, entry.dtype)
    entry.read(h5s.ALL, h5s.ALL, values)
    if node.leaf.element == "text":
        return matlab.as_utf8(values.reshape(-1))
    shape = _padded(entry.shape, len(node.entry_shape)) if node.entry_shape else (-1,)
    return values.astype(node.leaf.dtype, copy=False).reshape(shape)


def _empty(node: Node) -> Array | bytes:
    if node.leaf.element == "text":
        return b""
    return np.empty([length or 0 for length in node.entry_shape] or 0, node.leaf.dtype)
