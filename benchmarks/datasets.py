"""The Datasets that people write."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

from benchmarks.scripts import sources

FIELDS = ("x", "label")


class H5pyRows:
    """Opens each file, and each dataset, once in each worker."""

    def __init__(self, source: Path) -> None:
        self.paths, self.pid = sources(source), 0
        self.starts = [0, *accumulate(len(h5py.File(path)["label"]) for path in self.paths)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.pid != os.getpid():
            files = map(h5py.File, self.paths)
            self.pid, self.datasets = os.getpid(), [{name: file[name] for name in FIELDS} for file in files]
        number = bisect_right(self.starts, index) - 1
        return {name: dataset[index - self.starts[number]] for name, dataset in self.datasets[number].items()}


class ZarrRows:
    """zarr-python, with one selection for a whole batch, which is its faster way."""

    def __init__(self, out: Path) -> None:
        self.arrays = {name: zarr.open_array(out / name, mode="r") for name in FIELDS}

    def __len__(self) -> int:
        return self.arrays["label"].shape[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        columns = {name: array.oindex[np.array(indices)] for name, array in self.arrays.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(indices))]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]


class SlicedPatches:
    """Batches of random cubes from the first volume of anything that can be sliced."""

    def __init__(self, array: Any, side: int, batch: int) -> None:
        self.array, self.side, self.batch = array, side, batch

    def cut(self, corner: Any) -> np.ndarray:
        return self.array[(0, *(slice(start, start + self.side) for start in corner))]

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        rng = np.random.default_rng()
        while True:
            corners = rng.integers(np.array(self.array.shape[1:]) - self.side + 1, size=(self.batch, 3)).tolist()
            yield {"x": np.stack([self.cut(corner) for corner in corners])}


class H5pyWindows:
    """Windows of a file with a group for each episode, as one slice of each dataset."""

    NAMES = ("actions", "obs/image", "obs/state")

    def __init__(self, source: Path, length: int) -> None:
        self.path, self.length, self.pid = source / "0.h5", length, 0
        with h5py.File(self.path) as file:
            steps = [len(file[f"data/demo_{number}/actions"]) for number in range(len(file["data"]))]
        self.anchors = [(number, row) for number, count in enumerate(steps) for row in range(count - length + 1)]

    def __len__(self) -> int:
        return len(self.anchors)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.pid != os.getpid():
            data = h5py.File(self.path, rdcc_nbytes=1 << 16)["data"]  # all stay open, so the caches stay small
            groups = [data[f"demo_{number}"] for number in range(len(data))]
            self.pid, self.datasets = os.getpid(), [{name: group[name] for name in self.NAMES} for group in groups]
        number, row = self.anchors[index]
        return {name: dataset[row : row + self.length] for name, dataset in self.datasets[number].items()}
