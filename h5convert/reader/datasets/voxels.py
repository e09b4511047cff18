"""Finds some voxels of each class in each sample of a field of labels, and keeps them in the user's cache folder."""

import contextlib
import io
import itertools
import math
import os
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.mixing import Words, key_of, subkeys
from h5convert.common.runs import groups
from h5convert.errors import InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.datasets.patch_fields import Places
from h5convert.reader.datasets.patches import Patches
from h5convert.storage.machine import private_folder, user_cache_folder

MOST_OF_A_CLASS = 4096
FEWEST_OF_A_SAMPLE = 16


class Voxels(NamedTuple):
    """By sample, and within a sample by class."""

    classes: Indices  # how many each sample has
    counts: Indices  # of the voxels of each class
    places: Indices  # of each voxel on the axes of the box, as one number in C order


def foreground_voxels(patches: Patches, name: str) -> Voxels:
    """They do not depend on the size of the box, or on the stride. A cache that cannot be used is passed over."""
    rule = (name, len(patches.box), LIMITS.kept_voxels, MOST_OF_A_CLASS, FEWEST_OF_A_SAMPLE)
    file = f"{digest(ascii((patches.dataset.identity(), *rule)))}.npz"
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


def _found(patches: Patches, name: str) -> Voxels:
    samples = len(patches.dataset)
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


def _of_a_sample(patches: Patches, name: str, sample: int, allowance: int) -> list[Indices]:
    """Of each class, the voxels whose places have the lowest hashes: a fair draw, however the blocks are cut."""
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


def _nonzero_blocks(patches: Patches, name: str, sample: int) -> Iterator[tuple[Indices, Array]]:
    """The places and the labels of a sample's foreground, a block at a time."""
    extents = patches.grid.extents_of(np.array([sample]))[0].tolist()
    block = _block_for(extents)
    for corner in itertools.product(*(range(0, extent, step) for extent, step in zip(extents, block, strict=True))):
        box = tuple(np.minimum(block, np.subtract(extents, corner)).tolist())
        (values,) = patches.cut[name].read(Places(np.array([sample]), np.array([corner])), box, np.empty)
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
    """Places in a box, as places in its sample."""
    lines = np.ravel_multi_index(np.ix_(*map(range, corner[:-1], np.add(corner, box)), [corner[-1]]), extents)
    line, along = np.divmod(places, box[-1])
    in_the_sample: Indices = np.reshape(lines, -1)[line] + along
    return in_the_sample


def _block_for(extents: list[int]) -> list[int]:
    """Near a cube, and in powers of two, so that it seldom cuts through a tile or a chunk."""
    block = [1 << max(extent - 1, 0).bit_length() for extent in extents]
    while math.prod(map(min, block, extents)) > LIMITS.searched_voxels:
        block[block.index(max(block))] //= 2
    return block
