"""`h5convert bench`: loaders over the sources and over the shards, measured on this machine."""

import contextlib
import functools
import multiprocessing
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from h5convert.commands.replan import replan
from h5convert.common.digests import digest_file
from h5convert.common.words import format_size
from h5convert.errors import H5ConvertError, InvalidArgument
from h5convert.events import Listener, Silent
from h5convert.execute.workers import LocalWorkers
from h5convert.hdf5.baseline import H5Dataset
from h5convert.reader.dataset import ShardDataset
from h5convert.reader.loader import ShardLoader
from h5convert.reader.torch.sampler import ShardSampler
from h5convert.storage.machine import fits_in_cache, storage_reads, usable_cpus

SHARED_MEMORY = "/dev/shm"
_BASELINE = "h5py + DataLoader"
_HELPS = 1.2  # a smaller gain is within the noise
_IN_FLIGHT = 2  # batches that a DataLoader asks of each worker


def bench(
    out: str, batch_size: int | None, workers: Sequence[int] | None, seconds: float, listener: Listener
) -> dict[str, Any]:
    if (batch_size is not None and batch_size < 1) or min(workers or [0]) < 0 or not seconds > 0:
        raise InvalidArgument("--batch-size and --seconds must be positive, and --workers not negative.")
    dataset = ShardDataset(out)
    batch_size = min(len(dataset), batch_size or _batch_size(dataset.sample_bytes()))
    counts = list(dict.fromkeys(workers or [0, *(n for n in (2, 4, 8) if n <= max(2, usable_cpus()))]))
    problems: list[str] = []
    counts = list(_that_fit(counts, batch_size * dataset.sample_bytes(), problems)) or [0]
    sources = _baseline(dataset, problems)
    datasets = {_BASELINE: sources, "shards + DataLoader": dataset}
    for problem in problems:
        listener.warn(problem)

    trials: list[tuple[str, int, Callable[[], Iterable[Any]]]] = [
        (name, count, functools.partial(_stock, each, batch_size, count))
        for name, each in datasets.items()
        for count in (counts if each else ())
    ]
    trials.append(("ShardLoader", 0, lambda: ShardLoader(dataset, batch_size)))
    warm = _to_warm(dataset, sources)
    listener.begin("measuring", len(trials), "loader")
    results = []
    for name, count, make in trials:
        for file in warm:
            digest_file(file)
        results.append({"loader": name, "workers": count, **_measure(make, batch_size, len(dataset), seconds)})
        listener.advance(1)
    caches = {each["cache"] for each in results if not each["error"]}
    cache = caches.pop() if len(caches) == 1 else "partly warm"
    measured = {"out": out, "batch_size": batch_size, "cache": cache, "results": results, "warnings": problems}
    return measured | _conclude(results, out, batch_size)


def _batch_size(sample_bytes: int) -> int:
    return min(1024, 1 << max(0, ((8 << 20) // max(1, sample_bytes)).bit_length() - 1))


def _that_fit(counts: Sequence[int], batch_bytes: int, problems: list[str]) -> Iterator[int]:
    """The worker counts whose batches in flight fit into shared memory."""
    free = shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else None
    for count in counts:
        need = (count * _IN_FLIGHT + 2) * batch_bytes
        if count and free is not None and need > free:
            problems.append(
                f"{SHARED_MEMORY} has {format_size(free)} free, and {count} workers need {format_size(need)} for their "
                "batches, so they are not measured. Enlarge it (docker run --shm-size), or use ShardLoader."
            )
        else:
            yield count


def _baseline(dataset: ShardDataset, problems: list[str]) -> H5Dataset | None:
    try:
        with LocalWorkers(usable_cpus()) as workers:
            plan = replan(dataset.store.path, dataset.store.manifest, workers, Silent(), exact=False)
    except H5ConvertError as error:
        problems.append(f"the sources are not measured: {error}")
        return None
    return H5Dataset([column for column in plan.data if column.column.per == "sample"])


def _to_warm(dataset: ShardDataset, sources: H5Dataset | None) -> list[str]:
    """The files of both sides, if the cache can hold them all. Else whoever ran first would warm it for the next."""
    files = [os.path.join(dataset.store.path, name) for name, _ in dataset.store.manifest.files()]
    files += sources.files if sources else []
    return files if fits_in_cache(sum(map(os.path.getsize, files))) else []


def _stock(dataset: Any, batch_size: int, workers: int) -> DataLoader[Any]:
    sampler = ShardSampler(dataset)  # torch's own would first list every index
    collate = _collate_what_stacks if isinstance(dataset, H5Dataset) else None
    return DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, collate_fn=collate, persistent_workers=workers > 0
    )


def _collate_what_stacks(samples: list[dict[str, Any]]) -> dict[str, Any]:
    def column(values: list[Any]) -> Any:
        stacks = values[0].dtype.char in np.typecodes["AllInteger"] + "?efdFD" and len({v.shape for v in values}) == 1
        return default_collate(values) if stacks else values

    return {name: column([sample[name] for sample in samples]) for name in samples[0]}


def _endless(loader: Any) -> Iterator[Any]:
    for epoch in range(2**62):
        loader.sampler.set_epoch(epoch)
        yield from loader


def _measure(make: Callable[[], Iterable[Any]], batch_size: int, samples: int, seconds: float) -> dict[str, Any]:
    """Start-up and a quarter of the time again go untimed, so that prefetching flatters nobody."""
    per_epoch = -(-samples // batch_size)

    def consume(duration: float) -> float:
        started, seen = time.perf_counter(), 0
        while not seen or time.perf_counter() - started < duration:
            number, _ = next(batches)
            seen += min(batch_size, samples - number % per_epoch * batch_size)
        return seen / (time.perf_counter() - started)

    try:
        with warnings.catch_warnings(), contextlib.closing(_endless(make())) as endless:  # type: ignore[type-var]
            warnings.simplefilter("ignore")
            batches = enumerate(endless)
            next(batches)
            consume(seconds / 4)
            pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.pid)]
            before = storage_reads(pids)
            speed = consume(seconds)
            after, memory = storage_reads(pids), _private_memory(pids)
    except H5ConvertError:
        raise
    except (OSError, RuntimeError, TypeError, ValueError, KeyError) as error:
        cause = f"failed: {str(error).strip().splitlines()[-1][:60]}"
        return {"samples_per_second": 0.0, "memory_bytes": None, "cache": "", "error": cause}
    cache = "unknown" if before is None or after is None else "cold" if after - before > 1 << 20 else "warm"
    return {"samples_per_second": speed, "memory_bytes": memory, "cache": cache, "error": None}


def _private_memory(pids: Iterable[int]) -> int | None:
    """Anonymous memory, with pages that several processes share counted once. Mapped shards are page cache."""
    total = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/smaps_rollup") as file:
                total += sum(int(size) << 10 for size in re.findall(r"Pss_Anon:\s*(\d+)", file.read()))
        except OSError:
            return None
    return total


def _conclude(results: list[dict[str, Any]], out: str, batch_size: int) -> dict[str, Any]:
    best = max((each for each in results if each["loader"] != _BASELINE), key=lambda each: each["samples_per_second"])
    baseline = max((each["samples_per_second"] for each in results if each["loader"] == _BASELINE), default=0)
    speedup = best["samples_per_second"] / baseline if baseline else None
    if speedup is None:
        conclusion = "There is no h5py figure to compare with. The fastest loader over the shards:"
    elif speedup < _HELPS:
        conclusion = f"Conversion did not help here: the shards load at {speedup:.2f} times the speed of the sources."
    else:
        conclusion = f"The shards load {speedup:,.1f} times as fast as the sources, each at its best. Use:"
    arguments = f"ShardDataset({out!r}), batch_size={batch_size}, shuffle=True"
    call = (
        f"ShardLoader({arguments})"
        if best["loader"] == "ShardLoader"
        else f"DataLoader({arguments}, num_workers={best['workers']})"
    )
    return {"speedup": speedup, "conclusion": conclusion, "loader": f"loader = {call}"}
