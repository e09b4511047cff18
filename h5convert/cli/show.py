"""`h5convert show`."""

from collections.abc import Iterator
from typing import Annotated, Any

from h5convert.cli import options as shared
from h5convert.cli.console import Console
from h5convert.cli.render import MOST_ROWS, Data, table
from h5convert.commands.options import MAIN, Kind, Option, flag
from h5convert.common.words import count, format_shape

EXAMPLES = """
h5convert show shards
h5convert show shards -n 24 --spread --png sheet.png
h5convert show shards -f image -f label
"""

SHARED = ()


def run(
    terminal: Console,
    out: shared.Out,
    samples: Annotated[
        int | None,
        Option(Kind.NUMBER, MAIN, "N", "How many samples. Default: 4, or 12 with --png.", ["-n", "--samples"]),
    ] = None,
    spread: Annotated[bool, flag(MAIN, "Take them from all over OUT, and not from its start.")] = False,
    fields: Annotated[
        list[str] | None, Option(Kind.TEXTS, MAIN, "NAME", "Show only this field. Repeatable.", ["-f", "--field"])
    ] = None,
    png: Annotated[
        str | None, Option(Kind.TEXT, MAIN, "FILE", "Also draw them on a contact sheet. Needs h5convert[plot].")
    ] = None,
    **options: Any,
) -> None:
    """Print some samples of an output, or draw them."""
    from h5convert.commands.show import show

    shared.register_storage([out], options)
    shown = show(out, samples, png, terminal, fields=fields or None, spread=spread)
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
