"""The sources of one command, and what has been learned of them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from h5convert import storage
from h5convert.errors import BadSource, Refused, Skipped
from h5convert.events import Listener
from h5convert.execute.survey import scan_sources
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import Found, discover
from h5convert.hdf5.file.declared import look_at
from h5convert.layouts.conventions import CONVENTIONS
from h5convert.layouts.conventions.base import Reading
from h5convert.layouts.patterns import glob_for_files
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import ALL_ATTRIBUTES, SHARED_DATA, WHAT_DISAGREES, Selector
from h5convert.plan.borrowing import without_borrowed

_LONGEST_ARGUMENTS = 300  # characters


@dataclass
class Sources:
    arguments: Sequence[str]
    found: Found  # with the options that were given
    given: Selector
    workers: Workers
    listener: Listener
    _scans: dict[tuple[Selector, bool], tuple[list[Scan], list[Skipped]]] = field(default_factory=dict)

    @cached_property
    def short_arguments(self) -> list[str]:
        """The sources for a printed command. Hundreds that a shell spelled out become a glob again."""
        arguments = [storage.without_secrets(each) for each in self.arguments]
        if len(" ".join(arguments)) > _LONGEST_ARGUMENTS and not any(map(storage.is_url, arguments)):
            glob = glob_for_files(arguments)
            with contextlib.suppress(Refused):
                if set(discover([glob], self.given).files) == set(self.found.files):
                    arguments = [glob]
        return [f"./{each}" if each.startswith("-") else each for each in arguments]

    @cached_property
    def recognised(self) -> tuple[str | None, dict[str, Reading]]:
        """The convention of the first source that can be read, and by file the readings of all that follow it."""
        for position, file in enumerate(self.found.files):
            try:
                with look_at(file) as root:
                    claims = ((name, reading) for name, read in CONVENTIONS.items() if (reading := read(root)))
                    convention, reading = next(claims, ("", None))
            except BadSource:  # the scan reports it
                continue
            if not reading:  # it declares nothing, so no other is opened
                break
            return convention, self._read_all(convention, {file: reading}, self.found.files[position + 1 :])
        return None, {}

    def _read_all(self, convention: str, readings: dict[str, Reading], files: list[str]) -> dict[str, Reading]:
        if files:
            self.listener.begin(f"reading {convention}", len(files), "file")
        distinct = {each: each for each in readings.values()}
        for file, reading in zip(files, self.workers.map(partial(_read_as, convention), files), strict=True):
            if reading:  # equal ones share their parts, which may list every gene
                readings[file] = reading.like(distinct.setdefault(reading, reading))
            self.listener.advance(1)
        return readings

    def declarations(self, scans: Sequence[Scan]) -> Declarations:
        """What the sources' convention says, if these scans have segments that must agree."""
        readings = self.recognised[1] if sum(len(scan.roots) for scan in scans) > 1 else {}
        if not readings:
            return Declarations()
        meant = {file: (len(readings) > 1 and each.in_many_files) or each for file, each in readings.items()}
        labels = {file: reading.labels for file, reading in meant.items() if reading.labels is not None}
        genes = {file: reading.genes for file, reading in readings.items()}
        periods = {file: reading.period for file, reading in readings.items()}
        return Declarations(labels, next(iter(readings.values())).bookkeeping, genes, periods)

    def found_with(self, selector: Selector) -> Found:
        """A field that names other files makes them its partners, and they are sources no longer."""
        if {spec.file for spec in selector.specs} <= {None, *(spec.file for spec in self.given.specs)}:
            return self.found
        return discover(self.arguments, selector)

    def scan(self, selector: Selector, only: Mapping[str, Sequence[str]] | None = None) -> list[Scan]:
        """Of each source, but for those whose data another one holds as well."""
        return self._scanned(selector, only)[0]

    def borrowed(self, selector: Selector) -> list[Skipped]:
        """The sources that `scan` leaves out."""
        return self._scanned(selector, None)[1]

    def _scanned(
        self, selector: Selector, only: Mapping[str, Sequence[str]] | None
    ) -> tuple[list[Scan], list[Skipped]]:
        """The first scan is kept, and the latest: a selection is often tried again with --ragged."""
        keep = tuple(glob for glob in selector.keep if glob != ALL_ATTRIBUTES)
        key = (replace(selector, keep=keep, ragged=False, genes=None), only is None)
        if key not in self._scans:
            for stale in list(self._scans)[1:]:
                del self._scans[stale]
            found = self.found_with(selector)
            scans = scan_sources(found, selector, self.workers, self.listener, only=only)
            keeps_all = not {WHAT_DISAGREES, SHARED_DATA}.isdisjoint(selector.accept)
            self._scans[key] = (scans, []) if keeps_all else without_borrowed(scans)
        return self._scans[key]


def _read_as(convention: str, file: str) -> Reading | None:
    with contextlib.suppress(BadSource), look_at(file) as root:
        return CONVENTIONS[convention](root)
    return None


def with_data(scans: Sequence[Scan]) -> list[Scan]:
    return [scan for scan in scans if not scan.unreadable and any(root.nodes for root in scan.roots)]
