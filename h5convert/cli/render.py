"""The pieces of text that several commands print."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from h5convert.common.words import count, format_shape, format_size, printable

Data = Mapping[str, Any]
"""A command's result, or a part of it, as `--json` prints it."""

MOST_ROWS = 40  # about a screen
_WIDEST_COLUMN = 48  # a longer cell pushes its own row aside, and not all others


class RoleRow(NamedTuple):
    """The row of a field or a side array in a table, and its entry in the result."""

    cells: list[str]  # name, type, shape and role
    entry: Data


def table(rows: Sequence[Sequence[str]], most: int | None = None, flag: str = "--json") -> Iterator[str]:
    """Yield indented lines with the cells in columns. Past `most` rows, it names the flag that shows all."""
    shown = [[printable(cell) for cell in row] for row in rows[:most]]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*shown, strict=True)]
    for row in shown:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        yield ("  " + "  ".join(padded)).rstrip()
    if len(rows) > len(shown):
        yield f"  ... and {len(rows) - len(shown):,} more; {flag} lists them all"


def section(title: str, lines: Sequence[str], most: int, flag: str = "--json") -> Iterator[str]:
    """Yield a title and some lines below it, or nothing if there are no lines."""
    if lines:
        yield title
        yield from table([[line] for line in lines], most, flag)


def counts(data: Data) -> str:
    """Describe how many samples, segments and files there are."""
    text = f"{count(data['samples'], 'sample')} in {count(data['segments'], 'segment')}"
    text += f" from {count(data['sources'], 'file')}"
    if data.get("ignored_files"):
        text += f" ({count(data['ignored_files'], 'other file')} ignored)"
    if data.get("filtered"):
        text += f" ({data['filtered']:,} more left out by --where)"
    if data.get("splits"):
        text += f" ({split_counts(data)})"
    return text


def split_counts(data: Data) -> str:
    return ", ".join(f"{samples:,} {split}" for split, samples in data["splits"].items())


def role_rows(data: Data) -> list[RoleRow]:
    rows = []
    for name, field in data["fields"].items():
        role = {"sample": "field", "lookup": "field, by lookup"}.get(field["per"], "field, per segment")
        if "image" in field:
            role += f", as {field['image']} files"
        if name in data.get("linked", ()):
            role += ", linked"
        if name in data.get("copied", ()):
            role += f", copied: {data['copied'][name]}"
        if "tile" in field:
            role += f", in tiles of {format_shape(field['tile'])}"
        rows.append(RoleRow([name, field["dtype"], format_shape(field["shape"]), role], field))
    for name, array in data["arrays"].items():
        role = "side array, per segment" if array["per"] == "root" else "side array"
        rows.append(RoleRow([name, array["dtype"], format_shape(array["shape"]), role], array))
    return rows


def roles(data: Data) -> Iterator[str]:
    """Yield the table that says what becomes a field, and what a side array."""
    yield f"{counts(data)}, {format_size(data['bytes'])}{' to copy' if data.get('linked') else ''}:"
    yield from table([row.cells for row in role_rows(data)], MOST_ROWS)


def losses(fields: Data) -> Iterator[str]:
    """Yield a line for each field that a lossy codec has stored."""
    for name, field in fields.items():
        if "worst_psnr" in field:
            yield f"{printable(name)} is lossy: its worst image has a PSNR of {field['worst_psnr']:.1f} dB"


def skipped_lines(data: Data) -> list[str]:
    return [": ".join(part for part in item.values() if part) for item in data["skipped"]]
