"""The record of what an output was built from. This imports no numpy, so that a run with nothing to do is quick."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.format.names import REVISION, is_inside
from h5convert.output.staging import Receipt
from h5convert.storage.base import Stamp

ShardMoments = list[list[float]]
"""The count, sums and extremes of one shard, from which the statistics of a field are combined."""


class Fingerprint(NamedTuple):
    """The state of an input file when it was read."""

    stamp: Stamp | None  # None if it was absent, and we would have read it otherwise
    content: str | None  # its hash, if that was taken


class WrittenFile(NamedTuple):
    size: int
    checksum: str


class PublishedShard(NamedTuple):
    receipt: Receipt
    names: dict[str, str]  # of each of its files, below the output


class RecordedReading(NamedTuple):
    """How the sources were read: the selection that was given or worked out, and the files in their order."""

    selector: dict[str, Any]
    sources: list[str]
    companions: dict[str, str]
    partners: dict[str, list[str]]
    kind: str = ""  # which of the readings by structure it is, so that an update takes the same


@dataclass(frozen=True)
class Record:
    """What an output was built from, with the paths and times that the manifest leaves out.

    Losing it only costs a rebuild.
    """

    revision: int = REVISION

    # How the conversion was asked for.
    options: dict[str, Any] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)  # the sources, as they were typed
    start: str = ""  # the folder that they are relative to
    by_content: bool = False
    transform_digest: str | None = None
    depends: list[str] = field(default_factory=list)  # as they were typed
    reading: RecordedReading | None = None

    # What it read.
    out: str = ""
    base: str = ""  # the folder that the sources have in common
    sources: list[str] = field(default_factory=list)
    companions: dict[str, str] = field(default_factory=dict)
    partners: dict[str, list[str]] = field(default_factory=dict)
    dependencies: list[str] = field(default_factory=list)  # the files that `depends` named
    inputs: dict[str, Fingerprint] = field(default_factory=dict)  # the sources, and all that they lead to
    opened: list[str] = field(default_factory=list)  # the files that the transform read
    split_keys: dict[str, str] = field(default_factory=dict)  # by source: the name by which `ds.split` knows it
    to_retry: list[str] = field(default_factory=list)  # sources that were skipped for a passing cause

    # What it wrote.
    files: dict[str, WrittenFile] = field(default_factory=dict)
    shards: dict[str, PublishedShard] = field(default_factory=dict)  # by key
    moments: dict[str, ShardMoments] = field(default_factory=dict)  # the statistics of single shards
    range_results: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # what a transform made of each sample range, by key
    summary: dict[str, Any] = field(default_factory=dict)  # part of the Report
    warnings: list[str] = field(default_factory=list)  # which a run with nothing to do repeats

    def dumps(self) -> bytes:
        body = json.dumps(vars(self))
        return f'{body[:-1]}, "checksum": "{digest(body)}"}}'.encode()

    @staticmethod
    def loads(data: bytes) -> "Record | None":
        """Parse what `dumps` returned, or return None if it is damaged."""
        try:
            content = json.loads(data)
            if content.pop("checksum") == digest(json.dumps(content)) and all(map(is_inside, content["files"])):
                return msgspec.convert(content, Record)
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
            pass
        return None

    def moved(self, location: str, base: str) -> str:
        """Return where a file would be if it had moved along with the sources, whose folder is now `base`."""
        return location if base == self.base else storages.moved_along(location, self.base, base)
