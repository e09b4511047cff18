"""Fetches the samples that an order will ask for next: from a bucket always, and from a disk while it is cold."""

import time
import warnings
from collections.abc import Callable

from h5convert.common.memory import Indices
from h5convert.common.words import format_size
from h5convert.errors import H5ConvertWarning
from h5convert.limits import LIMITS
from h5convert.reader.views import View
from h5convert.storage.machine import disk_reads

_PROBED_SAMPLES = 8
_PROBE_SECONDS = 0.1  # between two looks at whether the data is in the page cache
_CALLS_PER_DISTANCE = 4  # so that the lead never shrinks by more than a quarter
_LEAST_ROOM = 1.5  # times the open runs. With less, the cache drops runs before all their samples have been read
_AMPLE_ROOM = 2.5  # with the runs that come next
_RANKS_OF_A_NODE = 8  # at most, on the usual machines


class Lookahead:
    """Says which of one rank's samples to prefetch, so that up to `distance` of them are on their way."""

    def __init__(self, view: View, world_size: int) -> None:
        self.view = view
        self.streams = view.streams
        room = LIMITS.warmed_bytes
        if self.streams:  # the ranks of a machine share one cache
            room = min(store.lookahead for store in view.stores if store.streams) // min(world_size, _RANKS_OF_A_NODE)
        self.distance = max(1, min(LIMITS.prefetched_samples, room // max(1, view.sample_bytes())))
        self.stride = max(1, min(LIMITS.computed_indices, self.distance // _CALLS_PER_DISTANCE))  # samples at a time
        self._is_cold = False
        self._next_probe = 0.0

    def due(self, indices: Callable[[int, int], Indices], announced: int, taken: int, total: int) -> range:
        """Return the places in a pass of the samples to prefetch now. Its `stop` is the next call's `announced`.

        `indices(start, stop)` gives some of the `total` samples of the pass, of which `taken` have been handed out.
        """
        reach = taken + self.distance
        if not self.streams:
            announced = max(announced, taken)  # a batch announces its own samples
            if time.monotonic() >= self._next_probe and announced < total:
                self._probe(indices(max(announced, min(reach, total) - _PROBED_SAMPLES), min(reach, total)))
            if not self._is_cold:
                return range(announced, announced)
        strides = max(0, reach - announced) // self.stride
        return range(announced, max(announced, min(total, announced + strides * self.stride)))

    def _probe(self, samples: Indices) -> None:
        """Prefetch a few samples, and note whether they had to come from the disk.

        If they did not, the others are not prefetched, since that would take as long as reading them.
        """
        before = disk_reads()
        self.view.prefetch(samples)
        self._is_cold = disk_reads() > before
        self._next_probe = time.monotonic() + _PROBE_SECONDS


def warn_if_cache_is_outgrown(view: View, open_share: float | None, world_size: int) -> None:
    """Warn if the cache is too small for an order that mixes this share of the data at a time. None means all of it."""
    for store in view.stores:
        if not store.outgrows_cache:
            continue
        if open_share is None:
            problem = 'so this order downloads it anew in each epoch, in small pieces. Use shuffle="stream", or'
            enough = store.wanted_bytes * 1.05
        else:
            in_use = min(store.wanted_bytes, view.size * view.sample_bytes())  # a view may be a small part
            open_bytes = in_use * min(1, open_share) * min(1, _RANKS_OF_A_NODE / world_size)
            if store.cache_size >= _LEAST_ROOM * open_bytes:
                continue
            problem = f"and this order mixes {format_size(open_bytes)} at a time, which it would fetch many times. Use"
            enough = min(_AMPLE_ROOM * open_bytes, store.wanted_bytes * 1.05)
        warnings.warn(
            f"{store.path}: the data outgrows the cache, {problem} a cache_size of {format_size(enough)}.",
            H5ConvertWarning,
            stacklevel=4,
        )
