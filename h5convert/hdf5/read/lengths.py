"""Reads the lengths of variable-length elements without their values.

The values lie in heaps. The dataset itself holds a *descriptor* for each element, which begins with its length. HDF5
has no call that returns it, and reads all values of a selection at once, however large they turn out to be.
"""

import io
import itertools
import math

import h5py
import numpy as np
from h5py import h5d, h5i, h5p, h5s, h5t

from h5convert.common.memory import Array
from h5convert.common.words import encode
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.types import MEMBER
from h5convert.hdf5.read.direct import Fallback
from h5convert.model.boxes import Box, as_slice, on_grid
from h5convert.model.catalog import FileOffset, Leaf, Node

_LENGTH = np.dtype("<u4")
_USUAL_DESCRIPTOR = 16  # the length, an address of 8 bytes, and a number within that heap


def can_be_seen(node: Node) -> bool:
    """Return whether we can get at the bytes of a node's descriptors."""
    placement = node.placement
    if node.leaf.shape or placement.kind not in ("contiguous", "chunked"):
        return False
    return placement.direct or not placement.raw_edges


def is_plain(node: Node) -> bool:
    """Return whether the descriptors can be decoded with what the scan has already found."""
    return node.placement.direct and not node.leaf.members


def of_plain(node: Node) -> Node:
    """Return a node whose values are the lengths of this node's elements. `is_plain` must hold."""
    return node._replace(leaf=_leaf(0, _USUAL_DESCRIPTOR))


def of_any(node: Node, dataset: h5d.DatasetID) -> Node | None:
    """Do as `of_plain` for a member of a compound, or behind any filter.

    Return None if the file's bytes are not as expected.
    """
    address_size = h5i.get_file_id(dataset).get_create_plist().get_sizes()[0]
    descriptor = _USUAL_DESCRIPTOR - 8 + address_size
    type_id = dataset.get_type()
    if type_id.detect_class(h5t.REFERENCE):  # these too have another size in the file
        return None
    itemsize = _stored_size(type_id, descriptor)
    leaf = _leaf(_stored_offset(type_id, node.leaf.members, descriptor), itemsize)
    placement = node.placement._replace(itemsize=itemsize)
    if placement.chunks:
        return node._replace(leaf=leaf, placement=placement)
    offset = dataset.get_offset()
    if offset is None or dataset.get_storage_size() != math.prod(node.shape) * itemsize:
        return None
    return node._replace(leaf=leaf, placement=placement._replace(direct=True), address=FileOffset(offset))


def _leaf(offset: int, itemsize: int) -> Leaf:
    record = np.dtype({"names": [MEMBER], "formats": [_LENGTH], "offsets": [offset], "itemsize": itemsize})
    return Leaf("number", np.dtype("u4").str, width=_LENGTH.itemsize, stored=_LENGTH, record=record)


def _stored_size(type_id: h5t.TypeID, descriptor: int) -> int:
    """Return the size of a type in the file. h5py gives its size in memory, where a pointer replaces each
    descriptor.
    """
    kind = type_id.get_class()
    if kind == h5t.VLEN or (kind == h5t.STRING and type_id.is_variable_str()):
        return descriptor
    if kind == h5t.ARRAY:
        return int(math.prod(type_id.get_array_dims()) * _stored_size(type_id.get_super(), descriptor))
    size: int = type_id.get_size()
    if kind == h5t.COMPOUND:
        size += _growth(type_id, size, descriptor)
    return size


def _growth(compound: h5t.TypeID, before: int, descriptor: int) -> int:
    """Return how many more bytes the members before an offset of a compound type take in the file than in memory."""
    numbers = (number for number in range(compound.get_nmembers()) if compound.get_member_offset(number) < before)
    members = map(compound.get_member_type, numbers)
    return sum(_stored_size(member, descriptor) - member.get_size() for member in members)


def _stored_offset(type_id: h5t.TypeID, members: tuple[str, ...], descriptor: int) -> int:
    """Return the offset of a leaf's descriptor within a stored element."""
    if type_id.get_class() != h5t.COMPOUND:
        return 0
    number = type_id.get_member_index(encode(members[0]))
    offset: int = type_id.get_member_offset(number)
    inner = _stored_offset(type_id.get_member_type(number), members[1:], descriptor)
    return offset + _growth(type_id, offset, descriptor) + inner


def through_filters(dataset: h5d.DatasetID, lengths: Node, box: Box, fallback: Fallback) -> Array:
    """Read a box of lengths from chunks that only HDF5 can decode.

    Each chunk is copied into a twin dataset in memory, which has the same filters and holds plain bytes.
    """
    chunks = lengths.placement.chunks
    records = np.empty(chunks, lengths.leaf.record)
    out = np.empty(tuple(map(len, box)), _LENGTH)
    twins: dict[int, h5d.DatasetID] = {}
    with h5py.File(io.BytesIO(), "w") as file:
        for cuts in itertools.product(*map(on_grid, box, chunks)):
            target = tuple(slice(*cut) for cut in cuts)
            part = tuple(indices[cut] for indices, cut in zip(box, target, strict=True))
            corner = tuple(indices[0] // chunk * chunk for indices, chunk in zip(part, chunks, strict=True))
            try:
                skipped, data = dataset.read_direct_chunk(corner)
                if skipped not in twins:
                    twins[skipped] = _twin(file, dataset, skipped, records)
                twin = twins[skipped]
                twin.write_direct_chunk((0,) * len(chunks), data)
                twin.read(h5s.ALL, h5s.ALL, records, twin.get_type())
                out[target] = records[MEMBER][tuple(map(as_slice, part, corner))]
            except (*HDF5_ERRORS, MemoryError):  # as for a chunk that was never written
                out[target] = fallback(lengths, part)
    return out


def _twin(file: h5py.File, dataset: h5d.DatasetID, skipped: int, records: Array) -> h5d.DatasetID:
    """Create a dataset of one chunk, with those filters of another dataset that a chunk did not skip."""
    original = dataset.get_create_plist()
    plist = h5p.create(h5p.DATASET_CREATE)
    plist.set_chunk(records.shape)
    for number in range(original.get_nfilters()):
        if not skipped >> number & 1:
            code, flags, values, _ = original.get_filter(number)
            plist.set_filter(code, flags, values)
    return h5d.create(file.id, None, h5t.create(h5t.OPAQUE, records.itemsize), h5s.create_simple(records.shape), plist)
