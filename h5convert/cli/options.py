"""The arguments and options that several commands have."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from h5convert import storage
from h5convert.common.words import parse_size
from h5convert.model.options import Resources

# The headings of --help
MAIN = "Main options"
SELECTION = "What to convert"
PREPARING = "Preparing"
STORAGE = "How it is stored"
RERUNS = "Running it again"
RESOURCES = "Resources"
MESSAGES = "Messages"

_MEMORY_OF_A_JOB = 32 << 20  # enough for one that reads metadata, or compares small blocks

Text = str | None
Repeated = list[str] | None
Number = int | None


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False, rich_help_panel="Arguments")


def option(flags: str, metavar: str | None, heading: str, help: str, choices: Sequence[str] = ()) -> Any:
    """Return a typer option. The shell completes its value from `choices`, or from a metavar such as `npy|zarr`."""
    words = list(choices) or (metavar.split("|") if metavar and "|" in metavar else [])
    return typer.Option(
        *flags.split(),
        metavar=metavar,
        help=help,
        show_default=False,
        rich_help_panel=heading,
        autocompletion=(lambda: words) if words else None,
    )


def flag(flags: str, heading: str, help: str) -> Any:
    return option(flags, None, heading, help)


Out = Annotated[str, argument("OUT", "A folder or URL that `convert` wrote.")]

Fields = Annotated[
    Repeated,
    option(
        "-f --field",
        "FIELD",
        SELECTION,
        "A dataset or attribute to convert, as [NAME=]PATH[CROP][:DTYPE]. Examples are "
        "'x=obs/image[:,8:72]:float32', y=@label, y=@@folder and 'image=/images[image_id]'. With any -f, only "
        "what is named is converted. Repeatable.",
    ),
]
Keep = Annotated[
    Repeated,
    option(
        "--keep",
        "GLOB",
        SELECTION,
        "Store these datasets once, as side arrays that belong to no sample. @NAME keeps an attribute of "
        "files and groups. Repeatable.",
    ),
]
Exclude = Annotated[
    Repeated,
    option("--exclude", "GLOB", SELECTION, "Leave out these datasets, or with @NAME an attribute. Repeatable."),
]
Roots = Annotated[
    Repeated,
    option(
        "--root",
        "GLOB",
        SELECTION,
        "The groups or datasets that are each a segment, such as an episode. Paths of fields are relative to "
        "them. Repeatable. Default: /",
    ),
]
SampleUnit = Annotated[
    Text, option("--sample", "row|segment", SELECTION, "A sample is one row (default), or a whole segment.")
]
SegmentRule = Annotated[
    Text,
    option(
        "--segments",
        "RULE",
        SELECTION,
        "How episodes are marked inside the arrays: ends:FLAGS[,FLAGS], offsets:PATH, stops:PATH, "
        "lengths:PATH or axis.",
    ),
]
Folds = Annotated[
    Repeated, option("--fold", "FIELD=N", SELECTION, "Every N rows of this field are one sample. Repeatable.")
]
SampleAxis = Annotated[
    Number,
    option(
        "--axis",
        "N",
        SELECTION,
        "The axis that counts samples, after any crop; -1 is the last. A vector uses its only one.",
    ),
]
Where = Annotated[
    Repeated,
    option(
        "--where",
        "CONDITION",
        SELECTION,
        "Convert only the segments that pass, as in @success, '@snr >= 10' or 'kind in quake,blast'. Repeatable.",
    ),
]
RaggedFlag = Annotated[
    bool,
    flag(
        "--ragged",
        SELECTION,
        "Allow a field's shape to differ between samples. Text and variable-length types need no flag.",
    ),
]
DecodeFlag = Annotated[
    bool, flag("--decode", SELECTION, "Apply CF's scale_factor, fill values and times in a file that is not netCDF.")
]
NoDecodeFlag = Annotated[
    bool, flag("--no-decode", SELECTION, "Store the raw values, whatever the file declares about them.")
]
Accept = Annotated[
    Repeated,
    option(
        "--accept",
        "NAME",
        SELECTION,
        "Go on despite a refusal that names this field or side array, such as one about units that differ. Repeatable.",
    ),
]
GeneRule = Annotated[
    Text, option("--genes", "union|intersection", SELECTION, "Align single-cell files whose genes differ.")
]
SkipIncompleteFlag = Annotated[
    bool,
    flag(
        "--skip-incomplete",
        SELECTION,
        "Leave out segments that lack a field, files that lack a partner, and unwritten rows at the end of a "
        "segment. Each is recorded.",
    ),
]

JobCount = Annotated[
    Number,
    option(
        "-j --jobs",
        "N",
        RESOURCES,
        "The number of worker processes. Default: one for each CPU that this process may use.",
    ),
]
Memory = Annotated[
    Text,
    option(
        "--memory", "SIZE", RESOURCES, "The memory of all jobs together. Fewer jobs run if it is short. Default: 1GiB"
    ),
]
Scheduler = Annotated[Text, option("--scheduler", "ADDRESS", RESOURCES, "Run on this Dask cluster.")]
StoragePairs = Annotated[
    Repeated,
    option(
        "--storage-option",
        "KEY=VALUE",
        RESOURCES,
        "A setting for buckets, by its name in obstore, such as region=eu-west-1. Repeatable.",
    ),
]

JsonFlag = Annotated[bool, flag("--json", MESSAGES, "Print one JSON object on stdout.")]
QuietFlag = Annotated[bool, flag("-q --quiet", MESSAGES, "Print only warnings and errors.")]
DebugFlag = Annotated[bool, flag("--debug", MESSAGES, "Show the traceback of an error.")]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's options that were typed."""
    return {name: value for name, value in options.items() if value is not None and value is not False and value != []}


def resources_for_reading(jobs: Number, memory: Text, scheduler: Text = None) -> Resources:
    """Return the jobs and memory for `inspect` or `verify`. Without --memory, there is enough for all the jobs."""
    default = max(Resources().memory, (jobs or 0) * _MEMORY_OF_A_JOB)
    return Resources(jobs, default if memory is None else parse_size(memory, "--memory"), None, scheduler)


def register_storage(locations: Iterable[str], pairs: Repeated) -> None:
    """Have these locations reached with the settings of --storage-option."""
    for location in locations if pairs else ():
        storage.register(storage.location_of(location), storage.parse_options(pairs or []))
