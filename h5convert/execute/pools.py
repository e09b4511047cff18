"""Worker processes on this machine, and the choice between those, a cluster and someone else's executor."""

import functools
import gc
import multiprocessing
import os
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any

from h5convert.common.shared_state import without_needless_warnings
from h5convert.errors import Refused
from h5convert.execute import progress
from h5convert.execute.workers import R, T, Workers, send_progress_through
from h5convert.model.options import Resources
from h5convert.plan.tasks import most_jobs
from h5convert.storage.machine import usable_cpus

START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # a fork spares each worker the imports
_PROGRESS = struct.Struct("qq")  # so small that writes of several workers to one pipe never interleave


def start_workers(resources: Resources, waits_for_requests: bool = False) -> Workers:
    """Return the workers that the resources ask for: a cluster, the caller's executor, or local processes.

    The default is one job for each CPU. If the jobs will wait for a bucket it is two, so that one decodes while the
    other waits.
    """
    if resources.scheduler:
        from h5convert.execute.cluster import Cluster

        return Cluster.connect(resources.scheduler)
    default = usable_cpus() * (2 if waits_for_requests else 1)
    jobs = most_jobs(resources.jobs or _size_of(resources.executor) or default, resources.memory)
    return Workers(resources.executor, jobs) if resources.executor else LocalWorkers(jobs)


def _size_of(executor: futures.Executor | None) -> int | None:
    """Return how many workers an executor has, or None.

    `Executor` has no public size, but the standard ones keep it here.
    """
    return getattr(executor, "_max_workers", None)


class LocalWorkers(Workers):
    """Processes on this machine. They start when there is first more than one thing to do."""

    def __init__(self, jobs: int) -> None:
        super().__init__(None, jobs)
        self.inherits_memory = START_METHOD == "fork"
        self._progress: Connection | None = None

    def __exit__(self, *error: object) -> None:
        if any(error):
            self._stop()
        if self._executor:
            self._executor.shutdown(cancel_futures=True)

    def executor(self) -> futures.Executor:
        if self._executor is None:
            is_daemon = multiprocessing.current_process().daemon  # which may have no children
            self._executor = futures.ThreadPoolExecutor(self.jobs) if is_daemon else self._start_processes()
        return self._executor

    def _start_processes(self) -> futures.Executor:
        context = multiprocessing.get_context(START_METHOD)
        self._progress, sender = context.Pipe(duplex=False)
        pool = futures.ProcessPoolExecutor(self.jobs, context, _become_worker, (sender,))
        with without_needless_warnings():
            first = pool.submit(int)  # the first call forks them all
        if START_METHOD == "spawn" and first.exception():
            pool.shutdown()
            raise Refused(
                "the workers could not start. On this system each runs the main script again, "
                'so make the call under `if __name__ == "__main__":`, or give jobs=1.'
            )
        return pool

    def threads(self, share: float, jobs: int) -> int:
        return max(1, round(share * jobs + 0.2))  # a little generous, since an idle core costs more than a thread

    def check(self, locations: Sequence[str]) -> None:
        pass

    def apart(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if self.jobs > 1:
            self.executor()  # forks now, before the function has run here
        return super().apart(function, items)

    def each(
        self, function: Callable[[T], R], items: Sequence[T], batch: int = 1, jobs: int | None = None
    ) -> Iterator[tuple[int, R]]:
        if min(len(items), jobs or self.jobs) <= 1:
            return self._in_this_process(function, items)
        return super().each(function, items, batch, jobs)

    def _in_this_process(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        for number, item in enumerate(items):
            with progress.reporting_to(functools.partial(self._advance, number)):
                result = function(item)
            yield number, result

    def _collect_progress(self) -> None:
        while self._progress and self._progress.poll():
            self._advance(*_PROGRESS.unpack(self._progress.recv_bytes()))

    def _give_up(self, unfinished: Sequence[futures.Future[Any]]) -> None:
        if unfinished:
            self._stop()

    def _stop(self) -> None:
        """Kill the workers at once. Whatever they have finished is staged, and the rest is in temporary files."""
        if isinstance(self._executor, futures.ProcessPoolExecutor):
            _kill(self._executor)
            self._executor = None


def is_importing_main() -> bool:
    """Return whether this is a spawned process that is still running the top level of its parent's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _kill(pool: futures.ProcessPoolExecutor) -> None:
    """End the running work of a pool. Before Python 3.14 that takes private attributes, and without them we wait."""
    for process in list((getattr(pool, "_processes", None) or {}).values()):
        process.kill()
    results = getattr(getattr(pool, "_result_queue", None), "_writer", None)
    if results:
        results.close()  # or the rest of a half-sent result is awaited for ever
    pool.shutdown(cancel_futures=True)


def _become_worker(progress_pipe: Connection) -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # keeps the parent's pages shared
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # for a transform: the parent's OpenMP threads do not survive a fork
    send_progress_through(lambda number, amount: progress_pipe.send_bytes(_PROGRESS.pack(number, amount)))
    threading.Thread(target=follow_parent, daemon=True).start()
