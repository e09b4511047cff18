"""Lists the readings that fit the sources: those that their convention gives, or else those that their structure
suggests.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from h5convert.common import globs
from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.layouts.conventions.base import FileLayout
from h5convert.layouts.conventions.combine import ByFile, check_pairs, combine, select
from h5convert.layouts.patterns import partner_glob, target_in
from h5convert.layouts.reading import Reading
from h5convert.layouts.sources import Sources, with_data
from h5convert.layouts.structure.groupings import Contents, by_depth
from h5convert.layouts.structure.options import as_reading
from h5convert.layouts.structure.pairs import inputs_and_targets, paired_datasets, paired_files
from h5convert.layouts.structure.scoring import ranked
from h5convert.limits import LIMITS
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector

AS_SELECTED = "as selected"  # the description of the reading that the options spell out


class Candidates(NamedTuple):
    """The readings that fit the sources, before any of them is planned."""

    scans: list[Scan]  # of every source, made with the options that were given or that the convention implies
    readings: Callable[[], Iterator[Reading]]  # the best first. Each takes time to spell out
    convention: str | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def find_candidates(sources: Sources, given: Selector, kind_before: str = "") -> Candidates:
    """Return the readings that fit, or refuse sources that cannot be joined. A reading of `kind_before` comes first."""
    if given.chooses_samples:
        return _as_selected(given, sources.scan(given), given)
    convention, readings = sources.recognised
    if convention:
        return _by_convention(sources, given, convention, readings, kind_before)
    return _by_structure(sources, given, given, sources.scan(given), kind_before)


def _as_selected(selector: Selector, scans: list[Scan], given: Selector) -> Candidates:
    return Candidates(scans, lambda: iter([Reading(AS_SELECTED, selector, "the options say so", typed=given)]))


def _by_convention(sources: Sources, given: Selector, name: str, layouts: ByFile, kind_before: str) -> Candidates:
    layout, selector = combine(layouts, given)
    first_file = short_path(next(iter(layouts)))
    if layout.fields and not selector.fields:
        raise Refused(f"{first_file}: --keep and --exclude leave no field. Name one with -f.")
    check_pairs(layouts, sources.found_with(selector))
    selector, scans = _scan_without_idle_globs(sources, selector, given, layout)
    if not layout.fields:
        by_structure = _by_structure(sources, given, selector, scans, kind_before)
        return by_structure._replace(convention=name, warnings=layout.warnings)

    def reading_of(each: FileLayout, its_selector: Selector, score: float | None) -> Reading:
        return Reading(f"{name}, where a sample is {each.sample}", its_selector, f"it is a file of {name}", score)

    own = replace(reading_of(layout, selector, None), typed=given, doubt=layout.refusal or layout.doubt)
    rival = reading_of(layout.rival, select(layout.rival, given), 0) if layout.rival else None
    rival = rival or _with_targets(layouts, given, selector, sources.found.base)
    others = [reading_of(each, select(each, given), -LIMITS.close_margin) for each in layout.alternatives]
    readings = [rival, own, *others] if rival else [own, *others]
    return Candidates(scans, lambda: iter(readings), name, layout.notes, layout.warnings)


def _with_targets(layouts: ByFile, given: Selector, joined: Selector, base: str) -> Reading | None:
    """Return a reading with fields from two series of files, if the names of one series say that it holds the
    targets.
    """
    series = inputs_and_targets(list(layouts), base)
    if not series or any(spec.file for spec in joined.specs):
        return None
    inputs, targets = series
    _, own = combine({file: layouts[file] for file in inputs}, given)
    layout, theirs = combine({file: layouts[file] for file in targets}, given)
    if own.root or theirs.root:
        return None
    word, glob = target_in(targets[0].removeprefix(base)), partner_glob(targets, inputs[0])
    fields = [field for field in layout.fields if field.option() in theirs.fields]
    named = (each._replace(name=word if len(fields) == 1 else f"{word}/{each.name or each.path}") for each in fields)
    paired = replace(own if joined.root else joined, fields=(*own.fields, *(each.option(glob) for each in named)))
    return Reading("with their targets from other files", paired, "the names of the files say so", score=0)


def _scan_without_idle_globs(
    sources: Sources, selector: Selector, given: Selector, layout: FileLayout
) -> tuple[Selector, list[Scan]]:
    """Scan the sources, and drop the convention's globs that match nothing.

    Only the user's own are reported as mistakes.
    """
    matched = {pair for scan in sources.scan(selector) for pair in scan.matched}
    keep = tuple(glob for glob in selector.keep if ("--keep", glob) in matched or glob in given.keep)
    # Nor is it one to exclude what the convention then does not ask for.
    known = [
        *layout.not_data,
        *dict(layout.unreadable),
        *layout.side_arrays,
        *(field.path for field in layout.fields),
    ]
    mistaken = {glob for glob in given.exclude if ("--exclude", glob) not in matched}
    mistaken -= {glob for glob in mistaken for each in known if globs.covers(glob, each, "/")}
    mistaken -= {glob for glob in mistaken for each in known if globs.matches(globs.levels(each), globs.levels(glob))}
    scans = sources.scan(replace(selector, keep=keep))  # even an idle one keeps the attributes of its group
    matched = {pair for scan in scans for pair in scan.matched}
    exclude = tuple(glob for glob in selector.exclude if ("--exclude", glob) in matched or glob in mistaken)
    return replace(selector, keep=keep, exclude=exclude), scans


def _by_structure(
    sources: Sources, given: Selector, selector: Selector, scans: list[Scan], kind_before: str
) -> Candidates:
    """Return the readings that the structure suggests. `selector` is the given one, plus what a convention excludes."""
    seen = with_data(scans)
    if given.where and not seen:  # it may be meant for the segments of another reading
        seen = with_data(sources.scan(replace(selector, where=())))
    if given.kept_data or given.ragged or not seen:
        return _as_selected(selector, scans, given)
    contents = Contents.of(seen, sources.found.base)
    found = [*by_depth(contents), *paired_datasets(contents), *paired_files(contents)]
    cuts = ranked([grouping for grouping in found if grouping.is_usable], kind_before)

    def readings() -> Iterator[Reading]:
        has_marks = cuts and cuts[0].marks and cuts[0].is_flat
        flat = Reading("one for each row", Selector(), "it is the default", 0 if has_marks else -math.inf, is_flat=True)
        for reading in chain(map(as_reading, cuts), [flat]):
            own = reading.selector
            adjusted = replace(
                own,
                keep=(*own.keep, *selector.keep),
                exclude=(*selector.exclude, *own.exclude),
                decode=selector.decode,
                skip_incomplete=selector.skip_incomplete or own.skip_incomplete,
                genes=selector.genes,
                where=selector.where,
                accept=selector.accept,
            )
            doubt = reading.doubt
            if own.skip_incomplete and not selector.skip_incomplete:
                doubt = "the best reading leaves out the segments that lack a field"
            elif kind_before and reading.kind != kind_before:
                doubt = "the reading with which the output was made no longer fits its sources"
            subset = None if selector.where else reading.subset  # a few segments do not tell how many pass
            typed = given if adjusted == selector else None
            yield replace(reading, selector=adjusted, typed=typed, subset=subset, doubt=doubt)

    return Candidates(scans, readings)
