"""What `inspect` found, as lines of text. The last one is the command to run."""

from collections.abc import Iterator

from h5convert.cli.render import MOST_ROWS, Data, roles, section, skipped_lines, table
from h5convert.common.words import count, format_shape, format_size, printable, some


def inspection(data: Data) -> Iterator[str]:
    yield f"{count(data['files'], 'HDF5 file')}:"
    yield from table([_tree_row(entry) for entry in data["tree"]], MOST_ROWS)
    yield from section("Differences between the files:", data["differences"])
    yield from section("Cannot be read, and left out below:", data["bad"])
    yield from section("Skipped:", skipped_lines(data), 4)
    yield from section("Warnings:", data["warnings"], 4)
    if not data["command"]:
        return
    yield from ("", f"Layout: {printable(data['layout'])}")
    yield from roles(data, 16)
    yield from section("Notes:", data["notes"])
    yield from section("Why it loads slowly:", data["diagnosis"])
    for other in data["alternatives"]:
        yield from ("", f"If it is rather {printable(other['layout'])}:")
        yield f"  {printable(_samples(other))}"
        yield f"  {other['command_line']}"
    yield from ("", "To convert it:", data["command_line"])


def _samples(reading: Data) -> str:
    shapes = [f"{name} {format_shape(field['shape'])}" for name, field in reading["fields"].items()]
    return f"{count(reading['samples'], 'sample')} of {some(shapes, 4)}"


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
