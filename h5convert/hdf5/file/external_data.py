"""Checks the other files that external and virtual datasets take their values from.

HDF5 reads whatever is missing there as zeros or as the fill value, and reports nothing.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from h5py import h5d, h5f, h5p, h5s

from h5convert import storage
from h5convert.errors import BadSource
from h5convert.hdf5.file.links import Absent, Dangling
from h5convert.hdf5.file.opening import HDF5_ERRORS, SourceFile, Unreadable, not_from_a_bucket
from h5convert.hdf5.file.tree import Tree
from h5convert.model.boxes import Box
from h5convert.model.catalog import Placement
from h5convert.storage import paths
from h5convert.storage.search import FileSearch, look_for, prefixes_in

_LONGEST_GAP = 100  # how far past the last numbered source to look for more
_SUBSTITUTION = re.compile(r"%[%b]")  # in the names of a virtual source: a percent sign, or the number of the block

_Examine = Callable[[Tree, h5d.DatasetID, str], Placement]


def check_external(tree: Tree, home: str, plist: h5p.PropDCID, size: int, beside_file: bool) -> str:
    """Check the raw files that hold a dataset of `size` bytes, and return the folder that their names are
    relative to.
    """
    slots = [plist.get_external(number) for number in range(plist.get_external_count())]
    first_name = os.fsdecode(slots[0][0])
    if not storage.of(home).has_paths:
        raise not_from_a_bucket(f"its values lie in the external file {first_name}")
    folder = _folder_of_raw_files(tree, home, first_name, beside_file)
    for name, offset, room in slots:
        used = min(size, room)
        size -= used
        if used:
            _check_raw_file(tree, paths.absolute(os.fsdecode(name), folder), offset + used)
    return folder


def _folder_of_raw_files(tree: Tree, home: str, name: str, beside_file: bool) -> str:
    """Find the folder of the raw files.

    HDF5 tries only the working directory; with `beside_file`, we try beside the file first.
    """
    forced = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(home))
    if forced:
        folders = [forced]
    elif beside_file:
        folders = [os.path.dirname(home), os.getcwd()]
    else:
        folders = [os.getcwd()]
    for folder in map(paths.absolute, folders):
        file = paths.absolute(name, folder)
        tree.depend(file)
        if os.path.exists(file):
            return folder
    return paths.absolute(folders[0])


def _check_raw_file(tree: Tree, file: str, needed: int) -> None:
    tree.depend(file)
    what = f"its values lie in the external file {file}"
    if not os.path.isfile(file):
        raise Unreadable(f"{what}, which is missing. Restore that file")
    try:
        size = storage.open_file(file).size()
    except OSError as error:
        raise Unreadable(f"{what}, which cannot be read: {error.strerror}", passing=True) from None
    if size < needed:
        raise Unreadable(f"{what}, which is too short: it has {size:,} of {needed:,} bytes. Restore that file")


class _VirtualSource(NamedTuple):
    """A dataset that a virtual one takes values from."""

    lookup: FileSearch
    path: str

    @property
    def file(self) -> str:
        """The location of the source's file or, if it is missing, where it was expected."""
        return self.lookup.found or next(iter(self.lookup.tried))

    def __str__(self) -> str:
        return f"{self.file}::{self.path}"


class _Mapping(NamedTuple):
    """One rule of a virtual dataset. With `%b` in a name, it stands for a numbered series of sources."""

    home: SourceFile
    file: str
    path: str

    @property
    def is_numbered(self) -> bool:
        return _is_numbered(self.file) or _is_numbered(self.path)

    def source(self, block: int) -> _VirtualSource:
        file = _substituted(self.file, block)
        path = "/" + _substituted(self.path, block).strip("/")
        origin = self.home.location
        if file == ".":
            return _VirtualSource(FileSearch(file, origin, {}), path)
        if not storage.of(origin).has_paths:
            raise not_from_a_bucket(f"it is a virtual dataset with a source in {file}")
        prefixes = [each.replace("${ORIGIN}", os.path.dirname(origin)) for each in prefixes_in("HDF5_VDS_PREFIX")]
        return _VirtualSource(look_for(file, origin, prefixes), path)


def _is_numbered(name: str) -> bool:
    return "%b" in _SUBSTITUTION.findall(name)


def _substituted(name: str, block: int) -> str:
    return _SUBSTITUTION.sub(lambda match: str(block) if match[0] == "%b" else "%", name)


def check_virtual(
    tree: Tree, dataset: h5d.DatasetID, path: str, plist: h5p.PropDCID, examine: _Examine
) -> list[Box] | None:
    """Open and `examine` every source of a virtual dataset.

    Return boxes that enclose the values which were written, or None if all were.
    """
    home = tree.source_of(dataset)
    shape = dataset.shape
    unmapped = math.prod(shape)
    has_gaps = False
    written = []
    borrowed: dict[tuple[str, str, Box], int] = {}  # what is mapped twice counts once
    for number in range(plist.get_virtual_count()):
        mapping = _Mapping(home, plist.get_virtual_filename(number), plist.get_virtual_dsetname(number))
        filled = plist.get_virtual_vspace(number)
        taken = plist.get_virtual_srcspace(number)
        needed = _points(filled, shape)
        unmapped -= needed
        blocks = _count_numbered(tree, mapping, filled, shape) if mapping.is_numbered else 1
        for source in map(mapping.source, range(blocks)):
            with _opened(tree, home, source) as (other, values):
                if not _fits(taken, values.shape, needed // blocks):
                    raise Unreadable(f"it is too short, or does not fit: its shape is {values.shape}. Restore it")
                if _narrows(values, dataset):
                    tree.warn(path, f"HDF5 clips or rounds the {values.dtype} of {source} to {dataset.dtype}")
                placement = examine(other, values, source.path)
                if needed:
                    box = _bounds(taken, values.shape)
                    has_gaps |= placement.has_gaps
                    written.append(_up_to_the_gap(_bounds(filled, shape), box, placement))
                    borrowed[other.file, source.path, box] = needed // blocks * values.get_type().get_size()
    for (file, _, _), nbytes in borrowed.items():
        tree.scan.borrowed[file] += nbytes
    return written if unmapped > 0 or has_gaps else None


def _up_to_the_gap(filled: Box, taken: Box, source: Placement) -> Box:
    """Shorten a box of a virtual dataset by the rows at its end that its source has never written."""
    gaps = source.unwritten[0] if source.unwritten else ()
    if not gaps or list(map(len, filled)) != list(map(len, taken)) or gaps[-1].stop < taken[0].stop:
        return filled
    return (filled[0][: max(0, gaps[-1].start - taken[0].start)], *filled[1:])


def _bounds(selection: h5s.SpaceID, shape: tuple[int, ...]) -> Box:
    if selection.get_select_type() != h5s.SEL_HYPERSLABS:
        return tuple(map(range, shape))
    try:
        firsts, lasts = selection.get_select_bounds()
    except HDF5_ERRORS:  # it is unlimited
        return tuple(map(range, shape))
    return tuple(range(first, min(last + 1, size)) for first, last, size in zip(firsts, lasts, shape, strict=True))


@contextlib.contextmanager
def _opened(tree: Tree, home: SourceFile, source: _VirtualSource) -> Iterator[tuple[Tree, h5d.DatasetID]]:
    what = f"its virtual source {source}"
    tree.depend_on_all(source.lookup.tried)
    if source.lookup.found is None:
        raise Unreadable(f"{what} is missing. Restore that file")
    try:
        other = Tree(source.file, tree.scan, home.stamp)
    except BadSource as error:
        raise Unreadable(f"{what} cannot be read: {error.cause.rstrip('.')}", error.passing) from None
    try:
        dataset = other.get(source.path)
        if not isinstance(dataset, h5d.DatasetID) or dataset.shape is None:
            raise Absent
        for file in (other.source_of(other.get("/")), other.source_of(dataset)):
            _check_hdf5_can_open(home, file)
        yield other, dataset
    except (Absent, Dangling):
        raise Unreadable(f"{what} is missing: that file has no such dataset. Restore it") from None
    except Unreadable as error:
        raise Unreadable(f"{what}: {error}", error.passing) from None
    except BadSource as error:
        raise Unreadable(f"{what}: {error.cause.rstrip('.')}", error.passing) from None
    finally:
        tree.depend_on_all(dict(other.depends))
        other.close()


def _check_hdf5_can_open(home: SourceFile, source: SourceFile) -> None:
    """Refuse a source that HDF5 will fail to open, as it does so with the settings of the virtual dataset's file."""
    if source.location == home.location:
        return
    if source.stamp:
        raise not_from_a_bucket(f"it links to {source.location}")
    if source.locking == home.locking:
        return
    is_open_elsewhere = h5f.get_obj_count(source.handle, h5f.OBJ_FILE) > 1
    if source.locking or is_open_elsewhere:
        raise Unreadable("this process has that file open with another `locking`. Close it first", passing=True)


def _count_numbered(tree: Tree, mapping: _Mapping, filled: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """Count the sources of a numbered series.

    HDF5 ends the dataset at the first missing one, so refuse a series with a gap.
    """
    starts, strides, counts, _ = filled.get_regular_hyperslab()
    axis = counts.index(h5s.UNLIMITED)
    blocks = len(range(starts[axis], shape[axis], strides[axis]))
    missing = mapping.source(blocks)
    tree.depend_on_all(missing.lookup.tried)
    for later in map(mapping.source, range(blocks, blocks + _LONGEST_GAP)):
        if later.lookup.found and (_is_numbered(mapping.file) or _has_dataset(tree, mapping.home, later)):
            raise Unreadable(
                f"its virtual source {missing} is missing or unreadable, so the data would end there, "
                f"though {later} exists. Restore it",
                passing=missing.lookup.found is not None,  # it may be locked, or still being written
            )
    return blocks


def _has_dataset(tree: Tree, home: SourceFile, source: _VirtualSource) -> bool:
    try:
        with _opened(tree, home, source):
            return True
    except Unreadable:
        return False


def _is_unlimited(space: h5s.SpaceID) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5s.UNLIMITED in counts or h5s.UNLIMITED in blocks


def _points(space: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """Return how many elements of a dataset of this shape a selection takes."""
    if not _is_unlimited(space):
        return int(space.get_select_npoints())
    points = 1
    # On each axis it takes `count` blocks of `block` indices, one every `stride`, from `start` on.
    for size, start, stride, count, block in zip(shape, *space.get_regular_hyperslab(), strict=False):
        room = max(size - start, 0)
        if block == h5s.UNLIMITED:
            points *= room
        elif count == h5s.UNLIMITED:
            whole_strides, rest = divmod(room, stride)
            points *= whole_strides * block + min(rest, block)
        else:
            points *= count * block
    return points


def _fits(taken: h5s.SpaceID, shape: tuple[int, ...], needed: int) -> bool:
    """Return whether a source of this shape has the `needed` values at the place where a mapping takes them."""
    if not needed:
        return True
    if _is_unlimited(taken):
        return _points(taken, shape) >= needed
    if taken.get_select_type() != h5s.SEL_HYPERSLABS:  # all of it
        return math.prod(shape) == needed
    _, last = taken.get_select_bounds()
    return len(last) == len(shape) and all(index < size for index, size in zip(last, shape, strict=True))


def _narrows(source: h5d.DatasetID, virtual: h5d.DatasetID) -> bool:
    try:
        return not np.can_cast(source.dtype, virtual.dtype)
    except HDF5_ERRORS:  # numpy lacks one of the types
        return False
