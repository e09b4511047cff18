"""Reads HDF5 attributes, as arrays and as strict JSON."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from h5py import h5a, h5t

from h5convert.common.memory import Array, Lru
from h5convert.common.words import decode, encode, format_size
from h5convert.hdf5.file import types
from h5convert.hdf5.file.links import Object
from h5convert.hdf5.file.opening import HDF5_ERRORS, detail
from h5convert.model.catalog import Attrs, Leaf
from h5convert.model.clocks import Undecodable

LARGEST = 16 << 20  # bytes of one attribute; the manifest and the tables hold them all

# How dimension scales, netCDF, MATLAB and HDMF tie a file together. None of it says anything about the values.
_BOOKKEEPING = frozenset(
    {"DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"}
    | {"MATLAB_fields", ".specloc"}
)
_BOOKKEEPING_REFERENCES = ("categories", "elements", "target", "table")  # of AnnData 0.7 and HDMF


Skip = Callable[[str, str], None]
"""A function that is told the name of an attribute that cannot be kept, and the cause."""


class Unusable(Exception):
    """An attribute cannot be kept. The message says why."""


class _LeafReader(NamedTuple):
    leaf: Leaf
    memory_type: h5t.TypeID
    members: tuple[str, ...]  # inside its sequences


class _TypeReader(NamedTuple):
    usable: list[_LeafReader]
    lost: list[Leaf]


_readers: Lru[_TypeReader] = Lru(256)
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def names(obj: Object) -> list[str]:
    """Return the names of an object's attributes."""
    return [decode(h5a.open(obj, index=number).name) for number in range(h5a.get_num_attrs(obj))]


def read(attribute: h5a.AttrID, skip: Skip | None = None) -> list[tuple[Leaf, Array]]:
    """Return each leaf of an attribute with its values. A null dataspace gives none.

    `skip` is told of each member of a compound that cannot be read.
    """
    shape = attribute.shape
    if shape is None:
        return []
    type_id = attribute.get_type()
    _check_size(math.prod(shape) * type_id.get_size())
    reader = _reader(type_id)
    if not reader.usable:
        raise Unusable(reader.lost[0].skip or reader.lost[0].problem)
    if skip:
        for leaf in reader.lost:
            skip("/".join((decode(attribute.name), *leaf.members)), leaf.skip or leaf.problem)
    return [(each.leaf, _read_leaf(attribute, shape, each)) for each in reader.usable]


def _read_leaf(attribute: h5a.AttrID, shape: tuple[int, ...], reader: _LeafReader) -> Array:
    array = types.blank(reader.leaf, shape)
    if array.size:
        attribute.read(array, reader.memory_type)
    if not reader.leaf.width:
        _check_size(sum(item.nbytes if isinstance(item, np.ndarray) else len(item) for item in array.flat))
    return types.finish(types.unwrap_sequences(array, reader.leaf, reader.members), reader.leaf)


def _check_size(size: int) -> None:
    if size > LARGEST:
        raise Unusable(f"it has {format_size(size)}, and attributes are kept up to {format_size(LARGEST)}")


def _reader(type_id: h5t.TypeID) -> _TypeReader:
    key = type_id.encode()
    if known := _readers.get(key):
        return known
    reader = _TypeReader([], [])
    for leaf in types.leaves(type_id):
        if leaf.skip or leaf.problem:
            reader.lost.append(leaf)
        else:
            reader.usable.append(_LeafReader(leaf, *types.memory_type(type_id, leaf)))
    return _readers.put(key, reader)


def array(obj: Object, name: str) -> Array | None:
    """Return an attribute in its own dtype, or None if it is absent, unreadable or a compound."""
    if not h5a.exists(obj, encode(name)):
        return None
    try:
        leaves = read(h5a.open(obj, encode(name)))
    except Unusable:
        return None
    return leaves[0][1] if len(leaves) == 1 else None


def number(obj: Object, name: str) -> np.number[Any] | None:
    """Return a scale factor or an offset, or None if it is absent. Raises Undecodable.

    It keeps its own dtype, because that decides the precision of the arithmetic.
    """
    values = array(obj, name)
    if values is None:
        return None
    if values.size != 1 or values.dtype.kind not in "iuf":
        raise Undecodable(f"its {name} is not one number")
    first: np.number[Any] = values.flat[0]
    return first


def value(obj: Object, name: str) -> Any:
    """Return an attribute as a JSON value, or None if it is absent."""
    values = array(obj, name)
    return None if values is None else plain(values)


def read_all(obj: Object, skip: Skip) -> Attrs:
    """Return all attributes of an object as JSON values, except the bookkeeping of libraries."""
    attrs: Attrs = {}
    for number in range(h5a.get_num_attrs(obj)):
        name = f"#{number}"  # until we know better
        try:
            attribute = h5a.open(obj, index=number)
            name = decode(attribute.name)
            if not _is_bookkeeping(name, attribute):
                members = {"/".join(leaf.members): plain(values) for leaf, values in read(attribute, skip)}
                attrs[name] = members.get("", members or None)
        except Unusable as error:
            skip(name, str(error))
        except HDF5_ERRORS as error:
            skip(name, f"the attribute cannot be read ({detail(error)})")
    if attrs.get("CLASS") == "DIMENSION_SCALE":
        del attrs["CLASS"]
        attrs.pop("NAME", None)
    return attrs


def _is_bookkeeping(name: str, attribute: h5a.AttrID) -> bool:
    if name in _BOOKKEEPING_REFERENCES:
        return bool(attribute.get_type().get_class() == h5t.REFERENCE)
    return name in _BOOKKEEPING


def as_json(obj: Object, skip: Skip) -> str | None:
    """Return all attributes of an object as JSON text, or None if it has none."""
    attrs = read_all(obj, skip)
    return dumps(attrs) if attrs else None


def plain(value: Any) -> Any:
    """Convert a numpy value, bytes or a complex number to the types that strict JSON has."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "mM":
            return value.astype(str).tolist()
        if value.dtype.kind in "biu":
            return value.tolist()
        return plain(value.tolist())
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, complex | np.clongdouble):
        return {"real": plain(value.real), "imag": plain(value.imag)}
    if isinstance(value, float | np.longdouble):
        number = float(value)
        return number if math.isfinite(number) else json.dumps(number)  # "NaN", "Infinity" or "-Infinity"
    return value
