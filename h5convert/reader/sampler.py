"""ShardSampler, as far as it needs no torch; and what Lightning and Accelerate mean by their calls."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sized
from types import FrameType
from typing import Any

from h5convert.limits import LIMITS
from h5convert.reader import schedule
from h5convert.reader.orders import Shuffle
from h5convert.reader.views import View
from h5convert.storage.cached_file import in_background

_LOADER_WRAPPERS = ("accelerate.data_loader", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
_FRAMEWORKS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


class PlainSampler:
    """A sampler for torch's DataLoader whose order is the same on any number of ranks, and can resume anywhere.

    Iterating gives this rank's indices: every `world_size`-th sample of the epoch's order, from `rank` on.
    Each new pass is the next epoch, unless `set_epoch` chooses one. Where torch is installed, this is a
    `DistributedSampler`.

    Args:
        dataset: Anything with a length.
        shuffle: True, False, "block", "segment", "stream", or a `Weighted`, `Balanced`, `Bucketed`, `Grouped` or
            `Foreground`.
        seed: With the data and the epoch, it decides the order.
        rank: Which of the ranks this is. It must be given inside a process group.
        world_size: The number of ranks.
        even: Repeat a few samples so that all ranks take as many. It is the default when shuffling.
        block_size: The samples in a run of "block" or "stream". The default is a few MiB of them.
        epoch_size: The samples of the order that make an epoch, over all ranks. The default is `len(dataset)`.

    Example:
        `DataLoader(ds, batch_size=128, sampler=ShardSampler(ds, shuffle="block"))`
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool | None = None,
        block_size: int | None = None,
        epoch_size: int | None = None,
    ) -> None:
        self.schedule = schedule.Schedule(dataset, shuffle, seed, rank, world_size, even, block_size, epoch_size)
        self.epoch = 0  # of the latest pass; or of the next, if none has begun since it was set
        self.consumed = 0
        self.has_begun = False
        self.was_told = False  # whether `set_epoch` was ever called

        # Frameworks read these from a DistributedSampler.
        self.dataset: Any = dataset
        self.num_replicas = self.schedule.world_size
        self.rank = self.schedule.rank
        self.shuffle = bool(shuffle)
        self.seed = seed
        self.drop_last = False
        self.num_samples = -(-self.schedule.size // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int, consumed: int = 0) -> None:
        """Choose the epoch of the next pass. That pass skips its first `consumed` samples, counted over all ranks."""
        if is_starting_a_pass():
            return
        consumed = operator.index(consumed)
        self.schedule.positions(consumed)  # refuses a count that is out of range
        self.epoch = operator.index(epoch)
        self.consumed = consumed
        self.has_begun = False
        self.was_told = True

    def next_pass(self) -> tuple[int, int]:
        """Return the epoch of the next pass, and how many samples that pass skips."""
        return (self.epoch + 1, 0) if self.has_begun else (self.epoch, self.consumed)

    def __len__(self) -> int:
        return len(self.schedule.positions(self.next_pass()[1]))

    def __iter__(self) -> Iterator[int]:
        return SamplerPass(self)


class SamplerPass(Iterator[int]):
    """The iterator of one pass. torchdata's StatefulDataLoader saves and loads its state.

    It takes its epoch only when its first index is drawn, since loaders make iterators that they never use.
    """

    def __init__(self, sampler: PlainSampler) -> None:
        self._sampler = sampler
        self._position: tuple[int, int] | None = None  # its epoch, and the samples that it skips
        self._stretches: Iterator[schedule.Stretch] | None = None
        self._view: View | None = None
        self._computed = 0
        self._ready: list[int] = []  # in reverse, so that the next one pops off the end

    def __next__(self) -> int:
        if not self._ready:
            if self._stretches is None:
                self._stretches = self._start()
            _, indices, coming = next(self._stretches)
            if coming is not None and self._view:
                in_background(self._view.prefetch, coming)
            self._ready = indices[::-1].tolist()
            self._computed += len(self._ready)
        return self._ready.pop()

    def _start(self) -> Iterator[schedule.Stretch]:
        sampler = self._sampler
        is_overtaken = self._position is not None and self._is_overtaken(*self._position)
        if self._position is None or is_overtaken:
            self._position = sampler.next_pass()
        rest = sampler.schedule.start(*self._position)
        if not is_overtaken:  # torchdata may prefetch from such a pass and then discard it, so it spends no epoch
            sampler.epoch, sampler.has_begun = self._position[0], True
        self._view = rest.lookahead.view if rest.lookahead else None
        length = rest.lookahead.stride if rest.lookahead else LIMITS.computed_indices
        return rest.stretches(length, len(rest.positions))

    def _is_overtaken(self, epoch: int, consumed: int) -> bool:
        """Return whether a loaded state is at the end of its epoch, and a later epoch has been set since, as by
        Lightning.
        """
        sampler = self._sampler
        return not sampler.schedule.positions(consumed) and not sampler.has_begun and sampler.epoch > epoch

    def state_dict(self) -> dict[str, Any]:
        epoch, skipped = self._position or self._sampler.next_pass()
        taken = self._computed - len(self._ready)
        return self._sampler.schedule.state(epoch, self._sampler.schedule.consumed(skipped, taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        sampler = self._sampler
        self._position = sampler.schedule.position_in(state)
        self._stretches, self._computed, self._ready = None, 0, []
        # A finished pass is never drawn from, and the next one follows it.
        if sampler.has_begun or not sampler.was_told:
            sampler.epoch, sampler.has_begun = self._position[0], True


def is_starting_a_pass() -> bool:
    """Return whether `set_epoch` is being called by the `__iter__` of a loader that Accelerate or Fabric has wrapped.

    Those pass their own count of passes. It starts at 0 after a resume, and Accelerate's leaves out the passes that
    were cut short. So the sampler ignores it, and counts for itself. Only the stack tells their call from a user's.
    """
    return any(frame.f_code.co_name == "__iter__" and _module(frame) in _LOADER_WRAPPERS for frame in _callers())


def is_asking_to_overfit() -> bool:
    """Return whether the caller is Lightning, about to rebuild each DataLoader for `overfit_batches`."""
    return any(frame.f_code.co_name == "_resolve_overfit_batches" for frame in _callers())


def _callers() -> Iterator[FrameType]:
    """Yield the calling frames, for as long as they belong to h5convert or to a training framework."""
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame).startswith(("h5convert.", *_FRAMEWORKS)):
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
