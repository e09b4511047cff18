"""What `h5convert inspect` finds: what is inside, why it loads slowly, and the command to run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from h5convert.commands.inspect.diagnose import diagnose
from h5convert.commands.inspect.glimpses import sizes_on_disk
from h5convert.commands.inspect.linking import if_linked
from h5convert.commands.inspect.outline import differences, outline
from h5convert.common import globs
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import discover
from h5convert.layouts.advice import Suggestion, has_bad_sources
from h5convert.layouts.decision import rank
from h5convert.layouts.meaning import understand
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.boxes import cells
from h5convert.model.catalog import Node, Scan
from h5convert.model.options import SHARD_SIZE
from h5convert.model.selector import Selector
from h5convert.model.structures import episodes_of, values_of
from h5convert.plan.roles import dataset_bytes


def inspect(arguments: Sequence[str], selector: Selector, workers: Workers, listener: Listener) -> dict[str, Any]:
    """Without selection options it works out the layout. With some, it checks and completes them."""
    sources = Sources(arguments, discover(arguments, selector), selector, workers, listener)
    with young_gc_only():
        scans = sources.scan(Selector(exclude=selector.exclude, decode=selector.decode))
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
        "readings": [],
        "is_close": False,
        "doubt": None,
    }
    skip_bad = has_bad_sources(scans)
    try:
        meaning = understand(sources, given)
        advice["convention"] = meaning.convention
        suggestions, doubt, is_close, notes = rank(sources, meaning.layouts(), skip_bad)
    except Refused as refusal:
        return advice | {"problem": str(refusal)}
    notes = [*meaning.notes, *notes]
    best = suggestions[0]
    if best.selector.root and best.selector.sample == "segment":
        notes.append("ShardDataset(OUT, fields=[..., '_path']) gives each sample the path that it has here")
    total = sum({(node.file, node.path): dataset_bytes(node) for node in _all_nodes(scans)}.values())
    readings = [_reading(each, given, total, each is best) for each in suggestions]
    return {
        **advice,
        **best.summary,
        **readings[0],
        "bytes": round(best.scale * best.plan.nbytes),
        "shards": best.plan.shards
        if best.scale == 1
        else len(best.plan.data) + int(best.scale * best.plan.nbytes / SHARD_SIZE),
        "disk": {format: round(best.scale * size) for format, size in sizes_on_disk(best.plan).items()},
        "link": if_linked(best),
        "notes": notes,
        "warnings": [*meaning.warnings, *best.warnings],
        "diagnosis": diagnose(best.plan, len(scans), best.summary["segments"] if best.layout.trial else None),
        "alternatives": readings[1:],
        "readings": readings,
        "is_close": is_close,
        "doubt": doubt or None,
    }


def _all_nodes(scans: Sequence[Scan]) -> Iterator[Node]:
    return (node for scan in scans for root in scan.roots for node in root.nodes.values())


def _coverage(suggestion: Suggestion, total: int) -> float:
    """The share of the sources' bytes that lies in samples."""
    if suggestion.layout.trial:
        return suggestion.layout.trial.coverage
    shares: dict[tuple[str, str], float] = {}
    sizes = {}
    for column in suggestion.plan.data:
        for node, view, _ in column.pieces if column.column.per != "row" else ():
            whole = values_of(node)
            if whole.placement.kind != "memory" and whole.nbytes:
                taken = uneven.sizes(view.box[0]).sum() if (uneven := episodes_of(node)) else cells(view.box)
                share = taken / math.prod((whole if uneven else node).shape)
                sizes[node.file, node.path] = dataset_bytes(whole if uneven else node)
                shares[node.file, node.path] = shares.get((node.file, node.path), 0) + float(share)
    return min(1, sum(size * min(1, shares[key]) for key, size in sizes.items()) / max(1, total))


def _reading(suggestion: Suggestion, given: Selector, total: int, is_first: bool) -> dict[str, Any]:
    summary = suggestion.summary
    return {
        "layout": suggestion.layout.description,
        "why": suggestion.layout.why,
        "coverage": round(_coverage(suggestion, total), 4),
        "command": suggestion.command,
        "command_line": suggestion.command_line(given, "shards", is_first),
        "selection": suggestion.selector.arguments(),
        "samples": summary["samples"],
        "fields": summary["fields"],
    }
