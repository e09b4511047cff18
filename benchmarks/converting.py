"""Conversion, as whole processes, against the scripts that people write."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

from benchmarks import scripts, workloads
from benchmarks.measure import Row, Setup, afresh, agree, converting, faster, figure, in_turns, run
from h5convert import ShardDataset


def script(name: str, source: Path, out: Path) -> list[Any]:
    return [sys.executable, scripts.__file__, name, source, out]


def to_npy(setup: Setup) -> Iterator[Row]:
    for name, make in workloads.MAIN.items():
        source, target = make(setup.data), name != "big"
        with setup.output("ours") as ours, setup.output("theirs") as theirs:
            trials = {each: afresh(script(each, source, theirs), theirs) for each in ("loop", "pool")}
            times = in_turns(
                trials | {"ours": afresh(converting(source, ours, "-j", 2), ours)}, setup.repeat + 2, source
            )
            for field in ("x", "label"):
                saved = np.concatenate([np.load(path) for path in sorted((theirs / field).iterdir())])
                agree(ShardDataset(ours).column(field), saved, "the h5py loop")
        yield faster(
            f"{name} to npy, against an h5py + np.save loop", times["ours"], times["loop"], 2.5 if target else None
        )
        yield faster(
            f"{name} to npy, against that loop in 2 processes", times["ours"], times["pool"], 1.3 if target else None
        )


def to_zarr(setup: Setup) -> Iterator[Row]:
    source = workloads.images(setup.data)
    with setup.output("ours.zarr") as ours, setup.output("theirs.zarr") as theirs:
        trials = {
            "ours": afresh(converting(source, ours, "-j", 2), ours),
            "dask": afresh(script("dask_zarr", source, theirs), theirs),
        }
        times = in_turns(trials, setup.repeat + 2, source)
        agree(ShardDataset(ours).column("x"), zarr.open_array(theirs / "x")[:], "dask and zarr")
    yield faster("images to Zarr, against dask.array + zarr-python", times["ours"], times["dask"], 3)


def dataset_per_sample(setup: Setup) -> Iterator[Row]:
    options = ["--root", "data/*", "--sample", "segment", "-j", 2]
    few, many = workloads.traces(setup.data, 25_000), workloads.traces(setup.data, 100_000)
    with setup.output("ours") as ours:
        trials = {
            "loop": lambda: run(script("read_traces", many, ours)),
            "few": afresh(converting(few, ours, *options), ours),
            "many": afresh(converting(many, ours, *options), ours),
        }
        times = in_turns(trials, setup.repeat, few, many)
        opening = in_turns({"open": lambda: _open(ours)}, setup.repeat)["open"]
        with h5py.File(many / "0.h5") as file:
            rows = range(0, 100_000, 97)
            agree(ShardDataset(ours).take(rows)["data"], [file[f"data/trace_{row}"] for row in rows], "h5py")
    yield faster("100,000 one-sample datasets, against an h5py loop that only reads", times["many"], times["loop"], 1)
    detail = f"{figure(times['many'])} s against {figure(times['few'])} s"
    yield Row(
        "time for each dataset at 100,000, against 25,000", times["many"] / 4 / times["few"], "x", detail, most=1.25
    )
    yield Row("opening that output, and reading a sample and a segment", opening, " s", most=0.1)


def _open(out: Path) -> float:
    import time

    started = time.perf_counter()
    dataset = ShardDataset(out)
    _ = dataset[50_000], dataset.segments[50_000].path
    return time.perf_counter() - started


def file_per_sample(setup: Setup) -> Iterator[Row]:
    source = workloads.crops(setup.data)
    options = ["--sample", "segment", "-f", "x=data_id[1:, :4000, 2:258]", "-f", "y=data_id[:1, :4000, 2:258]", "-j", 2]
    with setup.output("ours") as ours, setup.output("theirs") as theirs:
        trials = {
            "ours": afresh(converting(source, ours, *options), ours),
            "loop": afresh(script("crops", source, theirs), theirs),
        }
        times = in_turns(trials, setup.repeat + 2, source)
        for number, sample in enumerate(ShardDataset(ours)):
            for name, values in sample.items():
                agree(values, np.load(theirs / f"{name}{number}.npy"), "the h5py loop")
    yield faster("two crops of a compressed file per sample, against an h5py loop", times["ours"], times["loop"], 2.5)


BENCHMARKS = [to_npy, to_zarr, dataset_per_sample, file_per_sample]
