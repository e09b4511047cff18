"""`h5convert convert`."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import h5convert
from h5convert import storage
from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    PREPARING,
    RERUNS,
    RESOURCES,
    SELECTION,
    STORAGE,
    Number,
    Repeated,
    Text,
    argument,
    flag,
    option,
)
from h5convert.cli.render import losses, table
from h5convert.commands.config import load_config
from h5convert.common.words import count
from h5convert.events import Report
from h5convert.format.codecs import CODECS, UNCOMPRESSED

EXAMPLES = """
h5convert convert raw/ -o shards
h5convert convert 'raw/*.h5' -o shards.zarr -f image -f label:int64
h5convert convert demos.h5 -o shards --root 'data/*' --stats actions:0
h5convert convert raw/ -o shards --transform prep.py:resize --shuffle
h5convert convert --config job.toml
h5convert convert -o shards    # again, as it was made
"""


_MOST_REASONS = 10
_CODEC_HELP = (
    f"[FIELD=]NAME[:LEVEL]. For Zarr: {', '.join(CODECS)} or {UNCOMPRESSED}; zstd is the default. "
    "For a field of pixels also png, or the lossy jpeg. Repeatable."
)


def convert(
    sources: Annotated[
        Repeated,
        argument("[SRC...]", "HDF5 files, folders to search, quoted globs or URLs. With none: again, as OUT was made."),
    ] = None,
    out: Annotated[Text, option("-o --out --output", "OUT", MAIN, "The folder or URL to write.")] = None,
    config: Annotated[
        Text, option("--config", "FILE", MAIN, "TOML with sources, out and options. The command line wins.")
    ] = None,
    fields: shared.Fields = None,
    keep: shared.Keep = None,
    exclude: shared.Exclude = None,
    root: shared.Roots = None,
    sample: shared.SampleUnit = None,
    segments: shared.SegmentRule = None,
    axis: shared.SampleAxis = None,
    fold: shared.Folds = None,
    where: shared.Where = None,
    ragged: shared.RaggedFlag = False,
    decode: shared.DecodeFlag = False,
    no_decode: shared.NoDecodeFlag = False,
    accept: shared.Accept = None,
    genes: shared.GeneRule = None,
    skip_incomplete: shared.SkipIncompleteFlag = False,
    skip_bad: Annotated[
        bool, flag("--skip-bad", SELECTION, "Leave out unreadable source files, and record each.")
    ] = False,
    transform: Annotated[
        Text,
        option(
            "--transform",
            "FUNCTION",
            PREPARING,
            "FILE.py:NAME or MODULE:NAME. It gets each sample as a dict, and what it returns is stored.",
        ),
    ] = None,
    depends: Annotated[
        Repeated, option("--depends", "FILE", PREPARING, "A file, folder or glob that it reads. Repeatable.")
    ] = None,
    shuffle: Annotated[bool, flag("--shuffle", PREPARING, "Store the samples in a random order.")] = False,
    seed: Annotated[Number, option("--seed", "N", PREPARING, "Of that order. Default: 0")] = None,
    stats: Annotated[
        Repeated, option("--stats", "FIELD[:AXIS]", PREPARING, "Compute its count, min, max, mean and std. Repeatable.")
    ] = None,
    link: Annotated[
        bool, flag("--link", STORAGE, "Leave in the sources each field that is fast where it lies.")
    ] = False,
    format: Annotated[
        Text, option("--format", "npy|zarr", STORAGE, "Default: zarr if OUT ends in .zarr, else npy.")
    ] = None,
    codec: Annotated[Repeated, option("--codec", "CODEC", STORAGE, _CODEC_HELP, [*CODECS, UNCOMPRESSED])] = None,
    chunk_shape: Annotated[
        Repeated,
        option(
            "--chunk-shape", "FIELD=N,N,N", STORAGE, "For Zarr: cut each sample into tiles, for Patches. Repeatable."
        ),
    ] = None,
    shard_size: Annotated[Text, option("--shard-size", "SIZE", STORAGE, "Uncompressed. Default: 64MiB")] = None,
    chunk_size: Annotated[
        Text, option("--chunk-size", "SIZE", STORAGE, "Of a Zarr inner chunk, uncompressed. Default: 16KiB")
    ] = None,
    check: Annotated[bool, flag("--check", RERUNS, "Only report whether OUT is current; exit 1 if not.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", RERUNS, "Only print the plan.")] = False,
    force: Annotated[bool, flag("--force", RERUNS, "Rebuild everything.")] = False,
    wait: Annotated[bool, flag("--wait", RERUNS, "Wait for another conversion of OUT to end.")] = False,
    fingerprint: Annotated[
        Text,
        option(
            "--fingerprint",
            "stat|content",
            RERUNS,
            "How a changed source is noticed. Default: stat. Use content in CI.",
        ),
    ] = None,
    depfile: Annotated[Text, option("--depfile", "FILE", RERUNS, "Write Make dependencies.")] = None,
    jobs: shared.JobCount = None,
    memory: shared.Memory = None,
    spool: Annotated[
        Text, option("--spool", "SIZE", RESOURCES, "Local disk for sources in a bucket. Default: 2GiB")
    ] = None,
    scheduler: shared.Scheduler = None,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Convert HDF5 files into shards.

    Running it again resumes, updates, or does nothing.
    """
    keywords = shared.given(locals() | dict.fromkeys(("json", "quiet", "debug")))  # the rest are those of convert()
    started = time.monotonic()
    with console(json, quiet, debug) as terminal:
        if storage_options:
            keywords["storage_options"] = storage.parse_options(storage_options)
        in_force = load_config(config) | keywords if config is not None else keywords
        check, dry_run = in_force.get("check", False), in_force.get("dry_run", False)
        if in_force.get("jobs") != 1 and "scheduler" not in in_force and not check:
            storage.expect_forks()
        report = h5convert.convert(**keywords, listener=terminal)
        terminal.result(vars(report), _outcome(report, check, dry_run, time.monotonic() - started))
    sys.exit(int(check and not report.up_to_date))


def _outcome(report: Report, check: bool, dry_run: bool, seconds: float) -> Iterator[str]:
    shard = f"{report.format} shard"
    if dry_run:
        yield f"{report.out}: would write {count(report.shards_to_write, shard)} and reuse {report.shards_reused:,}"
    elif report.up_to_date:
        yield f"{report.out} is up to date: {count(report.samples, 'sample')} in {count(report.shards, 'shard')}"
    elif check:
        yield f"{report.out} is out of date:"
        yield from table([[reason] for reason in report.reasons], _MOST_REASONS)
    else:
        written = count(report.shards_written, shard)
        yield f"{report.out}: wrote {written} and reused {report.shards_reused:,}, in {seconds:.1f} s"
        yield from losses(report.fields)
