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
Jobs = Annotated[int | None, option("-j", "--jobs", metavar="N", help="Default: the CPUs this process may use.")]
Memory = Annotated[str, option("--memory", metavar="SIZE", help="For all jobs together. Default: 1GiB")]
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
    sources: Sources,
    out: Annotated[str, option("-o", "--out", "--output", metavar="OUT", help="The folder to write.")],
    fields: Fields = None,
    keep: Keep = None,
    exclude: Exclude = None,
    root: Root = None,
    sample: Sample = None,
    segments: Segments = None,
    axis: Axis = None,
    ragged: Ragged = False,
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
    memory: Memory = "1GiB",
    check: Annotated[bool, option("--check", help="Only report whether OUT is current; exit 1 if not.")] = False,
    dry_run: Annotated[bool, option("--dry-run", help="Only print the plan.")] = False,
    force: Annotated[bool, option("--force", help="Rebuild everything.")] = False,
    fingerprint: Annotated[
        str, option("--fingerprint", metavar="stat|content", help="How a changed source is noticed. Use content in CI.")
    ] = "stat",
    depfile: Annotated[str | None, option("--depfile", metavar="FILE", help="Write Make dependencies.")] = None,
    skip_bad: Annotated[bool, option("--skip-bad", help="Leave out unreadable source files, and record each.")] = False,
    scheduler: Scheduler = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Convert HDF5 files into shards. Running it again resumes, updates, or does nothing."""
    keywords = {name: value for name, value in locals().items() if name not in ("json", "quiet", "debug")}
    with console(json, quiet, debug) as terminal:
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
    jobs: Jobs = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Show what is inside, why it loads slowly, and the command to run."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands import inspect as inspection

        selector = Selector(
            several(fields), several(keep), several(exclude), several(root), sample, segments, axis, ragged
        )
        with _workers(jobs) as workers:
            found = inspection.inspect(sources, selector, workers, terminal)
        terminal.result(found, render.inspection(found))
        if found["problem"]:
            terminal.error(found["problem"])
    sys.exit(Refused.exit_code if found["problem"] else 0)


@app.command()
def info(out: Out, json: Json = False, quiet: Quiet = False, debug: Debug = False) -> None:
    """Show an output's fields, shapes, shards, sizes, sources and statistics."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.info import describe

        described = describe(out)
        terminal.result(described, render.info(described))


@app.command()
def verify(
    out: Out,
    source: Annotated[bool, option("--source", help="Also compare every value with the HDF5 files.")] = False,
    jobs: Jobs = None,
    memory: Memory = "1GiB",
    scheduler: Scheduler = None,
    json: Json = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Check an output against its checksums; exit 1 if it is damaged."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands import verify as verifying

        with _workers(jobs, scheduler) as workers:
            verdict = verifying.verify(out, source, workers, parse_size(memory, "--memory"), terminal)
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

        measured = benching.bench(out, batch_size, workers, seconds, terminal)
        terminal.result(measured, render.bench(measured))


def _workers(jobs: int | None, scheduler: str | None = None) -> "Workers":
    from h5convert.execute.workers import start_workers
    from h5convert.model.options import Resources

    return start_workers(Resources(jobs, scheduler=scheduler))
