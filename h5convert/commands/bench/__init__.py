"""`h5convert bench`: loaders over the sources and over the shards, measured on this machine."""

import contextlib
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, default_collate

from h5convert import storage
from h5convert.commands.bench.baseline import H5Dataset
from h5convert.commands.bench.results import (
    BASELINE,
    LOADER_FAILURES,
    OURS,
    STOCK,
    Result,
    advice_for,
    conclude,
    measure,
)
from h5convert.commands.replan import replan
from h5convert.common.runs import power_of_two_within
from h5convert.common.words import format_size
from h5convert.errors import H5ConvertError, InvalidArgument
from h5convert.events import Listener, Silent
from h5convert.execute.pools import LocalWorkers
from h5convert.reader.dataset import view_of
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.reader.loader import ShardLoader
from h5convert.reader.torch.sampler import ShardSampler
from h5convert.storage.content import digest_file
from h5convert.storage.machine import fits_in_page_cache, usable_cpus

SHARED_MEMORY = "/dev/shm"
_IN_FLIGHT = 2  # batches that a DataLoader asks of each worker
_IN_THE_LOOP = 2  # the batch in use, and the one that is taking its place
_BATCH_BYTES = 8 << 20  # by default; that gives the usual sizes for images
_LARGEST_BATCH = 1024
_WARMING_SHARE = 0.25  # of the time, at most
_LEAST_BATCHES = 40  # in a measurement, so that the few which are prefetched hardly count


class _Contender(NamedTuple):
    loader: str
    workers: int
    batch_size: int
    make: Callable[[], Any]


def compare_loaders(
    out: str, batch_size: int | None, workers: Sequence[int] | None, seconds: float, listener: Listener
) -> dict[str, Any]:
    """Measure each loader with each number of workers, in about `seconds` all together, and say which to use."""
    if (batch_size is not None and batch_size < 1) or min(workers or [0]) < 0 or not seconds > 0:
        raise InvalidArgument("--batch-size and --seconds must be positive, and --workers not negative.")
    dataset = ShardDataset(out, split="all")
    batch_size = min(len(dataset), batch_size or _default_batch_size(dataset))
    counts = list(dict.fromkeys(workers or _default_counts()))
    shuffle: bool | str = "stream" if view_of(dataset).streams else True

    problems: list[str] = []
    stock_counts = _that_fit(counts, batch_size * view_of(dataset).sample_bytes(), problems) or [0]
    sources = _baseline(dataset, problems)
    for problem in problems:
        listener.warn(problem)

    loaders = len(stock_counts) * (1 if sources is None else 2) + len({0, *counts})
    listener.note(f"measuring {loaders} loaders, for about {seconds:g} s in all; --seconds changes that")
    listener.begin("measuring", loaders, "loader")
    deadline = time.perf_counter() + seconds
    _warm(_files_to_warm(dataset, sources), seconds * _WARMING_SHARE)

    trials = []
    if sources is not None:
        size = _batch_size_in_time(sources, batch_size, seconds / loaders)
        trials += [_Contender(BASELINE, n, size, partial(_stock, sources, size, True, n)) for n in stock_counts]
    trials += [_Contender(STOCK, n, batch_size, partial(_stock, dataset, batch_size, shuffle, n)) for n in stock_counts]
    for count in dict.fromkeys([0, *counts]):
        make = partial(ShardLoader, dataset, batch_size, shuffle, workers=count)
        trials.append(_Contender(OURS, count, batch_size, make))

    results: list[Result] = []
    for trial in trials:
        share = max((deadline - time.perf_counter()) / (loaders - len(results)), seconds / loaders / 2)
        results.append(Result(trial.loader, trial.workers, *measure(trial.make, trial.batch_size, len(dataset), share)))
        listener.advance(1)

    return {
        "out": out,
        "batch_size": batch_size,
        "cache": _cache_over_all(results),
        "results": [result._asdict() for result in results],
        "warnings": problems,
        "advice": advice_for(dataset),
        **conclude(results, out, batch_size, shuffle, list(dataset.splits)),
    }


def _default_batch_size(dataset: ShardDataset) -> int:
    return min(_LARGEST_BATCH, power_of_two_within(_BATCH_BYTES // max(1, view_of(dataset).sample_bytes())))


def _default_counts() -> list[int]:
    return [count for count in (0, 2, 4, 8) if count <= max(2, usable_cpus())]


def _that_fit(counts: Sequence[int], batch_bytes: int, problems: list[str]) -> list[int]:
    """Return the worker counts for which a DataLoader's batches fit into shared memory, and add a problem for each
    other.
    """
    local = storage.of(SHARED_MEMORY)
    free = local.free_space(SHARED_MEMORY) if local.is_folder(SHARED_MEMORY) else None
    fitting = []
    for count in counts:
        need = (count * _IN_FLIGHT + _IN_THE_LOOP) * batch_bytes
        if count and free is not None and need > free:
            problems.append(
                f"{SHARED_MEMORY} has {format_size(free)} free, and a DataLoader's {count} workers need "
                f"{format_size(need)} for their batches, so they are not measured. "
                "Enlarge it (docker run --shm-size), or use ShardLoader."
            )
        else:
            fitting.append(count)
    return fitting


def _baseline(dataset: ShardDataset, problems: list[str]) -> H5Dataset | None:
    """Return the sources as one would read them with h5py.

    If a slice of each cannot give the same samples, return None.
    """
    manifest = view_of(dataset).stores[0].manifest
    try:
        if manifest.options.get("transform"):
            raise InvalidArgument("the shards hold what a transform made of them.")
        if "lookups" in manifest.features:
            raise InvalidArgument("the samples have a lookup field, which no single slice of an HDF5 dataset gives.")
        with LocalWorkers(usable_cpus()) as workers:
            plan = replan(view_of(dataset).stores[0].path, manifest, workers, Silent(), exact=False)
        sources = H5Dataset([column for column in plan.data if column.column.per == "sample"])
        if not all(storage.of(file).has_paths for file in sources.files):
            raise InvalidArgument("they are not on a file system, where h5py could open them.")
    except H5ConvertError as error:
        problems.append(f"the sources are not measured: {error}")
        return None
    return sources


def _files_to_warm(dataset: ShardDataset, sources: H5Dataset | None) -> list[str]:
    """Return the files of both sides if the page cache can hold them all, so that no loader warms it for the next."""
    files = [] if sources is None else list(sources.files)
    if not view_of(dataset).streams:
        files += [
            f"{view_of(dataset).stores[0].path}/{name}" for name, _ in view_of(dataset).stores[0].manifest.files()
        ]
    sizes = {file: stamp.size for file in files if (stamp := storage.stamp(file))}
    return list(sizes) if fits_in_page_cache(sum(sizes.values())) else []


def _warm(files: Sequence[str], seconds: float) -> None:
    """Read files into the page cache, as far as the time allows. Each result says whether its loader found it warm."""
    deadline = time.perf_counter() + seconds
    for file in files:
        if time.perf_counter() < deadline:
            digest_file(file, lambda: time.perf_counter() > deadline)


def _batch_size_in_time(sources: H5Dataset, batch_size: int, seconds: float) -> int:
    """Return the batch size, or a smaller one if h5py is so slow that few such batches would fit into the time.

    h5py reads sample by sample, so its rate then hardly depends on the batch size.
    """
    probe, rng = copy.copy(sources), np.random.default_rng(0)  # the files that it opens must not reach a worker
    samples = 0
    with contextlib.suppress(*LOADER_FAILURES):  # the measurement will report it
        probe[0]
        started = time.perf_counter()
        while samples < batch_size and time.perf_counter() - started < seconds / _LEAST_BATCHES:
            probe[int(rng.integers(len(probe)))]
            samples += 1
    return max(1, samples)


def _stock(dataset: Any, batch_size: int, shuffle: bool | str, workers: int) -> DataLoader[Any]:
    sampler = ShardSampler(dataset, shuffle)  # torch's own would first list every index
    collate = _collate_what_stacks if isinstance(dataset, H5Dataset) else None
    return DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=workers, collate_fn=collate, persistent_workers=workers > 0
    )


def _collate_what_stacks(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        is_for_torch = values[0].dtype.char in np.typecodes["AllInteger"] + "?efdFD"
        is_regular = len({value.shape for value in values}) == 1
        batch[name] = default_collate(values) if is_for_torch and is_regular else values
    return batch


def _cache_over_all(results: list[Result]) -> str:
    states = {result.cache for result in results if not result.error}
    return states.pop() if len(states) == 1 else "partly warm"
