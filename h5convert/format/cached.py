"""Reads uncompressed shards from the cache at the speed of local ones.

The region is laid out as in `mapped`, but a shard's place is filled block by block, as they are needed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import copy_runs, expand, groups, offsets_of
from h5convert.format.base import ArraySpec, ShardFile
from h5convert.format.boxes import Box, copy_strided
from h5convert.format.cached_files import CachedFiles, owners
from h5convert.format.files import Handle
from h5convert.format.raw import Header, RawArray
from h5convert.format.stored import Extents
from h5convert.format.warmth import Warmth
from h5convert.storage.cache.views import Place, View, new_view
from h5convert.storage.machine import disk_reads
from h5convert.storage.maps import PAGE_BYTES

_PIECES_IN_THE_CACHE = 4


class _Mapping(NamedTuple):
    """A read keeps this while it copies, so that another thread may drop it at any time."""

    view: View
    values: Array  # bytes: those of shard k start at its base
    slots: Array  # rows: row r of shard k is in slot `r + shift[k]`
    shown: Array  # for each block of all shards, whether it is mapped


class CachedArray(RawArray):
    """Where blocks cannot be mapped, it reads as a RawArray does."""

    files: CachedFiles

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: CachedFiles, header: Header) -> None:
        super().__init__(spec, shards, files, header)
        sizes = np.array([shard.size for shard in shards], np.int64)
        unit = PAGE_BYTES if len(shards) == 1 else math.lcm(PAGE_BYTES, spec.row_bytes)
        self._bases = offsets_of(-(-sizes // unit) * unit)  # of each shard, and then the size of the region
        self._shifts = self._bases[:-1] // spec.row_bytes - self.starts[:-1]
        cuts = [files.cuts[shard.path] for shard in shards]
        self._steps = np.array([each.step for each in cuts], np.int64)
        self._origins = np.array([each.origin for each in cuts], np.int64)
        self._first_blocks = offsets_of(np.array([each.blocks for each in cuts]))  # of each shard, and then their count
        self._block_count = int(self._first_blocks[-1])
        self._most_at_once = self._block_count * files.cache.size // max(1, int(sizes.sum()))
        self._warmth = Warmth(disk_reads)  # to wait for a download is no reason to announce: mapping fetches ahead
        self._is_sound = bool((sizes >= self._header_bytes + self.lengths * spec.row_bytes).all())
        self._mapping: _Mapping | None = None

    def let_go(self) -> None:
        self._mapping = None

    def _open(self, shard: ShardFile) -> Handle:
        """The header is not compared, since that would cost a download."""
        if shard.size < self._header_bytes + shard.rows * self.spec.row_bytes:
            raise self.files.damaged(shard, "is too short for the rows that the manifest gives it")
        return self.files.open(shard)

    def _gather(self, rows: Indices, out: Array) -> None:
        mapping = self._complete_mapping() or self._mapping_of(self._extents(rows, np.ones_like(rows)))
        if mapping is None:
            super()._gather(rows, out)
            return
        slots = self._shifts.take(self.shard_of(rows))
        slots += rows
        mapping.slots.take(slots, axis=0, out=out, mode="clip")  # "raise" would copy the result twice

    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        if mapping := self._complete_mapping() or self._mapping_of(extents):
            copy_runs(mapping.values, self._bases[extents.shards] + extents.starts, extents.sizes, target, places)
            return
        # More blocks than can be held at once: go through the files in pieces, so that none is fetched twice.
        blocks = np.unique(self._blocks_of(extents))
        piece_blocks = max(1, self._most_at_once // _PIECES_IN_THE_CACHE)
        for _, chosen in groups(blocks.searchsorted(self._owners(extents.shards, extents.starts)) // piece_blocks):
            piece = Extents(*(column[chosen] for column in extents))
            if mapping := self._mapping_of(piece):
                copy_runs(mapping.values, self._bases[piece.shards] + piece.starts, piece.sizes, target, places[chosen])
            else:
                for ranges in self._ranges(piece):
                    self.files.announce(ranges)
                super()._copy_extents(piece, target, places[chosen])

    def _read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        mapping = self._complete_mapping() or self._mapping_of(self._extents(firsts, lengths))
        if mapping is None:
            return super()._read_each(firsts, lengths)
        filled = lengths > 0
        starts = np.zeros_like(firsts)
        starts[filled] = firsts[filled] + self._shifts[self.shard_of(firsts[filled])]
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return [mapping.slots[start:stop].copy() for start, stop in runs]

    def _copy_box(self, box: Box, out: Array) -> None:
        if mapping := self._complete_mapping() or self._mapping_of(self._box_extents(box)):
            offset = self._bases.item(box.shard) + box.offset
            copy_strided(mapping.values, offset, box.strides, out)
        else:
            super()._copy_box(box, out)

    def _announce(self, extents: Extents) -> None:
        """For a cache that is larger than memory. To map the extents has fetched those that were missing."""
        if self._complete_mapping() or self._mapping_of(extents):
            super()._announce(extents)

    def _will_need(self, number: int, offset: int, size: int) -> None:
        if mapping := self._mapping:
            mapping.view.will_need(self._bases.item(number) + offset, size)

    def _complete_mapping(self) -> _Mapping | None:
        mapping = self._mapping
        return mapping if mapping and len(mapping.view.shown) == self._block_count else None

    def _mapping_of(self, extents: Extents) -> _Mapping | None:
        """One in which these extents can be read, if they can all be held at once."""
        wanted = self._blocks_of(extents)
        mapping = self._mapping
        if mapping and mapping.shown[wanted].all():
            return mapping
        wanted = np.unique(wanted)
        if len(wanted) > self._most_at_once or not self._is_sound:
            return None
        self.files.cache.eras.follow()
        mapping = self._mapping
        if mapping is None or len(mapping.view.shown) + np.count_nonzero(~mapping.shown[wanted]) > mapping.view.budget:
            mapping = self._new_mapping()
        if mapping is None or len(wanted) > mapping.view.budget:
            return None
        missing = wanted[~mapping.shown[wanted]]
        shards = self._first_blocks[1:].searchsorted(missing, "right")
        numbers = missing - self._first_blocks[shards]
        places = [
            Place(self.files.blocks(self.shards[shard]), self._bases.item(shard), number)
            for shard, number in zip(shards.tolist(), numbers.tolist(), strict=True)
        ]
        if not mapping.view.show(places):
            return None
        mapping.shown[missing] = True
        return mapping

    def _blocks_of(self, extents: Extents) -> Indices:
        """Numbered over all shards, and not each once."""
        firsts = self._owners(extents.shards, extents.starts)
        lasts = self._owners(extents.shards, extents.starts + extents.sizes - 1)
        return expand(firsts, lasts - firsts + 1)

    def _owners(self, shards: Indices, starts: Indices) -> Indices:
        """The block that owns each of these bytes of the shards' values."""
        within = owners(self._header_bytes + starts, self._steps[shards], self._origins[shards])
        blocks: Indices = self._first_blocks[shards] + within
        return blocks

    def _new_mapping(self) -> _Mapping | None:
        self._mapping = None
        view = new_view(int(self._bases[-1]), self._block_count)
        if view is None:
            return None
        values = view.region.memory[self._header_bytes :]
        slots = np.ndarray((len(values) // self.spec.row_bytes, *self.spec.shape), self.spec.dtype, values)
        mapping = self._mapping = _Mapping(view, values, slots, np.zeros(self._block_count, bool))
        self.files.cache.eras.enrol(self)
        return mapping
