"""Decides whether an output is stale, and why. This imports no numpy, so that a run with nothing to do is quick."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from h5convert import storage
from h5convert.common.words import short_path
from h5convert.errors import Damaged, Refused
from h5convert.events import Listener
from h5convert.format.names import MANIFEST, REVISION
from h5convert.hdf5.discover import Found
from h5convert.model.options import Request
from h5convert.model.splits import split_of
from h5convert.output.fingerprints import Fingerprints
from h5convert.output.folder import Output
from h5convert.output.record import Fingerprint, Record, WrittenFile
from h5convert.storage.base import Stamp
from h5convert.storage.content import digest_file

_SPELLINGS = {"fields": "-f", "field_codecs": "--codec", "insists_on": "--codec or --chunk-size"}


class Status(NamedTuple):
    """Whether an output is current for its sources and options, and which of its files can be reused."""

    reasons: list[str]  # why it is stale
    record: Record  # an empty one if it has none
    record_stamp: Stamp | None
    fingerprints: Fingerprints
    intact: frozenset[str]  # the files of the output that are still as they were written
    reuses_shards: bool  # whether a shard with a known key may stand without its sources being read
    was_rehashed: bool = False  # whether some files were newer than the record, and had to be read
    opened: Sequence[str] = ()  # where the files that the transform read are now

    @property
    def is_current(self) -> bool:
        return not self.reasons

    def is_outdated(self, output: Output) -> bool:
        """Return whether this status may no longer hold, because another conversion has committed or was committing."""
        is_whole = self.record.files.keys() == self.intact
        return output.storage.stamp(output.record) != self.record_stamp or not is_whole


def assess(request: Request, output: Output, found: Found, listener: Listener) -> Status:
    """Compare an output with the sources and the options of a request."""
    record_stamp = output.storage.stamp(output.record)
    record = output.load_record() or Record()
    fingerprints = Fingerprints(request.by_content, {} if request.force else record.inputs, listener)
    stamps = output.stamps(record.files)
    touched = _touched_since(record_stamp, stamps)
    faults = {
        name: fault
        for name, written in record.files.items()
        if (fault := _fault(output.location(name), written, stamps[name], name in touched or name == MANIFEST))
    }
    if not record.files or MANIFEST in faults:
        _refuse_newer_output(output)

    if request.force:
        return Status(["--force was given"], record, record_stamp, fingerprints, frozenset(), False)
    if output.exists(output.journal):
        reasons = ["a commit was cut short"]
    elif record.revision != REVISION:
        reasons = ["it was written by another release of h5convert, which read the sources differently"]
    elif record.files:
        reasons = [
            *_changed_options(record, request),
            *_changed_sources(record, found, fingerprints),
            *_broken_links(record, request, found, fingerprints),
            *(f"{os.path.join(request.target, name)} {fault}" for name, fault in faults.items()),
        ]
    elif output.exists(output.manifest):
        reasons = ["the record of its sources is lost"]
    else:
        reasons = ["there is no output yet"]
    intact = frozenset(record.files.keys() - faults.keys())
    opened = _opened_now(record, found, fingerprints)
    # No shard's key covers the files that a transform has read.
    reuses_shards = all(fingerprints.matches(file, before) for file, before in opened.items())
    was_rehashed = bool(touched - {MANIFEST})
    return Status(reasons, record, record_stamp, fingerprints, intact, reuses_shards, was_rehashed, list(opened))


def _opened_now(record: Record, found: Found, fingerprints: Fingerprints) -> dict[str, Fingerprint]:
    """Return the recorded fingerprint of each file that the transform read, by the location that the file has now."""
    places = _present_places(record, found, _present_base(record, found, fingerprints)) if record.opened else {}
    opened = {file: record.inputs[old] for old in record.opened for file in places[old]}
    fingerprints.take(opened, found.stamps)
    return opened


def _touched_since(record: Stamp | None, stamps: dict[str, Stamp | None]) -> set[str]:
    """Return the files that were modified after the record was.

    The record's time is updated after each successful check, so older files need not be hashed again.
    """
    checked = record.modified if record else 0
    return {name for name, stamp in stamps.items() if stamp and stamp.last_change > checked}


def _fault(location: str, written: WrittenFile, stamp: Stamp | None, must_read: bool) -> str | None:
    """Return what is wrong with a file of the output, or None. Its content is hashed only if `must_read`."""
    if stamp is None:
        return "is missing"
    if stamp.size != written.size:
        return "is damaged"
    try:
        return "is damaged" if must_read and digest_file(location) != written.checksum else None
    except OSError:
        if storage.of(location).checks_each_read:  # a network that fails says nothing about the file
            raise
        return "is damaged"


def _refuse_newer_output(output: Output) -> None:
    from h5convert.format.manifest import refuse_if_newer  # which imports numpy

    try:
        refuse_if_newer(json.loads(output.storage.read(output.manifest)), output.manifest)
    except Damaged as error:
        raise Refused(f"{error} Or give another -o.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass  # it is absent or damaged, and will be written anew


def _changed_options(record: Record, request: Request) -> Iterator[str]:
    before: dict[str, Any] = record.options
    now = request.options.to_json()
    implied = ("codec", "chunk_size") if before.get("format") != now["format"] else ()
    for name in now | before:
        if before.get(name) != now.get(name) and name not in implied:
            option = _SPELLINGS.get(name, "--" + name.replace("_", "-"))
            yield f"the option {option} changed"
    transform = request.transform
    if transform and transform.doubt:
        yield f"the transform {transform.name} {transform.doubt}"
    elif transform and before.get("transform") == transform.name and record.transform_digest != transform.digest:
        yield f"the transform {transform.name} changed"


def _present_base(record: Record, found: Found, fingerprints: Fingerprints) -> str:
    """Return the folder in which the recorded sources are now.

    Only hashes of their content can show that they have moved.
    """
    has_moved = fingerprints.by_content and found.names.keys().isdisjoint(record.sources)
    return found.base if has_moved else record.base


def _changed_sources(record: Record, found: Found, fingerprints: Fingerprints) -> Iterator[str]:
    base = _present_base(record, found, fingerprints)
    expected = [record.moved(file, base) for file in record.sources]
    added = found.names.keys() - set(expected)
    removed = set(expected) - found.names.keys()
    yield from (f"{short_path(file)} was added" for file in found.files if file in added)
    yield from (f"{short_path(file)} was removed" for file in expected if file in removed)
    names_folders = record.reading and any("@@folder" in field for field in record.reading.selector["fields"])
    is_renamed = os.path.basename(found.base[:-1]) != os.path.basename(record.base[:-1])
    if (is_renamed and names_folders) or split_of(found.base, "", "") != split_of(record.base, "", ""):
        yield "the folder of the sources has another name"
    if not added and not removed and expected != found.files:
        yield "the order of the sources changed"

    if list(map(os.path.basename, found.dependencies)) != list(map(os.path.basename, record.dependencies)):
        yield "--depends names other files"

    places = _present_places(record, found, base)
    fingerprints.take((file for files in places.values() for file in files), found.stamps)
    for old, files in places.items():
        for file in files:
            if not fingerprints.matches(file, record.inputs[old]):
                yield f"{short_path(file)} changed"
    for file in record.to_retry:
        yield f"{short_path(file)} was skipped, and may be readable now"


def _broken_links(record: Record, request: Request, found: Found, fingerprints: Fingerprints) -> Iterator[str]:
    """Yield reasons why a linked output is stale although its sources have the same content.

    Readers check stamps and paths.
    """
    if not record.summary.get("linked"):
        return
    if (record.out, record.base) != (request.out, found.base):
        yield "it is linked, and it or its sources have moved"
    elif fingerprints.by_content:
        now = fingerprints.all()
        touched = (file for file, before in record.inputs.items() if file in now and now[file].stamp != before.stamp)
        yield from (f"{short_path(file)} has another time than when it was linked" for file in touched)


def _present_places(record: Record, found: Found, base: str) -> dict[str, list[str]]:
    """Map each input of the record to the files that stand in its place now."""
    places = {}
    for old in record.sources:
        moved = record.moved(old, base)
        places[old] = [moved] if moved in found.names else []
    for name, old in record.companions.items():
        places[old] = [found.companions.get(name, old)]
    for name, partners in record.partners.items():
        for old, new in zip(partners, found.partners.get(name, ()), strict=False):
            places[old] = [new]
    for old, new in zip(record.dependencies, found.dependencies, strict=False):
        places[old] = [new] if os.path.basename(new) == os.path.basename(old) else []
    for old in record.inputs.keys() - places.keys():
        # A link to it may be relative, and have moved along, or absolute.
        places[old] = [record.moved(old, base)]
        if old not in places[old] and storage.stamp(old):
            places[old].append(old)
    return places
