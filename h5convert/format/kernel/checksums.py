"""The three checksums that chunks carry: Zarr's CRC-32C, HDF5's Fletcher-32, and zlib's Adler-32."""

import numpy as np

from h5convert.common.memory import Array
from h5convert.format.kernel.native import RawAddress, compiled, int64, pointer, shift_right

_CASTAGNOLI = 0x82F63B78
_TAIL_WORDS = 209
_FOLDED_AT_ONCE = 64  # no word depends on another that is this close
CRC_ROOM = 16 * _TAIL_WORDS
"""The scratch memory that `crc32c` needs, beyond the size of the data."""

_SUMMED_AT_ONCE = 2048  # few enough that the sums fit 32 bits, which lets the loop use more lanes


def _crc_tables() -> Array:
    """Return the CRC of each byte when 0 to 7 zero bytes follow it."""
    crcs, tables = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            crcs = (crcs >> 1) ^ ((crcs & 1) * np.uint32(_CASTAGNOLI))
        tables.append(crcs)
    return np.array(tables)


_CRC_TABLES = _crc_tables()


@compiled
def crc32c(source: RawAddress, size: int, scratch: RawAddress) -> int:
    """Return the CRC-32C of some bytes.

    Tables alone would take a third as long as LZ4 does. So the data is first shortened to 209 words that have the same
    CRC, by XORs that any CPU does in wide vectors: x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of the
    CRC's polynomial, and stays one if each power of x stands for a whole word.
    """
    crc = 0xFFFFFFFF
    words, folded = size // 8, size // 8 - _TAIL_WORDS
    data = pointer(source, np.int64)
    if folded > 0:
        rests = scratch + 8 * _TAIL_WORDS
        for k in range(_TAIL_WORDS):
            pointer(scratch, np.int64)[k] = 0
        pointer(scratch, np.int64)[0] = crc  # from where it is folded into the first word alone
        for start in range(0, folded, _FOLDED_AT_ONCE):
            _fold(rests + 8 * start, source + 8 * start, rests + 8 * start, min(_FOLDED_AT_ONCE, folded - start))
        for k in range(folded, words):
            pointer(rests, np.int64)[k] = 0
        _fold(rests + 8 * words, source + 8 * folded, rests + 8 * folded, words - folded)
        data, words, crc = pointer(rests + 8 * words, np.int64), _TAIL_WORDS, 0
    for k in range(words):
        word, crc = data[k] ^ crc, 0
        for byte in range(8):
            crc ^= _CRC_TABLES[7 - byte, shift_right(word, 8 * byte) & 255]
    for k in range(size - size % 8, size):
        crc = _CRC_TABLES[0, (crc ^ pointer(source, np.uint8)[k]) & 255] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


@compiled
def _fold(target: RawAddress, source: RawAddress, rests: RawAddress, words: int) -> None:
    """XOR each word with the five earlier results that the polynomial names."""
    out, data, earlier = pointer(target, np.int64), pointer(source, np.int64), pointer(rests - 8 * 209, np.int64)
    for k in range(words):
        out[k] = data[k] ^ earlier[k] ^ earlier[k + 14] ^ earlier[k + 39] ^ earlier[k + 54] ^ earlier[k + 144]


@compiled
def fletcher32(source: RawAddress, size: int) -> int:
    """Return the checksum of HDF5's filter, which sums big-endian 16-bit words. An odd last byte is a high one."""
    data = pointer(source, np.uint8)
    first = second = 0
    for start in range(0, size // 2, _SUMMED_AT_ONCE):
        count = min(_SUMMED_AT_ONCE, size // 2 - start)
        second += count * first
        for k in range(count):
            word = int64(data[2 * (start + k)]) << 8 | data[2 * (start + k) + 1]
            first += word
            second += (count - k) * word
        first, second = _ones_complement(first), _ones_complement(second)
    if size % 2:
        first += int64(data[size - 1]) << 8
        second += first
    return int(_ones_complement(second) << 16 | _ones_complement(first))


@compiled
def _ones_complement(total: int) -> int:
    """Reduce a sum modulo 65,535, to which only 0 gives 0."""
    return (total - 1) % 0xFFFF + 1 if total else 0


@compiled
def adler32(source: RawAddress, size: int) -> int:
    first, second = 1, 0
    for start in range(0, size, _SUMMED_AT_ONCE):
        data, count = pointer(source + start, np.uint8), min(_SUMMED_AT_ONCE, size - start)
        plain = weighted = np.int32(0)
        for k in range(count):
            plain = np.int32(plain + data[k])
            weighted = np.int32(weighted + np.int32(count - k) * data[k])
        first, second = (first + int(plain)) % 65521, (second + count * first + int(weighted)) % 65521
    return second << 16 | first
