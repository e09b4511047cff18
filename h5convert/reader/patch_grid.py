"""Numbers the positions of a box in all samples, without listing them."""

import math
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument


class Places(NamedTuple):
    """For each of some patches: the sample that it is cut from, and its first index on each axis of the box."""

    samples: Indices
    corners: Indices


class PatchGrid:
    """Patches are numbered sample by sample, and within a sample by their corners in C order."""

    def __init__(self, samples: int, extents: Indices, box: tuple[int, ...], stride: tuple[int, ...]) -> None:
        """`extents` has a row with the lengths of the axes of the box: one for each sample, or one for all."""
        self._stride = np.array(stride)
        self._counts = np.maximum((extents - box) // stride + 1, 0)  # of the corners on each axis
        self._is_uniform = len(extents) == 1
        patches = self._counts.prod(axis=1, dtype=np.float64)
        if patches.sum() * (samples if self._is_uniform else 1) >= 2**63:
            raise InvalidArgument(f"a box of {box} has too many positions to number. Give a larger stride.")
        self._starts = offsets_of(self._counts.prod(axis=1))
        self.total = int(self.patches_before(np.array(samples)))
        self.samples_without = int(np.count_nonzero(patches == 0)) * (samples if self._is_uniform else 1)

    def covered_share(self, extents: Indices, box: tuple[int, ...]) -> float:
        """The share of the values that lie in some patch, among the samples that have one."""
        used = self._counts.all(axis=1)
        covered = (self._counts[used] - 1) * np.minimum(self._stride, box) + box
        whole = extents[used].prod(axis=1, dtype=np.float64).sum()
        return float(covered.prod(axis=1, dtype=np.float64).sum() / whole) if whole else 1.0

    def patches_before(self, samples: Indices) -> Indices:
        """The number of the first patch of each of these samples."""
        if self._is_uniform:
            return samples * math.prod(self._counts[0].tolist())
        return self._starts[samples]

    def places(self, at: Indices) -> Places:
        if self._is_uniform:
            samples = at // max(1, self._starts.item(1))
            counts = self._counts
        else:
            samples = self._starts.searchsorted(at, "right") - 1
            counts = self._counts[samples]
        # What is left is a number whose digits are the steps along each axis, with the last axis as the lowest.
        left = at - self.patches_before(samples)
        steps = np.empty((len(at), len(self._stride)), np.int64)
        for axis in reversed(range(len(self._stride))):
            left, steps[:, axis] = np.divmod(left, counts[:, axis])
        return Places(samples, steps * self._stride)
