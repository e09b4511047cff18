"""The Dataset that one would write with h5py, for `bench` to measure against."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from h5convert.common.memory import Array, Lru
from h5convert.common.words import encode
from h5convert.errors import InvalidArgument
from h5convert.format.kinds import kind_of
from h5convert.hdf5.file.placement import has_filter
from h5convert.hdf5.read.blocks import blocks
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Piece, as_slice
from h5convert.model.catalog import Node
from h5convert.plan.shards import ColumnPlan
from h5convert.storage.machine import descriptor_budget


class _Handles:
    """The files and datasets that one process has open."""

    def __init__(self) -> None:
        self.reader = Reader()
        self._files: Lru[h5py.File] = Lru(descriptor_budget())
        self._datasets: Lru[h5py.Dataset] = Lru(2 * descriptor_budget())

    def dataset(self, node: Node) -> h5py.Dataset:
        dataset = self._datasets.get((node.file, node.path))
        if dataset is not None:
            return dataset
        for each in node.placement.filters:
            has_filter(each.id)
        file = self._files.get(node.file) or self._files.put(node.file, h5py.File(node.file, "r"))
        return self._datasets.put((node.file, node.path), file[encode(node.path)])


class H5Dataset:
    """Reads each sample with one slice for each field. Files and datasets are opened once in each worker."""

    def __init__(self, columns: Sequence[ColumnPlan]) -> None:
        if any(piece.node.leaf.element == "sparse" for column in columns for piece in column.pieces):
            raise InvalidArgument("a row of a sparse matrix is no slice of a dataset.")
        self.files = sorted({piece.node.file for column in columns for piece in column.pieces})
        self._columns = list(columns)
        self._starts = [column.starts for column in columns]
        self._handles: dict[int, _Handles] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": {}}

    def __len__(self) -> int:
        return self._starts[0][-1]

    def __getitem__(self, index: int) -> dict[str, Array]:
        process = os.getpid()
        if process not in self._handles:
            self._handles[process] = _Handles()
        sample = {}
        for column, starts in zip(self._columns, self._starts, strict=True):
            number = bisect_right(starts, index) - 1
            encoding = column.encoding
            values = _row(self._handles[process], column.pieces[number], index - starts[number], encoding.dtype)
            values = kind_of(encoding).from_source(values)
            sample[column.name] = np.asarray(values, encoding.dtype if encoding.element == "number" else None)
        return sample


def _row(handles: _Handles, piece: Piece, row: int, dtype: str) -> Any:
    node = piece.node
    if node.structure or node.placement.kind == "memory":  # no slice gives these, so our own reader stands in
        block = next(blocks(handles.reader, piece, dtype, row, row + 1))
        return block[0] if isinstance(block, np.ndarray) else block.dense_row(0)
    members = node.leaf.members
    values = handles.dataset(node)[(*_slices(piece, row), *members[:1])]  # h5py takes one member along with slices
    for member in members[1:]:
        values = values[member]
    return values


def _slices(piece: Piece, row: int) -> list[slice]:
    """Return the slices with which one would read a row from its dataset. h5py takes no negative step."""
    node, view, _ = piece
    index, folded = divmod(row, view.fold)
    box = view.box if view.axis is None else view.cut(index, index + 1).box
    slices = [as_slice(indices if indices.step > 0 else indices[::-1]) for indices in box[: node.rank]]
    if view.fold > 1:  # one index gives several rows, along the next axis that has a length
        later_axes = range((view.axis or 0) + 1, len(box))
        axis = next(axis for axis in later_axes if len(box[axis]) > 1)
        if axis < node.rank:
            slices[axis] = as_slice(box[axis][folded : folded + 1])
    return slices
