"""shuffle=Foreground(field): patches, of which a share are centred on something."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.mixing import Words, key_of, uniform
from h5convert.common.runs import offsets_of
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.reader.datasets.concat import Concat
from h5convert.reader.datasets.patches import Patches
from h5convert.reader.datasets.voxels import foreground_voxels
from h5convert.reader.datasets.wrappers import as_ours
from h5convert.reader.sampling.orders.base import Lookup, Order, Sampling
from h5convert.reader.store.rows import in_blocks, run_of


class Foreground(Sampling):
    """An order for `Patches`, with replacement: `ShardLoader(patches, 2, shuffle=Foreground("label"), epoch_size=500)`.

    Each draw picks a sample evenly. For `share` of the draws, it then picks one of that sample's non-zero classes in
    `field` evenly, and centres the box on a voxel of it, as far as the edges and the stride allow. The other patches,
    and all of a sample that has no foreground, lie anywhere.

    The field is read once, and some voxels of each class are kept in the user's cache folder.
    """

    def __init__(self, field: str, share: float = 1 / 3) -> None:
        if not 0 <= share <= 1:
            raise InvalidArgument(f"Foreground's share must be a number from 0 to 1, not {share!r}.")
        self.field = field
        self.share = float(share)

    def order_of(self, dataset: Sized) -> Order:
        parts = []
        first = 0
        for patches in _patches_in(as_ours(dataset) or dataset):
            parts.append(_centred(patches, self.field, first))
            first += len(patches)
        sizes, classes, counts, centred = map(np.concatenate, zip(*parts, strict=True))
        if first and not len(centred):
            raise InvalidArgument(f"{self.field!r} is 0 everywhere, so there is no foreground. Name another field.")
        patch_starts, class_starts, voxel_starts = map(offsets_of, (sizes, classes, counts))
        return ForegroundOrder(self.share, np.flatnonzero(sizes), patch_starts, class_starts, voxel_starts, centred)


class Centred(NamedTuple):
    sizes: Indices  # the patches of each sample
    classes: Indices  # of each sample
    counts: Indices  # the voxels of each class
    patches: Indices  # the one around each voxel


@dataclass
class ForegroundOrder(Order):
    share: float
    samples: Indices  # those that have a patch
    patch_starts: Indices  # by sample, and then the total
    class_starts: Indices  # likewise
    voxel_starts: Indices  # by class
    centred: Indices  # the patch around each voxel

    def lookup(self, seed: int, epoch: int) -> Lookup:
        for_sample, for_kind, for_class, for_place = (key_of(seed, epoch, step) for step in range(4))

        def patches_at(at: Indices) -> Indices:
            sample = self.samples[(uniform(for_sample, at) * len(self.samples)).astype(np.int64)]
            patches = _one_of_each(self.patch_starts, sample, for_place, at)
            has_classes = self.class_starts[sample + 1] > self.class_starts[sample]
            chosen = np.flatnonzero(has_classes & (uniform(for_kind, at) < self.share))
            classes = _one_of_each(self.class_starts, sample[chosen], for_class, at[chosen])
            patches[chosen] = self.centred[_one_of_each(self.voxel_starts, classes, for_place, at[chosen])]
            return patches

        return patches_at

    def settings(self) -> dict[str, Any]:
        arrays = (self.patch_starts, self.class_starts, self.voxel_starts, self.centred)
        return {"shuffle": f"Foreground({self.share}, {digest(' '.join(digest(each.tobytes()) for each in arrays))})"}


def _one_of_each(starts: Indices, runs: Indices, key: Words, at: Indices) -> Indices:
    """A random member of each of these runs."""
    firsts = starts[runs]
    return firsts + (uniform(key, at) * (starts[runs + 1] - firsts)).astype(np.int64)


def _patches_in(dataset: object) -> Iterator[Patches]:
    if isinstance(dataset, Patches):
        yield dataset
    elif isinstance(dataset, Concat):
        for part in dataset.datasets:
            yield from _patches_in(part)
    else:
        raise InvalidArgument(f"Foreground is an order for Patches, or a sum of them, not {type(dataset).__name__}.")


def _centred(patches: Patches, name: str, first: int) -> Centred:
    """`first` is the number of its first patch."""
    if name not in patches.cut:
        raise InvalidArgument(f"Foreground needs a field that is cut into patches. {nearest(name, patches.cut)}")
    grid = patches.grid
    classes, counts, places = foreground_voxels(patches, name)
    sizes = np.diff(grid.patches_before(np.arange(len(classes) + 1)))
    starts = offsets_of(counts)[offsets_of(classes)]  # of the voxels of each sample
    centred = np.empty(len(places), np.int64)
    for at in in_blocks(len(places)):
        centred[at] = first + grid.patches_around(run_of(starts, at), places[at])
    return Centred(sizes, classes, counts, centred)
