"""How well each order shuffles.

The data is the worst case: a million rows of 64 float32 that are sorted by class, with 100 classes in 20 files. The
measure is the number of classes in a batch of 256, on average; a perfect shuffle gives 92. Beside it stand the accuracy
of a linear classifier after one epoch of SGD in that order, on 20,000 of the rows, and the speed of that order on Zarr.
Each round has another seed. `python -m benchmarks shuffling` measures it, on the machine of the
[benchmarks](benchmarks.md).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.measure import Row, Setup, figure, rate
from h5convert import ShardDataset, ShardLoader

BATCH = 256
HEADINGS = ["order", "classes in a batch", "lowest and highest", "", "accuracy, and speed on Zarr"]
ORDERS = [(True, False), ("stream", False), ("block", False), ("segment", False), (False, False)]
ORDERS += [("stream", True), ("block", True)]  # each with whether the output is converted with --shuffle


def one_epoch(dataset: ShardDataset, shuffle: Any, seed: int) -> tuple[float, float]:
    """Train for one epoch. Return the mean number of classes in a batch, and the accuracy in percent."""
    weights, bias, classes = torch.zeros(64, 100), torch.zeros(100), []
    for batch in ShardLoader(dataset, BATCH, shuffle, seed, threads=0):
        rows, labels = batch["x"], batch["label"]
        errors = torch.softmax(rows @ weights + bias, 1)
        errors[torch.arange(len(labels)), labels] -= 1
        weights -= rows.T @ errors / len(labels)
        bias -= errors.mean(0)
        classes.append(len(np.unique(labels)))
    test = dataset.take(np.random.default_rng(0).integers(len(dataset), size=20_000))
    predicted = (test["x"] @ weights.numpy() + bias.numpy()).argmax(1)
    return float(np.mean(classes)), 100 * float(np.mean(predicted == test["label"]))


def orders(setup: Setup) -> Iterator[Row]:
    source = workloads.sorted_classes(setup.data)
    for shuffle, on_disk in ORDERS:
        npy, zarr = (ShardDataset(setup.converted(source, format=each, shuffle=on_disk)) for each in ("npy", "zarr"))
        classes, accuracy = np.transpose([one_epoch(npy, shuffle, seed) for seed in range(setup.repeat)])
        speed = np.array([rate(ShardLoader(zarr, BATCH, shuffle, seed)) for seed in range(setup.repeat)])
        name = f"`shuffle={shuffle!r}`".replace("'", '"') + ", after `--shuffle`" * on_disk
        yield Row(name, classes, "", f"{figure(accuracy)}%, at {figure(speed)} samples/s")


BENCHMARKS = [orders]
