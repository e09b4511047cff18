"""The versioned contract between writer and reader. docs/format.md specifies it."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypedDict

from h5convert.common.digests import digest
from h5convert.errors import Damaged
from h5convert.format.base import FileRecord
from h5convert.format.columns import Encoding
from h5convert.format.names import FORMAT_VERSION, MANIFEST, WORK, is_inside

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

    def row_bytes(self) -> int:
        """The mean size of a row's values, uncompressed."""
        values = sum(shard["files"]["values"]["rows"] for shard in self.shards)
        return values * self.encoding.parts["values"].row_bytes // max(1, self.rows)

    def array_folder(self, part: str, number: int) -> str:
        """The Zarr array that holds this part of a shard."""
        return self.folder if self.encoding.dense else f"{self.folder}/{part}/{number:08d}"

    def path(self, part: str, number: int) -> str:
        if self.encoding.format == "npy":
            return f"{self.folder}/{'' if self.encoding.dense else part + '/'}{number:08d}.npy"
        trailing = "/0" * len(self.encoding.parts[part].shape)
        return f"{self.array_folder(part, number)}/c/{number if self.encoding.dense else 0}{trailing}"

    def files(self) -> Iterator[tuple[str, FileRecord]]:
        for number, shard in enumerate(self.shards):
            for part, record in shard["files"].items():
                yield self.path(part, number), record


@dataclass(frozen=True)
class SideArray:
    """One array for all segments, or one for each root, end to end in a column for each type."""

    columns: list[Column]
    shape: list[int] | None = None  # of the one array
    spans: Column | None = None  # for each root: its column (-1 if it has none), first row, rank and shape


@dataclass(frozen=True)
class Manifest:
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

    def dumps(self) -> str:
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        del content["id"]
        body = _canonical(content)
        return f'{body[:-1]},"id":"{digest(body)}"}}\n'


def load(out: str) -> Manifest:
    """The manifest of a whole output, checked."""
    path = os.path.join(out, MANIFEST)
    remedy = "Run `h5convert convert` again to rewrite it."
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise Damaged(
                f"{path}: format version {version} is newer than this h5convert reads "
                f"(up to {FORMAT_VERSION}). Upgrade h5convert."
            )
        manifest = _parse(content)
        for name in (*(column.folder for column in manifest.columns()), *manifest.metadata):
            if not is_inside(name):
                raise Damaged(f"{path}: {name!r} points outside the output. {remedy}")
        if content.pop("id") != digest(_canonical(content)):
            raise ValueError("its content does not match its id")
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{out}: {_why_absent(out)}") from None
    except OSError as error:
        raise Damaged(f"{path}: the manifest cannot be read: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Damaged(f"{path}: the manifest is damaged: {cause}. {remedy}") from None
    return manifest


def _why_absent(out: str) -> str:
    if os.path.isdir(os.path.join(out, WORK)):
        return f"{MANIFEST} is missing, so the conversion has not finished. Wait for it, or run it again."
    if os.path.isfile(out):
        return "this is a file, not an output folder. For HDF5 files, use `h5convert inspect`."
    cause = f"there is no {MANIFEST} here" if os.path.exists(out) else "no such folder"
    return f"{cause}. Give the folder that `h5convert convert SRC -o OUT` wrote."


def _canonical(content: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return asdict(value) if isinstance(value, Encoding) else vars(value)

    return json.dumps(content, separators=(",", ":"), allow_nan=False, default=plain)


def _parse(content: dict[str, Any]) -> Manifest:
    def column(raw: dict[str, Any]) -> Column:
        encoding = Encoding(**raw["encoding"] | {"shape": tuple(raw["encoding"]["shape"])})
        if encoding.parts["values"].dtype.kind not in "biufcmM":
            raise ValueError(f"{encoding.dtype!r} is not a plain dtype")
        if any(shard["files"].keys() != encoding.parts.keys() for shard in raw["shards"]):
            raise ValueError(f"a shard of {raw['folder']!r} lacks a part")
        if sum(shard["rows"] for shard in raw["shards"]) != raw["rows"]:
            raise ValueError(f"the shards of {raw['folder']!r} do not add up to its rows")
        return replace(Column(**raw), encoding=encoding)

    def array(raw: dict[str, Any]) -> SideArray:
        return SideArray(list(map(column, raw["columns"])), raw["shape"], raw["spans"] and column(raw["spans"]))

    parsed: dict[str, Any] = content | {
        "fields": {name: column(raw) for name, raw in content["fields"].items()},
        "arrays": {name: array(raw) for name, raw in content["arrays"].items()},
        "tables": {name: column(raw) for name, raw in content["tables"].items()},
    }
    del parsed["format_version"]
    return Manifest(**parsed)
