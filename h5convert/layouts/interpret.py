"""Decides by which selection the sources of a conversion are read."""

from collections.abc import Sequence
from typing import NamedTuple

from h5convert.common.words import count, format_shape, short_path, some
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.workers import Workers
from h5convert.hdf5.find.discover import Found
from h5convert.layouts.advice import Suggestion, has_bad_sources, suggest
from h5convert.layouts.meaning import Meaning, understand
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.catalog import Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import Selector


class Interpretation(NamedTuple):
    """What the sources mean."""

    selector: Selector  # the one given, or the one that the files' convention implies
    scans: list[Scan]  # of every source, made with that selector
    convention: str | None
    notes: list[str]
    warnings: list[str]
    found: Found  # without the files that the selector pairs with the sources
    declared: Declarations
    doubts: list[str]  # those of the warnings that say the segments may not belong in one field


def interpret(
    arguments: Sequence[str], found: Found, given: Selector, target: str, workers: Workers, listener: Listener
) -> Interpretation:
    """Scan the sources. Refuses, with the command to run instead, where the defaults would plainly misread them."""
    sources = Sources(arguments, found, given, workers, listener)
    meaning = understand(sources, given)
    # Whoever excludes something from a file that declares nothing has looked at it, and is not second-guessed.
    is_overruled = bool(given.exclude) and meaning.convention is None
    if meaning.objection and not is_overruled:
        raise _refusal(sources, meaning, target)
    notes = list(meaning.notes)
    if meaning.selector.fields != given.fields:
        notes.insert(0, f"read as {meaning.layouts[0].description}")
    found = sources.found_with(meaning.selector)
    declared = sources.declarations(meaning.scans)
    doubts = _rival_warning(sources, meaning, target)
    warnings = [*meaning.warnings, *doubts]
    return Interpretation(meaning.selector, meaning.scans, meaning.convention, notes, warnings, found, declared, doubts)


def _rival_warning(sources: Sources, meaning: Meaning, target: str) -> list[str]:
    if meaning.rival is None:
        return []
    try:
        (rival,) = suggest(sources, [meaning.rival], has_bad_sources(meaning.scans))
    except Refused:  # their rows do not pair up
        return []
    segments = some([root.place for scan in meaning.scans for root in scan.roots], 4)
    return [
        f"{segments} follow one another, as more samples. If they are rather fields of the same samples, "
        f"for {_samples(rival)}, run instead:\n  {rival.command_line(sources.given, target)}"
    ]


def _refusal(sources: Sources, meaning: Meaning, target: str) -> Refused:
    """Training on one episode by accident is worse than an error."""
    file = (with_data(meaning.scans) or meaning.scans)[0].file
    headline = f"{short_path(file)}: {meaning.objection}."
    escape = "To take the file as flat rows all the same, add --root /"
    try:
        best, *others = suggest(sources, meaning.layouts, has_bad_sources(meaning.scans))
    except Refused as problem:
        return Refused(f"{headline} It cannot be read in that way either:\n  {problem}\n{escape}")
    lines = [f"{headline} For {_samples(best)}, run instead:", f"  {best.command_line(sources.given, target)}"]
    lines += [f"  ({warning})" for warning in [*best.warnings, *meaning.warnings][:2]]
    for other in others:
        lines.append(f"If it is rather {other.description}, for {_samples(other)}:")
        lines.append(f"  {other.command_line(sources.given, target)}")
    return Refused("\n".join([*lines, f"`h5convert inspect` explains it. {escape}"]))


def _samples(suggestion: Suggestion) -> str:
    summary = suggestion.summary
    shapes = [f"{name} {format_shape(field['shape'])}" for name, field in summary["fields"].items()]
    return f"{count(summary['samples'], 'sample')} of {some(shapes, 4)}"
