"""The training job.

Shuffled batches from a warm cache. The augmentation is a random 112-pixel crop, a flip and a cast to float32, on a
quarter of the images, and each loader runs the same function. The tokens are 200,000 int32 sequences of 16 to 511, in
padded batches of 256.
The growth of memory is counted from the second of six epochs, by the lowest of four readings in each.
"""

from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.loading import rates_of, stock
from benchmarks.measure import MIB, Row, Setup, agree, in_turns, more, rate
from h5convert import Balanced, Concat, ShardDataset, ShardLoader, convert, pad_collate

BATCH = workloads.BATCH["images"]
TOKENS_BATCH = 256
CROP = 112

Transform = Callable[[dict[str, Any], np.random.Generator], dict[str, Any]]


def augment(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    top, left = rng.integers(0, 128 - CROP + 1, 2)
    image = sample["x"][:, top : top + CROP, left : left + CROP]
    if rng.random() < 0.5:
        image = image[:, :, ::-1]
    return {"x": image.astype(np.float32), "label": sample["label"]}


def with_one_rng(transform: Transform) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """For the other loaders, which pay nothing for reproducible draws."""
    rng = np.random.default_rng(0)
    return lambda sample: transform(sample, rng)


def plain_loop(values: np.ndarray, starts: np.ndarray, order: np.ndarray) -> Iterator[dict[str, Any]]:
    """What one would write for one array in RAM."""
    for first in range(0, len(order), TOKENS_BATCH):
        rows = order[first : first + TOKENS_BATCH]
        begins, ends = starts[rows], starts[rows + 1]
        padded = np.zeros((len(rows), (ends - begins).max()), values.dtype)
        for row, (begin, end) in enumerate(zip(begins.tolist(), ends.tolist(), strict=True)):
            padded[row, : end - begin] = values[begin:end]
        yield {"tokens": padded, "label": rows}


def private_bytes(process: psutil.Process) -> int:
    """Anonymous pages that this process alone has: those it allocated, and those it copied on write."""
    maps = process.memory_maps(grouped=False)
    return sum(each.private_dirty for each in maps if each.perms.endswith("p"))


def memory_growth(loader: Any) -> float:
    """The MiB by which the private memory of a loader's workers grows over five epochs that follow a first one.

    It is read several times in each, and the lowest reading counts, since a batch in the making comes and goes.
    """
    others = set(psutil.Process().children())
    sizes: list[list[int]] = [[] for _ in range(6)]
    for epoch in sizes:
        for number, _ in enumerate(loader, 1):
            if number % (len(loader) // 4) == 0:
                epoch.append(sum(map(private_bytes, set(psutil.Process().children()) - others)))
    return (min(sizes[-1]) - min(sizes[1])) / MIB


def augmenting(setup: Setup) -> Iterator[Row]:
    with setup.output("npy", on_disk=True) as out:
        convert(workloads.images(setup.data, 2), out)

        def ours() -> ShardLoader:
            return ShardLoader(ShardDataset(out, transform=augment), BATCH, workers=2)

        trials = {
            "ours": lambda: rate(ours()),
            "stock": lambda: rate(stock(ShardDataset(out, transform=with_one_rng(augment)), BATCH, 2)),
            "memory": lambda: memory_growth(ours()),
        }
        found = in_turns(trials, setup.repeat, out)
    yield more("augmenting in 2 workers, against the stock DataLoader with 2", found["ours"], found["stock"], 3)
    yield Row("growth of those workers' private memory over 5 epochs", found["memory"], " MiB", most=10)


def padded_tokens(setup: Setup) -> Iterator[Row]:
    source = workloads.tokens(setup.data)
    with h5py.File(source / "0.h5") as file:
        sequences = file["tokens"][:]
    values, starts = np.concatenate(sequences), np.cumsum([0, *map(len, sequences)])

    class Loop:
        def __iter__(self) -> Iterator[dict[str, Any]]:
            return plain_loop(values, starts, np.random.default_rng().permutation(len(sequences)))

    with setup.output("npy", on_disk=True) as out:
        convert(source, out)
        loader = ShardLoader(ShardDataset(out), TOKENS_BATCH, collate_fn=pad_collate)
        first = next(iter(loader))
        agree(first["tokens"], next(plain_loop(values, starts, first["label"].numpy()))["tokens"], "the plain loop")
        rates = rates_of([loader, Loop()], setup.repeat, out)
    yield more("padded tokens, against a plain loop over one array in RAM", *rates, 0.8)


def mixing_and_balancing(setup: Setup) -> Iterator[Row]:
    with setup.output("npy", on_disk=True) as out:
        convert(workloads.rows(setup.data), out)
        whole = ShardDataset(out)
        halves = Concat([whole.select(slice(len(whole) // 2)), whole.select(slice(len(whole) // 2, None))])
        balanced = Balanced(np.random.default_rng(0).integers(-8, 10, len(whole)).clip(0))
        loaders = [ShardLoader(whole, 1024), ShardLoader(halves, 1024), ShardLoader(whole, 1024, balanced)]
        plain, *others = rates_of(loaders, setup.repeat, out)
    for name, speed in zip(["a Concat of two", "Balanced over ten classes"], others, strict=True):
        yield more(f"rows: {name}, against one plain dataset", speed, plain)


BENCHMARKS = [augmenting, padded_tokens, mixing_and_balancing]
