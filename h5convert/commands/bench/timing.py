"""Times one loader."""

import contextlib
import itertools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from h5convert.errors import H5ConvertError
from h5convert.storage.machine import private_memory, storage_reads

_COLD_BYTES = 1 << 20  # read from storage during a measurement; less may be a library's pages
_CAUSE_WIDTH = 60  # it has to fit a table's cell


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
    """Start-up and a quarter of the time again go untimed, so that prefetching flatters nobody."""
    try:
        with warnings.catch_warnings(), contextlib.closing(_batch_sizes(make(), batch_size, samples)) as sizes:
            warnings.simplefilter("ignore")
            next(sizes)
            _speed(sizes, seconds / 4)
            pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.pid)]
            before = storage_reads(pids)
            speed = _speed(sizes, seconds)
            cache = _cache_state(before, storage_reads(pids))
            return Measurement(speed, private_memory(pids), cache, None)
    except H5ConvertError:
        raise
    except (OSError, RuntimeError, TypeError, ValueError, KeyError) as error:
        last_line = (str(error).strip() or repr(error)).splitlines()[-1]
        return Measurement(0.0, None, "", f"failed: {last_line[:_CAUSE_WIDTH]}")


def _batch_sizes(loader: Any, batch_size: int, samples: int) -> Generator[int, None, None]:
    """Load batches for ever, and give the number of samples in each."""
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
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
