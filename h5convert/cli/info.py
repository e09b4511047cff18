"""`h5convert info`."""

from collections.abc import Iterator
from typing import Any

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.render import Data, counts, losses, role_rows, section, skipped_lines, table
from h5convert.common.words import count, format_size, some

EXAMPLES = """
h5convert info shards
h5convert info s3://bucket/shards --json
"""


def info(
    out: shared.Out,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Describe an output: fields, sizes, sources and statistics."""
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.info import describe

        shared.register_storage([out], storage_options)
        described = describe(out)
        terminal.result(described, _lines(described))


def _lines(info: Data) -> Iterator[str]:
    yield f"{info['out']}: {counts(info)}"
    options = info["options"]
    stored_as = f"{info['format']}, {options['codec']}" if options["codec"] else info["format"]
    sizes = f"{format_size(info['bytes'])} ({format_size(info['stored_bytes'])} on disk)"
    yield f"{stored_as}: {count(info['shards'], 'shard')}, {sizes}"
    rows = [
        [*row.cells, count(row.entry["shards"], "shard"), format_size(row.entry["bytes"])] for row in role_rows(info)
    ]
    yield from table(rows)
    yield from losses(info["fields"])
    yield f"sources: {some(info['source_files'])}"
    if info["depends_on"]:
        yield f"linked, so it depends on {count(len(info['depends_on']), 'file')}: {some(info['depends_on'], 3)}"
    if options.get("transform"):
        yield f"transformed by {options['transform']}"
    if options.get("shuffle"):
        yield f"shuffled with the seed {options.get('seed', 0)}"
    if info["attrs"]:
        yield f"attributes: {some(list(info['attrs']), 12)}"
    for name, stats in info["stats"].items():
        yield f"statistics of {name}:"
        yield from table([[key, _numbers(value)] for key, value in stats.items()])
    if skipped := skipped_lines(info):
        yield from ("", *section("skipped:", skipped, 10))


def _numbers(value: Any) -> str:
    if isinstance(value, list):
        return some([_numbers(number) for number in value], 8)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
