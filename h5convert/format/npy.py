"""npy shards: one file that `np.load` opens."""

import struct

from h5convert.common.digests import digest_file
from h5convert.format.base import ArraySpec, ShardWriter


def header(spec: ArraySpec, rows: int) -> bytes:
    """Written here, not by numpy, so that its bytes are the same in every release and its length for all rows."""
    text = f"{{'descr': {spec.dtype.str!r}, 'fortran_order': False, 'shape': {(rows, *spec.shape)!r}, }}"
    longest = len(text) - len(str(rows)) + 20
    size = -(-(longest + 11) // 64) * 64 - 10
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", size) + text.ljust(size - 1).encode() + b"\n"


class NpyWriter(ShardWriter):
    def __init__(self, path: str, spec: ArraySpec, rows: int | None) -> None:
        super().__init__(path, spec)
        self._declared = rows or 0
        self._write(header(spec, self._declared))

    def _append(self, data: memoryview) -> None:
        self._write(data)

    def _complete(self) -> str:
        if self.rows == self._declared:
            return self._hasher.hexdigest()
        self._file.seek(0)
        self._file.write(header(self.spec, self.rows))
        self._file.flush()
        return digest_file(self.path)
