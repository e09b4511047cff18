"""Finds out how a dataset is stored, whether all of it was written, and whether we can decode it without HDF5."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import h5py
from h5py import h5d, h5p, h5z

from h5convert.common.words import decode
from h5convert.format.filters import BLOSC, Filter, can_undo
from h5convert.hdf5.file import chunk_index
from h5convert.hdf5.file.external_data import check_external, check_virtual
from h5convert.hdf5.file.opening import Unreadable
from h5convert.hdf5.file.tree import Tree
from h5convert.limits import LIMITS
from h5convert.model.catalog import Address, ChunkIndex, FileOffset, Placement

_DEEPEST_VIRTUAL = 8
_SNAPPY = 3  # the seventh parameter of the Blosc filter


class Examined(NamedTuple):
    placement: Placement
    address: Address
    stored: int  # bytes in the file


def examine(
    tree: Tree, dataset: h5d.DatasetID, path: str, shape: tuple[int, ...], itemsize: int, depth: int = 0
) -> Examined:
    """Describe how a dataset is stored, or raise Unreadable.

    `depth` counts the virtual datasets through which it was reached.
    """
    source = tree.source_of(dataset)
    home = "" if source.location == tree.file else source.location
    size = math.prod(shape) * itemsize
    offset = dataset.get_offset()
    if (
        source.stream
        and source.stamp
        and offset is None
        and _count_chunks(dataset, shape) > LIMITS.scanned_remote_chunks
    ):
        plist = dataset.get_create_plist()
        last = tuple((size - 1) // length * length for size, length in zip(shape, plist.get_chunk(), strict=True))
        is_uncounted = chunk_index.is_written(dataset, last)  # or else it was made ahead, and must be counted
        placement = Placement("chunked", itemsize, home=home, stamp=source.stamp, is_uncounted=is_uncounted)
        placement, _ = _examine_chunks(tree, dataset, shape, plist, placement)
        return Examined(_interned(placement), None, min(size, source.stamp.size))

    stored = dataset.get_storage_size()
    # Behind a user block, a dataset that was never written has an offset too. So the size must be right.
    if offset is not None and stored and stored == size:
        placement = Placement("contiguous", itemsize, direct=True, home=home, stamp=source.stamp, copy=source.copy)
        return Examined(_interned(placement), FileOffset(offset), stored)

    plist = dataset.get_create_plist()
    layout = plist.get_layout()
    placement = Placement("contiguous", itemsize, home=home, stamp=source.stamp, copy=source.copy)
    address = None
    if layout == h5d.CHUNKED:
        placement, address = _examine_chunks(tree, dataset, shape, plist, placement)
    elif layout == h5d.VIRTUAL:
        written = check_virtual(tree, dataset, path, plist, functools.partial(_examine_source, depth=depth + 1))
        placement = placement._replace(kind="virtual")
        if written is not None:
            unwritten = tuple(_gaps((box[axis] for box in written), size) for axis, size in enumerate(shape))
            placement = placement._replace(has_gaps=True, unwritten=unwritten)
    elif plist.get_external_count():
        prefix = check_external(tree, source.location, plist, size, beside_file=depth == 0)
        placement = placement._replace(kind="external", prefix=prefix)
    elif layout == h5d.COMPACT:
        placement = placement._replace(kind="compact")
    elif not stored and all(shape):
        placement = placement._replace(has_gaps=True, unwritten=tuple((range(size),) for size in shape))
    return Examined(_interned(placement), address, stored)


def _count_chunks(dataset: h5d.DatasetID, shape: tuple[int, ...]) -> int:
    plist = dataset.get_create_plist()
    return math.prod(chunk_index.grid_of(shape, plist.get_chunk())) if plist.get_layout() == h5d.CHUNKED else 0


def _examine_source(tree: Tree, source: h5d.DatasetID, path: str, depth: int) -> Placement:
    if depth > _DEEPEST_VIRTUAL:
        raise Unreadable(f"virtual datasets nest more than {_DEEPEST_VIRTUAL} deep, or in a circle")
    return examine(tree, source, path, source.shape, source.get_type().get_size(), depth).placement


@functools.lru_cache(1024)
def _interned(placement: Placement) -> Placement:
    """Return one shared tuple for equal placements.

    That saves memory and pickling when a file has millions of datasets.
    """
    return placement


def _examine_chunks(
    tree: Tree, dataset: h5d.DatasetID, shape: tuple[int, ...], plist: h5p.PropDCID, placement: Placement
) -> tuple[Placement, ChunkIndex | None]:
    source = tree.source_of(dataset)
    chunks = plist.get_chunk()
    filters = _filters(plist)
    if all(shape):
        _require(filters)
    total = math.prod(chunk_index.grid_of(shape, chunks))
    direct = can_undo(filters) and not _uses_snappy(plist, filters)
    wants_index = direct or source.stream is not None  # the chunks of an object are fetched by us, whoever decodes them
    listable = wants_index and chunk_index.is_listed_rightly(dataset, source)
    indexed = listable and total <= LIMITS.listed_chunks
    index = None
    if placement.is_uncounted:
        written = total  # the reader warns if it is not so
    elif indexed and (source.stream or total <= LIMITS.scanned_chunks):
        rows = chunk_index.list_chunks(dataset)
        written = chunk_index.count_listed(rows, len(shape))
        index = ChunkIndex(rows.tobytes())
    else:
        written = dataset.get_num_chunks()
    has_edges = any(size % chunk for size, chunk in zip(shape, chunks, strict=True))
    raw_edges = bool(filters) and has_edges and _may_skip_edges(plist)
    placement = placement._replace(
        kind="chunked",
        chunks=chunks,
        filters=filters,
        direct=direct,
        indexed=indexed,
        listable=listable,
        has_gaps=written < total or placement.is_uncounted,
        unwritten=_unwritten(dataset, shape, chunks) if written < total else (),
        raw_edges=raw_edges,
    )
    return placement, index


def _unwritten(
    dataset: h5d.DatasetID, shape: tuple[int, ...], chunks: tuple[int, ...]
) -> tuple[tuple[range, ...], ...]:
    """Return, for each axis, the runs of indices that no written chunk touches."""
    starts = chunk_index.written_starts(dataset, shape, chunks)
    by_axis = zip(starts, chunks, shape, strict=True)
    return tuple(_gaps((range(start, start + length) for start in own), size) for own, length, size in by_axis)


def _gaps(runs: Iterable[range], size: int) -> tuple[range, ...]:
    """Return the runs of indices below `size` that none of these runs covers."""
    gaps, reached = [], 0
    for run in (*sorted(runs, key=lambda run: run.start), range(size, size)):
        if reached < min(run.start, size):
            gaps.append(range(reached, min(run.start, size)))
        reached = max(reached, run.stop)
    return tuple(gaps)


def _filters(plist: h5p.PropDCID) -> tuple[Filter, ...]:
    filters = []
    for number in range(plist.get_nfilters()):
        code, _, parameters, name = plist.get_filter(number)
        filters.append(Filter(code, decode(name), parameters[0] if parameters else 0))
    return tuple(filters)


def _uses_snappy(plist: h5p.PropDCID, filters: tuple[Filter, ...]) -> bool:
    """Return whether Blosc uses Snappy here, the one compressor that HDF5's plugin has and our decoder lacks."""
    return any(each.id == BLOSC for each in filters) and plist.get_filter_by_id(BLOSC)[1][6:7] == (_SNAPPY,)


def _require(filters: tuple[Filter, ...]) -> None:
    for each in filters:
        if not has_filter(each.id):
            raise Unreadable(
                f"it needs the filter {each.name or 'without a name'!r} (number {each.id}), which is not installed. "
                "Put its plugin on HDF5_PLUGIN_PATH, or rewrite the file with `h5repack -f GZIP=4`",
                passing=True,
            )


def has_filter(code: int) -> bool:
    """Return whether HDF5 has a filter. This loads the plugins if it takes those."""
    if not h5z.filter_avail(code):
        load_plugins()
    return bool(h5z.filter_avail(code))


def load_plugins() -> None:
    import hdf5plugin  # noqa: F401 (registers its filters)


def _may_skip_edges(plist: h5p.PropDCID) -> bool:
    """Return whether chunks at the edges may be stored unfiltered. h5py has no call for this, so we ask its HDF5
    library.
    """
    getter = _chunk_options_getter()
    if getter is None:
        return True
    options = ctypes.c_uint()
    with h5py._objects.phil:
        status = getter(ctypes.c_int64(plist.id), ctypes.byref(options))
    return status < 0 or options.value != 0


@functools.cache
def _chunk_options_getter() -> Callable[..., int] | None:
    try:
        return ctypes.PyDLL(h5py.defs.__file__).H5Pget_chunk_opts
    except (OSError, AttributeError):
        return None
