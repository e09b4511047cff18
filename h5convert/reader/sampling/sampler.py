"""ShardSampler, as far as it needs no torch."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from h5convert.errors import H5ConvertWarning
from h5convert.reader.sampling import frameworks, schedule
from h5convert.reader.sampling.orders import Shuffle


class ShardSampler:
    """An order for the stock DataLoader that is the same on any number of ranks, and can resume anywhere.

    Iterating gives this rank's indices: every `world_size`-th sample of the epoch's order, from `rank` on.
    Call `set_epoch` before each epoch. Where torch is installed, this is a `DistributedSampler`.

    Args:
        dataset: Anything with a length.
        shuffle: True, False, "block", "segment", "stream", or a `Weighted`, `Balanced` or `Bucketed`.
        seed: With the data and the epoch, it decides the order.
        rank: Which of the ranks this is. It must be given inside a process group.
        world_size: The number of ranks.
        even: Repeat a few samples so that all ranks take as many. It is the default when shuffling.
        block_size: The samples in a run of "block" or "stream". The default is a few MiB of them.
        epoch_size: The samples of the order that make an epoch, over all ranks. The default is `len(dataset)`.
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
        self.epoch = 0
        self.consumed = 0
        self.was_told = False  # whether `set_epoch` was ever called
        self.was_used = False  # whether a pass has begun since then
        self._was_chosen = False  # whether the user, and no framework, has ever called it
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
        """Choose the epoch, and skip its first `consumed` samples, counted over all ranks."""
        if not frameworks.is_starting_a_pass():
            self._was_chosen = True
        elif self.was_told and not self.was_used:
            return
        elif self._was_chosen:
            epoch = self.epoch + 1
        consumed = operator.index(consumed)
        self.schedule.positions(consumed)  # refuses a count that is out of range
        self.epoch = operator.index(epoch)
        self.consumed = consumed
        self.was_told = True
        self.was_used = False

    def __len__(self) -> int:
        return len(self.schedule.positions(self.consumed))

    def __iter__(self) -> Iterator[int]:
        return SamplerPass(self)


class SamplerPass(Iterator[int]):
    """One pass. StatefulDataLoader saves and loads its state, as of the batch that the loop has reached."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler = sampler
        self._was_loaded = False
        self._begin(sampler.epoch, sampler.consumed)

    def _begin(self, epoch: int, consumed: int) -> None:
        self._epoch = epoch
        self._consumed = consumed
        self._stretches: Iterator[schedule.Stretch] | None = None
        self._computed = 0
        self._ready: list[int] = []  # in reverse, so that the next one pops off the end

    def __next__(self) -> int:
        if not self._ready:
            if self._stretches is None:
                self._stretches = self._start()
            self._ready = next(self._stretches).indices[::-1].tolist()
            self._computed += len(self._ready)
        return self._ready.pop()

    def _start(self) -> Iterator[schedule.Stretch]:
        self._catch_up()
        self._warn_of_repeat()
        rest = self._sampler.schedule.start(self._epoch, self._consumed)
        length = rest.lookahead.stride if rest.lookahead else schedule.AT_A_TIME
        return rest.stretches(length, len(rest.positions))

    def _catch_up(self) -> None:
        """Lightning makes its iterator, and loads a state into it, before it calls `set_epoch`."""
        sampler = self._sampler
        if self._was_loaded:
            is_finished = not sampler.schedule.positions(self._consumed)
            if not (is_finished and sampler.epoch > self._epoch):
                return
        self._begin(sampler.epoch, sampler.consumed)

    def _warn_of_repeat(self) -> None:
        sampler = self._sampler
        is_unmeant = sampler.consumed or (sampler.shuffle and not sampler.was_told)
        if sampler.was_used and is_unmeant:
            message = "ShardSampler is repeating the same order. Call sampler.set_epoch(epoch) before each epoch."
            warnings.warn(message, H5ConvertWarning, stacklevel=4)
        sampler.was_used = True

    def state_dict(self) -> dict[str, Any]:
        taken = self._computed - len(self._ready)
        consumed = self._sampler.schedule.consumed(self._consumed, taken)
        return self._sampler.schedule.state(self._epoch, consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begin(*self._sampler.schedule.position_in(state))
        self._was_loaded = True
        if not self._sampler.was_told:
            self._sampler.epoch = self._epoch
            self._sampler.was_used = False
