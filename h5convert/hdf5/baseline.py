"""The Dataset that one would write with h5py, for `bench` to measure against."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from h5convert.common.memory import Lru
from h5convert.common.words import encode
from h5convert.hdf5.placement import has_filter
from h5convert.model.boxes import as_slice
from h5convert.plan.shards import ColumnPlan
from h5convert.storage.machine import descriptor_budget


class H5Dataset:
    """Reads each sample with one slice for each field. Files and datasets are opened once in each worker."""

    def __init__(self, columns: Sequence[ColumnPlan]) -> None:
        self._columns = [(column.name, column.starts, column.pieces, column.encoding) for column in columns]
        self.files = sorted({piece.node.file for column in columns for piece in column.pieces})
        self._open: dict[int, tuple[Lru[h5py.File], Lru[h5py.Dataset]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def __len__(self) -> int:
        return self._columns[0][1][-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {}
        for name, starts, pieces, encoding in self._columns:
            number = bisect_right(starts, index) - 1
            node, view, _ = pieces[number]
            row, within = divmod(index - starts[number], view.fold)
            box = view.box if view.axis is None else view.cut(row, row + 1).box
            if node.placement.kind == "memory":
                values = node.address[(*map(as_slice, box), ...)]
            else:
                key = [as_slice(each if each.step > 0 else each[::-1]) for each in box[: node.rank]]
                if view.fold > 1:
                    inner = next(axis for axis in range((view.axis or 0) + 1, len(box)) if len(box[axis]) > 1)
                    key[inner : inner + 1] = [as_slice(box[inner][within : within + 1])] * (inner < node.rank)
                values = self._dataset(node)[(*key, *node.leaf.members[:1])]
                for member in node.leaf.members[1:]:
                    values = values[member]
            sample[name] = np.asarray(values, encoding.dtype if encoding.element == "number" else None)
        return sample

    def _dataset(self, node: Any) -> h5py.Dataset:
        if os.getpid() not in self._open:
            self._open[os.getpid()] = Lru(descriptor_budget()), Lru(2 * descriptor_budget())
        files, datasets = self._open[os.getpid()]
        if (dataset := datasets.get((node.file, node.path))) is None:
            for each in node.placement.filters:
                has_filter(each.id)
            file = files.get(node.file) or files.put(node.file, h5py.File(node.file, "r"))
            dataset = datasets.put((node.file, node.path), file[encode(node.path)])
        return dataset
