"""Ends a conversion: updates the record, the depfile and the manifest's time, so that Make and later runs see the
truth.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace

from h5convert import storage
from h5convert.errors import H5ConvertError, Refused
from h5convert.format.names import MANIFEST
from h5convert.hdf5.discover import Found, discover
from h5convert.model.options import Request
from h5convert.output.depfile import Prerequisites, write_depfile
from h5convert.output.fingerprints import changed_since
from h5convert.output.folder import Output
from h5convert.output.record import Fingerprint, Record
from h5convert.output.status import Status
from h5convert.storage.local import LOCAL

_SECOND = 10**9


def with_inputs(record: Record, request: Request, found: Found, inputs: Mapping[str, Fingerprint]) -> Record:
    """Return a copy of a record that has the inputs where and as they are now."""
    return replace(
        record,
        arguments=list(map(storage.as_recorded, request.arguments)),
        depends=list(map(storage.as_recorded, request.depends)),
        dependencies=found.dependencies,
        start=request.start,
        by_content=request.by_content,
        out=request.out,
        base=found.base,
        sources=found.files,
        companions=found.companions,
        partners=found.partners,
        inputs=dict(inputs),
    )


def update_depfile(request: Request, found: Found, inputs: Mapping[str, Fingerprint]) -> None:
    if request.depfile is None:
        return
    local = {file: inputs[file].stamp for file in storage.local_ones(inputs)}
    files = [file for file, stamp in local.items() if stamp] + _transform_files(request)
    absent = [file for file, stamp in local.items() if not stamp]
    folders = storage.local_ones(found.folders)
    prerequisites = Prerequisites(files, folders, absent, has_remote=len(local) < len(inputs))
    write_depfile(request.depfile, os.path.join(request.target, MANIFEST), prerequisites)


def finish_unchanged(request: Request, output: Output, found: Found, status: Status) -> None:
    """End a run that had nothing to do.

    None of this is essential, so an output that is read-only or in use is no error.
    """
    inputs = status.fingerprints.all()
    update_depfile(request, found, inputs)
    record = replace(_moved_along(status.record, found), opened=list(status.opened))
    record = with_inputs(record, request, found, inputs)
    with contextlib.suppress(OSError, H5ConvertError):
        needs_tidying = _matters(record, status.record) or output.staging.names()
        # A bucket has no times to set, so there a new record is the only way to say that the files were checked.
        if needs_tidying or (status.was_rehashed and not output.storage.touch(output.record)):
            output.tidy(record, status.record_stamp)
        if record.inputs != status.record.inputs:  # their content is the same, but perhaps not who may read it
            output.restrict_files(inputs)
        _touch(output, _after_inputs(request, found, inputs))


def _moved_along(record: Record, found: Found) -> Record:
    """Return a record in which the reading and the split keys name the sources where they are now."""

    def moved(file: str) -> str:
        return record.moved(file, found.base)

    reading = record.reading and record.reading._replace(
        sources=list(map(moved, record.reading.sources)),
        companions={name: found.companions.get(name, moved(file)) for name, file in record.reading.companions.items()},
        partners={name: list(map(moved, files)) for name, files in record.reading.partners.items()},
    )
    return replace(record, reading=reading, split_keys={moved(file): key for file, key in record.split_keys.items()})


def _matters(now: Record, before: Record) -> bool:
    """Return whether a new record differs from the old one in more than the spelling of the arguments."""
    return replace(now, start=before.start, arguments=before.arguments, depends=before.depends) != before


def finish_written(request: Request, output: Output, found: Found, record: Record, started: int) -> list[str]:
    """End a run after its commit. Return a warning if the sources changed while it ran."""
    if _sources_moved_on(request, found, record):
        _touch(output, started - _SECOND)
        return ["sources were added, removed or changed during the run. Run the command again."]
    skipped = [stamp.modified for file in record.to_retry if (stamp := record.inputs[file].stamp)]
    if skipped:  # older than the sources that are to be tried again, so that Make does try
        _touch(output, max(0, min(skipped) - _SECOND))
    else:
        _touch(output, _after_inputs(request, found, record.inputs))
    return []


def _touch(output: Output, manifest_time: int) -> None:
    output.storage.touch(output.record)  # our files have been checked up to now
    output.storage.touch(output.manifest, manifest_time)


def _after_inputs(request: Request, found: Found, inputs: Mapping[str, Fingerprint]) -> int:
    """Return the time to give the manifest: now, or later if an input comes from a machine whose clock is ahead."""
    others = [LOCAL.stamp(path) for path in (*found.folders, *_transform_files(request))]
    stamps = [*(each.stamp for each in inputs.values()), *others]
    newest = max((stamp.modified for stamp in stamps if stamp), default=0)
    return max(time.time_ns(), newest + 1000)


def _transform_files(request: Request) -> list[str]:
    return request.transform.files if request.transform else []


def discover_again(request: Request) -> Found:
    """Find the sources once more. The result is empty if an argument no longer names any."""
    try:
        return discover(request.arguments, request.options.selector, request.out, request.start, request.depends)
    except Refused:
        return Found([])


def _sources_moved_on(request: Request, found: Found, record: Record) -> bool:
    now = discover_again(request)
    if (now.files, now.dependencies) != (found.files, found.dependencies):
        return True
    if request.transform and request.transform.was_edited():
        return True
    return bool(changed_since({file: each.stamp for file, each in record.inputs.items()}, now.stamps))
