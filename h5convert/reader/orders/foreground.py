"""shuffle=Foreground(field): patches, of which a share are centred on a labelled voxel."""

import contextlib
import io
import itertools
import math
import os
import zipfile
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.randomness import Words, key_of, subkeys, uniform
from h5convert.common.runs import groups, offsets_of
from h5convert.common.words import nearest
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.dataset import is_ours, view_of
from h5convert.reader.datasets.concat import Concat, as_ours
from h5convert.reader.datasets.patches import PatchesView, with_cut
from h5convert.reader.orders.base import Order, OrderLookup, Sampling
from h5convert.reader.rows import in_blocks, run_of
from h5convert.reader.views import BoxCut
from h5convert.storage.machine import private_folder, user_cache_folder

MOST_OF_A_CLASS = 4096
FEWEST_OF_A_SAMPLE = 16


class Foreground(Sampling):
    """An order for `Patches` that centres a share of them on a labelled voxel. It draws with replacement.

    Each draw picks a sample evenly. For `share` of the draws, it then picks one of that sample's non-zero classes
    evenly, and centres the box on a voxel of it, as far as the edges and the stride allow. The other patches lie
    anywhere. The field is read once, and some voxels of each class are kept in the user's cache folder.

    Args:
        field: The name of a field of labels that is cut into patches. Its value 0 is the background.
        share: A number from 0 to 1.

    Example:
        `ShardLoader(patches, 2, shuffle=Foreground("label"), epoch_size=500)`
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
            first += patches.size
        sizes, classes, counts, centred = map(np.concatenate, zip(*parts, strict=True))
        if first and not len(centred):
            raise InvalidArgument(f"{self.field!r} is 0 everywhere, so there is no foreground. Name another field.")
        patch_starts, class_starts, voxel_starts = map(offsets_of, (sizes, classes, counts))
        return ForegroundOrder(self.share, np.flatnonzero(sizes), patch_starts, class_starts, voxel_starts, centred)


class Centred(NamedTuple):
    """For the samples of one Patches: the patches that are centred on the kept voxels of each class."""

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

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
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
    """Return a random member of each of these runs."""
    firsts = starts[runs]
    return firsts + (uniform(key, at) * (starts[runs + 1] - firsts)).astype(np.int64)


def _patches_in(dataset: object) -> Iterator[PatchesView]:
    if isinstance(dataset, Concat):
        for part in dataset.datasets:
            yield from _patches_in(part)
    elif is_ours(dataset) and isinstance(view := view_of(dataset), PatchesView):
        yield view
    else:
        raise InvalidArgument(f"Foreground is an order for Patches, or a sum of them, not {type(dataset).__name__}.")


def _centred(patches: PatchesView, name: str, first: int) -> Centred:
    """Find the patches that are centred on a field's foreground. `first` is the number of this part's first patch."""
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


class Voxels(NamedTuple):
    """Some voxels of each class in each sample, ordered by sample and then by class."""

    classes: Indices  # how many each sample has
    counts: Indices  # of the voxels of each class
    places: Indices  # of each voxel on the axes of the box, as one number in C order


def foreground_voxels(patches: PatchesView, name: str) -> Voxels:
    """Find some voxels of each non-zero class of a field, or load them from the user's cache folder.

    They depend on neither the size of the box nor the stride. A cache folder that cannot be used is passed over.
    """
    rule = (name, len(patches.box), LIMITS.kept_voxels, MOST_OF_A_CLASS, FEWEST_OF_A_SAMPLE)
    file = f"{digest(ascii((patches.whole.identity(), *rule)))}.npz"
    try:
        folder = os.path.join(private_folder(user_cache_folder()), "foreground", digest(patches.stores[0].manifest.id))
    except OSError:
        return _found(patches, name)
    storage = storages.of(folder)
    with contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        stored = NpzFile(io.BytesIO(storage.read(os.path.join(folder, file))), allow_pickle=False)
        return Voxels(*(stored[member] for member in Voxels._fields))
    voxels = _found(patches, name)
    content = io.BytesIO()
    np.savez(content, **voxels._asdict())
    with contextlib.suppress(OSError):
        storage.make_folder(folder)
        storage.put(os.path.join(folder, file), content.getvalue(), durable=False)
    return voxels


def _found(patches: PatchesView, name: str) -> Voxels:
    samples = patches.whole.size
    allowance = max(FEWEST_OF_A_SAMPLE, LIMITS.kept_voxels // max(samples, 1))
    classes = np.zeros(samples, np.int64)
    counts: list[int] = []
    places = [np.empty(0, np.int64)]
    for sample in range(samples):
        if by_class := _of_a_sample(patches, name, sample, allowance):
            classes[sample] = len(by_class)
            counts += map(len, by_class)
            places.append(np.concatenate(by_class))
    return Voxels(classes, np.array(counts, np.int64), np.concatenate(places))


def _of_a_sample(patches: PatchesView, name: str, sample: int, allowance: int) -> list[Indices]:
    """Return the voxels of each class whose flat indices have the lowest hashes: a fair draw, however blocks
    are cut.
    """
    key = key_of(sample)
    kept: dict[int, Indices] = {}
    most = MOST_OF_A_CLASS
    for places, labels in _nonzero_blocks(patches, name, sample):
        by_class = dict(groups(labels))
        most = min(MOST_OF_A_CLASS, max(1, allowance // max(1, len(kept.keys() | by_class.keys()))))
        for label, members in by_class.items():
            kept[label] = _lowest(np.append(kept.get(label, places[:0]), places[members]), key, most)
    return [np.sort(_lowest(kept[label], key, most)) for label in sorted(kept)]


def _lowest(places: Indices, key: Words, most: int) -> Indices:
    return places if len(places) <= most else places[np.argpartition(subkeys(key, places), most)[:most]]


def _nonzero_blocks(patches: PatchesView, name: str, sample: int) -> Iterator[tuple[Indices, Array]]:
    """Yield the flat indices and the labels of a sample's non-zero voxels, a block at a time."""
    extents = patches.grid.extents_of(np.array([sample]))[0].tolist()
    block = _block_for(extents)
    for corner in itertools.product(*(range(0, extent, step) for extent, step in zip(extents, block, strict=True))):
        box = tuple(np.minimum(block, np.subtract(extents, corner)).tolist())
        picks = patches.whole.locate([name], np.array([sample]))[name]
        (values,) = with_cut(picks, BoxCut(np.array([corner]), box)).read()
        layers = np.concatenate(values, axis=None) if isinstance(values, list) else values.reshape(-1)
        found = np.flatnonzero(np.abs(layers) > 0 if layers.dtype.kind == "f" else layers != 0)  # NaN is no class
        labels = layers[found]
        if labels.dtype.kind == "f" and (odd := labels[~np.isfinite(labels) | (labels != np.rint(labels))]).size:
            raise InvalidArgument(
                f"Foreground needs a field of classes, which are whole numbers, but {name!r} has {odd[0]!s} in sample "
                f"{sample}. Give it a field of labels, or a mask."
            )
        yield _in_the_sample(found % math.prod(box), corner, box, extents), labels


def _in_the_sample(places: Indices, corner: tuple[int, ...], box: tuple[int, ...], extents: list[int]) -> Indices:
    """Convert flat indices within a box into flat indices within its sample."""
    lines = np.ravel_multi_index(np.ix_(*map(range, corner[:-1], np.add(corner, box)), [corner[-1]]), extents)
    line, along = np.divmod(places, box[-1])
    in_the_sample: Indices = np.reshape(lines, -1)[line] + along
    return in_the_sample


def _block_for(extents: list[int]) -> list[int]:
    """Return a block shape that is nearly a cube, in powers of two, so that it seldom cuts through a tile or
    a chunk.
    """
    block = [1 << max(extent - 1, 0).bit_length() for extent in extents]
    while math.prod(map(min, block, extents)) > LIMITS.searched_voxels:
        block[block.index(max(block))] //= 2
    return block
