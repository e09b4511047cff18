"""What `h5convert info` reports."""

from typing import Any

from h5convert.format.manifest import Column
from h5convert.format.names import FORMAT_VERSION
from h5convert.plan.summary import summarize
from h5convert.reader.segments import Tables
from h5convert.reader.store import Store


def describe(out: str) -> dict[str, Any]:
    store = Store(out)
    manifest = store.manifest
    info = {"out": out, "format_version": FORMAT_VERSION, "id": manifest.id, **summarize(manifest)}
    for name, column in manifest.fields.items():
        info["fields"][name] |= _sizes([column]) | {"folder": column.folder, "enum": column.enum, "attrs": column.attrs}
    for name, array in manifest.arrays.items():
        info["arrays"][name] |= _sizes(array.columns)
    store.check(list(manifest.columns()))
    data = [*manifest.fields.values(), *(column for array in manifest.arrays.values() for column in array.columns)]
    kept = {"options": manifest.options, "attrs": manifest.attrs, "stats": manifest.stats}
    return info | _sizes(data) | kept | {"source_files": Tables(store).names("sources")}


def _sizes(columns: list[Column]) -> dict[str, int]:
    files = [(column, *file) for column in columns for shard in column.shards for file in shard["files"].items()]
    return {
        "shards": sum(len(column.shards) for column in columns),
        "bytes": sum(record["rows"] * column.encoding.parts[part].row_bytes for column, part, record in files),
        "stored_bytes": sum(record["bytes"] for _, _, record in files),
    }
