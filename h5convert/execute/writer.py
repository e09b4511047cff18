"""The one writer of shards. It takes blocks of rows, be they from the sources, from a transform or from a shuffle."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

from h5convert.common.digests import digest
from h5convert.errors import Failed
from h5convert.execute import progress
from h5convert.format.block_checksums import SUFFIX
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import Block, ShardSoFar
from h5convert.format.shards import ParallelMap, ShardWriter, in_turn, shard_writer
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


class Shards(NamedTuple):
    """Consecutive shards of one column."""

    encoding: Encoding
    cuts: Sequence[int]  # the first row of each, and the end of the last
    keys: Sequence[str]
    row_bytes: float  # on average, for the progress


def write_shards(
    blocks: Iterable[Block],
    shards: Shards,
    destination: Destination,
    finished: dict[str, Finished],
    parallel_map: ParallelMap = in_turn,
    vouch: Callable[[], None] = lambda: None,
) -> Generator[int, None, None]:
    """Cut these rows into shards, and put those into `finished` by key. Yields the row reached after each block.

    `vouch` is called before a shard gets its receipt, and raises if the rows can no longer be trusted.
    """
    kind = kind_of(shards.encoding)
    coming = zip(shards.keys, pairwise(shards.cuts), strict=True)
    row = shards.cuts[0]
    writers: dict[str, ShardWriter] = {}  # of the parts of the open shard, which have temporary names
    try:
        for block in blocks:
            while len(block):
                if not writers:
                    key, (start, stop) = next(coming)
                    shard = ShardSoFar(parallel_map)
                    for part, spec in kind.parts.items():
                        path = destination.workspace.staging.temporary_path()
                        writers[part] = shard_writer(path, spec, kind.part_rows(part, stop - start), parallel_map)

                taken = min(len(block), stop - row)
                for part, values in kind.pack(block[:taken], shard):
                    writers[part].append(values)
                    del values  # so that its memory serves the next block
                block = block[taken:]
                row += taken
                shard.rows += taken

                if row == stop:
                    vouch()
                    receipt = cast(Receipt, {"rows": stop - start, "files": {}, **shard.facts})
                    finished[key] = _stage(key, receipt, writers, destination)
                    writers = {}
                progress.count(int(taken * shards.row_bytes))
            del block
            yield row
    finally:
        for writer in writers.values():
            with contextlib.suppress(OSError):
                writer.abandon()


def _stage(key: str, receipt: Receipt, writers: Mapping[str, ShardWriter], destination: Destination) -> Finished:
    """Leave a whole shard where the commit will find it."""
    workspace = destination.workspace
    receipt["files"] = {part: each.finish() for part, each in writers.items()}
    side_files = {part + SUFFIX: sums for part, writer in writers.items() if (sums := writer.summer.side_file())}
    receipt["side_files"] = {
        kind: {"rows": 0, "bytes": len(sums), "xxh3": digest(sums)} for kind, sums in side_files.items()
    }

    names = destination.in_place.get(key)
    if names is None:
        locations = {kind: workspace.staging.location(key, kind) for kind in files_of(receipt)}
    elif destination.token and workspace.exists(destination.token):
        locations = {kind: workspace.location(names[kind]) for kind in files_of(receipt)}
    else:  # a task of a dead coordinator must not write into what its successor has published
        raise Failed(f"{workspace.out}: another conversion has taken this output over.")

    for part, writer in writers.items():
        workspace.storage.move_in(writer.path, locations[part])
    for kind, sums in side_files.items():
        workspace.storage.put(locations[kind], sums)
    workspace.staging.write_receipt(key, {"shard": receipt, "in_place": names})
    return Finished(receipt, locations)
