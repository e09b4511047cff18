"""Views of very large outputs.

Memory is the peak of what Python and numpy allocate during the call, and so includes the views that it returns. Times
are of a freshly opened dataset, so they include reading its table of segments.
"""

import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.measure import MIB, Row, Setup, figure, in_turns
from benchmarks.workloads import cached
from h5convert import ShardDataset, Windows, convert

warnings.filterwarnings("ignore", ".*chunks were never written")


@cached
def blank_rows(folder: Path, rng: np.random.Generator, count: int) -> None:
    """Rows of one byte that were never written."""
    with h5py.File(folder / "0.h5", "w") as file:
        file.create_dataset("x", (count,), "u1", chunks=(1 << 20,))


@cached
def short_episodes(folder: Path, rng: np.random.Generator, count: int) -> None:
    offsets = np.concatenate([[0], np.cumsum(rng.integers(5, 15, count))])
    with h5py.File(folder / "0.h5", "w") as file:
        file["offsets"] = offsets
        file["x"] = np.zeros(offsets[-1], "u1")


def peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def seconds(setup: Setup, out: Path, call: Callable[[ShardDataset], Any]) -> float:
    def trial() -> float:
        dataset = ShardDataset(out)
        started = time.perf_counter()
        call(dataset)
        return time.perf_counter() - started

    return in_turns({"call": trial}, setup.repeat, out)["call"]


def view_memory(setup: Setup) -> Iterator[Row]:
    rows = 20_000_000
    with setup.output("views.zarr") as out:
        convert(blank_rows(setup.data, rows), out)
        dataset = ShardDataset(out)
        peak = peak_bytes(lambda: dataset.split([0.9, 0.1]))
        took = seconds(setup, out, lambda ds: ds.split([0.9, 0.1]))
    detail = f"{figure(peak / MIB)} MiB, {figure(took)} s"
    yield Row("split of 20 million rows: memory for each row", peak / rows, " B", detail, most=2)

    with setup.output("views.zarr") as out:
        convert(blank_rows(setup.data, 10**9), out)
        dataset = ShardDataset(out)
        peak = peak_bytes(lambda: dataset.select(rows=slice(0, None, 10)))
    yield Row("select of every tenth of a billion rows: memory", peak / 1024, " KiB", most=1024)


def many_episodes(setup: Setup) -> Iterator[Row]:
    def windows_of_a_split(dataset: ShardDataset) -> None:
        Windows(dataset.split([0.9, 0.1], by="segment")[0], 4)

    calls: dict[str, Callable[[ShardDataset], Any]] = {
        'split(by="segment")': lambda ds: ds.split([0.9, 0.1], by="segment"),
        'split(by="segment", stable=True)': lambda ds: ds.split([0.9, 0.1], by="segment", stable=True),
        "Windows": lambda ds: Windows(ds, 4),
        "a split, and Windows of its larger part": windows_of_a_split,
    }
    with setup.output("episodes") as out:
        convert(short_episodes(setup.data, 2_000_000), out, fields="x", segments="offsets:offsets")
        for name, call in calls.items():
            yield Row(f"2 million episodes: {name}", seconds(setup, out, call), " s", most=2)


BENCHMARKS = [view_memory, many_episodes]
