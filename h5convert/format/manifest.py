"""The contract between writer and reader, and its JSON. docs/format.md specifies it."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

import numpy as np

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.errors import Damaged
from h5convert.format.base import FileRecord, ShardFile
from h5convert.format.columns import Encoding, ImageCoding
from h5convert.format.features import format_version, refuse_if_newer
from h5convert.format.filters import Filter
from h5convert.format.formats import FORMATS, zarr_array_name
from h5convert.format.links import Link, LinkedSource, Links, Storing
from h5convert.format.names import MANIFEST, WORK, is_inside
from h5convert.storage.base import Storage
from h5convert.storage.signature import has_signature

Json = dict[str, Any]

SOURCE_INDEX = "source_index"  # the table of a shuffled output: each sample's place before the shuffle
SPLITS = "splits"  # the table with the split of each root, as its position in `Manifest.splits`
_REMEDY = "Run `h5convert convert` again to rewrite it."

Per = Literal["sample", "segment", "root", "row"]
"""What a column has one row for. A root is a match of `--root`; "row" is a row of a side array or a table."""


class Shard(TypedDict):
    rows: int
    files: dict[str, FileRecord]  # by part


@dataclass(frozen=True)
class Column:
    """Rows of one type, cut into shards."""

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

    def stored_values(self) -> int:
        """How many single values its shards hold."""
        rows = sum(shard["files"]["values"]["rows"] for shard in self.shards)
        return rows * math.prod(self.encoding.parts["values"].shape)

    def row_bytes(self) -> int:
        """The mean size of a row's values, uncompressed."""
        encoding = self.encoding
        if self.link and not encoding.image:
            return self.link.nbytes // max(1, self.rows)
        if encoding.uniform:
            values = self.rows * math.prod(encoding.fixed_shape)
        else:
            values = self.decoded_values or self.stored_values()
        return values * np.dtype(encoding.dtype).itemsize // max(1, self.rows)

    @property
    def undecoded(self) -> "Column":
        """An image column as the bytes of its files. Any other is itself."""
        return replace(self, encoding=self.encoding.undecoded, decoded_values=None) if self.encoding.image else self

    def shard_files(self, location: str, number: int) -> dict[str, ShardFile]:
        """The file of each part of one shard, in the output at this location."""
        files = {}
        for part in self.encoding.parts:
            record = self.shards[number]["files"][part]
            path = f"{location.rstrip('/')}/{self.path(part, number)}"
            files[part] = ShardFile(path, record["rows"], record["bytes"], record["xxh3"])
        return files

    def array_folder(self, part: str, number: int) -> str:
        """The Zarr array that holds this part of a shard."""
        return zarr_array_name(self.folder, part, number, self.encoding.is_one_array)

    def path(self, part: str, number: int) -> str:
        """The file that holds this part of a shard, below the output."""
        rank = len(self.encoding.parts[part].shape)
        return FORMATS[self.encoding.format].shard_name(self.folder, part, number, self.encoding.is_one_array, rank)

    def files(self) -> Iterator[tuple[str, FileRecord]]:
        for number, shard in enumerate(self.shards):
            for part in self.encoding.parts:
                yield self.path(part, number), shard["files"][part]


@dataclass(frozen=True)
class SideArray:
    """One array for all segments, or one for each root, end to end in a column for each type."""

    columns: list[Column]
    shape: list[int] | None = None  # of the one array
    spans: Column | None = None  # for each root: its column (-1 if it has none), first row, rank and shape


@dataclass(frozen=True)
class Manifest:
    """All that a reader has to know about an output."""

    format: str
    samples: int
    segments: int
    sources: int
    options: dict[str, Any]
    attrs: dict[str, Any]
    fields: dict[str, Column]
    arrays: dict[str, SideArray]
    tables: dict[str, Column]
    skipped: list[dict[str, str]]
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
        """Every file of the output but the manifest itself."""
        for column in self.columns():
            yield from column.files()
        yield from self.metadata.items()

    @property
    def features(self) -> list[str]:
        """What a reader must know beyond the plain format."""
        encodings = [column.encoding for column in self.columns()]
        needs = {
            "shuffled": SOURCE_INDEX in self.tables,
            "sparse": any(each.sparse for each in encodings),
            "images": any(each.image for each in encodings),
            "tiles": any(each.tile for each in encodings),
            "linked": any(each.linked for each in encodings),
            "splits": bool(self.splits),
        }
        return [feature for feature, is_needed in needs.items() if is_needed]

    @property
    def format_version(self) -> int:
        return format_version(self.features)

    def dumps(self) -> str:
        """The text of manifest.json. Its last key is the hash of all before it."""
        body = _compact(_manifest_to_json(self))
        return f'{body[:-1]},"id":"{digest(body)}"}}\n'


def load(out: str, storage: Storage | None = None) -> Manifest:
    """The manifest of a whole output, checked."""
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
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{location}: the manifest is damaged: {cause}. {_REMEDY}") from None


def _checked(content: Json, location: str) -> Manifest:
    refuse_if_newer(content, location)
    manifest = _manifest_from_json(content)
    for name in (*(column.folder for column in manifest.columns()), *manifest.metadata):
        if not is_inside(name):
            raise Damaged(f"{location}: {name!r} points outside the output. {_REMEDY}")
    if content.pop("id") != digest(_compact(content)):
        raise ValueError("its content does not match its id")
    return replace(manifest, stats={name: each for name, each in manifest.stats.items() if _add_up(manifest, name)})


def _add_up(manifest: Manifest, name: str) -> bool:
    """Whether a field's statistics count each value once. Release 0.1, which had no features, could miscount."""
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


def _compact(content: Json) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


# A key that is added later needs a default when it is read, and is written only where it differs from that.


def _manifest_to_json(manifest: Manifest) -> Json:
    head: Json = {"format_version": manifest.format_version}
    if manifest.features:
        head["features"] = manifest.features
    return head | {
        "format": manifest.format,
        "samples": manifest.samples,
        "segments": manifest.segments,
        "sources": manifest.sources,
        "options": manifest.options,
        "attrs": manifest.attrs,
        "fields": {name: _column_to_json(column) for name, column in manifest.fields.items()},
        "arrays": {name: _array_to_json(array) for name, array in manifest.arrays.items()},
        "tables": {name: _column_to_json(column) for name, column in manifest.tables.items()},
        "skipped": manifest.skipped,
        "stats": manifest.stats,
        "metadata": manifest.metadata,
        **_given(links=manifest.links and manifest.links._asdict(), filtered=manifest.filtered or None),
        **_given(splits=manifest.splits or None, split_keys=manifest.split_keys or None),
    }


def _manifest_from_json(content: Json) -> Manifest:
    return Manifest(
        format=content["format"],
        samples=content["samples"],
        segments=content["segments"],
        sources=content["sources"],
        options=content.get("options", {}),
        attrs=content.get("attrs", {}),
        fields={name: _column_from_json(column) for name, column in content["fields"].items()},
        arrays={name: _array_from_json(array) for name, array in content.get("arrays", {}).items()},
        tables={name: _column_from_json(column) for name, column in content["tables"].items()},
        skipped=content.get("skipped", []),
        stats=content.get("stats", {}),
        metadata=content.get("metadata", {}),
        id=content["id"],
        filtered=content.get("filtered", 0),
        splits=content.get("splits", {}),
        split_keys=content.get("split_keys", {}),
        links=_links_from_json(content["links"]) if "links" in content else None,
    )


def _links_from_json(content: Json) -> Links:
    sources = [LinkedSource(*source) for source in content["sources"]]
    return Links(content["folder"], content["place"], sources, content["copied"])


def _link_from_json(content: Json) -> Link:
    storings = [Storing(dtype, tuple(Filter(*each) for each in filters)) for dtype, filters in content["storings"]]
    for storing in storings:
        _check_plain(storing.dtype)
    return Link(storings, content["nbytes"])


def _check_plain(dtype: str) -> None:
    if np.dtype(dtype).kind not in "biufcmM":  # an object dtype would make pointers of stored bytes
        raise ValueError(f"{dtype!r} is not a plain dtype")


def _array_to_json(array: SideArray) -> Json:
    return {
        "columns": [_column_to_json(column) for column in array.columns],
        "shape": array.shape,
        "spans": _column_to_json(array.spans) if array.spans else None,
    }


def _array_from_json(content: Json) -> SideArray:
    spans = content.get("spans")
    return SideArray(
        columns=[_column_from_json(column) for column in content["columns"]],
        shape=content.get("shape"),
        spans=_column_from_json(spans) if spans else None,
    )


def _column_to_json(column: Column) -> Json:
    encoding = column.encoding
    return {
        "folder": column.folder,
        "per": column.per,
        "rows": column.rows,
        "encoding": {
            "element": encoding.element,
            "dtype": encoding.dtype,
            "shape": encoding.shape,
            "format": encoding.format,
            "codec": encoding.codec,
            "chunk_bytes": encoding.chunk_bytes,
            "shard_rows": encoding.shard_rows,
            **_given(image=encoding.image and encoding.image._asdict(), tile=encoding.tile),
        },
        "enum": column.enum,
        "attrs": column.attrs,
        "shards": column.shards,
        **_given(decoded_values=column.decoded_values, worst_psnr=column.worst_psnr),
        **_given(link=column.link and column.link._asdict()),
    }


def _given(**keys: object) -> Json:
    return {key: value for key, value in keys.items() if value is not None}


def _column_from_json(content: Json) -> Column:
    column = Column(
        folder=content["folder"],
        per=content["per"],
        rows=content["rows"],
        encoding=replace(_encoding_from_json(content["encoding"]), linked="link" in content),
        enum=content.get("enum"),
        attrs=content.get("attrs", {}),
        shards=content["shards"],
        decoded_values=content.get("decoded_values"),
        worst_psnr=content.get("worst_psnr"),
        link=_link_from_json(content["link"]) if "link" in content else None,
    )
    if any(shard["files"].keys() != column.encoding.parts.keys() for shard in column.shards):
        raise ValueError(f"a shard of {column.folder!r} lacks a part")
    if column.encoding.parts and sum(shard["rows"] for shard in column.shards) != column.rows:
        raise ValueError(f"the shards of {column.folder!r} do not add up to its rows")
    return column


def _encoding_from_json(content: Json) -> Encoding:
    image = content.get("image")
    encoding = Encoding(
        element=content["element"],
        dtype=content["dtype"],
        shape=tuple(content["shape"]),
        format=content["format"],
        codec=content.get("codec"),
        chunk_bytes=content.get("chunk_bytes", 0),
        shard_rows=content.get("shard_rows"),
        image=image and ImageCoding(image["axes"], image["bgr"], image["codec"]),
        tile=tuple(content["tile"]) if "tile" in content else None,
    )
    if encoding.format not in FORMATS:
        raise ValueError(f"{encoding.format!r} is not a format")
    _check_plain(encoding.dtype)
    return encoding
