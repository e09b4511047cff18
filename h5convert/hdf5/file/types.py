"""Splits HDF5 types into leaves, and reads each leaf into a plain array.

A *leaf* is a type that is not a compound: the whole type of most datasets, or one member of a compound at any depth.
"""

import functools
import io
from collections import Counter
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5t

from h5convert.common.memory import Array, Lru, objects
from h5convert.common.words import decode, encode
from h5convert.hdf5.file.opening import HDF5_ERRORS, detail
from h5convert.model.catalog import Leaf

MEMBER = "m"  # the one member of each level of `Leaf.record`

_known: Lru[tuple[Leaf, ...]] = Lru(1024)  # so that the nodes of one type share their leaves


def leaves(type_id: h5t.TypeID) -> tuple[Leaf, ...]:
    """Return the leaves of a type."""
    key = type_id.encode()
    if known := _known.get(key):
        return known
    found = _leaves(type_id)
    if not all(leaf.width or leaf.problem for leaf in found):  # then sizes in the file are not those in memory
        found = [leaf._replace(record=None) for leaf in found]
    paths = Counter("/".join(leaf.members) for leaf in found)
    for number, leaf in enumerate(found):
        if paths["/".join(leaf.members)] > 1:
            found[number] = leaf._replace(problem="two of its members have the same path")
    return _known.put(key, tuple(found))


def _leaves(type_id: h5t.TypeID) -> list[Leaf]:
    kind = type_id.get_class()
    if kind == h5t.ARRAY:
        return [_in_array(leaf, type_id.get_array_dims()) for leaf in _leaves(type_id.get_super())]
    if kind == h5t.COMPOUND and not _is_complex(type_id):
        return [
            _in_compound(leaf, type_id, number)
            for number in range(type_id.get_nmembers())
            for leaf in _member_leaves(type_id, number)
        ]
    if kind == h5t.VLEN:
        return [_in_sequence(leaf) for leaf in _leaves(type_id.get_super())]
    if kind == h5t.REFERENCE:
        return [Leaf(skip="references have no array meaning")]
    try:
        leaf = _plain(type_id, kind)
    except HDF5_ERRORS as error:
        what = "HDF5's time type" if kind == h5t.TIME else f"its {type_id.get_size()}-byte type"
        return [Leaf(problem=f"numpy has no equivalent of {what} ({detail(error)})")]
    if leaf.exact:
        leaf = leaf._replace(record=np.dtype((leaf.stored, leaf.shape)))
    return [leaf]


def _member_leaves(compound: h5t.TypeID, number: int) -> list[Leaf]:
    member = compound.get_member_type(number)
    if compound.get_member_name(number) == b"index" and member.equal(h5t.UNIX_D32LE):
        member = h5t.STD_I32LE  # pandas keeps an index of dates in HDF5's time type, though they are days
    return _leaves(member)


def _in_array(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    record = None if leaf.record is None else np.dtype((leaf.record, shape))
    return leaf._replace(shape=shape + leaf.shape, record=record)


def _in_compound(leaf: Leaf, compound: h5t.TypeID, number: int) -> Leaf:
    """Return a leaf as a member of a compound. Its `record` spans the whole compound, and has only this member."""
    record = None
    if leaf.record is not None:
        offset = compound.get_member_offset(number)
        size = compound.get_size()
        record = np.dtype({"names": [MEMBER], "formats": [leaf.record], "offsets": [offset], "itemsize": size})
    return leaf._replace(members=(decode(compound.get_member_name(number)), *leaf.members), record=record)


def _is_complex(compound: h5t.TypeID) -> bool:
    try:
        return bool(compound.get_nmembers() == 2 and compound.dtype.kind == "c")
    except HDF5_ERRORS:
        return False


def _in_sequence(leaf: Leaf) -> Leaf:
    if leaf.skip or leaf.problem:
        return leaf._replace(shape=())
    if leaf.element != "number" or leaf.shape or leaf.widen:
        problem = "h5py cannot safely read variable-length sequences of anything but plain numbers"
        return Leaf(members=leaf.members, problem=problem)
    return leaf._replace(element="sequence", width=0, exact=False, record=None)


def _plain(type_id: h5t.TypeID, kind: int) -> Leaf:
    """Return the leaf of a type that is neither a compound, an array nor a sequence.

    Raises if numpy has no such type.
    """
    if kind == h5t.STRING:
        return _string(type_id)
    if kind == h5t.ENUM:
        return _enum(type_id)
    if kind == h5t.OPAQUE:
        return _opaque(type_id)
    size = type_id.get_size()
    if kind == h5t.FLOAT:
        small = BY_LAYOUT.get((size, type_id.get_fields(), type_id.get_ebias()))
        if small:
            order = ">" if type_id.get_order() == h5t.ORDER_BE else "<"
            return _number(np.dtype(small.dtype), np.dtype(f"{order}u{size}"), exact=True)._replace(widen=small.name)
        if size == 1:
            raise TypeError("an unknown 8-bit float")
    dtype = np.dtype(type_id.dtype.str)
    if kind in (h5t.BITFIELD, getattr(h5t, "COMPLEX", None)):  # their bytes are numpy's, though h5py's types differ
        if dtype.itemsize != size:
            raise TypeError("an unusual width")
        return _number(dtype, dtype, exact=True)
    return _number(dtype, dtype, exact=type_id.equal(h5t.py_create(dtype, logical=True)))


def _number(dtype: np.dtype[Any], stored: np.dtype[Any], exact: bool) -> Leaf:
    return Leaf("number", dtype.newbyteorder("=").str, width=dtype.itemsize, stored=stored, exact=exact)


def _string(type_id: h5t.TypeID) -> Leaf:
    if type_id.is_variable_str():
        return Leaf("text")
    size = type_id.get_size()
    return Leaf("text", width=size, stored=np.dtype(f"S{size}"), exact=type_id.get_strpad() == h5t.STR_NULLPAD)


def _enum(type_id: h5t.TypeID) -> Leaf:
    base = _plain(type_id.get_super(), h5t.INTEGER)
    if type_id.dtype.kind == "b":
        return base._replace(dtype="|b1", width=1)
    numbers = range(type_id.get_nmembers())
    names = [(decode(type_id.get_member_name(n)), type_id.get_member_value(n)) for n in numbers]
    return base._replace(enum=tuple(sorted(names, key=lambda pair: pair[1])))


def _opaque(type_id: h5t.TypeID) -> Leaf:
    """Return the leaf of an opaque type: the numpy dtype that h5py has tagged it with, or else its bytes on a
    new axis.
    """
    size = type_id.get_size()
    try:
        dtype = np.dtype(type_id.dtype.str)
    except HDF5_ERRORS:
        dtype = np.dtype("V")
    if dtype.itemsize == size and dtype.kind in "mMiufc":
        return _number(dtype, dtype, exact=True)
    if dtype.itemsize == size and dtype.kind == "S":
        return Leaf("text", width=size, stored=dtype, exact=True)
    return _number(np.dtype("u1"), np.dtype("u1"), exact=True)._replace(shape=(size,))


def memory_type(
    type_id: h5t.TypeID, leaf: Leaf, depth: int = 0, as_objects: bool = True
) -> tuple[h5t.TypeID, tuple[str, ...]]:
    """Return the type that makes HDF5 deliver only this leaf, and the names of the leaf's members inside a sequence.

    With `as_objects`, variable-length elements come as Python objects, and otherwise as C pointers.
    """
    kind = type_id.get_class()
    if kind == h5t.ARRAY:
        inner, rest = memory_type(type_id.get_super(), leaf, depth, as_objects)
        return h5t.array_create(inner, type_id.get_array_dims()), rest
    if kind == h5t.COMPOUND and depth < len(leaf.members):
        name = encode(leaf.members[depth])
        member = type_id.get_member_type(type_id.get_member_index(name))
        inner, rest = memory_type(member, leaf, depth + 1, as_objects)
        compound = h5t.create(h5t.COMPOUND, inner.get_size())
        compound.insert(name, 0, inner)
        return compound, rest
    if not leaf.width:
        return h5t.py_create(type_id.dtype) if as_objects else type_id.copy(), leaf.members[depth:]
    if leaf.exact:
        return type_id.copy(), ()
    if kind == h5t.STRING:  # HDF5 then cuts at the terminator, or trims the spaces
        padded = type_id.copy()
        padded.set_strpad(h5t.STR_NULLPAD)
        return padded, ()
    return h5t.py_create(leaf.stored), ()


def blank(leaf: Leaf, shape: tuple[int, ...]) -> Array:
    """Return a buffer for HDF5 to fill.

    It is zeroed, because HDF5 leaves unwritten chunks alone if they have no fill value.
    """
    return np.zeros(shape + leaf.shape, leaf.stored if leaf.width else object)


def unwrap_sequences(array: Array, leaf: Leaf, members: tuple[str, ...]) -> Array:
    """Turn the variable-length sequences that h5py has read into native arrays of the leaf's own member."""
    if leaf.element != "sequence":
        return array

    def unwrap(item: object) -> Array:
        if not isinstance(item, np.ndarray) or not item.size:
            return np.empty(0, leaf.dtype)
        values: Array = item
        for member in members:
            values = values[member]
        if not members and values.dtype.isnative and not leaf.stored.isnative and _h5py_forgets_to_swap():
            values = values.view(leaf.stored)
        return _numbers(values, leaf)

    return objects([unwrap(item) for item in array.flat]).reshape(array.shape)


@functools.cache
def _h5py_forgets_to_swap() -> bool:
    """Return whether this h5py labels sequences of the other byte order as native, without swapping their bytes."""
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (2,), h5py.vlen_dtype(np.dtype("i4").newbyteorder()))
        dataset[0] = [1, 1]
        return bool(dataset[0][0] != 1)


def finish(array: Array, leaf: Leaf) -> Array:
    """Convert elements as they are stored to native values: swap bytes, widen small floats, and normalize booleans."""
    return _numbers(array, leaf) if leaf.element == "number" else array


def _numbers(array: Array, leaf: Leaf) -> Array:
    if leaf.widen:
        return widen(array, leaf.widen)
    if leaf.dtype == "|b1":  # a file may hold any byte for true, and numpy expects 1
        stored = array.view(np.uint8) if array.dtype == bool else array
        return np.asarray(stored != 0)
    return array.astype(leaf.dtype, copy=False)


class SmallFloat(NamedTuple):
    name: str
    dtype: str  # which holds each of its values exactly


# By size, by bit fields (the sign's place; the exponent's place and bits; the mantissa's), and by bias.
BY_LAYOUT = {
    (2, (15, 7, 8, 0, 7), 127): SmallFloat("bfloat16", "float32"),
    (1, (7, 3, 4, 0, 3), 7): SmallFloat("e4m3", "float16"),
    (1, (7, 2, 5, 0, 2), 15): SmallFloat("e5m2", "float16"),
}


def widen(bits: Array, name: str) -> Array:
    """Convert the bits of small floats, given as unsigned integers, to the numpy float that holds them exactly."""
    if name == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    if name == "e5m2":
        return np.asarray(bits.astype(np.uint16) << 8).view(np.float16)
    return np.asarray(_e4m3()[bits])


@functools.cache
def _e4m3() -> Array:
    """Return all 256 values of the OCP 8-bit float, which has no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    normal = (1 + mantissa / 8) * 2.0 ** (exponent - 7)
    subnormal = mantissa / 8 * 2.0**-6
    positive = np.where(exponent, normal, subnormal)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float16)
