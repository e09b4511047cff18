"""Keeps an update from destroying samples whose sources are gone, and of which the output is the only copy."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from h5convert import storage
from h5convert.common.words import count, short_path
from h5convert.errors import Damaged, Refused, Skipped
from h5convert.hdf5.discover import Found
from h5convert.model.options import Request
from h5convert.output.folder import Output
from h5convert.output.origin import origin_of
from h5convert.output.record import Fingerprint
from h5convert.output.status import Status
from h5convert.plan.preflight import BAD_SOURCE
from h5convert.reader.segments import SegmentTables
from h5convert.reader.store import Store


def refuse_to_lose_the_only_copy(request: Request, found: Found, status: Status, skipped: Sequence[Skipped]) -> None:
    """Refuse if most samples of the output come from sources that are no longer there, or no longer readable."""
    output = Output(request.out)
    unreadable = {file for file, _, reason in skipped if reason.startswith(BAD_SOURCE)}
    has_all = status.record.sources and found.names.keys() - unreadable >= set(status.record.sources)
    if has_all or status.record.summary.get("linked") or not output.exists(output.manifest):
        return
    samples = _samples_by_source(request.out)
    is_there = _presence(request, found, status, unreadable)
    gone = [name for name in samples if not is_there(name)]
    lost, total = sum(samples[name] for name in gone), samples.total()
    if 2 * lost > total:
        raise Refused(
            f"{request.target} may be the only copy of {lost:,} of its {count(total, 'sample')}: their sources, such "
            f"as {gone[0]}, are no longer there, and this conversion would drop them. Give another -o; or, to replace "
            "them all the same, add --force."
        )


def _samples_by_source(out: str) -> Counter[str]:
    """Count the samples of an output by the name of their source. The result is empty if the output cannot be read."""
    samples: Counter[str] = Counter()
    try:
        tables = SegmentTables(Store(out, cache=False))
        sizes = np.bincount(tables.owners("sources"), np.diff(tables.starts), len(tables.files))
        samples.update(dict(zip(tables.files, map(int, sizes), strict=True)))
    except Damaged:
        pass
    return samples


def _presence(request: Request, found: Found, status: Status, unreadable: set[str]) -> Callable[[str], bool]:
    """Return a function that tells by its name whether a source of the output still exists, where it was or moved."""
    record, origin = status.record, origin_of(request.out)
    readable = [file for file in found.files if file not in unreadable]
    if origin is None:  # without a record, only the names are known
        names = set(map(os.path.basename, readable))
        return lambda name: os.path.basename(name) in names
    marks = {mark for file in readable for mark in _marks(status.fingerprints[file])}
    base = Found(record.reading.sources if record.reading else record.sources).base

    def is_there(name: str) -> bool:
        file = base + name
        places = {file, record.moved(file, origin.base)} - unreadable
        return any(map(storage.stamp, places)) or (
            file in record.inputs and not marks.isdisjoint(_marks(record.inputs[file]))
        )

    return is_there


def _marks(fingerprint: Fingerprint) -> list[object]:
    """Return what a file keeps when it is moved or renamed: its hash, and its size and time."""
    stamp, content = fingerprint
    return list(filter(None, [content, stamp and (stamp.size, stamp.modified)]))


def dropped_sources_warning(request: Request, found: Found, status: Status) -> list[str]:
    """Return a warning if most sources are dropped.

    People expect `convert new.h5 -o OUT` to add a file, and it replaces all.
    """
    sources = status.record.sources
    names = {os.path.basename(file) for file in found.files}  # a project that has moved drops nothing
    dropped = [file for file in sources if os.path.basename(file) not in names]
    if 2 * len(dropped) <= len(sources):
        return []
    return [
        f"this drops {len(dropped):,} of the {count(len(sources), 'source')} that {request.target} was made from, such "
        f"as {short_path(dropped[0])}: an output holds only the sources that are named. To add a file, name the old "
        "sources and then the new one; or put it into their folder, and run `h5convert convert -o OUT`"
    ]
