"""Converting.

Whole processes with 2 jobs, writing to tmpfs. The scripts read slices that end at chunk boundaries, and neither hash
nor sync. The crops are 30 gzip files of (3, 4096, 260) float32, and the one-sample datasets are (200, 3) float32. The
transform is Pillow's bilinear resize to 64 by 64. Zarr and the transform take a quarter of the images.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

from benchmarks import scripts, workloads
from benchmarks.measure import Rounds, Row, Setup, afresh, agree, converting, faster, in_turns, run
from h5convert import ShardDataset


def script(name: str, source: Path, out: Path) -> list[Any]:
    return [sys.executable, scripts.__file__, name, source, out]


def beside(setup: Setup, source: Path, ours: Path, options: list[Any], name: str, theirs: Path) -> list[Rounds]:
    """The seconds of our conversion, and of a script."""
    trials = {
        "ours": afresh(converting(source, ours, "-j", 2, *options), ours),
        "script": afresh(script(name, source, theirs), theirs),
    }
    return list(in_turns(trials, setup.repeat, source).values())


def to_npy(setup: Setup) -> Iterator[Row]:
    for name, least in {"images": 1.4, "rows": 1.4}.items():
        with setup.output("ours") as ours, setup.output("theirs") as theirs:
            times = beside(setup, workloads.MAIN[name](setup.data), ours, [], "pool", theirs)
            saved = np.concatenate([np.load(path) for path in sorted((theirs / "x").iterdir())])
            agree(ShardDataset(ours).column("x"), saved, "the h5py loop")
        yield faster(f"{name} to npy, against h5py + np.save in a pool of 2", *times, least)


def to_zarr(setup: Setup) -> Iterator[Row]:
    with setup.output("ours.zarr") as ours, setup.output("theirs.zarr") as theirs:
        times = beside(setup, workloads.images(setup.data, 2), ours, [], "dask_zarr", theirs)
        agree(ShardDataset(ours).column("x"), zarr.open_array(theirs / "x")[:], "dask and zarr")
    yield faster("images to Zarr, against dask.array + zarr-python", *times, 2)


def dataset_per_sample(setup: Setup) -> Iterator[Row]:
    source = workloads.traces(setup.data, 25_000)
    with setup.output("ours") as ours, setup.output("theirs") as theirs, h5py.File(source / "0.h5") as file:
        times = beside(setup, source, ours, ["--root", "data/*", "--sample", "segment"], "read_traces", theirs)
        rows = range(0, 25_000, 97)
        agree(ShardDataset(ours).take(rows)["data"], [file[f"data/trace_{row}"] for row in rows], "h5py")
    yield faster("25,000 one-sample datasets, against one h5py loop that only reads", *times, 1)


def file_per_sample(setup: Setup) -> Iterator[Row]:
    options = ["--sample", "segment", "-f", "x=data_id[1:, :4000, 2:258]", "-f", "y=data_id[:1, :4000, 2:258]"]
    with setup.output("ours") as ours, setup.output("theirs") as theirs:
        times = beside(setup, workloads.crops(setup.data), ours, options, "crops", theirs)
        agree(ShardDataset(ours)[7]["y"], np.load(theirs / "y7.npy"), "the h5py loop")
    yield faster("two crops of each compressed file, against h5py in a pool of 2", *times, 1)


def sparse_cells(setup: Setup) -> Iterator[Row]:
    source = workloads.cells(setup.data)
    read = [sys.executable, "-c", "import anndata, sys; anndata.read_h5ad(sys.argv[1])", source / "cells.h5ad"]
    with setup.output("ours") as out:
        trials = {"ours": afresh(converting(source, out, "-j", 2), out), "anndata": lambda: run(read)}
        yield faster("cells, against anndata.read_h5ad alone", *in_turns(trials, setup.repeat, source).values(), 2)


def transform(setup: Setup) -> Iterator[Row]:
    options = ["--transform", f"{scripts.__file__}:resize"]
    with setup.output("ours") as ours, setup.output("theirs") as theirs:
        times = beside(setup, workloads.images(setup.data, 2), ours, options, "resize_in_a_pool", theirs)
        saved = np.concatenate([np.load(path) for path in sorted(theirs.glob("x-*.npy"))])
        agree(ShardDataset(ours).column("x"), saved, "the script")
    yield faster("a resize by --transform, against a script in a pool of 2", *times, 1)


def shuffle_and_statistics(setup: Setup) -> Iterator[Row]:
    source = workloads.rows(setup.data)
    with setup.output("ours") as out:
        options = {"plain": [], "--shuffle": ["--shuffle"], "--stats": ["--stats", "x:0"]}
        trials = {name: afresh(converting(source, out, "-j", 2, *each), out) for name, each in options.items()}
        times = in_turns(trials, setup.repeat, source)
    for name in ("--shuffle", "--stats"):
        yield faster(f"rows with {name}, against the same conversion without", times[name], times["plain"])


BENCHMARKS = [to_npy, to_zarr, dataset_per_sample, file_per_sample, sparse_cells, transform, shuffle_and_statistics]
