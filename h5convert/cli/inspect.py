"""`h5convert inspect`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    Text,
    argument,
    option,
)
from h5convert.cli.render import Data, roles, section, skipped_lines, table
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

_TREE_ROWS = 20


def inspect(
    sources: Annotated[list[str], argument("SRC...", "HDF5 files, folders to search, quoted globs or URLs.")],
    config_out: Annotated[
        Text, option("--config-out", "FILE", MAIN, "Save the suggested command, for `convert --config`.")
    ] = None,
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

    It works out what a sample is, and says why the files load slowly.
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
        terminal.result(found, _lines(found))
        if found["problem"]:
            terminal.error(found["problem"])
    sys.exit(Refused.exit_code if found["problem"] and selector != Selector() else 0)


def _lines(data: Data) -> Iterator[str]:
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
