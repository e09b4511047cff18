"""The jobs of ShardLoader: how their batches are made, and the threads that make them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISpawnableSeedSequence

from h5convert.common.memory import Allocator, Indices
from h5convert.common.randomness import Words, key_of, subkeys
from h5convert.errors import Failed
from h5convert.limits import LIMITS
from h5convert.reader.dataset import BatchDataset, is_plain, iter_samples, view_of
from h5convert.reader.datasets.concat import as_ours
from h5convert.reader.lookahead import Lookahead
from h5convert.reader.pad_collate import padding_of
from h5convert.reader.samples import batch_slices, sliced, takes_rng
from h5convert.reader.stacking import as_batch, stack_as_they_come
from h5convert.reader.views import read_batch
from h5convert.storage.machine import usable_cpus

_MOST_THREADS = 4  # by default; more would only wait for memory
_MOST_DECODING_THREADS = 8  # for compressed data

_DECODED_TOGETHER = 3  # batches
_JOBS_IN_A_LOOKAHEAD = 8  # the jobs in flight must not span so much of the order that a small cache cannot hold it


# These keep the draws apart from each other and from those of the orders.
_FOR_SAMPLES = 101
_FOR_BATCHES = 102
_FOR_GLOBALS = 103
_STATE_WORDS = 4  # what PCG64 starts from


class LoaderError(Failed, RuntimeError):
    """The loader cannot go on with this pass."""


class Job(NamedTuple):
    """The samples of one batch, or of a few small batches, which one thread or worker makes in one go."""

    seed: int
    epoch: int
    positions: range  # in the epoch's order
    indices: Indices  # in the dataset
    coming: Indices | None  # samples of later jobs, to be requested from the disk


Work = Callable[[Job], list[Any]]

Promise = Callable[[], list[Any]]
"""A function that waits for the batches of a job, and returns them or raises. It is called at most once."""


class BackEnd(ABC):
    """Does the jobs of a loader: in the calling thread, on other threads, or in worker processes."""

    ahead: int
    """How many jobs to submit beyond the one whose batches the loop is waiting for."""

    @abstractmethod
    def submit(self, job: Job) -> Promise: ...

    def end_pass(self) -> None:
        """Stop working on this pass. No more jobs of it will come, and its open promises will not be called."""


def default_threads(dataset: Any) -> int:
    """Return how many threads should make the batches of a dataset."""
    ours = as_ours(dataset)
    return min(_MOST_DECODING_THREADS if ours is not None and _decodes(ours) else _MOST_THREADS, usable_cpus())


def _decodes(dataset: BatchDataset) -> bool:
    """Return whether a dataset's samples may be compressed."""
    manifests = [store.manifest for store in view_of(dataset).stores]
    return any(each.format == "zarr" or {"images", "linked"} & set(each.features) for each in manifests)


class CallingThread(BackEnd):
    ahead = 0

    def __init__(self, work: Work) -> None:
        self._work = work

    def submit(self, job: Job) -> Promise:
        return functools.partial(self._work, job)


class Threads(BackEnd):
    """Does jobs on threads that last for one pass.

    Copying and decoding release the GIL, so they run beside the loop.
    """

    def __init__(self, work: Work, count: int) -> None:
        self.ahead = count * LIMITS.jobs_per_thread - 1
        self._work = work
        self._pool = ThreadPoolExecutor(count, "ShardLoader")

    def submit(self, job: Job) -> Promise:
        return self._pool.submit(self._work, job).result

    def end_pass(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class BatchMaker:
    """Makes batches of numpy arrays, or whatever a user's `collate_fn` makes. Threads may share it."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        collate_fn: Callable[[Any], Any] | None,
        batch_transform: Callable[..., Any] | None,
    ) -> None:
        self.batch_transform = batch_transform
        self._dataset = dataset
        self._transform = getattr(dataset, "transform", None)
        self._batch_size = batch_size
        self._padding = padding_of(collate_fn)
        self._collate_fn = collate_fn
        self.stacks = collate_fn is None or self._padding is not None
        """Whether we make the batch, rather than a function of the user's."""
        ours = as_ours(dataset)
        self._source = dataset if ours is None else ours
        self._plain: BatchDataset | None = ours if self.stacks and ours is not None and is_plain(ours) else None
        self.only_gathers = self._plain is not None and batch_transform is None
        """Whether no code of the user's runs."""

    def is_like(self, other: "BatchMaker") -> bool:
        """Return whether workers that were started with the other maker can do the jobs of this one too."""
        names = ("_dataset", "_transform", "_collate_fn", "batch_transform")
        is_same = all(getattr(self, name) is getattr(other, name) for name in names)
        return is_same and self._batch_size == other._batch_size

    def job_size(self, lookahead: Lookahead | None) -> int:
        """Return how many samples go into one job. That is a single batch if any code of the user's runs."""
        if self._plain is None or not self.only_gathers:
            return self._batch_size
        samples = min(LIMITS.job_samples, LIMITS.job_bytes // max(1, view_of(self._plain).sample_bytes()))
        if _decodes(self._plain):  # even large batches share the Python that finds their chunks, which holds the GIL
            samples = max(samples, min(_DECODED_TOGETHER * self._batch_size, (_DECODED_TOGETHER + 1) * samples))
        if lookahead and lookahead.streams:
            samples = min(samples, lookahead.distance // _JOBS_IN_A_LOOKAHEAD)
        return self._batch_size * max(1, min(LIMITS.job_batches, samples // self._batch_size))

    def make(self, job: Job, allocate: Allocator) -> list[Any]:
        if job.coming is not None:
            view_of(self._source).prefetch(job.coming)
        try:
            batches = (
                self._from_samples(job, allocate) if self._plain is None else self._gathered(self._plain, job, allocate)
            )
            return [self._transformed(batch, job) for batch in batches]
        except StopIteration as error:  # the loop would take it for the end of the epoch
            raise LoaderError("a transform or collate_fn raised StopIteration. See its traceback above.") from error

    def _gathered(self, dataset: BatchDataset, job: Job, allocate: Allocator) -> list[Any]:
        if self._padding is not None:
            return self._padding.gather(view_of(dataset), dataset.as_tuple, job.indices, self._batch_size, allocate)
        columns = read_batch(view_of(dataset).batch(job.indices), allocate)
        parts = batch_slices(len(job.indices), self._batch_size)
        return [as_batch(sliced(columns, part), dataset.as_tuple) for part in parts]

    def _from_samples(self, job: Job, allocate: Allocator) -> list[Any]:
        samples = iter_samples(self._source, job.indices, SampleDraws(job.seed, job.epoch, job.positions))
        if self._padding is not None:
            return [self._padding.collate(list(samples), allocate)]
        if self._collate_fn is not None:
            return [self._collate_fn(list(samples))]
        return [stack_as_they_come(samples, len(job.indices), allocate)]

    def _transformed(self, batch: Any, job: Job) -> Any:
        if self.batch_transform is None:
            return batch
        if takes_rng(self.batch_transform):
            batch = self.batch_transform(batch, rng=batch_rng(job.seed, job.epoch, job.positions[0]))
        else:
            batch = self.batch_transform(batch)
        if batch is None:
            raise LoaderError("batch_transform returned None. Have it return the batch.")
        return batch


class SampleDraws:
    """Makes the `rng` of each sample of a job, from the seed, the epoch and the sample's position alone."""

    def __init__(self, seed: int, epoch: int, positions: range, purpose: int = _FOR_SAMPLES) -> None:
        self._numbers = (seed, epoch, purpose)
        self._positions = positions
        self._generators: list[Generator] = []  # many transforms never ask

    def __call__(self, k: int) -> Generator:
        if not self._generators:  # all at once: between two transforms this code would have left the CPU's cache
            keys = subkeys(key_of(*self._numbers), np.array(self._positions))
            states = subkeys(keys[:, None], np.arange(_STATE_WORDS))
            self._generators = [Generator(PCG64(_ReadySeed(state))) for state in states]  # type: ignore[arg-type]
        return self._generators[k]


def batch_rng(seed: int, epoch: int, first_position: int) -> Generator:
    """Return the `rng` of a `batch_transform`, for the batch that starts at this position."""
    return SampleDraws(seed, epoch, range(first_position, first_position + 1), _FOR_BATCHES)(0)


def global_seeds(seed: int, epoch: int, first_position: int) -> list[int]:
    """Return a batch's seeds for `random`, `np.random` and torch. They differ, as the three use the same algorithm."""
    seeds: list[int] = subkeys(key_of(seed, epoch, _FOR_GLOBALS, first_position), np.arange(3)).tolist()
    return seeds


class _ReadySeed(ISpawnableSeedSequence):
    """Seeds a numpy generator from bits that are well mixed already.

    numpy's SeedSequence would mix them again, which takes as long as cropping an image.
    """

    def __init__(self, words: Words) -> None:
        self._words = words
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _STATE_WORDS and dtype is np.uint64:
            return self._words
        return np.random.SeedSequence(self._words.tolist()).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        if self._parent is None:
            self._parent = np.random.SeedSequence(self._words.tolist())
        return self._parent.spawn(n_children)
