"""Zarr's `crc32c` codec: the data, and then its CRC-32C in four little-endian bytes."""

import google_crc32c

CRC_BYTES = 4


def extend_crc(crc: int, data: bytes) -> int:
    """The CRC of some bytes and then `data`, given the CRC of those bytes. That of no bytes is 0."""
    return int(google_crc32c.extend(crc, data))


def crc_bytes(crc: int) -> bytes:
    return crc.to_bytes(CRC_BYTES, "little")


def with_crc(data: bytes) -> bytes:
    return data + crc_bytes(extend_crc(0, data))


def without_crc(data: bytes) -> bytes:
    """Raises ValueError unless the CRC is right."""
    body = data[:-CRC_BYTES]
    if crc_bytes(extend_crc(0, body)) != data[-CRC_BYTES:]:
        raise ValueError("wrong CRC-32C")
    return body
