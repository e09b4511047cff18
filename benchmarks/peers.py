"""Other loaders, each used as its own documentation advises."""

import contextlib
import functools
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets, workloads
from benchmarks.loading import stock
from benchmarks.measure import Row, Setup, agree, figure, in_turns, rate
from h5convert import ShardDataset, ShardLoader, convert

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
MOST_SAMPLES = 200_000  # granular and litdata write sample by sample; less data only helps their caches

Trials = dict[str, Callable[[], float]]


def checked_rate(loader: Any, truth: ShardDataset, name: str) -> float:
    batch = next(iter(loader))
    agree(truth.take(np.asarray(batch["label"]))["x"], batch["x"], name)
    return rate(loader)


def granular_trials(npy: Path, folder: Path, batch: int) -> Trials:
    import granular

    truth = ShardDataset(npy)
    with granular.DatasetWriter(folder, {"x": "array", "label": "i64"}, granular.encoders) as writer:
        for index in range(min(len(truth), MOST_SAMPLES)):
            writer.append({"x": truth[index]["x"], "label": index}, flush=index % 1000 == 0)

    def own_loader() -> float:
        with granular.DatasetReader(folder, granular.decoders, cache_keys=("label",)) as reader:
            source = granular.sources.Epochs(reader, shuffle=True, seed=0)
            loader = granular.Loader(source, batch=batch, workers=2, recycle_after=2)
            batches = (batch for batch in loader)  # it can be started only once
            try:
                return checked_rate(batches, truth, "granular")
            finally:
                loader.close()

    def torch_loader(workers: int) -> float:
        with granular.DatasetReader(folder, granular.decoders, cache_keys=("label",)) as reader:
            return checked_rate(stock(reader, batch, workers), truth, "granular")

    return {"own": own_loader} | {f"{n} workers": functools.partial(torch_loader, n) for n in (0, 2)}


def _litdata_samples(npy: str, start: int) -> Iterator[dict[str, Any]]:
    dataset = ShardDataset(npy)
    for index in range(start, min(start + 1000, len(dataset))):
        yield {"x": dataset[index]["x"], "label": index}


def write_litdata(npy: str, folder: str) -> None:
    import litdata

    starts = list(range(0, min(len(ShardDataset(npy)), MOST_SAMPLES), 1000))
    litdata.optimize(functools.partial(_litdata_samples, npy), starts, folder, chunk_bytes="64MB", num_workers=1)


def make_litdata(npy: Path, folder: Path) -> None:
    """In a process of its own, since it sets the start method."""
    write = f"from benchmarks.peers import write_litdata; write_litdata({str(npy)!r}, {str(folder)!r})"
    subprocess.run([sys.executable, "-c", write], check=True, capture_output=True, cwd=Path(__file__).parent.parent)


def litdata_trials(npy: Path, folder: Path, batch: int) -> Trials:
    import litdata

    make_litdata(npy, folder)

    def trial(workers: int) -> float:
        dataset = litdata.StreamingDataset(str(folder), shuffle=True)
        loader = litdata.StreamingDataLoader(
            dataset, batch_size=batch, num_workers=workers, persistent_workers=workers > 0
        )
        return checked_rate(loader, ShardDataset(npy), "litdata")

    return {f"{n} workers": functools.partial(trial, n) for n in (0, 2)}


def tensorstore_trials(npy: Path, folder: Path, batch: int) -> Trials:
    """On our Zarr shards, in the main process, since it does not survive a fork, with reads issued ahead."""
    import tensorstore

    convert(workloads.MAIN[npy.name](npy.parent.parent), folder, format="zarr")

    def batches() -> Iterator[dict[str, Any]]:
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 100 << 20}})
        specs = {name: {"driver": "zarr3", "kvstore": f"file://{folder / name}"} for name in datasets.FIELDS}
        arrays = {
            name: tensorstore.open(spec, context=context, recheck_cached_data=False).result()
            for name, spec in specs.items()
        }
        rng, ahead = np.random.default_rng(0), deque()
        while True:
            indices = rng.integers(arrays["label"].shape[0], size=batch)
            ahead.append({name: array[indices].read() for name, array in arrays.items()})
            if len(ahead) > 2:
                yield {name: future.result() for name, future in ahead.popleft().items()}

    return {"main": lambda: checked_rate(batches(), ShardDataset(npy), "tensorstore")}


PEERS = {"granular": granular_trials, "litdata": litdata_trials, "tensorstore": tensorstore_trials}


def against_peers(setup: Setup) -> Iterator[Row]:
    present = {name: make for name, make in PEERS.items() if find_spec(name)}
    for name in PEERS.keys() - present.keys():
        print(f"{name} is not installed, and is left out", file=sys.stderr)
    for workload, least in {"images": 4, "rows": 30}.items() if present else ():
        source, batch = workloads.MAIN[workload](setup.data), workloads.BATCH[workload]
        with setup.output("peers", True) as folder, contextlib.chdir(Path(__file__).parent.parent):
            convert(source, npy := folder / workload)
            ours, h5 = ShardDataset(npy), datasets.H5pyRows(source)
            trials = {
                (peer, how): trial
                for peer, make in present.items()
                for how, trial in make(npy, folder / peer, batch).items()
            }
            trials["ShardLoader", ""] = functools.partial(rate, ShardLoader(ours, batch))
            for workers in (0, 2):
                for name, dataset in (("DataLoader", ours), ("h5py", h5)):
                    trials[name, str(workers)] = lambda d=dataset, n=workers, b=batch: rate(stock(d, b, n))
            rates = in_turns(trials, setup.repeat, source, folder)
        best = {name: max(value for (each, _), value in rates.items() if each == name) for name, _ in rates}
        detail = ", ".join(f"{name} {figure(best[name])}" for name in ("ShardLoader", *present)) + " samples/s"
        ratio = best["ShardLoader"] / max(best[name] for name in present)
        yield Row(f"{workload}: ShardLoader, against the fastest peer", ratio, "x", detail, least, raw=best)


BENCHMARKS = [against_peers]
