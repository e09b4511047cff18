"""Random 64-cubed patches of one float32 volume of 256 MiB, in batches of 8, from a warm cache.

The others copy the same boxes into a batch in a plain loop: from `np.load(mmap_mode="r")` on our shard, and through
h5py from the gzip source, whose chunks are 64-cubed too.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.measure import Row, Setup, agree, in_turns, more, rate
from benchmarks.workloads import cached
from h5convert import Patches, ShardDataset, ShardLoader, convert

SHAPE = (256, 512, 512)
SIDE = 64
BATCH = 8


@cached
def volume(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        values = rng.integers(0, 256, (1, *SHAPE), np.uint8).astype(np.float32)
        file.create_dataset("x", data=values, chunks=(1, SIDE, SIDE, SIDE), compression="gzip", compression_opts=1)


def cut(array: Any, corner: Any) -> np.ndarray:
    z, y, x = corner
    return array[0, z : z + SIDE, y : y + SIDE, x : x + SIDE]


class Sliced:
    """Batches of random patches from anything that can be sliced."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        while True:
            corners = self.rng.integers(np.array(SHAPE) - SIDE + 1, size=(BATCH, 3)).tolist()
            yield {"x": np.stack([cut(self.array, corner) for corner in corners])}


def patches(setup: Setup) -> Iterator[Row]:
    source = volume(setup.data)
    with setup.output("volume-npy", on_disk=True) as out, h5py.File(source / "0.h5") as file:
        convert(source, out, fields="x")
        dataset = Patches(ShardDataset(out), (SIDE,) * 3)
        patch = dataset[len(dataset) // 3]
        agree(patch["x"], cut(file["x"], patch["_corner"]), "h5py")
        loaders = {
            "ours": ShardLoader(dataset, BATCH, shuffle=True),
            "one thread": ShardLoader(dataset, BATCH, shuffle=True, threads=0),
            "mmap": Sliced(np.asarray(np.load(out / "x/00000000.npy", mmap_mode="r"))),
            "h5py": Sliced(file["x"]),
        }
        trials = {name: functools.partial(rate, loader, key="x") for name, loader in loaders.items()}
        rates = in_turns(trials, setup.repeat, source, out)
    yield more("64-cubed patches, against np.load(mmap_mode)", rates["ours"], rates["mmap"], 0.9)
    yield more("64-cubed patches without threads, against the same", rates["one thread"], rates["mmap"], 0.9)
    yield more("64-cubed patches, against h5py on gzip", rates["ours"], rates["h5py"])


BENCHMARKS = [patches]
