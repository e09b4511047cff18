"""Runs functions on worker processes, or on any `concurrent.futures.Executor`."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, Self, TypeVar

import h5convert
from h5convert.errors import Failed, H5ConvertError, Refused, listing
from h5convert.model.options import Resources
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import Budget, fit_memory, most_jobs
from h5convert.storage.machine import usable_cpus

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """Someone else's executor."""

    def __init__(self, executor: futures.Executor | None, jobs: int) -> None:
        self._executor, self.jobs = executor, jobs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def executor(self) -> futures.Executor:
        assert self._executor is not None
        return self._executor

    def threads(self, share: float, jobs: int) -> int:
        """The threads for a task that is this share of all the work."""
        return 1

    def check(self, paths: Sequence[str]) -> None:
        """Refuse, before any work, workers that cannot see these paths or have another version."""
        problems = next(self.map(functools.partial(probe, h5convert.__version__), [list(paths)]))
        refuse_workers([f"a worker {problem}" for problem in problems])

    def budget(self, columns: Sequence[ColumnPlan], memory: int) -> Budget:
        """`memory` is for all jobs together."""
        return fit_memory(columns, self.jobs, memory)

    def watch(self) -> None:
        """Called while waiting. Raises if the wait is hopeless."""

    def map(self, function: Callable[[T], R], items: Sequence[T], batch: int = 64) -> Iterator[R]:
        """Results in order."""
        early: dict[int, R] = {}
        due = 0
        for number, result in self.each(function, items, batch):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def each(
        self, function: Callable[[T], R], items: Sequence[T], batch: int = 1, jobs: int | None = None
    ) -> Iterator[tuple[int, R]]:
        """Numbered results as they finish, with a bounded number in flight. Small items travel in batches."""
        batch = max(1, min(batch, len(items) // (4 * self.jobs)))
        in_flight = jobs if jobs and jobs < self.jobs else 2 * self.jobs
        running: dict[futures.Future[list[R]], int] = {}
        try:
            for start in range(0, len(items), batch):
                if len(running) >= in_flight:
                    yield from self._finished(running)
                call = functools.partial(_call, h5convert.__version__, function, items[start : start + batch])
                running[self.executor().submit(call)] = start
            while running:
                yield from self._finished(running)
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            raise lost_worker(error) from None
        finally:
            self._give_up(list(running))

    def _finished(self, running: dict[futures.Future[list[R]], int]) -> Iterator[tuple[int, R]]:
        while not (done := futures.wait(running, 1, futures.FIRST_COMPLETED).done):
            self.watch()
        for future in done:
            yield from enumerate(self._result(future), running.pop(future))

    def _result(self, future: futures.Future[R]) -> R:
        return future.result()

    def _give_up(self, unfinished: Sequence[futures.Future[Any]]) -> None:
        for future in unfinished:
            future.cancel()


class LocalWorkers(Workers):
    """Processes on this machine, started when there is first more than one thing to do."""

    def __init__(self, jobs: int) -> None:
        super().__init__(None, jobs)

    def __exit__(self, *error: object) -> None:
        if any(error):
            self._stop()
        if self._executor:
            self._executor.shutdown(cancel_futures=True)

    def executor(self) -> futures.Executor:
        if self._executor:
            return self._executor
        if multiprocessing.current_process().daemon:  # which may have no children
            self._executor = futures.ThreadPoolExecutor(self.jobs)
            return self._executor
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._executor = futures.ProcessPoolExecutor(self.jobs, context, _become_worker)
        with warnings.catch_warnings():  # workers run our code alone, and h5py guards its lock across a fork
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            self._executor.submit(int)
        return self._executor

    def threads(self, share: float, jobs: int) -> int:
        return max(1, round(share * jobs + 0.2))

    def check(self, paths: Sequence[str]) -> None:
        pass

    def each(
        self, function: Callable[[T], R], items: Sequence[T], batch: int = 1, jobs: int | None = None
    ) -> Iterator[tuple[int, R]]:
        if min(len(items), jobs or self.jobs) <= 1:
            return enumerate(map(function, items))
        return super().each(function, items, batch, jobs)

    def _give_up(self, unfinished: Sequence[futures.Future[Any]]) -> None:
        if unfinished:
            self._stop()

    def _stop(self) -> None:
        """At once. Whatever a worker has finished is safe, and the rest is in temporary files."""
        if isinstance(pool := self._executor, futures.ProcessPoolExecutor):
            for process in list(pool._processes.values()):
                process.kill()
            pool._result_queue._writer.close()  # type: ignore[attr-defined]  # or a half-sent result is awaited forever
            pool.shutdown(cancel_futures=True)
            self._executor = None


def _become_worker() -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # keeps the parent's pages shared
    threading.Thread(target=follow_parent, daemon=True).start()


def _call(version: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    refuse_workers([f"a worker {problem}" for problem in probe(version, [])])  # it may have joined late
    return [function(item) for item in items]


def probe(version: str, paths: Sequence[str]) -> list[str]:
    """What keeps this process from working for the coordinator."""
    if h5convert.__version__ != version:
        return [f"has h5convert version {h5convert.__version__}, not {version}"]
    return [f"cannot see {path}" for path in paths if not os.path.exists(path)][:3]


def refuse_workers(problems: Sequence[str]) -> None:
    if problems:
        remedy = "Every worker needs the same h5convert, and the sources and the output under the same paths."
        raise Refused(listing("the workers are not ready:", problems, remedy))


def lost_worker(error: BaseException) -> H5ConvertError:
    return Failed(
        f"a worker was lost ({type(error).__name__}), perhaps for lack of memory or to a crash in a filter plugin. "
        "Run the command again to resume, with fewer --jobs if it recurs."
    )


def start_workers(resources: Resources) -> Workers:
    if resources.scheduler:
        from h5convert.execute.cluster import Cluster

        return Cluster(resources.scheduler)
    jobs = most_jobs(
        resources.jobs or getattr(resources.executor, "_max_workers", 0) or usable_cpus(), resources.memory
    )
    return Workers(resources.executor, jobs) if resources.executor else LocalWorkers(jobs)
