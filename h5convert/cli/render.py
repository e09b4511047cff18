"""The pieces of text that several commands print."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from h5convert.common.words import count, format_shape, format_size, printable, shell_command

Data = Mapping[str, Any]
"""A command's result, or a part of it, as `--json` prints it."""

MOST_ROWS = 40  # about a screen
_WIDEST_COLUMN = 48  # a longer cell pushes its own row aside, and not all others


class RoleRow(NamedTuple):
    """A field or a side array."""

    cells: list[str]  # name, type, shape and role
    entry: Data


def table(rows: Sequence[Sequence[str]], most: int | None = None) -> Iterator[str]:
    """Indented lines, with the cells in columns."""
    shown = [[printable(cell) for cell in row] for row in rows[:most]]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*shown, strict=True)]
    for row in shown:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        yield ("  " + "  ".join(padded)).rstrip()
    if len(rows) > len(shown):
        yield f"  ... and {len(rows) - len(shown):,} more; --json lists them all"


def section(title: str, lines: Sequence[str], most: int = 6) -> Iterator[str]:
    """Lines below a title, or nothing if there are none."""
    if lines:
        yield from ("", title)
        yield from table([[line] for line in lines], most)


def counts(data: Data) -> str:
    text = f"{count(data['samples'], 'sample')} in {count(data['segments'], 'segment')}"
    text += f" from {count(data['sources'], 'file')}"
    if data.get("ignored_files"):
        text += f" ({count(data['ignored_files'], 'other file')} ignored)"
    return text


def role_rows(data: Data) -> list[RoleRow]:
    rows = []
    for name, field in data["fields"].items():
        role = "field" if field["per"] == "sample" else "field, per segment"
        rows.append(RoleRow([name, field["dtype"], format_shape(field["shape"]), role], field))
    for name, array in data["arrays"].items():
        role = "side array, per segment" if array["per"] == "root" else "side array"
        rows.append(RoleRow([name, array["dtype"], format_shape(array["shape"]), role], array))
    return rows


def roles(data: Data, most: int = MOST_ROWS) -> Iterator[str]:
    """What becomes a field, and what a side array."""
    yield f"{counts(data)}, {format_size(data['bytes'])}:"
    yield from table([row.cells for row in role_rows(data)], most)


def skipped_lines(data: Data) -> list[str]:
    return [": ".join(part for part in item.values() if part) for item in data["skipped"]]


def inspection(data: Data) -> Iterator[str]:
    yield f"{count(data['files'], 'HDF5 file')}:"
    yield from table(list(map(_tree_row, data["tree"])), MOST_ROWS)
    yield from section("Differences between the files:", data["differences"])
    yield from section("Cannot be read, and left out below:", data["bad"])
    yield from section("Skipped:", skipped_lines(data), 4)
    yield from section("Warnings:", data["warnings"], 4)
    if not data["command"]:
        return
    yield from ("", f"Layout: {data['layout']}")
    yield from roles(data, 16)
    yield from section("Why it loads slowly:", data["diagnosis"])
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
