"""Shuffled loading from a cold cache."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import datasets, workloads
from benchmarks.loading import stock
from benchmarks.measure import Row, Setup, evict, more
from h5convert import ShardDataset, ShardLoader, convert

BATCH = workloads.BATCH["images"]
BATCHES = 12  # a tenth of the data, so that it stays cold, as data larger than RAM does


def cold_start(out: Path, make: Callable[[], Iterable[Any]]) -> tuple[float, float]:
    """Samples a second, and bytes read for each byte used."""
    gc.collect()  # pages that are still mapped cannot be evicted
    evict(out)
    before, started = psutil.Process().io_counters().read_bytes, time.perf_counter()
    used = sum(batch["x"].numel() for batch in itertools.islice(make(), BATCHES))
    seconds = time.perf_counter() - started
    return BATCHES * BATCH / seconds, (psutil.Process().io_counters().read_bytes - before) / used


def cold_cache(setup: Setup) -> Iterator[Row]:
    with setup.output("npy", True) as out:
        convert(workloads.images(setup.data), out)
        sides: dict[str, Callable[[], Iterable[Any]]] = {
            "a plain memory map": lambda: stock(datasets.MappedRows(out), BATCH, 0),
            "DataLoader": lambda: stock(ShardDataset(out), BATCH, 0),
            "ShardLoader": lambda: ShardLoader(ShardDataset(out), BATCH),
        }
        rounds = [{name: cold_start(out, make) for name, make in sides.items()} for _ in range(2 * setup.repeat + 1)]
    speed, read = ({name: statistics.median(each[name][part] for each in rounds) for name in sides} for part in (0, 1))
    plain, *ours = sides
    for name in ours:
        yield Row(
            f"cold images, {name}: bytes read for each byte used",
            read[name],
            "",
            f"{plain}: {read[plain]:.1f}",
            most=1.5,
        )
        yield more(f"cold images, {name}: against {plain}", speed[name], speed[plain], 4)


BENCHMARKS = [cold_cache]
