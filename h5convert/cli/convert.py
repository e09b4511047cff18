"""`h5convert convert`."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import h5convert
from h5convert import storage
from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import MAIN, SELECTION, argument, option
from h5convert.cli.render import table
from h5convert.common.words import count
from h5convert.events import Report

EXAMPLES = """
h5convert convert raw/ -o shards
h5convert convert 'raw/*.h5' -o shards.zarr -f image -f label:int64
h5convert convert demos.h5 -o shards --root 'data/*' --stats actions:0
h5convert convert raw/ -o shards --transform prep.py:resize --shuffle
h5convert convert --config job.toml
h5convert convert -o shards    # again, as it was made
"""

_PREPARING = "Preparing"
_FORMAT = "How it is stored"
_RERUNS = "Running it again"
_MOST_REASONS = 10

Sources = Annotated[
    list[str] | None,
    argument("[SRC...]", "HDF5 files, folders to search, quoted globs or URLs. With none: again, as OUT was made."),
]
Out = Annotated[
    str | None, option("-o", "--out", "--output", group=MAIN, metavar="OUT", help="The folder or URL to write.")
]
Config = Annotated[
    str | None,
    option("--config", group=MAIN, metavar="FILE", help="TOML with sources, out and options. The command line wins."),
]
SkipBad = Annotated[
    bool, option("--skip-bad", group=SELECTION, help="Leave out unreadable source files, and record each.")
]
Transform = Annotated[
    str | None,
    option(
        "--transform",
        group=_PREPARING,
        metavar="FUNCTION",
        help="FILE.py:NAME or MODULE:NAME. It gets each sample as a dict, and what it returns is stored.",
    ),
]
Depends = Annotated[
    list[str] | None,
    option("--depends", group=_PREPARING, metavar="FILE", help="A file, folder or glob that it reads. Repeatable."),
]
Shuffle = Annotated[bool, option("--shuffle", group=_PREPARING, help="Store the samples in a random order.")]
Seed = Annotated[int | None, option("--seed", group=_PREPARING, metavar="N", help="Of that order. Default: 0")]
Stats = Annotated[
    list[str] | None,
    option(
        "--stats",
        group=_PREPARING,
        metavar="FIELD[:AXIS]",
        help="Compute its count, min, max, mean and std. Repeatable.",
    ),
]
Format = Annotated[
    str | None,
    option(
        "--format",
        group=_FORMAT,
        metavar="npy|zarr",
        choices=["npy", "zarr"],
        help="Default: zarr if OUT ends in .zarr, else npy.",
    ),
]
Codec = Annotated[
    str | None,
    option(
        "--codec",
        group=_FORMAT,
        metavar="NAME[:LEVEL]",
        choices=["zstd", "blosc-lz4", "none"],
        help="For Zarr: zstd (default), blosc-lz4 or none.",
    ),
]
ShardSize = Annotated[
    str | None, option("--shard-size", group=_FORMAT, metavar="SIZE", help="Uncompressed. Default: 64MiB")
]
ChunkSize = Annotated[
    str | None,
    option("--chunk-size", group=_FORMAT, metavar="SIZE", help="Of a Zarr inner chunk, uncompressed. Default: 16KiB"),
]
Check = Annotated[bool, option("--check", group=_RERUNS, help="Only report whether OUT is current; exit 1 if not.")]
DryRun = Annotated[bool, option("--dry-run", group=_RERUNS, help="Only print the plan.")]
Force = Annotated[bool, option("--force", group=_RERUNS, help="Rebuild everything.")]
Wait = Annotated[bool, option("--wait", group=_RERUNS, help="Wait for another conversion of OUT to end.")]
Fingerprint = Annotated[
    str | None,
    option(
        "--fingerprint",
        group=_RERUNS,
        metavar="stat|content",
        choices=["stat", "content"],
        help="How a changed source is noticed. Default: stat. Use content in CI.",
    ),
]
Depfile = Annotated[str | None, option("--depfile", group=_RERUNS, metavar="FILE", help="Write Make dependencies.")]


def run(
    sources: Sources = None,
    out: Out = None,
    config: Config = None,
    fields: shared.Fields = None,
    keep: shared.Keep = None,
    exclude: shared.Exclude = None,
    root: shared.Root = None,
    sample: shared.Sample = None,
    segments: shared.Segments = None,
    axis: shared.Axis = None,
    ragged: shared.Ragged = False,
    decode: shared.Decode = False,
    skip_incomplete: shared.SkipIncomplete = False,
    skip_bad: SkipBad = False,
    transform: Transform = None,
    depends: Depends = None,
    shuffle: Shuffle = False,
    seed: Seed = None,
    stats: Stats = None,
    format: Format = None,
    codec: Codec = None,
    shard_size: ShardSize = None,
    chunk_size: ChunkSize = None,
    check: Check = False,
    dry_run: DryRun = False,
    force: Force = False,
    wait: Wait = False,
    fingerprint: Fingerprint = None,
    depfile: Depfile = None,
    jobs: shared.Jobs = None,
    memory: shared.Memory = None,
    scheduler: shared.Scheduler = None,
    storage_options: shared.StorageOptions = None,
    json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Convert HDF5 files into shards.

    Running it again resumes, updates, or does nothing.
    """
    keywords = dict(locals())  # the parameters have the names of convert()'s
    for name in ("json", "quiet", "debug"):
        del keywords[name]

    with console(json, quiet, debug) as terminal:
        started = time.monotonic()
        keywords["sources"] = sources or None
        keywords["storage_options"] = shared.storage_options_of(storage_options)
        given = {name: value for name, value in keywords.items() if value is not None and value is not False}
        if config is not None:
            from h5convert.commands.config import load_config

            configured = load_config(config)  # convert() merges it, but these two also decide what is printed
            check = check or configured.get("check", False)
            dry_run = dry_run or configured.get("dry_run", False)
        if jobs != 1 and not scheduler and not check:
            storage.expect_forks()
        report = h5convert.convert(**given, listener=terminal)
        terminal.result(vars(report), _outcome(report, check, dry_run, time.monotonic() - started))
    if check and not report.up_to_date:
        sys.exit(1)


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
