"""The names of an output's files, formats and features.

Options are checked against these on every start, so this module does not import numpy.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from h5convert.errors import Damaged, Refused
from h5convert.storage.search import WORK

# It enters every shard's key. Raise it with a change to the values that are read from sources: every older output is
# then converted again.
REVISION = 2

MANIFEST = "manifest.json"
ZARR_METADATA = "zarr.json"
ARRAYS = "_arrays"
TABLES = "_segments"
RECORD = f"{WORK}/build.json"  # what the output was built from


def is_inside(path: str) -> bool:
    """Return whether a path from a manifest or a record stays below the folder that it is joined to, on every
    system.
    """
    return all(part not in ("", ".", "..") and not set(part) & set("\\:\0") for part in path.split("/"))


class Format(NamedTuple):
    """What the planner and the reader need to know of npy or of Zarr."""

    compresses: bool  # whether it takes a codec and a chunk size
    shard_name: Callable[[str, str, int, bool, int], str]


def npy_shard_name(folder: str, part: str, number: int, dense: bool, rank: int) -> str:
    """Return the name of the npy file that holds a part of a shard, below the output."""
    if dense:
        return f"{folder}/{number:08d}.npy"
    return f"{folder}/{part}/{number:08d}.npy"


def zarr_array_name(folder: str, part: str, number: int, dense: bool) -> str:
    """Return the name of the Zarr array for a part of a shard.

    A dense column is one array. The parts of other columns differ in length, so each is an array of one shard.
    """
    if dense:
        return folder
    return f"{folder}/{part}/{number:08d}"


def zarr_shard_name(folder: str, part: str, number: int, dense: bool, rank: int) -> str:
    """Return the name of a Zarr shard file. `rank` is that of one row, and only the axis of the rows is cut."""
    first_axis = number if dense else 0
    other_axes = "/0" * rank
    return f"{zarr_array_name(folder, part, number, dense)}/c/{first_axis}{other_axes}"


FORMATS = {
    "npy": Format(compresses=False, shard_name=npy_shard_name),
    "zarr": Format(compresses=True, shard_name=zarr_shard_name),
}


PLAIN_VERSION = 1  # of an output that needs no feature, which every release reads
FEATURES_VERSION = 2  # of one that lists features. Releases that know of no such list refuse it by this number

# Whatever a reader must understand is a feature, which the manifest lists. Any other key may be ignored.
FEATURES = ("shuffled", "sparse", "images", "tiles", "linked", "splits")


def format_version(features: list[str]) -> int:
    return FEATURES_VERSION if features else PLAIN_VERSION


def refuse_if_newer(content: Mapping[str, Any], location: str) -> None:
    """Raise if the JSON of a manifest needs a format version or a feature that this release does not know."""
    features = content.get("features", [])
    unknown = [name for name in features if name not in FEATURES]
    if unknown:
        names = " and ".join(map(repr, unknown))
        raise Refused(f"{location}: a newer h5convert wrote this output, which needs {names}. Upgrade h5convert.")
    version = content["format_version"]
    if version > format_version(features):
        raise Damaged(
            f"{location}: a newer h5convert wrote this output: its format version {version} is newer than this one "
            "reads. Upgrade h5convert."
        )


class FileRecord(TypedDict):
    """A shard file, as the manifest lists it."""

    rows: int
    bytes: int
    xxh3: str
