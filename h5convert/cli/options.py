"""From the options of `convert()`, and those of a command's own, to the parameters that typer wants."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from h5convert import storage
from h5convert.commands.convert import OPTIONS
from h5convert.commands.options import MESSAGES, Kind, Option, flag, options_of
from h5convert.common.words import parse_size
from h5convert.model.options import Resources

_MEMORY_OF_A_JOB = 32 << 20  # enough for one that reads metadata, or compares small blocks
_TYPES = {Kind.FLAG: bool, Kind.NUMBER: int | None} | dict.fromkeys(
    [Kind.TEXTS, Kind.BY_FIELD, Kind.TABLE], list[str] | None
)
_OF_EVERY_COMMAND = {
    "storage_options": OPTIONS["storage_options"],
    "json": flag(MESSAGES, "Print one JSON object on stdout.", ["--json"]),
    "quiet": flag(MESSAGES, "Print only warnings and errors.", ["-q", "--quiet"]),
    "debug": flag(MESSAGES, "Show the traceback of an error.", ["--debug"]),
}


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False, rich_help_panel="Arguments")


Out = Annotated[str, argument("OUT", "A folder or URL that `convert` wrote.")]


def parameters_of(run: Callable[..., Any], shared: Iterable[str]) -> list[inspect.Parameter]:
    """Those of a command's `run` after its console; these options of `convert()`; and those that all commands have."""
    own = options_of(run)
    parameters = [
        _parameter(each.name, own[each.name], each.annotation.__origin__, each.default) if each.name in own else each
        for each in list(inspect.signature(run).parameters.values())[1:]
        if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    for name, option in ({name: OPTIONS[name] for name in shared} | _OF_EVERY_COMMAND).items():
        default = False if option.kind is Kind.FLAG else None
        parameters.append(_parameter(name, option, _TYPES.get(option.kind, str | None), default))
    return parameters


def _parameter(name: str, option: Option, value_type: Any, default: object) -> inspect.Parameter:
    alternatives = (option.metavar or "").split("|")
    choices = list(option.choices) or (alternatives if len(alternatives) > 1 else [])
    described = typer.Option(
        *option.flags,
        help=option.help,
        metavar=option.metavar,
        show_default=False,
        rich_help_panel=option.group,
        autocompletion=(lambda: choices) if choices else None,
    )
    annotation = Annotated[value_type, described]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def resources_for_reading(options: dict[str, Any]) -> Resources:
    """For `inspect` and `verify`. A --memory that is given limits the jobs; the default makes room for them."""
    jobs, memory = options["jobs"], options["memory"]
    default = max(Resources().memory, (jobs or 0) * _MEMORY_OF_A_JOB)
    return Resources(
        jobs, default if memory is None else parse_size(memory, "--memory"), None, options.get("scheduler")
    )


def register_storage(locations: Iterable[str], options: dict[str, Any]) -> None:
    """Have these locations reached with the --storage-option values."""
    for location in locations if options["storage_options"] else ():
        storage.register(storage.location_of(location), options["storage_options"])
