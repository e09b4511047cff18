"""How an output is read from a bucket: the runs of shuffle="stream", the blocks of the cache, and fetching ahead."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import expand, groups, power_of_two_within
from h5convert.format.block_checksums import BLOCK_BYTES as CHECKED_BYTES
from h5convert.format.files import Opener
from h5convert.format.kinds.base import Kind
from h5convert.format.manifest import Column, Manifest
from h5convert.format.shards import ShardFile
from h5convert.limits import LIMITS
from h5convert.storage.cached_file import BlockGrid, in_background

_LONGEST_RUN_BYTES = 4 << 20  # a request of this size costs little more than its bytes
_SHORTEST_RUN_BYTES = 256 << 10
_ENOUGH_RUNS = 480  # for 48 substreams; smaller data gets shorter runs rather than fewer substreams


_BLOCKS_PER_RUN = 10
_FEWEST_BLOCKS = 16  # in the cache
_SHARE_THAT_STAYS = 64  # even then, the smallest arrays are kept as if they fitted, up to this part of the cache
_SHARE_OF_FILES = 0.98  # of the cache. A block takes a little more than its bytes


def run_rows(manifest: Manifest) -> int:
    """Return how many stored rows make one run of shuffle="stream".

    It is a power of two; runs start at its multiples.
    """
    sample_bytes = stored_sample_bytes(manifest)
    longest = power_of_two_within(_LONGEST_RUN_BYTES // sample_bytes)
    shortest = power_of_two_within(_SHORTEST_RUN_BYTES // sample_bytes)
    wanted = power_of_two_within(manifest.samples // _ENOUGH_RUNS)
    return max(shortest, min(longest, wanted))


def stored_sample_bytes(manifest: Manifest) -> int:
    """Return the mean size of a sample over all fields, with images as files. No order may depend on what is read."""
    return max(1, sum(column.undecoded.row_bytes() for column in manifest.fields.values()))


class _PartFiles(NamedTuple):
    """All shard files of one part of a column, and their total size."""

    size: int
    column: Column
    name: str


def stored_bytes(manifest: Manifest, wanted: Collection[str] | None) -> int:
    """Return the size of the shard files of the columns in these folders, or of all columns."""
    return sum(part.size for part in _parts(manifest) if wanted is None or part.column.folder in wanted)


def fits(manifest: Manifest, wanted: Collection[str] | None, cache_size: int) -> bool:
    """Return whether a cache of this size can hold all shard files of the columns in these folders."""
    return stored_bytes(manifest, wanted) <= cache_size * _SHARE_OF_FILES


def shard_grids(manifest: Manifest, wanted: Collection[str] | None, cache_size: int) -> dict[str, BlockGrid]:
    """Return where each shard file is cut into blocks, by its name. All processes that read these columns agree."""
    all_stay = fits(manifest, wanted, cache_size)
    room = cache_size // _SHARE_THAT_STAYS
    rows_in_a_run = run_rows(manifest)
    plan: dict[str, BlockGrid] = {}
    for part in sorted(_parts(manifest), key=lambda part: part.size):
        room -= part.size
        stays = room >= 0 or (all_stay and (wanted is None or part.column.folder in wanted))
        block_rows, step = _block_size(part, rows_in_a_run, stays, cache_size)
        spec = part.column.kind.parts[part.name]
        first_row = 0
        for number, shard in enumerate(part.column.shards):
            size = shard["files"][part.name]["bytes"]
            if stays and size <= LIMITS.one_block_bytes:
                grid = BlockGrid(size, max(size, 1))
            elif block_rows:
                # Runs count from the column's first row, so a shard may begin in the middle of one.
                header_bytes = size - shard["rows"] * spec.row_bytes if spec.format == "npy" else 0
                grid = BlockGrid(size, step, header_bytes - first_row % block_rows * spec.row_bytes)
            else:
                grid = BlockGrid(size, step)
            plan[part.column.path(part.name, number)] = grid
            first_row += shard["rows"]
    return plan


def source_grids(
    manifest: Manifest, sources: Sequence[ShardFile], all_stay: bool, cache_size: int
) -> dict[str, BlockGrid]:
    """Return where each source of a linked output is cut into blocks, by its location."""
    step = LIMITS.cache_block_bytes
    if not all_stay:
        mean_run_bytes = sum(each.size for each in sources) * run_rows(manifest) // max(1, manifest.samples)
        step = min(mean_run_bytes // _BLOCKS_PER_RUN, step, cache_size // _FEWEST_BLOCKS)
        step = max(step - step % CHECKED_BYTES, LIMITS.smallest_cache_block_bytes)
    return {each.path: BlockGrid(each.size, step) for each in sources}


def _block_size(part: _PartFiles, rows_in_a_run: int, stays: bool, cache_size: int) -> tuple[int | None, int]:
    """Return the rows of a block, if blocks can line up with the runs of "stream", and its bytes."""
    largest = LIMITS.cache_block_bytes if stays else min(LIMITS.cache_block_bytes, cache_size // _FEWEST_BLOCKS)
    if part.column.kind.rows_lie_in_place:
        run_bytes = rows_in_a_run * part.column.kind.parts[part.name].row_bytes
        if LIMITS.smallest_cache_block_bytes <= run_bytes <= largest:
            runs = round(largest / run_bytes) if stays else 1
            return runs * rows_in_a_run, runs * run_bytes
    if stays:
        return None, LIMITS.cache_block_bytes
    mean_run_bytes = part.size * rows_in_a_run // max(rows_in_a_run, part.column.rows)
    step = min(mean_run_bytes // _BLOCKS_PER_RUN, largest)
    return None, max(step - step % CHECKED_BYTES, LIMITS.smallest_cache_block_bytes)


def _parts(manifest: Manifest) -> list[_PartFiles]:
    return [
        _PartFiles(sum(shard["files"][name]["bytes"] for shard in column.shards), column, name)
        for column in manifest.columns()
        for name in column.kind.parts
    ]


class Prefetcher:
    """Downloads rows of one column in the background. `files` are all that hold its rows."""

    def __init__(
        self, column: Column, reader: Kind, opener: Opener, files: list[ShardFile], manifest: Manifest
    ) -> None:
        self._column = column
        self._reader = reader
        self._opener = opener
        self._files = files
        self._run_rows = run_rows(manifest) if column.per == "sample" else 1
        self._last_runs = np.empty(0, np.int64)
        self._shard_stops = np.cumsum([shard["rows"] for shard in column.shards])

    def prefetch(self, rows: Indices) -> None:
        self._opener.origin.raise_if_failed()
        if all(self._opener.cached_file(file).is_all_announced() for file in self._files):
            return
        rows = self._with_whole_runs(rows)
        if self._reader.rows_lie_in_place:
            in_background(self._reader.prefetch, rows)
            return
        # Finding these rows needs a shard's index or offsets, so the shards wait for theirs side by side.
        for _, members in groups(self._shard_stops.searchsorted(rows, "right")):
            in_background(self._reader.prefetch, rows[members])

    def _with_whole_runs(self, rows: Indices) -> Indices:
        """Extend the rows to download with the whole of each run of rows that the order touches twice.

        An order that returns to a run usually reads all of it, and one request for the run beats many small ones.
        """
        runs, counts = np.unique(rows // self._run_rows, return_counts=True)
        is_whole = (counts > 1) | np.isin(runs, self._last_runs)
        self._last_runs = runs
        firsts = runs[is_whole] * self._run_rows
        lengths = np.minimum(self._run_rows, self._column.rows - firsts)
        return np.concatenate([expand(firsts, lengths), rows])
