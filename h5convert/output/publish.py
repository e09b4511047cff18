"""Turns finished shards into an output: writes its manifest, its Zarr metadata and its record, and commits them all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from h5convert.common.digests import digest
from h5convert.errors import Damaged
from h5convert.format import manifest as manifests
from h5convert.format.block_checksums import side_file_of
from h5convert.format.manifest import Column, Manifest, Shard, SideArray
from h5convert.format.names import MANIFEST, RECORD, FileRecord
from h5convert.output.folder import Output
from h5convert.output.reconcile import PlannedOutput, ShardInventory
from h5convert.output.record import PublishedShard, Record, ShardMoments, WrittenFile
from h5convert.output.staging import Finished, files_of
from h5convert.output.status import Status


class Written(NamedTuple):
    """The result of writing: everything that goes into a commit."""

    planned_output: PlannedOutput
    inventory: ShardInventory
    shards: dict[str, Finished]  # every one of the planned output, by key
    moments: dict[str, ShardMoments]
    stats: dict[str, dict[str, Any]]
    warnings: list[str]


def publish(output: Output, status: Status, written: Written, record: Record) -> int:
    """Commit the output, and return the number of shards that were written anew.

    `record` says what it was made from.
    """
    incoming, shards_written = _incoming_shards(output, status, written)
    manifest = _with_shards(written)
    documents = _zarr_metadata(manifest) if manifest.format == "zarr" else {}
    manifest = replace(manifest, metadata={name: _file_record(data) for name, data in documents.items()})
    documents[MANIFEST] = manifest.dumps().encode()

    files = {name: WrittenFile(file["bytes"], file["xxh3"]) for name, file in manifest.files()}
    files[MANIFEST] = WrittenFile(len(documents[MANIFEST]), digest(documents[MANIFEST]))
    shards = {}
    for slot in written.planned_output.slots():
        receipt, names = written.shards[slot.key].receipt, slot.names
        shards[slot.key] = PublishedShard(receipt, {kind: names[kind] for kind in files_of(receipt)})
        for kind, file in receipt.get("side_files", {}).items():
            files[names[kind]] = WrittenFile(file["bytes"], file["xxh3"])
    owned = {*(status.record.files or _files_of_manifest(output.out)), *output.claimed_names()}
    if not incoming and files == status.record.files and status.intact == owned:
        documents = {}  # readers need not notice a thing
    documents[RECORD] = replace(record, files=files, shards=shards).dumps()

    staged = output.storage.map(output.staging.write, documents.values())
    incoming.update(zip(documents, staged, strict=True))
    output.commit(incoming, owned - files.keys(), owned)
    return shards_written


def _incoming_shards(output: Output, status: Status, written: Written) -> tuple[dict[str, str], int]:
    """Return the files to move into the output, by their names there, and the number of new shards."""
    incoming = {}
    shards_written = 0
    for slot in written.planned_output.slots():
        receipt, locations = written.shards[slot.key]
        differs = False
        names = slot.names
        for kind, file in files_of(receipt).items():
            name = names[kind]
            # A source that was only touched gives the same bytes again. Then the old file stays.
            if name in status.intact and status.record.files[name].checksum == file["xxh3"]:
                continue
            differs = differs or kind in receipt["files"]
            was_written_in_place = locations[kind] == output.location(name)
            if not was_written_in_place:
                incoming[name] = locations[kind]
        if differs and slot.is_data and slot.key in written.inventory.missing:
            shards_written += 1
    return incoming, shards_written


def _with_shards(written: Written) -> Manifest:
    """Return the planned manifest with its shards and statistics filled in."""

    def filled(column: Column) -> Column:
        receipts = (written.shards[key].receipt for key in written.planned_output.keys[column.folder])
        return replace(column, shards=[Shard(rows=each["rows"], files=each["files"]) for each in receipts])

    def filled_array(array: SideArray) -> SideArray:
        return SideArray(list(map(filled, array.columns)), array.shape, filled(array.spans) if array.spans else None)

    manifest = written.planned_output.manifest
    return replace(
        manifest,
        fields={name: filled(column) for name, column in manifest.fields.items()},
        arrays={name: filled_array(array) for name, array in manifest.arrays.items()},
        tables={name: filled(column) for name, column in manifest.tables.items()},
        stats=written.stats,
    )


def _file_record(data: bytes) -> FileRecord:
    return {"rows": 0, "bytes": len(data), "xxh3": digest(data)}


def _files_of_manifest(out: str) -> set[str]:
    """Return the files that an output's manifest lists. They are ours even if the record is lost."""
    try:
        return {each for name, _ in manifests.load(out).files() for each in (name, side_file_of(name))}
    except Damaged:
        return set()


def _zarr_metadata(manifest: Manifest) -> dict[str, bytes]:
    from h5convert.format.zarr_metadata import ZarrArray, documents  # zarr is slow to import

    def arrays(column: Column) -> Iterator[ZarrArray]:
        kind = column.kind
        if kind.is_one_array:
            dimension = column.per if column.per not in ("row", "lookup") else _own_dimension(column.folder)
            yield ZarrArray(
                column.folder, kind.parts["values"], column.rows, column.encoding.fixed_shape, dimension, column.attrs
            )
            return
        for number, shard in enumerate(column.shards):
            for part, spec in kind.parts.items():
                folder = column.array_folder(part, number)
                yield ZarrArray(folder, spec, shard["files"][part]["rows"], spec.shape, _own_dimension(folder), {})

    in_zarr = [column for column in manifest.columns() if column.encoding.format == "zarr"]
    return documents((array for column in in_zarr for array in arrays(column)), manifest.attrs)


def _own_dimension(folder: str) -> str:
    """Return a name for the first axis of an array that no other array shares."""
    return folder.replace("/", ".") + ":0"
