"""Loading.

Shuffled, from a warm cache, with the time of `next()` alone. In the stock DataLoader each side runs at its best of 0
and 2 workers, and h5py opens its files once in each. zarr-python reads our Zarr output, with one selection for each
batch. `np.take` gathers the same fields from RAM on one thread, with its indices drawn beforehand. Patches are
64-cubed, in batches of 8, from a float32 volume of 256 MiB.

A cold epoch starts with the shards evicted from the page cache, and includes opening them. The direct reads bypass that
cache, and fetch each image by one call. The shards fit into the page cache, so h5convert reads half a MiB at a time;
the second row forbids that, as for data that is larger than memory.
"""

import functools
import gc
import mmap
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch.utils.data import DataLoader

from benchmarks import datasets, workloads
from benchmarks.measure import Rounds, Row, Setup, agree, best, evict, in_turns, more, rate
from h5convert import Patches, ShardDataset, ShardLoader, Windows, convert

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def stock(dataset: Any, batch: int, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def best_rates(sides: Mapping[str, Any], batch: int, repeat: int, *warm: Path, key: str = "label") -> list[Rounds]:
    """Each dataset in the stock DataLoader, at its best of 0 and 2 workers, once it has given the first's values."""
    ours = next(iter(sides.values()))
    for name, dataset in sides.items():
        for index in np.random.default_rng(0).integers(len(ours), size=8).tolist():
            for field, values in ours[index].items():
                agree(values, dataset[index][field], name)

    def trial(dataset: Any, workers: int) -> float:
        return rate(stock(dataset, batch, workers), key=key)

    trials = {(name, n): functools.partial(trial, dataset, n) for name, dataset in sides.items() for n in (0, 2)}
    rates = in_turns(trials, repeat, *warm)
    return [best(rates[name, 0], rates[name, 2]) for name in sides]


def rates_of(loaders: Iterable[Any], repeat: int, *warm: Path, key: str = "label") -> list[Rounds]:
    trials = {number: functools.partial(rate, loader, key=key) for number, loader in enumerate(loaders)}
    return list(in_turns(trials, repeat, *warm).values())


def stock_loader(setup: Setup) -> Iterator[Row]:
    out = setup.converted(source := workloads.rows(setup.data))
    sides = {"ours": ShardDataset(out), "h5py": datasets.H5pyRows(source)}
    rates = best_rates(sides, workloads.BATCH["rows"], setup.repeat, source, out)
    yield more("rows: the stock DataLoader, against h5py on gzip", *rates)


def from_zarr(setup: Setup) -> Iterator[Row]:
    with setup.output("out.zarr", on_disk=True) as out:
        convert(workloads.images(setup.data, 2), out)
        rates = best_rates({"ours": ShardDataset(out), "zarr": datasets.ZarrRows(out)}, 128, setup.repeat, out)
    yield more("images: the stock DataLoader on Zarr, against zarr-python", *rates, 6)


def take_from_ram(fields: list[np.ndarray], batch: int, seconds: float = 0.5) -> float:
    order = np.random.default_rng(0).permutation(len(fields[0]))[: len(fields[0]) // batch * batch].reshape(-1, batch)
    buffers, started, samples = [values[:batch].copy() for values in fields], time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for indices in order:
            for values, buffer in zip(fields, buffers, strict=True):
                np.take(values, indices, axis=0, out=buffer, mode="clip")
        samples += order.size
    return samples / (time.perf_counter() - started)


def shard_loader(setup: Setup) -> Iterator[Row]:
    for name in ("images", "rows"):
        batch, out = workloads.BATCH[name], setup.converted(workloads.MAIN[name](setup.data))
        fields = [np.asarray(ShardDataset(out).column(field)) for field in ("x", "label")]
        loader = ShardLoader(ShardDataset(out), batch)
        first = next(iter(loader))
        agree(first["x"], fields[0][first["label"].numpy()], "np.take")
        trials = {"ours": functools.partial(rate, loader), "limit": functools.partial(take_from_ram, fields, batch)}
        rates = in_turns(trials, 2 * setup.repeat, out)
        yield more(f"{name}: ShardLoader, against np.take from RAM", *rates.values(), 1)


def windows(setup: Setup) -> Iterator[Row]:
    source = workloads.demos(setup.data)
    with setup.output("npy", on_disk=True) as out:
        convert(source, out, root="data/demo_*")
        sides = {"ours": Windows(ShardDataset(out), 10), "h5py": datasets.H5pyWindows(source, 10)}
        rates = best_rates(sides, 32, setup.repeat, source, out, key="actions")
    yield more("windows of 10 steps: the stock DataLoader, against h5py on gzip", *rates, 10)


def patches(setup: Setup) -> Iterator[Row]:
    with setup.output("npy", on_disk=True) as out:
        convert(workloads.volume(setup.data), out, fields="x")
        dataset = Patches(ShardDataset(out), (64,) * 3)
        mapped = datasets.SlicedPatches(np.asarray(np.load(out / "x/00000000.npy", mmap_mode="r")), 64, 8)
        patch = dataset[len(dataset) // 3]
        agree(patch["x"], mapped.cut(patch["_corner"]), "the map")
        rates = rates_of([ShardLoader(dataset, 8, threads=0), mapped], setup.repeat, out, key="x")
    yield more("patches, against slices of np.load(mmap_mode), each on one thread", *rates, 0.9)


def direct_reads(out: Path, flags: int = os.O_DIRECT) -> float:
    """Images a second, when 16 threads read them in a random order; by default, past the page cache."""

    def read(images: np.ndarray) -> None:
        buffer = mmap.mmap(-1, size + mmap.PAGESIZE)  # whole pages around an image
        for image in images.tolist():
            os.preadv(descriptors[image // in_a_shard], [buffer], image % in_a_shard * size)

    paths = sorted((out / "x").iterdir())
    first, order = np.load(paths[0], mmap_mode="r"), np.random.default_rng().permutation(len(ShardDataset(out)))
    size, in_a_shard = first[0].nbytes, len(first)
    descriptors = [os.open(path, os.O_RDONLY | flags) for path in paths]
    started = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(read, np.array_split(order, 16)))
    seconds = time.perf_counter() - started
    for descriptor in descriptors:
        os.close(descriptor)
    return len(order) / seconds


def cold_epoch(setup: Setup) -> Iterator[Row]:
    def epoch(fits: bool) -> float:
        gc.collect()  # pages that are still mapped cannot be evicted
        evict(out)
        with mock.patch("h5convert.format.files.fits_in_page_cache", lambda _: fits):
            started = time.perf_counter()
            loader = ShardLoader(ShardDataset(out), 128)
            return sum(len(batch["x"]) for batch in loader) / (time.perf_counter() - started)

    def buffered() -> float:
        gc.collect()
        evict(out)
        return direct_reads(out, 0)

    out = setup.converted(workloads.images(setup.data))
    trials = {"fits": lambda: epoch(True), "larger": lambda: epoch(False), "direct": lambda: direct_reads(out)}
    rates = in_turns(trials | {"buffered": buffered}, 2 * setup.repeat)
    yield more("a cold epoch of images, against 16 threads of direct reads", rates["fits"], rates["direct"], 0.8)
    yield more("the same, as if they were larger than memory", rates["larger"], rates["direct"])
    yield more("a cold epoch, against 16 threads that read through the page cache", rates["fits"], rates["buffered"])


BENCHMARKS = [stock_loader, from_zarr, shard_loader, windows, patches, cold_epoch]
