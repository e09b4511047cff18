"""Reads boxes through HDF5 itself: everything that the direct decoder cannot prove safe."""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from h5convert.common.memory import Array, Lru
from h5convert.common.words import encode, short_path
from h5convert.errors import BadSource, Failed
from h5convert.hdf5.file import remote, types
from h5convert.hdf5.file.chunk_index import is_written
from h5convert.hdf5.file.links import Absent, Dangling, HardLink, LinkFollower, through_link
from h5convert.hdf5.file.opening import HDF5_ERRORS, detail, error_number, open_source
from h5convert.hdf5.file.placement import has_filter, load_plugins
from h5convert.hdf5.read import geometry
from h5convert.model.boxes import Box, on_grid, with_axis
from h5convert.model.catalog import Leaf, Node
from h5convert.storage.base import Stamp
from h5convert.storage.machine import descriptor_budget, has_spare_descriptors
from h5convert.storage.ranges import RemoteFile

_CACHE_SLOTS = 10_007  # of HDF5's chunk cache; a prime, as its manual advises
_CACHE_PREEMPTION = 0.75  # HDF5's default
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EACCES, errno.EMFILE, errno.ENFILE)


_DEFAULT_TRANSFER = 0  # H5P_DEFAULT


def unreadable(node: Node, box: Box, cause: str) -> BadSource:
    """Return the error for a box whose values are damaged."""
    rows = f"rows {box[0][0]:,} to {box[0][-1]:,}" if box else "its value"
    return BadSource(node.file, node.path, f"{rows} cannot be read: {cause}. Restore the file from a copy.")


def _tried_to_write(error: BaseException) -> bool:
    """Return whether HDF5 failed because it tried to write the fill value of unwritten text to a read-only file."""
    return "no write intent" in str(error)


def _lacks_a_chunk(dataset: h5d.DatasetID, chunks: tuple[int, ...], box: Box) -> bool:
    numbers = itertools.product(*map(geometry.chunk_numbers, box, chunks))
    return not all(is_written(dataset, np.multiply(each, chunks).tolist()) for each in numbers)


def open_dataset(links: LinkFollower, node: Node, chunk_cache: int) -> h5d.DatasetID:
    """Open a node's dataset for reading through HDF5, with a chunk cache of this many bytes."""
    placement = node.placement
    for each in placement.filters:
        has_filter(each.id)
    if placement.kind == "virtual":
        load_plugins()  # its sources may need any filter
    access = h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(_CACHE_SLOTS, chunk_cache, _CACHE_PREEMPTION)
    if placement.prefix:
        access.set_efile_prefix(os.fsencode(placement.prefix))
    if not placement.home and not placement.stamp:  # it stays within a local file, so HDF5 may follow the path
        with contextlib.suppress(KeyError):  # unless AnnData stores it under a number
            return h5d.open(links.source.handle, encode(node.path), access)
    return h5d.open(*_as_scanned(links, node), access)


def _as_scanned(links: LinkFollower, node: Node) -> HardLink:
    """Follow a node's path, and raise unless it still leads into the file that was scanned."""
    home = node.placement.home or node.file
    changed = Failed(f"{home}: it changed while it was being read. Run the command again once it is at rest.")
    try:
        link = links.resolve(node.path)
    except BadSource as error:
        raise through_link(node.file, node.path, error) from None
    except (Absent, Dangling):
        raise changed from None
    source = links.source_of(link.group)
    if source.location != home or source.stamp != node.placement.stamp:
        raise changed
    return link


class _Mappings(NamedTuple):
    """The mappings of a virtual dataset: for each, the number of its source file and the corners of the box that it
    fills.
    """

    files: Array
    firsts: Array
    lasts: Array

    def files_in(self, box: Box) -> set[int]:
        starts_in_time = self.firsts <= [indices[-1] for indices in box]
        ends_late_enough = self.lasts >= [indices[0] for indices in box]
        return set(self.files[(starts_in_time & ends_late_enough).all(axis=1)].tolist())


def _mappings_of(dataset: h5d.DatasetID, shape: tuple[int, ...]) -> _Mappings:
    plist = dataset.get_create_plist()
    count = plist.get_virtual_count()
    files = np.zeros(count, np.int64)
    firsts = np.zeros((count, len(shape)), np.int64)
    lasts = np.full((count, len(shape)), shape, np.int64)
    numbers: dict[str, int] = {}
    for mapping in range(count):
        files[mapping] = numbers.setdefault(plist.get_virtual_filename(mapping), len(numbers))
        with contextlib.suppress(*HDF5_ERRORS):  # an unlimited or empty selection has no bounds, and keeps the widest
            first, last = plist.get_virtual_vspace(mapping).get_select_bounds()
            firsts[mapping] = first
            lasts[mapping] = list(map(min, last, shape))
    return _Mappings(files, firsts, lasts)


class LibraryReader:
    """Reads through HDF5. It keeps one dataset open, with its chunk cache."""

    def __init__(self, cache: int) -> None:
        """`cache` is the size of the chunk cache in bytes."""
        self.warnings: set[str] = set()
        self._cache = cache
        self._objects: Lru[RemoteFile] = Lru(256)
        self._links: LinkFollower | None = None
        self._dataset: h5d.DatasetID | None = None
        # These describe the open dataset.
        self._opened: tuple[str, str] | None = None
        self._memory_types: dict[tuple[str, ...], tuple[h5t.TypeID, tuple[str, ...]]] = {}
        self._mappings: _Mappings | None = None
        self._open_sources: set[int] = set()

    def close(self) -> None:
        self._close_dataset()
        if self._links:
            self._links.close()
            self._links = None

    def _close_dataset(self) -> None:
        """Close the open dataset. HDF5 then closes its virtual sources too."""
        self._dataset = None
        self._open_sources = set()

    def object_of(self, node: Node) -> RemoteFile:
        """Return the object in a bucket that holds a node's values."""
        assert node.placement.stamp is not None
        return self._object(node.placement.home or node.file, node.placement.stamp)

    def _object(self, url: str, stamp: Stamp) -> RemoteFile:
        key = (url, stamp)
        return self._objects.get(key) or self._objects.put(key, remote.open_object(url, stamp))

    def dataset(self, node: Node) -> h5d.DatasetID:
        """Return a node's dataset, and close the one that was open before."""
        if self._opened != (node.file, node.path):
            self._close_dataset()  # first, since HDF5 shares an open dataset, and with it the old access properties
            self._opened = (node.file, node.path)
            self._memory_types = {}
            self._mappings = None
        if self._dataset is None:
            if self._links is None or self._links.source.location != node.file:
                self.close()
                stamp = None if node.placement.home else node.placement.stamp
                self._links = LinkFollower(open_source(node.file, stamp, self._object), self._object)
            self._dataset = open_dataset(self._links, node, self._cache)
        return self._dataset

    def read(self, node: Node, box: Box) -> Array:
        """Return the elements of an ascending, non-empty box as they are stored."""
        parts = geometry.in_few_chunks(box, node.placement.chunks)
        return geometry.assemble(box, ((part, self._read_or_explain(node, part)) for part in parts))

    def _read_or_explain(self, node: Node, box: Box) -> Array:
        try:
            if node.placement.kind == "virtual":
                return self._read_virtual(node, box)
            # First, since a chunk that has been read counts as written while HDF5 keeps it in its cache.
            if node.placement.is_uncounted and _lacks_a_chunk(self.dataset(node), node.placement.chunks, box):
                unwritten = "some chunks were never written, and read as the fill value"
                self.warnings.add(f"{short_path(node.file)}: {node.path}: {unwritten}")
            return self._read(node, box)
        except HDF5_ERRORS as error:
            if _tried_to_write(error) and node.leaf.element == "text" and not node.leaf.members:
                with contextlib.suppress(*HDF5_ERRORS):
                    return self._read_around_fill(node, box)
            number = error_number(error)
            if number in _PASSING_ERRORS:  # no fault of the file, so the run stops and can be resumed
                raise OSError(number, os.strerror(number), node.file) from None
            raise unreadable(node, self._first_failing(node, box), detail(error)) from None

    def _first_failing(self, node: Node, box: Box) -> Box:
        """Return the rows of the first chunk in a box that cannot be read."""
        if not node.placement.chunks:
            return box
        for start, stop in on_grid(box[0], node.placement.chunks[0]):
            part = with_axis(box, 0, box[0][start:stop])
            try:
                self._read(node, part)
            except HDF5_ERRORS:
                return part
        return box

    def _read(self, node: Node, box: Box) -> Array:
        dataset = self.dataset(node)
        leaf = node.leaf
        if leaf.members not in self._memory_types:
            self._memory_types[leaf.members] = types.memory_type(dataset.get_type(), leaf)
        memory_type, inner_members = self._memory_types[leaf.members]
        shape = tuple(map(len, box))
        in_file = dataset.get_space()
        if box:
            starts = tuple(indices.start for indices in box)
            steps = tuple(indices.step for indices in box)
            in_file.select_hyperslab(starts, shape, steps)
            in_memory = h5s.create_simple(shape)
        else:
            in_memory = h5s.create(h5s.SCALAR)
        out = types.blank(leaf, shape)
        read_leaf(dataset, in_memory, in_file, out, memory_type, leaf)
        return types.unwrap_sequences(out, leaf, inner_members)

    def _read_around_fill(self, node: Node, box: Box) -> Array:
        """Read text chunk by chunk, and give the fill value for each chunk that HDF5 would try to write."""
        out = types.blank(node.leaf, tuple(map(len, box)))
        for cuts in itertools.product(*map(on_grid, box, node.placement.chunks or node.shape)):
            place = tuple(slice(start, stop) for start, stop in cuts)
            try:
                out[place] = self._read(node, geometry.part_at(box, place))
            except HDF5_ERRORS as error:
                if not _tried_to_write(error):
                    raise
                out[place] = h5py.Dataset(self.dataset(node)).fillvalue
        return out

    def _read_virtual(self, node: Node, box: Box) -> Array:
        """Read a virtual dataset from a few sources at a time.

        HDF5 keeps every source open, and silently gives the fill value once it runs out of file descriptors.
        """
        if self._mappings is None or self._opened != (node.file, node.path):
            self._mappings = _mappings_of(self.dataset(node), node.shape[: len(box)])
        files_in = self._mappings.files_in
        sources = files_in(box)
        splits = {axis: geometry.halves(box, axis) for axis, indices in enumerate(box) if len(indices) > 1}
        # The sources of both halves together. A split that helps has fewer than twice those of the whole.
        costs = {axis: sum(len(files_in(half)) for half in halves) for axis, halves in splits.items()}
        split_helps = any(cost < 2 * len(sources) for cost in costs.values())
        if len(sources) <= descriptor_budget() or not split_helps:
            values = self._read_within_descriptors(node, box, sources)
            if values is not None:
                return values
        if not splits:
            raise OSError(errno.EMFILE, "too many files are open for its virtual sources; raise `ulimit -n`")
        best = min(splits, key=lambda axis: (costs[axis], -len(box[axis])))
        return np.concatenate([self._read_virtual(node, half) for half in splits[best]], best)

    def _read_within_descriptors(self, node: Node, box: Box, sources: set[int]) -> Array | None:
        """Read a box, or return None if descriptors ran short.

        Nested and numbered sources are more files than the mappings show.
        """
        if len(self._open_sources | sources) > descriptor_budget():
            self._close_dataset()
        self._open_sources |= sources
        try:
            values = self._read(node, box)
            if has_spare_descriptors():
                return values
        except HDF5_ERRORS:
            if has_spare_descriptors():
                raise
        self._close_dataset()
        return None


def read_leaf(
    dataset: h5d.DatasetID, in_memory: h5s.SpaceID, in_file: h5s.SpaceID, out: Array, wanted: h5t.TypeID, leaf: Leaf
) -> None:
    """Read one leaf of a dataset into a blank array. `wanted` is its `types.memory_type`.

    For one member of a compound, h5py also loads every member of variable length. So then we call HDF5 ourselves.
    """
    if not _would_load_others(dataset, leaf) or not _read_alone(dataset, in_memory, in_file, out, wanted, leaf):
        dataset.read(in_memory, in_file, out, wanted)  # after a failure too, since h5py tells the cause


def _would_load_others(dataset: h5d.DatasetID, leaf: Leaf) -> bool:
    if not leaf.members:
        return False
    return any(not other.width and other.members != leaf.members for other in types.leaves(dataset.get_type()))


def _read_alone(
    dataset: h5d.DatasetID, in_memory: h5s.SpaceID, in_file: h5s.SpaceID, out: Array, wanted: h5t.TypeID, leaf: Leaf
) -> bool:
    """Read a leaf with HDF5's own `H5Dread`, and return whether that succeeded."""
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
    """Return `H5Dread` from the very library that h5py uses, or None if it cannot be found."""
    try:
        function = ctypes.PyDLL(h5py.defs.__file__).H5Dread
    except (OSError, AttributeError):
        return None
    function.argtypes = [*[ctypes.c_int64] * 5, ctypes.c_void_p]
    return function
