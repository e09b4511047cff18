"""Zarr's `crc32c` codec: the data, and then its CRC-32C in four little-endian bytes."""

from collections.abc import Sequence

import google_crc32c

from h5convert.common.memory import Array

CRC_BYTES = 4


def extend_crc(crc: int, data: bytes) -> int:
    """Continue a CRC over more data. The CRC of no bytes is 0."""
    return int(google_crc32c.extend(crc, data))


def crc_bytes(crc: int) -> bytes:
    return crc.to_bytes(CRC_BYTES, "little")


def with_crc(data: bytes) -> bytes:
    return data + crc_bytes(extend_crc(0, data))


def without_crcs(chunks: Sequence[Array]) -> list[Array]:
    """Return chunks without their trailing CRCs, or raise ValueError if one of those is wrong."""
    bodies = [chunk[:-CRC_BYTES] for chunk in chunks]
    stated = [int.from_bytes(chunk[-CRC_BYTES:].data, "little") for chunk in chunks]
    if list(map(google_crc32c.value, bodies)) != stated:
        raise ValueError("wrong CRC-32C")
    return bodies
