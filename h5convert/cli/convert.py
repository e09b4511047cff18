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

BRIEF = "Convert HDF5 files into shards. Most files need no option but -o."
USUAL_OPTIONS = {
    "-o, --out OUT": "The folder to write. End it in .zarr to compress.",
    "-f, --field FIELD": "Convert only this dataset. Repeatable.",
    "--root GLOB": "The groups that each hold an episode or a subject.",
    "--link": "Copy only what is slow to read where it lies.",
    "--stats FIELD": "Store the mean and std of this field.",
    "--dry-run": "Print the plan, and write nothing.",
}
EXAMPLES = """
h5convert convert raw/ -o shards
h5convert convert 'raw/*.h5' -o shards.zarr -f image -f label:int64
h5convert convert demos.h5 -o shards --root 'data/*' --stats actions
h5convert convert raw/ -o shards --transform prep.py:resize --shuffle
h5convert convert --config job.toml
h5convert convert -o shards    # again, as it was made
"""


_MOST_REASONS = 10
_CODEC_HELP = (
    f"[FIELD=]NAME[:LEVEL]. For Zarr: {', '.join(CODECS)} or {UNCOMPRESSED}. The default is zstd:1, and blosc-lz4:5 "
    "for tiles and sparse fields. In either format, a field of pixels may have png, or the lossy jpeg[:QUALITY]. "
    "Repeatable."
)


def convert(
    sources: Annotated[
        Repeated,
        argument(
            "[SRC...]",
            "HDF5 files, folders to search, quoted globs or URLs. Without any, OUT is converted again as it was made.",
        ),
    ] = None,
    out: Annotated[Text, option("-o --out --output", "OUT", MAIN, "The folder or URL to write.")] = None,
    config: Annotated[
        Text,
        option(
            "--config",
            "FILE",
            MAIN,
            "A TOML file with the sources, the output and options. The command line overrides it.",
        ),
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
            "A function, as FILE.py:NAME or MODULE:NAME. It gets each sample as a dict, and what it returns is stored.",
        ),
    ] = None,
    depends: Annotated[
        Repeated,
        option(
            "--depends",
            "FILE",
            PREPARING,
            "A file, folder or glob that the transform reads in a way that Python does not see. A change to it "
            "rebuilds OUT. Repeatable.",
        ),
    ] = None,
    shuffle: Annotated[bool, flag("--shuffle", PREPARING, "Store the samples in a random order.")] = False,
    seed: Annotated[
        Number,
        option("--seed", "N", PREPARING, "The seed of --shuffle, and of the transform's random numbers. Default: 0"),
    ] = None,
    stats: Annotated[
        Repeated,
        option(
            "--stats",
            "FIELD[:AXIS]",
            PREPARING,
            "Store the count, min, max, mean and std of a field; with AXIS, for each index on that axis of a "
            "sample. NaNs are counted apart. Repeatable.",
        ),
    ] = None,
    link: Annotated[
        bool,
        flag(
            "--link",
            STORAGE,
            "Leave each field in the sources if it is fast to read there, and copy only the others. OUT then "
            "needs its sources.",
        ),
    ] = False,
    format: Annotated[
        Text,
        option(
            "--format",
            "npy|zarr",
            STORAGE,
            "npy loads fastest, and Zarr is compressed. Default: zarr if OUT ends in .zarr, else npy.",
        ),
    ] = None,
    codec: Annotated[Repeated, option("--codec", "CODEC", STORAGE, _CODEC_HELP, [*CODECS, UNCOMPRESSED])] = None,
    chunk_shape: Annotated[
        Repeated,
        option(
            "--chunk-shape",
            "FIELD=N,N,N",
            STORAGE,
            "For Zarr, cut each sample into tiles on its last axes, so that a patch decodes only the tiles that "
            "it touches. Repeatable.",
        ),
    ] = None,
    shard_size: Annotated[
        Text,
        option(
            "--shard-size",
            "SIZE",
            STORAGE,
            "The uncompressed size of a shard, such as 256MiB or '1.5 GB'. It is approximate for data of variable "
            "length, and a shard has at least one sample. Default: 64MiB",
        ),
    ] = None,
    chunk_size: Annotated[
        Text,
        option(
            "--chunk-size",
            "SIZE",
            STORAGE,
            "The uncompressed size of a Zarr chunk, which a random read decodes whole. Default: 16KiB, and 8KiB "
            "for sparse fields.",
        ),
    ] = None,
    check: Annotated[
        bool, flag("--check", RERUNS, "Only report whether OUT is up to date. The exit code is 1 if it is not.")
    ] = False,
    dry_run: Annotated[bool, flag("--dry-run", RERUNS, "Print the plan, and write nothing.")] = False,
    force: Annotated[
        bool, flag("--force", RERUNS, "Rebuild everything, even if OUT holds samples whose sources are gone.")
    ] = False,
    wait: Annotated[
        bool,
        flag(
            "--wait",
            RERUNS,
            "Wait for another conversion of OUT to end, so that every rank of a job can run the same command.",
        ),
    ] = False,
    fingerprint: Annotated[
        Text,
        option(
            "--fingerprint",
            "stat|content",
            RERUNS,
            "Notice a changed source by its size and times (stat, the default), or by a hash (content). Use "
            "content in CI.",
        ),
    ] = None,
    depfile: Annotated[
        Text, option("--depfile", "FILE", RERUNS, "Write the files that OUT depends on, for Make.")
    ] = None,
    jobs: shared.JobCount = None,
    memory: shared.Memory = None,
    spool: Annotated[
        Text,
        option("--spool", "SIZE", RESOURCES, "The local disk space for copies of sources in a bucket. Default: 2GiB"),
    ] = None,
    scheduler: shared.Scheduler = None,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Convert HDF5 files into shards.

    Without an option that says what a sample is, it takes the reading that `inspect` lists first. Running it again
    resumes, updates, or does nothing.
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
