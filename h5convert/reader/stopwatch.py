"""Measures how much of a pass the training loop spends waiting for data."""

import time
from typing import TypedDict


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

    def wait(self) -> None:
        """Note that the loop has asked for a batch."""
        self._waiting_since = time.perf_counter()

    def hand_over(self, samples: int) -> None:
        """Note that the loop gets a batch."""
        self._waited = self._waited_until(time.perf_counter())
        self._waiting_since = None
        self._batches += 1
        self._samples += samples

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
