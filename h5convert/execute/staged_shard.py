"""Writes one shard, and leaves it where the commit will find it."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from h5convert.common.digests import digest
from h5convert.errors import Failed
from h5convert.format.arrays import shard_writer
from h5convert.format.base import ParallelMap, ShardWriter
from h5convert.format.block_checksums import SUFFIX
from h5convert.format.columns import Encoding, Packer
from h5convert.hdf5.blocks import Block
from h5convert.output.reconcile import receipt_content
from h5convert.output.staging import Finished, Receipt, files_of
from h5convert.output.workspace import Workspace


class Destination(NamedTuple):
    """Where finished shards go."""

    workspace: Workspace
    in_place: Mapping[str, dict[str, str]]  # by key, the final names of the shards that skip staging
    token: str | None  # a staged file that exists as long as this conversion is the output's writer

    def only(self, keys: list[str]) -> "Destination":
        """As much of it as a task with these shards needs."""
        return self._replace(in_place={key: self.in_place[key] for key in keys if key in self.in_place})


class OpenShard:
    """A shard that is being written, under temporary names."""

    def __init__(self, key: str, rows: int, encoding: Encoding, writers: dict[str, ShardWriter]) -> None:
        self.key = key
        self.missing = rows
        self._rows = rows
        self._packer = Packer(encoding)
        self._writers = writers

    def append(self, block: Block) -> int:
        """Takes as many rows as are missing, and returns their number."""
        block = block[: self.missing]
        for part, values in self._packer.pack(block):
            self._writers[part].append(values)
        self.missing -= len(block)
        return len(block)

    def finish(self, destination: Destination) -> Finished:
        workspace = destination.workspace
        files = {part: each.finish() for part, each in self._writers.items()}
        receipt: Receipt = {"rows": self._rows, "files": files, "side_files": {}}
        side_files = {}
        for part, writer in self._writers.items():
            if sums := writer.summer.side_file():
                side_files[part + SUFFIX] = sums
                receipt["side_files"][part + SUFFIX] = {"rows": 0, "bytes": len(sums), "xxh3": digest(sums)}

        names = destination.in_place.get(self.key)
        if names is None:
            locations = {kind: workspace.staging.location(self.key, kind) for kind in files_of(receipt)}
        elif destination.token and workspace.exists(destination.token):
            locations = {kind: workspace.location(names[kind]) for kind in files_of(receipt)}
        else:  # a task of a dead coordinator must not write into what its successor has published
            raise Failed(f"{workspace.out}: another conversion has taken this output over.")
        for part, writer in self._writers.items():
            workspace.storage.move_in(writer.path, locations[part])
        for kind, sums in side_files.items():
            workspace.storage.put(locations[kind], sums)
        workspace.staging.write_receipt(self.key, receipt_content(receipt, names))
        return Finished(receipt, locations)

    def abandon(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.abandon()


def open_shard(
    destination: Destination, key: str, rows: int, encoding: Encoding, parallel_map: ParallelMap
) -> OpenShard:
    writers = {}
    for part, spec in encoding.parts.items():
        has_a_row_for_each = encoding.dense or part == "index"
        path = destination.workspace.staging.workbench_path()
        writers[part] = shard_writer(path, spec, rows if has_a_row_for_each else None, parallel_map)
    return OpenShard(key, rows, encoding, writers)
