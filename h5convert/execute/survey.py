"""From source files to a plan: scans them on the workers, refuses what is wrong, and measures what planning needs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from h5convert.common.words import count, short_path, some
from h5convert.errors import BadSource, Refused, Skipped, listing
from h5convert.events import Listener
from h5convert.execute.workers import R, T, Workers
from h5convert.hdf5.discover import Found
from h5convert.hdf5.measure import content_digest, measure, split
from h5convert.hdf5.read import Reader
from h5convert.hdf5.scan import ROOTS_PER_SCAN, Request, scan_file
from h5convert.model.boxes import Piece
from h5convert.model.catalog import Node, Scan
from h5convert.model.options import Options
from h5convert.model.selector import Selector
from h5convert.plan.output import Plan, plan_output
from h5convert.plan.select import select
from h5convert.plan.side_arrays import SideDraft, distinct, look_alike, side_drafts

_LARGEST_GRAIN = 4 << 20
BAD_SOURCE = "bad source: "


@contextlib.contextmanager
def young_gc_only() -> Iterator[None]:
    """A plan is millions of long-lived tuples. Walking them in full collections would double the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def scan_sources(
    found: Found, selector: Selector, workers: Workers, listener: Listener, direct: bool = True
) -> list[Scan]:
    request = Request(selector, found.companions, direct)
    listener.begin("scanning", len(found.files), "file")
    scans = []
    for scan in workers.map(functools.partial(scan_file, request), found.files):
        scans.append(scan)
        listener.advance(1)
    parts = [
        (scan, scan.pending[start : start + ROOTS_PER_SCAN])
        for scan in scans
        for start in range(0, len(scan.pending), ROOTS_PER_SCAN)
    ]
    if parts:
        listener.begin("scanning", sum(len(roots) for _, roots in parts), "root")
    results = workers.map(functools.partial(_scan_part, request), [(scan.file, roots) for scan, roots in parts], 1)
    for (scan, roots), part in zip(parts, results, strict=True):
        scan.absorb(part)
        listener.advance(len(roots))
    return scans


def _scan_part(request: Request, part: tuple[str, list[str]]) -> Scan:
    return scan_file(request, *part)


@dataclass
class Survey:
    """The sources that can be converted, and what the user should know about them."""

    scans: list[Scan]
    skipped: list[Skipped]
    warnings: list[str]


def preflight(scans: Sequence[Scan], selector: Selector, skip_bad: bool) -> Survey:
    """Refuse, naming every bad source and every option that does not fit."""
    for scan in scans:
        if not (scan.bad or scan.mistakes or any(root.nodes or root.kept for root in scan.roots)):
            lost = f" ({some([f'{item.path}: {item.reason}' for item in scan.skipped], 3)})" if scan.skipped else ""
            scan.bad.append(BadSource(scan.file, "", f"it holds no data to convert{lost}."))
    bad, good = [scan for scan in scans if scan.bad], [scan for scan in scans if not scan.bad]
    mistakes = _folded(good)
    if bad and not (skip_bad and good):
        problems = [*dict.fromkeys(str(error) for scan in bad for error in scan.bad), *mistakes[:10]]
        remedy = "Mend them, or leave those files out with --skip-bad." if good else ""
        headline = f"{len(bad):,} of {count(len(scans), 'source')} cannot be converted:"
        raise Refused(listing(headline, problems, remedy) if good or len(problems) > 1 else problems[0])
    if len(mistakes) > 1:
        more = f"... and {len(mistakes) - 10:,} more" * (len(mistakes) > 10)
        raise Refused(listing("the options do not fit the sources:", mistakes[:10], more))
    if mistakes:
        raise Refused(mistakes[0])

    matched = {pair for scan in good for pair in scan.matched}
    for option, globs in (("--root", selector.root), ("--keep", selector.keep)):
        for glob in globs:
            if (option, glob) not in matched:
                raise Refused(
                    f"{option} {glob!r} matches nothing in {some([short_path(scan.file) for scan in good], 2)}. "
                    + good[0].hints.get(glob, "`h5convert inspect` shows what is there.")
                )
    warnings = [
        f"--exclude {glob!r} matches nothing" for glob in selector.exclude if ("--exclude", glob) not in matched
    ]
    warnings += [warning for scan in good for warning in scan.warnings]
    if outside := list(dict.fromkeys(path for scan in good for path in scan.outside)):
        warnings.append(f"not converted, because it lies outside --root: {some(outside)}")
    linked = {file for scan in good for file in scan.depends.get(scan.file, ())}
    if twice := [short_path(scan.file) for scan in good if scan.file in linked]:
        warnings.append(f"converted as a source, and also reached through a link in another: {some(twice)}")
    skipped = [Skipped(scan.file, scan.bad[0].path, BAD_SOURCE + scan.bad[0].cause) for scan in bad]
    skipped += dict.fromkeys(item for scan in good for item in scan.skipped)
    return Survey(good, skipped, list(dict.fromkeys(warnings)))


def _folded(scans: Sequence[Scan]) -> list[str]:
    """Each mistake once, with the files that it concerns."""
    files: dict[str, dict[str, None]] = {}
    for file, mistake in (pair for scan in scans for pair in scan.mistakes):
        files.setdefault(mistake, {})[short_path(file)] = None
    return [": ".join(filter(None, [some(list(names), 2), mistake])) for mistake, names in files.items()]


def make_plan(
    survey: Survey,
    names: Mapping[str, str],
    options: Options,
    workers: Workers | None,
    check: Callable[[Plan], None] = lambda plan: None,
) -> Plan:
    """`check` sees a plan made from metadata alone, before any value is read. Without workers, that is the result."""
    selection = select(survey.scans, options.selector)
    survey.warnings += selection.warnings

    def plan(side_arrays: Mapping[str, SideDraft]) -> Plan:
        return plan_output(survey.scans, selection, side_arrays, names, survey.skipped, options)

    alike = {name for name, nodes in selection.side_arrays.items() if look_alike(nodes)}
    side_arrays = side_drafts(selection, survey.scans, alike)
    check(rough := plan(side_arrays))
    if workers is None:
        return rough
    if differing := {name for name in alike if not _same_values(distinct(selection.side_arrays[name]), workers)}:
        side_arrays = side_drafts(selection, survey.scans, alike - differing)
    drafts = [*selection.fields.values(), *(column for side in side_arrays.values() for column in side.columns)]
    variable = [draft for draft in drafts if any(not piece.node.leaf.width for piece in draft.pieces)]
    grain = max(1, min(options.shard_size // 16, _LARGEST_GRAIN))
    for draft in variable:
        size = functools.partial(_measure, np.dtype(draft.dtype).itemsize, grain)
        draft.pieces = [part for parts in _in_batches(workers, size, draft.pieces) for part in parts]
    return plan(side_arrays) if differing or variable else rough


def _same_values(nodes: list[Node], workers: Workers) -> bool:
    """Arrays that differ mostly do so from the start, which spares reading them twice."""
    return len(nodes) == 1 or all(
        len(set(_in_batches(workers, functools.partial(content_digest, head_only=head_only), nodes))) == 1
        for head_only in ((True, False) if nodes[0].nbytes > 4096 else (False,))
    )


def _measure(itemsize: int, grain: int, reader: Reader, piece: Piece) -> list[Piece]:
    return [piece] if piece.node.leaf.width else list(split(piece, measure(reader, piece, itemsize, grain)))


def _in_batches(workers: Workers, function: Callable[[Reader, T], R], items: Sequence[T]) -> Iterator[R]:
    """Map over neighbours with one reader, so that a file is opened once for many."""
    size = max(1, min(256, len(items) // (2 * workers.jobs)))
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    for results in workers.map(functools.partial(_with_reader, function), batches, 1):
        yield from results


def _with_reader(function: Callable[[Reader, T], R], items: Sequence[T]) -> list[R]:
    with Reader() as reader:
        return [function(reader, item) for item in items]
