"""Times one loader, and says what the measurements of all of them mean."""

import contextlib
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from h5convert.common.words import format_factor
from h5convert.errors import H5ConvertError
from h5convert.reader.dataset import view_of
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.storage.machine import private_memory, storage_reads, usable_cpus

_COLD_BYTES = 1 << 20  # read from storage during a measurement; less may be a library's pages
_CAUSE_WIDTH = 60  # it has to fit a table's cell

BASELINE = "h5py + DataLoader"
STOCK = "shards + DataLoader"
OURS = "ShardLoader"
LOADER_FAILURES = (OSError, RuntimeError, TypeError, ValueError, KeyError)

_HELPS = 1.2  # a smaller gain is within the noise
_SAMPLES_IN_A_CHUNK = 4  # from here on, a full shuffle spends most of its time decoding the neighbours


class Measurement(NamedTuple):
    samples_per_second: float
    memory_bytes: int | None
    cache: str
    error: str | None


class Result(NamedTuple):
    """A row of the table, and an entry of "results" in the JSON."""

    loader: str
    workers: int
    samples_per_second: float
    memory_bytes: int | None
    cache: str
    error: str | None


def measure(make: Callable[[], Any], batch_size: int, samples: int, seconds: float) -> Measurement:
    """Start and measure a loader, in about `seconds`.

    Its start and a fifth of the remaining time go untimed, so that prefetching flatters nobody.
    """
    started = time.perf_counter()
    try:
        with warnings.catch_warnings(), contextlib.closing(_batch_sizes(make(), batch_size, samples)) as sizes:
            warnings.simplefilter("ignore")
            next(sizes)
            left = max(seconds - (time.perf_counter() - started), seconds / 2)
            _speed(sizes, 0.2 * left)
            pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.pid)]
            before = storage_reads(pids)
            speed = _speed(sizes, 0.8 * left)
            cache = _cache_state(before, storage_reads(pids))
            return Measurement(speed, private_memory(pids), cache, None)
    except H5ConvertError:
        raise
    except LOADER_FAILURES as error:
        last_line = (str(error).strip() or repr(error)).splitlines()[-1]
        return Measurement(0.0, None, "", f"failed: {last_line[:_CAUSE_WIDTH]}")


def _batch_sizes(loader: Any, batch_size: int, samples: int) -> Generator[int, None, None]:
    """Load batches for ever, and yield the number of samples in each."""
    while True:
        for number, _ in enumerate(loader):
            yield min(batch_size, samples - number * batch_size)


def _speed(sizes: Iterator[int], seconds: float) -> float:
    started = time.perf_counter()
    seen = next(sizes)
    while time.perf_counter() - started < seconds:
        seen += next(sizes)
    return seen / (time.perf_counter() - started)


def _cache_state(read_before: int | None, read_after: int | None) -> str:
    if read_before is None or read_after is None:
        return "unknown"
    return "cold" if read_after - read_before > _COLD_BYTES else "warm"


def conclude(
    results: list[Result], out: str, batch_size: int, shuffle: bool | str, splits: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the speedup over the sources, a sentence about it, and the line of Python that makes the fastest
    loader.
    """
    best = max((each for each in results if each.loader != BASELINE), key=lambda each: each.samples_per_second)
    baseline = max((each.samples_per_second for each in results if each.loader == BASELINE), default=0)
    speedup = best.samples_per_second / baseline if baseline else None
    if speedup is None:
        conclusion = "There is no h5py figure to compare with. The fastest loader over the shards:"
    elif speedup < _HELPS:
        conclusion = f"Conversion did not help here: the shards load at {speedup:.2f} times the speed of the sources."
    else:
        times = format_factor(speedup, decimal_below=10)
        conclusion = f"The shards load {times} times as fast as the sources, each at its best. Use:"
    dataset = f"ShardDataset({out!r}, split={splits[0]!r})" if splits else f"ShardDataset({out!r})"
    line = f"loader = {_call(best, dataset, batch_size, shuffle)}"
    return {"speedup": speedup, "conclusion": conclusion, "loader": line}


def _call(best: Result, dataset: str, batch_size: int, shuffle: bool | str) -> str:
    if best.loader == OURS:
        workers = f", workers={best.workers}" if best.workers else ""
        return f"ShardLoader({dataset}, batch_size={batch_size}, shuffle={shuffle!r}{workers})"
    if shuffle is True:
        return f"DataLoader({dataset}, batch_size={batch_size}, shuffle=True, num_workers={best.workers})"
    sampler = f"ShardSampler(ds, {shuffle!r})"
    return f"DataLoader(ds := {dataset}, batch_size={batch_size}, sampler={sampler}, num_workers={best.workers})"


def advice_for(dataset: ShardDataset) -> list[str]:
    """Return tips for the job around the loader, such as transforms and padding, which the measurements leave out."""
    advice = [
        f"With a transform, use ShardLoader(..., workers={usable_cpus()}).",
        'For JAX and other frameworks, add output="numpy".',
    ]
    ragged = [name for name, field in dataset.fields.items() if None in field.shape]
    if ragged:
        advice.append(
            f"{ragged[0]!r} is ragged: collate_fn=pad_collate pads it in one pass, "
            f"and shuffle=Bucketed({ragged[0]!r}) leaves little to pad."
        )
    if not view_of(dataset).streams and _has_small_samples_in_chunks(dataset):
        advice.append('Each Zarr chunk holds many samples: shuffle="block" decodes it once, not once for each.')
    return advice


def _has_small_samples_in_chunks(dataset: ShardDataset) -> bool:
    largest = max(view_of(dataset).stores[0].manifest.fields.values(), key=lambda column: column.row_bytes())
    return largest.encoding.chunk_bytes >= _SAMPLES_IN_A_CHUNK * max(1, largest.row_bytes())
