"""Threads that download ahead of the reader. Their work is only ever a head start: a reader does what they have not."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

from h5convert.limits import LIMITS
from h5convert.storage.machine import usable_cpus

THREADS = 16  # S3 gives one connection about 90 MB/s, so these fill a link of 10 Gbit/s
THREADS_PER_CPU = 4  # more only push each other's buffers out of the CPU's cache
_IDLE_SECONDS = 5.0  # after which a thread ends

Job = Callable[[], object]


class _Pool:
    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._most_threads = min(THREADS, THREADS_PER_CPU * usable_cpus())
        self._threads = 0
        self._idle = 0

    def submit(self, job: Job, urgent: bool) -> bool:
        with self._changed:
            if urgent:
                self._jobs.appendleft(job)
            elif len(self._jobs) < LIMITS.waiting_downloads:
                self._jobs.append(job)
            else:
                return False
            self._changed.notify()
            if self._idle < len(self._jobs) and self._threads < self._most_threads:
                with contextlib.suppress(RuntimeError):  # no more threads can be had
                    threading.Thread(target=self._work, name="h5convert-download", daemon=True).start()
                    self._threads += 1
        return True

    def _work(self) -> None:
        while job := self._next_job():
            with contextlib.suppress(Exception):  # the reader meets the same failure, and can report it
                job()
            del job  # it may be all that keeps a dataset alive

    def _next_job(self) -> Job | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads -= 1
            return None


_pools: dict[int, _Pool] = {}  # by process, since a forked child has none of its parent's threads


def submit(job: Job, urgent: bool = False) -> bool:
    """Have a job run, after those before it or, if `urgent`, next. False if too many are waiting."""
    pool = _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())
    return pool.submit(job, urgent)
