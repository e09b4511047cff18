"""The sources of one command, and what has been learned of them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from h5convert import storage
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.survey import scan_sources
from h5convert.execute.workers import Workers
from h5convert.hdf5.find.discover import Found, discover
from h5convert.layouts.layout import Trial
from h5convert.layouts.patterns import glob_for_files
from h5convert.layouts.recognise import Recognised, recognise
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import Selector

_LONGEST_ARGUMENTS = 300  # characters


@dataclass
class Sources:
    arguments: Sequence[str]
    found: Found  # with the options that were given
    given: Selector
    workers: Workers
    listener: Listener
    _scans: dict[tuple[Selector, bool], list[Scan]] = field(default_factory=dict)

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
    def recognised(self) -> Recognised | None:
        return recognise(self.found.files, self.workers, self.listener)

    def declarations(self, scans: Sequence[Scan]) -> Declarations:
        """What the sources' convention says, if these scans have segments that must agree."""
        if sum(len(scan.roots) for scan in scans) < 2 or not self.recognised:
            return Declarations()
        files = self.recognised.files
        readings = {file: (len(files) > 1 and reading.in_many_files) or reading for file, reading, _ in files}
        labels = {file: reading.labels for file, reading in readings.items() if reading.labels is not None}
        # With --root the user takes the files as they are.
        genes = {file: reading.genes for file, reading in readings.items()}
        return Declarations(labels, files[0].reading.bookkeeping, not self.given.root, genes)

    def found_with(self, selector: Selector) -> Found:
        """A field that names other files makes them its partners, and they are sources no longer."""
        if {spec.file for spec in selector.specs} <= {None, *(spec.file for spec in self.given.specs)}:
            return self.found
        return discover(self.arguments, selector)

    def scan(self, selector: Selector, trial: Trial | None = None) -> list[Scan]:
        """The first scan is kept, and the latest: a selection is often tried again with --ragged."""
        key = (replace(selector, ragged=False, genes=None), trial is None)
        if key not in self._scans:
            for stale in list(self._scans)[1:]:
                del self._scans[stale]
            found = self.found_with(selector)
            self._scans[key] = scan_sources(found, selector, self.workers, self.listener, only=trial and trial.only)
        return self._scans[key]


def with_data(scans: Sequence[Scan]) -> list[Scan]:
    return [scan for scan in scans if not scan.unreadable and any(root.nodes for root in scan.roots)]
