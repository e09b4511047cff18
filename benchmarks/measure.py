"""Timing, memory, and the rows of the result table."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

from h5convert import ShardLoader, convert
from h5convert.format.pieces import kernel

H5CONVERT = [sys.executable, "-m", "h5convert"]
MIB = 1 << 20


@dataclass(frozen=True)
class Setup:
    data: Path  # on disk; the sources stay there between runs
    scratch: Path  # on tmpfs
    repeat: int

    @contextlib.contextmanager
    def output(self, name: str, on_disk: bool = False) -> Iterator[Path]:
        path = (self.data if on_disk else self.scratch) / name
        remove(path)
        try:
            yield path
        finally:
            remove(path)

    def converted(self, source: Path, **options: Any) -> Path:
        """An output on disk that stays between runs, as the sources do."""
        out = self.data / "outputs" / "-".join([source.name, *(f"{name}={each}" for name, each in options.items())])
        convert(source, out, **options)
        return out


Rounds = np.ndarray
"""A figure for each round. The sides take turns within a round, so a ratio of two is taken round by round."""


@dataclass(frozen=True)
class Row:
    name: str
    rounds: Rounds
    unit: str
    detail: str = ""
    least: float | None = None
    most: float | None = None

    def cells(self) -> list[str]:
        median = np.median(self.rounds)
        target = ""
        if self.least is not None:
            target = f"≥ {self.least:,g}" + " (missed)" * int(median < self.least)
        if self.most is not None:
            target = f"≤ {self.most:,g}" + " (missed)" * int(median > self.most)
        spread = f"{figure(self.rounds.min())} to {figure(self.rounds.max())}"
        return [self.name, figure(median) + self.unit, spread, target, self.detail]


def figure(rounds: Rounds | float) -> str:
    value = float(np.median(rounds))
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def faster(name: str, ours: Rounds, theirs: Rounds, least: float | None = None) -> Row:
    """From two times in seconds."""
    return Row(name, theirs / ours, "x", f"{figure(ours)} s against {figure(theirs)} s", least)


def more(name: str, ours: Rounds, theirs: Rounds, least: float | None = None) -> Row:
    """From two rates in samples a second."""
    return Row(name, ours / theirs, "x", f"{figure(ours)} against {figure(theirs)} samples/s", least)


def best(*rates: Rounds) -> Rounds:
    return max(rates, key=np.median)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def run(command: Sequence[Any]) -> float:
    """The seconds that a whole process takes."""
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def converting(source: Path, out: Path, *options: Any) -> list[Any]:
    return [*H5CONVERT, "convert", source, "-o", out, "--quiet", *options]


def clear(*folders: Path, mebibytes: int = 900) -> None:
    """Remove these, and touch the memory that they will take: a virtual machine's untouched pages cost far more."""
    for folder in folders:
        remove(folder)
    with tempfile.TemporaryFile(dir=folders[0].parent) as file:
        for _ in range(mebibytes):
            file.write(bytes(MIB))


def afresh(command: Sequence[Any], out: Path) -> Callable[[], float]:
    def trial() -> float:
        clear(out)
        return run(command)

    return trial


def in_turns(trials: Mapping[Any, Callable[[], float]], repeat: int, *warm: Path) -> dict[Any, Rounds]:
    """The results of each trial, with these folders in the cache. They take turns, so that noise hits them alike."""
    rounds = [{name: warmed(trial, *warm)() for name, trial in trials.items()} for _ in range(repeat)]
    return {name: np.array([each[name] for each in rounds]) for name in trials}


def peak_memory(command: Sequence[Any]) -> float:
    """The peak of the summed resident MiB of a process and its children."""
    peak = 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / MIB


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def rate(loader: Iterable[Any], seconds: float = 0.5, warm_up: float = 0.2, key: str = "label") -> float:
    """Samples a second, over as many epochs as it takes, once the loader is running and its queue has drained."""
    batches = endless(loader)

    def consume(duration: float) -> float:
        started, samples = time.perf_counter(), 0
        while not samples or time.perf_counter() - started < duration:
            samples += len(next(batches)[key])
        return samples / (time.perf_counter() - started)

    next(batches)
    consume(warm_up)
    return consume(seconds)


def warmed(trial: Callable[[], float], *folders: Path) -> Callable[[], float]:
    """A trial that first reads these folders. Some hosts reclaim idle page cache within seconds."""

    def warm_trial() -> float:
        for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
            with path.open("rb", buffering=0) as file:
                while file.read(MIB):
                    pass
        return trial()

    return warm_trial


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def agree(ours: Any, theirs: Any, what: str) -> None:
    if not np.array_equal(np.asarray(ours), np.asarray(theirs)):
        raise SystemExit(f"the values of {what} differ from ours")


def on_two_threads(start: Callable[[], Callable[[], int]], seconds: float = 0.5) -> float:
    """Samples a second. `start` gives each thread a function that makes some, and says how many."""
    with ThreadPoolExecutor(2) as threads:
        return sum(threads.map(repeated, [start] * 2, [seconds] * 2))


def in_two_processes(start: Callable[[], Callable[[], int]], seconds: float = 0.5) -> float:
    """The same in two processes, which keep their samples to themselves."""
    context = multiprocessing.get_context("fork")
    rates = context.SimpleQueue()
    processes = [context.Process(target=lambda: rates.put(repeated(start, seconds))) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return rates.get() + rates.get()


def repeated(start: Callable[[], Callable[[], int]], seconds: float) -> float:
    make = start()
    for _ in range(3):
        make()
    started, samples = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        samples += make()
    return samples / (time.perf_counter() - started)


def gil_share(dataset: Any, batch: int, **options: Any) -> float:
    """The percentage of a loader's time that it spends outside the kernel's calls, on one thread.

    numpy releases the GIL in some of that time too, so this is an upper bound.
    """
    spent = []

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    batches = endless(ShardLoader(dataset, batch, threads=0, **options))
    with contextlib.ExitStack() as stack:
        for name in kernel().__all__:
            stack.enter_context(mock.patch.object(kernel(), name, functools.partial(timed, getattr(kernel(), name))))
        for seconds in (0.3, 0.7):  # the first is to warm up
            spent.clear()
            started = time.perf_counter()
            while time.perf_counter() - started < seconds:
                next(batches)
        return 100 - 100 * sum(spent) / (time.perf_counter() - started)


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
