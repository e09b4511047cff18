"""Jobs, and the back ends that do them in the loop's own process."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from h5convert.common.memory import Indices
from h5convert.errors import Failed
from h5convert.limits import LIMITS
from h5convert.reader.datasets.wrappers import as_ours
from h5convert.storage.machine import usable_cpus

_MOST_THREADS = 4  # by default; more would only wait for memory
_MOST_DECODING_THREADS = 8  # the same, where they would wait for the GIL
_SHORT_VALUE_BYTES = 16 << 10


class LoaderError(Failed, RuntimeError):
    """The loader cannot go on with this pass."""


class Job(NamedTuple):
    """The samples of one batch, or of a few small ones."""

    seed: int
    epoch: int
    positions: range  # in the epoch's order
    indices: Indices  # in the dataset


Work = Callable[[Job], list[Any]]

Promise = Callable[[], list[Any]]
"""Waits for the batches of a job, and gives them or raises what making them raised. It is called at most once."""


class BackEnd(ABC):
    """Where jobs are done."""

    ahead: int
    """How many jobs to submit beyond the one whose batches the loop is waiting for."""

    @abstractmethod
    def submit(self, job: Job) -> Promise: ...

    def end_pass(self) -> None:
        """No more jobs of this pass will come, and its open promises will not be called."""


def default_threads(dataset: Any) -> int:
    """Short ragged values are copied one by one under the GIL, and a second thread would only fight over it."""
    ours = as_ours(dataset)
    if ours is not None and any({"images", "tiles", "linked"} & set(store.manifest.features) for store in ours.stores):
        return min(_MOST_DECODING_THREADS, usable_cpus())
    if ours is not None and ours.is_plain and not ours.streams and ours.sample_bytes() < _SHORT_VALUE_BYTES:
        is_ragged = any(None in field.shape for field in ours.fields.values())
        if is_ragged and all(store.manifest.format == "npy" for store in ours.stores):
            return 1
    return min(_MOST_THREADS, usable_cpus())


class CallingThread(BackEnd):
    ahead = 0

    def __init__(self, work: Work) -> None:
        self._work = work

    def submit(self, job: Job) -> Promise:
        return functools.partial(self._work, job)


class Threads(BackEnd):
    """They last for one pass. Copying and decoding release the GIL, so they run beside the loop."""

    def __init__(self, work: Work, count: int) -> None:
        self.ahead = count * LIMITS.jobs_per_thread - 1
        self._work = work
        self._pool = ThreadPoolExecutor(count, "ShardLoader")

    def submit(self, job: Job) -> Promise:
        return self._pool.submit(self._work, job).result

    def end_pass(self) -> None:
        self._pool.shutdown(cancel_futures=True)
