"""The training job: shuffled batches from a warm cache, with augmentation, padding, mixing and balancing.

**augment** is a random 112-pixel crop, a flip and a cast to float32 on the images; "with Python" adds a loop of about
0.15 ms. Every loader runs the same function, and each of the others counts at its best of 0 and 2 workers where the row
does not say. "The transform alone" is two processes at once that apply it to random images in RAM, and keep nothing.
**tokens** are 200,000 int32 sequences of 16 to 511, in padded batches of 256. The rows of 1 KiB have ten labels, of
which the first is on half of them.
"""

import functools
import gc
import itertools
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from torch.utils.data import ConcatDataset, DataLoader

from benchmarks import peers, workloads
from benchmarks.loading import private_bytes, stock
from benchmarks.measure import MIB, Row, Setup, agree, endless, figure, in_turns, more, rate
from h5convert import Balanced, Bucketed, Concat, ShardDataset, ShardLoader, ShardSampler, convert, pad_collate

IMAGES_BATCH = workloads.BATCH["images"]
TOKENS_BATCH = 256
ROWS_BATCH = 1024
CROP = 112
WORKERS = 2

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]
Trials = dict[tuple[str, int], Callable[[], float]]


def augment(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    top, left = rng.integers(0, 128 - CROP + 1, 2)
    image = sample["x"][:, top : top + CROP, left : left + CROP]
    if rng.random() < 0.5:
        image = image[:, :, ::-1]
    return {"x": image.astype(np.float32), "label": sample["label"]}


def loop(steps: int) -> int:
    total = 0
    for step in range(steps):
        total += step * step
    return total


def augment_with_python(sample: dict[str, Any], rng: np.random.Generator, steps: int) -> dict[str, Any]:
    loop(steps)
    return augment(sample, rng)


def steps_in(seconds: float) -> int:
    """How many steps of `loop` take this long."""
    times = []
    for _ in range(20):
        started = time.perf_counter()
        loop(5000)
        times.append(time.perf_counter() - started)
    return int(5000 * seconds / min(times))


def with_one_rng(transform: Transform) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """For the other loaders, which pay nothing for reproducible draws."""
    rng = np.random.default_rng(0)
    return lambda sample: transform(sample, rng)


def alone(transform: Transform, images: np.ndarray, seconds: float = 1.5) -> float:
    """Samples a second over two processes that do nothing but transform."""
    context = multiprocessing.get_context("fork")
    rates, start = context.SimpleQueue(), context.Barrier(WORKERS)

    def work(seed: int) -> None:
        rng = np.random.default_rng(seed)
        samples = [{"x": images[index], "label": index} for index in rng.permutation(len(images))]
        start.wait()
        started, done = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for number in range(done, done + 100):
                transform(samples[number % len(samples)], rng)
            done += 100
        rates.put(done / (time.perf_counter() - started))

    processes = [context.Process(target=work, args=(seed,)) for seed in range(WORKERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return sum(rates.get() for _ in processes)


def with_a_copy(transform: Transform) -> Transform:
    """The least that any loader adds: each result is written into one of two batches."""
    rows = itertools.cycle(np.empty((2 * IMAGES_BATCH, 3, CROP, CROP), np.float32))

    def copied(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        result = transform(sample, rng)
        next(rows)[...] = result["x"]
        return result

    return copied


def ours(out: Path, transform: Transform) -> float:
    """After an epoch or so, since a new process takes a page fault for each image that it has not read yet."""
    return rate(ShardLoader(ShardDataset(out, transform=transform), IMAGES_BATCH, workers=WORKERS), warm_up=2)


def litdata_trials(npy: Path, folder: Path) -> Trials:
    import litdata

    peers.make_litdata(npy, folder)

    def trial(workers: int) -> float:
        dataset = litdata.StreamingDataset(str(folder), shuffle=True, transform=with_one_rng(augment))
        options = {"batch_size": IMAGES_BATCH, "num_workers": workers, "persistent_workers": workers > 0}
        speed = checked_rate(litdata.StreamingDataLoader(dataset, **options), npy, "litdata")
        gc.collect()  # its workers end only with a cycle of references
        return speed

    return {("litdata", workers): functools.partial(trial, workers) for workers in (0, WORKERS)}


def mosaic_trials(npy: Path, folder: Path) -> Trials:
    import streaming

    truth = ShardDataset(npy)
    with streaming.MDSWriter(out=str(folder), columns={"x": "ndarray:uint8:3,128,128", "label": "int"}) as writer:
        for index in range(len(truth)):
            writer.write({"x": truth[index]["x"], "label": index})

    def trial(workers: int) -> float:
        """In a process of its own: it holds a folder through shared memory until the process ends."""
        code = f"from benchmarks.training import *; print(mosaic_rate(Path({str(npy)!r}), {str(folder)!r}, {workers}))"
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, timeout=300)
        return float(printed.split()[-1])

    return {("MosaicML Streaming", workers): functools.partial(trial, workers) for workers in (0, WORKERS)}


def mosaic_rate(npy: Path, folder: str, workers: int) -> float:
    import streaming

    transform = with_one_rng(augment)

    class Augmented(streaming.StreamingDataset):
        def get_item(self, index: int, retry: int = 7) -> Any:
            return transform(super().get_item(index, retry))

    dataset = Augmented(local=folder, shuffle=True, batch_size=IMAGES_BATCH)
    loader = DataLoader(dataset, IMAGES_BATCH, num_workers=workers, persistent_workers=workers > 0)
    speed = checked_rate(loader, npy, "MosaicML Streaming")
    if not workers:
        dataset._iterator.exit()  # or its threads keep the process from ending
    return speed


def checked_rate(loader: Any, npy: Path, name: str) -> float:
    """The rate of a loader whose first image is a crop of the one that its label names."""
    batches = endless(loader)
    batch = next(batches)
    found, stored = np.asarray(batch["x"][0]), ShardDataset(npy)[int(batch["label"][0])]["x"]
    crops = np.lib.stride_tricks.sliding_window_view(stored, found.shape).reshape(-1, *found.shape)
    agree(any(np.array_equal(crop, found) or np.array_equal(crop[..., ::-1], found) for crop in crops), True, name)
    return rate(batches)


PEERS = {"litdata": litdata_trials, "streaming": mosaic_trials}


def augment_against_others(setup: Setup) -> Iterator[Row]:
    with setup.output("augment", True) as folder:
        npy = folder / "npy"
        convert(workloads.images(setup.data), npy)
        trials: Trials = {
            ("ours", WORKERS): lambda: checked_rate(
                ShardLoader(ShardDataset(npy, transform=augment), IMAGES_BATCH, workers=WORKERS), npy, "ShardLoader"
            ),
            ("stock", WORKERS): lambda: rate(
                stock(ShardDataset(npy, transform=with_one_rng(augment)), IMAGES_BATCH, WORKERS)
            ),
        }
        for package, make in PEERS.items():
            if find_spec(package):
                trials |= make(npy, folder / package)
            else:
                print(f"{package} is not installed, and is left out", file=sys.stderr)
        rates = in_turns(trials, setup.repeat, folder)
    best = {name: max(value for (each, _), value in rates.items() if each == name) for name, _ in rates}
    speed = best.pop("ours")
    yield more("augment: 2 workers, against the stock DataLoader with 2", speed, best.pop("stock"), 3)
    if best:
        detail = ", ".join(f"{name} {figure(value)}" for name, value in {"ours": speed, **best}.items()) + " samples/s"
        yield Row("augment: 2 workers, against the faster peer", speed / max(best.values()), "x", detail, 2.5)


def augment_against_the_limit(setup: Setup) -> Iterator[Row]:
    with_python = functools.partial(augment_with_python, steps=steps_in(0.15e-3))
    with setup.output("augment", True) as out:
        convert(workloads.images(setup.data), out)
        images = np.asarray(ShardDataset(out).column("x"))
        for name, transform in {"augment": augment, "augment with Python": with_python}.items():
            trials = {
                "ours": functools.partial(ours, out, transform),
                "alone": functools.partial(alone, transform, images),
            }
            trials["copied"] = functools.partial(alone, with_a_copy(transform), images)
            rates = in_turns(trials, setup.repeat, out)
            detail = (
                f"{figure(rates['ours'])} against {figure(rates['alone'])} samples/s; "
                f"with only a copy into a batch, {figure(rates['copied'])}"
            )
            share = 100 * rates["ours"] / rates["alone"]
            yield Row(f"{name}: 2 workers, as a share of the transform alone", share, "%", detail, 70)


def workers_memory(setup: Setup) -> Iterator[Row]:
    with setup.output("augment", True) as out:
        convert(workloads.images(setup.data), out)
        others = set(psutil.Process().children())
        loader = ShardLoader(ShardDataset(out, transform=augment), IMAGES_BATCH, workers=WORKERS)
        sizes = []
        for _ in range(5):
            for number, _ in enumerate(loader):
                if number in (8, len(loader) - 1):
                    sizes.append(sum(map(private_bytes, set(psutil.Process().children()) - others)))
        loader.close()
    yield Row(
        "augment: growth of 2 workers' private memory over 5 epochs", (sizes[-1] - sizes[0]) / MIB, " MiB", most=10
    )


@workloads.cached
def tokens(folder: Path, rng: np.random.Generator) -> None:
    lengths = rng.integers(16, 512, 200_000)
    values = rng.integers(1, 50_000, lengths.sum(), np.int32)
    with h5py.File(folder / "0.h5", "w") as file:
        sequences = np.array(np.split(values, np.cumsum(lengths)[:-1]), object)
        file.create_dataset("tokens", data=sequences, dtype=h5py.vlen_dtype(np.int32))
        file["label"] = np.arange(len(lengths))


def plain_loop(values: np.ndarray, starts: np.ndarray, order: np.ndarray) -> Iterator[dict[str, Any]]:
    """What one would write for one array in RAM."""
    for first in range(0, len(order), TOKENS_BATCH):
        rows = order[first : first + TOKENS_BATCH]
        begins, ends = starts[rows], starts[rows + 1]
        padded = np.zeros((len(rows), (ends - begins).max()), values.dtype)
        for row, (begin, end) in enumerate(zip(begins.tolist(), ends.tolist(), strict=True)):
            padded[row, : end - begin] = values[begin:end]
        yield {"tokens": padded, "label": rows}


def padded_tokens(setup: Setup) -> Iterator[Row]:
    source = tokens(setup.data)
    with h5py.File(source / "0.h5") as file:
        sequences = file["tokens"][:]
    values, starts = np.concatenate(sequences), np.cumsum([0, *map(len, sequences)])

    class Loop:
        def __iter__(self) -> Iterator[dict[str, Any]]:
            return plain_loop(values, starts, np.random.default_rng().permutation(len(sequences)))

    with setup.output("padded", True) as out:
        convert(source, out)
        loader = ShardLoader(ShardDataset(out), TOKENS_BATCH, collate_fn=pad_collate)
        first = next(iter(loader))
        agree(first["tokens"], next(plain_loop(values, starts, first["label"].numpy()))["tokens"], "the plain loop")
        rates = in_turns({"ours": lambda: rate(loader), "loop": lambda: rate(Loop())}, setup.repeat, out)
    yield more("tokens, padded: against a plain loop over one array in RAM", rates["ours"], rates["loop"], 0.8)


def bucketed_fill(setup: Setup) -> Iterator[Row]:
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 200_000).astype(int)

    def fill(shuffle: Any) -> float:
        batches = np.split(
            lengths[list(ShardSampler(lengths, shuffle))], range(TOKENS_BATCH, len(lengths), TOKENS_BATCH)
        )
        return float(100 * lengths.sum() / sum(len(batch) * batch.max() for batch in batches))

    name = "Bucketed: real tokens in batches of 256, log-normal lengths (sigma 0.8)"
    yield Row(name, fill(Bucketed(lengths)), "%", f"a full shuffle: {fill(True):.0f}%", 90)


@workloads.cached
def kibibyte_rows(folder: Path, rng: np.random.Generator) -> None:
    for number in range(2):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = rng.random((200_000, 256), np.float32)
            file["label"] = rng.integers(-8, 10, 200_000).clip(0)


def mixing_and_balancing(setup: Setup) -> Iterator[Row]:
    source = kibibyte_rows(setup.data)
    with setup.output("mixing", True) as folder:
        convert(source, folder / "whole")
        for number in range(2):
            convert(source / f"{number}.h5", folder / str(number))
        whole, halves = ShardDataset(folder / "whole"), [ShardDataset(folder / name) for name in "01"]
        loaders = {
            "plain": ShardLoader(whole, ROWS_BATCH),
            "Concat of two": ShardLoader(Concat(halves), ROWS_BATCH),
            "torch's ConcatDataset of two": ShardLoader(ConcatDataset(halves), ROWS_BATCH),
            "Balanced": ShardLoader(whole, ROWS_BATCH, Balanced("label")),
        }
        for name in ("Concat of two", "torch's ConcatDataset of two"):
            agree(next(iter(loaders[name]))["x"], next(iter(loaders["plain"]))["x"], name)
        trials = {name: functools.partial(rate, loader) for name, loader in loaders.items()}
        rates = in_turns(trials, setup.repeat, folder)
    plain = rates.pop("plain")
    for name, speed in rates.items():
        yield more(f"rows of 1 KiB: {name}, against one plain dataset", speed, plain, 0.6)


BENCHMARKS = [
    augment_against_others,
    augment_against_the_limit,
    padded_tokens,
    mixing_and_balancing,
    bucketed_fill,
    workers_memory,
]
