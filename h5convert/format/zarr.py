"""Zarr v3 shards: inner chunks of whole rows, in order and without gaps, and then their index."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.runs import ceil_divide, expand, groups, merge
from h5convert.format.base import ArraySpec, ByteRanges, ParallelMap, ShardFile, ShardWriter
from h5convert.format.codecs import UNCOMPRESSED, Bytes, codec
from h5convert.format.files import Files, Handle
from h5convert.format.mapped import open_uncompressed
from h5convert.format.stored import Extents, StoredArray
from h5convert.format.zarr_index import index_blocks, read_index
from h5convert.storage.new_file import NewFile

# Chunks are encoded in batches: few enough bytes to hold, and yet enough chunks for all threads.
ENCODE_BATCH_BYTES = 4 << 20
ENCODE_BATCH_CHUNKS = 16


T = TypeVar("T")


def make_writer(file: NewFile, spec: ArraySpec, rows: int | None, parallel_map: ParallelMap) -> ShardWriter:
    return ZarrWriter(file, spec, parallel_map)


def make_reader(spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> StoredArray:
    if spec.codec == UNCOMPRESSED:  # the rows lie as in an npy file that has no header
        return open_uncompressed(spec, shards, files, lambda rows: b"")
    return CompressedArray(spec, shards, files)


class ZarrWriter(ShardWriter):
    def __init__(self, file: NewFile, spec: ArraySpec, parallel_map: ParallelMap) -> None:
        super().__init__(file, spec)
        self._encode = codec(str(spec.codec), spec.dtype.itemsize).encode
        self._parallel_map = parallel_map
        self._partial_chunk = bytearray()
        self._chunk_sizes: list[int] = []

    def _append(self, data: memoryview) -> None:
        chunk_bytes = self.spec.chunk_bytes
        if self._partial_chunk:
            missing = chunk_bytes - len(self._partial_chunk)
            self._partial_chunk += data[:missing]
            data = data[missing:]
            if len(self._partial_chunk) < chunk_bytes:
                return
            self._write_chunks([bytes(self._partial_chunk)])
        whole_bytes = len(data) - len(data) % chunk_bytes
        batch_bytes = chunk_bytes * max(ENCODE_BATCH_CHUNKS, ENCODE_BATCH_BYTES // chunk_bytes)
        for batch_start in range(0, whole_bytes, batch_bytes):
            starts = range(batch_start, min(batch_start + batch_bytes, whole_bytes), chunk_bytes)
            self._write_chunks([data[start : start + chunk_bytes] for start in starts])
        self._partial_chunk = bytearray(data[whole_bytes:])

    def _write_chunks(self, chunks: Sequence[Bytes]) -> None:
        for encoded in self._parallel_map(self._encode, chunks):
            self._chunk_sizes.append(len(encoded))
            self._write(encoded)

    def _complete(self) -> None:
        if self._partial_chunk:  # Zarr has no short chunks
            self._write_chunks([bytes(self._partial_chunk.ljust(self.spec.chunk_bytes, b"\0"))])
        for block in index_blocks(self._chunk_sizes, self.spec.chunks_per_shard(self.rows)):
            self._write(block)


class CompressedArray(StoredArray):
    """Decodes the chunks that hold the rows, and keeps the latest in the output's cache."""

    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> None:
        super().__init__(spec, shards, files)
        self._decode = codec(str(spec.codec), spec.dtype.itemsize).decode
        self._token = object()  # tells our chunks from those of the other arrays in that cache

    def _open(self, shard: ShardFile) -> Handle:
        def with_index() -> Handle:
            handle = self.files.open(shard)
            used = ceil_divide(shard.rows, self.spec.chunk_rows)
            handle.index = read_index(handle, shard.size, self.spec.chunks_per_shard(shard.rows), used)
            return handle

        return self._checked(shard, "index", with_index)

    def _checked(self, shard: ShardFile, part: str, read: Callable[..., T], *arguments: object) -> T:
        """The result of `read`, which raises ValueError for damage. A cached copy is blamed before the shard is."""
        try:
            try:
                return read(*arguments)
            except ValueError:
                if not self.files.drop_bad_copies(shard):
                    raise
            return read(*arguments)
        except ValueError:
            raise self.files.damaged(shard, f"has a damaged {part}") from None
        except (EOFError, OSError) as error:
            raise self._unreadable(shard, error) from None

    def _decoded(self, shard: ShardFile, slot: int) -> bytes:
        handle = self.files.cached(shard, self._open)
        encoded = handle.read(handle.index.item(slot, 0), handle.index.item(slot, 1))
        return self._decode(encoded, self.spec.chunk_bytes)

    def _chunk(self, number: int, slot: int, keep: bool) -> bytes:
        """A chunk of a shard, decoded."""
        key = (self._token, number, slot)
        data = self.files.decoded.get(key)
        if data is not None:
            return data
        shard = self.shards[number]
        data = self._checked(shard, "chunk", self._decoded, shard, slot)
        if len(data) != self.spec.chunk_bytes:
            raise self.files.damaged(shard, "has a chunk of the wrong length")
        if keep:
            self.files.decoded.put(key, data, len(data))
        return data

    def _copy(self, number: int, start: int, target: memoryview) -> None:
        keep = self.spec.chunk_rows > 1  # a chunk of one row holds nothing that a later row could use
        slot, skip = divmod(start, self.spec.chunk_bytes)
        while target.nbytes:
            piece = memoryview(self._chunk(number, slot, keep))[skip : skip + target.nbytes]
            target[: piece.nbytes] = piece
            target = target[piece.nbytes :]
            slot += 1
            skip = 0

    def _copy_extents(self, extents: Extents, target: Array, places: Indices) -> None:
        # In the order of the files, so that each chunk is decoded once; but from the batch's first row on and round,
        # or threads with batches from the same blocks would decode each chunk in lockstep.
        order = np.lexsort((extents.starts, extents.shards))
        order = np.roll(order, -int(order.argmin()))
        chunk_bytes = self.spec.chunk_bytes
        slots, skips = np.divmod(extents.starts[order], chunk_bytes)
        columns = (extents.shards[order], slots, skips, extents.sizes[order], places[order])
        keep = self.spec.chunk_rows > 1
        view = target.data
        chunk, chunk_number, chunk_slot = memoryview(b""), -1, -1
        for number, slot, skip, size, place in zip(*(column.tolist() for column in columns), strict=True):
            if skip + size > chunk_bytes:
                self._copy(number, slot * chunk_bytes + skip, view[place : place + size])
                continue
            if slot != chunk_slot or number != chunk_number:
                chunk, chunk_number, chunk_slot = memoryview(self._chunk(number, slot, keep)), number, slot
            view[place : place + size] = chunk[skip : skip + size]

    def _bytes(self, number: int, start: int, size: int) -> memoryview:
        slot, skip = divmod(start, self.spec.chunk_bytes)
        if skip + size > self.spec.chunk_bytes:
            return super()._bytes(number, start, size)
        return memoryview(self._chunk(number, slot, keep=True))[skip : skip + size]

    def _free_gap(self) -> int:
        return self.spec.chunk_bytes  # a shorter gap holds no whole chunk, so it is decoded in any case

    def _slots(self, extents: Extents) -> Iterator[tuple[int, Indices]]:
        """The number of each shard that the extents touch, and its chunks that they touch."""
        first_slots = extents.starts // self.spec.chunk_bytes
        end_slots = (extents.starts + extents.sizes - 1) // self.spec.chunk_bytes + 1
        for number, members in groups(extents.shards):
            firsts, ends = merge(first_slots[members], end_slots[members])
            yield number, expand(firsts, ends - firsts)

    def _ranges(self, extents: Extents) -> Iterator[ByteRanges]:
        for number, slots in self._slots(extents):
            shard = self.shards[number]
            offsets, sizes = self.files.cached(shard, self._open).index[slots].T
            yield ByteRanges(shard, *merge(offsets, offsets + sizes))

    def _announce(self, extents: Extents) -> None:
        for number, slots in self._slots(extents):
            shard = self.shards[number]
            for slot in slots.tolist():
                if self.files.decoded.get((self._token, number, slot)) is not None:
                    continue
                handle = self.files.cached(shard, self._open)
                try:
                    handle.will_need(handle.index.item(slot, 0), handle.index.item(slot, 1))
                except OSError as error:
                    raise self._unreadable(shard, error) from None
