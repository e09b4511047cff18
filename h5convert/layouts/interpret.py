"""Decides by which selection the sources of a conversion are read."""

from collections.abc import Sequence
from typing import NamedTuple

from h5convert.events import Listener
from h5convert.execute.survey import scan_sources
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import Found
from h5convert.layouts.advice import Adviser
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector


class Interpretation(NamedTuple):
    """What the sources mean."""

    selector: Selector  # the one given, or the one that the files' convention implies
    scans: list[Scan]  # of every source, made with that selector
    convention: str | None
    notes: list[str]
    warnings: list[str]


def interpret(
    arguments: Sequence[str], found: Found, given: Selector, target: str, workers: Workers, listener: Listener
) -> Interpretation:
    """Scan the sources. Refuses, with the command to run instead, where the defaults would plainly misread them."""
    scans = scan_sources(found, given, workers, listener)
    warnings = []
    if given == Selector():
        warnings = Adviser(arguments, found, list(scans), workers, listener).check_defaults(target)
    return Interpretation(given, scans, None, [], warnings)
