"""Puts files that were found in a folder or by a glob into the order of their times."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from h5convert.errors import Refused
from h5convert.model.catalog import Period, Root, Scan
from h5convert.model.clocks import Undecodable, parse_clock
from h5convert.plan.agreement import Objection
from h5convert.plan.preflight import Survey


def sort_by_time(survey: Survey, arguments: Mapping[str, int]) -> None:
    """Sort the files of each folder or glob by their times, unless `--accept` names the times.

    `arguments` has, for each file, the position of the argument that found it.
    """
    times = [survey.declared.periods.get(scan.file) or _times_of(scan) for scan in survey.scans]
    spans = _on_one_clock([each[1] for each in times if each])
    if len(spans) != len(times) or len(spans) < 2:
        return
    starts = {scan.file: first for scan, (first, _) in zip(survey.scans, _running_forwards(spans), strict=True)}
    runs = groupby(survey.scans, lambda scan: arguments[scan.file])
    in_order = [scan for _, run in runs for scan in _sorted(list(run), starts)]
    if times[0] and any(one is not other for one, other in zip(in_order, survey.scans, strict=True)):
        objection = Objection([times[0][0]], "the files are not in the order of their times")
        if not survey.acceptance.overrules(objection):
            survey.scans = in_order
            survey.notes.append(f"the files are in the order of {times[0][0]!r}, and not in that of their names")


def _times_of(scan: Scan) -> tuple[str, Period] | None:
    return next(((name, node.period) for name, node in scan.roots[0].nodes.items() if node.period), None)


def _sorted(scans: list[Scan], starts: Mapping[str, float]) -> list[Scan]:
    """Sort scans by their first times.

    Files that start together, as an ensemble's do, are sorted only within their folders.
    """
    if len({starts[scan.file] for scan in scans}) == len(scans):
        return sorted(scans, key=lambda scan: starts[scan.file])
    folders = [list(folder) for _, folder in groupby(scans, lambda scan: os.path.dirname(scan.file))]
    return [scan for folder in folders for scan in _sorted(folder, starts)] if len(folders) > 1 else scans


def _running_forwards(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Negate the times if they fall within every file."""
    directions = {last > first for first, last in spans if last != first}
    return [(-first, -last) for first, last in spans] if directions == {False} else spans


def time_going_back(roots: Sequence[Root], fields: Iterable[str]) -> Iterator[str]:
    """Yield a warning if a segment does not continue in time from the one before."""
    for name in fields:
        if not roots[0].nodes[name].period:
            continue
        timed = [(root, period) for root in roots if (period := root.nodes[name].period)]
        spans = _running_forwards(_on_one_clock([period for _, period in timed]))
        is_table = " since " not in timed[0][1].units
        if is_table and any(last < first for first, last in spans):
            continue  # the rows of a table need not be in order
        starts = set()
        for number, ((before, end), (start, last)) in enumerate(pairwise(spans)):
            starts.add(before)
            if is_table and last >= before:
                continue  # tables of several stations or stocks overlap
            # One that starts when another did runs beside it, as the members of an ensemble do.
            if before < end == start < last:
                yield (
                    f"{timed[number + 1][0].place} begins at the time at which {timed[number][0].place} ends, so that "
                    f"step of {name!r} comes twice"
                )
                return
            if last < start or end < before or (start <= end and start not in starts):
                yield (
                    f"time goes back in {name!r}, from {timed[number][0].place} to {timed[number + 1][0].place}. "
                    "Files that are named one by one keep that order; a folder or a quoted glob is sorted by time"
                )
                return


def _on_one_clock(periods: Sequence[Period]) -> list[tuple[float, float]]:
    """Return the first and the last time of each period, in one unit.

    The result is empty if some units cannot be read.
    """
    if len({(each.units, each.calendar) for each in periods}) == 1:
        return [(each.first, each.last) for each in periods]
    spans = []
    for first, last, units, calendar in periods:
        try:
            unit, origin, _ = parse_clock(units, calendar)
        except (Undecodable, Refused):
            return []
        spans.append(((origin or 0) + first * unit, (origin or 0) + last * unit))
    return spans
