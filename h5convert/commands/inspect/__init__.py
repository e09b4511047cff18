"""`h5convert inspect`: what is inside the sources, why they load slowly, and the command to run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from h5convert.commands.inspect.costs import diagnose, if_linked, sizes_on_disk
from h5convert.commands.inspect.outline import differences, outline
from h5convert.common import globs
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import discover
from h5convert.layouts.candidates import find_candidates
from h5convert.layouts.decision import rank
from h5convert.layouts.reading import PlannedReading
from h5convert.layouts.sources import Sources, has_bad_sources, with_data
from h5convert.model.boxes import cells
from h5convert.model.catalog import Node, Scan
from h5convert.model.options import SHARD_SIZE
from h5convert.model.selector import Selector
from h5convert.model.structures import episodes_of, values_of
from h5convert.plan.roles import dataset_bytes


def inspect_sources(
    arguments: Sequence[str], selector: Selector, workers: Workers, listener: Listener
) -> dict[str, Any]:
    """Describe the sources, as `inspect --json` prints it.

    Selection options are checked and completed, if there are any.
    """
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
        candidates = find_candidates(sources, given)
        advice["convention"] = candidates.convention
        readings, doubt, is_close, notes = rank(sources, candidates.readings(), skip_bad)
    except Refused as refusal:
        return advice | {"problem": str(refusal)}
    notes = [*candidates.notes, *notes]
    best = readings[0]
    if best.selector.root and best.selector.sample == "segment":
        notes.append("The field _path gives each sample's path in its HDF5 file.")
    total = sum({(node.file, node.path): dataset_bytes(node) for node in _all_nodes(scans)}.values())
    described = [_described(each, given, total, each is best) for each in readings]
    return {
        **advice,
        **best.summary,
        **described[0],
        "bytes": round(best.scale * best.plan.nbytes),
        "shards": best.plan.shards
        if best.scale == 1
        else len(best.plan.data) + int(best.scale * best.plan.nbytes / SHARD_SIZE),
        "disk": {format: round(best.scale * size) for format, size in sizes_on_disk(best.plan).items()},
        "link": if_linked(best),
        "notes": notes,
        "warnings": [*candidates.warnings, *best.warnings],
        "diagnosis": diagnose(best.plan, len(scans), best.summary["segments"] if best.subset else None),
        "alternatives": described[1:],
        "readings": described,
        "is_close": is_close,
        "doubt": doubt or None,
    }


def _all_nodes(scans: Sequence[Scan]) -> Iterator[Node]:
    return (node for scan in scans for root in scan.roots for node in root.nodes.values())


def _coverage(reading: PlannedReading, total: int) -> float:
    """Return the share of the sources' bytes that lies in samples."""
    if reading.subset:
        return reading.subset.coverage
    shares: dict[tuple[str, str], float] = {}
    sizes = {}
    for column in reading.plan.data:
        for node, view, _ in column.pieces if column.column.per != "row" else ():
            whole = values_of(node)
            if whole.placement.kind != "memory" and whole.nbytes:
                taken = uneven.sizes(view.box[0]).sum() if (uneven := episodes_of(node)) else cells(view.box)
                share = taken / math.prod((whole if uneven else node).shape)
                sizes[node.file, node.path] = dataset_bytes(whole if uneven else node)
                shares[node.file, node.path] = shares.get((node.file, node.path), 0) + float(share)
    return min(1, sum(size * min(1, shares[key]) for key, size in sizes.items()) / max(1, total))


def _described(reading: PlannedReading, given: Selector, total: int, is_first: bool) -> dict[str, Any]:
    summary = reading.summary
    return {
        "layout": reading.description,
        "why": reading.why,
        "coverage": round(_coverage(reading, total), 4),
        "command": reading.command,
        "command_line": reading.command_line(given, "shards", is_first),
        "selection": reading.selector.arguments(),
        "samples": summary["samples"],
        "fields": summary["fields"],
    }
