"""`h5convert convert`. The whole pipeline is `_run`; commands/steps.py has its steps."""

import time
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from h5convert import storage
from h5convert.commands.keywords import ByField, PathOrUrl, Paths, Size, parse_request
from h5convert.errors import BadSource, Failed
from h5convert.events import Listener, Report, warn_of_all
from h5convert.hdf5.discover import Found, discover
from h5convert.model.options import Request
from h5convert.model.selector import Several
from h5convert.model.transform import Function
from h5convert.output.finish import finish_unchanged
from h5convert.output.folder import Output
from h5convert.output.status import Status, assess

if TYPE_CHECKING:
    from concurrent.futures import Executor


def convert(
    sources: Paths = None,
    out: PathOrUrl | None = None,
    *,
    config: PathOrUrl | None = None,
    fields: Several = None,
    keep: Several = None,
    exclude: Several = None,
    root: Several = None,
    sample: str | None = None,
    segments: str | None = None,
    axis: int | None = None,
    fold: ByField = None,
    where: Several = None,
    ragged: bool = False,
    decode: bool | None = None,
    no_decode: bool = False,
    accept: Several = None,
    genes: str | None = None,
    skip_incomplete: bool = False,
    skip_bad: bool = False,
    transform: str | Function | None = None,
    depends: Paths = None,
    shuffle: bool = False,
    seed: int | None = None,
    stats: Several = None,
    link: bool = False,
    format: str | None = None,
    codec: ByField = None,
    chunk_shape: ByField = None,
    shard_size: Size = None,
    chunk_size: Size = None,
    check: bool = False,
    dry_run: bool = False,
    force: bool = False,
    wait: bool = False,
    fingerprint: str | None = None,
    depfile: PathOrUrl | None = None,
    jobs: int | None = None,
    memory: Size = None,
    spool: Size = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    executor: "Executor | None" = None,
    listener: Listener | None = None,
) -> Report:
    """Convert HDF5 files into shards. Called again, it resumes, updates, or does nothing.

    The keywords are the options of `h5convert convert`. One that can be repeated there takes a string or a list here.
    Without `fields`, `root`, `sample`, `segments`, `axis` and `fold`, what a sample is gets worked out from the files.
    Outside Linux its workers are spawned, so call it under `if __name__ == "__main__":` there.

    Args:
        sources: HDF5 files, folders, globs or URLs. Without any, `out` is made again as it was before.
        out: The folder or the URL to write.
        config: A TOML file with further keywords. Those that are given here win.
        fields: What to convert, each as `[NAME=]PATH[CROP][:DTYPE]`, such as `"x=obs/image[:,8:72]:float32"`.
        keep: Globs of datasets to store as side arrays. `"@NAME"` keeps an attribute of files and groups.
        exclude: Globs of datasets or `"@NAME"` attributes to leave out.
        root: Globs of the groups or datasets that are each a segment, such as an episode.
        sample: `"row"`, or `"segment"` to make each segment one sample.
        segments: How episodes are marked inside the arrays: `"ends:FLAGS"`, `"offsets:PATH"`, `"stops:PATH"`,
            `"lengths:PATH"` or `"axis"`.
        axis: The axis that counts samples.
        fold: A dict of fields, each with the number of its rows that make one sample; or texts such as `"eeg=3000"`.
        where: Conditions that a segment must pass, such as `"@snr >= 10"`.
        ragged: Allow a field's shape to differ between samples.
        decode: True applies CF's attributes in any file, and False stores raw values. By default, what each file's
            convention declares is applied.
        no_decode: The same as `decode=False`.
        accept: Fields or side arrays to convert despite what a refusal says of them.
        genes: `"union"` or `"intersection"`, to align cell files whose genes differ.
        skip_incomplete: Leave out segments that lack a field, files that lack a partner, and unwritten last rows.
        skip_bad: Leave out unreadable files, and record each.
        transform: A function, or `"FILE.py:NAME"`. It gets each sample as a dict, and what it returns is stored.
        depends: Further files, folders or globs that the transform reads.
        shuffle: Store the samples in a random order.
        seed: The seed of that order, and of the transform's random numbers.
        stats: Fields to compute statistics of, each as `FIELD[:AXIS]`.
        link: Leave in the sources each field that is fast to read where it lies.
        format: `"npy"` or `"zarr"`. The default is Zarr if `out` ends in `.zarr`.
        codec: A codec such as `"zstd:3"`, or a dict of codecs by field. A field of pixels may have `"png"` or `"jpeg"`.
        chunk_shape: For Zarr, a dict of the shapes of the tiles that each field's samples are cut into.
        shard_size: The uncompressed size of a shard, in bytes or as text. The default is `"64MiB"`.
        chunk_size: The uncompressed size of a Zarr chunk. The default is `"16KiB"`, or 8 KiB for sparse fields.
        check: Only find out whether `out` is current, and say so in `Report.up_to_date`.
        dry_run: Only make the plan.
        force: Rebuild everything.
        wait: Wait for another conversion of `out` to end, rather than refusing.
        fingerprint: `"stat"` notices a changed source by its size and time, and `"content"` by a hash.
        depfile: A file to write Make's dependencies to.
        jobs: The number of worker processes. The default is one for each CPU.
        memory: The memory of all jobs together. The default is `"1GiB"`.
        spool: The local disk space for sources in a bucket. The default is `"2GiB"`.
        scheduler: The address of a Dask scheduler to run on.
        storage_options: Settings for buckets, by obstore's names, such as `{"region": "eu-west-1"}`.
        executor: A `concurrent.futures.Executor` to run on.
        listener: A `Listener` that is told of progress, notes and warnings.

    Returns:
        A `Report` of the output, and of what was done.

    Raises:
        H5ConvertError: The sources or the options were refused, or the conversion failed.

    Example:
        report = convert("raw/", "shards", fields=["image", "label:int64"])
        print(report.samples, report.up_to_date)
    """
    keywords = dict(locals())  # first, while the parameters are all the locals there are
    try:
        with storage.forgetting_options():
            return _run(parse_request(keywords), listener or Listener())
    except OSError as error:
        place = error.filename2 or error.filename or out
        remedy = "Mend that, and run the command again: it resumes where it stopped."
        raise Failed(f"{place}: {str(error.strerror or error).rstrip('.')}. {remedy}") from error
    except MemoryError as error:
        raise Failed(f"{out}: out of memory. Run the command again with a lower --memory.") from error


def _run(request: Request, listener: Listener) -> Report:
    """Find the sources and, if the output is stale: scan, plan, prepare, reconcile, write and commit."""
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
            decision = steps.scan(conversion)
            while True:
                try:
                    planned = steps.plan(conversion, decision)
                    if request.dry_run:
                        return steps.dry_run(conversion, planned)
                    planned.source.prepare(conversion.context)
                    inventory = steps.reconcile(conversion, planned)
                    written = steps.write(conversion, planned, inventory)
                    return steps.commit(conversion, planned, written, started)
                except BadSource as error:  # some damage shows only when the values are read
                    decision = steps.skip_or_raise(conversion, decision, error)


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
