"""`h5convert inspect`."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, Any

from h5convert.cli import options as shared
from h5convert.cli.console import Console
from h5convert.cli.options import argument
from h5convert.cli.render import Data, roles, section, skipped_lines, table
from h5convert.commands.options import MAIN, Kind, Option
from h5convert.common.words import count, format_shape, format_size, printable, shell_command, some
from h5convert.errors import Refused
from h5convert.model.options import selector_from_json
from h5convert.model.selector import Selector

EXAMPLES = """
h5convert inspect raw/
h5convert inspect demos.h5 --root 'data/*'    # check a selection
h5convert inspect raw/ --config-out job.toml
"""

_TREE_ROWS = 20

SHARED = (*(each.name for each in fields(Selector)), "no_decode", "jobs", "memory")


def run(
    terminal: Console,
    sources: Annotated[list[str], argument("SRC...", "HDF5 files, folders to search, quoted globs or URLs.")],
    config_out: Annotated[
        str | None, Option(Kind.TEXT, MAIN, "FILE", "Save the suggested command, for `convert --config`.")
    ] = None,
    **options: Any,
) -> int:
    """Show what is in HDF5 files, and the command to run.

    It works out what a sample is, and says why the files load slowly.
    """
    from h5convert.commands.config_out import check_replaceable, save_config
    from h5convert.commands.inspect import inspect
    from h5convert.execute.pools import start_workers

    shared.register_storage(sources, options)
    selector = selector_from_json({name: value for name, value in options.items() if value is not False})
    if config_out is not None:
        check_replaceable(config_out)
    with start_workers(shared.resources_for_reading(options)) as workers:
        found = inspect(sources, selector, workers, terminal)
    if config_out is not None and found["command"]:
        save_config(found["command"], config_out)
        terminal.note("saved the command for: " + shell_command(["h5convert", "convert", "--config", config_out]))
    terminal.result(found, inspection(found))
    if found["problem"]:
        terminal.error(found["problem"])
    return Refused.exit_code if found["problem"] and selector != Selector() else 0


def inspection(data: Data) -> Iterator[str]:
    yield f"{count(data['files'], 'HDF5 file')}:"
    yield from table([_tree_row(entry) for entry in data["tree"]], _TREE_ROWS)
    yield from section("Differences between the files:", data["differences"], 3)
    yield from section("Cannot be read, and left out below:", data["bad"], 3)
    yield from section("Skipped:", skipped_lines(data), 2)
    yield from section("Warnings:", data["warnings"], 3)
    if not data["command"]:
        return
    yield from ("", "Readings, the best first:")
    for number, reading in enumerate(data["readings"], 1):
        share = f"{reading['coverage']:.0%}" if not 0.995 <= reading["coverage"] < 1 else "over 99%"
        yield printable(
            f"  {number}. {count(reading['samples'], 'sample')}, {reading['layout']}    holds {share} of the data"
        )
        yield printable(f"     {_fields(reading)}")
        yield f"     {reading['command_line']}"
    if data["is_close"]:
        yield "The first two are close: the structure does not settle it. Choose by the shape of a sample."
    elif data["doubt"]:
        yield printable(f"Without these options `convert` refuses: {data['doubt']}.")
    yield from ("", "The first gives:")
    yield from roles(data, 8)
    yield f"On disk: about {format_size(data['disk']['npy'])} as npy, and {format_size(data['disk']['zarr'])} as Zarr."
    if linked := data["link"]["linked"]:
        saved = format_size(data["link"]["saved_bytes"])
        yield printable(f"--link leaves {some(linked, 3)} in place and saves {saved} of npy; {data['link']['speed']}.")
    yield from section("Notes:", data["notes"], 3)
    yield from section("Why it loads slowly:", data["diagnosis"], 4)
    yield from ("", "To convert it:", data["command_line"])


def _fields(reading: Data) -> str:
    fields = sorted(reading["fields"].items(), key=lambda item: -len(item[1]["shape"]))
    return some([f"{name} {field['dtype']} {format_shape(field['shape'])}" for name, field in fields], 3)


def _tree_row(entry: Data) -> list[str]:
    is_group = "dtype" not in entry
    name = "  " * entry["depth"] + entry["name"]
    if is_group:
        name += "/"
    if entry["count"] > 1:
        name += f" (x{entry['count']:,})"
    if is_group:
        return [name, "", "", "", ""]

    shape = ", ".join(f"{size[0]}..{size[1]}" if isinstance(size, list) else str(size) for size in entry["shape"])
    placement = f"chunks {format_shape(entry['chunks'])}" if entry["chunks"] else entry["storage"]
    size = format_size(entry["bytes"])
    if entry["stored_bytes"] not in (None, entry["bytes"]):
        size += f", {format_size(entry['stored_bytes'])} stored"
    return [name, entry["dtype"], f"({shape})", " ".join([placement, *entry["filters"]]), size]
