"""ShardLoader."""

import functools
import itertools
import operator
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from h5convert.common import randomness
from h5convert.common.memory import Allocator, Buffers
from h5convert.errors import H5ConvertWarning, InvalidArgument, Refused
from h5convert.reader.delivery import NumpyOutput
from h5convert.reader.jobs import (
    BackEnd,
    BatchMaker,
    CallingThread,
    Job,
    LoaderError,
    Promise,
    Threads,
    default_threads,
)
from h5convert.reader.orders import Shuffle
from h5convert.reader.sampler import is_asking_to_overfit
from h5convert.reader.schedule import Schedule
from h5convert.reader.stopwatch import PassStats, Stopwatch
from h5convert.reader.workers import Processes, context_of

_FIELDS_OF_A_BATCH = 8  # a generous guess, for the number of buffers to keep
_BATCHES_IN_THE_LOOP = 3
_HOLDS_THE_GIL = (
    "your transform kept the loader's threads busy for most of this pass. Python runs one thread at a time, so that "
    "probably slowed your loop too, and `waiting` cannot count it. Give ShardLoader workers=, and measure again."
)
_DRAWS_FROM_GLOBALS = (
    "a transform draws from the global generator of random, numpy or torch. So that a seeded run repeats, its batches "
    "are made in the calling thread, which is slow. Give the transform a parameter named `rng`, or use workers=N."
)


class ShardLoader:
    """A faster stand-in for torch's DataLoader. Threads or worker processes make its batches ahead of the loop.

    Each new pass is the next epoch, finished or not. Batches may be kept: a buffer is reused only when nothing
    refers to it. A transform with a parameter named `rng` gets a numpy Generator that depends on the seed, the epoch
    and the sample's position in the order alone. `len(loader)` is always that of a whole epoch.

    Args:
        dataset: A ShardDataset, a dataset built on it, or any other with `__len__` and `__getitem__`.
        batch_size: The samples in a batch of this rank.
        shuffle: True, False, "block", "segment", "stream", or a `Weighted`, `Balanced`, `Bucketed`, `Grouped` or
            `Foreground`.
        seed: With the data and the epoch, it decides the order and the random draws.
        drop_last: Leave out a last batch that is short.
        rank: Which of the ranks this is. It must be given inside a process group.
        world_size: The number of ranks.
        even: Repeat a few samples so that all ranks take as many. It is the default when shuffling.
        threads: How many make batches, if there are no workers. With 0, the calling thread does. The default is one for
            each CPU: up to 4, or up to 8 for compressed data.
        pin_memory: Give tensors in pinned memory.
        block_size: The samples in a run of "block" or "stream". The default is a few MiB of them.
        collate_fn: Makes a batch of a list of samples, in place of stacking them.
        workers: Processes to use instead of threads, for transforms. They start with the first pass, with a copy of
            the dataset, and last until `close()` or the end of the loader.
        output: "torch" for tensors, or "numpy", which needs no torch.
        batch_transform: Gets each stacked batch of numpy arrays and returns one, in the threads or workers.
        epoch_size: The samples of the order that make an epoch, over all ranks. The default is `len(dataset)`.
        multiprocessing_context: How workers start: "fork", "spawn", "forkserver" or a context. By default, as
            Python starts processes.
        device: A torch device, such as "cuda", on which the tensors of each batch arrive. The next batches are copied
            from pinned memory, on a stream of their own, while the model works on this one. Text stays text.

    Example:
        loader = ShardLoader(ShardDataset("shards"), batch_size=128)
        for epoch in range(10):
            for batch in loader:
                train_step(batch["image"], batch["label"])
    """

    batch_sampler = None  # Lightning asks anything that has a `sampler` for it

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: Shuffle = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool | None = None,
        threads: int | None = None,
        pin_memory: bool = False,
        block_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
        output: str = "torch",
        batch_transform: Callable[..., Any] | None = None,
        epoch_size: int | None = None,
        multiprocessing_context: Any = None,
        device: Any = None,
    ) -> None:
        if threads is None:
            threads = default_threads(dataset)
        if operator.index(batch_size) < 1 or operator.index(threads) < 0 or operator.index(workers) < 0:
            raise InvalidArgument(
                "batch_size must be positive, and threads and workers not negative, "
                f"but they are {batch_size}, {threads} and {workers}."
            )
        if workers and os.name != "posix":
            raise InvalidArgument("workers need Linux or macOS. Use threads, or torch's DataLoader with ShardSampler.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.collate_fn = collate_fn
        self.batch_transform = batch_transform
        self.threads = threads
        self.workers = workers
        self.pin_memory = pin_memory
        self.epoch = 0
        buffers = Buffers(_FIELDS_OF_A_BATCH * (threads + _BATCHES_IN_THE_LOOP))
        self._output = _output_named(output, buffers, pin_memory, device)
        self._schedule = Schedule(dataset, shuffle, seed, rank, world_size, even, block_size, epoch_size, batch_size)
        if drop_last and self._schedule.order.slots is not None:
            raise InvalidArgument(
                "drop_last would drop the end of each group, which Grouped keeps whole. Leave it out."
            )
        self._stopwatch: Stopwatch | None = None
        self._context = multiprocessing_context and context_of(multiprocessing_context)
        self._processes: Processes | None = None
        self._consumed = 0  # samples of this epoch, over all ranks
        self._is_resuming = False  # a state was loaded, and no pass has begun since
        self._pass: object = None  # stands for the latest pass, if one of this epoch has begun
        self._outer_epoch: int | None = None  # Lightning's, within which it may go through a short loader several times
        self._overfits = False  # every epoch is to have the order of the first

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state that was just loaded for this epoch stays in force."""
        if not (self._is_resuming and epoch == self.epoch):
            self._go_to(operator.index(epoch))

    def _set_outer_epoch(self, epoch: int) -> None:
        """Take note of Lightning's epoch. A loaded state that was saved within that epoch stays in force."""
        if not (self._is_resuming and epoch == self._outer_epoch):
            self._go_to(operator.index(epoch))
        self._outer_epoch = operator.index(epoch)

    def _go_to(self, epoch: int, consumed: int = 0) -> None:
        self.epoch, self._consumed = epoch, consumed
        self._is_resuming = False
        self._pass = None

    @property
    def sampler(self) -> SimpleNamespace:
        """An object with a `set_epoch`, which Lightning looks for here and calls."""
        if is_asking_to_overfit():  # it can rebuild only a DataLoader, and passes over a loader that has no sampler
            self._overfits = True
            raise AttributeError("sampler")
        return SimpleNamespace(set_epoch=self._set_outer_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return where the loop stands, as plain JSON. Batches that were made ahead but not yielded do not count."""
        state = self._schedule.state(self.epoch, self._consumed)
        is_cycled = self._consumed and self._outer_epoch not in (None, self.epoch)
        return state | {"outer_epoch": self._outer_epoch} if is_cycled else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state.

        The number of threads or workers may have changed, and with any order but `Grouped` so may that of the ranks.
        """
        self._go_to(*self._schedule.position_in(state))
        self._outer_epoch = state.get("outer_epoch", self.epoch)
        self._is_resuming = True

    def stats(self) -> PassStats:
        """Return how the current pass is going, or how the last one went.

        Returns:
            A dict of the `batches` and `samples` that this rank's loop has got, the `seconds` since the pass began, and
            `waiting`, the share of that time which the loop spent waiting for a batch. Near 0, data is not what makes
            training slow. But a transform that keeps the threads busy also slows the loop's own Python, which does
            not count as waiting. A warning then says so.

        Example:
            `print(f"waited for data {loader.stats()['waiting']:.0%} of the time")`
        """
        if self._stopwatch and self._stopwatch.hides_waiting:
            warnings.warn(_HOLDS_THE_GIL, H5ConvertWarning, stacklevel=2)
        return self._stopwatch.stats() if self._stopwatch else PassStats(batches=0, samples=0, seconds=0.0, waiting=0.0)

    def close(self) -> None:
        """Stop the worker processes. Another pass would start new ones."""
        if self._processes:
            self._processes.stop()
        self._processes = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_processes": None}

    def __len__(self) -> int:
        """Return the batches of a whole epoch, even while resuming, since Lightning asks only once for all epochs."""
        return self._batches_after(0)

    def _batches_after(self, consumed: int) -> int:
        samples = len(self._schedule.positions(consumed))
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        stopwatch = self._stopwatch = Stopwatch()
        epoch, before = (self.epoch + 1, 0) if self._pass else (self.epoch, self._consumed)
        rest = self._schedule.start(0 if self._overfits else epoch, before)
        self._go_to(epoch, before)
        this_pass = self._pass = object()

        maker = BatchMaker(self.dataset, self.batch_size, self.collate_fn, self.batch_transform)
        job_size = self.batch_size if rest.has_gaps else maker.job_size(rest.lookahead)
        sizes: deque[int] = deque()  # of the batches that are being made

        def jobs(total: int) -> Iterator[Job]:
            for stretch in rest.stretches(job_size, total):
                full, left = divmod(len(stretch.indices), self.batch_size)
                sizes.extend([self.batch_size] * full + [left] * bool(left))
                yield Job(self._schedule.seed, epoch, *stretch)

        owner = os.getpid()
        taken = 0
        made = self._made(maker, jobs(self._batches_after(before) * self.batch_size), stopwatch)
        try:
            # A batch comes in a list that is emptied, so that no reference here keeps its buffer from being reused.
            for holder in map(_in_a_list, self._output.deliver(_one_by_one(made))):
                taken += self.batch_size
                if self._pass is this_pass:
                    self._consumed = self._schedule.consumed(before, taken)
                stopwatch.hand_over(sizes.popleft())
                yield holder.pop()
                stopwatch.wait()
                if (self.threads or self.workers) and os.getpid() != owner:
                    raise LoaderError(
                        "this pass over a ShardLoader began before a fork, and its threads or workers stayed "
                        "with the parent. Iterate over the loader anew in this process."
                    )
        finally:
            stopwatch.stop()
            made.close()
        if self._pass is this_pass:
            self._go_to(epoch + 1)

    def _made(self, maker: BatchMaker, jobs: Iterator[Job], stopwatch: Stopwatch) -> Generator[deque[Any], None, None]:
        """Yield the batches of each job, in order."""
        work = functools.partial(_make_here, maker, self._output)
        has_threads = bool(self.threads)
        if has_threads and not self.workers and not maker.only_gathers:
            # Threads would draw from a global generator in any order, so the first job shows if any code does.
            before = randomness.fingerprint()
            first = deque(batch for job in itertools.islice(jobs, 1) for batch in work(job))
            has_threads = randomness.fingerprint() == before
            if not has_threads:
                warnings.warn(_DRAWS_FROM_GLOBALS, H5ConvertWarning, stacklevel=3)
            yield first
        back_end: BackEnd
        if self.workers:
            back_end = self._running_processes(maker)
        elif has_threads:
            back_end = Threads(
                work if maker.only_gathers else functools.partial(stopwatch.in_a_thread, work), self.threads
            )
        else:
            back_end = CallingThread(work)
        owner = os.getpid()
        try:
            yield from _in_order(back_end, jobs)
        finally:
            if os.getpid() == owner:
                back_end.end_pass()

    def _running_processes(self, maker: BatchMaker) -> Processes:
        old = self._processes
        if old and old.is_running and old.count == self.workers and old.maker.is_like(maker):
            return old
        self._processes = Processes(maker, self.workers, functools.partial(_finish, maker, self._output, False))
        self._processes.start(context_of(self._context))
        return self._processes


class TorchMissing(Refused, ImportError):
    """Something needs torch, and it is not installed."""


def _output_named(name: str, allocate: Allocator, pin_memory: bool, device: Any) -> NumpyOutput:
    if name == "numpy":
        if pin_memory or device is not None:
            raise InvalidArgument(f'{"pin_memory=True" if pin_memory else "device"} needs output="torch".')
        return NumpyOutput(allocate)
    if name != "torch":
        raise InvalidArgument(f'output must be "torch" or "numpy", not {name!r}.')
    try:
        from h5convert.reader.torch.tensors import TorchOutput
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("torch"):
            raise
        raise TorchMissing(
            'ShardLoader gives tensors by default, and torch is not installed. Install it, or pass output="numpy".'
        ) from None
    return TorchOutput(allocate, pin_memory, device)


def _in_order(back_end: BackEnd, jobs: Iterable[Job]) -> Iterator[deque[Any]]:
    """Yield the batches of each job in order, and keep the back end busy with the jobs that follow."""
    promises: deque[Promise] = deque()
    for job in jobs:
        promises.append(back_end.submit(job))
        if len(promises) > back_end.ahead:
            yield deque(promises.popleft()())
    while promises:
        yield deque(promises.popleft()())


def _one_by_one(made: Iterable[deque[Any]]) -> Iterator[Any]:
    for batches in made:
        while batches:
            yield batches.popleft()


def _in_a_list(batch: Any) -> list[Any]:
    return [batch]


def _make_here(maker: BatchMaker, output: NumpyOutput, job: Job) -> list[Any]:
    return [_finish(maker, output, maker.only_gathers, batch) for batch in maker.make(job, output.allocate)]


def _finish(maker: BatchMaker, output: NumpyOutput, is_placed: bool, batch: Any) -> Any:
    if maker.stacks:
        batch = output.convert(batch)
    return batch if is_placed else output.place(batch)
