"""shuffle="stream": each sample once, in an order that reads storage in large runs, and each run on one node.

The runs are shuffled and dealt to substreams. A substream mixes a few runs at a time, and position p takes the next
sample of substream `p % substreams`. Rank r takes every `world_size`-th position, so it has substreams of its own
whenever `world_size` divides their number.
"""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.randomness import key_of
from h5convert.common.runs import offsets_of
from h5convert.reader.dataset import BatchDataset, view_of
from h5convert.reader.orders.base import Order, OrderLookup
from h5convert.reader.orders.shuffles import UNKNOWN_BLOCK, Groups, keep_chunks_decoded, mix_within
from h5convert.reader.rows import Rows, run_of
from h5convert.reader.segments import SegmentTables
from h5convert.reader.streaming import run_rows
from h5convert.reader.views import LabelledRuns

_SUBSTREAMS = (1, 2, 4, 8, 24, 48, 96, 192)  # the usual numbers of ranks divide these
_RUNS_PER_OPEN_RUN = 10  # the open runs and those that come next then fit a cache of a quarter of the data
_MOST_MIXED_RUNS = 4  # in one substream, which keeps the open runs of the largest data within 3 GiB
_MOST_DECODED_BYTES = 1 << 30


@dataclass
class StreamOrder(Order):
    runs: Groups
    substreams: int
    mixed_runs: int
    block_size: int | None

    @property
    def open_share(self) -> float:
        return self.substreams * self.mixed_runs / max(1, self.runs.total)

    def lookup(self, seed: int, epoch: int) -> OrderLookup:
        samples, run_starts = self.runs.shuffled(seed, epoch)
        substream_starts = _substream_starts(self.substreams, samples.total)
        pieces, window_starts = _windows(run_starts, substream_starts, self.mixed_runs)
        key = key_of(seed, epoch, 1)

        def samples_at(at: Indices) -> Indices:
            step, substream = np.divmod(at, self.substreams)
            mixed = mix_within(window_starts, substream_starts[substream] + step, key)
            found: Indices = samples.lookup(pieces.lookup(mixed))
            return found

        return samples_at

    def settings(self) -> dict[str, Any]:
        return {"shuffle": "stream", "block_size": self.block_size, "lanes": self.substreams}


def _substream_starts(substreams: int, size: int) -> Indices:
    """Return where each substream's stretch of the shuffled samples begins.

    Neighbouring stretches share the run that is cut between them. So the substreams are ordered by their bits in
    reverse, which puts side by side those that one of 2, 4 or 8 ranks takes.
    """
    sequence = np.array(sorted(range(substreams), key=lambda substream: f"{substream:016b}"[::-1]))
    sizes = (size - sequence + substreams - 1) // substreams
    starts = np.empty(substreams, np.int64)
    starts[sequence] = offsets_of(sizes)[:-1]
    return starts


def _windows(run_starts: Indices, substream_starts: Indices, mixed_runs: int) -> tuple[Rows, Indices]:
    """Arrange each substream's stretch as its whole runs and then the pieces of cut runs, and say where windows start.

    A window is the samples that are mixed together. The pieces make up the last one, so that the two substreams that
    share a run read it at the same time.
    """
    cuts = np.union1d(run_starts, substream_starts)
    starts = cuts[:-1]
    lengths = np.diff(cuts)
    is_cut = ~(np.isin(starts, run_starts) & np.isin(cuts[1:], run_starts))
    stretch = run_of(np.sort(substream_starts), starts)

    sequence = np.lexsort((is_cut, stretch))  # it moves pieces only within their stretch
    is_cut = is_cut[sequence]
    place_in_substream = np.arange(len(starts)) - stretch.searchsorted(stretch)
    # The first windows differ in length, so that the substreams do not all need new runs at once.
    window_in_substream = np.where(is_cut, -1, (place_in_substream + stretch) // mixed_runs)
    begins_window = (place_in_substream == 0) | (window_in_substream != np.roll(window_in_substream, 1))

    piece_starts = offsets_of(lengths[sequence])
    window_starts = np.append(piece_starts[:-1][begins_window], piece_starts[-1])
    return Rows.of_runs(starts[sequence], lengths[sequence]), window_starts


def stream_order(dataset: Sized, block_size: int | None) -> Order:
    if isinstance(dataset, BatchDataset) and block_size is None:
        lengths, labels = view_of(dataset).runs(_stored_runs)
        runs = Groups.by_label(lengths[lengths > 0], labels[lengths > 0])
    else:
        runs = Groups.of_blocks(len(dataset), block_size or UNKNOWN_BLOCK)
    may_be_open = max(1, runs.total // _RUNS_PER_OPEN_RUN)
    substreams = max(count for count in _SUBSTREAMS if count <= may_be_open)
    # Data of a few runs fits any cache, and a single substream would hardly mix it.
    mixed_runs = _MOST_MIXED_RUNS if substreams == 1 else min(_MOST_MIXED_RUNS, may_be_open // substreams)
    open_runs = substreams * mixed_runs
    keep_chunks_decoded(dataset, open_runs * len(dataset) // max(1, runs.total), open_runs, _MOST_DECODED_BYTES)
    return StreamOrder(runs, substreams, mixed_runs, block_size)


def _stored_runs(tables: SegmentTables, rows: Rows) -> LabelledRuns:
    """Cut rows where storage is best read in one request: at the multiples of `run_rows`."""
    manifest = tables.store.manifest
    step = run_rows(manifest)
    runs = rows.runs(np.arange(0, manifest.samples + step, step))
    return runs.lengths, runs.segments
