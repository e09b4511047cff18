"""Folder names that are safe on every file system and in Zarr, whatever a dataset is called."""

import unicodedata
from collections.abc import Iterable

from h5convert.common.digests import digest
from h5convert.common.words import encode
from h5convert.format.names import ARRAYS, MANIFEST, TABLES, ZARR_METADATA

_DEVICES = {"con", "prn", "aux", "nul", *(f"{kind}{n}" for kind in ("com", "lpt") for n in range(10))}  # of Windows
_RESERVED = {MANIFEST, ZARR_METADATA, ARRAYS, TABLES}
_UNSAFE = '%~/\\:*?"<>|'  # the first two mark our own escapes and hashes
_LONGEST_LEVEL = 200  # in bytes; file systems allow 255
_LONGEST_PATH = 700  # the key of an object may have 1,024


def folders(names: Iterable[str]) -> dict[str, str]:
    """A folder for each name: the name itself if possible. No folder lies in another, or differs only in case."""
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
    """A path as macOS and Windows compare it."""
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
