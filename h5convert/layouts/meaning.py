"""The readings that fit the sources: what their convention says, or else what their structure suggests."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from h5convert.common import globs
from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.layouts.advice import Layout
from h5convert.layouts.combine import ByFile, check_pairs, combine, select
from h5convert.layouts.conventions.base import Reading
from h5convert.layouts.patterns import partner_glob, target_in
from h5convert.layouts.readings.groupings import Contents, by_depth
from h5convert.layouts.readings.measures import CLOSE, ranked
from h5convert.layouts.readings.pairs import inputs_and_targets, paired_datasets, paired_files
from h5convert.layouts.readings.selectors import as_layout
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector

AS_SELECTED = "as selected"  # the description of the reading that the options spell out


class Meaning(NamedTuple):
    scans: list[Scan]  # of every source, made with the options that were given or that the convention implies
    layouts: Callable[[], Iterator[Layout]]  # the readings that fit, the best first. Each takes time to spell out
    convention: str | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def understand(sources: Sources, given: Selector, kind_before: str = "") -> Meaning:
    """Raises Refused for sources that cannot be joined. A reading of `kind_before` comes first, if one still fits."""
    if given.chooses_samples:
        return _as_selected(given, sources.scan(given), given)
    convention, readings = sources.recognised
    if convention:
        return _by_convention(sources, given, convention, readings, kind_before)
    return _by_structure(sources, given, given, sources.scan(given), kind_before)


def _as_selected(selector: Selector, scans: list[Scan], given: Selector) -> Meaning:
    return Meaning(scans, lambda: iter([Layout(AS_SELECTED, selector, "the options say so", typed=given)]))


def _by_convention(sources: Sources, given: Selector, name: str, readings: ByFile, kind_before: str) -> Meaning:
    reading, selector = combine(readings, given)
    first_file = short_path(next(iter(readings)))
    if reading.fields and not selector.fields:
        raise Refused(f"{first_file}: --keep and --exclude leave no field. Name one with -f.")
    check_pairs(readings, sources.found_with(selector))
    selector, scans = _scan_without_idle_globs(sources, selector, given, reading)
    if not reading.fields:
        return _by_structure(sources, given, selector, scans, kind_before)._replace(
            convention=name, warnings=reading.warnings
        )

    def layout(each: Reading, its_selector: Selector) -> Layout:
        return Layout(f"{name}, where a sample is {each.sample}", its_selector, f"it is a file of {name}", -CLOSE)

    own = layout(reading, selector)._replace(score=None, typed=given, doubt=reading.refusal or reading.doubt)
    rival = layout(reading.rival, select(reading.rival, given))._replace(score=0) if reading.rival else None
    rival = rival or _with_targets(readings, given, selector, sources.found.base)
    others = [layout(each, select(each, given)) for each in reading.alternatives]
    layouts = [rival, own, *others] if rival else [own, *others]
    return Meaning(scans, lambda: iter(layouts), name, reading.notes, reading.warnings)


def _with_targets(readings: ByFile, given: Selector, joined: Selector, base: str) -> Layout | None:
    """Fields from two series of files, if the names of some say that they hold the targets of the others."""
    series = inputs_and_targets(list(readings), base)
    if not series or any(spec.file for spec in joined.specs):
        return None
    inputs, targets = series
    _, own = combine({file: readings[file] for file in inputs}, given)
    reading, theirs = combine({file: readings[file] for file in targets}, given)
    if own.root or theirs.root:
        return None
    word, glob = target_in(targets[0].removeprefix(base)), partner_glob(targets, inputs[0])
    fields = [field for field in reading.fields if field.option() in theirs.fields]
    named = (each._replace(name=word if len(fields) == 1 else f"{word}/{each.name or each.path}") for each in fields)
    paired = replace(own if joined.root else joined, fields=(*own.fields, *(each.option(glob) for each in named)))
    return Layout("with their targets from other files", paired, "the names of the files say so", score=0)


def _scan_without_idle_globs(
    sources: Sources, selector: Selector, given: Selector, reading: Reading
) -> tuple[Selector, list[Scan]]:
    """A glob that matches nothing is reported as the user's mistake. Those of a convention are no mistake."""
    matched = {pair for scan in sources.scan(selector) for pair in scan.matched}
    keep = tuple(glob for glob in selector.keep if ("--keep", glob) in matched or glob in given.keep)
    # Nor is it one to exclude what the convention then does not ask for.
    known = [
        *reading.not_data,
        *dict(reading.unreadable),
        *reading.side_arrays,
        *(field.path for field in reading.fields),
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
) -> Meaning:
    """`selector` is the given one, with what a convention excludes."""
    seen = with_data(scans)
    if given.where and not seen:  # it may be meant for the segments of another reading
        seen = with_data(sources.scan(replace(selector, where=())))
    if given.kept_data or given.ragged or not seen:
        return _as_selected(selector, scans, given)
    contents = Contents.of(seen, sources.found.base)
    found = [*by_depth(contents), *paired_datasets(contents), *paired_files(contents)]
    cuts = ranked([grouping for grouping in found if grouping.is_usable], kind_before)

    def layouts() -> Iterator[Layout]:
        has_marks = cuts and cuts[0].marks and cuts[0].is_flat
        flat = Layout("one for each row", Selector(), "it is the default", 0 if has_marks else -math.inf, is_flat=True)
        for layout in chain(map(as_layout, cuts), [flat]):
            own = layout.selector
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
            doubt = layout.doubt
            if own.skip_incomplete and not selector.skip_incomplete:
                doubt = "the best reading leaves out the segments that lack a field"
            elif kind_before and layout.kind != kind_before:
                doubt = "the reading with which the output was made no longer fits its sources"
            trial = None if selector.where else layout.trial  # a few segments do not tell how many pass
            typed = given if adjusted == selector else None
            yield layout._replace(selector=adjusted, typed=typed, trial=trial, doubt=doubt)

    return Meaning(scans, layouts)
