"""Zarr's `crc32c` codec: the data, and then its CRC-32C in four little-endian bytes."""

import google_crc32c

CRC_BYTES = 4


def extend_crc(crc: int, data: bytes) -> int:
    """Continue a CRC over more data. The CRC of no bytes is 0."""
    return int(google_crc32c.extend(crc, data))


def crc_bytes(crc: int) -> bytes:
    return crc.to_bytes(CRC_BYTES, "little")


def with_crc(data: bytes) -> bytes:
    return data + crc_bytes(extend_crc(0, data))
