"""How a dataset is stored, whether all its bytes are there, and whether they can be read without HDF5."""

import array
import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import h5py
from h5py import h5d, h5f, h5p, h5s, h5z

from h5convert.common.words import count, decode, encode
from h5convert.hdf5.external_data import check_external, check_virtual
from h5convert.hdf5.files import HDF5_ERRORS, Unreadable
from h5convert.hdf5.tree import Tree
from h5convert.model.catalog import Filter, Placement
from h5convert.storage.local import Descriptor

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
FEW_CHUNKS = 16  # the scan indexes up to this many itself, so that no task has to open the file with HDF5
_MOST_CHUNKS = 1 << 21  # the index of more would not fit a job's memory
_DEEPEST_VIRTUAL = 8


def examine(
    tree: Tree, dataset: h5d.DatasetID, path: str, shape: tuple[int, ...], itemsize: int, depth: int = 0
) -> tuple[Placement, Any, int]:
    """A dataset's placement, its address, and its bytes in the file. Raises Unreadable."""
    home = tree.home(dataset)
    linked = "" if home == tree.file else home
    offset, stored = dataset.get_offset(), dataset.get_storage_size()
    # Behind a user block, a dataset that was never written has an offset too. So the size must be right.
    if offset is not None and stored and stored == math.prod(shape) * itemsize:
        return _interned(Placement("contiguous", itemsize, direct=True, home=linked)), offset, stored

    plist = dataset.get_create_plist()
    layout, address = plist.get_layout(), None
    placement = Placement("compact" if layout == h5d.COMPACT else "contiguous", itemsize, home=linked)
    if layout == h5d.CHUNKED:
        placement, address = _chunked(tree, dataset, path, shape, plist, placement)
    elif layout == h5d.VIRTUAL:
        placement = placement._replace(kind="virtual")
        check_virtual(tree, dataset, path, plist, functools.partial(_examine_source, depth=depth + 1))
    elif plist.get_external_count():
        prefix = check_external(tree, home, plist, math.prod(shape) * itemsize, beside_file=not depth)
        placement = placement._replace(kind="external", prefix=prefix)
    elif not stored and all(shape):
        tree.warn(path, "it was never written, and reads as its fill value")
    return _interned(placement), address, stored


def _examine_source(tree: Tree, source: h5d.DatasetID, path: str, depth: int) -> None:
    if depth > _DEEPEST_VIRTUAL:
        raise Unreadable(f"virtual datasets nest more than {_DEEPEST_VIRTUAL} deep, or in a circle")
    examine(tree, source, path, source.shape, source.get_type().get_size(), depth)


@functools.lru_cache(1024)
def _interned(placement: Placement) -> Placement:
    return placement


def _chunked(
    tree: Tree, dataset: h5d.DatasetID, path: str, shape: tuple[int, ...], plist: h5p.PropDCID, placement: Placement
) -> tuple[Placement, bytes | None]:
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
    codes = [each.id for each in filters]
    direct = set(codes) <= {DEFLATE, SHUFFLE, FLETCHER32} and codes.count(DEFLATE) <= 1
    indexed = direct and total <= _MOST_CHUNKS and _index_holds(tree, dataset, bool(placement.home or tree.user_block))
    index = chunk_index(dataset) if indexed and total <= FEW_CHUNKS else None
    written = dataset.get_num_chunks() if index is None else len(index) // (3 + len(shape))
    if written < total:
        tree.warn(
            path, f"{total - written:,} of {count(total, 'chunk')} were never written, and read as the fill value"
        )
    edges = bool(filters) and any(size % chunk for size, chunk in zip(shape, chunks, strict=True))
    placement = placement._replace(
        kind="chunked",
        chunks=chunks,
        filters=filters,
        direct=direct,
        indexed=indexed,
        raw_edges=edges and _may_skip_edges(plist),
    )
    return placement, None if index is None else index.tobytes()


def has_filter(code: int) -> bool:
    if not h5z.filter_avail(code):
        import hdf5plugin  # noqa: F401 (registers its filters)
    return bool(h5z.filter_avail(code))


def _index_holds(tree: Tree, dataset: h5d.DatasetID, may_have_user_block: bool) -> bool:
    """Whether HDF5's list of chunks can be trusted."""
    # It has wrong coordinates if the only unlimited axis is not the first.
    unlimited = [size == h5s.UNLIMITED for size in dataset.get_space().get_simple_extent_dims(True)]
    if not hasattr(dataset, "chunk_iter") or (sum(unlimited) == 1 and not unlimited[0]):
        return False
    if not may_have_user_block:
        return True
    # Some versions leave a user block out of the addresses, so try one.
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


def open_dataset(file: h5f.FileID, path: str, placement: Placement, cache: int) -> h5d.DatasetID:
    """Open a dataset for reading through HDF5, with a chunk cache of this size."""
    for each in placement.filters:
        has_filter(each.id)
    if placement.kind == "virtual":
        import hdf5plugin  # noqa: F401 (its sources may need any filter)
    access = h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(10_007, cache, 0.75)
    if placement.prefix:
        access.set_efile_prefix(os.fsencode(placement.prefix))
    return h5d.open(file, encode(path), access)
