"""The positions of a box in the samples of a dataset, and their numbers."""

import math
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument


class PatchPlaces(NamedTuple):
    """For each of some patches: the sample that it is cut from, and its first index on each axis of the box."""

    samples: Indices
    corners: Indices


class PatchGrid:
    """Numbers the patches of a dataset: sample by sample, and within a sample by their corners in C order."""

    def __init__(
        self, samples: int, extents: Indices, box: tuple[int, ...], stride: tuple[int, ...], cover: bool, pads: bool
    ) -> None:
        """`extents` has a row with the lengths of the axes of the box: one for each sample, or one for all."""
        self._extents = extents
        self._box = np.array(box)
        self._stride = np.array(stride)
        self._cover = cover
        self._room = np.maximum(extents - box, 0)  # the last corner that is possible
        steps = -(-self._room // stride) if cover else self._room // stride
        self._counts = np.where(extents >= (1 if pads else self._box), steps + 1, 0)  # of the corners on each axis
        self._is_uniform = len(extents) == 1
        patches = self._counts.prod(axis=1, dtype=np.float64)
        if patches.sum() * (samples if self._is_uniform else 1) >= 2**63:
            raise InvalidArgument(f"a box of {box} has too many positions to number. Give a larger stride.")
        self._starts = offsets_of(self._counts.prod(axis=1))
        self.total = int(self.patches_before(np.array(samples)))
        self.samples_without = int(np.count_nonzero(patches == 0)) * (samples if self._is_uniform else 1)

    def extents_of(self, samples: Indices) -> Indices:
        return self._of(self._extents, samples)

    def _of(self, table: Indices, samples: Indices) -> Indices:
        return np.broadcast_to(table, (len(samples), table.shape[1])) if self._is_uniform else table[samples]

    def covered_share(self) -> float:
        """Return the share of the values that lie in some patch, among the samples that have a patch."""
        used = self._counts.all(axis=1)
        extents = self._extents[used]
        steps, rest = np.divmod(self._room[used], self._stride)
        covered = np.minimum(extents, self._box) + steps * np.minimum(self._stride, self._box)
        if self._cover:
            covered += np.minimum(rest, self._box)
        whole = extents.prod(axis=1, dtype=np.float64).sum()
        return float(covered.prod(axis=1, dtype=np.float64).sum() / whole) if whole else 1.0

    def patches_before(self, samples: Indices) -> Indices:
        """Return the number of the first patch of each of these samples."""
        if self._is_uniform:
            return samples * math.prod(self._counts[0].tolist())
        return self._starts[samples]

    def places(self, at: Indices) -> PatchPlaces:
        """Return the sample and the corner of each of these patches."""
        if self._is_uniform:
            samples = at // max(1, self._starts.item(1))
            counts = self._counts
        else:
            samples = self._starts.searchsorted(at, "right") - 1
            counts = self._counts[samples]
        corners = _unravelled(at - self.patches_before(samples), counts) * self._stride
        return PatchPlaces(samples, np.minimum(corners, self._of(self._room, samples)) if self._cover else corners)

    def patches_around(self, samples: Indices, places: Indices) -> Indices:
        """Return the patches whose centres lie nearest to some voxels, each given by its sample and its flat index."""
        voxels = _unravelled(places, self.extents_of(samples))
        counts = self._of(self._counts, samples)
        steps = np.clip((voxels - self._box // 2 + self._stride // 2) // self._stride, 0, counts - 1)
        numbers = np.zeros(len(samples), np.int64)
        for axis in range(len(self._stride)):
            numbers = numbers * counts[:, axis] + steps[:, axis]
        return self.patches_before(samples) + numbers


def _unravelled(numbers: Indices, shapes: Indices) -> Indices:
    """Turn flat indices into indices on each axis, like `np.unravel_index`, but with a shape for each if need be."""
    indices = np.empty((len(numbers), shapes.shape[1]), np.int64)
    for axis in reversed(range(shapes.shape[1])):
        numbers, indices[:, axis] = np.divmod(numbers, shapes[:, axis])
    return indices
