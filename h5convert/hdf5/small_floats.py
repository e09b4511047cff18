"""The floats that numpy lacks. We widen their bits ourselves, since HDF5 reads E4M3's largest numbers as NaN."""

import functools
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array


class SmallFloat(NamedTuple):
    name: str
    dtype: str  # which holds each of its values exactly


# By size, by bit fields (the sign's place; the exponent's place and bits; the mantissa's), and by bias.
BY_LAYOUT = {
    (2, (15, 7, 8, 0, 7), 127): SmallFloat("bfloat16", "float32"),
    (1, (7, 3, 4, 0, 3), 7): SmallFloat("e4m3", "float16"),
    (1, (7, 2, 5, 0, 2), 15): SmallFloat("e5m2", "float16"),
}


def widen(bits: Array, name: str) -> Array:
    """The values of these unsigned integers. Two of the kinds are the upper half of a wider float."""
    if name == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    if name == "e5m2":
        return np.asarray(bits.astype(np.uint16) << 8).view(np.float16)
    return np.asarray(_e4m3()[bits])


@functools.cache
def _e4m3() -> Array:
    """All 256 values of the OCP 8-bit float, which has no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    normal = (1 + mantissa / 8) * 2.0 ** (exponent - 7)
    subnormal = mantissa / 8 * 2.0**-6
    positive = np.where(exponent, normal, subnormal)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float16)
