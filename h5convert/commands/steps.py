"""The steps of a conversion that has work to do. Each takes what the last one returned."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any, NamedTuple

from h5convert import storage
from h5convert.commands.only_copy import dropped_sources_warning, refuse_to_lose_the_only_copy
from h5convert.common.digests import digest
from h5convert.common.statistics import fill_value_warning
from h5convert.common.words import some
from h5convert.errors import BadSource, Refused
from h5convert.events import Listener, Report, warn_of_all
from h5convert.execute.linking import with_stamps
from h5convert.execute.pools import is_importing_main, start_workers
from h5convert.execute.survey import make_plan, young_gc_only
from h5convert.execute.workers import InputStamps, Step
from h5convert.format.manifest import Column
from h5convert.hdf5.discover import Found
from h5convert.layouts.decision import Decision, decide
from h5convert.layouts.sources import Sources
from h5convert.limits import LIMITS
from h5convert.model.catalog import Scan
from h5convert.model.options import Options, Request, selector_from_json
from h5convert.model.selector import SHARED_DATA, WHAT_DISAGREES
from h5convert.model.splits import split_keys
from h5convert.output.fingerprints import check_unchanged
from h5convert.output.finish import discover_again, finish_written, update_depfile, with_inputs
from h5convert.output.folder import Output
from h5convert.output.publish import Written, publish
from h5convert.output.reconcile import PlannedOutput, ShardInventory, staged_shards, take_inventory
from h5convert.output.record import Fingerprint, Record, RecordedReading
from h5convert.output.staging import Finished, files_of
from h5convert.output.status import Status, assess
from h5convert.pipeline.function import inherited_by_forks, leaving_no_modules
from h5convert.pipeline.source import Context, Source, largest_source
from h5convert.pipeline.statistics import output_statistics, uses_of_rows
from h5convert.plan.chronology import sort_by_time
from h5convert.plan.output import Plan, stats_axis
from h5convert.plan.preflight import Survey, preflight
from h5convert.plan.summary import summarize
from h5convert.plan.tasks import each_shard
from h5convert.storage import spool
from h5convert.storage.base import Stamp
from h5convert.storage.content import have_checksums

_MOST_PROBES = 100  # files that each worker is asked to see before work starts


class Conversion(NamedTuple):
    """What all steps of one conversion share."""

    request: Request
    found: Found
    status: Status
    context: Context


class Planned(NamedTuple):
    """What the plan step has decided."""

    decision: Decision
    source: Source
    warnings: list[str]
    options: Options  # as the output records them
    sources: list[str]  # those that have samples, in their order
    split_keys: dict[str, str]  # of each of those


@contextlib.contextmanager
def taking_turn(request: Request, output: Output, found: Found, status: Status, listener: Listener) -> Iterator[Status]:
    """Lock the output, unless this is a dry run, and provide its status as of then."""
    if request.dry_run:
        yield status
        return
    wait = request.wait and not is_importing_main()  # or it would wait for its parent, which waits for it
    with output.locked(wait, listener):
        finished_another = output.finish_commit()
        if finished_another:
            listener.note("finished a commit that had been cut short")
        yield assess(request, output, found, listener) if finished_another or status.is_outdated(output) else status


@contextlib.contextmanager
def starting(
    request: Request, output: Output, found: Found, status: Status, listener: Listener
) -> Iterator[Conversion]:
    """Start the workers, download the sources that fit the spool, and provide the conversion."""
    if status.reasons and (status.record.files or output.exists(output.manifest)):
        listener.note(f"{request.target} is out of date: {some(status.reasons, 4)}")
    to_spool = _to_spool(request, found, status)
    with (
        young_gc_only(),
        leaving_no_modules(),
        inherited_by_forks(request.transform),
        start_workers(request.resources, waits_for_requests=len(to_spool) < len(found.stamps)) as workers,
        spool.spooling(to_spool if workers.inherits_memory else {}, request.out) as downloads,
    ):
        if downloads:
            download = functools.partial(spool.download, request.resources.memory // (2 * workers.jobs))
            list(workers.map(download, [downloads[job :: workers.jobs] for job in range(workers.jobs)], 1))
        yield Conversion(request, found, status, Context(output, workers, request.resources.memory, listener))


def scan(conversion: Conversion) -> Decision:
    """Scan every source, and decide what a sample is."""
    request, found, context = conversion.request, conversion.found, conversion.context
    fingerprints = conversion.status.fingerprints
    fingerprints.take(_named_files(found), found.stamps)  # first, so that a change during the scan is noticed
    present = [file for file in _named_files(found) if fingerprints[file].stamp]
    _check_workers(context, present, may_write=not request.dry_run)
    selector = request.options.selector
    arguments = [storage.from_working_folder(each, request.start) for each in request.arguments]
    sources = Sources(arguments, found, selector, context.workers, context.listener)
    decision = decide(sources, request.target, _kind_before(conversion))
    for note in [*decision.found.notes, *decision.notes]:
        context.listener.note(note)
    return decision


def plan(conversion: Conversion, decision: Decision) -> Planned:
    """Decide every column and shard, and tell the user."""
    request = conversion.request
    survey = preflight(decision.scans, decision.selector, request.options.skip_bad, decision.declared)
    survey.skipped += decision.skipped
    if not request.force:
        refuse_to_lose_the_only_copy(request, conversion.found, conversion.status, survey.skipped)
    sort_by_time(survey, decision.found.arguments)
    plan, space_warnings = _plan_sources(conversion, decision, survey)
    options = _with_accepted(request.options, survey)
    sources = [each.file for each in survey.scans]
    split_keys, unusual_keys = _split_keys(conversion.status.record, decision.found, sources)

    stamps = _input_stamps(conversion, decision.scans)
    identities = _identities(conversion, stamps)
    manifest = replace(plan.manifest, options=options.to_public_json(), split_keys=unusual_keys)
    if manifest.links:
        seen = {file: stamp for reached in stamps.values() for file, stamp in reached.items()}
        manifest = replace(manifest, links=with_stamps(manifest.links, seen, conversion.found.base, request.out))
    keys: dict[str, list[str]] = {column.column.folder: [] for column in plan.linked}
    planned_output = PlannedOutput(
        manifest=manifest,
        keys=keys | {column.column.folder: list(column.keys(identities)) for column in plan.columns},
        stats=plan.stats,
        nbytes=plan.nbytes,
    )
    source = Source(plan, planned_output, stamps)
    if request.options.prepares:
        from h5convert.pipeline.prepared import PreparedSource  # most conversions need not load its code

        identity = conversion.status.fingerprints.identity
        read = [f"{os.path.basename(file)} {identity(file)}" for file in conversion.found.dependencies]
        source = PreparedSource(source, conversion.context, request, conversion.status, identities, read)

    warnings = [*conversion.found.warnings, *survey.warnings, *decision.warnings, *space_warnings]
    planned = Planned(decision, source, warnings, options, sources, split_keys)
    _announce(conversion, planned, survey.notes)
    if not request.dry_run:  # before anything is written
        conversion.context.output.restrict_folders([*_named_files(conversion.found), *chain(*stamps.values())])
    return planned


def dry_run(conversion: Conversion, planned: Planned) -> Report:
    """Return the report of what would be written."""
    inventory = reconcile(conversion, planned)
    to_write = sum(slot.is_data and slot.key in inventory.missing for slot in planned.source.planned.slots())
    report = _report(conversion, planned, planned.source.planned)
    return replace(report, shards_to_write=to_write, shards_reused=report.shards - to_write)


def reconcile(conversion: Conversion, planned: Planned) -> ShardInventory:
    """Find the shards that exist: published by an earlier conversion, or staged by one that was cut short."""
    output, workers, _, listener = conversion.context
    planned_output = planned.source.planned
    is_trusted = not (conversion.request.force and conversion.request.transform)  # its imports may have changed
    staged = staged_shards(output, planned_output) if is_trusted else {}
    if staged:
        files = [
            {each.locations[name]: file["xxh3"] for name, file in files_of(each.receipt).items()}
            for each in staged.values()
        ]
        sizes = [sum(file["bytes"] for file in each.receipt["files"].values()) for each in staged.values()]
        verdicts = workers.metered(have_checksums, files, Step("checking staged shards", sizes), listener)
        staged = dict(itertools.compress(staged.items(), verdicts))
    return planned.source.to_write(take_inventory(planned_output, output, conversion.status, staged))


def write(conversion: Conversion, planned: Planned, inventory: ShardInventory) -> Written:
    """Write the missing shards, and compute the statistics."""
    context, source = conversion.context, planned.source
    places = {} if context.output.storage.renames else {key: slot.names for key, slot in inventory.missing.items()}
    destination = context.output.start_writing(places, keep=[*inventory.staged, *source.scratch_keys])
    new_shards, warnings = source.write(context, inventory, destination)
    shards = inventory.published | inventory.staged | new_shards
    output = _settled(conversion, source, shards)

    identities = _identities(conversion, source.stamps) if source.plan.linked else {}
    linked = {
        each.name: each_shard(each, list(each.keys(identities)))
        for each in source.plan.linked
        if each.name in output.stats
    }
    lookups = {name for name in output.stats if output.manifest.fields[name].per == "lookup"}
    columns = (*source.plan.data, *source.plan.linked)
    uses = {each.name: uses_of_rows(source.plan, each) for each in columns if each.index and each.name in lookups}
    moments, stats = output_statistics(
        context, output, shards, conversion.status.record.moments, inventory.missing, linked, uses
    )
    fields = output.manifest.fields
    warnings += filter(None, (fill_value_warning(name, fields[name].attrs, own) for name, own in stats.items()))
    warn_of_all(context.listener, warnings)
    return Written(output, inventory, shards, moments, stats, warnings)


def commit(conversion: Conversion, planned: Planned, written: Written, started: int) -> Report:
    """Put the new output in the place of the old one."""
    request, found, context = conversion.request, conversion.found, conversion.context
    scans = planned.decision.scans
    read = [planned.source.stamps[file] for each in scans if not each.bad for file in each.depends]
    listed = discover_again(request).stamps if found.stamps else {}
    opened = planned.source.opened
    check_unchanged({file: stamp for stamps in (*read, opened) for file, stamp in stamps.items()}, listed)
    conversion.status.fingerprints.take(opened, opened)

    record = Record(
        options=planned.options.to_json(),
        transform_digest=request.transform.digest if request.transform else None,
        reading=_reading(planned),
        opened=list(opened),
        split_keys=planned.split_keys,
        warnings=[*planned.warnings, *written.warnings],
        to_retry=[each.file for each in scans if any(error.passing for error in each.bad)],
        moments=written.moments,
        range_results=planned.source.recorded(),
        summary=_summary(written.planned_output),
    )
    record = with_inputs(record, request, found, _inputs(conversion, planned, opened))
    update_depfile(request, found, record.inputs)  # first, or Make might be left with a new output and an old list
    shards_written = publish(context.output, conversion.status, written, record)
    context.output.restrict_files(record.inputs)
    late_warnings = finish_written(request, context.output, found, record, started)
    warn_of_all(context.listener, late_warnings)

    report = _report(conversion, planned, written.planned_output)
    return replace(
        report,
        shards_written=shards_written,
        shards_reused=report.shards - shards_written,
        warnings=[*report.warnings, *written.warnings, *late_warnings],
    )


def skip_or_raise(conversion: Conversion, decision: Decision, error: BadSource) -> Decision:
    """With `--skip-bad`, return the same sources with this one marked as bad. Otherwise raise its error."""
    is_hit = [each.file == error.file and not each.bad for each in decision.scans]
    if not conversion.request.options.skip_bad or not any(is_hit):
        raise error
    scans = [replace(each, bad=[error]) if hit else each for each, hit in zip(decision.scans, is_hit, strict=True)]
    return decision._replace(scans=scans)


def _settled(conversion: Conversion, source: Source, shards: Mapping[str, Finished]) -> PlannedOutput:
    """Return the planned output with what only its written shards show, such as the size of an image field's pixels."""
    output = source.planned

    def settled(name: str, column: Column) -> Column:
        receipts = [shards[key].receipt for key in output.keys[column.folder]]
        encoding, decoded_values, worst_psnr, notes = column.kind.settled(
            name,
            [(each["rows"], each) for each in receipts],
            lambda row: source.place_of(column, row) or conversion.request.target,
        )
        for note in notes:
            conversion.context.listener.note(note)
        return replace(column, encoding=encoding, decoded_values=decoded_values, worst_psnr=worst_psnr)

    fields = {name: settled(name, column) for name, column in output.manifest.fields.items()}
    stats = dict(stats_axis(text, fields) for text in conversion.request.options.stats)
    return output._replace(manifest=replace(output.manifest, fields=fields), stats=stats)


def _to_spool(request: Request, found: Found, status: Status) -> dict[str, Stamp]:
    """Choose the objects to download whole, as far as there is room.

    Of an unchanged object only the metadata will be read.
    """
    wanted = {}
    for file, stamp in found.stamps.items():
        is_known = status.reuses_shards and file in status.record.inputs and status.record.inputs[file].stamp == stamp
        is_needed = (
            request.options.selector.takes_everything and not request.options.link
        ) or stamp.size <= LIMITS.small_object_bytes
        if is_needed and not is_known and not request.dry_run and file not in found.dependencies:
            wanted[file] = stamp
    return spool.fitting(wanted, request.resources.spool)


def _plan_sources(conversion: Conversion, decision: Decision, survey: Survey) -> tuple[Plan, list[str]]:
    """Return the plan of the sources before any transform or shuffle, and warnings about disk space."""
    request, context = conversion.request, conversion.context
    options = replace(request.options, selector=decision.selector)
    if request.transform:  # statistics are of the fields that it returns
        options = replace(options, stats=())
    warnings: list[str] = []

    def check_space_roughly(rough: Plan) -> None:  # before any value is read, for a small file may declare terabytes
        if not request.transform:
            warnings.extend(_check_rough_space(conversion, rough))

    compare = not request.dry_run or bool(conversion.status.record.shards)  # a first dry run reads no side array
    found = decision.found
    names = found.names | {file: _beside(file, found.base) for file, _, _ in found.unpaired}
    return make_plan(survey, names, options, context.workers, check_space_roughly, compare, context.listener), warnings


def _beside(file: str, folder: str) -> str:
    """Return a file's name below the folder that it has in common with another, since an output records no absolute
    path.
    """
    return file[os.path.commonprefix([file, folder]).rfind("/") + 1 :]  # noqa: RUF071 (they may be URLs)


def _announce(conversion: Conversion, planned: Planned, notes: Sequence[str]) -> None:
    listener = conversion.context.listener
    report = _report(conversion, planned, planned.source.planned)
    listener.planned(report)
    for note in notes:
        listener.note(note)
    warn_of_all(listener, report.warnings)
    warn_of_all(listener, report.skipped_as_warnings())


def _named_files(found: Found) -> list[str]:
    partners = [file for files in found.partners.values() for file in files]
    return [*found.files, *found.companions.values(), *partners, *found.dependencies]


def _input_stamps(conversion: Conversion, scans: Sequence[Scan]) -> InputStamps:
    fingerprints = conversion.status.fingerprints
    linked = {file: stamp for each in scans for others in each.depends.values() for file, stamp in others.items()}
    fingerprints.take([*linked, *(file for each in scans for file in each.depends)], linked)
    return {
        file: {reached: fingerprints[reached].stamp for reached in (file, *others)}
        for each in scans
        for file, others in each.depends.items()
    }


def _identities(conversion: Conversion, stamps: InputStamps) -> dict[str, str]:
    """Return, for each file that was opened, a hash of it and of the files that it refers to."""
    identity = conversion.status.fingerprints.identity
    return {
        file: digest(" ".join(identity(each) for each, stamp in reached.items() if stamp))
        for file, reached in stamps.items()
    }


def _inputs(conversion: Conversion, planned: Planned, opened: Iterable[str]) -> dict[str, Fingerprint]:
    files = [*_named_files(conversion.found), *chain(*planned.source.stamps.values()), *opened]
    return {file: conversion.status.fingerprints[file] for file in files}


def _reading(planned: Planned) -> RecordedReading:
    decision = planned.decision
    in_order = dict.fromkeys([*planned.sources, *decision.found.files])  # those that were left out come last
    found = decision.found.only(list(in_order))
    selector = replace(decision.selector, accept=planned.options.selector.accept)
    return RecordedReading(asdict(selector), found.files, found.companions, found.partners, decision.kind)


def _kind_before(conversion: Conversion) -> str:
    """Return the kind of reading that the output has, if this is an update with the same selection and some of the same
    files.
    """
    request, record = conversion.request, conversion.status.record
    if request.force or not record.reading or selector_from_json(record.options) != request.options.selector:
        return ""
    names = {os.path.basename(file) for file in record.sources}
    return "" if names.isdisjoint(map(os.path.basename, conversion.found.files)) else record.reading.kind


def _with_accepted(options: Options, survey: Survey) -> Options:
    """Return the options with `--accept` listing the names that this run had to accept.

    An output of an earlier release is rebuilt with every disagreement accepted. Its new record names them one by one.
    """
    if WHAT_DISAGREES not in options.selector.accept:
        return options
    overruled = survey.acceptance.overruled
    survey.notes += dict.fromkeys(f"accepted, as when the output was made: {each.message}" for each in overruled)
    names = dict.fromkeys([*options.selector.accept, *(each.names[0] for each in overruled)])
    del names[WHAT_DISAGREES]
    if any(SHARED_DATA in each.names for each in overruled):
        names[SHARED_DATA] = None
    return replace(options, selector=replace(options.selector, accept=tuple(names)))


def _split_keys(record: Record, found: Found, sources: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the key by which a stable split knows each source, and the exceptions that the manifest must list.

    An update keeps a source's old key, even where a fresh conversion would now give it another.
    """
    has_moved = record.split_keys.keys().isdisjoint(sources)
    before = {record.moved(file, found.base) if has_moved else file: key for file, key in record.split_keys.items()}
    names = [found.names[file] for file in sources]
    keys = split_keys(names, {found.names[file]: before[file] for file in sources if file in before})
    unusual = {} if keys == split_keys(names, {}) else {name: key for name, key in keys.items() if "/" in name + key}
    return {file: keys[found.names[file]] for file in sources}, unusual


def _check_rough_space(conversion: Conversion, rough: Plan) -> list[str]:
    """Refuse a plan that cannot fit on the disk. A dry run writes nothing, so it gets a warning instead."""
    output = conversion.context.output
    may_exist = conversion.status.record.summary.get("bytes", 0) + output.staging.size()
    compresses = conversion.request.options.compresses
    try:
        output.check_space(rough.nbytes - may_exist, largest_source(rough.data), compresses)
    except Refused as error:
        if not conversion.request.dry_run:
            raise
        return [str(error)]
    return []


def _summary(planned_output: PlannedOutput) -> dict[str, Any]:
    return summarize(planned_output.manifest) | {"bytes": planned_output.nbytes, "shards": planned_output.data_shards}


def _report(conversion: Conversion, planned: Planned, planned_output: PlannedOutput) -> Report:
    return Report(
        conversion.request.target,
        ignored_files=conversion.found.ignored,
        up_to_date=conversion.status.is_current,
        reasons=conversion.status.reasons,
        warnings=[*dropped_sources_warning(conversion.request, conversion.found, conversion.status), *planned.warnings],
        **_summary(planned_output),
    )


def _check_workers(context: Context, sources: Sequence[str], may_write: bool) -> None:
    """Check that the workers see one source in each folder, and a file that only this very output has."""
    locations = list({os.path.dirname(file): file for file in sources}.values())[:_MOST_PROBES]
    if may_write and not context.workers.inherits_memory:
        locations.insert(0, context.output.staging.write(b""))
    context.workers.check(locations)
