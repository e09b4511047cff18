"""npy shards: one file that `np.load` opens."""

import struct

from h5convert.common.runs import ceil_divide
from h5convert.format.base import ArraySpec, ShardWriter
from h5convert.format.block_checksums import Summer
from h5convert.storage.new_file import NewFile

_MAGIC = b"\x93NUMPY\x01\x00"  # version 1.0
_TEXT_SIZE = struct.Struct("<H")
_ALIGNMENT = 64  # of the first value, as numpy has it
_MOST_DIGITS = 20  # of a count of rows


def header(spec: ArraySpec, rows: int) -> bytes:
    """Written here, not by numpy, so that its bytes are the same in every release and its length for all rows."""
    text = f"{{'descr': {spec.dtype.str!r}, 'fortran_order': False, 'shape': {(rows, *spec.shape)!r}, }}"
    prefix_size = len(_MAGIC) + _TEXT_SIZE.size
    longest_text = len(text) - len(str(rows)) + _MOST_DIGITS + len("\n")
    text_size = ceil_divide(prefix_size + longest_text, _ALIGNMENT) * _ALIGNMENT - prefix_size
    return _MAGIC + _TEXT_SIZE.pack(text_size) + text.ljust(text_size - 1).encode() + b"\n"


class NpyWriter(ShardWriter):
    def __init__(self, file: NewFile, spec: ArraySpec, expected_rows: int) -> None:
        super().__init__(file, spec)
        self._expected_rows = expected_rows
        self._write(header(spec, expected_rows))

    def _append(self, data: memoryview) -> None:
        self._write(data)

    def _complete(self) -> None:
        if self.rows == self._expected_rows:
            return
        # The header changes, so the checksum has to start again.
        self._file.replace_start(header(self.spec, self.rows))
        self.summer = Summer()
        for block in self._file.blocks():
            self.summer.update(block)
