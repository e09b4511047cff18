"""The back ends in the loop's own process."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from h5convert.reader.loader.base import BackEnd, Job, Promise

Work = Callable[[Job], list[Any]]


class CallingThread(BackEnd):
    ahead = 0

    def __init__(self, work: Work) -> None:
        self._work = work

    def submit(self, job: Job) -> Promise:
        return functools.partial(self._work, job)


class Threads(BackEnd):
    """They last for one pass. Copying and decoding release the GIL, so they run beside the loop."""

    def __init__(self, work: Work, count: int) -> None:
        self.ahead = count
        self._work = work
        self._pool = ThreadPoolExecutor(count, "ShardLoader")

    def submit(self, job: Job) -> Promise:
        return self._pool.submit(self._work, job).result

    def end_pass(self) -> None:
        self._pool.shutdown(cancel_futures=True)
