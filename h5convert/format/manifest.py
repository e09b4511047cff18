"""The manifest, which tells a reader all about an output, and its JSON. docs/format.md specifies it."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.errors import Damaged, Refused
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import KINDS, kind_of
from h5convert.format.kinds.base import Kind
from h5convert.format.links import Link, Links
from h5convert.format.names import FORMATS, MANIFEST, FileRecord, format_version, is_inside, zarr_array_name
from h5convert.format.shards import ShardFile
from h5convert.storage.base import Storage
from h5convert.storage.content import has_signature
from h5convert.storage.search import WORK

Json = dict[str, Any]

SOURCE_INDEX = "source_index"  # the table of a shuffled output: each sample's place before the shuffle
SPLITS = "splits"  # the table with the split of each root, as its position in `Manifest.splits`
_REMEDY = "Run `h5convert convert` again to rewrite it."


# Whatever a reader must understand is a feature, which the manifest lists. Any other key may be ignored.
FEATURES = tuple(dict.fromkeys(["shuffled", *(kind.feature for kind in KINDS if kind.feature), "splits", "lookups"]))

_IMPLIED = {"id", "linked"}  # members that follow from the others
# Keys that came after the first release. Each is written only where it differs from its default.
_LATER_KEYS = {"image", "tile", "decoded_values", "worst_psnr", "link", "links", "filtered", "splits", "split_keys"}


Per = Literal["sample", "segment", "root", "lookup", "row"]
"""What a column has one row for. A root is a match of `--root`. "lookup" is a row that samples pick by its
number, and "row" is a row of a side array or of one of our tables.
"""


def lookup_table(folder: str) -> str:
    """Return the name of the table with each sample's row, for the lookup column in this folder."""
    return f"lookups/{folder}"


class Shard(TypedDict):
    """The manifest's entry for one shard: its number of rows, and the file of each part."""

    rows: int
    files: dict[str, FileRecord]  # by part


@dataclass(frozen=True)
class Column:
    """Rows of one type, cut into shards: a field, a side array or one of the output's own tables."""

    folder: str
    per: Per
    rows: int
    encoding: Encoding
    enum: dict[str, int] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    shards: list[Shard] = field(default_factory=list)
    decoded_values: int | None = None  # of all its images
    worst_psnr: float | None = None  # in dB, of images that we encoded with a loss
    link: Link | None = None

    def __post_init__(self) -> None:
        if self.link and not self.encoding.linked:  # the JSON says so only once
            object.__setattr__(self, "encoding", replace(self.encoding, linked=True))

    @property
    def kind(self) -> Kind:
        return kind_of(self.encoding)

    @property
    def undecoded(self) -> "Column":
        """This column with its images as the bytes of their files."""
        encoding = self.kind.undecoded
        return self if encoding == self.encoding else replace(self, encoding=encoding, decoded_values=None)

    def stored_values(self) -> int:
        """Return how many single values its shards hold."""
        rows = sum(shard["files"]["values"]["rows"] for shard in self.shards)
        return rows * math.prod(self.kind.parts["values"].shape)

    def row_bytes(self) -> int:
        """Return the mean size of a row's values, uncompressed. Of a sparse row, only the stored ones count."""
        encoding = self.encoding
        if self.link and self.decoded_values is None:
            return self.link.nbytes // max(1, self.rows)
        if encoding.uniform:
            values = self.rows * math.prod(encoding.fixed_shape)
        else:
            values = self.decoded_values or self.stored_values()
        return values * self.kind.dtype.itemsize // max(1, self.rows)

    def stored_row_bytes(self) -> int:
        """Return the mean size of a row in all its parts, uncompressed. That includes the indices of a sparse row."""
        if self.link:
            return self.link.nbytes // max(1, self.rows)
        parts = self.kind.parts.items()
        total = sum(shard["files"][part]["rows"] * spec.row_bytes for shard in self.shards for part, spec in parts)
        return total // max(1, self.rows)

    def sample_bytes(self) -> int:
        """Return about how much memory a row takes once it has been read."""
        shape = self.kind.field.stacked_shape
        return self.row_bytes() if shape is None else math.prod(shape) * self.kind.dtype.itemsize

    def shard_files(self, location: str, number: int) -> dict[str, ShardFile]:
        """Return the file of each part of one shard, in the output at this location."""
        files = {}
        for part in self.kind.parts:
            record = self.shards[number]["files"][part]
            path = f"{location.rstrip('/')}/{self.path(part, number)}"
            files[part] = ShardFile(path, record["rows"], record["bytes"], record["xxh3"])
        return files

    def array_folder(self, part: str, number: int) -> str:
        """Return the name of the Zarr array that holds a part of a shard."""
        return zarr_array_name(self.folder, part, number, self.kind.is_one_array)

    def path(self, part: str, number: int) -> str:
        """Return the name of the file that holds a part of a shard, below the output."""
        kind = self.kind
        rank = len(kind.parts[part].shape)
        return FORMATS[self.encoding.format].shard_name(self.folder, part, number, kind.is_one_array, rank)

    def files(self) -> Iterator[tuple[str, FileRecord]]:
        """Yield the name and the record of each of its files."""
        for number, shard in enumerate(self.shards):
            for part in self.kind.parts:
                yield self.path(part, number), shard["files"][part]


@dataclass(frozen=True)
class SideArray:
    """An array that is not cut into samples. Either all segments share one, or each root has its own.

    Those of the roots lie end to end, in one column for each type.
    """

    columns: list[Column]
    shape: list[int] | None = None  # of the one array
    spans: Column | None = None  # for each root: its column (-1 if it has none), first row, rank and shape


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that a reader has to know about an output."""

    format: str
    samples: int
    segments: int
    sources: int
    options: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Column]
    arrays: dict[str, SideArray] = field(default_factory=dict)
    tables: dict[str, Column]
    skipped: list[dict[str, str]] = field(default_factory=list)
    stats: dict[str, dict[str, Any]] = field(default_factory=dict)
    metadata: dict[str, FileRecord] = field(default_factory=dict)  # the zarr.json files
    id: str = ""
    links: Links | None = None
    filtered: int = 0  # the segments that --where has left out
    splits: dict[str, int] = field(default_factory=dict)  # the samples in each, if the sources' names give several
    split_keys: dict[str, str] = field(default_factory=dict)  # by source, where an update has kept an earlier key

    def columns(self) -> Iterator[Column]:
        yield from self.fields.values()
        for array in self.arrays.values():
            yield from array.columns
            if array.spans:
                yield array.spans
        yield from self.tables.values()

    def files(self) -> Iterator[tuple[str, FileRecord]]:
        """Yield the name and the record of every file of the output, except the manifest itself."""
        for column in self.columns():
            yield from column.files()
        yield from self.metadata.items()

    @property
    def features(self) -> list[str]:
        """What a reader must know beyond the plain format."""
        needed = {feature for column in self.columns() for feature in column.kind.features}
        needed |= {"shuffled"} if SOURCE_INDEX in self.tables else set()
        needed |= {"splits"} if self.splits else set()
        needed |= {"lookups" for column in self.fields.values() if column.per == "lookup"}
        return [feature for feature in FEATURES if feature in needed]

    @property
    def format_version(self) -> int:
        return format_version(self.features)

    def dumps(self) -> str:
        """Return the text of manifest.json. Its last key is the hash of all that comes before."""
        head = {"format_version": self.format_version} | ({"features": self.features} if self.features else {})
        body = _compact(head | _members(self))
        return f'{body[:-1]},"id":"{digest(body)}"}}\n'


def load(out: str, storage: Storage | None = None) -> Manifest:
    """Read and check the manifest of an output. Raises Damaged if it is absent or corrupt."""
    storage = storage or storages.of(out)
    location = os.path.join(out, MANIFEST)
    try:
        text = storage.read(location)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{out}: {_why_absent(out, storage)}") from None
    except OSError as error:
        raise Damaged(f"{location}: the manifest cannot be read: {error.strerror or error}.") from None
    try:
        return _checked(json.loads(text), location)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{location}: the manifest is damaged: {cause}. {_REMEDY}") from None


def _checked(content: Json, location: str) -> Manifest:
    refuse_if_newer(content, location)
    manifest = msgspec.convert(content, Manifest)
    for column in manifest.columns():
        _check_column(column)
    if any(each.per == "lookup" and lookup_table(each.folder) not in manifest.tables for each in manifest.columns()):
        raise ValueError("a lookup has no table of rows")
    for name in (*(column.folder for column in manifest.columns()), *manifest.metadata):
        if not is_inside(name):
            raise Damaged(f"{location}: {name!r} points outside the output. {_REMEDY}")
    if content.pop("id") != digest(_compact(content)):
        raise ValueError("its content does not match its id")
    return replace(manifest, stats={name: each for name, each in manifest.stats.items() if _add_up(manifest, name)})


def refuse_if_newer(content: Mapping[str, Any], location: str) -> None:
    """Raise if the JSON of a manifest needs a format version or a feature that this release does not know."""
    features = content.get("features", [])
    unknown = [name for name in features if name not in FEATURES]
    if unknown:
        names = " and ".join(map(repr, unknown))
        raise Refused(f"{location}: a newer h5convert wrote this output, which needs {names}. Upgrade h5convert.")
    version = content["format_version"]
    if version > format_version(features):
        raise Damaged(
            f"{location}: a newer h5convert wrote this output: its format version {version} is newer than this one "
            "reads. Upgrade h5convert."
        )


def _check_column(column: Column) -> None:
    if column.encoding.format not in FORMATS:
        raise ValueError(f"{column.encoding.format!r} is not a format")
    for dtype in (column.encoding.dtype, *(storing.dtype for storing in (column.link.storings if column.link else ()))):
        if np.dtype(dtype).kind not in "biufcmM":  # an object dtype would make pointers of stored bytes
            raise ValueError(f"{dtype!r} is not a plain dtype")
    parts = column.kind.parts
    if any(shard["files"].keys() != parts.keys() for shard in column.shards):
        raise ValueError(f"a shard of {column.folder!r} lacks a part")
    if parts and sum(shard["rows"] for shard in column.shards) != column.rows:
        raise ValueError(f"the shards of {column.folder!r} do not add up to its rows")


def _add_up(manifest: Manifest, name: str) -> bool:
    """Return whether a field's stored statistics count each of its values once. Release 0.1 could miscount."""
    stats = manifest.stats[name]
    counted = np.sum(stats["count"]) + np.sum(stats["nan_count"])
    return bool(manifest.features or counted == manifest.fields[name].stored_values())


def _why_absent(out: str, storage: Storage) -> str:
    if storage.is_folder(os.path.join(out, WORK)):
        return f"{MANIFEST} is missing, so the conversion has not finished. Wait for it, or run it again."
    if storage.is_folder(out):
        cause = f"there is no {MANIFEST} here"
    elif storage.stamp(out):
        if has_signature(storage.open(out)):
            return "this is HDF5. Convert it first, with `h5convert convert SRC -o OUT`, and open that folder."
        cause = "this is a file, not an output folder"
    else:
        cause = "no such folder"
    return f"{cause}. Give the folder that `h5convert convert SRC -o OUT` wrote."


# A key that is added later needs a default when it is read, and is written only where it differs from that.


def _compact(content: Json) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False, default=_members)


def _members(value: Any) -> Json:
    """Return one of the manifest's dataclasses as a JSON object."""
    members = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.name not in _IMPLIED}
    unused = {key for key in _LATER_KEYS & members.keys() if members[key] == getattr(type(value), key, {})}
    return {key: member for key, member in members.items() if key not in unused}
