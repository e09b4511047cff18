"""The commands. Each imports what it needs, so that none pays for the others."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

import h5convert
from h5convert.cli import render
from h5convert.cli.console import console
from h5convert.common.words import count, parse_size
from h5convert.errors import Refused, listing
from h5convert.model.selector import Selector, several

if TYPE_CHECKING:
    from h5convert.execute.workers import Workers

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Sources = Annotated[list[str], typer.Argument(metavar="SRC...", help="HDF5 files, folders to search, or quoted globs.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A folder that `convert` wrote.")]
Fields = Annotated[
    list[str] | None,
    option(
        "-f",
        "--field",
        metavar="FIELD",
        help="[NAME=]PATH[CROP][:DTYPE], such as x=obs/image[:, 8:72]:float32 or y=@label. Repeatable. "
        "With any, only what is named is converted.",
    ),
]
Keep = Annotated[list[str] | None, option("--keep", metavar="GLOB", help="Store these datasets as side arrays.")]
Exclude = Annotated[list[str] | None, option("--exclude", metavar="GLOB", help="Leave these out.")]
Root = Annotated[list[str] | None, option("--root", metavar="GLOB", help="Each match is a segment. Default: /")]
Sample = Annotated[
    str | None, option("--sample", metavar="row|segment", help="A sample is one row (default), or a whole segment.")
]
Segments = Annotated[
    str | None,
    option(
        "--segments",
        metavar="RULE",
        help="Episodes inside the arrays: ends:FLAGS[,FLAGS], offsets:PATH, stops:PATH, lengths:PATH or axis.",
    ),
]
Axis = Annotated[int | None, option("--axis", metavar="N", help="The sample axis. Default: 0")]
Ragged = Annotated[bool, option("--ragged", help="Allow a field's shape to differ between samples.")]
Decode = Annotated[bool, option("--decode", help="Apply CF packing, fill values and times.")]
SkipIncomplete = Annotated[bool, option("--skip-incomplete", help="Leave out segments that lack a field.")]
Transform = Annotated[str | None, option("--transform", metavar="FILE.py:NAME", help="Apply this to each sample.")]
StorageOption = Annotated[list[str] | None, option("--storage-option", metavar="KEY=VALUE", help="For buckets.")]
Jobs = Annotated[int | None, option("-j", "--jobs", metavar="N", help="Default: the CPUs this process may use.")]
Memory = Annotated[str | None, option("--memory", metavar="SIZE", help="For all jobs together. Default: 1GiB")]
Scheduler = Annotated[str | None, option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")]
Json = Annotated[bool, option("--json", help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, option("-q", "--quiet", help="Print only warnings and errors.")]
Debug = Annotated[bool, option("--debug", help="Show the traceback of an error.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"h5convert {h5convert.__version__}")
        raise typer.Exit


@app.callback()
def top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Stream HDF5 datasets into npy or Zarr shards that load fast in PyTorch. Start with `h5convert inspect SRC`."""


@app.command()
def convert(
    sources: Annotated[list[str] | None, typer.Argument(metavar="SRC...")] = None,
    out: Annotated[str | None, option("-o", "--out", "--output", metavar="OUT", help="The folder to write.")] = None,
    transform: Transform = None,
    shuffle: Annotated[bool, option("--shuffle", help="Store the samples in a random order.")] = False,
    seed: Annotated[int | None, option("--seed", help="Of that order.")] = None,
    config: Annotated[str | None, option("--config", help="A TOML file of options.")] = None,
    wait: Annotated[bool, option("--wait", help="Wait for another conversion of OUT.")] = False,
    fields: Fields = None,
    keep: Keep = None,
    exclude: Exclude = None,
    root: Root = None,
    sample: Sample = None,
    segments: Segments = None,
    axis: Axis = None,
    ragged: Ragged = False,
    decode: Decode = False,
    skip_incomplete: SkipIncomplete = False,
    format: Annotated[
        str | None, option("--format", metavar="npy|zarr", help="Default: zarr if OUT ends in .zarr, else npy.")
    ] = None,
    codec: Annotated[
        str | None, option("--codec", metavar="NAME[:LEVEL]", help="For Zarr: zstd (default), blosc-lz4 or none.")
    ] = None,
    shard_size: Annotated[
        str | None, option("--shard-size", metavar="SIZE", help="Uncompressed. Default: 64MiB")
    ] = None,
    chunk_size: Annotated[
        str | None, option("--chunk-size", metavar="SIZE", help="Of a Zarr inner chunk, uncompressed. Default: 16KiB")
    ] = None,
    stats: Annotated[
        list[str] | None, option("--stats", metavar="FIELD[:AXIS]", help="Compute its count, min, max, mean and std.")
    ] = None,
    jobs: Jobs = None,
    memory: Memory = None,
    check: Annotated[bool, option("--check", help="Only report whether OUT is current; exit 1 if not.")] = False,
    dry_run: Annotated[bool, option("--dry-run", help="Only print the plan.")] = False,
    force: Annotated[bool, option("--force", help="Rebuild everything.")] = False,
    fingerprint: Annotated[
        str | None,
        option("--fingerprint", metavar="stat|content", help="How a changed source is noticed. Use content in CI."),
    ] = None,
    depfile: Annotated[str | None, option("--depfile", metavar="FILE", help="Write Make dependencies.")] = None,
    skip_bad: Annotated[bool, option("--skip-bad", help="Leave out unreadable source files, and record each.")] = False,
    scheduler: Scheduler = None,
    storage_option: StorageOption = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Convert HDF5 files into shards. Running it again resumes, updates, or does nothing."""
    keywords = {
        name: value for name, value in locals().items() if name not in ("json", "quiet", "debug", "storage_option")
    }
    keywords = {name: value for name, value in keywords.items() if value is not None and value is not False}
    with console(json, quiet, debug) as terminal:
        if storage_option:
            keywords["storage_options"] = _register([], storage_option)
        started = time.monotonic()
        report = h5convert.convert(**keywords, listener=terminal)
        terminal.result(vars(report), render.conversion(vars(report), check, dry_run, time.monotonic() - started))
    sys.exit(int(check and not report.up_to_date))


@app.command()
def inspect(
    sources: Sources,
    fields: Fields = None,
    keep: Keep = None,
    exclude: Exclude = None,
    root: Root = None,
    sample: Sample = None,
    segments: Segments = None,
    axis: Axis = None,
    ragged: Ragged = False,
    decode: Decode = False,
    skip_incomplete: SkipIncomplete = False,
    jobs: Jobs = None,
    storage_option: StorageOption = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Show what is inside, why it loads slowly, and the command to run."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands import inspect as inspection

        _register(sources, storage_option)
        selector = Selector(
            several(fields),
            several(keep),
            several(exclude),
            several(root),
            sample,
            segments,
            axis,
            ragged,
            decode,
            skip_incomplete,
        )
        with _workers(jobs) as workers:
            found = inspection.inspect(sources, selector, workers, terminal)
        terminal.result(found, render.inspection(found))
        if found["problem"]:
            terminal.error(found["problem"])
    sys.exit(Refused.exit_code if found["problem"] else 0)


@app.command()
def info(
    out: Out, storage_option: StorageOption = None, json: Json = False, quiet: Quiet = False, debug: Debug = False
) -> None:
    """Show an output's fields, shapes, shards, sizes, sources and statistics."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.info import describe

        _register([out], storage_option)
        described = describe(out)
        terminal.result(described, render.info(described))


@app.command()
def verify(
    out: Out,
    source: Annotated[bool, option("--source", help="Also compare every value with the HDF5 files.")] = False,
    transform: Transform = None,
    jobs: Jobs = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    storage_option: StorageOption = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Check an output against its checksums; exit 1 if it is damaged."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands import verify as verifying

        _register([out], storage_option)
        with _workers(jobs, scheduler) as workers:
            verdict = verifying.verify(out, source, workers, parse_size(memory or "1GiB", "--memory"), terminal)
        terminal.result(vars(verdict), render.verdict(vars(verdict)))
        if not verdict.ok:
            headline = f"{out} has {count(len(verdict.problems), 'problem')}:"
            terminal.error(
                listing(
                    headline,
                    verdict.problems[:50],
                    "Run `h5convert convert` again; with --force, if it finds nothing to do.",
                )
            )
    sys.exit(int(not verdict.ok))


@app.command()
def bench(
    out: Out,
    batch_size: Annotated[
        int | None, option("--batch-size", metavar="N", help="Default: by the size of a sample.")
    ] = None,
    workers: Annotated[
        list[int] | None,
        option("--workers", metavar="N", help="A worker count to try. Repeatable. Default: 0, 2, 4..."),
    ] = None,
    seconds: Annotated[float, option("--seconds", metavar="S", help="For each measurement. Default: 2")] = 2.0,
    storage_option: StorageOption = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Measure DataLoader speed on this machine: the sources against the shards."""
    with console(json, quiet, debug) as terminal:
        from importlib.util import find_spec

        if not find_spec("torch"):
            raise Refused("bench measures PyTorch's DataLoader, and torch is not installed. Install it first.")
        from h5convert.commands import bench as benching

        _register([out], storage_option)
        measured = benching.bench(out, batch_size, workers, seconds, terminal)
        terminal.result(measured, render.bench(measured))


def _workers(jobs: int | None, scheduler: str | None = None) -> "Workers":
    from h5convert.execute.workers import start_workers
    from h5convert.model.options import Resources

    return start_workers(Resources(jobs, scheduler=scheduler))


def _register(locations: list[str], pairs: list[str] | None) -> dict[str, str]:
    if not pairs:
        return {}
    from h5convert import storage
    from h5convert.commands.config import parse_storage_options

    options = parse_storage_options(pairs)
    for location in locations:
        storage.register(storage.location_of(location), options)
    return options
