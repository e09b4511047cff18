"""`h5convert bench`."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Annotated

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    Number,
    option,
)
from h5convert.cli.render import Data, table
from h5convert.common.words import format_size
from h5convert.errors import Refused

EXAMPLES = """
h5convert bench shards
h5convert bench shards --seconds 60
h5convert bench shards --batch-size 256 --workers 0 --workers 8
"""


def bench(
    out: shared.Out,
    batch_size: Annotated[
        Number, option("--batch-size", "N", MAIN, "The samples in a batch. The default is about 8 MiB of them.")
    ] = None,
    workers: Annotated[
        list[int] | None,
        option(
            "--workers", "N", MAIN, "A number of workers to try. Repeatable. Default: 0, 2, 4 and 8, up to the CPUs."
        ),
    ] = None,
    seconds: Annotated[
        float, option("--seconds", "S", MAIN, "How long to measure, for all loaders together. Default: 15")
    ] = 15.0,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Measure loading speed here: the sources against the shards.

    It times h5py and the shards in torch's DataLoader, and the shards in ShardLoader. It ends with the line of Python
    that makes the fastest of them.
    """
    with console(json, quiet, debug) as terminal:
        if not find_spec("torch"):
            raise Refused("bench measures PyTorch's DataLoader, and torch is not installed. Install it first.")
        from h5convert.commands.bench import compare_loaders

        shared.register_storage([out], storage_options)
        measured = compare_loaders(out, batch_size, workers, seconds, terminal)
        terminal.result(measured, _lines(measured))


def _lines(measured: Data) -> Iterator[str]:
    yield f"{measured['out']}: shuffled batches of {measured['batch_size']:,}; the page cache is {measured['cache']}"
    heading = ["loader", "workers", "samples/s", "private memory", "cache"]
    yield from table([heading, *map(_row, measured["results"])])
    yield from ("", *measured.get("advice", []), measured["conclusion"], "", measured["loader"])


def _row(result: Data) -> list[str]:
    speed = result["error"] or f"{result['samples_per_second']:,.0f}"
    memory = "" if result["memory_bytes"] is None else format_size(result["memory_bytes"])
    return [result["loader"], str(result["workers"]), speed, memory, result["cache"]]
