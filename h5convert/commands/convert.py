"""`h5convert convert`. The whole pipeline is `_run`; commands/steps.py has its steps."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from h5convert import storage
from h5convert.commands.keywords import parse_request
from h5convert.commands.options import (
    MAIN,
    PREPARING,
    RERUNS,
    RESOURCES,
    SELECTION,
    STORAGE,
    Kind,
    Option,
    flag,
    options_of,
)
from h5convert.errors import BadSource, Failed
from h5convert.events import Listener, Report, warn_of_all
from h5convert.format.codecs import CODECS, UNCOMPRESSED
from h5convert.hdf5.discover import Found, discover
from h5convert.model.options import Request
from h5convert.model.selector import Several
from h5convert.output.finish import finish_unchanged
from h5convert.output.folder import Output
from h5convert.output.status import Status, assess

if TYPE_CHECKING:
    from concurrent.futures import Executor

PathOrUrl = str | os.PathLike[str]


def convert(
    sources: PathOrUrl | Iterable[PathOrUrl] | None = None,
    out: Annotated[
        PathOrUrl | None, Option(Kind.TEXT, MAIN, "OUT", "The folder or URL to write.", ["-o", "--out", "--output"])
    ] = None,
    *,
    config: Annotated[
        PathOrUrl | None, Option(Kind.TEXT, MAIN, "FILE", "TOML with sources, out and options. The command line wins.")
    ] = None,
    fields: Annotated[
        Several,
        Option(
            Kind.TEXTS,
            SELECTION,
            "FIELD",
            "[NAME=]PATH[CROP][:DTYPE], such as 'x=obs/image[:,8:72]:float32', y=@label or y=@@folder. "
            "Repeatable. With any, only what is named is converted.",
            ["-f", "--field"],
        ),
    ] = None,
    keep: Annotated[
        Several,
        Option(
            Kind.TEXTS,
            SELECTION,
            "GLOB",
            "Store these datasets as side arrays. @NAME keeps an attribute of files and groups.",
        ),
    ] = None,
    exclude: Annotated[
        Several, Option(Kind.TEXTS, SELECTION, "GLOB", "Leave these out. @NAME is an attribute.")
    ] = None,
    root: Annotated[Several, Option(Kind.TEXTS, SELECTION, "GLOB", "Each match is a segment. Default: /")] = None,
    sample: Annotated[
        str | None, Option(Kind.TEXT, SELECTION, "row|segment", "A sample is one row (default), or a whole segment.")
    ] = None,
    segments: Annotated[
        str | None,
        Option(
            Kind.TEXT,
            SELECTION,
            "RULE",
            "Episodes inside the arrays: ends:FLAGS[,FLAGS], offsets:PATH, stops:PATH, lengths:PATH or axis.",
        ),
    ] = None,
    axis: Annotated[int | None, Option(Kind.NUMBER, SELECTION, "N", "The sample axis. Default: 0")] = None,
    where: Annotated[
        Several,
        Option(
            Kind.TEXTS,
            SELECTION,
            "CONDITION",
            "Only the segments that pass, as in @success, '@snr >= 10' or 'kind in quake,blast'. Repeatable.",
        ),
    ] = None,
    ragged: Annotated[bool, flag(SELECTION, "Allow a field's shape to differ between samples.")] = False,
    decode: Annotated[
        bool | None, flag(SELECTION, "Apply CF's scale_factor, fill values and times in a file that is not netCDF.")
    ] = None,
    no_decode: Annotated[bool, flag(SELECTION, "Store the raw values, whatever the file declares about them.")] = False,
    accept: Annotated[
        Several, Option(Kind.TEXTS, SELECTION, "NAME", "Go on despite what a refusal says of this field. Repeatable.")
    ] = None,
    genes: Annotated[
        str | None, Option(Kind.TEXT, SELECTION, "union|intersection", "Align cell files whose genes differ.")
    ] = None,
    skip_incomplete: Annotated[bool, flag(SELECTION, "Leave out segments that lack a field, and record each.")] = False,
    skip_bad: Annotated[bool, flag(SELECTION, "Leave out unreadable source files, and record each.")] = False,
    transform: Annotated[
        str | Callable[..., Any] | None,
        Option(
            Kind.TEXT,
            PREPARING,
            "FUNCTION",
            "FILE.py:NAME or MODULE:NAME. It gets each sample as a dict, and what it returns is stored.",
        ),
    ] = None,
    depends: Annotated[
        PathOrUrl | Iterable[PathOrUrl] | None,
        Option(Kind.TEXTS, PREPARING, "FILE", "A file, folder or glob that it reads. Repeatable."),
    ] = None,
    shuffle: Annotated[bool, flag(PREPARING, "Store the samples in a random order.")] = False,
    seed: Annotated[int | None, Option(Kind.NUMBER, PREPARING, "N", "Of that order. Default: 0")] = None,
    stats: Annotated[
        Several, Option(Kind.TEXTS, PREPARING, "FIELD[:AXIS]", "Compute its count, min, max, mean and std. Repeatable.")
    ] = None,
    link: Annotated[bool, flag(STORAGE, "Leave in the sources each field that is fast where it lies.")] = False,
    format: Annotated[
        str | None, Option(Kind.TEXT, STORAGE, "npy|zarr", "Default: zarr if OUT ends in .zarr, else npy.")
    ] = None,
    codec: Annotated[
        Several | Mapping[str, str],
        Option(
            Kind.BY_FIELD,
            STORAGE,
            "CODEC",
            f"[FIELD=]NAME[:LEVEL]. For Zarr: {', '.join(CODECS)} or {UNCOMPRESSED}; zstd is the default. "
            "For a field of pixels also png, or the lossy jpeg. Repeatable.",
            choices=[*CODECS, UNCOMPRESSED],
        ),
    ] = None,
    chunk_shape: Annotated[
        Several | Mapping[str, Sequence[int]],
        Option(Kind.BY_FIELD, STORAGE, "FIELD=N,N,N", "For Zarr: cut each sample into tiles, for Patches. Repeatable."),
    ] = None,
    shard_size: Annotated[int | str | None, Option(Kind.SIZE, STORAGE, "SIZE", "Uncompressed. Default: 64MiB")] = None,
    chunk_size: Annotated[
        int | str | None, Option(Kind.SIZE, STORAGE, "SIZE", "Of a Zarr inner chunk, uncompressed. Default: 16KiB")
    ] = None,
    check: Annotated[bool, flag(RERUNS, "Only report whether OUT is current; exit 1 if not.")] = False,
    dry_run: Annotated[bool, flag(RERUNS, "Only print the plan.")] = False,
    force: Annotated[bool, flag(RERUNS, "Rebuild everything.")] = False,
    wait: Annotated[bool, flag(RERUNS, "Wait for another conversion of OUT to end.")] = False,
    fingerprint: Annotated[
        str | None,
        Option(Kind.TEXT, RERUNS, "stat|content", "How a changed source is noticed. Default: stat. Use content in CI."),
    ] = None,
    depfile: Annotated[PathOrUrl | None, Option(Kind.TEXT, RERUNS, "FILE", "Write Make dependencies.")] = None,
    jobs: Annotated[
        int | None, Option(Kind.NUMBER, RESOURCES, "N", "Default: the CPUs this process may use.", ["-j", "--jobs"])
    ] = None,
    memory: Annotated[
        int | str | None, Option(Kind.SIZE, RESOURCES, "SIZE", "For all jobs together. Default: 1GiB")
    ] = None,
    spool: Annotated[
        int | str | None, Option(Kind.SIZE, RESOURCES, "SIZE", "Local disk for sources in a bucket. Default: 2GiB")
    ] = None,
    scheduler: Annotated[str | None, Option(Kind.TEXT, RESOURCES, "ADDRESS", "Run on this Dask cluster.")] = None,
    storage_options: Annotated[
        Mapping[str, Any] | None,
        Option(
            Kind.TABLE,
            RESOURCES,
            "KEY=VALUE",
            "For buckets, by obstore's names, such as region=eu-west-1. Repeatable.",
            ["--storage-option"],
        ),
    ] = None,
    executor: "Executor | None" = None,
    listener: Listener | None = None,
) -> Report:
    """Convert HDF5 files into shards. Called again, it resumes, updates, or does nothing.

    `sources` are files, folders, globs or URLs; without them, `out` is made again as it was before. `out` is a
    folder or a URL. The other keywords are the options of `h5convert convert`, which its `--help` explains, and:

    - `transform` may be the function itself.
    - `executor` runs the tasks in place of local processes.
    - `listener` hears progress and warnings.

    Returns a `Report`, and raises `H5ConvertError`. With `check`, a stale output is no error: see `Report.up_to_date`.
    """
    keywords = dict(locals())  # first, while the parameters are all the locals there are
    try:
        with storage.forgetting_options():
            return _run(parse_request(keywords, OPTIONS), listener or Listener())
    except OSError as error:
        place = error.filename2 or error.filename or out
        remedy = "Mend that, and run the command again: it resumes where it stopped."
        raise Failed(f"{place}: {str(error.strerror or error).rstrip('.')}. {remedy}") from error
    except MemoryError as error:
        raise Failed(f"{out}: out of memory. Run the command again with a lower --memory.") from error


OPTIONS = options_of(convert)


def _run(request: Request, listener: Listener) -> Report:
    """discover -> is it stale? -> scan -> plan -> prepare -> reconcile -> write -> commit"""
    started = time.time_ns()
    output = Output(request.out)
    output.refuse_if_foreign()
    _start_early(request, output)
    found = discover(request.arguments, request.options.selector, request.out, request.start, request.depends)
    status = assess(request, output, found, listener)
    if request.check or (status.is_current and not request.dry_run):
        return _without_work(request, output, found, status, listener)

    from h5convert.commands import steps  # numpy and h5py load only now that there is work

    with steps.taking_turn(request, output, found, status, listener) as status_now:
        if status_now.is_current and not request.dry_run:  # another conversion has just done it
            return _without_work(request, output, found, status_now, listener)
        with steps.starting(request, output, found, status_now, listener) as conversion:
            interpretation = steps.scan(conversion)
            while True:
                try:
                    planned = steps.plan(conversion, interpretation)
                    if request.dry_run:
                        return steps.dry_run(conversion, planned)
                    planned.source.prepare(conversion.context)
                    inventory = steps.reconcile(conversion, planned)
                    written = steps.write(conversion, planned, inventory)
                    return steps.commit(conversion, planned, written, started)
                except BadSource as error:  # some damage shows only when the values are read
                    interpretation = steps.skip_or_raise(conversion, interpretation, error)


def _start_early(request: Request, output: Output) -> None:
    """Load numpy and h5py while the client of a bucket starts, if this is a first conversion and so has work to do."""
    if request.arguments and not request.check and not output.exists(output.manifest):
        storage.of(storage.as_recorded(request.arguments[0])).get_ready()
        import_module("h5convert.commands.steps")


def _without_work(request: Request, output: Output, found: Found, status: Status, listener: Listener) -> Report:
    if not status.is_current:
        return Report(request.target, ignored_files=found.ignored, reasons=status.reasons)
    if not request.check:
        finish_unchanged(request, output, found, status)
    summary, warnings = status.record.summary, status.record.warnings
    report = Report(request.target, ignored_files=found.ignored, up_to_date=True, warnings=warnings, **summary)
    warn_of_all(listener, warnings)
    warn_of_all(listener, report.skipped_as_warnings())
    return replace(report, shards_reused=report.shards)
