"""Writes commands.md from the help of the commands, and python.md from the docstrings: `python docs/reference.py`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import h5convert
from h5convert.cli.app import app

GENERATED = "<!-- Written by reference.py from {}. Change those, and run `make docs`. -->"
COMMANDS_INTRO = """\
This page is what `h5convert COMMAND --help` prints. [Selecting data](reference/selecting.md) explains how fields and
globs are written, and [Scripting](reference/scripting.md) has the exit codes."""
PYTHON_INTRO = """\
Import everything from `h5convert`. Only tensors need torch. [Loading](reference/loading.md) has the rules behind the
datasets and loaders."""

# Each public name, with the members of it that are documented.
SECTIONS = {
    "Datasets": {
        "ShardDataset": "take column lengths compute_stats select split join fields enums stats splits arrays attrs "
        "field_attrs segments",
        "Windows": "take",
        "Patches": "",
        "Concat": "",
        "open_hdf5": "",
    },
    "Loaders": {
        "ShardLoader": "stats set_epoch state_dict load_state_dict close",
        "ShardSampler": "set_epoch",
        "pad_collate": "",
    },
    "Orders": dict.fromkeys(["Balanced", "Weighted", "Bucketed", "Grouped", "Foreground"], ""),
    "Converting": {"convert": "", "Report": "", "Listener": "begin advance planned note warn"},
    "Errors": {"H5ConvertError": "", "H5ConvertWarning": ""},
}


def commands_page() -> Iterator[str]:
    yield from ("# Commands", GENERATED.format("the help texts in h5convert/cli"), COMMANDS_INTRO)
    program: Any = typer.main.get_command(app)
    described: dict[tuple[str, str], str] = {}  # the command under which each option stands
    for name in ("convert", "inspect", *sorted(program.commands.keys() - {"convert", "inspect"})):
        command = program.commands[name]
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        yield from (f"## {name}", f"`h5convert {name} {' '.join(arguments)} [OPTIONS]`", command.help)
        yield f"```text\n{command.epilog.strip()}\n```"
        groups: dict[str, list[str]] = {}
        shared = []
        for each in command.params:
            spellings = each.metavar if each.param_type_name == "argument" else ", ".join(each.opts)
            if described.setdefault((spellings, each.help), name) == "convert" != name:
                shared.append(f"`{max(each.opts, key=len)}`")
                continue
            value = f" {each.metavar}" if each.metavar and each.param_type_name == "option" else ""
            heading = each.rich_help_panel if name == "convert" else "Arguments and options"
            groups.setdefault(heading, []).append(_row(spellings + value, _as_markdown(each.help)))
        for heading, rows in groups.items():
            yield "\n".join([f"| {heading} | |", "|---|---|", *rows])
        if shared:
            yield f"It also takes these options of [`convert`](#convert): {', '.join(shared)}."


def _as_markdown(help: str) -> str:
    """Put code spans around the options and the syntax in a help text, which Markdown would otherwise mangle."""
    code = r"`[^`]*`|'[^' ][^']*'(?!\w)|(?<![\w'])--?[a-z][a-z-]*|[^\s,]*(?:[\[@=]|:\w)\S*(?<![.,;])"
    return re.sub(code, lambda found: f"`{found[0].strip('`')}`", help)


def _row(name: str, text: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", text)) + " |"


def python_page() -> Iterator[str]:
    yield from ("# Python", GENERATED.format("the docstrings"), PYTHON_INTRO)
    for section, names in SECTIONS.items():
        yield f"## {section}"
        for name, members in names.items():
            owner = getattr(h5convert, name)
            yield f"### {name}"
            yield from _described(name, owner)
            for member in members.split():
                yield f"#### {name}.{member}"
                yield from _described(member, getattr(owner, member))


def _described(name: str, thing: Any) -> Iterator[str]:
    if callable(thing) and name not in ("Report", "Listener", *SECTIONS["Errors"]):
        parameters = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        yield "```text\n" + textwrap.fill(f"{name}{bare}", 100, subsequent_indent="    ") + "\n```"
    text, *sections = re.split(r"(?m)^(Args|Attributes|Returns|Raises|Example):\n", str(inspect.getdoc(thing)))
    yield text.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title in ("Args", "Attributes"):
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
            yield "\n".join(
                [f"| {title.replace('Args', 'Arguments')} | |", "|---|---|", *(_row(*each) for each in entries)]
            )
        elif title == "Example" and not body.startswith("`"):
            yield f"```py\n{body}\n```"
        else:
            yield f"**{title}:** {body}"


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    folder = Path(__file__).parent
    parts = {"commands.md": commands_page(), "python.md": python_page()}
    return {folder / name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
