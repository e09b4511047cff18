"""What `h5convert info` reports."""

from collections.abc import Sequence
from typing import Any

from h5convert import storage
from h5convert.format.manifest import Column
from h5convert.plan.summary import summarize
from h5convert.reader.segments import SegmentTables
from h5convert.reader.store import Store


def describe(out: str) -> dict[str, Any]:
    """Describe an output, as `info --json` prints it. A missing or truncated shard is an error."""
    store = Store(storage.location_of(out), cache=False)
    out = storage.without_secrets(out)
    manifest = store.manifest
    store.check([column for column in manifest.columns() if not column.link])  # it should name sources that are lost

    summary = summarize(manifest)
    data_columns = []
    for name, column in manifest.fields.items():
        summary["fields"][name].update(_sizes([column]), folder=column.folder, enum=column.enum, attrs=column.attrs)
        data_columns.append(column)
    for name, array in manifest.arrays.items():
        summary["arrays"][name].update(_sizes(array.columns))
        data_columns += array.columns
    return {
        "out": out,
        "format_version": manifest.format_version,
        "features": manifest.features,
        "id": manifest.id,
        **summary,
        **_sizes(data_columns),
        "options": manifest.options,
        "attrs": manifest.attrs,
        "stats": manifest.stats,
        "source_files": SegmentTables(store).names("sources"),
        "depends_on": [file.path for file in store.sources.files] if manifest.links else [],
    }


def _sizes(columns: Sequence[Column]) -> dict[str, int]:
    sizes = {"shards": 0, "bytes": 0, "stored_bytes": 0}
    for column in columns:
        sizes["shards"] += len(column.shards)
        for shard in column.shards:
            for part, record in shard["files"].items():
                sizes["bytes"] += record["rows"] * column.kind.parts[part].row_bytes
                sizes["stored_bytes"] += record["bytes"]
    return sizes
