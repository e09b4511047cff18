"""HDF5 types as leaves of plain values, and how each leaf is read without h5py's pitfalls."""

import functools
import io
from collections import Counter
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from h5convert.common.memory import Array, Lru
from h5convert.common.words import decode, encode
from h5convert.format.columns import objects
from h5convert.hdf5.files import HDF5_ERRORS, detail
from h5convert.model.catalog import Leaf

MEMBER = "m"  # the one member of each level of `Leaf.record`
_TINY_FLOATS = {  # size, bit fields and bias
    (2, (15, 7, 8, 0, 7), 127): ("bfloat16", "float32"),
    (1, (7, 3, 4, 0, 3), 7): ("e4m3", "float16"),
    (1, (7, 2, 5, 0, 2), 15): ("e5m2", "float16"),
}
_known: Lru[tuple[Leaf, ...]] = Lru(1024)


def leaves(type_id: h5t.TypeID) -> tuple[Leaf, ...]:
    key = type_id.encode()
    if found := _known.get(key):
        return found
    found = tuple(_leaves(type_id))
    if not all(leaf.width or leaf.problem for leaf in found):  # then sizes in the file are not those in memory
        found = tuple(leaf._replace(record=None) for leaf in found)
    paths = Counter("/".join(leaf.members) for leaf in found)
    if len(paths) < len(found):
        clash = "two of its members have the same path"
        found = tuple(leaf._replace(problem=clash) if paths["/".join(leaf.members)] > 1 else leaf for leaf in found)
    return _known.put(key, found)


def _leaves(type_id: h5t.TypeID) -> list[Leaf]:
    kind = type_id.get_class()
    if kind == h5t.ARRAY:
        shape = type_id.get_array_dims()
        return [
            leaf._replace(shape=shape + leaf.shape, record=_nested(leaf, lambda inner: (inner, shape)))
            for leaf in _leaves(type_id.get_super())
        ]
    if kind == h5t.COMPOUND and not _is_complex(type_id):
        return [leaf for number in range(type_id.get_nmembers()) for leaf in _member(type_id, number)]
    if kind == h5t.VLEN:
        return list(map(_sequence, _leaves(type_id.get_super())))
    if kind == h5t.REFERENCE:
        return [Leaf(skip="references have no array meaning")]
    try:
        leaf = _plain(type_id, kind)
    except HDF5_ERRORS as error:
        what = "HDF5's time type" if kind == h5t.TIME else f"its {type_id.get_size()}-byte type"
        return [Leaf(problem=f"numpy has no equivalent of {what} ({detail(error)})")]
    return [leaf._replace(record=np.dtype((leaf.stored, leaf.shape)) if leaf.exact else None)]


def _nested(leaf: Leaf, wrap: Any) -> np.dtype[Any] | None:
    return None if leaf.record is None else np.dtype(wrap(leaf.record))


def _member(compound: h5t.TypeID, number: int) -> list[Leaf]:
    name = decode(compound.get_member_name(number))
    place = {"names": [MEMBER], "offsets": [compound.get_member_offset(number)], "itemsize": compound.get_size()}
    return [
        leaf._replace(members=(name, *leaf.members), record=_nested(leaf, lambda inner: place | {"formats": [inner]}))
        for leaf in _leaves(compound.get_member_type(number))
    ]


def _is_complex(compound: h5t.TypeID) -> bool:
    try:
        return bool(compound.get_nmembers() == 2 and compound.dtype.kind == "c")
    except HDF5_ERRORS:
        return False


def _sequence(inner: Leaf) -> Leaf:
    if inner.skip or inner.problem:
        return inner._replace(shape=())
    if inner.element != "number" or inner.shape or inner.widen:
        problem = "h5py cannot safely read variable-length sequences of anything but plain numbers"
        return Leaf(members=inner.members, problem=problem)
    return inner._replace(element="sequence", width=0, exact=False, record=None)


def _plain(type_id: h5t.TypeID, kind: int) -> Leaf:
    size = type_id.get_size()
    order = ">" if kind in (h5t.FLOAT, h5t.BITFIELD) and type_id.get_order() == h5t.ORDER_BE else "<"
    if kind == h5t.STRING:
        if type_id.is_variable_str():
            return Leaf("text", stored=np.dtype(object))
        return Leaf("text", width=size, stored=np.dtype(f"S{size}"), exact=type_id.get_strpad() == h5t.STR_NULLPAD)
    if kind == h5t.FLOAT and (tiny := _TINY_FLOATS.get((size, type_id.get_fields(), type_id.get_ebias()))):
        # HDF5 reads the top exponent of E4M3 as infinity or NaN, so we widen the bits ourselves.
        return _number(np.dtype(tiny[1]), np.dtype(f"{order}u{size}"), True)._replace(widen=tiny[0])
    if kind == h5t.FLOAT and size == 1:
        raise TypeError("an unknown 8-bit float")
    if kind == h5t.ENUM:
        return _enum(type_id)
    if kind == h5t.OPAQUE:
        return _opaque(type_id)
    dtype = np.dtype(type_id.dtype.str)
    if kind == h5t.BITFIELD or kind == getattr(h5t, "COMPLEX", None):
        if dtype.itemsize != size:
            raise TypeError("an unusual width")
        return _number(dtype, dtype, True)
    exact = type_id.equal(h5t.py_create(dtype, logical=True))
    return _number(dtype, dtype, exact)


def _number(dtype: np.dtype[Any], stored: np.dtype[Any], exact: bool) -> Leaf:
    return Leaf("number", dtype.newbyteorder("=").str, width=dtype.itemsize, stored=stored, exact=exact)


def _enum(type_id: h5t.TypeID) -> Leaf:
    base = _plain(type_id.get_super(), h5t.INTEGER)
    if type_id.dtype.kind == "b":
        return base._replace(dtype="|b1", width=1)
    numbers = range(type_id.get_nmembers())
    names = [(decode(type_id.get_member_name(n)), type_id.get_member_value(n)) for n in numbers]
    return base._replace(enum=tuple(sorted(names, key=lambda pair: pair[1])))


def _opaque(type_id: h5t.TypeID) -> Leaf:
    """h5py tags an opaque type with the numpy dtype that it holds. Any other is its bytes, on a new axis."""
    try:
        dtype = np.dtype(type_id.dtype.str)
    except HDF5_ERRORS:
        dtype = np.dtype("V")
    if dtype.itemsize == type_id.get_size() and dtype.kind in "mMiufc":
        return _number(dtype, dtype, True)
    if dtype.itemsize == type_id.get_size() and dtype.kind == "S":
        return Leaf("text", width=dtype.itemsize, stored=dtype, exact=True)
    return _number(np.dtype("u1"), np.dtype("u1"), True)._replace(shape=(type_id.get_size(),))


def memory_type(type_id: h5t.TypeID, leaf: Leaf, depth: int = 0) -> tuple[h5t.TypeID, tuple[str, ...]]:
    """A type that has HDF5 deliver this leaf alone, as a plain array; and the members inside its sequences."""
    kind = type_id.get_class()
    if kind == h5t.ARRAY:
        inner, rest = memory_type(type_id.get_super(), leaf, depth)
        return h5t.array_create(inner, type_id.get_array_dims()), rest
    if kind == h5t.COMPOUND and depth < len(leaf.members):
        name = encode(leaf.members[depth])
        inner, rest = memory_type(type_id.get_member_type(type_id.get_member_index(name)), leaf, depth + 1)
        compound = h5t.create(h5t.COMPOUND, inner.get_size())
        compound.insert(name, 0, inner)
        return compound, rest
    if not leaf.width:
        return h5t.py_create(type_id.dtype), leaf.members[depth:]
    if leaf.exact:
        return type_id.copy(), ()
    if kind == h5t.STRING:  # HDF5 then cuts at the terminator, or trims the spaces
        padded = type_id.copy()
        padded.set_strpad(h5t.STR_NULLPAD)
        return padded, ()
    return h5t.py_create(leaf.stored), ()


def blank(leaf: Leaf, shape: tuple[int, ...]) -> Array:
    """A buffer for HDF5 to fill. Zeroed, because it leaves unwritten chunks untouched if they have no fill."""
    return np.zeros(shape + leaf.shape, leaf.stored if leaf.width else object)


def unwrap_sequences(array: Array, leaf: Leaf, members: tuple[str, ...]) -> Array:
    """Elements of variable length as h5py gives them, made right."""
    if leaf.element != "sequence":
        return array

    def unwrap(item: Any) -> Array:
        if not isinstance(item, np.ndarray) or not item.size:
            return np.empty(0, leaf.dtype)
        for member in members:
            item = item[member]
        if not members and item.dtype.isnative and not leaf.stored.isnative and _h5py_forgets_to_swap():
            item = item.view(leaf.stored)
        return _values(item, leaf)

    return objects([unwrap(item) for item in array.flat]).reshape(array.shape)


@functools.cache
def _h5py_forgets_to_swap() -> bool:
    """h5py labels sequences of the other byte order as native. Ask it, so that a fixed h5py stays right."""
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (2,), h5py.vlen_dtype(np.dtype("i4").newbyteorder()))
        dataset[0] = [1, 1]
        return bool(dataset[0][0] != 1)


def finish(array: Array, leaf: Leaf) -> Array:
    """From elements as they are stored to the values that they mean."""
    return _values(array, leaf) if leaf.element == "number" else array


def _values(array: Array, leaf: Leaf) -> Array:
    if leaf.widen == "bfloat16":
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    if leaf.widen == "e5m2":
        return np.asarray(array.astype(np.uint16) << 8).view(np.float16)
    if leaf.widen == "e4m3":
        return np.asarray(_e4m3()[array])
    if leaf.dtype == "|b1":
        return np.asarray((array.view(np.uint8) if array.dtype == bool else array) != 0)
    return array.astype(leaf.dtype, copy=False)


@functools.cache
def _e4m3() -> Array:
    """All 256 values of the OCP 8-bit float, which has no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float16)
