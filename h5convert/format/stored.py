"""Reads rows of one plain array from its shards. The subclasses know where the bytes lie."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import Hasher
from h5convert.common.memory import Allocator, Array, Indices, as_bytes, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.errors import Damaged
from h5convert.format.base import ArraySpec, ByteRanges, ShardFile
from h5convert.format.boxes import Box, c_strides, copy_strided
from h5convert.format.files import Files
from h5convert.format.warmth import Warmth
from h5convert.storage.maps import PAGE_BYTES

CHECKSUM_BLOCK_BYTES = 1 << 20
SHORT_RUN_BYTES = 1 << 14  # below this mean, to copy runs twice costs less than to read each by itself


class Extents(NamedTuple):
    """Stretches of bytes, none empty and each within one shard. They count from its first value, uncompressed."""

    shards: Indices
    starts: Indices
    sizes: Indices


class StoredArray(ABC):
    """The rows of all shards, numbered end to end. Callers check the bounds, and every result is a copy.

    Runs are given as `firsts` and `lengths`, in rows. A run may be empty, and never crosses into another shard.
    """

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> None:
        self.spec = spec
        self.shards = shards
        self.files = files
        self.lengths = np.array([shard.rows for shard in shards], np.int64)  # of each shard
        self.starts = offsets_of(self.lengths)  # the first row of each shard, and then the total
        self._start_list: list[int] = self.starts.tolist()
        self._warmth = Warmth(files.slow_reads)
        self._verified: set[int] = set()

    def shard_of(self, rows: Indices) -> Indices:
        """The number of the shard that holds each row."""
        if self.spec.shard_rows:
            return rows // self.spec.shard_rows
        return self.starts[1:].searchsorted(rows, "right")

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Array:
        """These rows, in this order."""
        out = allocate((len(rows), *self.spec.shape), self.spec.dtype)
        if out.size:
            before = self._warmth.before_batch()
            if self._warmth.is_cold:
                self._announce(self._extents(rows, np.ones_like(rows)))
            self._gather(rows, out)
            self._warmth.after_batch(before, len(rows))
        return out

    def read(self, start: int, stop: int) -> Array:
        """The rows from `start` to `stop`, across any shards."""
        out = np.empty((stop - start, *self.spec.shape), self.spec.dtype)
        target = as_bytes(out)
        row_bytes = self.spec.row_bytes
        while target.nbytes:
            number = bisect_right(self._start_list, start) - 1
            rows = min(stop, self._start_list[number + 1]) - start
            self._copy(number, (start - self._start_list[number]) * row_bytes, target[: rows * row_bytes])
            target = target[rows * row_bytes :]
            start += rows
        return out

    def read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        """Each run as an array of its own, so that to keep one does not keep the others."""
        before = self._warmth.before_batch()
        if self._warmth.is_cold:
            self._announce(self._extents(firsts, lengths))
        arrays = self._read_each(firsts, lengths)
        self._warmth.after_batch(before, len(firsts))
        return arrays

    def read_into(self, firsts: Indices, lengths: Indices, out: Array, places: Indices) -> None:
        """Copy each run into `out`, which is contiguous. `places` says where each goes, in rows of this array."""
        extents = self._extents(firsts, lengths)
        if not len(extents.sizes):
            return
        if len(extents.sizes) < len(places):
            places = places[lengths > 0]
        before = self._warmth.before_batch()
        if self._warmth.is_cold:
            self._announce(extents)
        self._copy_extents(extents, as_uint8(out), places * self.spec.row_bytes)
        self._warmth.after_batch(before, len(firsts))

    def read_boxes(self, firsts: Indices, shapes: Indices, corners: Indices, outs: Sequence[Array]) -> None:
        """Fill each of `outs` with a box from an array of values that starts at a row in `firsts`, and is not empty.

        `shapes` has the shape of each such array, and `corners` the first index of the box on its last axes.
        """
        shards = self.shard_of(firsts)
        strides = c_strides(shapes, self.spec.dtype.itemsize)
        offsets = (firsts - self.starts[shards]) * self.spec.row_bytes
        offsets += (corners * strides[:, -corners.shape[1] :]).sum(axis=1)
        described = zip(shards.tolist(), offsets.tolist(), outs, strides.tolist(), strict=True)
        boxes = [Box(shard, offset, out.shape, tuple(steps)) for shard, offset, out, steps in described]

        before = self._warmth.before_batch()
        if self._warmth.is_cold:
            for box in boxes:
                self._announce(self._box_extents(box))
        for place in np.argsort(firsts).tolist():  # boxes from one chunk follow each other, and share its decoding
            self._copy_box(boxes[place], outs[place])
        self._warmth.after_batch(before, len(boxes))

    def ranges(self, firsts: Indices, lengths: Indices) -> Iterator[ByteRanges]:
        """The bytes of the files that hold these runs."""
        return self._ranges(self._extents(firsts, lengths))

    def verify(self, number: int) -> None:
        """Raise unless a shard has the checksum that the manifest gives it. Only the first call reads it."""
        shard = self.shards[number]
        if number in self._verified or not shard.xxh3:
            return
        hasher = Hasher()
        try:
            handle = self.files.open(shard)
            for offset in range(0, shard.size, CHECKSUM_BLOCK_BYTES):
                hasher.update(handle.read(offset, min(CHECKSUM_BLOCK_BYTES, shard.size - offset)))
        except (EOFError, OSError) as error:
            raise self._unreadable(shard, error) from None
        if hasher.hexdigest() != shard.xxh3:
            raise self.files.damaged(shard, "is damaged: its checksum is wrong")
        self._verified.add(number)

    def _extents(self, firsts: Indices, lengths: Indices) -> Extents:
        row_bytes = self.spec.row_bytes
        sizes = lengths * row_bytes
        if np.count_nonzero(sizes) < len(sizes):
            firsts = firsts[sizes > 0]
            sizes = sizes[sizes > 0]
        shards = self.shard_of(firsts)
        return Extents(shards, (firsts - self.starts[shards]) * row_bytes, sizes)

    def _box_extents(self, box: Box) -> Extents:
        slabs = box.slabs(self.spec.dtype.itemsize, PAGE_BYTES)
        return Extents(np.full_like(slabs.starts, box.shard), slabs.starts, np.full_like(slabs.starts, slabs.size))

    def _unreadable(self, shard: ShardFile, error: EOFError | OSError) -> Damaged:
        """What to raise when a read fails. If the output has been replaced, that is the cause."""
        if isinstance(error, EOFError):
            return self.files.damaged(shard, "was truncated while it was open")
        self.files.guard()
        return Damaged(
            f"{shard.path}: this shard can no longer be read: {error.strerror or error}. "
            "If the output was updated while it was open, open it again."
        )

    def _gather(self, rows: Indices, out: Array) -> None:
        places = np.arange(len(rows)) * self.spec.row_bytes
        self._copy_extents(self._extents(rows, np.ones_like(rows)), as_uint8(out), places)

    def _read_each(self, firsts: Indices, lengths: Indices) -> list[Array]:
        offsets = offsets_of(lengths)
        if 0 < offsets[-1] * self.spec.row_bytes < SHORT_RUN_BYTES * len(firsts):
            flat = np.empty((offsets[-1], *self.spec.shape), self.spec.dtype)
            places = offsets[:-1][lengths > 0] * self.spec.row_bytes
            self._copy_extents(self._extents(firsts, lengths), as_uint8(flat), places)
            return [flat[start:stop].copy() for start, stop in pairwise(offsets.tolist())]

        arrays = [np.empty(0)] * len(firsts)
        order = np.argsort(firsts)  # so that each shard is opened, and each chunk decoded, only once
        for place, first, length in zip(order.tolist(), firsts[order].tolist(), lengths[order].tolist(), strict=True):
            arrays[place] = self.read(first, first + length)
        return arrays

    def _copy_box(self, box: Box, out: Array) -> None:
        slabs = box.slabs(out.itemsize, self._free_gap())
        targets = out.reshape(len(slabs.starts), *box.shape[slabs.depth :])
        for start, target in zip(slabs.starts.tolist(), targets, strict=True):
            copy_strided(self._bytes(box.shard, start, slabs.size), 0, box.strides[slabs.depth :], target)

    def _bytes(self, number: int, start: int, size: int) -> memoryview:
        """A stretch of a shard's values, to be read at once and not kept."""
        data = np.empty(size, np.uint8).data
        self._copy(number, start, data)
        return data

    @abstractmethod
    def _copy(self, number: int, start: int, target: memoryview) -> None:
        """Fill `target` from a shard's values, from their byte `start` on."""

    @abstractmethod
    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        """Copy each extent to its place in a flat array of bytes."""

    @abstractmethod
    def _free_gap(self) -> int:
        """How many unwanted bytes are cheaper to read than to skip."""

    @abstractmethod
    def _ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        """Where extents lie in the files."""

    @abstractmethod
    def _announce(self, extents: Extents) -> None:
        """Tell the kernel what is coming, so that it reads those bytes side by side, and no others."""
