"""Checks CSR rows, and makes them dense. Their indices and values come as bytes, so that one function serves
all types.
"""

import numpy as np

from h5convert.format.kernel.native import ByteArray, RawAddress, Vector, compiled, copy_bytes, entry, int64, pointer


@compiled
def _column(indices: RawAddress, index_bytes: int, k: int) -> int:
    if index_bytes == 2:
        return int64(pointer(indices, np.uint16)[k])
    return int64(pointer(indices, np.int32)[k] if index_bytes == 4 else pointer(indices, np.int64)[k])


@entry
def check_rows(offsets: Vector, indices: ByteArray, index_bytes: int, columns: int) -> tuple[int, bool]:
    """Return the first row with a column out of range, or -1; and whether the columns ascend within each row."""
    is_sorted = True
    for row in range(len(offsets) - 1):
        first, count = int64(indices.ctypes.data) + offsets[row] * index_bytes, offsets[row + 1] - offsets[row]
        steps_back = 0
        for k in range(1, count):
            steps_back |= _column(first, index_bytes, k) <= _column(first, index_bytes, k - 1)
        is_sorted &= not steps_back
        for k in range(0, count, 1 if steps_back else max(1, count - 1)):  # of a sorted row, only the two ends
            if not 0 <= _column(first, index_bytes, k) < columns:
                return row, False
    return -1, is_sorted


@entry
def scatter_rows(
    offsets: Vector, indices: ByteArray, index_bytes: int, values: ByteArray, value_bytes: int, dense: ByteArray
) -> None:
    """Fill the rows of `dense` from rows that have passed `check_rows`."""
    row_bytes = len(dense) // (len(offsets) - 1)
    for row in range(len(offsets) - 1):
        target = int64(dense.ctypes.data) + row * row_bytes
        for byte in range(row_bytes):  # row by row, so that the zeros are still in the CPU's cache
            pointer(target, np.uint8)[byte] = 0
        for k in range(offsets[row], offsets[row + 1]):
            column = _column(int64(indices.ctypes.data), index_bytes, k)
            source = int64(values.ctypes.data) + k * value_bytes
            if value_bytes == 4:
                copy_bytes(target + 4 * column, source, 4)
            else:
                copy_bytes(target + value_bytes * column, source, value_bytes)
