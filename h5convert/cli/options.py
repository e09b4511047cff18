"""The arguments and options that several commands share."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from h5convert import storage
from h5convert.common.words import parse_size
from h5convert.model.options import Resources

# The headings of --help. Each command shows them in the order of its parameters.
MAIN = "Main options"
SELECTION = "What to convert"
RESOURCES = "Resources"
MESSAGES = "Messages"

_MEMORY_OF_A_JOB = 32 << 20  # enough for one that reads metadata, or compares small blocks


def option(*names: str, group: str, help: str, metavar: str | None = None, choices: Sequence[str] = ()) -> Any:
    """`choices` serve the shell's completion. The values are checked where Python's callers come by too."""
    completion = (lambda: list(choices)) if choices else None
    return typer.Option(
        *names, help=help, metavar=metavar, show_default=False, rich_help_panel=group, autocompletion=completion
    )


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False, rich_help_panel="Arguments")


Out = Annotated[str, argument("OUT", "A folder or URL that `convert` wrote.")]

Fields = Annotated[
    list[str] | None,
    option(
        "-f",
        "--field",
        group=SELECTION,
        metavar="FIELD",
        help="[NAME=]PATH[CROP][:DTYPE], such as 'x=obs/image[:,8:72]:float32', y=@label or y=@@folder. "
        "Repeatable. With any, only what is named is converted.",
    ),
]
Keep = Annotated[
    list[str] | None, option("--keep", group=SELECTION, metavar="GLOB", help="Store these datasets as side arrays.")
]
Exclude = Annotated[list[str] | None, option("--exclude", group=SELECTION, metavar="GLOB", help="Leave these out.")]
Root = Annotated[
    list[str] | None, option("--root", group=SELECTION, metavar="GLOB", help="Each match is a segment. Default: /")
]
Sample = Annotated[
    str | None,
    option(
        "--sample",
        group=SELECTION,
        metavar="row|segment",
        choices=["row", "segment"],
        help="A sample is one row (default), or a whole segment.",
    ),
]
Segments = Annotated[
    str | None,
    option(
        "--segments",
        group=SELECTION,
        metavar="RULE",
        help="Episodes inside the arrays: ends:FLAGS[,FLAGS], offsets:PATH, stops:PATH, lengths:PATH or axis.",
    ),
]
Axis = Annotated[int | None, option("--axis", group=SELECTION, metavar="N", help="The sample axis. Default: 0")]
Ragged = Annotated[bool, option("--ragged", group=SELECTION, help="Allow a field's shape to differ between samples.")]
Decode = Annotated[
    bool, option("--decode", group=SELECTION, help="Apply CF packing: scale, offset, fill values and times.")
]
SkipIncomplete = Annotated[
    bool, option("--skip-incomplete", group=SELECTION, help="Leave out segments that lack a field, and record each.")
]

Jobs = Annotated[
    int | None, option("-j", "--jobs", group=RESOURCES, metavar="N", help="Default: the CPUs this process may use.")
]
Memory = Annotated[
    str | None, option("--memory", group=RESOURCES, metavar="SIZE", help="For all jobs together. Default: 1GiB")
]
Scheduler = Annotated[
    str | None, option("--scheduler", group=RESOURCES, metavar="ADDRESS", help="Run on this Dask cluster.")
]
StorageOptions = Annotated[
    list[str] | None,
    option(
        "--storage-option",
        group=RESOURCES,
        metavar="KEY=VALUE",
        help="For buckets, by obstore's names, such as region=eu-west-1. Repeatable.",
    ),
]

Json = Annotated[bool, option("--json", group=MESSAGES, help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, option("-q", "--quiet", group=MESSAGES, help="Print only warnings and errors.")]
Debug = Annotated[bool, option("--debug", group=MESSAGES, help="Show the traceback of an error.")]


def resources_for_reading(jobs: int | None, memory: str | None, scheduler: str | None = None) -> Resources:
    """For `inspect` and `verify`. A --memory that is given limits the jobs; the default makes room for them."""
    if memory is not None:
        return Resources(jobs, parse_size(memory, "--memory"), scheduler=scheduler)
    return Resources(jobs, max(Resources().memory, (jobs or 0) * _MEMORY_OF_A_JOB), scheduler=scheduler)


def storage_options_of(pairs: list[str] | None) -> dict[str, str] | None:
    if not pairs:
        return None
    from h5convert.commands.config import parse_storage_options

    return parse_storage_options(pairs)


def register_storage(locations: Iterable[str], pairs: list[str] | None) -> None:
    """Have these locations reached with the --storage-option values."""
    options = storage_options_of(pairs)
    if options:
        for location in locations:
            storage.register(storage.location_of(location), options)
