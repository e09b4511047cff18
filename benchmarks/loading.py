"""Loading.

Shuffled, from a warm cache, with the time of `next()` alone. In the stock DataLoader each side runs at its best of 0
and 2 workers, and h5py opens its files once in each. zarr-python reads our Zarr output, with one selection for each
batch. `np.take` gathers one field from RAM on two threads, as many as `ShardLoader` has, with its indices drawn
beforehand. Patches are 64-cubed, in batches of 8, from a float32 volume of 256 MiB. Cells come dense, in batches of
256. The cold shards are evicted, and their first 12 batches are timed, with opening.
"""

import functools
import gc
import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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
    for name, make in workloads.MAIN.items():
        source = make(setup.data)
        with setup.output("npy", on_disk=True) as out:
            convert(source, out)
            sides = {"ours": ShardDataset(out), "h5py": datasets.H5pyRows(source)}
            rates = best_rates(sides, workloads.BATCH[name], setup.repeat, source, out)
        yield more(f"{name}: the stock DataLoader, against h5py", *rates)


def from_zarr(setup: Setup) -> Iterator[Row]:
    with setup.output("out.zarr", on_disk=True) as out:
        convert(workloads.images(setup.data, 2), out)
        rates = best_rates({"ours": ShardDataset(out), "zarr": datasets.ZarrRows(out)}, 128, setup.repeat, out)
    yield more("images: the stock DataLoader on Zarr, against zarr-python", *rates, 6)


def take_from_ram(values: np.ndarray, batch: int, seconds: float = 0.7) -> float:
    def on_one_thread(seed: int) -> float:
        order = np.random.default_rng(seed).permutation(len(values))[: len(values) // batch * batch].reshape(-1, batch)
        buffer, started, samples = values[:batch].copy(), time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for indices in order:
                np.take(values, indices, axis=0, out=buffer, mode="clip")
            samples += order.size
        return samples / (time.perf_counter() - started)

    with ThreadPoolExecutor(2) as threads:
        return sum(threads.map(on_one_thread, range(2)))


def shard_loader(setup: Setup) -> Iterator[Row]:
    for name in ("images", "rows"):
        batch = workloads.BATCH[name]
        with setup.output("npy", on_disk=True) as out:
            convert(workloads.MAIN[name](setup.data), out)
            values = np.asarray(ShardDataset(out).column("x"))
            loader = ShardLoader(ShardDataset(out), batch, threads=2)
            first = next(iter(loader))
            agree(first["x"], values[first["label"].numpy()], "np.take")
            trials = {"ours": functools.partial(rate, loader), "limit": functools.partial(take_from_ram, values, batch)}
            rates = in_turns(trials, setup.repeat, out)
        yield more(f"{name}: ShardLoader, against np.take from RAM", *rates.values())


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


def sparse_batches(setup: Setup) -> Iterator[Row]:
    import anndata

    source = workloads.cells(setup.data)
    in_ram = anndata.read_h5ad(source / "cells.h5ad").X
    with setup.output("npy", on_disk=True) as out:
        convert(source, out, fields="X")
        agree(ShardDataset(out).take([7, 29_000])["X"], in_ram[[7, 29_000]].toarray(), "scipy")
        loaders = [ShardLoader(ShardDataset(out), 256, threads=0), datasets.DenseCells(in_ram, 256)]
        rates = rates_of(loaders, setup.repeat, out, key="X")
    yield more("cells, against a scipy CSR matrix in RAM, each on one thread", *rates, 0.8)


def cold_cache(setup: Setup) -> Iterator[Row]:
    def cold_start(make: Callable[[Path], Any]) -> float:
        gc.collect()  # pages that are still mapped cannot be evicted
        evict(out)
        started = time.perf_counter()
        samples = sum(len(batch["x"]) for batch in itertools.islice(stock(make(out), 128, 0), 12))
        return samples / (time.perf_counter() - started)

    with setup.output("npy", on_disk=True) as out:
        convert(workloads.images(setup.data), out)
        trials = {make: functools.partial(cold_start, make) for make in (ShardDataset, datasets.MappedRows)}
        rates = in_turns(trials, setup.repeat)
    yield more("images from a cold cache: the stock DataLoader, against np.load(mmap_mode)", *rates.values())


BENCHMARKS = [stock_loader, from_zarr, shard_loader, windows, patches, sparse_batches, cold_cache]
