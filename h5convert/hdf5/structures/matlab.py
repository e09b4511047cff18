"""MATLAB's classes that HDF5 has no type for: char, logical, and the marker of an empty array."""

import math

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets, Read, is_integer_vector
from h5convert.model.boxes import Box
from h5convert.model.catalog import Leaf, Node, Placement, in_memory
from h5convert.model.structures import Chars

INTERNAL = ("/#refs#", "/#subsystem#")  # the entries of cell arrays, and the insides of objects

DTYPES = {
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "double": "float64",
    "single": "float32",
    "logical": "bool",
}
_MOST_AXES = 32


def why_skipped(attrs: Attrs) -> str | None:
    """The reason, if a dataset holds only the handle of an object."""
    if "MATLAB_object_decode" not in attrs:
        return None
    kind = attrs.get("MATLAB_class")
    return f"only MATLAB can read its class {kind!r}; save it as numbers, as char, or as a cell array of either"


def find(datasets: Datasets, attrs: Attrs, node: Node) -> Node | None:
    """What a MATLAB variable means, if that is not what it stores."""
    kind = attrs.get("MATLAB_class")
    if not isinstance(kind, str) or node.leaf.element != "number" or node.leaf.members:
        return None
    if attrs.get("MATLAB_empty"):
        return _empty(datasets, kind, node)
    if kind == "char" and len(node.shape) >= 2 and node.leaf.dtype[1] == "u" and node.leaf.width <= 4:
        return _text(node)
    return None


def as_logical(node: Node) -> Node:
    """For the values of a sparse matrix. A dense array stays the uint8 that it is stored as, unless it is cast."""
    if node.values is not None:
        return in_memory(node.path, node.values.astype(bool))
    return node._replace(leaf=node.leaf._replace(dtype="|b1", width=1))


def _empty(datasets: Datasets, kind: str, marker: Node) -> Node | None:
    """The dataset holds the lengths of the axes, in MATLAB's order."""
    if not is_integer_vector(marker) or marker.shape[0] > _MOST_AXES:
        return None
    shape = datasets.values(marker).tolist()[::-1]
    if 0 not in shape or not 0 <= min(shape) <= math.prod(filter(None, shape)) < 2**48:
        return None
    values = objects([b""]).reshape(()) if kind == "char" else np.empty(shape, DTYPES.get(kind, "float64"))
    return in_memory(marker.path, values)._replace(file=marker.file)


def _text(codes: Node) -> Node:
    """MATLAB's rows are strings. HDF5 shows the axes in reverse, so those run along the last axis but one."""
    *outer, length, strings = codes.shape
    shape = (*outer, strings) if outer or strings != 1 else ()
    leaf = Leaf("text", width=max(1, length))
    placement = Placement(codes.placement.kind, filters=codes.placement.filters)
    return Node(codes.file, codes.path, shape, leaf, placement, stored=codes.stored, structure=Chars(codes))


def read_chars(read_part: Read, chars: Chars, box: Box) -> Array:
    """The strings in a box, as UTF-8."""
    letters = range(chars.codes.shape[-2])
    *outer, strings = box or (range(1),)
    codes = np.swapaxes(read_part(chars.codes, (*outer, letters, strings)), -1, -2)
    shape = tuple(map(len, box))
    return objects([as_utf8(string) for string in codes.reshape(math.prod(shape), len(letters))]).reshape(shape)


def as_utf8(codes: Array) -> bytes:
    """One string. Half a surrogate pair stays, and a number that is no character becomes U+FFFD."""
    if codes.dtype.itemsize > 2:
        return codes.astype("<u4").tobytes().decode("utf-32-le", "replace").encode()
    return codes.astype("<u2").tobytes().decode("utf-16-le", "surrogatepass").encode("utf-8", "surrogatepass")
