"""Shuffled loading from a warm cache."""

import functools
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch.utils.data import DataLoader

from benchmarks import datasets, workloads
from benchmarks.measure import MIB, Row, Setup, agree, figure, in_turns, more, rate
from h5convert import ShardDataset, ShardLoader, Windows, convert

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def stock(dataset: Any, batch: int, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def best_rates(sides: Mapping[str, Any], batch: int, repeat: int, *warm: Path, key: str = "label") -> dict[str, float]:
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
    return {name: max(rates[name, 0], rates[name, 2]) for name in sides}


def stock_loader(setup: Setup) -> Iterator[Row]:
    targets = {"images": (20, 1, 6), "rows": (1000, 6, 6), "big": (None, None, None)}
    for name, (over_h5py, over_mmap, over_zarr) in targets.items():
        source = workloads.MAIN[name](setup.data)
        with setup.output("npy", True) as npy, setup.output("out.zarr", True) as packed:
            convert(source, npy)
            sides = {"ours": ShardDataset(npy), "h5py": datasets.H5pyRows(source), "mmap": datasets.MappedRows(npy)}
            if over_zarr:
                convert(source, packed)
                sides |= {"our zarr": ShardDataset(packed), "zarr": datasets.ZarrRows(packed)}
            rates = best_rates(sides, workloads.BATCH[name], setup.repeat, source, npy, packed)
        yield more(f"{name}: npy, against h5py opened once per worker", rates["ours"], rates["h5py"], over_h5py)
        yield more(f"{name}: npy, against np.load(mmap_mode) sample by sample", rates["ours"], rates["mmap"], over_mmap)
        if name == "rows":
            idle = DataLoader(Nothing(2_000_000), workloads.BATCH[name], shuffle=True, collate_fn=dict)
            limit = in_turns({name: functools.partial(rate, idle)}, setup.repeat)[name]
            yield more("rows: the limit, a dataset that reads nothing, against h5py", limit, rates["h5py"])
        if over_zarr:
            yield more(f"{name}: our Zarr reader, against zarr-python", rates["our zarr"], rates["zarr"], over_zarr)


class Nothing:
    """A dataset that costs nothing, to show what the DataLoader's own sampler and loop allow."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitems__(self, indices: list[int]) -> dict[str, list[int]]:
        return {"label": indices}


def windows(setup: Setup) -> Iterator[Row]:
    source = workloads.demos(setup.data)
    with setup.output("npy", True) as out:
        convert(source, out, root="data/demo_*")
        sides = {"ours": Windows(ShardDataset(out), 10), "h5py": datasets.H5pyWindows(source, 10)}
        rates = best_rates(sides, 32, setup.repeat, source, out, key="actions")
    yield more("windows of 10 steps, against gzip HDF5", rates["ours"], rates["h5py"], 10)


def take_from_ram(values: np.ndarray, batch: int, seconds: float = 1.5) -> float:
    """The limit: one field, indices drawn beforehand, and one buffer."""
    order = np.random.default_rng(0).permutation(len(values))[: len(values) // batch * batch].reshape(-1, batch)
    buffer, started, samples = values[:batch].copy(), time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for indices in order:
            np.take(values, indices, axis=0, out=buffer, mode="clip")
        samples += order.size
    return samples / (time.perf_counter() - started)


def shard_loader(setup: Setup) -> Iterator[Row]:
    for name, least in {"images": 80, "big": 60, "rows": 70}.items():
        source, batch = workloads.MAIN[name](setup.data), workloads.BATCH[name]
        with setup.output("npy", True) as out, setup.output("many", True) as many:
            convert(source, out)
            values = np.asarray(ShardDataset(out).column("x"))
            loaders = {"default": ShardLoader(ShardDataset(out), batch)}
            if name != "big":
                convert(source, many, shard_size=values.nbytes // 1000)
                loaders["many"] = ShardLoader(ShardDataset(many), batch)
            for loader in loaders.values():
                first = next(iter(loader))
                agree(first["x"], values[first["label"].numpy()], "np.take")
            trials = {each: functools.partial(rate, loader) for each, loader in loaders.items()}
            rates = in_turns(
                trials | {"limit": functools.partial(take_from_ram, values, batch)}, setup.repeat, out, many
            )
        detail = f"{figure(rates['default'])} against {figure(rates['limit'])} samples/s"
        yield Row(
            f"{name}: ShardLoader, as a share of np.take from RAM",
            100 * rates["default"] / rates["limit"],
            "%",
            detail,
            least,
        )
        if "many" in rates:
            detail = f"{figure(rates['many'])} against {figure(rates['default'])} samples/s"
            most = 2 if name == "images" else None
            yield Row(f"{name}: slowdown in 1,000 shards", rates["default"] / rates["many"], "x", detail, most=most)


def worker_memory(setup: Setup) -> Iterator[Row]:
    for name, folder in (("images", "npy"), ("rows", "npy"), ("images", "out.zarr")):
        with setup.output(folder, True) as out:
            convert(workloads.MAIN[name](setup.data), out)
            others = set(psutil.Process().children())
            loader, sizes = stock(ShardDataset(out), workloads.BATCH[name], 2), []
            for _ in range(5):
                for number, _ in enumerate(loader):
                    if number in (8, len(loader) - 1):
                        sizes.append(sum(map(private_bytes, set(psutil.Process().children()) - others)))
            del loader
        label = f"{name}, {'Zarr' if 'zarr' in folder else 'npy'}: growth of 2 workers' private memory over 5 epochs"
        yield Row(label, (sizes[-1] - sizes[0]) / MIB, " MiB", most=10)


def private_bytes(process: psutil.Process) -> int:
    """Anonymous pages that this process alone has: those it allocated, and those it copied on write."""
    maps = process.memory_maps(grouped=False)
    return sum(each.private_dirty for each in maps if each.perms.endswith("p"))


BENCHMARKS = [stock_loader, windows, shard_loader, worker_memory]
