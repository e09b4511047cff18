"""Which reading `convert` takes: the one that `inspect` lists first, unless that is in doubt."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, takewhile
from typing import NamedTuple

from h5convert.common.words import count, format_shape, shell_command, short_path, some
from h5convert.errors import Refused, Skipped
from h5convert.hdf5.discover import Found
from h5convert.layouts.advice import Layout, Suggestion, has_bad_sources, suggest
from h5convert.layouts.images import ON_COLOURS, holds_images, with_images
from h5convert.layouts.meaning import AS_SELECTED, Meaning, understand
from h5convert.layouts.readings.measures import CLOSE
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import ALL_ATTRIBUTES, Selector

_LONGEST_NOTE = 200  # characters of options


class Ranking(NamedTuple):
    suggestions: list[Suggestion]  # the best first
    doubt: str  # why plain `convert` does not take the first; empty if it does
    is_close: bool  # whether that is because the second is about as good
    notes: list[str]


class Interpretation(NamedTuple):
    """How `convert` reads the sources."""

    selector: Selector  # the one that was given, or the one that was worked out
    kind: str  # see `Layout.kind`
    scans: list[Scan]  # made with that selector
    found: Found  # without the files that the selector pairs with the sources
    skipped: list[Skipped]  # the files that have no scan
    declared: Declarations
    notes: list[str]
    warnings: list[str]


def rank(sources: Sources, layouts: Iterable[Layout], skip_bad: bool) -> Ranking:
    """Prove these readings, and judge whether the first may be taken unasked. Raises Refused if none works."""
    plain = suggest(sources, layouts, skip_bad)
    pictured = [with_images(sources, each, skip_bad) for each in plain]
    best, *others = (new or old for new, old in zip(pictured, plain, strict=True))
    is_close = bool(others) and _is_close(best.layout, others[0].layout)
    doubt = best.doubt or ("two readings fit about equally well" if is_close else "")
    # A convention that only lacks a flag, such as --genes, needs no more than that.
    first = best.spelled_out() if best.layout.doubt or (doubt and best.layout.score is not None) else best
    suggestions = [first, *(each.spelled_out() for each in others)]
    return Ranking(suggestions, doubt, is_close, [ON_COLOURS] if pictured[0] else [])


def _is_close(best: Layout, other: Layout) -> bool:
    return best.score is not None and other.score is not None and best.score - other.score < CLOSE


def interpret(sources: Sources, target: str, kind_before: str) -> Interpretation:
    """Take the best reading. If that is in doubt, refuse with the command for each of the likely ones."""
    given = sources.given
    meaning = understand(sources, given, kind_before)
    layouts = meaning.layouts()
    best = next(layouts)
    rivals = list(takewhile(lambda other: _is_close(best, other), layouts))
    selector, notes, warnings = best.selector, list(meaning.notes), [*meaning.warnings, *best.warnings]
    if best.doubt or rivals or _needs_proof(best, sources):
        try:
            ranking = rank(sources, [best, *rivals], has_bad_sources(meaning.scans))
        except Refused:
            raise _refusal(sources, meaning, target) from None
        if ranking.doubt:
            raise _refusal(sources, meaning, target)
        selector, notes = ranking.suggestions[0].selector, notes + ranking.notes
    if best.description != AS_SELECTED:
        notes.insert(0, _announcement(best, selector))
    if selector.fields and not given.fields:  # nobody has chosen fields, so nothing is held back
        selector = replace(selector, keep=(*selector.keep, ALL_ATTRIBUTES))
    scans, found = sources.scan(selector), sources.found_with(selector)
    skipped = [*found.unpaired, *sources.borrowed(selector)]
    return Interpretation(selector, best.kind, scans, found, skipped, sources.declarations(scans), notes, warnings)


def _needs_proof(layout: Layout, sources: Sources) -> bool:
    """Whether planning it may add options, such as `--ragged` or `:image`. That is spared for the usual sources."""
    if layout.description == AS_SELECTED:
        return False
    if layout.score is not None and not layout.is_flat:
        return True
    scans = with_data(sources.scan(layout.selector))
    return any(map(holds_images, chain.from_iterable(scan.roots[0].nodes.values() for scan in scans[:1])))


def _announcement(layout: Layout, selector: Selector) -> str:
    if layout.score is None:
        return f"read as {layout.description}"
    options = shell_command(selector.arguments())
    spelled = f", as with {options}" if 0 < len(options) <= _LONGEST_NOTE else ""
    return f"read as samples, {layout.description}{spelled}"


def _refusal(sources: Sources, meaning: Meaning, target: str) -> Refused:
    """Training on the wrong samples by accident is far worse than an error."""
    ranking = rank(sources, meaning.layouts(), has_bad_sources(meaning.scans))
    file = short_path((with_data(meaning.scans) or meaning.scans)[0].file)
    lines = [f"{file}: {ranking.doubt or 'its best reading cannot be converted'}."]
    for place, each in enumerate(ranking.suggestions):
        lines += [
            f"{'Or for' if place else 'For'} {_samples(each)}:",
            f"  {each.command_line(sources.given, target, not place)}",
        ]
    return Refused("\n".join([*lines, "`h5convert inspect` explains these readings."]))


def _samples(suggestion: Suggestion) -> str:
    summary = suggestion.summary
    shapes = [f"{name} {format_shape(field['shape'])}" for name, field in summary["fields"].items()]
    return f"{count(summary['samples'], 'sample')} of {some(shapes, 4)}, {suggestion.layout.description}"
