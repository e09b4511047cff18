"""Reads shards whose rows lie uncompressed behind a header: by memory map if possible, else by `pread`."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.errors import Damaged
from h5convert.format.base import ArraySpec, ShardFile, StoredArray, pieces
from h5convert.format.files import Files, Handle
from h5convert.storage.machine import fits_in_cache

Header = Callable[[int], bytes]
MOST_MAPS = 24_000  # each takes up to two of the 65,530 mappings that Linux gives a process
_MOST_ADDRESSES = 1 << 43
_ADVICE = 1 << 17  # the kernel cuts longer advice down to the device's readahead, which may be this small
_MAP_FIXED = 0x10


def open_raw(spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header) -> StoredArray:
    if hasattr(mmap, "MAP_SHARED") and spec.row_bytes and shards and MappedArray.has_room(len(shards)):
        with contextlib.suppress(OSError, OverflowError):  # no address space: `ulimit -v`, or odd huge rows
            return MappedArray(spec, shards, files, header)
    return RawArray(spec, shards, files, header)


class RawArray(StoredArray):
    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header) -> None:
        super().__init__(spec, shards, files)
        self._header = header
        self._origin = len(header(0))
        self._total = sum(shard.rows for shard in shards) * spec.row_bytes
        # Small rows would warm the cache a page at a time. If it can hold them all, their neighbours are no waste.
        self._grain = _ADVICE if spec.row_bytes < mmap.PAGESIZE and fits_in_cache(self._total) else 256

    def _open(self, shard: ShardFile) -> Handle:
        handle = self.files.open(shard)
        if shard.size < self._origin + shard.rows * self.spec.row_bytes:
            raise self.files.damaged(shard, "is too short for the rows that the manifest gives it")
        if handle.read(0, self._origin) != self._header(shard.rows):
            raise self.files.damaged(shard, "has a damaged header")
        return handle

    def _announce(self, starts: Indices, stops: Indices) -> None:
        size, whole = self.spec.row_bytes, self.shard_rows * self.spec.row_bytes
        ranges = _merged(starts * size // self._grain, -(-stops * size // self._grain))
        for start, stop in ranges:
            for number, first, last in pieces(start * self._grain, min(stop * self._grain, self._total), whole):
                for offset in range(first, last, _ADVICE):
                    self._will_need(number, self._origin + offset, min(_ADVICE, last - offset))

    def _will_need(self, number: int, offset: int, size: int) -> None:
        self.files.cached(self.shards[number], self._open).will_need(offset, size)

    def _gather(self, rows: Indices, out: Array) -> None:
        target, size = as_bytes(out), self.spec.row_bytes
        order = np.argsort(rows)  # shard by shard, so that each is opened once
        for place, row in zip(order.tolist(), rows[order].tolist(), strict=True):
            self._copy(row, row + 1, target[place * size : (place + 1) * size])

    def _copy(self, start: int, stop: int, out: memoryview) -> None:
        for number, first, last in pieces(start, stop, self.shard_rows):
            shard, size = self.shards[number], (last - first) * self.spec.row_bytes
            try:
                handle = self.files.cached(shard, self._open)
                handle.read_into(self._origin + first * self.spec.row_bytes, out[:size])
            except EOFError:
                raise self.files.damaged(shard, "was truncated while it was open") from None
            out = out[size:]


class MappedArray(RawArray):
    """Maps all shards into one range of addresses, whole rows apart, so that a batch is a single `np.take`.

    The maps are made through libc, because those hold no descriptor.
    """

    _maps = 0

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files, header: Header) -> None:
        super().__init__(spec, shards, files, header)
        unit = math.lcm(mmap.PAGESIZE, spec.row_bytes if len(shards) > 1 else 1)
        self._stride = -(-max(shard.size for shard in shards) // unit) * unit
        if self._stride * len(shards) > _MOST_ADDRESSES:
            raise OverflowError
        self._gap = self._stride // spec.row_bytes - self.shard_rows
        self._region = mmap.mmap(-1, self._stride * len(shards), flags=mmap.MAP_PRIVATE, prot=0)
        memory = np.frombuffer(self._region, np.uint8)
        self._address = memory.ctypes.data
        slots = (len(memory) - self._origin) // spec.row_bytes
        self._rows = np.ndarray((slots, *spec.shape), spec.dtype, memory, self._origin)
        self._inodes: dict[int, int] = {}
        self._next_check = 0.0
        self._count_maps(len(shards))
        weakref.finalize(self, self._count_maps, -len(shards))

    @staticmethod
    def has_room(maps: int) -> bool:
        return MappedArray._maps + maps <= MOST_MAPS

    @staticmethod
    def _count_maps(change: int) -> None:
        MappedArray._maps += change

    def read(self, start: int, stop: int) -> Array:
        number = start // self.shard_rows
        if not 0 < (stop - start) * self.spec.row_bytes <= mmap.PAGESIZE or (stop - 1) // self.shard_rows > number:
            return super().read(start, stop)  # one system call beats many page faults
        self._prepare([number])
        return self._rows[start + number * self._gap : stop + number * self._gap].copy()

    def _gather(self, rows: Indices, out: Array) -> None:
        numbers = rows // self.shard_rows
        if len(self._inodes) < len(self.shards) or time.monotonic() >= self._next_check:
            self._prepare(np.flatnonzero(np.bincount(numbers)).tolist())
        numbers *= self._gap
        numbers += rows
        self._rows.take(numbers, axis=0, out=out, mode="clip")  # "raise" would copy the result twice

    def _spans(self, starts: Indices, stops: Indices) -> list[Array]:
        if len(self.shards) > 1:
            return super()._spans(starts, stops)
        self._prepare([0])
        return [self._rows[a:b].copy() for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def _will_need(self, number: int, offset: int, size: int) -> None:
        if number not in self._inodes:
            self._map(number)
        slack = offset % mmap.PAGESIZE
        self._region.madvise(mmap.MADV_WILLNEED, number * self._stride + offset - slack, size + slack)

    def _prepare(self, numbers: list[int]) -> None:
        """Map these shards. Look for truncation, which would be a bus error, as often as is nearly free."""
        now = time.monotonic()
        due = now >= self._next_check
        for number in numbers:
            if number not in self._inodes:
                self._map(number)
            elif due:
                self._check(number)
        if due:
            self._next_check = max(self._next_check, now - 1) + 3e-4 * len(numbers)

    def _check(self, number: int) -> None:
        with contextlib.suppress(OSError):  # the map of a deleted or replaced file stays whole
            status = os.stat(self.shards[number].path)
            if status.st_ino == self._inodes[number]:
                self.files.check_size(self.shards[number], status.st_size)

    def _map(self, number: int) -> None:
        shard, offset = self.shards[number], number * self._stride
        handle, address = self._open(shard), self._address + offset
        if _mmap()(address, shard.size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, handle.fd, 0) != address:
            raise Damaged(f"{shard.path}: this shard cannot be mapped: {os.strerror(ctypes.get_errno())}.")
        self._region.madvise(mmap.MADV_RANDOM, offset, shard.size)  # we announce what to read ahead
        self._inodes[number] = os.fstat(handle.fd).st_ino


@functools.cache
def _mmap() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def _merged(starts: Indices, stops: Indices) -> Iterable[tuple[int, int]]:
    """Ranges in order, joined where they touch."""
    if not len(starts):
        return ()
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] > stops[:-1]
    return zip(starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist(), strict=True)
