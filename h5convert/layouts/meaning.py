"""What the sources mean: what their convention says, or else what the rules guess."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.layouts import guesses
from h5convert.layouts.advice import has_bad_sources, suggest
from h5convert.layouts.combine import combine, select
from h5convert.layouts.conventions.base import Reading
from h5convert.layouts.guesses import leftovers
from h5convert.layouts.guesses.contents import Contents
from h5convert.layouts.guesses.files import targets_after_inputs
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.recognise import Recognised
from h5convert.layouts.sources import Sources, with_data
from h5convert.layouts.variables import check_pairs
from h5convert.model import globs
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector


class Meaning(NamedTuple):
    selector: Selector  # by which the sources are read, unless there is an objection
    scans: list[Scan]  # made with it
    layouts: list[Layout]  # the readings that fit, the best first
    objection: str = ""  # why the user must choose one of them
    convention: str | None = None
    contents: Contents | None = None  # if flat rows are what the rules guess, so that they may be refined
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    rival: Layout | None = None  # what is meant, if the segments are rather fields of the same samples


def chooses_samples(given: Selector) -> bool:
    """Whether the options say what a sample is. The others only adjust what a convention or a guess says."""
    return bool(given.fields or given.root or given.sample or given.segments) or given.axis is not None


def understand(sources: Sources, given: Selector) -> Meaning:
    """Raises Refused for sources that cannot be joined."""
    if chooses_samples(given):
        return Meaning(given, sources.scan(given), [Layout("as selected", given)])
    if sources.recognised:
        meaning = _by_convention(sources, sources.recognised, given)
    else:
        meaning = _by_guess(sources, given, given, sources.scan(given))
    return meaning._replace(rival=meaning.rival or targets_after_inputs(meaning.scans, meaning.selector))


def _by_convention(sources: Sources, recognised: Recognised, given: Selector) -> Meaning:
    name = recognised.convention
    reading, selector = combine(recognised.files, given)
    first_file = short_path(recognised.files[0].file)
    if reading.fields and not selector.fields:
        raise Refused(f"{first_file}: --keep and --exclude leave no field. Name one with -f.")
    check_pairs(recognised.files, sources.found_with(selector))
    selector, scans = _scan_without_idle_globs(sources, selector, given, reading)
    if not reading.fields:
        meaning = _by_guess(sources, given, selector, scans)
        return meaning._replace(convention=name, warnings=[*reading.warnings, *meaning.warnings])

    warnings = list(reading.warnings)
    converted = {scan.file for scan in scans if not scan.bad}
    if foreign := [short_path(file) for file in recognised.foreign if file in converted]:
        warnings.append(f"{foreign[0]} cannot be read as {name}, so it is taken, unchecked, like {first_file}")
    best = Layout(f"{name}, where a sample is {reading.sample}", selector, Confidence.CERTAIN)
    if not reading.refusal:
        best = best._replace(typed=given)

    def as_layout(other: Reading) -> Layout:
        return Layout(f"{name}, where a sample is {other.sample}", select(other, given))

    layouts = [best, *map(as_layout, reading.alternatives)]
    rival = as_layout(reading.rival) if reading.rival else None
    return Meaning(selector, scans, layouts, reading.refusal, name, None, reading.notes, warnings, rival)


def _scan_without_idle_globs(
    sources: Sources, selector: Selector, given: Selector, reading: Reading
) -> tuple[Selector, list[Scan]]:
    """A glob that matches nothing is reported as the user's mistake. Those of a convention are no mistake."""
    scans = sources.scan(selector)
    matched_at_first = {pair for scan in scans for pair in scan.matched}
    keep = tuple(glob for glob in selector.keep if ("--keep", glob) in matched_at_first or glob in given.keep)
    scans = sources.scan(replace(selector, keep=keep))  # even an idle one keeps the attributes of its group
    matched = {pair for scan in scans for pair in scan.matched}

    def is_mistaken(glob: str) -> bool:
        """It is none to exclude what the convention then does not ask for."""
        known = [*reading.not_data, *reading.side_arrays, *(field.path for field in reading.fields)]
        is_used = ("--exclude", glob) in matched_at_first or any(_overlap(glob, each) for each in known)
        return glob in given.exclude and not is_used

    exclude = tuple(glob for glob in selector.exclude if ("--exclude", glob) in matched or is_mistaken(glob))
    return replace(selector, keep=keep, exclude=exclude), scans


def _overlap(glob: str, absolute: str) -> bool:
    return globs.covers(glob, absolute, "/") or globs.matches(globs.levels(absolute), globs.levels(glob))


def _by_guess(sources: Sources, given: Selector, selector: Selector, scans: list[Scan]) -> Meaning:
    """`selector` is the given one, with what a convention excludes."""
    flat = Layout("flat rows", selector, typed=given)
    contents = Contents.of(with_data(scans))
    if given.keep or given.ragged:
        return Meaning(selector, scans, [flat._replace(description="as selected")])
    if contents is None:
        return Meaning(selector, scans, [flat])

    layouts = [adjusted(layout, selector) for layout in guesses.guess(contents)]
    warnings = []
    if layouts and layouts[0].confidence is Confidence.CERTAIN:
        try:
            suggest(sources, layouts[:1], has_bad_sources(scans))
        except Refused as problem:  # a guess that fails must not stand in the way of flat rows
            warnings.append(f"this looks like {layouts[0].description}, but cannot be read so: {problem}")
            layouts = []
        else:
            return Meaning(selector, scans, layouts, f"this is {layouts[0].description}, not flat rows")
    if objection := leftovers.objection(contents):
        choices = [adjusted(layout, selector) for layout in leftovers.choices(contents)]
        return Meaning(selector, scans, [*layouts, *choices], objection, contents=contents, warnings=warnings)
    return Meaning(selector, scans, [flat, *layouts], contents=contents, warnings=warnings)


def adjusted(layout: Layout, given: Selector) -> Layout:
    """A guess with the options that only adjust it."""
    selector = replace(
        layout.selector,
        exclude=(*given.exclude, *layout.selector.exclude),
        decode=given.decode,
        skip_incomplete=given.skip_incomplete or layout.selector.skip_incomplete,
    )
    return layout._replace(selector=selector)
