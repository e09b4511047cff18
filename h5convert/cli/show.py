"""`h5convert show`."""

from collections.abc import Iterator
from typing import Annotated

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    Number,
    Repeated,
    Text,
    flag,
    option,
)
from h5convert.cli.render import MOST_ROWS, Data, table
from h5convert.common.words import count, format_shape

EXAMPLES = """
h5convert show shards
h5convert show shards -n 24 --spread --png sheet.png
h5convert show shards -f image -f label
"""


def show(
    out: shared.Out,
    samples: Annotated[
        Number, option("-n --samples", "N", MAIN, "How many samples. Default: 4, or 12 with --png.")
    ] = None,
    spread: Annotated[bool, flag("--spread", MAIN, "Take them from all over OUT, and not from its start.")] = False,
    fields: Annotated[Repeated, option("-f --field", "NAME", MAIN, "Show only this field. Repeatable.")] = None,
    png: Annotated[
        Text, option("--png", "FILE", MAIN, "Also draw them on a contact sheet. Needs h5convert[plot].")
    ] = None,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Print some samples of an output, or draw them."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.show import show_samples

        shared.register_storage([out], storage_options)
        shown = show_samples(out, samples, png, terminal, fields=fields or None, spread=spread)
        terminal.result(shown, _lines(shown))


def _lines(shown: Data) -> Iterator[str]:
    yield f"{shown['out']}: {len(shown['shown']):,} of {count(shown['samples'], 'sample')}"
    for sample in shown["shown"]:
        yield ""
        yield f"sample {sample['index']:,}, from {sample['origin']}"
        rows = [[name, _type(value), value["summary"]] for name, value in sample["fields"].items()]
        yield from table(rows, MOST_ROWS)
    if shown["png"]:
        yield from ("", f"wrote {shown['png']}")


def _type(value: Data) -> str:
    return f"{value['dtype']} {format_shape(value['shape'])}" if value["shape"] else str(value["dtype"])
