"""MATLAB's classes that HDF5 has no type for: char, logical, empty arrays and cell arrays.

A cell array, like a member of a struct array, is a dataset of references, with one further dataset for each entry.
"""

import math
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5r, h5s, h5t

from h5convert.common.memory import Array, objects
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets, Opened, Read, is_integer_vector
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import Attrs, Leaf, Node, Placement, Shape, in_memory
from h5convert.model.structures import Cells, Chars

INTERNAL = ("/#refs#", "/#subsystem#")  # the entries of cell arrays, and the insides of objects

DTYPES = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "double": "float64",
    "single": "float32",
    "logical": "bool",
}
_MOST_AXES = 32

_REFERENCE = Leaf(width=8)


def why_skipped(attrs: Attrs) -> str | None:
    """Return the reason to skip a dataset that holds only the handle of a MATLAB object, or None for any other
    dataset.
    """
    if "MATLAB_object_decode" not in attrs:
        return None
    kind = attrs.get("MATLAB_class")
    return f"only MATLAB can read its class {kind!r}; save it as numbers, as char, or as a cell array of either"


def find_class(datasets: Datasets, attrs: Attrs, node: Node) -> Node | None:
    """Return the node of a MATLAB variable whose meaning differs from what it stores: text, or an empty array."""
    kind = attrs.get("MATLAB_class")
    if not isinstance(kind, str) or node.leaf.element != "number" or node.leaf.members:
        return None
    if attrs.get("MATLAB_empty"):
        return _empty(datasets, kind, node)
    if kind == "char" and len(node.shape) >= 2 and node.leaf.dtype[1] == "u" and node.leaf.width <= 4:
        return _text(node)
    return None


def as_logical(node: Node) -> Node:
    """Return the values of a logical sparse matrix as booleans.

    A dense array stays uint8, as it is stored, unless it is cast.
    """
    if node.values is not None:
        return in_memory(node.path, node.values.astype(bool))
    return node._replace(leaf=node.leaf._replace(dtype="|b1", width=1))


def _empty(datasets: Datasets, kind: str, marker: Node) -> Node | None:
    """Return the empty array that a marker stands for. The marker holds the lengths of the axes, in MATLAB's order."""
    if not is_integer_vector(marker) or marker.shape[0] > _MOST_AXES:
        return None
    shape = datasets.values(marker).tolist()[::-1]
    if 0 not in shape or not 0 <= min(shape) <= math.prod(filter(None, shape)) < 2**48:
        return None
    values = objects([b""]).reshape(()) if kind == "char" else np.empty(shape, DTYPES.get(kind, "float64"))
    return in_memory(marker.path, values)._replace(file=marker.file)


def _text(codes: Node) -> Node:
    """Return a char array as text. Each of MATLAB's rows is a string, and HDF5 shows the axes in reverse order."""
    *outer, length, strings = codes.shape
    shape = (*outer, strings) if outer or strings != 1 else ()
    leaf = Leaf("text", width=max(1, length))
    placement = Placement(codes.placement.kind, filters=codes.placement.filters)
    return Node(codes.file, codes.path, shape, leaf, placement, stored=codes.stored, structure=Chars(codes))


def read_chars(read_part: Read, chars: Chars, box: Box) -> Array:
    """Return the strings in a box, as UTF-8."""
    letters = range(chars.codes.shape[-2])
    *outer, strings = box or (range(1),)
    codes = np.swapaxes(read_part(chars.codes, (*outer, letters, strings)), -1, -2)
    shape = tuple(map(len, box))
    return objects([as_utf8(string) for string in codes.reshape(math.prod(shape), len(letters))]).reshape(shape)


def as_utf8(codes: Array) -> bytes:
    """Convert the code units of one string to UTF-8.

    Half a surrogate pair is kept, and an invalid code becomes U+FFFD.
    """
    if codes.dtype.itemsize > 2:
        return codes.astype("<u4").tobytes().decode("utf-32-le", "replace").encode()
    return codes.astype("<u2").tobytes().decode("utf-16-le", "surrogatepass").encode("utf-8", "surrogatepass")


class MixedCells(Exception):
    """The entries of a cell array do not make one field. The message says why."""


class _CellEntry(NamedTuple):
    kind: str  # its MATLAB class
    shape: tuple[int, ...] | None  # None if it is empty


def is_cell_array(datasets: Datasets, dataset: Opened, attrs: Attrs) -> bool:
    if not dataset.shape or not dataset.type_id.equal(h5t.STD_REF_OBJ):
        return False
    return attrs.get("MATLAB_class") == "cell" or datasets.attribute_of_group(dataset.path, "MATLAB_class") == "struct"


def find_cells(datasets: Datasets, dataset: Opened) -> Node | None:
    """Return the node of a MATLAB cell array of text or numbers, or None if the dataset is no cell array.

    Raises MixedCells if its entries cannot form one field. A single row or column of cells becomes a vector.
    """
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
        raise MixedCells("it holds matrices, and has more than one row and column itself")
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
        raise MixedCells("it holds something other than text and numbers")
    return entry


def _describe(entry: h5d.DatasetID) -> _CellEntry:
    kind = str(attributes.value(entry, "MATLAB_class"))
    if attributes.value(entry, "MATLAB_empty"):
        return _CellEntry(kind, None)
    if kind not in ("char", *DTYPES) or entry.shape is None:
        raise MixedCells(f"it holds an entry of the class {kind!r}")
    if entry.dtype.kind not in "biuf":
        raise MixedCells("it holds complex numbers")
    return _CellEntry(kind, entry.shape)


def _common_type(entries: list[_CellEntry]) -> tuple[Leaf, Shape]:
    """Return the leaf that all entries share, and their shape if they are matrices. An empty entry fits any."""
    shapes = {entry.shape for entry in entries if entry.shape is not None}
    kinds = {entry.kind for entry in entries if entry.shape is not None}
    if not kinds:
        kinds = {"char" if any(entry.kind == "char" for entry in entries) else "double"}
    if len(kinds) > 1:
        raise MixedCells(f"it mixes the classes {' and '.join(sorted(kinds))}")
    kind = kinds.pop()
    if kind == "char":
        if any(math.prod(shape[1:]) > 1 for shape in shapes):
            raise MixedCells("it holds text of several rows")
        return Leaf("text"), ()
    dtype = np.dtype(DTYPES[kind])
    if all(math.prod(shape) == max(shape, default=1) for shape in shapes):
        return Leaf("sequence", dtype.str), ()
    rank = max(map(len, shapes))
    axes = zip(*(_padded(shape, rank) for shape in shapes), strict=True)
    common = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
    if None not in common and any(entry.shape is None for entry in entries):
        common[0] = None
    return Leaf("number", dtype.str, width=dtype.itemsize), tuple(common)


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Restore the axes of length 1 that MATLAB has dropped. They are its last axes, and so HDF5's first."""
    return (1,) * (rank - len(shape)) + shape


def read_cells(dataset: h5d.DatasetID, node: Node, cells: Cells, box: Box) -> Array:
    """Return the entries in a box, as an object array."""
    stored = cells.references.shape
    stored_box = box
    if len(box) < len(stored):
        stored_box = (range(1), *box) if stored[0] == 1 else (*box, range(1))
    rising = tuple(as_slice(indices if indices.step > 0 else indices[::-1]) for indices in stored_box)
    flips = tuple(slice(None, None, 1 if indices.step > 0 else -1) for indices in stored_box)
    references = h5py.Dataset(dataset)[rising][flips]
    counts = cells.counts[tuple(map(as_slice, box))]
    pairs = zip(references.flat, counts.flat, strict=True)
    entries = [_entry_values(dataset, reference, node) if count else _empty_entry(node) for reference, count in pairs]
    return objects(entries).reshape(counts.shape)


def _entry_values(dataset: h5d.DatasetID, reference: h5r.Reference, node: Node) -> Array | bytes:
    entry = _follow(dataset, reference)
    values = np.zeros(entry.shape, entry.dtype)
    entry.read(h5s.ALL, h5s.ALL, values)
    if node.leaf.element == "text":
        return as_utf8(values.reshape(-1))
    shape = _padded(entry.shape, len(node.entry_shape)) if node.entry_shape else (-1,)
    return values.astype(node.leaf.dtype, copy=False).reshape(shape)


def _empty_entry(node: Node) -> Array | bytes:
    if node.leaf.element == "text":
        return b""
    return np.empty([length or 0 for length in node.entry_shape] or 0, node.leaf.dtype)
