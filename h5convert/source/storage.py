"""How a dataset is stored, whether all its bytes are there, and whether they can be read without HDF5."""

import array
import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import h5py
from h5py import h5d, h5p, h5s, h5z

from h5convert.errors import BadSource
from h5convert.plan.catalog import Filter, Storage
from h5convert.source.files import HDF5_ERRORS, beside
from h5convert.source.tree import Absent, Dangling, Tree
from h5convert.system import Descriptor
from h5convert.words import count, decode, encode, short_path

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
FEW_CHUNKS = 16  # the scan indexes up to this many itself, so that no task has to open the file with HDF5
_DEEPEST_VIRTUAL = 8


class Unreadable(Exception):
    """Why a dataset's values cannot be had, and the remedy."""


def examine(
    tree: Tree, dataset: h5d.DatasetID, path: str, shape: tuple[int, ...], itemsize: int, depth: int = 0
) -> tuple[Storage, Any, int]:
    """A dataset's storage, its address, and its bytes in the file. Raises Unreadable."""
    home = tree.home(dataset)
    linked = "" if home == tree.file else home
    offset, stored = dataset.get_offset(), dataset.get_storage_size()
    # Behind a user block, a dataset that was never written has an offset too. So the size must be right.
    if offset is not None and stored and stored == math.prod(shape) * itemsize:
        return _interned(Storage("contiguous", itemsize, direct=True, home=linked)), offset, stored

    plist = dataset.get_create_plist()
    layout, address = plist.get_layout(), None
    storage = Storage("compact" if layout == h5d.COMPACT else "contiguous", itemsize, home=linked)
    if layout == h5d.CHUNKED:
        storage, address = _chunked(tree, dataset, path, shape, plist, storage)
    elif layout == h5d.VIRTUAL:
        storage = storage._replace(kind="virtual")
        _check_virtual(tree, home, path, shape, plist, depth)
    elif plist.get_external_count():
        prefix = _check_external(tree, home, plist, math.prod(shape) * itemsize, beside_file=not depth)
        storage = storage._replace(kind="external", prefix=prefix)
    elif not stored and all(shape):
        _warn(tree, path, "it was never written, and reads as its fill value")
    return _interned(storage), address, stored


@functools.lru_cache(1024)
def _interned(storage: Storage) -> Storage:
    return storage


def _warn(tree: Tree, path: str, message: str) -> None:
    tree.scan.warnings.append(f"{short_path(tree.file)}: {path}: {message}")


def _chunked(
    tree: Tree, dataset: h5d.DatasetID, path: str, shape: tuple[int, ...], plist: h5p.PropDCID, storage: Storage
) -> tuple[Storage, bytes | None]:
    chunks = plist.get_chunk()
    described = map(plist.get_filter, range(plist.get_nfilters()))
    filters = tuple(Filter(code, decode(name), values[0] if values else 0) for code, _, values, name in described)
    for each in filters:
        if all(shape) and not has_filter(each.id):
            raise Unreadable(
                f"it needs the filter {each.name or 'without a name'!r} (number {each.id}), which is not installed. "
                "Put its plugin on HDF5_PLUGIN_PATH, or rewrite the file with `h5repack -f GZIP=4`"
            )
    total = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
    direct = _can_decode(dataset, filters) and (
        (not storage.home and not tree.user_block) or _addresses_hold(tree, dataset)
    )
    index = chunk_index(dataset) if direct and total <= FEW_CHUNKS else None
    written = dataset.get_num_chunks() if index is None else len(index) // (3 + len(shape))
    if written < total:
        _warn(
            tree, path, f"{total - written:,} of {count(total, 'chunk')} were never written, and read as the fill value"
        )
    edges = bool(filters) and any(size % chunk for size, chunk in zip(shape, chunks, strict=True))
    storage = storage._replace(
        kind="chunked", chunks=chunks, filters=filters, direct=direct, raw_edges=edges and _may_skip_edges(plist)
    )
    return storage, None if index is None else index.tobytes()


def has_filter(code: int) -> bool:
    if not h5z.filter_avail(code):
        import hdf5plugin  # noqa: F401 (registers its filters)
    return bool(h5z.filter_avail(code))


def _can_decode(dataset: h5d.DatasetID, filters: tuple[Filter, ...]) -> bool:
    codes = [each.id for each in filters]
    if not set(codes) <= {DEFLATE, SHUFFLE, FLETCHER32} or codes.count(DEFLATE) > 1:
        return False
    # HDF5 reports wrong coordinates for the chunks of a dataset whose only unlimited axis is not the first.
    unlimited = [size == h5s.UNLIMITED for size in dataset.get_space().get_simple_extent_dims(True)]
    return hasattr(dataset, "chunk_iter") and (sum(unlimited) != 1 or unlimited[0])


def _addresses_hold(tree: Tree, dataset: h5d.DatasetID) -> bool:
    """Some HDF5 versions leave a user block out of chunk addresses, so try one."""
    first = dataset.chunk_iter(lambda info: info)
    try:
        return first is None or bool(
            Descriptor(tree.home(dataset)).read(first.byte_offset, first.size)
            == dataset.read_direct_chunk(first.chunk_offset)[1]
        )
    except (EOFError, *HDF5_ERRORS):
        return False


def chunk_index(dataset: h5d.DatasetID) -> "array.array[int]":
    """For each written chunk: its address, its size, its mask of skipped filters, and its coordinates."""
    index = array.array("q")
    dataset.chunk_iter(lambda info: index.extend((info[2], info[3], info[1], *info[0])))
    return index


def _may_skip_edges(plist: h5p.PropDCID) -> bool:
    """Whether "don't filter partial chunks" may be set. h5py has no getter, so we ask the library that it uses."""
    options, getter = ctypes.c_uint(), _chunk_options_getter()
    with h5py._objects.phil:
        return getter is None or getter(ctypes.c_int64(plist.id), ctypes.byref(options)) < 0 or options.value != 0


@functools.cache
def _chunk_options_getter() -> Callable[..., int] | None:
    try:
        return ctypes.PyDLL(h5py.defs.__file__).H5Pget_chunk_opts
    except (OSError, AttributeError):
        return None


def _check_external(tree: Tree, home: str, plist: h5p.PropDCID, size: int, beside_file: bool) -> str:
    """HDF5 reads a short raw file as zeros. Returns the folder in which relative names are to be found."""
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


def _check_virtual(tree: Tree, home: str, path: str, shape: tuple[int, ...], plist: h5p.PropDCID, depth: int) -> None:
    """HDF5 reads a source that it cannot open as the fill value, so open each."""
    if depth > _DEEPEST_VIRTUAL:
        raise Unreadable(f"virtual datasets nest more than {_DEEPEST_VIRTUAL} deep, or in a circle")
    mapped = 0
    for number in range(plist.get_virtual_count()):
        names = plist.get_virtual_filename(number), plist.get_virtual_dsetname(number)
        target, space = plist.get_virtual_vspace(number), plist.get_virtual_srcspace(number)
        blocks = _blocks(target, shape) if any("%b" in name for name in names) else 1
        for block in range(blocks):
            file, source = (name.replace("%b", str(block)).replace("%%", "%") for name in names)
            candidates = [home] if file == "." else beside(home, file, "HDF5_VDS_PREFIX")
            file = next(filter(os.path.exists, candidates), candidates[0])
            tree.depend(file)
            _check_virtual_source(tree, file, source, space, _points(target), depth)
        mapped += _points(target) or math.prod(shape) * (target.get_select_type() != h5s.SEL_NONE)
    if mapped < math.prod(shape):
        _warn(tree, path, f"{math.prod(shape) - mapped:,} values have no virtual source, and read as the fill value")


def _points(space: h5s.SpaceID) -> int | None:
    """The size of a selection, or None if it is unlimited."""
    if space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        _, _, counts, blocks = space.get_regular_hyperslab()
        if h5s.UNLIMITED in (*counts, *blocks):
            return None
    return int(space.get_select_npoints())


def _blocks(target: h5s.SpaceID, shape: tuple[int, ...]) -> int:
    """How many numbered sources an unlimited mapping needs to fill the dataset."""
    starts, strides, counts, _ = target.get_regular_hyperslab()
    axis = counts.index(h5s.UNLIMITED)
    return len(range(starts[axis], shape[axis], strides[axis]))


def _check_virtual_source(tree: Tree, file: str, path: str, space: h5s.SpaceID, points: int | None, depth: int) -> None:
    what = f"its virtual source {file}::{path}"
    if not os.path.exists(file):
        raise Unreadable(f"{what} is missing. Restore that file")
    try:
        other = Tree(file, tree.scan)
    except BadSource as error:
        raise Unreadable(f"{what} cannot be read: {error.cause.rstrip('.')}") from None
    try:
        source = other.get("/" + path.strip("/"))
        if not isinstance(source, h5d.DatasetID) or source.shape is None:
            raise Absent
        if points and space.get_select_type() == h5s.SEL_HYPERSLABS:
            last = space.get_select_bounds()[1]
            short = len(last) != len(source.shape) or any(a >= b for a, b in zip(last, source.shape, strict=True))
        else:
            short = bool(points) and math.prod(source.shape) != points
        if short:
            raise Unreadable(f"it has the shape {source.shape}, which does not fit the mapping. Restore that file")
        examine(other, source, path, source.shape, source.get_type().get_size(), depth + 1)
    except (Absent, Dangling):
        raise Unreadable(f"{what} is missing: that file has no such dataset. Restore it") from None
    except Unreadable as error:
        raise Unreadable(f"{what}: {error}") from None
    finally:
        for each in list(other.depends):
            tree.depend(each)
        other.close()


def open_dataset(file: h5py.File, path: str, storage: Storage, cache: int) -> h5d.DatasetID:
    """Open a dataset for reading through HDF5, with a chunk cache of this size."""
    for each in storage.filters:
        has_filter(each.id)
    if storage.kind == "virtual":
        import hdf5plugin  # noqa: F401 (its sources may need any filter)
    access = h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(10_007, cache, 0.75)
    if storage.prefix:
        access.set_efile_prefix(os.fsencode(storage.prefix))
    return h5d.open(file.id, encode(path), access)
