"""An output's files: where they lie, and whether they have their sizes and checksums."""

import os
from typing import NamedTuple

from h5convert import storage
from h5convert.events import Listener
from h5convert.execute.workers import Workers
from h5convert.format.base import FileRecord, ShardFile
from h5convert.format.manifest import Column, Manifest
from h5convert.storage.checksums import digest_file

FILES_IN_A_BATCH = 16  # a worker gets several at once, since most side arrays and labels are tiny


class _Expected(NamedTuple):
    location: str
    record: FileRecord


def shard_files(location: str, column: Column, number: int) -> dict[str, ShardFile]:
    """The file of each part of one shard."""
    return {
        part: ShardFile(_below(location, column.path(part, number)), record["rows"], record["bytes"])
        for part, record in column.shards[number]["files"].items()
    }


def check_files(location: str, manifest: Manifest, workers: Workers, listener: Listener) -> list[str]:
    files = [_Expected(_below(location, name), record) for name, record in manifest.files()]
    listener.begin("checksums", sum(file.record["bytes"] for file in files), "B")
    problems = []
    for file, fault in zip(files, workers.map(_fault_of, files, FILES_IN_A_BATCH), strict=True):
        if fault:
            problems.append(f"{file.location}: {fault}")
        listener.advance(file.record["bytes"])
    return problems


def _below(location: str, name: str) -> str:
    return f"{location}/{name}" if storage.is_url(location) else os.path.join(location, name)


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
