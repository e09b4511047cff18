"""Finds the sources of an existing output, which may have been moved or copied along with them."""

import os
from typing import Any, NamedTuple

from h5convert import storage
from h5convert.errors import Refused
from h5convert.hdf5.discover import Found
from h5convert.model.selector import ALL_ATTRIBUTES, CF_ALONE, WHAT_DISAGREES
from h5convert.output.folder import Output
from h5convert.output.record import Record
from h5convert.storage import paths


class Origin(NamedTuple):
    """An output's record, and the folder in which its sources are now."""

    record: Record
    base: str

    @property
    def start(self) -> str:
        """The folder that the record's arguments are relative to."""
        record = self.record
        # Release 0.1 did not record it, but a file that was named by a relative path shows it.
        shown = (file.removesuffix(name) for name, file in record.companions.items() if file.endswith(os.sep + name))
        return record.moved(record.start or next(shown, record.base), self.base)

    @property
    def arguments(self) -> list[str]:
        """The sources as they were typed, or rewritten if the folder that they name has moved."""
        record = self.record
        if not record.arguments:  # release 0.1 recorded only the files
            return self.found.files
        if self.base == record.base:
            return record.arguments
        places = [record.moved(os.path.join(record.start or record.base, each), self.base) for each in record.arguments]
        return [paths.relative(place, self.start) for place in places]

    @property
    def predates_checked_defaults(self) -> bool:
        """Whether release 0.3 or an earlier one wrote the output. The same options meant something else then."""
        return self.record.revision == 1

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `convert()` that make this output again."""
        return self.options_as_read if self.predates_checked_defaults else self.record.options

    @property
    def options_as_read(self) -> dict[str, Any]:
        """The same keywords as `options`, with the selection that was worked out then spelled out."""
        record = self.record
        options = record.options | (record.reading.selector if record.reading else {})
        if not self.predates_checked_defaults:
            return options
        return options | {
            "root": options["root"] or ["/"],
            "keep": [*options["keep"], ALL_ATTRIBUTES],
            "decode": CF_ALONE if options.get("decode") else False,
            "accept": [WHAT_DISAGREES],
        }

    @property
    def found(self) -> Found:
        """The source files, where they are now."""
        record, base = self
        read = record.reading or record
        return Found(
            [record.moved(file, base) for file in read.sources],
            companions={name: record.moved(file, base) for name, file in read.companions.items()},
            partners={name: [record.moved(file, base) for file in files] for name, files in read.partners.items()},
        )


def origin_of(out: str) -> Origin | None:
    """Return the origin of an output, or None if it has no record.

    In a copy of a project, the sources are the copy's own.
    """
    output = Output(storage.location_of(out))
    record = output.load_record()
    if record is None:
        return None
    if output.out != record.out and record.base:
        beside = os.path.join(storage.moved_along(record.base, record.out, output.out), "")
        if any(storage.stamp(record.moved(file, beside)) for file in record.sources):
            return Origin(record, beside)
    return Origin(record, record.base)


def required_origin(out: str) -> Origin:
    """Return the origin of an output, and refuse one that has lost its record."""
    origin = origin_of(out)
    if origin is None:
        raise Refused(f"{out}: the record of its sources is lost. Run `h5convert convert` again to restore it.")
    return origin


def sources_of(out: str) -> Found:
    """Return the files that an output was converted from."""
    return required_origin(out).found
