"""What release 0.1 may have got wrong in an output. Its records have the version 1."""

import re

from h5convert import storage
from h5convert.common.words import short_path
from h5convert.errors import Damaged
from h5convert.hdf5.signature import SIGNATURE
from h5convert.output.record import RECORD_VERSION, Record
from h5convert.storage import paths

# A file that declares a convention is known by its suffix, or by the datasets that were taken for fields.
_CONVENTION_SUFFIXES = (".h5ad", ".loom", ".mat", ".nc", ".nc4", ".nwb")
_CONVENTION_NAMES = re.compile(r"(^|/)(_i_[^/]*/|indptr$|block0_values$|values_block_0$)")
_SELECTION_OPTIONS = ("fields", "keep", "root", "sample", "segments", "axis")


def doubtful_values(record: Record) -> list[str]:
    """Why the shards may hold other values than the sources do. Then none of them is reused unread."""
    if record.version >= RECORD_VERSION:
        return []
    present = [file for file, fingerprint in record.inputs.items() if fingerprint.stamp]
    has_links = bool(record.inputs.keys() - {*record.sources, *record.companions.values()})
    # It took `..` behind a symbolic link as text, and so may have read another file than HDF5 would.
    if has_links and any(paths.real(file) != file for file in present):
        return ["an earlier h5convert may have followed its sources' links to the wrong files"]
    # With HDF5 1.14.3 or older, it could misplace the chunks of a file that has a user block.
    for file in present:
        if _has_user_block(file):
            return [f"an earlier h5convert may have misread {short_path(file)}, which has a user block"]
    return []


def other_doubts(record: Record, out: str) -> list[str]:
    """Why the output needs another look, though its shards are right."""
    if record.version >= RECORD_VERSION:
        return []
    doubts = []
    if record.options.get("stats") and not _statistics_are_true(out):
        doubts.append("an earlier h5convert computed its statistics wrongly")
    if any(item["reason"].startswith("bad source") for item in record.summary["skipped"]):
        doubts.append("an earlier h5convert skipped sources that may be readable")
    if _may_declare_convention(record):
        doubts.append("an earlier h5convert did not read the convention that its sources may declare")
    elif len(record.sources) > 1 and _may_have_categoricals(record):
        doubts.append("an earlier h5convert may have joined categories that its sources number differently")
    return doubts


def _has_user_block(file: str) -> bool:
    try:
        opened = storage.open_file(file)
        offset = 512
        if opened.read(0, len(SIGNATURE)) == SIGNATURE:
            return False
        while opened.read(offset, len(SIGNATURE)) != SIGNATURE:
            offset *= 2
    except (OSError, EOFError):  # it is gone, or raw data
        return False
    return True


def _statistics_are_true(out: str) -> bool:
    from h5convert.format import manifest as manifests

    try:
        manifest = manifests.load(out)
    except Damaged:
        return False
    return all(map(manifest.stats_are_true, manifest.stats))


def _may_declare_convention(record: Record) -> bool:
    if any(record.options.get(name) not in (None, []) for name in _SELECTION_OPTIONS):
        return False
    names = [*record.summary["fields"], *record.summary["arrays"]]
    by_suffix = any(file.lower().endswith(_CONVENTION_SUFFIXES) for file in record.sources)
    return by_suffix or any(map(_CONVENTION_NAMES.search, names))


def _may_have_categoricals(record: Record) -> bool:
    named = [*record.summary["fields"], *record.options["fields"]]
    return any(file.lower().endswith(".h5ad") for file in record.sources) or any("codes" in name for name in named)
