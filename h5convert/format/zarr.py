"""Zarr v3 shards: inner chunks of whole rows, in order, and then their index."""

from collections.abc import Sequence

import numpy as np

from h5convert.common.memory import Array, Indices, as_bytes
from h5convert.format.base import ArraySpec, ParallelMap, ShardFile, ShardWriter, StoredArray, pieces
from h5convert.format.codecs import codec
from h5convert.format.crc import with_crc, without_crc
from h5convert.format.files import Files, Handle

_EMPTY = 2**64 - 1


class ZarrWriter(ShardWriter):
    def __init__(self, path: str, spec: ArraySpec, parallel_map: ParallelMap) -> None:
        super().__init__(path, spec)
        self._encode = codec(str(spec.codec), spec.dtype.itemsize).encode
        self._parallel_map = parallel_map
        self._chunk_bytes = spec.chunk_rows * spec.row_bytes
        self._pending = bytearray()
        self._sizes: list[int] = []

    def _append(self, data: memoryview) -> None:
        size = self._chunk_bytes
        if self._pending:
            missing = size - len(self._pending)
            self._pending += data[:missing]
            data = data[missing:]
            if len(self._pending) < size:
                return
            self._emit([bytes(self._pending)])
        whole = len(data) - len(data) % size
        step = size * max(16, (4 << 20) // size)  # bounds the encoded bytes in memory
        for start in range(0, whole, step):
            self._emit([data[at : at + size] for at in range(start, min(start + step, whole), size)])
        self._pending = bytearray(data[whole:])

    def _emit(self, chunks: Sequence[bytes | memoryview]) -> None:
        encoded = self._parallel_map(self._encode, chunks)
        self._sizes += map(len, encoded)
        for data in encoded:
            self._write(data)

    def _complete(self) -> str:
        if self._pending:
            self._emit([bytes(self._pending.ljust(self._chunk_bytes, b"\0"))])
        index = np.full((self.spec.chunks_per_shard(self.rows), 2), _EMPTY, "<u8")
        used = index[: len(self._sizes)]
        used[:, 1] = self._sizes
        used[:, 0] = np.cumsum(used[:, 1]) - used[:, 1]
        self._write(with_crc(index.tobytes()))
        return self._hasher.hexdigest()


class CompressedArray(StoredArray):
    def __init__(self, spec: ArraySpec, shards: Sequence[ShardFile], files: Files) -> None:
        super().__init__(spec, shards, files)
        self._decode = codec(str(spec.codec), spec.dtype.itemsize).decode
        self._chunk_bytes = spec.chunk_rows * spec.row_bytes
        self._per_shard = self.shard_rows // spec.chunk_rows
        self._token = object()

    def _open(self, shard: ShardFile) -> Handle:
        handle, size = self.files.open(shard), 16 * self._per_shard + 4
        try:
            index = without_crc(handle.read(max(shard.size - size, 0), size))
        except (ValueError, EOFError):
            raise self.files.damaged(shard, "has a damaged index") from None
        used = -(-shard.rows // self.spec.chunk_rows)
        handle.index = np.frombuffer(index, "<u8", 2 * used).copy()
        if (handle.index > shard.size).any():
            raise self.files.damaged(shard, "lacks some of its chunks")
        return handle

    def _locate(self, chunk: int) -> tuple[Handle, int, int]:
        number, slot = divmod(chunk, self._per_shard)
        handle = self.files.cached(self.shards[number], self._open)
        return handle, handle.index.item(2 * slot), handle.index.item(2 * slot + 1)

    def _chunk(self, chunk: int) -> bytes:
        key = (self._token, chunk)
        if data := self.files.decoded.get(key):
            return data
        handle, offset, size = self._locate(chunk)
        try:
            data = self._decode(handle.read(offset, size), self._chunk_bytes)
            if len(data) != self._chunk_bytes:
                raise ValueError("wrong length")
        except (ValueError, EOFError) as error:
            shard = self.shards[chunk // self._per_shard]
            cause = "was truncated while it was open" if isinstance(error, EOFError) else "has a damaged chunk"
            raise self.files.damaged(shard, cause) from None
        return self.files.decoded.put(key, data, len(data)) if self.spec.chunk_rows > 1 else data

    def _announce(self, starts: Indices, stops: Indices) -> None:
        firsts, lasts = starts // self.spec.chunk_rows, (stops - 1) // self.spec.chunk_rows
        for first, last in sorted(set(zip(firsts.tolist(), lasts.tolist(), strict=True))):
            for chunk in range(first, last + 1):
                if self.files.decoded.get((self._token, chunk)) is None:
                    handle, offset, size = self._locate(chunk)
                    handle.will_need(offset, size)

    def _gather(self, rows: Indices, out: Array) -> None:
        target, size = as_bytes(out), self.spec.row_bytes
        order = np.argsort(rows)
        # Start at a random chunk, or threads with batches from the same blocks decode each in lockstep.
        order = np.roll(order, -int(order.argmin()))
        chunks, within = np.divmod(rows[order], self.spec.chunk_rows)
        current, data = -1, memoryview(b"")
        for chunk, source, place in zip(
            chunks.tolist(), (within * size).tolist(), (order * size).tolist(), strict=True
        ):
            if chunk != current:
                current, data = chunk, memoryview(self._chunk(chunk))
            target[place : place + size] = data[source : source + size]

    def _copy(self, start: int, stop: int, out: memoryview) -> None:
        size = self.spec.row_bytes
        for chunk, first, last in pieces(start * size, stop * size, self._chunk_bytes):
            out[: last - first] = memoryview(self._chunk(chunk))[first:last]
            out = out[last - first :]
