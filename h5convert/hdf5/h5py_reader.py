"""Reads boxes through HDF5 itself: everything that the direct decoder cannot prove safe."""

import contextlib
import errno
import itertools
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5s

from h5convert.common.memory import Array
from h5convert.errors import BadSource
from h5convert.hdf5 import types
from h5convert.hdf5.files import HDF5_ERRORS, close_file, detail, open_file
from h5convert.hdf5.placement import open_dataset
from h5convert.model.boxes import Box, on_grid, with_axis
from h5convert.model.catalog import Node
from h5convert.storage.machine import descriptor_budget, has_spare_descriptors

_READ_ONLY = "no write intent"


def unreadable(node: Node, box: Box, cause: str) -> BadSource:
    rows = f"rows {box[0][0]:,} to {box[0][-1]:,}" if box else "its value"
    return BadSource(node.file, node.path, f"{rows} cannot be read: {cause}. Restore the file from a copy.")


def _halves(box: Box, axis: int) -> list[Box]:
    middle = len(box[axis]) // 2
    return [with_axis(box, axis, half) for half in (box[axis][:middle], box[axis][middle:])]


class H5pyReader:
    """Keeps one dataset open, with its chunk cache."""

    def __init__(self, cache: int) -> None:
        self._cache = cache
        self._file: h5f.FileID | None = None
        self._opened = ("", "")
        self._dataset: Any = None
        self._memory_types: dict[tuple[str, ...], Any] = {}
        self._mappings: Array | None = None
        self._sources: set[int] = set()

    def close(self) -> None:
        self._dataset, self._opened = None, ("", "")
        if self._file is not None:
            close_file(self._file)
            self._file = None

    def dataset(self, node: Node) -> Any:
        if self._opened != (node.file, node.path):
            if self._opened[0] != node.file:
                self.close()
                self._file = open_file(node.file)
            self._dataset = None  # HDF5 shares an open dataset, and with it the old access properties
            self._dataset = open_dataset(self._file, node.path, node.placement, self._cache)
            self._opened, self._memory_types, self._mappings = (node.file, node.path), {}, None
        return self._dataset

    def read(self, node: Node, box: Box) -> Array:
        """The elements in an ascending, non-empty box over HDF5's own axes, as they are stored."""
        try:
            return self._read_virtual(node, box) if node.placement.kind == "virtual" else self._read(node, box)
        except HDF5_ERRORS as error:
            if _READ_ONLY in str(error) and node.leaf.element == "text" and not node.leaf.members:
                with contextlib.suppress(*HDF5_ERRORS):
                    return self._read_around_fill(node, box)
            if "errno = 5," in str(error):
                raise OSError(5, "Input/output error", node.file) from None
            raise unreadable(node, self._first_failing(node, box), detail(error)) from None

    def _first_failing(self, node: Node, box: Box) -> Box:
        """The rows of the first chunk in a box that cannot be read."""
        for start, stop in on_grid(box[0], node.placement.chunks[0]) if node.placement.chunks else ():
            try:
                self._read(node, part := with_axis(box, 0, box[0][start:stop]))
            except HDF5_ERRORS:
                return part
        return box

    def _read(self, node: Node, box: Box) -> Array:
        dataset, leaf, shape = self.dataset(node), node.leaf, tuple(map(len, box))
        if leaf.members not in self._memory_types:
            self._memory_types[leaf.members] = types.memory_type(dataset.get_type(), leaf)
        memory_type, inner = self._memory_types[leaf.members]
        space = dataset.get_space()
        if box:
            space.select_hyperslab(tuple(each.start for each in box), shape, tuple(each.step for each in box))
        out = types.blank(leaf, shape)
        dataset.read(h5s.create_simple(shape) if box else h5s.create(h5s.SCALAR), space, out, memory_type)
        return types.unwrap_sequences(out, leaf, inner)

    def _read_around_fill(self, node: Node, box: Box) -> Array:
        """To give the fill value of unwritten text, HDF5 tries to write it to the file. So ask chunk by chunk."""
        out = types.blank(node.leaf, tuple(map(len, box)))
        for cuts in itertools.product(*map(on_grid, box, node.placement.chunks or node.shape)):
            place = tuple(slice(*cut) for cut in cuts)
            try:
                out[place] = self._read(node, tuple(each[cut] for each, cut in zip(box, place, strict=True)))
            except HDF5_ERRORS as error:
                if _READ_ONLY not in str(error):
                    raise
                out[place] = h5py.Dataset(self.dataset(node)).fillvalue
        return out

    def _read_virtual(self, node: Node, box: Box) -> Array:
        """HDF5 keeps every source open, and gives the fill value once it runs out of descriptors. So read few."""
        touched, most = self._touched(node, box), descriptor_budget()
        splits = {axis: _halves(box, axis) for axis, indices in enumerate(box) if len(indices) > 1}
        meets = {axis: sum(len(self._touched(node, half)) for half in halves) for axis, halves in splits.items()}
        if len(touched) <= most or min(meets.values(), default=2 * len(touched)) == 2 * len(touched):
            if len(self._sources | touched) > most:
                self._reopen(node)
            self._sources |= touched
            try:  # nested and numbered sources are more files than the mappings show
                values = self._read(node, box)
                if has_spare_descriptors():
                    return values
            except HDF5_ERRORS:
                if has_spare_descriptors():
                    raise
            self._reopen(node)
        if not splits:
            raise OSError(errno.EMFILE, "too many files are open for its virtual sources; raise `ulimit -n`")
        axis = min(splits, key=lambda axis: (meets[axis], -len(box[axis])))
        return np.concatenate([self._read_virtual(node, half) for half in splits[axis]], axis)

    def _reopen(self, node: Node) -> None:
        self._dataset = None
        self._dataset, self._sources = open_dataset(self._file, node.path, node.placement, self._cache), set()

    def _touched(self, node: Node, box: Box) -> set[int]:
        """The numbers of the files whose mappings meet a box."""
        dataset = self.dataset(node)
        if self._mappings is None:
            plist, rows = dataset.get_create_plist(), []
            files: dict[str, int] = {}
            for number in range(plist.get_virtual_count()):
                try:
                    first, last = plist.get_virtual_vspace(number).get_select_bounds()
                except HDF5_ERRORS:  # unlimited, or empty
                    first, last = (0,) * len(box), node.shape[: len(box)]
                last = tuple(min(index, 2**62) for index in last)
                rows.append((files.setdefault(plist.get_virtual_filename(number), len(files)), *first, *last))
            self._mappings, self._sources = np.array(rows, np.int64).reshape(-1, 1 + 2 * len(box)), set()
        file, firsts, lasts = np.split(self._mappings, [1, 1 + len(box)], axis=1)
        meets = (firsts <= [each[-1] for each in box]) & (lasts >= [each[0] for each in box])
        return set(file[meets.all(axis=1), 0].tolist())
