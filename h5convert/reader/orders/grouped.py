"""shuffle=Grouped(field): each group of samples on one rank, whole and in order."""

import heapq
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.randomness import key_of, permutation, subkeys
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.reader.dataset import BatchDataset, view_of
from h5convert.reader.datasets.concat import Concat
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.orders.base import NO_SAMPLE, Order, OrderLookup, PerSample, Sampling, values_of
from h5convert.reader.rows import RowRuns, Rows, run_of


class Grouped(Sampling):
    """An order that gives each group to one rank, whole and in order, such as all slices of a volume.

    A group is the samples that share a value of a field. They come in the order of the sources, also from an output
    that was converted with `--shuffle`. Ranks get about equal numbers of samples.

    No batch of a `ShardLoader` holds two groups, so the last batch of a group may be short. torch's DataLoader cuts its
    own batches, which may hold two. A saved state resumes only with the number of ranks and the batch size that it was
    saved with.

    Args:
        field: The name of a field, such as "_file", or an array with a value for each sample.
        shuffle: True puts the groups into a random order, and has a rank that ends early repeat some of its batches,
            so that all ranks take as many steps. False is for evaluation: every sample comes exactly once.

    Example:
        `ShardLoader(ds, 8, shuffle=Grouped("_file", shuffle=False), rank=rank, world_size=world_size)`
    """

    def __init__(self, field: PerSample, shuffle: bool = True) -> None:
        self.field = field
        self.shuffle = bool(shuffle)

    def __bool__(self) -> bool:
        return self.shuffle  # as for `shuffle=False`, ranks are then not evened out

    def order_of(self, dataset: Sized) -> Order:
        if isinstance(self.field, str) and isinstance(dataset, BatchDataset):
            lengths, labels = view_of(dataset).group_runs(GroupNumbers(self.field, "Grouped"))
            lengths, labels = lengths[lengths > 0], labels[lengths > 0]
        else:
            values = values_of(dataset, self.field, "Grouped")
            lengths, labels = np.ones(len(values), np.int64), np.unique(values, return_inverse=True)[1]
        # Groups are numbered as they first appear, and their neighbouring runs are joined.
        _, firsts, distinct = np.unique(labels, return_index=True, return_inverse=True)
        groups = firsts.argsort().argsort()[distinct]
        if (places := _places_before_shuffle(dataset)) is not None:
            groups = groups.repeat(lengths)
            samples = np.lexsort((*places, groups))
            return GroupedOrder(
                Rows.of_runs(samples, np.ones_like(samples)), offsets_of(np.bincount(groups)), self.shuffle
            )
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        bounds, groups = offsets_of(lengths)[np.append(starts, len(groups))], groups[starts]
        by_group = np.argsort(groups, kind="stable")
        members = Rows.of_runs(bounds[by_group], np.diff(bounds)[by_group])
        return GroupedOrder(members, members.starts[offsets_of(np.bincount(groups))], self.shuffle)


@dataclass
class GroupedOrder(Order):
    """Divides the groups into as many *hands* as there are ranks, like cards. Each rank takes one hand in an epoch.

    A rank's sequence has a *slot* for each of its samples, and slots of `NO_SAMPLE` that fill each group up to whole
    batches. Position p of the epoch is the next slot of rank `p % world_size`. The hands have the same sizes in each
    epoch, so the length of a loader stays the same.
    """

    members: RowRuns  # the samples, group by group
    starts: Indices  # of each group in `members`, and then the total
    is_shuffled: bool
    batch_size: int = 1
    even: bool = False
    hands: Indices | None = None  # the hand that gets the largest group, the next largest, and so on
    slots: Indices | None = None

    @property
    def open_share(self) -> float:
        return int(np.diff(self.starts).max(initial=0)) / max(1, self.members.total)

    def arranged_for(self, world_size: int, batch_size: int, even: bool) -> Order:
        sizes = np.sort(np.diff(self.starts))[::-1]
        if even and 0 < len(sizes) < world_size:
            raise InvalidArgument(
                f"Grouped cannot give each of {world_size} ranks a group, since there are only {len(sizes)}. "
                "Use fewer ranks, or a field with more values."
            )
        hands = _dealt(sizes, world_size)
        slots = np.bincount(hands, _filled_up(sizes, batch_size), world_size).astype(np.int64)
        slots[:] = slots.max() if even else slots
        return replace(self, batch_size=batch_size, even=even, hands=hands, slots=slots)

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        assert self.hands is not None and self.slots is not None
        sizes, world_size = np.diff(self.starts), len(self.slots)
        numbers = np.arange(len(sizes))
        turns = permutation(len(sizes), seed, epoch) if self.is_shuffled else numbers
        # From epoch to epoch, groups of one size change hands, and hands that are evened out change ranks.
        ties = subkeys(key_of(seed, epoch, 1), numbers) if self.is_shuffled else numbers
        ranks = np.empty_like(numbers)
        ranks[np.lexsort((ties, -sizes))] = self.hands
        if self.is_shuffled and self.even:
            ranks = subkeys(key_of(seed, epoch, 2), np.arange(world_size)).argsort()[ranks]

        sequence = np.lexsort((turns, ranks))
        first_slots = offsets_of(_filled_up(sizes[sequence], self.batch_size))
        rank_starts = first_slots[ranks[sequence].searchsorted(np.arange(world_size + 1))]

        def samples_at(at: Indices) -> Indices:
            own, rank = np.divmod(at, world_size)
            slot = rank_starts[rank] + own % np.diff(rank_starts)[rank]
            turn = run_of(first_slots, slot)
            group, member = sequence[turn], slot - first_slots[turn]
            samples = self.members.lookup(self.starts[group] + np.minimum(member, sizes[group] - 1))
            return np.where(member < sizes[group], samples, NO_SAMPLE)

        return samples_at

    def settings(self) -> dict[str, Any]:
        assert self.slots is not None
        groups = digest(self.members.identity().encode() + self.starts.tobytes())
        arrangement = {"world_size": len(self.slots), "batch_size": self.batch_size, "even": self.even}
        return {"shuffle": f"Grouped({groups}, shuffle={self.is_shuffled})", **arrangement}


def _places_before_shuffle(dataset: Sized) -> list[Indices] | None:
    """For data that was converted with `--shuffle`, return the keys that sort its samples back. Else return None."""
    if not isinstance(dataset, BatchDataset):
        return None
    if not any("shuffled" in store.manifest.features for store in view_of(dataset).stores):
        return None
    names = ["_source_index", "_dataset"] if isinstance(dataset, Concat) else ["_source_index"]
    return [np.asarray(dataset.column(name)).reshape(len(dataset), -1)[:, 0] for name in names if len(dataset)] or None


def _dealt(sizes: Indices, hands: int) -> Indices:
    """Give each group in turn to the hand that has the fewest samples so far, and return the hand of each."""
    loads = [(0, hand) for hand in range(hands)]
    dealt = np.zeros(len(sizes), np.int64)
    for number, size in enumerate(sizes.tolist() if hands > 1 else ()):
        load, dealt[number] = loads[0]
        heapq.heapreplace(loads, (load + size, loads[0][1]))
    return dealt


def _filled_up(sizes: Indices, batch_size: int) -> Indices:
    return sizes + -sizes % batch_size
