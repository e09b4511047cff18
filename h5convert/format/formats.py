"""The formats, and how each names its shard files. Options are checked against this on every start, without numpy."""

from collections.abc import Callable
from typing import NamedTuple


class Format(NamedTuple):
    compresses: bool  # whether it takes a codec and a chunk size
    shard_name: Callable[[str, str, int, bool, int], str]


def npy_shard_name(folder: str, part: str, number: int, dense: bool, rank: int) -> str:
    """The file that holds a part of shard `number`, below the output. `rank` is that of one row of the part."""
    if dense:
        return f"{folder}/{number:08d}.npy"
    return f"{folder}/{part}/{number:08d}.npy"


def zarr_array_name(folder: str, part: str, number: int, dense: bool) -> str:
    """A dense column is one array. The parts of the others differ in length, so each is an array of one shard."""
    if dense:
        return folder
    return f"{folder}/{part}/{number:08d}"


def zarr_shard_name(folder: str, part: str, number: int, dense: bool, rank: int) -> str:
    """Zarr names a shard by its place on each axis, and we cut the first axis alone."""
    first_axis = number if dense else 0
    other_axes = "/0" * rank
    return f"{zarr_array_name(folder, part, number, dense)}/c/{first_axis}{other_axes}"


FORMATS = {
    "npy": Format(compresses=False, shard_name=npy_shard_name),
    "zarr": Format(compresses=True, shard_name=zarr_shard_name),
}
