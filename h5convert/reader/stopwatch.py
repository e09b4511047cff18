"""Measures how much of a pass the training loop spends waiting for data."""

import time
from collections.abc import Callable
from typing import TypedDict, TypeVar

from h5convert.reader.jobs import Job

T = TypeVar("T")
_BUSY = 0.7  # of one core
_LEAST_SECONDS = 0.5


class PassStats(TypedDict):
    batches: int
    samples: int
    seconds: float
    waiting: float


class Stopwatch:
    """Times one pass. It starts with the loop waiting for its first batch."""

    def __init__(self) -> None:
        self._batches = self._samples = 0
        self._started = time.perf_counter()
        self._stopped: float | None = None
        self._waiting_since: float | None = self._started
        self._waited = 0.0
        self._in_threads = 0.0  # seconds of CPU

    def wait(self) -> None:
        """Note that the loop has asked for a batch."""
        self._waiting_since = time.perf_counter()

    def hand_over(self, samples: int) -> None:
        """Note that the loop gets a batch."""
        self._waited = self._waited_until(time.perf_counter())
        self._waiting_since = None
        self._batches += 1
        self._samples += samples

    def in_a_thread(self, work: Callable[[Job], T], job: Job) -> T:
        """Do a job that runs the user's Python beside the loop, and note the CPU time that it takes."""
        started = time.thread_time()
        made = work(job)
        self._in_threads += time.thread_time() - started
        return made

    @property
    def hides_waiting(self) -> bool:
        """Whether the threads were busy nearly all the time, and the loop seemed not to wait.

        The loop has then probably waited for the GIL in its own code, where we cannot time it.
        """
        stats = self.stats()
        is_busy = stats["seconds"] > _LEAST_SECONDS and self._in_threads > _BUSY * stats["seconds"]
        return is_busy and stats["waiting"] < 1 - _BUSY

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def stats(self) -> PassStats:
        now = self._stopped or time.perf_counter()
        seconds = now - self._started
        waiting = self._waited_until(now) / seconds if seconds else 0.0
        return PassStats(batches=self._batches, samples=self._samples, seconds=seconds, waiting=waiting)

    def _waited_until(self, now: float) -> float:
        since = self._waiting_since
        return self._waited + (0 if since is None else now - since)
