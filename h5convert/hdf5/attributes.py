"""Attributes, as arrays and as strict JSON."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from h5py import h5a, h5t

from h5convert.common.memory import Array, Lru
from h5convert.common.words import decode, format_size
from h5convert.hdf5 import types
from h5convert.hdf5.files import HDF5_ERRORS, detail
from h5convert.model.catalog import Leaf

LARGEST = 16 << 20
_readers: Lru[list[tuple[Leaf, Any, tuple[str, ...]]]] = Lru(256)
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Unusable(Exception):
    """An attribute that cannot be kept, and why."""


def names(obj: Any) -> list[str]:
    return [decode(h5a.open(obj, index=number).name) for number in range(h5a.get_num_attrs(obj))]


def read(attribute: h5a.AttrID) -> list[tuple[Leaf, Array]]:
    """Each leaf with its values. An attribute with a null dataspace has none."""
    shape, type_id = attribute.shape, attribute.get_type()
    if shape is None:
        return []
    _check_size(math.prod(shape) * type_id.get_size())
    values = []
    for leaf, memory_type, members in _reader(type_id):
        array = types.blank(leaf, shape)
        if array.size:
            attribute.read(array, memory_type)
        if not leaf.width:
            _check_size(sum(getattr(item, "nbytes", None) or len(item) for item in array.flat))
        values.append((leaf, types.finish(types.unwrap_sequences(array, leaf, members), leaf)))
    return values


def _check_size(size: int) -> None:
    if size > LARGEST:
        raise Unusable(f"it has {format_size(size)}, and attributes are kept up to {format_size(LARGEST)}")


def _reader(type_id: h5t.TypeID) -> list[tuple[Leaf, Any, tuple[str, ...]]]:
    key = type_id.encode()
    if reader := _readers.get(key):
        return reader
    leaves = types.leaves(type_id)
    for leaf in leaves:
        if leaf.skip or leaf.problem:
            raise Unusable(leaf.skip or leaf.problem)
    return _readers.put(key, [(leaf, *types.memory_type(type_id, leaf)) for leaf in leaves])


def as_json(obj: Any, skip: Callable[[str, str], None]) -> str | None:
    """All attributes of an object, or None if it has none. `skip` hears the name and cause of each one lost."""
    attrs = {}
    for number in range(h5a.get_num_attrs(obj)):
        name = f"#{number}"
        try:
            attribute = h5a.open(obj, index=number)
            name = decode(attribute.name)
            values = {"/".join(leaf.members): _plain(array) for leaf, array in read(attribute)}
            attrs[name] = values.get("", values or None)
        except Unusable as error:
            skip(name, str(error))
        except HDF5_ERRORS as error:
            skip(name, f"the attribute cannot be read ({detail(error)})")
    return _dumps(attrs) if attrs else None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "mM":
            return value.astype(str).tolist()
        return value.tolist() if value.dtype.kind in "biu" else _plain(value.tolist())
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return decode(value)
    if isinstance(value, complex | np.clongdouble):
        return {"real": _plain(value.real), "imag": _plain(value.imag)}
    if isinstance(value, float | np.longdouble):
        number = float(value)
        return number if math.isfinite(number) else json.dumps(number)  # "NaN", "Infinity" or "-Infinity"
    return value
