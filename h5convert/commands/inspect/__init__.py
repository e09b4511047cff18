"""What `h5convert inspect` finds: what is inside, why it loads slowly, and the command to run."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from h5convert.commands.inspect.diagnose import diagnose
from h5convert.commands.inspect.glimpses import sizes_on_disk
from h5convert.commands.inspect.images import with_images
from h5convert.commands.inspect.linking import if_linked
from h5convert.commands.inspect.outline import differences, outline
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.workers import Workers
from h5convert.hdf5.find.discover import discover
from h5convert.layouts import guesses
from h5convert.layouts.advice import Suggestion, has_bad_sources, suggest
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.meaning import Meaning, adjusted, understand
from h5convert.layouts.sources import Sources, with_data
from h5convert.model import globs
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector
from h5convert.plan.select import packed_fields


def inspect(arguments: Sequence[str], selector: Selector, workers: Workers, listener: Listener) -> dict[str, Any]:
    """Without selection options it works out the layout. With some, it checks and completes them."""
    sources = Sources(arguments, discover(arguments, selector), selector, workers, listener)
    with young_gc_only():
        scans = sources.scan(Selector(exclude=selector.exclude))
        readable = [scan for scan in scans if not scan.unreadable]
        if not readable:
            raise Refused("\n".join(str(error) for scan in scans for error in scan.bad))
        advice = _advice(sources, _without_unreadable(selector, scans), scans)
    return {
        "files": len(scans),
        "ignored_files": sources.found.ignored,
        "tree": outline(readable),
        "differences": differences(readable, sources.found.names),
        "bad": [str(error) for scan in scans for error in scan.bad],
        "skipped": [item._asdict() for scan in readable for item in scan.skipped],
        **advice,
        "warnings": [*sources.found.warnings, *advice["warnings"]],
    }


def _without_unreadable(selector: Selector, scans: Sequence[Scan]) -> Selector:
    if selector.fields:
        return selector
    unreadable = dict.fromkeys(globs.escape(error.path) for scan in with_data(scans) for error in scan.bad)
    return replace(selector, exclude=(*selector.exclude, *unreadable))


def _advice(sources: Sources, given: Selector, scans: Sequence[Scan]) -> dict[str, Any]:
    advice: dict[str, Any] = {
        "convention": None,
        "layout": "unknown",
        "notes": [],
        "warnings": [],
        "diagnosis": [],
        "problem": None,
        "command": None,
        "alternatives": [],
    }
    try:
        meaning = understand(sources, given)
        advice |= {"convention": meaning.convention, "layout": meaning.layouts[0].description}
        layouts = [meaning.rival, *_layouts(meaning)] if meaning.rival else _layouts(meaning)
        best, *others = suggest(sources, layouts, has_bad_sources(scans))
    except Refused as refusal:
        return advice | {"problem": str(refusal)}
    notes = list(meaning.notes)
    if pictures := with_images(best):
        with contextlib.suppress(Refused):
            (best,) = suggest(sources, pictures, has_bad_sources(scans))
            notes.append(
                ":image gives the colours as Pillow does. For RGB frames that went to OpenCV's imencode as they were, "
                "as ALOHA's do, :image-bgr is right. `h5convert show OUT --png FILE` shows which it is"
            )
    return {
        **advice,
        **best.summary,
        **_reading(best, given),
        "bytes": best.plan.nbytes,
        "shards": best.plan.shards,
        "disk": sizes_on_disk(best.plan),
        "link": if_linked(best),
        "notes": notes,
        "warnings": [*meaning.warnings, *best.warnings],
        "diagnosis": diagnose(best.plan, len(scans)),
        "alternatives": [_reading(each, given) for each in others],
    }


def _layouts(meaning: Meaning) -> list[Layout]:
    """With the readings that `convert` does not look for, since flat rows are valid too."""
    if meaning.convention and _is_worth_decoding(meaning):
        stored, *others = meaning.layouts
        typed = stored.typed and replace(stored.typed, decode=True)
        decoded = Layout(stored.description, replace(stored.selector, decode=True), Confidence.LIKELY, typed=typed)
        return [decoded, stored._replace(description=f"{stored.description}, not decoded"), *others]
    if meaning.contents is None:
        return meaning.layouts
    refined = [adjusted(layout, meaning.selector) for layout in guesses.refine(meaning.contents)]
    likely = [layout for layout in refined if layout.confidence is Confidence.LIKELY]
    return [*likely, *meaning.layouts, *(layout for layout in refined if layout not in likely)]


def _is_worth_decoding(meaning: Meaning) -> bool:
    """Whether fields are packed, or times count from different origins."""
    roots = [root for scan in meaning.scans for root in scan.roots]
    clocks = {(name, node.scale) for root in roots for name, node in root.nodes.items() if " since " in str(node.scale)}
    clocks_differ = len(clocks) > len({name for name, _ in clocks})
    return not meaning.selector.decode and (clocks_differ or bool(packed_fields(roots)))


def _reading(suggestion: Suggestion, given: Selector) -> dict[str, Any]:
    summary = suggestion.summary
    return {
        "layout": suggestion.description,
        "command": suggestion.command,
        "command_line": suggestion.command_line(given, "shards"),
        "selection": suggestion.selector.arguments(),
        "samples": summary["samples"],
        "fields": summary["fields"],
    }
