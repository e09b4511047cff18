"""Statistics and `verify`, as whole processes with 2 jobs.

`--stats` is timed against the same conversion without it, and its results are compared with numpy's. `verify --source`
is timed on one field in 1,000 and in 4,000 shards, and on 10 million short strings against a script that only reads
them with h5py.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import workloads
from benchmarks.measure import H5CONVERT, Row, Setup, afresh, converting, figure, in_turns, run
from h5convert import ShardDataset

READ_STRINGS = """
import sys, h5py
words = h5py.File(sys.argv[1])["word"]
for start in range(0, len(words), 100_000):
    words[start : start + 100_000]
"""


@workloads.cached
def strings(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        words = file.create_dataset("word", (10_000_000,), h5py.string_dtype())
        for start in range(0, len(words), 1_000_000):
            words[start : start + 1_000_000] = rng.integers(0, 10**8, 1_000_000).astype("S8").astype(object)


@workloads.cached
def kibibytes(folder: Path, rng: np.random.Generator, count: int) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        file["x"] = rng.integers(0, 256, (count, 1024), np.uint8)


def slower(name: str, ours: float, other: float, most: float) -> Row:
    return Row(name, ours / other, "x", f"{figure(ours)} s against {figure(other)} s", most=most)


def verifying(out: Path) -> list[Any]:
    return [*H5CONVERT, "verify", out, "--source", "--quiet", "-j", 2]


def statistics(setup: Setup) -> Iterator[Row]:
    source = workloads.images(setup.data)
    with setup.output("ours") as out:
        options = {"plain": [], "whole": ["--stats", "x"], "channels": ["--stats", "x:0"]}
        trials = {name: afresh(converting(source, out, "-j", 2, *each), out) for name, each in options.items()}
        times = in_turns(trials, setup.repeat, source)
        dataset = ShardDataset(out)
        if not np.allclose(dataset.stats["x"]["mean"], dataset.column("x").mean(axis=(0, 2, 3)), rtol=1e-12):
            raise SystemExit("the means of numpy differ from ours")
    yield slower("time of converting images with --stats, against without", times["whole"], times["plain"], 2)
    yield slower("the same, for each channel", times["channels"], times["plain"], 2)


def verify_shards(setup: Setup) -> Iterator[Row]:
    with setup.output("few") as few, setup.output("many") as many:
        run(converting(kibibytes(setup.data, 1000), few, "--shard-size", "1KiB"))
        run(converting(kibibytes(setup.data, 4000), many, "--shard-size", "1KiB"))
        times = in_turns({out: lambda out=out: run(verifying(out)) for out in (few, many)}, setup.repeat)
    yield slower("time of verify --source on 4,000 shards, against 1,000", times[many], times[few], 4)


def verify_strings(setup: Setup) -> Iterator[Row]:
    source = strings(setup.data)
    with setup.output("ours") as out:
        run(converting(source, out))
        trials = {
            "ours": lambda: run(verifying(out)),
            "h5py": lambda: run([sys.executable, "-c", READ_STRINGS, source / "0.h5"]),
        }
        times = in_turns(trials, setup.repeat, source)
    yield slower(
        "time of verify --source on 10 million strings, against h5py reading them", times["ours"], times["h5py"], 3
    )


BENCHMARKS = [statistics, verify_shards, verify_strings]
