"""An output's files: where they lie, and whether they have their sizes and checksums."""

from typing import NamedTuple

from h5convert import storage
from h5convert.errors import Damaged
from h5convert.events import Listener
from h5convert.execute.workers import Workers
from h5convert.format import block_checksums
from h5convert.format.manifest import Manifest
from h5convert.format.names import FileRecord
from h5convert.limits import LIMITS
from h5convert.output.folder import Output
from h5convert.reader.store import Store
from h5convert.storage.content import digest_file


class _Expected(NamedTuple):
    location: str
    record: FileRecord
    side_file: str  # its location
    needs_side_file: bool  # the shards of earlier releases have none


def check_files(location: str, manifest: Manifest, workers: Workers, listener: Listener) -> list[str]:
    made = Output(location).load_record()
    files = []
    for name, record in manifest.files():
        side_file = block_checksums.side_file_of(name)
        is_recorded = made is not None and side_file in made.files
        files.append(
            _Expected(storage.joined(location, name), record, storage.joined(location, side_file), is_recorded)
        )
    listener.begin("checksums", sum(file.record["bytes"] for file in files), "B")
    problems = []
    for file, fault in zip(files, workers.map(_problem_of, files, LIMITS.small_batch), strict=True):
        if fault:
            problems.append(fault)
        listener.advance(file.record["bytes"])
    return problems


def check_links(store: Store) -> list[str]:
    """The sources of a linked output that are no longer as they were."""
    problems = []
    for file in store.sources.files:
        try:
            store.sources.check([file])
        except Damaged as error:
            problems.append(str(error))
    return problems


def _problem_of(file: _Expected) -> str | None:
    if fault := _fault_of(file):
        return f"{file.location}: {fault}"
    if file.record["bytes"] <= block_checksums.BLOCK_BYTES:
        return None
    try:
        sums = block_checksums.read(storage.of(file.side_file), file.side_file)
    except OSError as error:
        return f"{file.side_file}: it cannot be read: {error.strerror or error}"
    if sums is None:
        return f"{file.side_file}: it is missing" if file.needs_side_file else None
    is_sound = block_checksums.is_sound(sums, file.record["xxh3"])
    return None if is_sound else f"{file.side_file}: it is damaged: its checksum is wrong"


def _fault_of(file: _Expected) -> str | None:
    expected_size = file.record["bytes"]
    try:
        size = storage.open_file(file.location).size()
        if size != expected_size:
            state = "truncated" if size < expected_size else "too long"
            return f"it is {state}: it has {size:,} bytes, and should have {expected_size:,}"
        if digest_file(file.location) != file.record["xxh3"]:
            return "it is damaged: its checksum is wrong"
    except FileNotFoundError:
        return "it is missing"
    except OSError as error:
        return f"it cannot be read: {error.strerror or error}"
    return None
