"""Results as lines of text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from h5convert.common.words import count, format_shape, format_size, printable, shell_command, some

Data = Mapping[str, Any]
_PER = {"sample": "field", "segment": "field, per segment", "root": "field, per segment"}
_MOST_ROWS = 40


def table(rows: Sequence[Sequence[str]], most: int | None = None) -> Iterator[str]:
    shown = [list(map(printable, row)) for row in rows[:most]]
    widths = [min(48, max(map(len, column))) for column in zip(*shown, strict=True)]
    for row in shown:
        yield ("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))).rstrip()
    if len(rows) > len(shown):
        yield f"  ... and {len(rows) - len(shown):,} more; --json lists them all"


def _section(title: str, lines: Sequence[str], most: int = 6) -> Iterator[str]:
    if lines:
        yield from ("", title)
        yield from table([[line] for line in lines], most)


def _role_rows(data: Data) -> list[tuple[list[str], Data]]:
    def row(name: str, entry: Data, role: str) -> tuple[list[str], Data]:
        return [name, entry["dtype"], format_shape(entry["shape"]), role], entry

    return [
        *(row(name, each, _PER[each["per"]]) for name, each in data["fields"].items()),
        *(
            row(name, each, "side array" + ", per segment" * (each["per"] == "root"))
            for name, each in data["arrays"].items()
        ),
    ]


def _counts(data: Data) -> str:
    ignored = f" ({count(data['ignored_files'], 'other file')} ignored)" if data.get("ignored_files") else ""
    return (
        f"{count(data['samples'], 'sample')} in {count(data['segments'], 'segment')} "
        f"from {count(data['sources'], 'file')}{ignored}"
    )


def _skipped(data: Data) -> list[str]:
    return [": ".join(filter(None, item.values())) for item in data["skipped"]]


def roles(data: Data, most: int = _MOST_ROWS) -> Iterator[str]:
    yield f"{_counts(data)}, {format_size(data['bytes'])}:"
    yield from table([row for row, _ in _role_rows(data)], most)


def conversion(report: Data, check: bool, dry_run: bool, seconds: float) -> Iterator[str]:
    out = report["out"]
    if dry_run:
        yield (
            f"{out}: would write {count(report['shards_to_write'], report['format'] + ' shard')} "
            f"and reuse {report['shards_reused']:,}"
        )
    elif report["up_to_date"]:
        yield f"{out} is up to date: {count(report['samples'], 'sample')} in {count(report['shards'], 'shard')}"
    elif check:
        yield f"{out} is out of date:"
        yield from table([[reason] for reason in report["reasons"]], 10)
    else:
        yield (
            f"{out}: wrote {count(report['shards_written'], report['format'] + ' shard')} "
            f"and reused {report['shards_reused']:,}, in {seconds:.1f} s"
        )


def info(data: Data) -> Iterator[str]:
    codec = f", {data['options']['codec']}" if data["options"]["codec"] else ""
    yield f"{data['out']}: {_counts(data)}"
    yield (
        f"{data['format']}{codec}: {count(data['shards'], 'shard')}, "
        f"{format_size(data['bytes'])} ({format_size(data['stored_bytes'])} on disk)"
    )
    yield from table(
        [[*row, count(each["shards"], "shard"), format_size(each["bytes"])] for row, each in _role_rows(data)]
    )
    yield f"sources: {some(data['source_files'])}"
    if data["attrs"]:
        yield f"attributes: {some(list(data['attrs']), 12)}"
    for name, stats in data["stats"].items():
        yield f"statistics of {name}:"
        yield from table([[key, _numbers(value)] for key, value in stats.items()])
    yield from _section("skipped:", _skipped(data), 10)


def _numbers(value: Any) -> str:
    if isinstance(value, list):
        return some(list(map(_numbers, value)), 8)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def verdict(data: Data) -> Iterator[str]:
    if data["ok"]:
        values = ", and every value equals its source" if data["source"] else ""
        yield f"{data['out']} is intact: {count(data['files'], 'file')} match their checksums{values}"


def inspection(data: Data) -> Iterator[str]:
    yield f"{count(data['files'], 'HDF5 file')}:"
    yield from table(list(map(_tree_row, data["tree"])), _MOST_ROWS)
    yield from _section("Differences between the files:", data["differences"])
    yield from _section("Cannot be read, and left out below:", data["bad"])
    yield from _section("Skipped:", _skipped(data), 4)
    yield from _section("Warnings:", data["warnings"], 4)
    if not data["command"]:
        return
    yield from ("", f"Layout: {data['layout']}")
    yield from roles(data, 16)
    yield from _section("Why it loads slowly:", data["diagnosis"])
    for other in data["alternatives"]:
        yield from ("", f"If it is rather {other['layout']}:", "  " + _command(other["command"]))
    yield from ("", "To convert it:", _command(data["command"]))


def _command(arguments: Iterable[str]) -> str:
    return shell_command(["h5convert", *arguments, "-o", "shards"])


def _tree_row(entry: Data) -> list[str]:
    times = f" (x{entry['count']:,})" if entry["count"] > 1 else ""
    name = "  " * entry["depth"] + entry["name"] + "/" * ("dtype" not in entry) + times
    if "dtype" not in entry:
        return [name, "", "", "", ""]
    shape = ", ".join(f"{size[0]}..{size[1]}" if isinstance(size, list) else str(size) for size in entry["shape"])
    storage = f"chunks {format_shape(entry['chunks'])}" if entry["chunks"] else entry["storage"]
    stored = entry["stored_bytes"]
    size = format_size(entry["bytes"]) + (
        f", {format_size(stored)} stored" if stored not in (None, entry["bytes"]) else ""
    )
    return [name, entry["dtype"], f"({shape})", " ".join([storage, *entry["filters"]]), size]


def bench(data: Data) -> Iterator[str]:
    yield f"{data['out']}: shuffled batches of {data['batch_size']:,}; the page cache is {data['cache']}"
    rows = [
        [
            each["loader"],
            str(each["workers"]),
            each["error"] or f"{each['samples_per_second']:,.0f}",
            "" if each["memory_bytes"] is None else format_size(each["memory_bytes"]),
            each["cache"],
        ]
        for each in data["results"]
    ]
    yield from table([["loader", "workers", "samples/s", "private memory", "cache"], *rows])
    yield from ("", data["conclusion"], "", data["loader"])
