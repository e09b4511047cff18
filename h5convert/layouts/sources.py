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
from h5convert.layouts.conventions.base import FileLayout
from h5convert.layouts.patterns import glob_for_files
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import ALL_ATTRIBUTES, SHARED_DATA, WHAT_DISAGREES, Selector
from h5convert.plan.borrowing import without_borrowed

_LONGEST_ARGUMENTS = 300  # characters


@dataclass
class Sources:
    """The sources of one command.

    It keeps their scans and what their convention says, so that neither is read twice.
    """

    arguments: Sequence[str]
    found: Found  # with the options that were given
    given: Selector
    workers: Workers
    listener: Listener
    _scans: dict[tuple[Selector, bool], tuple[list[Scan], list[Skipped]]] = field(default_factory=dict)

    @cached_property
    def short_arguments(self) -> list[str]:
        """The sources for a printed command. Hundreds of names that a shell has spelled out become a glob again."""
        arguments = [storage.without_secrets(each) for each in self.arguments]
        if len(" ".join(arguments)) > _LONGEST_ARGUMENTS and all(
            storage.of(file).has_paths for file in self.found.files
        ):
            glob = glob_for_files(arguments)
            with contextlib.suppress(Refused):
                if set(discover([glob], self.given).files) == set(self.found.files):
                    arguments = [glob]
        return [f"./{each}" if each.startswith("-") else each for each in arguments]

    @cached_property
    def recognised(self) -> tuple[str | None, dict[str, FileLayout]]:
        """The convention of the first readable source, and the layout of each file that follows that convention."""
        for position, file in enumerate(self.found.files):
            try:
                with look_at(file) as root:
                    claims = ((name, layout) for name, read in CONVENTIONS.items() if (layout := read(root)))
                    convention, layout = next(claims, ("", None))
            except BadSource:  # the scan reports it
                continue
            if not layout:  # it declares nothing, so no other is opened
                break
            return convention, self._read_all(convention, {file: layout}, self.found.files[position + 1 :])
        return None, {}

    def _read_all(self, convention: str, layouts: dict[str, FileLayout], files: list[str]) -> dict[str, FileLayout]:
        if files:
            self.listener.begin(f"reading {convention}", len(files), "file")
        distinct = {each: each for each in layouts.values()}
        for file, layout in zip(files, self.workers.map(partial(_read_as, convention), files), strict=True):
            if layout:  # equal ones share their parts, which may list every gene
                layouts[file] = layout.like(distinct.setdefault(layout, layout))
            self.listener.advance(1)
        return layouts

    def declarations(self, scans: Sequence[Scan]) -> Declarations:
        """Return what the convention says of the sources.

        It is empty for a single segment, which has nothing to agree with.
        """
        layouts = self.recognised[1] if sum(len(scan.roots) for scan in scans) > 1 else {}
        if not layouts:
            return Declarations()
        meant = {file: (len(layouts) > 1 and each.in_many_files) or each for file, each in layouts.items()}
        labels = {file: layout.labels for file, layout in meant.items() if layout.labels is not None}
        genes = {file: layout.genes for file, layout in layouts.items()}
        periods = {file: layout.period for file, layout in layouts.items()}
        return Declarations(labels, next(iter(layouts.values())).bookkeeping, genes, periods)

    def found_with(self, selector: Selector) -> Found:
        """Return the files under a selector. Files that one of its fields names are partners, and no longer sources."""
        if {spec.file for spec in selector.specs} <= {None, *(spec.file for spec in self.given.specs)}:
            return self.found
        return discover(self.arguments, selector)

    def scan(self, selector: Selector, only: Mapping[str, Sequence[str]] | None = None) -> list[Scan]:
        """Return a scan of each source, except those whose data another source holds as well."""
        return self._scanned(selector, only)[0]

    def borrowed(self, selector: Selector) -> list[Skipped]:
        """Return a record of the sources that `scan` leaves out."""
        return self._scanned(selector, None)[1]

    def _scanned(
        self, selector: Selector, only: Mapping[str, Sequence[str]] | None
    ) -> tuple[list[Scan], list[Skipped]]:
        """Scan the sources.

        The first scan and the latest are kept, since a selection is often tried again with --ragged.
        """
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


def _read_as(convention: str, file: str) -> FileLayout | None:
    with contextlib.suppress(BadSource), look_at(file) as root:
        return CONVENTIONS[convention](root)
    return None


def with_data(scans: Sequence[Scan]) -> list[Scan]:
    """Return the scans that are readable and have some data."""
    return [scan for scan in scans if not scan.unreadable and any(root.nodes for root in scan.roots)]


def has_bad_sources(scans: Sequence[Scan]) -> bool:
    """Return whether some of these sources are unusable and others are not, so that a command needs --skip-bad."""
    passing = [scan for scan in scans if scan.roots or not scan.filtered]
    return 0 < len(with_data(passing)) < len(passing)
