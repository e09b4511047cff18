"""Which samples a rank takes in an epoch. ShardSampler and ShardLoader share this."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.errors import InvalidArgument
from h5convert.reader.batches import BatchDataset
from h5convert.reader.order import GroupShuffle, Shuffle

WINDOW = 16  # blocks that the block shuffle mixes
AT_A_TIME = 16_384  # indices; fewer cost as much to compute
_BLOCK_BYTES = 2 << 20

_WHICH_RANK = """this process is one of {world} ranks, so say which samples are its own:
  plain DDP:  rank=torch.distributed.get_rank(), world_size=torch.distributed.get_world_size()
  Lightning:  rank=trainer.global_rank, world_size=trainer.world_size
  Accelerate: rank=0, world_size=1 for a DataLoader that goes through prepare(), which deals out the batches itself;
              else rank=accelerator.process_index, world_size=accelerator.num_processes"""


class Pass(NamedTuple):
    """What is left of an epoch for one rank."""

    order: Callable[[Indices], Indices]
    positions: range  # in the epoch's order; those past its end wrap around
    size: int

    def indices(self, start: int, stop: int) -> Indices:
        part = self.positions[start:stop]
        at = np.arange(part.start, part.stop, part.step)
        return self.order(at % self.size if part and part[-1] >= self.size else at)

    def in_steps(self, step: int, stop: int) -> Iterator[Indices]:
        """The first `stop` indices, `step` at a time."""
        many = step * max(1, AT_A_TIME // step)
        for start in range(0, stop, many):
            indices = self.indices(start, min(start + many, stop))
            yield from (indices[first : first + step] for first in range(0, len(indices), step))


class Schedule:
    def __init__(
        self,
        dataset: Sized,
        shuffle: bool | str,
        seed: int,
        rank: int | None,
        world_size: int | None,
        even: bool | None,
        block_size: int | None,
    ) -> None:
        if shuffle not in (True, False, "block", "segment"):
            raise InvalidArgument(f'shuffle must be True, False, "block" or "segment", not {shuffle!r}.')
        if shuffle == "segment" and not isinstance(dataset, BatchDataset):
            raise InvalidArgument('shuffle="segment" needs a ShardDataset, a view of one, or Windows.')
        if block_size is not None and operator.index(block_size) < 1:
            raise InvalidArgument(f"block_size must be at least 1, not {block_size}.")
        self.dataset, self.size, self.seed = dataset, len(dataset), operator.index(seed)
        self.shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self.rank, self.world_size = _ranks(rank, world_size)
        self.even = bool(shuffle) if even is None else even
        self.block_size = int(block_size or _default_block_size(dataset)) if shuffle == "block" else None
        self._data = ""
        if isinstance(dataset, BatchDataset) and isinstance(shuffle, str):
            mixed = WINDOW * self.block_size if self.block_size else int(dataset.segment_runs()[0].max(initial=0))
            _make_room(dataset, mixed, sys.maxsize if self.block_size else 256 << 20)

    def positions(self, consumed: int) -> range:
        if not 0 <= consumed < self.size + self.world_size:
            raise InvalidArgument(f"consumed must be from 0 to the {self.size} samples of an epoch, not {consumed}.")
        stop = self.size + (consumed - self.size) % self.world_size * (self.even and consumed < self.size)
        return range(consumed + self.rank, stop, self.world_size)

    def consumed(self, before: int, taken: int) -> int:
        """The samples over all ranks, once each has taken this many more."""
        return min(self.size, before + taken * self.world_size)

    def start(self, epoch: int, consumed: int) -> Pass:
        return Pass(self._order(epoch), self.positions(consumed), self.size)

    def _order(self, epoch: int) -> Callable[[Indices], Indices]:
        if self.block_size:
            lengths = np.diff(np.arange(0, self.size, self.block_size), append=self.size)
            return GroupShuffle(lengths, np.arange(len(lengths)), WINDOW, self.seed, epoch)
        if self.shuffle == "segment" and isinstance(self.dataset, BatchDataset):
            return GroupShuffle(*self.dataset.segment_runs(), 1, self.seed, epoch)
        return Shuffle(self.size, self.seed, epoch) if self.shuffle else np.asarray

    def state(self, epoch: int, consumed: int) -> dict[str, Any]:
        self._data = self._data or _identity(self.dataset)
        order = {"shuffle": self.shuffle, "seed": self.seed, "block_size": self.block_size}
        return {"epoch": epoch, "consumed": consumed, "data": self._data, **order}

    def position_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """The epoch and the consumed samples of a state, if it is of this data and order."""
        own = self.state(0, 0)
        if missing := own.keys() - state.keys():
            raise InvalidArgument(f"this is not a state from state_dict(): it lacks {sorted(missing)}.")
        if state["data"] != own["data"]:
            raise InvalidArgument(
                "this state was saved for other data: another output, an updated one, or another view of it. "
                "Start the epoch anew with set_epoch()."
            )
        for name in ("shuffle", "seed", "block_size"):
            if state[name] != own[name]:
                raise InvalidArgument(f"this state was saved with {name}={state[name]!r}, not {own[name]!r}. Use that.")
        return int(state["epoch"]), int(state["consumed"])


def _identity(dataset: Any) -> str:
    if isinstance(dataset, BatchDataset):
        return digest(dataset.identity())
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset
        return digest(np.asarray(dataset.indices, np.int64).tobytes() + _identity(dataset.dataset).encode())
    return digest(" ".join([str(len(dataset)), *map(_identity, getattr(dataset, "datasets", ()))]))


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    world = (
        distributed.get_world_size()
        if distributed and distributed.is_available() and distributed.is_initialized()
        else 1
    )
    if rank is None and world > 1:
        raise InvalidArgument(_WHICH_RANK.format(world=world))
    world = world if world_size is None else operator.index(world_size)
    if (rank is None and world > 1) or not 0 <= (rank or 0) < world:
        raise InvalidArgument(f"rank must be from 0 to world_size - 1, but rank={rank} and world_size={world}.")
    return operator.index(rank or 0), world


def _default_block_size(dataset: Sized) -> int:
    """A power of two, of about 2 MiB of stored samples, whatever the format and the fields that are read."""
    if not isinstance(dataset, BatchDataset):
        return 1024
    sample = sum(column.row_bytes() for column in dataset.store.manifest.fields.values())
    return 1 << max(0, (_BLOCK_BYTES // max(1, sample)).bit_length() - 1)


def _make_room(dataset: BatchDataset, samples: int, most: int) -> None:
    """Keep the Zarr chunks of the samples that are mixed at a time, so that each is decoded once."""
    fields = dataset.store.manifest.fields.values()
    edges = 2 * WINDOW * sum(column.encoding.chunk_bytes for column in fields)
    dataset.store.keep_decoded(min(most, 2 * (samples * sum(column.row_bytes() for column in fields) + edges)))
