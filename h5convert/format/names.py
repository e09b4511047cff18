"""The names of an output's files, formats and features.

Options are checked against these on every start, so this module does not import numpy.
"""

import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from h5convert.common.digests import digest
from h5convert.common.words import encode
from h5convert.storage.search import WORK

# It enters every shard's key. Raise it with a change to the values that are read from sources: every older output is
# then converted again.
REVISION = 2

MANIFEST = "manifest.json"
ZARR_METADATA = "zarr.json"
ARRAYS = "_arrays"
TABLES = "_segments"
RECORD = f"{WORK}/build.json"  # what the output was built from

_DEVICES = {"con", "prn", "aux", "nul", *(f"{kind}{n}" for kind in ("com", "lpt") for n in range(10))}  # of Windows
_RESERVED = {MANIFEST, ZARR_METADATA, ARRAYS, TABLES}
_UNSAFE = '%~/\\:*?"<>|'  # the first two mark our own escapes and hashes
_LONGEST_LEVEL = 200  # in bytes; file systems allow 255
_LONGEST_PATH = 700  # the key of an object may have 1,024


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


def format_version(features: list[str]) -> int:
    return FEATURES_VERSION if features else PLAIN_VERSION


class FileRecord(TypedDict):
    """A shard file, as the manifest lists it."""

    rows: int
    bytes: int
    xxh3: str


def folders(names: Iterable[str]) -> dict[str, str]:
    """Return a folder for each column name that is safe on every file system and in Zarr.

    It is the name itself where possible. No folder lies inside another, or differs from another only in case.
    """
    result = {}
    taken: dict[str, str | None] = {}  # by folded path: the spelling of a parent, or None for a column's own
    for name in names:
        levels = name.split("/")
        if len(encode("/".join(map(_safe, levels)))) > _LONGEST_PATH:
            levels = [name]
        path = ""
        for depth, level in enumerate(levels, 1):
            is_parent = depth < len(levels)
            folder = path + _safe(level)
            is_same_parent = is_parent and taken.get(_folded(folder)) == folder
            if _folded(folder) in taken and not is_same_parent:
                folder += "~" + digest(f"{is_parent}{level}")[:8]
            taken[_folded(folder)] = folder if is_parent else None
            path = folder + "/"
        result[name] = path.removesuffix("/")
    return result


def _folded(path: str) -> str:
    """Return a path in the form in which macOS and Windows compare it."""
    return unicodedata.normalize("NFD", path).casefold()


def _safe(level: str) -> str:
    chars = [char if char.isprintable() and char not in _UNSAFE else _percent(char) for char in level]
    folded = level.casefold()
    if level.startswith((".", "__")) or folded in _RESERVED or folded.partition(".")[0] in _DEVICES:
        chars[0] = _percent(level[0])
    if level.endswith((".", " ")):
        chars[-1] = _percent(level[-1])
    safe = "".join(chars) or "%"
    if len(encode(safe)) > _LONGEST_LEVEL:
        return f"{safe[:40]}~{digest(level)[:16]}"
    return safe


def _percent(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in encode(char))
