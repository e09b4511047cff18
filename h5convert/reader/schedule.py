"""Which samples a rank takes in an epoch, and the state that says how far it got. Sampler and loader share this."""

import functools
import operator
import sys
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.randomness import key_of
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.dataset import BatchDataset, view_of
from h5convert.reader.datasets.concat import as_ours
from h5convert.reader.lookahead import Lookahead, warn_if_cache_is_outgrown
from h5convert.reader.orders import OrderLookup, Shuffle, order_of
from h5convert.reader.orders.base import NO_SAMPLE, Order

_REQUIRED_KEYS = {"epoch", "consumed", "data", "shuffle", "seed", "block_size"}
_WHICH_RANK = """this process is one of {world} ranks, so say which samples are its own:
  plain DDP:  rank=torch.distributed.get_rank(), world_size=torch.distributed.get_world_size()
  Lightning:  rank=trainer.global_rank, world_size=trainer.world_size
  Accelerate: rank=0, world_size=1 for a DataLoader that goes through prepare(), which deals out the batches itself;
              else rank=accelerator.process_index, world_size=accelerator.num_processes"""


class Stretch(NamedTuple):
    """Some consecutive samples of one rank's epoch."""

    positions: range  # in the epoch's order
    indices: Indices  # in the dataset
    coming: Indices | None  # later samples, which whoever reads these should first request from the disk


@dataclass(frozen=True)
class Pass:
    """What is left of an epoch for one rank."""

    lookup: OrderLookup
    positions: range  # in the epoch's order; those that even out the ranks lie past its end, and wrap around
    epoch_size: int
    lookahead: Lookahead | None
    has_gaps: bool  # whether positions at the end of a batch may be empty

    def indices(self, start: int, stop: int) -> Indices:
        """Return this rank's samples of the pass, from its `start`-th position to its `stop`-th."""
        return self._without_gaps(self._slots(start, stop))

    def _slots(self, start: int, stop: int) -> Indices:
        part = self.positions[start:stop]
        at = np.arange(part.start, part.stop, part.step)
        if not part:
            return at
        if part[-1] >= self.epoch_size:
            at %= self.epoch_size
        return self.lookup(at)

    def _without_gaps(self, slots: Indices) -> Indices:
        return slots[slots != NO_SAMPLE] if self.has_gaps else slots

    def stretches(self, length: int, total: int) -> Iterator[Stretch]:
        """Yield the first `total` samples, `length` at a time, and prefetch ahead of them."""
        total = min(total, len(self.positions))
        together = length * max(1, LIMITS.computed_indices // length)
        announced = 0
        for start in range(0, total, together):
            indices = self._slots(start, min(start + together, total))
            for offset in range(0, len(indices), length):
                part = indices[offset : offset + length]
                first = start + offset
                due = (
                    self.lookahead.due(self.indices, announced, first + len(part), total)
                    if self.lookahead
                    else range(0)
                )
                announced = due.stop
                part = self._without_gaps(part)
                yield Stretch(self.positions[first : first + len(part)], part, self._request(due) if due else None)

    def _request(self, due: range) -> Indices | None:
        """Start downloading the samples at these places of the pass. If they are on a disk, return them instead.

        A request to a disk takes CPU time, so the thread or worker that gets them makes it.
        """
        assert self.lookahead
        if not self.lookahead.streams:
            return self.indices(due.start, due.stop)
        for start in due[:: self.lookahead.stride]:
            self.lookahead.view.prefetch(self.indices(start, min(start + self.lookahead.stride, due.stop)))
        return None


class Schedule:
    """Deals the order of each epoch to the ranks: rank r takes every `world_size`-th position, from r on."""

    def __init__(
        self,
        dataset: Sized,
        shuffle: Shuffle,
        seed: int,
        rank: int | None,
        world_size: int | None,
        even: bool | None,
        block_size: int | None,
        epoch_size: int | None,
        batch_size: int = 1,
    ) -> None:
        self.dataset = dataset
        self.seed = operator.index(seed)
        self.rank, self.world_size = _rank_and_world_size(rank, world_size)
        self._ranks_were_given = rank is not None and world_size is not None
        order = order_of(dataset, shuffle, block_size)
        self.even = bool(shuffle) if even is None else even
        self.order = order.arranged_for(self.world_size, batch_size, self.even)
        self._slots = self.order.slots
        if self._slots is not None and epoch_size is not None:
            raise InvalidArgument("epoch_size would cut or repeat groups. Leave it out, and stop the loop yourself.")
        self._samples = len(dataset) if self._slots is None else int(self._slots.max()) * self.world_size
        self.size = _epoch_size(self._samples, epoch_size)
        ours = as_ours(dataset)
        self._lookahead = None
        if ours is not None:
            self._lookahead = Lookahead(view_of(ours), self.world_size)
            warn_if_cache_is_outgrown(view_of(ours), self.order.open_share, self.world_size)

    def positions(self, consumed: int) -> range:
        """Return this rank's remaining positions in an epoch of which all ranks together have taken
        `consumed` samples.
        """
        if not 0 <= consumed < self.size + self.world_size:
            raise InvalidArgument(f"consumed must be from 0 to the {self.size} samples of an epoch, not {consumed}.")
        stop = self.size
        if self._slots is not None:
            if consumed % self.world_size:
                raise InvalidArgument(f"with this order, consumed must be a multiple of world_size, not {consumed}.")
            stop = int(self._slots[self.rank]) * self.world_size
        elif self.even and consumed < self.size:
            stop += (consumed - self.size) % self.world_size  # up to the end of the last step
        return range(consumed + self.rank, stop, self.world_size)

    def consumed(self, before: int, taken: int) -> int:
        """Return how many samples all ranks have taken together, once each has taken `taken` more."""
        return min(self.size, before + taken * self.world_size)

    def start(self, epoch: int, consumed: int) -> Pass:
        if not self._ranks_were_given and (group_size := _process_group_size()) > self.world_size:
            raise InvalidArgument(_WHICH_RANK.format(world=group_size))  # the group began after the loader was made
        if self.size > self._samples:
            lookup = _in_laps(self.order, self._samples, self.seed, epoch)
        elif self.size:
            lookup = self.order.lookup(self.seed, epoch)
        else:
            lookup = np.asarray
        return Pass(lookup, self.positions(consumed), self.size, self._lookahead, self._slots is not None)

    def state(self, epoch: int, consumed: int) -> dict[str, Any]:
        return {"epoch": epoch, "consumed": consumed, **self._settings}

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        """All that decides which sample a position means. A state can be loaded only where these are the same."""
        settings = {"data": identity_of(self.dataset), "shuffle": None, "seed": self.seed, "block_size": None}
        settings |= self.order.settings()
        if self.size != self._samples:
            settings["epoch_size"] = self.size
        return settings

    def position_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Return the epoch and the consumed samples of a saved state.

        A state of other data or another order is refused.
        """
        missing = _REQUIRED_KEYS - state.keys()
        if missing:
            raise InvalidArgument(f"this is not a state from state_dict(): it lacks {sorted(missing)}.")
        if state["data"] != self._settings["data"]:
            raise InvalidArgument(
                "this state was saved for other data: another output, an updated one, or another view of it. "
                "Start the epoch anew with set_epoch()."
            )
        for name in (*self._settings, "epoch_size"):
            saved = state.get(name)
            own = self._settings.get(name)
            if saved != own:
                raise InvalidArgument(
                    f"this state was saved with {name}={saved!r}, not {own!r}. "
                    f"Give the same `{name}` as then, or start the epoch anew with set_epoch()."
                )
        return int(state["epoch"]), int(state["consumed"])


def _epoch_size(samples: int, given: int | None) -> int:
    if given is None:
        return samples
    if operator.index(given) < 1:
        raise InvalidArgument(f"epoch_size must be at least 1, not {given}.")
    if not samples:
        raise InvalidArgument(f"epoch_size is {given}, but the dataset has no samples.")
    return operator.index(given)


def _in_laps(order: Order, samples: int, seed: int, epoch: int) -> OrderLookup:
    """Return the order of an epoch that is longer than the dataset.

    It goes round again, each time with another seed.
    """

    @functools.lru_cache(maxsize=2)
    def lookup_of(lap: int) -> OrderLookup:
        return order.lookup(int(key_of(seed, lap)[0]) if lap else seed, epoch)

    def samples_at(at: Indices) -> Indices:
        laps, within = np.divmod(at, samples)
        found = np.empty_like(at)
        for lap in np.unique(laps).tolist():
            inside = laps == lap
            found[inside] = lookup_of(lap)(within[inside])
        return found

    return samples_at


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    group_size = _process_group_size()
    if rank is None and group_size > 1:
        raise InvalidArgument(_WHICH_RANK.format(world=group_size))
    world_size = group_size if world_size is None else operator.index(world_size)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or not 0 <= rank < world_size:
        raise InvalidArgument(f"rank must be from 0 to world_size - 1, but rank={rank} and world_size={world_size}.")
    return operator.index(rank), world_size


def _process_group_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


def identity_of(dataset: Any) -> str:
    """Return a hash that differs between datasets whose positions mean different data, as far as we can tell."""
    if isinstance(dataset, BatchDataset):
        return digest(view_of(dataset).identity())
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        indices = np.asarray(dataset.indices, np.int64)
        return digest(indices.tobytes() + identity_of(dataset.dataset).encode())
    parts = [identity_of(part) for part in getattr(dataset, "datasets", ())]
    return digest(" ".join([str(len(dataset)), *parts]))
