"""The program: its list of commands, their help, and syntax errors.

Typer's contexts and formatters are typed `Any` here: its releases take them from click, or from a copy of their own.
"""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import h5convert
from h5convert.cli import bench, convert, info, inspect, show, verify
from h5convert.cli.console import print_json_error
from h5convert.errors import Refused

EXAMPLES = """
h5convert inspect raw/              # what is inside, and the command to run
h5convert convert raw/ -o shards    # write shards
h5convert show shards               # look at some samples
h5convert convert -h                # the usual options; --help has all
"""

_SyntaxError: Any = typer.BadParameter.__base__  # click's UsageError, which typer does not export
_WANTS_JSON = "h5convert.wants_json"
_WANTS_BRIEF_HELP = "h5convert.wants_brief_help"
_LONGEST_BESIDE_ITS_HELP = 24  # a longer option has its help on the next line


def _write_examples(examples: str, formatter: Any) -> None:
    """Write examples line for line, where the formatter would reflow them."""
    with formatter.section("Examples"):
        for line in examples.strip().splitlines():
            formatter.write(f"  {line}".rstrip() + "\n")


class Command(TyperCommand):
    """A command whose help has the options under headings, and ends with examples."""

    def format_usage(self, ctx: Any, formatter: Any) -> None:
        arguments = [param.metavar for param in self.params if param.param_type_name == "argument"]
        formatter.write_usage(ctx.command_path, " ".join([*map(str, arguments), "[OPTIONS]"]))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            record = param.get_help_record(ctx)
            if record:
                name, text = record
                title = getattr(param, "rich_help_panel", None) or "Messages"  # --help itself has no group
                groups.setdefault(title, []).append((name, text.removesuffix("  [required]")))
        for title, records in groups.items():
            with formatter.section(title):
                # Padded alike, so that the columns of all groups line up.
                padded = [(name.ljust(_LONGEST_BESIDE_ITS_HELP), text) for name, text in records]
                formatter.write_dl(padded, col_max=_LONGEST_BESIDE_ITS_HELP)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.epilog or "", formatter)


class ConvertCommand(Command):
    """`convert`, which has so many options that `-h` shows only the usual ones."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_WANTS_BRIEF_HELP] = "--help" not in args
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        if not ctx.meta.get(_WANTS_BRIEF_HELP):
            super().format_help(ctx, formatter)
            return
        self.format_usage(ctx, formatter)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(convert.BRIEF)
        with formatter.section("Options that most people need"):
            formatter.write_dl(list(convert.USUAL_OPTIONS.items()))
        _write_examples("\n".join(convert.EXAMPLES.strip().splitlines()[:3]), formatter)
        formatter.write_paragraph()
        formatter.write_text("--help shows all options. `h5convert inspect SRC` suggests the right ones.")


class Program(TyperGroup):
    """The group of all commands. With `--json`, it prints an object for a syntax error too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_WANTS_JSON] = "--json" in args
        with _syntax_error_as_json(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _syntax_error_as_json(ctx):  # the command's own arguments are parsed in here
            return super().invoke(ctx)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(EXAMPLES, formatter)


@contextlib.contextmanager
def _syntax_error_as_json(ctx: Any) -> Iterator[None]:
    try:
        yield
    except _SyntaxError as error:
        if ctx.meta.pop(_WANTS_JSON, False):
            print_json_error(error.format_message(), Refused.exit_code)
        raise


def _print_version(asked: bool) -> None:
    if asked:
        print(f"h5convert {h5convert.__version__}")
        raise typer.Exit


app = typer.Typer(
    cls=Program,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich is slow to load
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def program(version: Version = False) -> None:
    """Stream HDF5 datasets into npy or Zarr shards that load fast in PyTorch."""


# A command imports what does its work only when it runs, so that every other command starts quickly.
app.command(cls=Command, epilog=inspect.EXAMPLES)(inspect.inspect)
app.command(cls=ConvertCommand, epilog=convert.EXAMPLES)(convert.convert)
app.command(cls=Command, epilog=info.EXAMPLES)(info.info)
app.command(cls=Command, epilog=show.EXAMPLES)(show.show)
app.command(cls=Command, epilog=verify.EXAMPLES)(verify.verify)
app.command(cls=Command, epilog=bench.EXAMPLES)(bench.bench)
