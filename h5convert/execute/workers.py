"""Runs functions on any `concurrent.futures.Executor`, with progress, and with a bounded number of calls in flight."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Self, TypeVar

import h5convert
from h5convert import storage
from h5convert.errors import Failed, H5ConvertError, Refused, listing
from h5convert.events import Listener
from h5convert.execute import progress
from h5convert.execute.progress import Meter
from h5convert.limits import LIMITS
from h5convert.output.fingerprints import Stamps
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import Budget, fit_memory

T = TypeVar("T")
R = TypeVar("R")


Running = dict[futures.Future[list[R]], int]
"""The batches in flight, each with the number of its first item."""

_to_coordinator: Callable[[int, int], None] | None = None  # set in a worker that can report progress


InputStamps = Mapping[str, Stamps]
"""For each file that the scan opened: its own stamp, and the stamps of the files that it refers to."""


class Step(NamedTuple):
    """A phase of work, as the progress bar shows it."""

    name: str
    sizes: list[int]  # of each item
    unit: str = "B"


class Workers:
    """Runs tasks on an executor that the caller has given. Subclasses run them on local processes, or on Dask."""

    inherits_memory = False  # whether workers see the objects that this process had when they started

    def __init__(self, executor: futures.Executor | None, jobs: int) -> None:
        self._executor = executor
        self.jobs = jobs
        self._meter: Meter | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def executor(self) -> futures.Executor:
        assert self._executor is not None
        return self._executor

    def threads(self, share: float, jobs: int) -> int:
        """Return how many threads to give a task that is this share of all the work."""
        return 1

    def check(self, locations: Sequence[str]) -> None:
        """Refuse, before any work, workers that cannot see these files or have another version."""
        problems = next(self.map(functools.partial(check_worker, coordinator()), [list(locations)]))
        refuse_workers([f"a worker {problem}" for problem in problems])

    def budget(self, columns: Sequence[ColumnPlan], memory: int) -> Budget:
        """Decide how many jobs to run for these columns, and the memory of each. `memory` is for all jobs together."""
        return fit_memory(columns, self.jobs, memory)

    def watch(self) -> None:
        """Raise if waiting for the workers has become hopeless. This is called regularly while waiting."""

    def map(self, function: Callable[[T], R], items: Sequence[T], batch: int = 64) -> Iterator[R]:
        """Call a function on each item, and yield the results in order. Up to `batch` items travel in one call."""
        early: dict[int, R] = {}
        due = 0
        for number, result in self.each(function, items, batch):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def apart(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Map a function that may leave a process unfit to fork, as the threads of a transform do."""
        return list(self.map(function, items))

    def metered(
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        step: Step,
        listener: Listener,
        batch: int = 1,
        jobs: int | None = None,
    ) -> list[R]:
        """Map a function, and report progress to the listener. A task may report its own with `progress.count`."""
        listener.begin(step.name, sum(step.sizes), step.unit)
        self._meter = meter = Meter(listener, step.sizes)
        results: dict[int, R] = {}
        try:
            for number, result in self.each(function, items, batch, jobs):
                results[number] = result
                meter.finish(number)
        finally:
            self._meter = None
        return [results[number] for number in range(len(items))]

    def each(
        self, function: Callable[[T], R], items: Sequence[T], batch: int = 1, jobs: int | None = None
    ) -> Iterator[tuple[int, R]]:
        """Yield each item's number and result as it finishes. At most `jobs` calls run at once."""
        batch = max(1, min(batch, len(items) // (4 * self.jobs)))
        # A second batch for each worker hides the round trip. But with fewer `jobs` than workers, all would run.
        in_flight = jobs if jobs and jobs < self.jobs else 2 * self.jobs
        running: Running[R] = {}
        try:
            for start in range(0, len(items), batch):
                if len(running) >= in_flight:
                    yield from self._finished(running)
                call = functools.partial(_call, coordinator(), function, start, items[start : start + batch])
                running[self.executor().submit(call)] = start
            while running:
                yield from self._finished(running)
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            raise lost_worker(error) from None
        finally:
            self._give_up(list(running))

    def _finished(self, running: Running[R]) -> Iterator[tuple[int, R]]:
        done: set[futures.Future[list[R]]] = set()
        while not done:
            done = futures.wait(running, LIMITS.progress_report, futures.FIRST_COMPLETED).done
            self._collect_progress()
            if not done:
                self.watch()
        for future in done:
            yield from enumerate(self._result(future), running.pop(future))

    def _collect_progress(self) -> None:
        """Pass on the progress that workers have sent. Only local processes can send any."""

    def _advance(self, number: int, amount: int) -> None:
        if self._meter:
            self._meter.advance(number, amount)

    def _result(self, future: futures.Future[R]) -> R:
        return future.result()

    def _give_up(self, unfinished: Sequence[futures.Future[Any]]) -> None:
        for future in unfinished:
            future.cancel()


class Coordinator(NamedTuple):
    """What every call tells a worker about the process that runs the conversion, since the worker may have
    joined late.
    """

    version: str
    storage_options: Mapping[str, storage.StorageOptions]


def coordinator() -> Coordinator:
    return Coordinator(h5convert.__version__, storage.registered())


def send_progress_through(send: Callable[[int, int], None]) -> None:
    """Tell a new worker how to report progress. `send` takes an item's number, and how much more of it is done."""
    global _to_coordinator
    _to_coordinator = send


def _call(sender: Coordinator, function: Callable[[T], R], first: int, items: Sequence[T]) -> list[R]:
    refuse_workers([f"a worker {problem}" for problem in check_worker(sender, [])])
    results = []
    for number, item in enumerate(items, first):
        with progress.reporting_to(functools.partial(_to_coordinator, number) if _to_coordinator else None):
            results.append(function(item))
    return results


def check_worker(sender: Coordinator, locations: Sequence[str]) -> list[str]:
    """Prepare this process to work for a coordinator, and return the reasons why it cannot."""
    if h5convert.__version__ != sender.version:
        return [f"has h5convert version {h5convert.__version__}, not {sender.version}"]
    for bucket, options in sender.storage_options.items():
        storage.register(bucket, options)
    return [f"cannot see {location}" for location in locations if not storage.stamp(location)][:3]


def refuse_workers(problems: Sequence[str]) -> None:
    if problems:
        remedy = "Every worker needs the same h5convert, and the sources and the output under the same paths."
        raise Refused(listing("the workers are not ready:", problems, remedy))


def lost_worker(error: BaseException) -> H5ConvertError:
    return Failed(
        f"a worker was lost ({type(error).__name__}), perhaps for lack of memory or to a crash in a filter plugin "
        "or a --transform. Run the command again to resume, with fewer --jobs if it recurs."
    )
