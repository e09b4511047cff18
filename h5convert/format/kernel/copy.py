"""Copies into a batch: pieces of chunks, which it decodes on the way, and runs of plain bytes."""

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.format import libblosc
from h5convert.format.kernel.cut import hashed
from h5convert.format.kernel.decode import BUFFERS, SPARE, decode
from h5convert.format.kernel.native import (
    ByteArray,
    Cube,
    RawAddress,
    Vector,
    atomic_add,
    atomic_swap,
    compiled,
    copy_bytes,
    entry,
    int64,
    pointer,
    prefetch,
)
from h5convert.format.pieces import SKIPPED_SHIFT, ChunkEntries, Generation, Pieces, StoredChunks

_FETCHED_AHEAD = 1024  # bytes. From there on, the CPU sees the pattern
_LINE = 64  # of the CPU's cache. Each kept chunk starts at one, behind a line with its key


def copy_pieces(
    pieces: Pieces, entries: ChunkEntries, stored: StoredChunks, pipelines: Indices, table: int, kept: Generation
) -> int:
    """Copy as many pieces as `stored` has places. Return how many were copied before the first whose chunk is damaged.

    Chunks of which only a part is wanted are added to `kept` while it has room, under the number of their `table`.
    """
    described = (entries.offsets, entries.sizes, entries.decoded_sizes, entries.codecs, pipelines)
    done: int = _copy_pieces(*pieces, *stored, *described, table, *kept, libblosc.context())
    return done


# Chunks that stay decoded. A generation is only ever added to, so threads share it without a lock.


@compiled
def _slot_of(slots: Indices, table: int, chunk: int) -> RawAddress:
    """Return the address of a chunk's slot in a hash table. The first number is no slot: it counts the bytes in use."""
    return int64(slots.ctypes.data) + 8 * (1 + hashed(chunk + (table << 40), len(slots) - 1))


@compiled
def _find(slots: Indices, table: int, chunk: int) -> RawAddress:
    """Return the address of a chunk that is kept, or 0."""
    address = atomic_add(_slot_of(slots, table, chunk), 0)
    key = pointer(address - 16, np.int64)
    return address if address and key[0] == table and key[1] == chunk else 0


@compiled
def _reserve(slots: Indices, memory: Array, size: int) -> RawAddress:
    """Return room for a chunk, or 0 if the generation is full."""
    needed = size + _LINE + -size % _LINE
    start = atomic_add(slots.ctypes.data, needed) + -int64(memory.ctypes.data) % _LINE
    return (int64(memory.ctypes.data) + start + _LINE) if start + needed <= len(memory) else 0


@compiled
def _keep(slots: Indices, table: int, chunk: int, address: RawAddress) -> None:
    key = pointer(address - 16, np.int64)
    key[0], key[1] = table, chunk
    atomic_swap(_slot_of(slots, table, chunk), address)


@entry
def find_kept(
    chunks: Vector, sizes: Vector, decoded_sizes: Vector, table: int, slots: Vector, earlier_slots: Vector
) -> tuple[Indices, int]:
    """Return the address of each piece's chunk, or 0 if that is not kept; and the room that keeping the
    others takes.
    """
    found, missing = np.empty(len(chunks), np.int64), 0
    for k in range(len(chunks)):
        if k and chunks[k] == chunks[k - 1]:
            found[k] = found[k - 1]
            continue
        found[k] = _find(slots, table, chunks[k]) or _find(earlier_slots, table, chunks[k])
        if not found[k] and sizes[k] < decoded_sizes[k]:
            missing += decoded_sizes[k] + 2 * _LINE
    return found, missing


# Copying


@compiled
def _copy_line(target: RawAddress, source: RawAddress, size: int) -> None:
    """Copy bytes. The lines of a tile are so short that a call to memcpy would double the time."""
    if size > 128 or size < 8:
        copy_bytes(target, source, size)
    elif size >= 32:
        copy_bytes(target, source, 32)
        copy_bytes(target + size - 32, source + size - 32, 32)
        if size > 64:
            copy_bytes(target + 32, source + 32, 32)
            copy_bytes(target + size - 64, source + size - 64, 32)
    else:
        for start in range(0, size - 8, 8):
            copy_bytes(target + start, source + start, 8)
        copy_bytes(target + size - 8, source + size - 8, 8)


@compiled
def _copy_lines(target: RawAddress, source: RawAddress, size: int, axes: Indices) -> None:
    """Copy a line for each index of the axes, each of which has a length, a stride in the source, and one in
    the target.
    """
    last = len(axes) - 1
    if last < 0:
        _copy_line(target, source, size)
        return
    planes = 1
    for axis in range(last):
        planes *= axes[axis, 0]
    lines, source_stride, target_stride = axes[last, 0], axes[last, 1], axes[last, 2]
    for plane in range(planes):
        rest, origin, place = plane, source, target
        for axis in range(last - 1, -1, -1):
            rest, index = rest // axes[axis, 0], rest % axes[axis, 0]
            origin, place = origin + index * axes[axis, 1], place + index * axes[axis, 2]
        for line in range(lines):
            _copy_line(place + line * target_stride, origin + line * source_stride, size)


@entry
def _copy_pieces(
    chunks: Vector,
    starts: Vector,
    sizes: Vector,
    targets: Vector,
    axes: Cube,
    memory: ByteArray,
    places: Vector,
    found: Vector,
    fills: Vector,
    stored_sizes: Vector,
    decoded_sizes: Vector,
    codecs: Vector,
    pipelines: Cube,
    table: int,
    slots: Vector,
    kept: ByteArray,
    context: RawAddress,
) -> int:
    room = 0
    for k in range(len(places)):
        room = max(room, stored_sizes[k], decoded_sizes[k])
    room += SPARE + -(room + SPARE) % _LINE
    buffers = np.empty((BUFFERS + 1) * room + _LINE, np.uint8)
    scratch = int64(buffers.ctypes.data) + -int64(buffers.ctypes.data) % _LINE
    decoded, done = 0, 0  # the address of the latest chunk

    for k in range(len(places)):
        source, size, decoded_size = int64(memory.ctypes.data) + places[k], stored_sizes[k], decoded_sizes[k]
        pipeline, skipped = pipelines[codecs[k] >> SKIPPED_SHIFT], codecs[k] & (1 << SKIPPED_SHIFT) - 1
        reach, volume = starts[k] + sizes[k], sizes[k]
        for axis in range(axes.shape[1]):
            reach, volume = reach + (axes[k, axis, 0] - 1) * axes[k, axis, 1], volume * axes[k, axis, 0]
        if starts[k] < 0 or reach > decoded_size:
            break
        if not found[k] and size and not (size > 0 and 0 <= places[k] <= len(memory) - size):
            break

        if k + 1 < len(places):  # the next piece lies anywhere, so its wait for memory is spent on this one
            coming = found[k + 1] + starts[k + 1] if found[k + 1] else int64(memory.ctypes.data) + places[k + 1]
            for line in range(0, _FETCHED_AHEAD, _LINE):
                prefetch(coming + line)
        if not k or chunks[k] != chunks[k - 1]:
            has_filters = pipeline[0, 0] != 0
            decoded = found[k] or (source if size >= decoded_size and not has_filters else 0)
            decoded = decoded or _find(slots, table, chunks[k])  # another thread may have been quicker
        if not decoded:
            # A chunk that is wanted whole goes straight to its target. Of any other, the rest may be wanted soon.
            is_whole = sizes[k] == decoded_size
            reserved = 0 if is_whole or volume == decoded_size else _reserve(slots, kept, decoded_size)
            decoded = targets[k] if is_whole else reserved or scratch + BUFFERS * room
            if not size:
                for byte in range(decoded_size):
                    pointer(decoded, np.uint8)[byte] = fills[k] >> 8 * (byte & 7)
            elif not decode(source, size, pipeline, skipped, decoded, decoded_size, scratch, room, context):
                break
            if reserved:
                _keep(slots, table, chunks[k], reserved)
        if decoded != targets[k]:
            _copy_lines(targets[k], decoded + starts[k], sizes[k], axes[k])
        done += 1
    buffers[0] = 0  # numba frees an array behind its last use
    return done


@entry
def copy_runs(source: ByteArray, starts: Vector, sizes: Vector, target: ByteArray, places: Vector) -> int:
    """`target[place : place + size] = source[start : start + size]` for each run. Return how many lay within bounds."""
    for k in range(len(starts)):
        size = sizes[k]
        prefetch(int64(source.ctypes.data) + starts[min(k + 4, len(starts) - 1)])
        if size < 0 or not 0 <= starts[k] <= len(source) - size or not 0 <= places[k] <= len(target) - size:
            return k
        _copy_line(int64(target.ctypes.data) + places[k], int64(source.ctypes.data) + starts[k], size)
    return len(starts)
