"""Checks data that lies in other files. HDF5 reads whatever is missing there as zeros or fill, in silence."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator

import numpy as np
from h5py import h5d, h5p, h5s

from h5convert.errors import BadSource
from h5convert.hdf5.files import HDF5_ERRORS, Unreadable, beside
from h5convert.hdf5.tree import Absent, Dangling, Tree

_LONGEST_GAP = 100  # how far past the last numbered source to look for more

Examine = Callable[[Tree, h5d.DatasetID, str], object]


def check_external(tree: Tree, home: str, plist: h5p.PropDCID, size: int, beside_file: bool) -> str:
    """Returns the folder in which relative names are to be found."""
    slots = [plist.get_external(number) for number in range(plist.get_external_count())]
    names = [os.fsdecode(name) for name, _, _ in slots]
    forced = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", os.path.dirname(home))
    folders = [forced] if forced else [os.path.dirname(home)] * beside_file + [os.getcwd()]
    folder = next((each for each in folders if os.path.exists(os.path.join(each, names[0]))), folders[0])
    for name, (_, offset, room) in zip(names, slots, strict=True):
        used, file = min(size, room), os.path.abspath(os.path.join(folder, name))
        size -= used
        if used:
            tree.depend(file)
            if not os.path.isfile(file):
                raise Unreadable(f"its values lie in the external file {file}, which is missing. Restore that file")
            if (found := os.path.getsize(file)) < offset + used:
                raise Unreadable(
                    f"its values lie in the external file {file}, which is too short: "
                    f"it has {found:,} of {offset + used:,} bytes. Restore that file"
                )
    return folder


def check_virtual(tree: Tree, dataset: h5d.DatasetID, path: str, plist: h5p.PropDCID, examine: Examine) -> None:
    """Open and `examine` every source."""
    home, shape, mapped = tree.home(dataset), dataset.shape, 0
    for number in range(plist.get_virtual_count()):
        names = plist.get_virtual_filename(number), plist.get_virtual_dsetname(number)
        target, space = plist.get_virtual_vspace(number), plist.get_virtual_srcspace(number)
        needed = _points(target, shape)
        mapped += needed
        blocks = _numbered_sources(tree, home, names, target, shape) if any("%b" in name for name in names) else 1
        for block in range(blocks):
            file, inner = _source(home, names, block)
            with _opened(tree, file, inner) as (other, source):
                if not _fits(space, source.shape, needed // blocks):
                    raise Unreadable(f"it is too short, or does not fit: its shape is {source.shape}. Restore it")
                if _narrows(source, dataset):
                    tree.warn(path, f"HDF5 clips or rounds the {source.dtype} of {file}::{inner} to {dataset.dtype}")
                examine(other, source, inner)
    if mapped < math.prod(shape):
        tree.warn(path, f"{math.prod(shape) - mapped:,} values have no virtual source, and read as the fill value")


def _source(home: str, names: tuple[str, str], block: int) -> tuple[str, str]:
    file, path = (name.replace("%b", str(block)).replace("%%", "%") for name in names)
    candidates = [home] if file == "." else beside(home, file, "HDF5_VDS_PREFIX")
    return next(filter(os.path.exists, candidates), candidates[0]), "/" + path.strip("/")


@contextlib.contextmanager
def _opened(tree: Tree, file: str, path: str) -> Iterator[tuple[Tree, h5d.DatasetID]]:
    what = f"its virtual source {file}::{path}"
    tree.depend(file)
    if not os.path.exists(file):
        raise Unreadable(f"{what} is missing. Restore that file")
    try:
        other = Tree(file, tree.scan)
    except BadSource as error:
        raise Unreadable(f"{what} cannot be read: {error.cause.rstrip('.')}") from None
    try:
        source = other.get(path)
        if not isinstance(source, h5d.DatasetID) or source.shape is None:
            raise Absent
        yield other, source
    except (Absent, Dangling):
        raise Unreadable(f"{what} is missing: that file has no such dataset. Restore it") from None
    except Unreadable as error:
        raise Unreadable(f"{what}: {error}") from None
    finally:
        for each in list(other.depends):
            tree.depend(each)
        other.close()


def _numbered_sources(
    tree: Tree, home: str, names: tuple[str, str], target: h5s.SpaceID, shape: tuple[int, ...]
) -> int:
    """How many there are. HDF5 ends the dataset at the first that is missing, so look past that."""
    starts, strides, counts, _ = target.get_regular_hyperslab()
    axis = counts.index(h5s.UNLIMITED)
    blocks = len(range(starts[axis], shape[axis], strides[axis]))
    missing = _source(home, names, blocks)
    tree.depend(missing[0])
    for later in (_source(home, names, block) for block in range(blocks, blocks + _LONGEST_GAP)):
        if os.path.exists(later[0]) and ("%b" in names[0] or _has(tree, *later)):
            raise Unreadable(
                f"its virtual source {'::'.join(missing)} is missing or unreadable, so the data would end there, "
                f"though {'::'.join(later)} exists. Restore it"
            )
    return blocks


def _has(tree: Tree, file: str, path: str) -> bool:
    with contextlib.suppress(Unreadable), _opened(tree, file, path):
        return True
    return False


def _is_unlimited(space: h5s.SpaceID) -> bool:
    regular = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return bool(regular) and any(h5s.UNLIMITED in each for each in space.get_regular_hyperslab()[2:])


def _points(space: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """How much of a dataset of this shape a selection takes."""
    if not _is_unlimited(space):
        return int(space.get_select_npoints())
    points = 1
    for size, start, stride, count, block in zip(shape, *space.get_regular_hyperslab(), strict=False):
        room = max(size - start, 0)
        if block == h5s.UNLIMITED:
            points *= room
        else:
            points *= room // stride * block + min(room % stride, block) if count == h5s.UNLIMITED else count * block
    return points


def _fits(space: h5s.SpaceID, shape: tuple[int, ...], needed: int) -> bool:
    if _is_unlimited(space):
        return _points(space, shape) >= needed
    if needed and space.get_select_type() == h5s.SEL_HYPERSLABS:
        last = space.get_select_bounds()[1]
        return len(last) == len(shape) and all(index < size for index, size in zip(last, shape, strict=True))
    return not needed or math.prod(shape) == needed


def _narrows(source: h5d.DatasetID, virtual: h5d.DatasetID) -> bool:
    with contextlib.suppress(*HDF5_ERRORS):
        return not np.can_cast(source.dtype, virtual.dtype)
    return False
