"""Linked.

Shuffled batches from `ShardLoader` on two threads, from a warm cache. h5py runs in the stock DataLoader, at its best of
0 and 2 workers. "Inflating alone" is libdeflate on two threads, with the chunks in RAM. The patches are those of
[Compressed](#compressed). The time to the first batch is that of the command, writing to disk, and then of opening the
output and taking a batch; it has one round. The output of 10,000 files is opened by a new process that may hold 256
files open, and the time includes importing h5convert and its decoder.
"""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import deflate
import h5py
import numpy as np

from benchmarks import datasets, workloads
from benchmarks.compressed import BOX, H5pyPatches
from benchmarks.loading import rates_of, stock
from benchmarks.measure import (
    Row,
    Setup,
    agree,
    best,
    bytes_in,
    converting,
    faster,
    gil_share,
    in_turns,
    more,
    on_two_threads,
    rate,
    remove,
    run,
)
from benchmarks.training import memory_growth
from h5convert import Patches, ShardDataset, ShardLoader, convert

OPEN_WITH_FEW_FILES = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
started = time.perf_counter()
from h5convert import ShardDataset
dataset = ShardDataset(sys.argv[1])
dataset[len(dataset) // 2]
print(time.perf_counter() - started)
dataset.take(range(0, len(dataset), 500))
"""


def linked_contiguous(setup: Setup) -> Iterator[Row]:
    for name, make in {"images": workloads.contiguous_images, "rows": workloads.contiguous_rows}.items():
        source = make(setup.data)
        with setup.output("linked", on_disk=True) as linked, setup.output("npy", on_disk=True) as copied:
            convert(source, linked, link=True)
            convert(source, copied)
            sides = ShardDataset(linked), ShardDataset(copied)
            agree(*(side.take([9, 12_345])["x"] for side in sides), "the copy")
            loaders = [ShardLoader(side, workloads.BATCH[name]) for side in sides]
            rates = rates_of(loaders, 2 * setup.repeat, source, copied)
        yield more(f"contiguous {name}, against npy shards", *rates, 0.9)


def linked_gzip(setup: Setup) -> Iterator[Row]:
    def start() -> Callable[[], int]:
        coming = itertools.cycle(chunks)
        return lambda: len(deflate.zlib_decompress(next(coming), 3 * 128 * 128)) > 0

    source = workloads.images(setup.data, 2)
    with h5py.File(source / "0.h5") as file:
        chunks = [file["x"].id.read_direct_chunk((row, 0, 0, 0))[1] for row in range(len(file["x"]))]
    with setup.output("linked", on_disk=True) as out:
        convert(source, out, link=True)
        dataset, rows = ShardDataset(out), datasets.H5pyRows(source)
        agree(dataset[2345]["x"], rows[2345]["x"], "h5py")
        trials = {
            "ours": lambda: rate(ShardLoader(dataset, 128)),
            "alone": lambda: on_two_threads(start),
            "gil": lambda: gil_share(dataset, 128),
            0: lambda: rate(stock(rows, 128, 0)),
            2: lambda: rate(stock(rows, 128, 2)),
        }
        found = in_turns(trials, setup.repeat, source)
    yield more("images with a gzip chunk each, against h5py", found["ours"], best(found[0], found[2]), 2.5)
    yield more("the same, against inflating alone", found["ours"], found["alone"], 0.85)
    yield Row("the share of their time that holds the GIL", found["gil"], "%", most=10)


def linked_patches(setup: Setup) -> Iterator[Row]:
    source = workloads.scans(setup.data)
    with setup.output("linked", on_disk=True) as out:
        convert(source, out, link=True)
        patches = Patches(ShardDataset(out), (BOX,) * 3)
        loaders = [ShardLoader(patches, 8, epoch_size=100_000), stock(H5pyPatches(source), 8, 2)]
        rates = rates_of(loaders, setup.repeat, source, key="x")
    yield more("patches from gzip chunks, against h5py in 2 workers", *rates, 2)


def first_batch(setup: Setup) -> Iterator[Row]:
    def trial(*options: str) -> float:
        remove(out)
        started = time.perf_counter()
        run(converting(source, out, *options))
        next(iter(ShardLoader(ShardDataset(out), 128)))
        return time.perf_counter() - started

    source = workloads.many_images(setup.data)
    with setup.output("out", on_disk=True) as out:
        times = in_turns({"copied": trial, "linked": partial(trial, "--link")}, 1, source)
        share = 100 * bytes_in(out) / bytes_in(source)
    yield faster("the first batch from 4 GB of gzip images, against converting", times["linked"], times["copied"], 10)
    yield Row("the size of that output, as a share of its sources", np.array([share]), "%", most=1)


def many_sources(setup: Setup) -> Iterator[Row]:
    out = setup.converted(workloads.many_chunks(setup.data), sample="row", link=True)
    trials = {
        "open": lambda: float(subprocess.check_output([sys.executable, "-c", OPEN_WITH_FEW_FILES, out])),
        "memory": lambda: memory_growth(ShardLoader(ShardDataset(out), 256, workers=2, epoch_size=8192)),
    }
    found = in_turns(trials, setup.repeat, out)
    yield Row("opening 10,000 files with 10 million chunks, and reading a sample", found["open"], " s", most=1)
    yield Row("growth of 2 workers' private memory over 5 epochs of those", found["memory"], " MiB", most=10)


BENCHMARKS = [linked_contiguous, linked_gzip, linked_patches, first_batch, many_sources]
