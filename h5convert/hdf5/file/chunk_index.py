"""Lists the address and the size of each chunk of a dataset."""

import array
import itertools
import math
from collections.abc import Callable, Sequence

import h5py
import numpy as np
from h5py import h5d, h5s

from h5convert.common.memory import Array, Lru
from h5convert.hdf5.file.opening import HDF5_ERRORS, SourceFile, damage
from h5convert.limits import LIMITS
from h5convert.model.catalog import Node
from h5convert.storage import stamp

ENTRY = np.dtype([("address", np.int64), ("size", np.uint32), ("skipped", np.uint32)])
"""One chunk: its place, its stored bytes (0 if it was never written), and a bit for each filter that it skipped."""

_MOST_PROBED = 1 << 18  # chunks that are looked up one by one, where HDF5's list cannot be trusted
_FIELDS = 3  # in a row: address, size and skipped filters; the chunk's coordinates follow
_FIRST_TO_COUNT_THE_USER_BLOCK = (1, 14, 4)

_indexes: Lru[Array] = Lru(16 << 20)  # for the whole process, so that its tasks index a dataset once


def grid_of(shape: tuple[int, ...], chunks: tuple[int, ...]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=False))


def can_list(dataset: h5d.DatasetID) -> bool:
    """Return whether this h5py can list a dataset's chunks in one pass."""
    return hasattr(dataset, "chunk_iter")


def is_listed_rightly(dataset: h5d.DatasetID, source: SourceFile) -> bool:
    """Return whether this version of HDF5 lists the right coordinates and addresses for a dataset's chunks."""
    if not _lists_right_coordinates(dataset):
        return False
    # Older versions leave the user block out of the addresses. No probe can tell: zeros match the zeros before them.
    return h5py.version.hdf5_version_tuple >= _FIRST_TO_COUNT_THE_USER_BLOCK or not source.user_block


def _lists_right_coordinates(dataset: h5d.DatasetID) -> bool:
    """Return False if the only unlimited axis is not the first, where HDF5 gets the coordinates wrong."""
    limits = dataset.get_space().get_simple_extent_dims(True)
    return can_list(dataset) and not (limits.count(h5s.UNLIMITED) == 1 and limits[0] != h5s.UNLIMITED)


def is_written(dataset: h5d.DatasetID, corner: Sequence[int]) -> bool:
    """Return whether the chunk that starts at `corner` was ever written, without reading it.

    HDF5 refuses to read a chunk into a one-byte buffer, and the type of the error shows whether the chunk exists.
    """
    try:
        dataset.read_direct_chunk(tuple(corner), out=bytearray(1))
    except ValueError:
        return True
    except (RuntimeError, OSError):
        return False
    return True


def written_starts(dataset: h5d.DatasetID, shape: tuple[int, ...], chunks: tuple[int, ...]) -> list[set[int]]:
    """Return, for each axis, the indices at which some written chunk starts."""
    starts: list[set[int]] = [set() for _ in shape]

    def note(corner: Sequence[int]) -> None:
        for own, start in zip(starts, corner, strict=True):
            own.add(start)

    every_start = [range(0, size, length) for size, length in zip(shape, chunks, strict=True)]
    if _lists_right_coordinates(dataset):
        dataset.chunk_iter(lambda chunk: note(chunk.chunk_offset))
    elif math.prod(map(len, every_start)) <= _MOST_PROBED:
        for corner in itertools.product(*every_start):
            if is_written(dataset, corner):
                note(corner)
    elif dataset.get_num_chunks():
        return list(map(set, every_start))
    return starts


def list_chunks(dataset: h5d.DatasetID) -> "array.array[int]":
    """Return the address, size, filter mask and coordinates of each written chunk, all in one flat array."""
    rows = array.array("q")
    dataset.chunk_iter(lambda chunk: rows.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk[0])))
    return rows


def count_listed(rows: "array.array[int]", rank: int) -> int:
    """Return the number of chunks in the result of `list_chunks`."""
    return len(rows) // (_FIELDS + rank)


def index_of(node: Node, open_dataset: Callable[[Node], h5d.DatasetID]) -> Array:
    """Return an array with an `ENTRY` for each chunk of a dataset, in the shape of its grid of chunks."""
    version = node.address or node.placement.stamp or stamp(node.placement.home or node.file)
    key = (node.file, node.path, version, node.shape[: len(node.placement.chunks)])
    index = _indexes.get(key)
    if index is not None:
        return index
    index = np.zeros(grid_of(node.shape, node.placement.chunks), ENTRY)
    if isinstance(node.address, bytes):
        _enter(node.address, node, index)
    else:
        try:
            _list_into(index, node, open_dataset(node))
        except HDF5_ERRORS as error:
            raise damage(node.file, node.path, error) from None
    return _indexes.put(key, index, index.nbytes + 4096)


def _list_into(index: Array, node: Node, dataset: h5d.DatasetID) -> None:
    if not can_list(dataset):
        return
    rows: list[int] = []
    most = LIMITS.block_rows * (_FIELDS + index.ndim)

    def note(chunk: tuple[tuple[int, ...], int, int, int]) -> None:
        coordinates, skipped, address, size = chunk
        rows.extend((address, size, skipped, *coordinates))
        if len(rows) >= most:
            _enter(array.array("q", rows), node, index)
            rows.clear()

    dataset.chunk_iter(note)
    _enter(array.array("q", rows), node, index)


def _enter(listed: "bytes | array.array[int]", node: Node, index: Array) -> None:
    """Write chunks that were listed as by `list_chunks` into their places in an index."""
    rows = np.frombuffer(listed, np.int64).reshape(-1, _FIELDS + index.ndim)
    is_inside = (rows[:, _FIELDS:] < node.shape[: index.ndim]).all(axis=1)  # a dataset may have been shrunk
    fits_an_entry = rows[:, 1] < 1 << 32  # HDF5 reads a larger chunk, as it does an unwritten one
    rows = rows[is_inside & fits_an_entry]
    places = tuple((rows[:, _FIELDS:] // node.placement.chunks).T)
    for column, name in enumerate(("address", "size", "skipped")):
        index[name][places] = rows[:, column]
