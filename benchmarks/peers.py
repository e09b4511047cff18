"""Other loaders, each used as its own documentation advises. Each gives trials of its ways to load."""

import functools
import gc
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loading import stock
from benchmarks.measure import agree, on_two_threads, rate
from h5convert import ShardDataset

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
MOST_SAMPLES = 200_000  # they write sample by sample; less data only helps their caches

Trials = dict[str, Callable[[], float]]


def is_installed(name: str) -> bool:
    if not find_spec(name):
        print(f"{name} is not installed, and is left out", file=sys.stderr)
    return bool(find_spec(name))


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


def write_litdata(npy: str, folder: str, samples: str) -> None:
    import litdata

    starts = list(range(0, min(len(ShardDataset(npy)), MOST_SAMPLES), 1000))
    litdata.optimize(functools.partial(globals()[samples], npy), starts, folder, chunk_bytes="64MB", num_workers=1)


def make_litdata(npy: Path, folder: Path, samples: str = "_litdata_samples") -> None:
    """In a process of its own, since it sets the start method."""
    write = f"from benchmarks.peers import write_litdata; write_litdata({str(npy)!r}, {str(folder)!r}, {samples!r})"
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


def _litdata_files(npy: str, start: int) -> Iterator[dict[str, Any]]:
    dataset = ShardDataset(npy, decode_images=False)
    for index in range(start, min(start + 1000, len(dataset))):
        yield {"x": dataset[index]["x"], "label": index}


def _decoded(sample: dict[str, Any]) -> dict[str, Any]:
    import simplejpeg

    return sample | {"x": simplejpeg.decode_jpeg(sample["x"])}


def litdata_jpegs(npy: Path, folder: Path, batch: int) -> Callable[[], float]:
    import litdata

    make_litdata(npy, folder, "_litdata_files")

    def trial() -> float:
        dataset = litdata.StreamingDataset(str(folder), shuffle=True, transform=_decoded)
        loader = litdata.StreamingDataLoader(dataset, batch_size=batch, num_workers=2, persistent_workers=True)
        speed = checked_rate(loader, ShardDataset(npy), "litdata")
        del loader
        gc.collect()  # or the next trial would wait for its workers to end
        return speed

    return trial


def tensorstore_patches(array: Path) -> float:
    """In a process of its own, since tensorstore aborts the forked children of one that has used it."""
    code = f"from benchmarks.peers import time_tensorstore; print(time_tensorstore({str(array)!r}))"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent.parent))


def time_tensorstore(array: str) -> float:
    import tensorstore

    from benchmarks.compressed import random_boxes

    def batches() -> Iterator[dict[str, Any]]:
        volumes = tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": array}}).result()
        rng = np.random.default_rng(0)
        while True:
            yield {
                "x": tensorstore.stack([volumes[box].translate_to[0] for box in random_boxes(rng, 8)]).read().result()
            }

    return rate(batches(), key="x")


def lance_trials(npy: Path, folder: Path, batch: int) -> Trials:
    """In a process of its own, since Lance does not survive a fork."""
    code = f"from benchmarks.peers import time_lance; print(time_lance({str(npy)!r}, {str(folder)!r}, {batch}))"
    return {
        "take": lambda: float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent.parent))
    }


def time_lance(npy: str, folder: str, batch: int) -> float:
    import lance
    import pyarrow

    truth = ShardDataset(npy)
    if not os.path.exists(folder):
        columns = truth.take(slice(None))
        pixels = pyarrow.FixedSizeListArray.from_arrays(columns["x"].reshape(-1), columns["x"][0].size)
        lance.write_dataset(pyarrow.table({"x": pixels, "label": columns["label"]}), folder)
    dataset = lance.dataset(folder)

    def take(rows: np.ndarray) -> np.ndarray:
        return dataset.take(rows)["x"].combine_chunks().values.to_numpy().reshape(len(rows), -1)

    agree(take(np.array([5, 77])), truth.take([5, 77])["x"].reshape(2, -1), "Lance")
    rng = np.random.default_rng(0)
    return on_two_threads(lambda: lambda: len(take(np.sort(rng.choice(len(truth), batch, replace=False)))))


PEERS = {"granular": granular_trials, "litdata": litdata_trials, "lance": lance_trials}
