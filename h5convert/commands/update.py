"""Brings a stale output up to date."""

import contextlib
import os
from collections.abc import Iterable, Sequence

from h5convert.common.digests import digest
from h5convert.common.words import some
from h5convert.errors import BadSource, Refused
from h5convert.execute.survey import make_plan, preflight, scan_sources, young_gc_only
from h5convert.execute.task import check_unchanged
from h5convert.execute.workers import Workers, start_workers
from h5convert.layouts.advice import Adviser
from h5convert.model.catalog import Scan
from h5convert.model.options import Resources
from h5convert.model.selector import Selector
from h5convert.output.build import Build, check_disk
from h5convert.output.conversion import Conversion
from h5convert.output.record import Record
from h5convert.plan.output import Plan
from h5convert.plan.summary import summarize

_MOST_WARNINGS = 20  # told one by one; the report has them all


def update(run: Conversion, resources: Resources, dry_run: bool) -> None:
    if run.report.reasons and (run.record.files or os.path.exists(run.space.manifest)):
        run.listener.note(f"{run.target} is out of date: {some(run.report.reasons, 4)}")
    with young_gc_only(), start_workers(resources) as workers:
        run.fingerprints.take([*run.found.files, *run.found.companions.values()])
        _check_workers(run, workers, dry_run)
        scans = scan_sources(run.found, run.options.selector, workers, run.listener)
        while True:
            try:
                return _update(run, scans, workers, resources.memory, dry_run)
            except BadSource as error:  # some damage shows only when the values are read
                if not run.options.skip_bad or not (hit := [s for s in scans if s.file == error.file and not s.bad]):
                    raise
                hit[0].bad.append(error)


def _check_workers(run: Conversion, workers: Workers, dry_run: bool) -> None:
    """One source in each folder must be visible, and a file that only this very OUT has."""
    visible = (file for file, found in run.fingerprints.stamps.items() if found)
    paths = list({os.path.dirname(file): file for file in visible}.values())[:100]
    workers.check(paths if dry_run else [run.space.staging.write(b"", sync=False), *paths])


def _update(run: Conversion, scans: Sequence[Scan], workers: Workers, memory: int, dry_run: bool) -> None:
    options, report, fingerprints = run.options, run.report, run.fingerprints
    survey = preflight(scans, options.selector, options.skip_bad)
    if options.selector == Selector():
        adviser = Adviser(run.arguments, run.found, list(scans), workers, run.listener)
        survey.warnings += adviser.check_defaults(run.target)

    def check_roughly(plan: Plan) -> None:
        try:
            check_disk(run.space, plan, plan.nbytes - _reusable(run))
        except Refused as error:
            if not dry_run:
                raise
            survey.warnings.append(str(error))

    # A dry run with no shards to compare with needs no exact sizes, so it reads no values.
    exact = not dry_run or bool(run.record.shards or run.space.staging.receipts())
    plan = make_plan(survey, run.found.names, options, workers if exact else None, check_roughly)
    report.warnings = []
    summary = summarize(plan.manifest) | {"bytes": plan.nbytes, "shards": plan.shards}
    vars(report).update(summary)
    run.listener.planned(report)
    _warn(run, [*run.found.warnings, *survey.warnings])
    _warn(run, (f"skipped {': '.join(filter(None, item.values()))}" for item in report.skipped), keep=False)
    if not exact:
        report.shards_to_write = plan.shards
        return

    stamps = {}
    for scan in scans:
        for file, others in scan.depends.items():
            fingerprints.take(others, others)
            fingerprints.take([file])
            stamps[file] = {each: fingerprints.stamps[each] for each in (file, *others)}
    identities = {file: digest(" ".join(map(fingerprints.identity, files))) for file, files in stamps.items()}
    build = Build(run.space, plan, identities, run.record, run.damaged)
    if dry_run:
        report.shards_to_write = build.shards_to_write
        report.shards_reused = plan.shards - report.shards_to_write
        return
    for warning in build.write(workers, memory, stamps, run.listener):
        _warn(run, [warning])
    for scan in survey.scans:
        for file in scan.depends:
            check_unchanged(stamps[file])
    fingerprints.only({*run.found.files, *run.found.companions.values()}.union(*stamps.values()))
    record = run.with_inputs(Record(options=options.to_json(), summary=summary))
    run.write_depfile()  # first, or Make might be left with a new output and the old list of its inputs
    report.shards_written = build.publish(record, workers, run.listener)
    report.shards_reused = plan.shards - report.shards_written


def _reusable(run: Conversion) -> int:
    """At most this many bytes of a plan exist already."""
    with contextlib.suppress(OSError), os.scandir(run.space.staging.folder) as staged:
        return int(run.record.summary.get("bytes", 0) + sum(entry.stat().st_size for entry in staged))
    return int(run.record.summary.get("bytes", 0))


def _warn(run: Conversion, warnings: Iterable[str], keep: bool = True) -> None:
    messages = list(warnings)
    run.report.warnings += messages * keep
    for message in messages[:_MOST_WARNINGS]:
        run.listener.warn(message)
    if len(messages) > _MOST_WARNINGS:
        run.listener.warn(f"... and {len(messages) - _MOST_WARNINGS:,} more like these; --json lists them all")
