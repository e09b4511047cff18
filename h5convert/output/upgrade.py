"""What release 0.1 may have got wrong in an output, and no new plan would show. Its records have the version 1."""

import os

from h5convert import storage
from h5convert.common.words import short_path
from h5convert.errors import Damaged
from h5convert.output.record import Record
from h5convert.storage.signature import SIGNATURE


def doubtful_values(record: Record) -> list[str]:
    """Why the shards may hold other values than the sources do. Then none of them is reused unread."""
    if record.version > 1:
        return []
    present = [file for file, fingerprint in record.inputs.items() if fingerprint.stamp]
    has_links = bool(record.inputs.keys() - {*record.sources, *record.companions.values()})
    # It took `..` behind a symbolic link as text, and so may have read another file than HDF5 would.
    if has_links and any(os.path.realpath(file) != file for file in present):
        return ["an earlier h5convert may have followed its sources' links to the wrong files"]
    # With HDF5 1.14.3 or older, it could misplace the chunks of a file that has a user block.
    for file in present:
        if _has_user_block(file):
            return [f"an earlier h5convert may have misread {short_path(file)}, which has a user block"]
    return []


def other_doubts(record: Record, out: str) -> list[str]:
    """Why the output needs another look, though its shards are right."""
    if record.version > 1:
        return []
    doubts = []
    if record.options.get("stats") and not _statistics_are_true(out):
        doubts.append("an earlier h5convert computed its statistics wrongly")
    if any(item["reason"].startswith("bad source") for item in record.summary["skipped"]):
        doubts.append("an earlier h5convert skipped sources that may be readable")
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
