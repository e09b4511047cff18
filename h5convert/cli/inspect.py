"""`h5convert inspect`."""

import os
import sys
from collections.abc import Iterator
from typing import Annotated

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    Text,
    argument,
    flag,
    option,
)
from h5convert.cli.render import Data, role_rows, section, skipped_lines, split_counts, table
from h5convert.commands.config import check_replaceable, save_config
from h5convert.common.words import count, format_shape, format_size, printable, shell_command, some
from h5convert.errors import Refused
from h5convert.model.options import selector_from_json
from h5convert.model.selector import Selector

EXAMPLES = """
h5convert inspect raw/
h5convert inspect demos.h5 --root 'data/*'    # check a selection
h5convert inspect raw/ --config-out job.toml
"""

_SCREEN = os.terminal_size((100, 36))  # a fixed one, so that a terminal and a log show the same
_NOTABLE_SAVING = 0.1
_LIST_LENGTHS = range(24, 1, -1)


def inspect(
    sources: Annotated[list[str], argument("SRC...", "HDF5 files, folders to search, quoted globs or URLs.")],
    config_out: Annotated[
        Text, option("--config-out", "FILE", MAIN, "Save the suggested command, for `convert --config`.")
    ] = None,
    show_all: Annotated[
        bool, flag("-a --all", MAIN, "Show every dataset and reading, and not just a screenful.")
    ] = False,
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
    jobs: shared.JobCount = None,
    memory: shared.Memory = None,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Show what is in HDF5 files, and the command to run.

    It lists the readings of the files, which are the ways to cut them into samples, and says why they load slowly. It
    ends with the command for the best reading.
    """
    options = shared.given(locals())
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.inspect import inspect_sources
        from h5convert.execute.pools import start_workers

        shared.register_storage(sources, storage_options)
        selector = selector_from_json(options)
        if config_out is not None:
            check_replaceable(config_out)
        with start_workers(shared.resources_for_reading(jobs, memory)) as workers:
            found = inspect_sources(sources, selector, workers, terminal)
        if config_out is not None and found["command"]:
            save_config(found["command"], config_out)
            terminal.note("saved the command for: " + shell_command(["h5convert", "convert", "--config", config_out]))
        terminal.result(found, _lines(found, sys.maxsize) if show_all else _screenful(found))
        if found["problem"]:
            terminal.error(found["problem"])
    sys.exit(Refused.exit_code if found["problem"] and selector != Selector() else 0)


def _screenful(data: Data) -> Iterator[str]:
    """Yield the report with the longest lists that fit a screen."""
    for most in _LIST_LENGTHS:
        lines = list(_lines(data, most))
        if sum(-(-len(line) // _SCREEN.columns) or 1 for line in lines) <= _SCREEN.lines:
            break
    yield from lines


def _lines(data: Data, most: int) -> Iterator[str]:
    """Yield the report, with at most so many datasets and fields. Its other lists are far shorter."""
    few = max(1, most // 6)
    yield f"{count(data['files'], 'HDF5 file')}:"
    yield from table([_tree_row(entry) for entry in data["tree"]], most, "--all")
    yield from section("Differences between the files:", data["differences"], few, "--all")
    yield from section("Cannot be read, and left out below:", data["bad"], few, "--all")
    yield from section("Skipped:", skipped_lines(data), few, "--all")
    yield from section("Warnings:", data["warnings"], few, "--all")
    if not data["command"]:
        return
    yield from section("Why it loads slowly:", data["diagnosis"], few, "--all")
    best, *others = data["readings"]
    yield from ("", printable(f"The best reading: {_summary(best)}"))
    yield from table([row.cells for row in role_rows(data)], most, "--all")
    if data.get("splits"):
        yield f"  Splits: {split_counts(data)}."
    if data.get("filtered"):
        yield f"  --where leaves out {count(data['filtered'], 'segment')}."
    as_npy, as_zarr = format_size(data["disk"]["npy"]), format_size(data["disk"]["zarr"])
    yield f"  On disk: about {as_npy} as npy, and {as_zarr} as Zarr."
    linked = data["link"]["linked"]
    if linked and data["link"]["saved_bytes"] >= _NOTABLE_SAVING * data["disk"]["npy"]:
        saved = format_size(data["link"]["saved_bytes"])
        yield printable(
            f"  --link leaves {some(linked, min(most, 3))} in place and saves {saved}; {data['link']['speed']}."
        )
    yield from table([[note] for note in data["notes"]], few, "--all")
    if others:
        hidden = f" ({few} of {len(others)}; --all lists them all)" if len(others) > few else ""
        yield from ("", f"Other readings{hidden}:")
    for reading in others[:few]:
        yield printable(f"  {_summary(reading)}: {_fields(reading, min(most, 3))}")
        is_shown = len(reading["command_line"]) <= (1 + few) * _SCREEN.columns or data["is_close"]
        yield f"    {reading['command_line']}" if is_shown else "    Its command is long; --all shows it."
    yield ""
    if data["is_close"]:
        yield "The first two readings fit about equally well. Choose by the shape of a sample."
    elif data["doubt"]:
        yield printable(f"Plain `convert` refuses, so the command has options: {data['doubt']}.")
    yield from ("To convert it:", data["command_line"])


def _summary(reading: Data) -> str:
    share = "" if reading["coverage"] >= 0.95 else f" (they hold {reading['coverage']:.0%} of the bytes)"
    layout = reading["layout"] if reading["layout"].startswith("one ") else f"read as {reading['layout']}"
    return f"{count(reading['samples'], 'sample')}, {layout}{share}"


def _fields(reading: Data, most: int) -> str:
    fields = sorted(reading["fields"].items(), key=lambda item: -len(item[1]["shape"]))
    return some([f"{name} {field['dtype']} {format_shape(field['shape'])}" for name, field in fields], most)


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
