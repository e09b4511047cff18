"""How an option is described. The signature of `convert()` lists them; flags and config keys follow from it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

# The headings of --help
MAIN = "Main options"
SELECTION = "What to convert"
PREPARING = "Preparing"
STORAGE = "How it is stored"
RERUNS = "Running it again"
RESOURCES = "Resources"
MESSAGES = "Messages"


class Kind(Enum):
    """The type of an option's value, as a message about a config file names it."""

    FLAG = "true or false, without quotes"
    NUMBER = "a whole number, without quotes"
    SIZE = 'a size, such as "64MiB"'
    TEXT = "text in quotes"
    TEXTS = "text in quotes, or a list of texts"
    BY_FIELD = 'text such as "x=VALUE", a list of such texts, or a table by field'
    TABLE = 'a table, such as { region = "eu-west-1" }'


class Option(NamedTuple):
    kind: Kind
    group: str
    metavar: str | None
    help: str
    flags: Sequence[str] = ()  # unless the only one is its keyword, with dashes
    choices: Sequence[str] = ()  # for the shell's completion. Values are checked where Python's callers come by too


def flag(group: str, help: str, flags: Sequence[str] = ()) -> Option:
    return Option(Kind.FLAG, group, None, help, flags)


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """Its parameters that are annotated with an `Option`, in order, each with its flags spelled out."""
    return {
        name: option._replace(flags=option.flags or [f"--{name.replace('_', '-')}"])
        for name, annotation in function.__annotations__.items()
        for option in getattr(annotation, "__metadata__", ())
        if isinstance(option, Option)
    }
