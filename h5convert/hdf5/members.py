"""Reads one member of a compound that also has members of variable length.

Whichever member h5py is asked for, it loads the values of them all, and never frees those that were not wanted.
So here the library is called with a type that has the one member alone.
"""

import ctypes
import functools
from collections.abc import Callable

import h5py
import numpy as np
from h5py import h5d, h5s, h5t

from h5convert.common.memory import Array
from h5convert.hdf5 import types
from h5convert.model.catalog import Leaf

_DEFAULT_TRANSFER = 0  # H5P_DEFAULT


def read_leaf(
    dataset: h5d.DatasetID, in_memory: h5s.SpaceID, in_file: h5s.SpaceID, out: Array, wanted: h5t.TypeID, leaf: Leaf
) -> None:
    """`dataset.read` into all of a blank array, with the `types.memory_type` of a leaf."""
    if not _would_load_others(dataset, leaf) or not _read_alone(dataset, in_memory, in_file, out, wanted, leaf):
        dataset.read(in_memory, in_file, out, wanted)  # after a failure too, since h5py tells the cause


def _would_load_others(dataset: h5d.DatasetID, leaf: Leaf) -> bool:
    if not leaf.members:
        return False
    return any(not other.width and other.members != leaf.members for other in types.leaves(dataset.get_type()))


def _read_alone(
    dataset: h5d.DatasetID, in_memory: h5s.SpaceID, in_file: h5s.SpaceID, out: Array, wanted: h5t.TypeID, leaf: Leaf
) -> bool:
    """Whether it succeeded."""
    if leaf.width:
        return _library_read(dataset, wanted, in_memory, in_file, out)
    # Elements of variable length come as C pointers, which h5py's own conversion turns into objects, in place.
    pointers, _ = types.memory_type(dataset.get_type(), leaf, as_objects=False)
    count = in_memory.get_select_npoints()
    buffer = np.zeros(count * max(pointers.get_size(), wanted.get_size()), np.uint8)
    if not _library_read(dataset, pointers, in_memory, in_file, buffer):
        return False
    h5t.convert(pointers, wanted, count, buffer, np.zeros_like(buffer))
    ctypes.memmove(out.ctypes.data, buffer.ctypes.data, out.nbytes)  # `out` takes over their references, as in h5py
    return True


def _library_read(
    dataset: h5d.DatasetID, type_id: h5t.TypeID, in_memory: h5s.SpaceID, in_file: h5s.SpaceID, out: Array
) -> bool:
    read = _h5dread()
    if read is None:
        return False
    with h5py._objects.phil:
        return read(dataset.id, type_id.id, in_memory.id, in_file.id, _DEFAULT_TRANSFER, out.ctypes.data) >= 0


@functools.cache
def _h5dread() -> Callable[..., int] | None:
    """From the very library that h5py uses."""
    try:
        function = ctypes.PyDLL(h5py.defs.__file__).H5Dread
    except (OSError, AttributeError):
        return None
    function.argtypes = [*[ctypes.c_int64] * 5, ctypes.c_void_p]
    return function
