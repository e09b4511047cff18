"""Decodes zlib streams (RFC 1950 and 1951), which is what HDF5's gzip filter stores.

No wheel publishes a C interface to libdeflate, and the decoder in libblosc2 has three quarters of its speed. This one
is as fast as libdeflate.
"""

import numpy as np

from h5convert.common.memory import Array
from h5convert.format.kernel.checksums import adler32
from h5convert.format.kernel.native import Pointer, RawAddress, compiled, copy_bytes, int64, pointer, shift_right

SLACK = 64
"""The bytes behind the source that `inflate` may read, and behind the target that it may write."""

# A Huffman code is decoded by a table, which the next bits of the stream index. An entry has the number of bits
# in the code and the extra bits that follow it (bits 0 to 7), that of the code alone (8 to 11), a flag, and a value.
_LITERAL = 1 << 12
_END = 1 << 13
_LONG = 1 << 14  # the code is longer than the table's index, or it does not exist
_INVALID = 1 << 15
_FLAGS = _LITERAL | _END | _LONG | _INVALID
_WORD = 16  # bytes that are copied at once
_LONGEST_CODE = 15
_LITERAL_BITS, _DISTANCE_BITS, _LENGTH_CODE_BITS = 11, 10, 7

# A table is followed by the number of codes of each length, and then by the entries in the order of their codes.
_COUNTS = 1 << _LITERAL_BITS
_SORTED = _COUNTS + 2 * (_LONGEST_CODE + 1)
_TABLE_BYTES = 4 * (_SORTED + 288)
_FUSED = 2 * _TABLE_BYTES + 512  # behind two tables, and the length of each symbol's code
_EACH_BYTE = _FUSED + (8 << _LITERAL_BITS)
TABLE_ROOM = _EACH_BYTE + 512
"""The scratch memory that `inflate` needs."""


def _with_extra_bits(first: int, extra_bits: list[int]) -> list[int]:
    """Return the entries of symbols that stand for consecutive ranges of values, from `first` on."""
    firsts = np.cumsum([first, *(1 << bits for bits in extra_bits[:-1])]).tolist()
    return [value << 16 | bits for value, bits in zip(firsts, extra_bits, strict=True)]


_LITERALS_AND_LENGTHS = np.array(
    [byte << 16 | _LITERAL for byte in range(256)]
    + [_END, *_with_extra_bits(3, [max(0, k // 4 - 1) for k in range(28)]), 258 << 16, _INVALID, _INVALID]
)
_DISTANCES = np.array([*_with_extra_bits(1, [max(0, k // 2 - 1) for k in range(30)]), _INVALID, _INVALID])
_LENGTH_CODES = np.array([symbol << 16 for symbol in range(16)] + [16 << 16 | 2, 17 << 16 | 3, 18 << 16 | 7])
_LENGTH_CODE_ORDER = np.array([16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15])
_FIXED_LENGTHS = np.repeat([8, 9, 7, 8, 5], [144, 112, 24, 8, 32])
_REVERSED = np.array([int(f"{code:011b}"[::-1], 2) for code in range(1 << _LITERAL_BITS)], np.uint16)


@compiled
def inflate(source: RawAddress, size: int, target: RawAddress, room: int, scratch: RawAddress) -> int:
    """Decode a stream into at most `room` bytes, and return their number; or -1 if the stream is damaged."""
    method, flags = pointer(source, np.uint8)[0], pointer(source, np.uint8)[1]
    if size < 6 or method & 15 != 8 or method >> 4 > 7 or flags & 32 or (method * 256 + flags) % 31:
        return -1
    at, end = 8 * (source + 2), 8 * (source + size - 4)  # in bits
    out, limit = target, target + room
    for byte in range(256):
        pointer(scratch + _EACH_BYTE, np.uint8)[byte] = byte
    is_last = 0
    while not is_last:
        is_last, block_type = _peek(at) & 1, _peek(at + 1) & 3
        at += 3
        if block_type == 0:  # stored as it is
            at = (at + 7 & ~7) + 32
            length = _peek(at - 32) & 0xFFFF
            if length != ~_peek(at - 16) & 0xFFFF or at + 8 * length > end or out + length > limit:
                return -1
            copy_bytes(out, at >> 3, length)
            at, out = at + 8 * length, out + length
            continue
        at = _read_tables(at, end, block_type, scratch)
        if at >= 0:
            _fuse(scratch)
            at, out = _decode_block(at, end, target, out, limit, scratch)
        if at < 0 or at > end or out > limit:
            return -1
    stated = 0
    for k in range(4):
        stated = stated << 8 | pointer(at + 7 >> 3, np.uint8)[k]
    return out - target if stated == adler32(target, out - target) else -1


@compiled
def _peek(at: int) -> int:
    """Return the next 56 bits or more, from an address in bits."""
    return int(pointer(at >> 3, np.int64)[0] >> (at & 7))


@compiled
def _extra(entry: int, bits: int) -> int:
    """Return the extra bits behind the code with which `bits` begins."""
    return (bits & (1 << (entry & 63)) - 1) >> (entry >> 8 & 15)


@compiled
def _read_tables(at: int, end: int, block_type: int, scratch: RawAddress) -> int:
    """Build the two tables of a block from its header. Return where its data starts, or -1."""
    literals, distances = pointer(scratch, np.int32), pointer(scratch + _TABLE_BYTES, np.int32)
    lengths_at = scratch + 2 * _TABLE_BYTES
    lengths = pointer(lengths_at, np.uint8)
    literal_count, distance_count = 288, 32
    if block_type == 1:
        for symbol in range(literal_count + distance_count):
            lengths[symbol] = _FIXED_LENGTHS[symbol]
    else:  # the lengths of the codes are themselves Huffman coded
        literal_count, distance_count = 257 + (_peek(at) & 31), 1 + (_peek(at + 5) & 31)
        listed = 4 + (_peek(at + 10) & 15)
        for k in range(19):
            lengths[_LENGTH_CODE_ORDER[k]] = _peek(at + 14 + 3 * k) & 7 if k < listed else 0
        at += 14 + 3 * listed
        if block_type == 3 or not _build(distances, int64(_LENGTH_CODE_BITS), lengths, int64(19), _LENGTH_CODES):
            return -1
        done = 0
        while done < literal_count + distance_count:
            entry = int64(distances[_peek(at) & (1 << _LENGTH_CODE_BITS) - 1])
            symbol, extra = entry >> 16, _extra(entry, _peek(at))
            at += entry & 63
            repeats = 1 if symbol < 16 else 3 + extra if symbol < 18 else 11 + extra
            if entry & _LONG or at > end or (symbol == 16 and not done):
                return -1
            if done + repeats > literal_count + distance_count:
                return -1
            length = symbol if symbol < 16 else int64(lengths[done - 1]) if symbol == 16 else 0
            for k in range(done, done + repeats):
                lengths[k] = length
            done += repeats
    distance_lengths = pointer(lengths_at + literal_count, np.uint8)
    is_sound = _build(literals, int64(_LITERAL_BITS), lengths, literal_count, _LITERALS_AND_LENGTHS)
    return (
        at
        if is_sound and _build(distances, int64(_DISTANCE_BITS), distance_lengths, distance_count, _DISTANCES)
        else -1
    )


@compiled
def _build(table: Pointer, index_bits: int, lengths: Pointer, symbols: int, meanings: Array) -> bool:
    """Fill a table from the length of each symbol's code. Return False if there are more codes than bits allow."""
    nexts = _COUNTS + _LONGEST_CODE + 1  # for each length, where its next entry goes among the sorted ones
    for length in range(_LONGEST_CODE + 1):
        table[_COUNTS + length] = 0
    for symbol in range(symbols):
        table[_COUNTS + lengths[symbol]] += 1
    unused, place = 1, _SORTED
    for length in range(1, _LONGEST_CODE + 1):
        unused = 2 * unused - table[_COUNTS + length]
        table[nexts + length] = place
        place += table[_COUNTS + length]
    if unused < 0:
        return False
    for symbol in range(symbols):
        length = int64(lengths[symbol])
        if length > 0:
            table[table[nexts + length]] = meanings[symbol] + (length << 8 | length)
            table[nexts + length] += 1

    # The table is doubled for each further bit of its index, and then gains the codes of that length.
    table[0] = _LONG
    code, place = 0, _SORTED
    for length in range(1, index_bits + 1):
        half = 1 << length - 1
        for k in range(half):
            table[half + k] = table[k]
        for _ in range(table[_COUNTS + length]):
            table[_REVERSED[code << _LITERAL_BITS - length]] = table[place]
            code, place = code + 1, place + 1
        code *= 2
    return True


@compiled
def _long_entry(table: Pointer, bits: int) -> int:
    """Find a code that is too long for its table, bit by bit. Such codes are long because they are rare."""
    code, place = 0, _SORTED  # the code, counted from the first of its length
    for length in range(1, _LONGEST_CODE + 1):
        code = 2 * code + (bits >> length - 1 & 1)
        count = int64(table[_COUNTS + length])
        if code < count:
            return int64(table[place + code])
        code, place = code - count, place + count
    return _INVALID


@compiled
def _fuse(scratch: RawAddress) -> None:
    """Build the table that decodes a literal, or a short match with its distance, in a single step.

    Its entries are like the others, but have the length in bits 16 to 23, and the least distance from bit 32 on. A
    literal is a match of length 1 from a list of all bytes. An entry of 0 leaves the symbol to the other two tables.
    """
    literals, distances = pointer(scratch, np.int32), pointer(scratch + _TABLE_BYTES, np.int32)
    for bits in range(1 << _LITERAL_BITS):
        first = int64(literals[bits])
        used, length = first & 63, (first >> 16) + _extra(first, bits)
        second = int64(distances[bits >> used & (1 << _DISTANCE_BITS) - 1])
        code_bits, least = used + (second >> 8 & 15), second >> 16
        is_short = (
            ((first | second) & _FLAGS == 0) & (code_bits <= _LITERAL_BITS) & (length <= _WORD) & (least >= _WORD)
        )
        as_match = least << 32 | length << 16 | code_bits << 8 | used + (second & 63)
        as_literal = -length << 32 | 1 << 16 | first & 0xFFFF
        pointer(scratch + _FUSED, np.int64)[bits] = as_literal if first & _LITERAL else as_match if is_short else 0


@compiled
def _decode_block(
    at: int, end: int, target: RawAddress, out: RawAddress, limit: RawAddress, scratch: RawAddress
) -> tuple[int, int]:
    """Decode symbols up to the end of a block. Return the new `at` and `out`, with -1 for the first on damage."""
    literals, distances = pointer(scratch, np.int32), pointer(scratch + _TABLE_BYTES, np.int32)
    fused = pointer(scratch + _FUSED, np.int64)
    # `bits` holds the next `count` bits of the stream, and `source` is where the bits after those begin.
    # Only the low six bits of `count` matter, so a whole entry can be subtracted from it.
    bits, count, source = shift_right(pointer(at >> 3, np.int64)[0], at & 7), 56 - (at & 7), (at >> 3) + 7
    while source <= (end >> 3) + 8 and out <= limit:
        entry = fused[bits & (1 << _LITERAL_BITS) - 1]
        bits |= pointer(source, np.int64)[0] << (count & 63)  # now there are enough for a length and its distance
        source += ~count >> 3 & 7
        count |= 56
        if entry:  # the CPU cannot predict whether a literal or a match comes next, so both go the same way
            distance = (entry >> 32) + _extra(entry, bits)
            if distance > out - target:
                break
            copy_bytes(out, (scratch + _EACH_BYTE if entry & _LITERAL else out) - distance, _WORD)
            bits, count, out = shift_right(bits, entry & 63), count - entry, out + (entry >> 16 & 255)
            continue

        entry = int64(literals[bits & (1 << _LITERAL_BITS) - 1])
        entry = _long_entry(literals, bits) if entry & _LONG else entry
        value = (entry >> 16) + _extra(entry, bits)
        bits, count = shift_right(bits, entry & 63), count - entry
        if entry & _LITERAL:
            pointer(out, np.uint8)[0] = value
            out += 1
            continue
        if entry & _FLAGS:
            return 8 * source - (count & 63) if entry & _END else -1, out
        entry = int64(distances[bits & (1 << _DISTANCE_BITS) - 1])
        entry = _long_entry(distances, bits) if entry & _LONG else entry
        distance = (entry >> 16) + _extra(entry, bits)
        bits, count = shift_right(bits, entry & 63), count - entry
        if entry & _FLAGS or distance > out - target or out + value > limit:
            break
        _repeat(out, distance, value)
        out += value
    return -1, out


@compiled
def _repeat(out: RawAddress, distance: int, length: int) -> None:
    """Copy a match in whole words, which may run into the slack. Only what lies before `out` is of use in each."""
    stop = out + length
    if distance == 1:
        word = int64(pointer(out - 1, np.uint8)[0]) * 0x0101010101010101
        for k in range(length + 7 >> 3):
            pointer(out, np.int64)[k] = word
        return
    while out < stop:
        first, second = pointer(out - distance, np.int64)[0], pointer(out - distance, np.int64)[1]
        pointer(out, np.int64)[0], pointer(out, np.int64)[1] = first, second
        out += min(distance, _WORD)
