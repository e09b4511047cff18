"""Decides which reading `convert` takes: the one that `inspect` lists first, unless that is in doubt."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, takewhile
from typing import NamedTuple

from h5convert.common.words import count, format_shape, shell_command, short_path, some
from h5convert.errors import Refused, Skipped
from h5convert.hdf5.discover import Found
from h5convert.layouts.candidates import AS_SELECTED, Candidates, find_candidates
from h5convert.layouts.reading import ON_COLOURS, PlannedReading, Reading, holds_images, plan_readings, with_images
from h5convert.layouts.sources import Sources, has_bad_sources, with_data
from h5convert.limits import LIMITS
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import ALL_ATTRIBUTES, Selector

_LONGEST_NOTE = 200  # characters of options


class Ranking(NamedTuple):
    """The readings that work, as `inspect` lists them."""

    readings: list[PlannedReading]  # the best first
    doubt: str  # why plain `convert` does not take the first; empty if it does
    is_close: bool  # whether that is because the second is about as good
    notes: list[str]


class Decision(NamedTuple):
    """The reading that `convert` takes, and the scans of the sources under it."""

    selector: Selector  # the one that was given, or the one that was worked out
    kind: str  # see `Reading.kind`
    scans: list[Scan]
    found: Found  # without the files that the selector pairs with the sources
    skipped: list[Skipped]  # the files that have no scan
    declared: Declarations
    notes: list[str]
    warnings: list[str]


def rank(sources: Sources, readings: Iterable[Reading], skip_bad: bool) -> Ranking:
    """Plan these readings, and judge whether the first may be taken unasked. Raises Refused if none works."""
    plain = plan_readings(sources, readings, skip_bad)
    pictured = [with_images(sources, each, skip_bad) for each in plain]
    best, *others = (new or old for new, old in zip(pictured, plain, strict=True))
    is_close = bool(others) and _is_close(best, others[0])
    doubt = best.mend_doubt or best.doubt or ("two readings fit about equally well" if is_close else "")
    # A convention that only lacks a flag, such as --genes, needs no more than that.
    first = best.spelled_out() if best.doubt or (doubt and best.score is not None) else best
    return Ranking(
        [first, *(each.spelled_out() for each in others)], doubt, is_close, [ON_COLOURS] if pictured[0] else []
    )


def _is_close(best: Reading, other: Reading) -> bool:
    return best.score is not None and other.score is not None and best.score - other.score < LIMITS.close_margin


def decide(sources: Sources, target: str, kind_before: str) -> Decision:
    """Take the best reading. If that is in doubt, refuse with the command for each of the likely ones."""
    given = sources.given
    candidates = find_candidates(sources, given, kind_before)
    readings = candidates.readings()
    best = next(readings)
    rivals = list(takewhile(lambda other: _is_close(best, other), readings))
    selector, notes, warnings = best.selector, list(candidates.notes), [*candidates.warnings, *best.warnings]
    if best.doubt or rivals or _may_need_remedies(best, sources):
        try:
            ranking = rank(sources, [best, *rivals], has_bad_sources(candidates.scans))
        except Refused:
            raise _refusal(sources, candidates, target) from None
        if ranking.doubt:
            raise _refusal(sources, candidates, target)
        selector, notes = ranking.readings[0].selector, notes + ranking.notes
    if best.description != AS_SELECTED:
        notes.insert(0, _announcement(best, selector))
    if selector.fields and not given.fields:  # nobody has chosen fields, so nothing is held back
        selector = replace(selector, keep=(*selector.keep, ALL_ATTRIBUTES))
    scans, found = sources.scan(selector), sources.found_with(selector)
    skipped = [*found.unpaired, *sources.borrowed(selector)]
    return Decision(selector, best.kind, scans, found, skipped, sources.declarations(scans), notes, warnings)


def _may_need_remedies(reading: Reading, sources: Sources) -> bool:
    """Return whether planning a reading may add options, such as `--ragged` or `:image`. If not, that step is saved."""
    if reading.description == AS_SELECTED:
        return False
    if reading.score is not None and not reading.is_flat:
        return True
    scans = with_data(sources.scan(reading.selector))
    return any(map(holds_images, chain.from_iterable(scan.roots[0].nodes.values() for scan in scans[:1])))


def _announcement(reading: Reading, selector: Selector) -> str:
    if reading.score is None:
        return f"read as {reading.description}"
    options = shell_command(selector.arguments())
    spelled = f", as with {options}" if 0 < len(options) <= _LONGEST_NOTE else ""
    return f"making one sample {reading.description.removeprefix('one ')}{spelled}"


def _refusal(sources: Sources, candidates: Candidates, target: str) -> Refused:
    """Return the refusal that lists the likely readings. Training on the wrong samples is far worse than an error."""
    ranking = rank(sources, candidates.readings(), has_bad_sources(candidates.scans))
    file = short_path((with_data(candidates.scans) or candidates.scans)[0].file)
    lines = [f"{file}: {ranking.doubt or 'its best reading cannot be converted'}."]
    for place, each in enumerate(ranking.readings):
        lines += [
            f"{'Or for' if place else 'For'} {_samples(each)}:",
            f"  {each.command_line(sources.given, target, not place)}",
        ]
    return Refused("\n".join([*lines, "`h5convert inspect` explains these readings."]))


def _samples(reading: PlannedReading) -> str:
    summary = reading.summary
    shapes = [f"{name} {format_shape(field['shape'])}" for name, field in summary["fields"].items()]
    return f"{count(summary['samples'], 'sample')} of {some(shapes, 4)}, {reading.description}"
