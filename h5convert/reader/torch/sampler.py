"""ShardSampler."""

import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DistributedSampler

from h5convert.errors import H5ConvertWarning
from h5convert.reader.schedule import AT_A_TIME, Schedule


class ShardSampler(DistributedSampler[int]):  # which Lightning neither wraps nor reshuffles
    """An order for the stock DataLoader that is the same on any number of ranks, and can resume anywhere.

    `shuffle` is True, False, "block" or "segment". Rank r takes every `world_size`-th sample from r on.
    `even` repeats a few samples so that all ranks take as many; it is the default when shuffling.
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool | str = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool | None = None,
        block_size: int | None = None,
    ) -> None:
        self.schedule = Schedule(dataset, shuffle, seed, rank, world_size, even, block_size)
        super().__init__(dataset, self.schedule.world_size, self.schedule.rank, bool(shuffle), seed)  # type: ignore[arg-type]
        self.consumed = 0
        self.was_told = self.was_used = False

    def set_epoch(self, epoch: int, consumed: int = 0) -> None:
        """Choose the epoch, and skip its first `consumed` samples, counted over all ranks."""
        self.schedule.positions(consumed := operator.index(consumed))
        self.epoch, self.consumed, self.was_told = operator.index(epoch), consumed, True
        self.was_used = False

    def __len__(self) -> int:
        return len(self.schedule.positions(self.consumed))

    def __iter__(self) -> Iterator[int]:
        return _Indices(self)


class _Indices(Iterator[int]):
    """One pass. StatefulDataLoader saves and loads its state, as of the batch that the loop has reached."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler = sampler
        self._loaded = False
        self._begin(sampler.epoch, sampler.consumed)

    def _begin(self, epoch: int, consumed: int) -> None:
        self._epoch, self._consumed = epoch, consumed
        self._pass = self._sampler.schedule.start(epoch, consumed)
        self._computed = 0
        self._ready: list[int] = []

    def __next__(self) -> int:
        if not self._ready:
            if not self._computed:
                self._catch_up()
                self._warn_of_repeat()
            self._ready = self._pass.indices(self._computed, self._computed + AT_A_TIME)[::-1].tolist()
            self._computed += len(self._ready)
            if not self._ready:
                raise StopIteration
        return self._ready.pop()

    def _catch_up(self) -> None:
        """Lightning makes its iterator, and loads a state into it, before it calls `set_epoch`."""
        sampler = self._sampler
        moved_on = not self._pass.positions and sampler.epoch > self._epoch
        if moved_on if self._loaded else (sampler.epoch, sampler.consumed) != (self._epoch, self._consumed):
            self._begin(sampler.epoch, sampler.consumed)

    def _warn_of_repeat(self) -> None:
        sampler = self._sampler
        if sampler.was_used and (sampler.consumed or (sampler.shuffle and not sampler.was_told)):
            message = "ShardSampler is repeating the same order. Call sampler.set_epoch(epoch) before each epoch."
            warnings.warn(message, H5ConvertWarning, stacklevel=3)
        sampler.was_used = True

    def state_dict(self) -> dict[str, Any]:
        schedule = self._sampler.schedule
        return schedule.state(self._epoch, schedule.consumed(self._consumed, self._computed - len(self._ready)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begin(*self._sampler.schedule.position_in(state))
        self._loaded = True
        if not self._sampler.was_told:
            self._sampler.epoch, self._sampler.was_used = self._epoch, False
