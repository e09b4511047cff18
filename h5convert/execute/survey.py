"""Turns source files into a plan: scans them on the workers, and measures the values that planning needs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from h5convert.common.memory import Array
from h5convert.common.shared_state import while_any_is_inside
from h5convert.events import Listener, Silent
from h5convert.execute.linking import with_links
from h5convert.execute.placeholders import complete_placeholders
from h5convert.execute.unwritten import never_written, without_blank_ends
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import Found
from h5convert.hdf5.file.remote import will_scan
from h5convert.hdf5.read.measure import content_digest, measured_pieces
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.scan.source import ScanRequest, root_batches, scan_file
from h5convert.limits import LIMITS
from h5convert.model.boxes import crop
from h5convert.model.catalog import Node, Scan
from h5convert.model.options import Options
from h5convert.model.selector import Selector
from h5convert.plan.agreement import differing_side_array
from h5convert.plan.column_specs import ColumnSpec
from h5convert.plan.output import Plan, plan_output
from h5convert.plan.preflight import Survey
from h5convert.plan.select import Selection, select
from h5convert.plan.side_data import SideArraySpec, distinct, look_alike, side_array_specs

T = TypeVar("T")
R = TypeVar("R")

_GRAINS_PER_SHARD = 16  # rows of variable length are measured in grains, and a shard's size is right to one
_LARGEST_GRAIN = 4 << 20  # a task holds a grain in memory


@while_any_is_inside
@contextlib.contextmanager
def young_gc_only() -> Iterator[None]:
    """Turn off full garbage collections.

    A plan is millions of long-lived tuples, and walking them would double the time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _ScanJob(NamedTuple):
    request: ScanRequest
    file: str
    roots: Sequence[str] | None = None


def _run_scan(job: _ScanJob) -> Scan:
    return scan_file(job.request, job.file, job.roots)


def _run_scans(jobs: Sequence[_ScanJob]) -> list[Scan]:
    will_scan({file: stamp for job in jobs for file, stamp in job.request.stamps.items()})
    return list(map(_run_scan, jobs))


def scan_sources(
    found: Found,
    selector: Selector,
    workers: Workers,
    listener: Listener,
    direct: bool = True,
    only: Mapping[str, Sequence[str]] | None = None,
) -> list[Scan]:
    """Return a scan of each source or, with `only`, of some roots in some files.

    Without `direct`, HDF5 decodes all values.
    """
    shared = ScanRequest(selector, found.companions, direct, base=found.base)
    jobs = [
        _ScanJob(_request_for(shared, found, number), file, only[file] if only else None)
        for number, file in enumerate(found.files)
        if only is None or file in only
    ]
    listener.begin("scanning", len(jobs), "file")
    scans = []
    for batch in workers.map(_run_scans, _batches(jobs, LIMITS.files_per_scan, workers), 1):
        scans += batch
        listener.advance(len(batch))
    if only:
        scans[0].matched.update(("--root", glob) for glob in selector.root)

    # The roots of a file that has many are shared among the workers.
    owners = []
    parts = []
    for job, scan in zip(jobs, scans, strict=True):
        for roots in root_batches(scan):
            owners.append(scan)
            parts.append(job._replace(roots=roots))
    if parts:
        listener.begin("scanning", sum(len(scan.pending) for scan in scans), "root")
    for owner, job, part in zip(owners, parts, workers.map(_run_scan, parts, 1), strict=True):
        owner.absorb(part)
        listener.advance(len(job.roots or ()))
    return scans


def _request_for(shared: ScanRequest, found: Found, number: int) -> ScanRequest:
    """Return the request for one source, with only its own partners and stamps, so that it is small to send."""
    if not found.partners and not found.stamps:
        return shared
    partners = {glob: files[number] for glob, files in found.partners.items()}
    own = (found.files[number], *partners.values())
    stamps = {file: found.stamps[file] for file in own if file in found.stamps}
    return shared._replace(companions={**shared.companions, **partners}, stamps=stamps)


def _batches(items: Sequence[T], most: int, workers: Workers) -> list[Sequence[T]]:
    """Cut items into batches of neighbours, small enough that every worker gets some."""
    size = max(1, min(most, len(items) // (2 * workers.jobs)))
    return [items[start : start + size] for start in range(0, len(items), size)]


def make_plan(
    survey: Survey,
    names: Mapping[str, str],
    options: Options,
    workers: Workers | None,
    check: Callable[[Plan], None] = lambda plan: None,
    compare: bool = True,
    listener: Listener | None = None,
) -> Plan:
    """Plan an output, and add to the survey's warnings and notes.

    `check` is given a rough plan, made from metadata before any value is read. Without workers, that plan is the
    result. Without `compare`, side arrays of one shape and type are assumed to be equal in all roots.
    """
    complete_placeholders(survey, options.selector)
    selection = select(survey, options.selector)
    has_plain_rows = options.selector.sample != "segment" and not options.selector.segments
    trims = options.selector.skip_incomplete and has_plain_rows and not survey.acceptance.names_any(selection.fields)
    if trims and (scans := without_blank_ends(selection, survey.scans)):
        survey.scans = scans
        selection = select(survey, options.selector)

    def plan_with(side_arrays: Mapping[str, SideArraySpec]) -> Plan:
        plan = plan_output(survey, selection, side_arrays, names, options)
        return with_links(plan, options) if options.link else plan

    alike = {name for name, nodes in selection.side_arrays.items() if look_alike(nodes)}
    side_arrays = side_array_specs(selection, survey.scans, alike)
    plan = plan_with(side_arrays)
    check(plan)
    survey.weigh(never_written(selection.fields, options.selector))
    if workers is not None:
        odd_ones = _odd_side_arrays(selection, alike, workers) if compare else {}
        if not survey.declared.labels:
            findings = (differing_side_array(*each, selection.fields, _values) for each in odd_ones.items())
            survey.weigh(filter(None, findings))
        differing = alike & odd_ones.keys()
        if differing:
            side_arrays = side_array_specs(selection, survey.scans, alike - differing)
        column_specs = [
            *selection.fields.values(),
            *(column for side in side_arrays.values() for column in side.columns),
        ]
        variable = [
            column_spec
            for column_spec in column_specs
            if any(piece.node.needs_measuring for piece in column_spec.pieces)
        ]
        if variable:
            _measure(variable, options.shard_size, workers, listener or Silent())
        if differing or variable:
            plan = plan_with(side_arrays)
    return plan


def _odd_side_arrays(selection: Selection, alike: set[str], workers: Workers) -> dict[str, tuple[Node, Node]]:
    """Find the side arrays that differ between roots. Return for each its first node, and one that differs from it."""
    pairs = {}
    for name, in_each_root in selection.side_arrays.items():
        first, *others = nodes = distinct(in_each_root)
        if name in alike:
            odd = _with_other_values(nodes, workers) if others else None
        else:
            odd = next((node for node in others if not look_alike([first, node])), None)
        if odd:
            pairs[name] = first, odd
    return pairs


def _values(node: Node) -> Array:
    with Reader() as reader:
        return reader.read(node, crop(node.shape).box)


def _with_other_values(nodes: list[Node], workers: Workers) -> Node | None:
    """Return a node whose values differ from those of the first, or None.

    Their heads are compared first, which is mostly enough.
    """
    for head_only in (True, False) if nodes[0].nbytes > LIMITS.head_bytes else (False,):
        digests = list(_in_batches(workers, functools.partial(content_digest, head_only=head_only), nodes))
        if len(set(digests)) > 1:
            return next(node for node, each in zip(nodes, digests, strict=True) if each != digests[0])
    return None


def _measure(column_specs: Sequence[ColumnSpec], shard_size: int, workers: Workers, listener: Listener) -> None:
    """Replace the pieces of these columns by smaller ones that know their sizes."""
    grain = max(1, min(shard_size // _GRAINS_PER_SHARD, _LARGEST_GRAIN))
    listener.begin("measuring", sum(column_spec.rows for column_spec in column_specs), "row")
    for column_spec in column_specs:
        measure = functools.partial(measured_pieces, dtype=column_spec.dtype, grain=grain)
        pieces = []
        for parts in _in_batches(workers, measure, column_spec.pieces):
            pieces += parts
            listener.advance(sum(part.view.rows for part in parts))
        column_spec.pieces = pieces


def _in_batches(workers: Workers, function: Callable[[Reader, T], R], items: Sequence[T]) -> Iterator[R]:
    """Map a function over items on the workers, with one reader for each batch of neighbours."""
    batches = _batches(items, LIMITS.arrays_per_reader, workers)
    for results in workers.map(functools.partial(_with_reader, function), batches, 1):
        yield from results


def _with_reader(function: Callable[[Reader, T], R], items: Sequence[T]) -> list[R]:
    with Reader() as reader:
        return [function(reader, item) for item in items]
