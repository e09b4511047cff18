"""The checked options of a conversion: those that decide its output, and the resources that it may use."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from h5convert.common.words import parse_size
from h5convert.errors import InvalidArgument
from h5convert.format.codecs import CODECS, IMAGE_CODECS, UNCOMPRESSED
from h5convert.format.names import FORMATS
from h5convert.model.selector import Selector, Several, decoding_of, one_of, several
from h5convert.model.syntax import escape, escape_file, parse_for_field, parse_stats, public_name
from h5convert.model.transform import Transform

if TYPE_CHECKING:
    from concurrent.futures import Executor

SHARD_SIZE = 64 << 20
CHUNK_SIZE = 16 << 10
DEFAULT_CODEC = "zstd:1"
SHUFFLING_CODEC = "blosc-lz4:5"  # on scans and sparse counts it is as small as zstd, and decodes in half the time
SPARSE_CHUNK_SIZE = 8 << 10  # about one cell. docs/benchmarks.md has the measurement
MEMORY = 1 << 30


# Every manifest lists these. Any other option is listed only where it is used, so that its absence changes no byte.
_ALWAYS_LISTED = (
    *("fields", "keep", "exclude", "root", "sample", "segments", "axis", "ragged"),
    *("format", "codec", "shard_size", "chunk_size", "stats", "skip_bad"),
)


@dataclass(frozen=True)
class Options:
    """The options that, together with the sources, decide every byte of an output. Each has one canonical spelling."""

    selector: Selector
    format: str = "npy"
    codec: str | None = None
    shard_size: int = SHARD_SIZE
    chunk_size: int = CHUNK_SIZE
    stats: tuple[str, ...] = ()
    skip_bad: bool = False
    transform: str | None = None  # the function's name, as a label. It is never looked up
    shuffle: bool = False
    seed: int = 0
    link: bool = False
    field_codecs: tuple[str, ...] = ()  # each FIELD=CODEC
    chunk_shape: tuple[str, ...] = ()  # each FIELD=N,N,...
    insists_on: tuple[
        str, ...
    ] = ()  # options that were given their usual value, which then holds for sparse fields too

    @cached_property
    def codecs(self) -> dict[str, str]:
        """The codec of each field that has its own."""
        return {str(name): codec for name, codec in map(parse_for_field, self.field_codecs)}

    @cached_property
    def tiles(self) -> dict[str, tuple[int, ...]]:
        """The lengths that `--chunk-shape` gives for each field."""
        by_field = map(parse_for_field, self.chunk_shape)
        return {str(name): tuple(map(int, lengths.split(","))) for name, lengths in by_field}

    @property
    def compresses(self) -> bool:
        return bool({self.codec, *self.codecs.values()} - {None, UNCOMPRESSED})

    @property
    def prepares(self) -> bool:
        """Whether samples pass through a transform or a shuffle before they are stored."""
        return self.shuffle or self.transform is not None

    def to_json(self) -> dict[str, Any]:
        """Return the options as one flat dict, with the keywords of `convert()`."""
        nested = asdict(self)
        flat = nested.pop("selector") | nested
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in flat.items()
            if name in _ALWAYS_LISTED or value or (name == "decode" and value is False)
        }

    def to_public_json(self) -> dict[str, Any]:
        """Return the same dict for the manifest, which holds no absolute path: `-f /data/y.h5::y` becomes `y.h5::y`."""
        text = json.dumps(self.to_json())
        for file in filter(os.path.isabs, self.selector.other_files):
            for spelling in (escape_file(file), file):
                text = text.replace(json.dumps(f"{spelling}::")[1:-1], json.dumps(f"{public_name(file)}::")[1:-1])
        return dict(json.loads(text))

    @staticmethod
    def from_json(flat: dict[str, Any]) -> "Options":
        return Options(
            selector=selector_from_json(flat),
            format=flat["format"],
            codec=flat["codec"],
            shard_size=flat["shard_size"],
            chunk_size=flat["chunk_size"],
            stats=tuple(flat["stats"]),
            skip_bad=flat["skip_bad"],
            transform=flat.get("transform"),
            shuffle=flat.get("shuffle", False),
            seed=flat.get("seed", 0),
            link=flat.get("link", False),
            field_codecs=tuple(flat.get("field_codecs", ())),
            chunk_shape=tuple(flat.get("chunk_shape", ())),
            insists_on=tuple(flat.get("insists_on", ())),
        )


def selector_from_json(flat: dict[str, Any]) -> Selector:
    """Return the selection options among these keywords."""
    given = {name: flat[name] for name in asdict(Selector()) if flat.get(name) is not None}
    return Selector(**given | {"decode": decoding_of(flat)})


def parse_options(keywords: dict[str, Any], out: str, transform: str | None) -> Options:
    """Check the keywords of `convert()`, and return its options. A keyword that is absent or None has its default."""
    format = keywords.get("format") or ("zarr" if out.lower().endswith(".zarr") else "npy")
    one_of("--format", format, *FORMATS)
    shard_size = _size(keywords.get("shard_size"), SHARD_SIZE, "--shard-size")
    chunk_size = _size(keywords.get("chunk_size"), CHUNK_SIZE, "--chunk-size")
    codecs = {name: _parse_codec(text, name) for name, text in by_field(keywords.get("codec"), "--codec").items()}
    tiles = {
        name: _parse_tile(text, name) for name, text in by_field(keywords.get("chunk_shape"), "--chunk-shape").items()
    }
    compresses = FORMATS[format].compresses
    if not compresses and any(codec.partition(":")[0] in CODECS for codec in codecs.values()):
        raise InvalidArgument("--codec is for Zarr: npy shards are not compressed. Add --format zarr.")
    if not compresses and tiles:
        raise InvalidArgument("--chunk-shape is for Zarr. Add --format zarr; or leave it out, as npy needs no tiles.")
    codec = codecs.pop(None, None)
    if codec is None:
        codecs = dict.fromkeys(tiles, SHUFFLING_CODEC) | codecs
    is_usual = {
        "chunk_size": bool(keywords.get("chunk_size")) and chunk_size == CHUNK_SIZE,
        "codec": codec == DEFAULT_CODEC,
    }
    shuffle = bool(keywords.get("shuffle"))
    return Options(
        selector=selector_from_json(keywords),
        format=format,
        codec=codec or DEFAULT_CODEC if compresses else None,
        field_codecs=_spelled(codecs),
        chunk_shape=_spelled(tiles),
        insists_on=tuple(name for name in is_usual if is_usual[name] and compresses),
        shard_size=shard_size,
        chunk_size=min(chunk_size, shard_size) if compresses else 0,
        stats=_parse_stats(keywords.get("stats")),
        skip_bad=bool(keywords.get("skip_bad")),
        transform=transform,
        shuffle=shuffle,
        link=bool(keywords.get("link")),
        seed=_parse_seed(keywords.get("seed"), is_used=shuffle or transform is not None),
    )


def _size(given: int | str | None, default: int, option: str) -> int:
    return default if given is None else parse_size(given, option)


def _parse_stats(given: Several) -> tuple[str, ...]:
    stats = several(given)
    if len({parse_stats(text)[0] for text in stats}) < len(stats):
        raise InvalidArgument("--stats names a field twice. Give each field once, with or without an axis.")
    return stats


def _parse_seed(seed: Any, is_used: bool) -> int:
    if not seed:
        return 0
    if not hasattr(seed, "__index__") or seed < 0:
        raise InvalidArgument(f"--seed takes a whole number from 0 on, not {seed!r}.")
    if not is_used:
        raise InvalidArgument("--seed has no effect by itself. Add --shuffle, or a --transform that takes `rng`.")
    return int(seed)


def by_field(given: Several | Mapping[str, Any], option: str) -> dict[str | None, str]:
    """Parse `[FIELD=]VALUE`, several of those, or a dict, into values by field.

    A value without a field has the key None.
    """
    if isinstance(given, Mapping):
        return {name: each if isinstance(each, str) else str(each).strip("()[],") for name, each in given.items()}
    values: dict[str | None, str] = {}
    for text in several(given):
        name, value = parse_for_field(str(text))
        if name is not None and values.get(name, value) != value:
            raise InvalidArgument(f"{option} names {name!r} twice. Give it once.")
        values[name] = value
    return values


def _spelled(values: Mapping[str | None, str]) -> tuple[str, ...]:
    return tuple(sorted(f"{escape(str(name))}={value}" for name, value in values.items()))


def _parse_codec(text: str, field: str | None) -> str:
    name, colon, level = text.lower().replace("jpg", "jpeg").partition(":")
    if field is None and name in IMAGE_CODECS:
        raise InvalidArgument(f"--codec {name} is for a field of pixels. Name it, as in --codec image={name}.")
    codecs = CODECS if field is None else CODECS | IMAGE_CODECS
    one_of("--codec", name, *codecs, UNCOMPRESSED)
    levels = codecs[name].levels if name in codecs else range(0)
    if not levels:
        if colon:
            raise InvalidArgument(f"--codec {name} takes no level.")
        return name
    if colon and level not in map(str, levels):
        raise InvalidArgument(f"--codec {name} takes a level from {levels[0]} to {levels[-1]}, not {level!r}.")
    return f"{name}:{level or codecs[name].default_level}"


def _parse_tile(text: str, field: str | None) -> str:
    lengths = re.split(r"\s*[,x]\s*", text.lower().strip("()[] "))
    if not field or not all(re.fullmatch("[1-9][0-9]{0,8}", length) for length in lengths):
        raise InvalidArgument(f"--chunk-shape takes a field and lengths from 1 on, as in x=32,32,32, not {text!r}.")
    return ",".join(lengths)


@dataclass(frozen=True)
class Resources:
    """Where the work runs, and how much it may use. Nothing here changes a byte of the output."""

    jobs: int | None = None
    memory: int = MEMORY
    executor: "Executor | None" = None
    scheduler: str | None = None
    spool: int = 0  # bytes of the local disk, for sources in a bucket

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InvalidArgument(f"--jobs must be at least 1, not {self.jobs}.")
        if self.executor and self.scheduler:
            raise InvalidArgument("give a scheduler or an executor, not both.")


class Request(NamedTuple):
    """Everything that one call of `convert()` asks for, checked."""

    arguments: list[str]  # the sources, as they were typed
    start: str  # the folder that they are relative to
    target: str  # the output, as messages and the depfile name it
    out: str  # its location
    options: Options
    transform: Transform | None
    depends: list[str]  # what the transform reads, as it was typed
    resources: Resources
    by_content: bool  # whether sources are compared by their content, rather than by their stamps
    depfile: str | None
    check: bool
    dry_run: bool
    force: bool
    wait: bool
