"""ShardLoader."""

import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory as pin

from h5convert.common.memory import Buffers, Indices
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.reader.batches import BatchDataset, Columns
from h5convert.reader.schedule import Pass, Schedule
from h5convert.reader.torch import collate
from h5convert.storage.machine import usable_cpus

_JOB_BYTES = 4 << 20  # small batches are gathered several at a time, or handing them over would cost the most
_JOB_SAMPLES = 1 << 15
_JOB_BATCHES = 64


class ShardLoader:
    """Batches of tensors in the orders of ShardSampler, prefetched by threads into recycled buffers.

    A buffer is reused only when nothing refers to it, so batches may be kept. After a full pass the loader moves
    to the next epoch. `threads=0` loads in the calling thread.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool | None = None,
        threads: int | None = None,
        pin_memory: bool = False,
        block_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        if operator.index(batch_size) < 1 or (threads or 0) < 0:
            raise InvalidArgument(f"batch_size must be positive and threads not negative: {batch_size}, {threads}.")
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory=True has no effect: there is no accelerator.", H5ConvertWarning, stacklevel=2)
        self.dataset, self.batch_size, self.drop_last, self.collate_fn = (dataset, batch_size, drop_last, collate_fn)
        self.threads = min(4, usable_cpus()) if threads is None else threads
        self.pin_memory = pin_memory and torch.cuda.is_available()
        self.epoch = 0
        self._schedule = Schedule(dataset, shuffle, seed, rank, world_size, even, block_size)
        self._consumed = 0
        self._resuming = self._complete = False
        self._buffers = Buffers(8 * (self.threads + 3))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state that was just loaded for this epoch stays in force."""
        if not (self._resuming and epoch == self.epoch):
            self.epoch, self._consumed = operator.index(epoch), 0
            self._resuming = self._complete = False

    @property
    def sampler(self) -> "ShardLoader":
        """Where Lightning looks for a `set_epoch` to call."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands: it counts the batches that were yielded, not those prefetched."""
        return self._schedule.state(self.epoch, self._consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from there, on any number of ranks."""
        self.epoch, self._consumed = self._schedule.position_in(state)
        self._resuming, self._complete = True, False

    def __len__(self) -> int:
        """The batches of a whole epoch, also while resuming: Lightning asks once, for all epochs."""
        return self._batches(0)

    def _batches(self, consumed: int) -> int:
        samples = len(self._schedule.positions(consumed))
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._complete:  # a loop that counts its steps takes the last batch, and never asks for another
            self.set_epoch(self.epoch + 1)
        epoch, before = self.epoch, self._consumed * self._resuming
        batches = self._batches(before)
        self._consumed, self._resuming = before, False
        with closing(self._prefetch(self._schedule.start(epoch, before), batches)) as jobs:
            taken = 0
            for job in jobs:
                while job:
                    taken += self.batch_size
                    self._consumed = self._schedule.consumed(before, taken)
                    self._complete = taken == batches * self.batch_size
                    yield job.popleft()
        if self.epoch == epoch and not self._resuming:
            self.set_epoch(epoch + 1)

    def _prefetch(self, share: Pass, batches: int) -> Any:
        jobs = (s.indices for s in share.stretches(self.batch_size * self._batches_per_job(), batches * self.batch_size))
        if not self.threads:
            yield from map(self._load, jobs)
            return
        pool = ThreadPoolExecutor(self.threads, "ShardLoader")
        pending: deque[Future[deque[Any]]] = deque()
        try:
            for job in jobs:
                pending.append(pool.submit(self._load, job))
                if len(pending) > self.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _is_plain(self) -> bool:
        return isinstance(self.dataset, BatchDataset) and self.dataset.is_plain and not self.collate_fn

    def _batches_per_job(self) -> int:
        if not self._is_plain():
            return 1
        samples = min(_JOB_SAMPLES, _JOB_BYTES // max(1, self.dataset.sample_bytes()))
        return max(1, min(_JOB_BATCHES, samples // self.batch_size))

    def _load(self, at: Indices) -> deque[Any]:
        dataset = self.dataset
        if not self._is_plain():
            fetch = getattr(dataset, "__getitems__", None) or (lambda indices: [dataset[index] for index in indices])
            batch = (self.collate_fn or default_collate)(fetch(at.tolist()))
            return deque([pin(batch) if self.pin_memory else batch])  # type: ignore[no-untyped-call]
        allocate = collate.pinned if self.pin_memory else self._buffers
        columns = dataset.gather(at, allocate)
        parts = (slice(first, first + self.batch_size) for first in range(0, len(at), self.batch_size))
        return deque(collate.to_tensors(_sliced(columns, part), dataset.as_tuple, allocate) for part in parts)


def _sliced(columns: Columns, part: slice) -> Columns:
    return {
        name: _sliced(values, part) if isinstance(values, dict) else values[part] for name, values in columns.items()
    }
