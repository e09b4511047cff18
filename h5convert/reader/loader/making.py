"""From a job to its batches. This is the same in every back end, and needs no torch."""

from collections.abc import Callable
from typing import Any

from h5convert.common.memory import Allocator
from h5convert.reader.batches import BatchDataset, iter_fetch
from h5convert.reader.collate import padding_of
from h5convert.reader.draws import SampleDraws, batch_rng
from h5convert.reader.loader.base import Job, LoaderError
from h5convert.reader.loader.filling import stack_as_they_come
from h5convert.reader.lookahead import Lookahead
from h5convert.reader.samples import Columns, takes_rng
from h5convert.reader.stacking import as_batch
from h5convert.reader.wrappers import as_ours

# Small batches are gathered several at a time, or handing them over would cost more than gathering them.
JOB_BYTES = 8 << 20
PADDED_JOB_BYTES = 2 << 20  # these are gathered batch by batch, and small jobs keep their buffers in the CPU's cache
JOB_SAMPLES = 1 << 15
JOB_BATCHES = 64
_JOBS_IN_A_LOOKAHEAD = 8  # the jobs in flight must not span so much of the order that a small cache cannot hold it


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
        self._plain: BatchDataset | None = ours if self.stacks and ours is not None and ours.is_plain else None
        self.only_gathers = self._plain is not None and batch_transform is None
        """Whether no code of the user's runs."""

    def is_like(self, other: "BatchMaker") -> bool:
        """Whether workers that have the other one can serve for this one too."""
        names = ("_dataset", "_transform", "_collate_fn", "batch_transform")
        is_same = all(getattr(self, name) is getattr(other, name) for name in names)
        return is_same and self._batch_size == other._batch_size

    def job_size(self, lookahead: Lookahead | None) -> int:
        """The samples in a job. It is a single batch unless this `only_gathers`."""
        if self._plain is None or not self.only_gathers:
            return self._batch_size
        job_bytes = JOB_BYTES if self._padding is None else min(JOB_BYTES, PADDED_JOB_BYTES)
        samples = min(JOB_SAMPLES, job_bytes // max(1, self._plain.sample_bytes()))
        if lookahead is not None:
            samples = min(samples, lookahead.distance // _JOBS_IN_A_LOOKAHEAD)
        return self._batch_size * max(1, min(JOB_BATCHES, samples // self._batch_size))

    def make(self, job: Job, allocate: Allocator) -> list[Any]:
        try:
            batches = (
                self._from_samples(job, allocate) if self._plain is None else self._gathered(self._plain, job, allocate)
            )
            return [self._transformed(batch, job) for batch in batches]
        except StopIteration as error:  # the loop would take it for the end of the epoch
            raise LoaderError("a transform or collate_fn raised StopIteration. See its traceback above.") from error

    def _gathered(self, dataset: BatchDataset, job: Job, allocate: Allocator) -> list[Any]:
        parts = [slice(start, start + self._batch_size) for start in range(0, len(job.indices), self._batch_size)]
        if self._padding is not None:
            return [self._padding.gather(dataset, job.indices[part], allocate) for part in parts]
        columns = dataset.gather(job.indices, allocate)
        return [as_batch(_sliced(columns, part), dataset.as_tuple) for part in parts]

    def _from_samples(self, job: Job, allocate: Allocator) -> list[Any]:
        samples = iter_fetch(self._source, job.indices, SampleDraws(job.seed, job.epoch, job.positions))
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


def _sliced(columns: Columns, part: slice) -> Columns:
    return {
        name: _sliced(values, part) if isinstance(values, dict) else values[part] for name, values in columns.items()
    }
