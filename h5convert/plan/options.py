"""The options that decide what an output holds, checked and in one spelling."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from h5convert.errors import InvalidArgument, Refused
from h5convert.plan.syntax import EpisodeRule, FieldSpec, parse_field, parse_segments, parse_stats
from h5convert.words import parse_size

SHARD_SIZE = 64 << 20
CHUNK_SIZE = 16 << 10
_LEVELS = {"zstd": (1, range(-7, 23)), "blosc-lz4": (5, range(10))}  # the default, and all

Several = str | Iterable[str] | None


def several(values: Several) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values or ())


def one_of(option: str, value: str | None, *choices: str) -> None:
    if value is not None and value not in choices:
        raise InvalidArgument(f"{option} takes {' or '.join(choices)}, not {value!r}.")


@dataclass(frozen=True)
class Selector:
    """The selection options. `Selector()` is the defaults."""

    fields: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    root: tuple[str, ...] = ()
    sample: str | None = None
    segments: str | None = None
    axis: int | None = None
    ragged: bool = False

    def __post_init__(self) -> None:
        for name in ("fields", "keep", "exclude", "root"):
            object.__setattr__(self, name, several(getattr(self, name)))
        one_of("--sample", self.sample, "row", "segment")
        _ = self.specs, self.episodes  # a syntax error comes before any work

    @cached_property
    def specs(self) -> tuple[FieldSpec, ...]:
        return tuple(map(parse_field, self.fields))

    @cached_property
    def episodes(self) -> EpisodeRule | None:
        return None if self.segments is None else parse_segments(self.segments)

    def arguments(self) -> list[str]:
        """These options as they are typed."""
        pairs = [
            *(("--root", glob) for glob in self.root),
            ("--sample", self.sample),
            ("--segments", self.segments),
            ("--axis", self.axis),
            *(("-f", field) for field in self.fields),
            *(("--keep", glob) for glob in self.keep),
            *(("--exclude", glob) for glob in self.exclude),
        ]
        return [str(word) for pair in pairs if pair[1] is not None for word in pair] + ["--ragged"] * self.ragged


class Mendable(Refused):
    """A refusal that other selection options would avoid. `inspect` follows these to a command that runs."""

    def __init__(self, message: str, selector: Selector) -> None:
        super().__init__(message, selector)
        self.selector = selector

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Options:
    selector: Selector
    format: str = "npy"
    codec: str | None = None
    shard_size: int = SHARD_SIZE
    chunk_size: int = CHUNK_SIZE
    stats: tuple[str, ...] = ()
    skip_bad: bool = False

    @staticmethod
    def parse(
        selector: Selector,
        out: str,
        format: str | None,
        codec: str | None,
        shard_size: int | str | None,
        chunk_size: int | str | None,
        stats: Several,
        skip_bad: bool,
    ) -> "Options":
        format = format or ("zarr" if out.lower().endswith(".zarr") else "npy")
        one_of("--format", format, "npy", "zarr")
        if format == "npy" and codec not in (None, "none"):
            raise InvalidArgument("--codec is for Zarr: npy shards are not compressed. Add --format zarr.")
        shard = SHARD_SIZE if shard_size is None else parse_size(shard_size, "--shard-size")
        chunk = CHUNK_SIZE if chunk_size is None else parse_size(chunk_size, "--chunk-size")
        stats = several(stats)
        if len({parse_stats(text)[0] for text in stats}) < len(stats):
            raise InvalidArgument("--stats names a field twice. Give each field once, with or without an axis.")
        if format == "npy":
            return Options(selector, format, None, shard, 0, stats, skip_bad)
        return Options(selector, format, _parse_codec(codec or "zstd"), shard, min(chunk, shard), stats, skip_bad)

    def to_json(self) -> dict[str, Any]:
        options = asdict(self)
        flat = options.pop("selector") | options
        return {name: list(value) if isinstance(value, tuple) else value for name, value in flat.items()}

    @staticmethod
    def from_json(flat: dict[str, Any]) -> "Options":
        selector = {name: flat[name] for name in asdict(Selector())}
        rest: dict[str, Any] = {name: value for name, value in flat.items() if name not in selector}
        return replace(Options(Selector(**selector), **rest), stats=tuple(flat["stats"]))


def _parse_codec(text: str) -> str:
    name, colon, level = text.lower().partition(":")
    one_of("--codec", name, *_LEVELS, "none")
    if name == "none":
        if colon:
            raise InvalidArgument("--codec none takes no level.")
        return name
    default, levels = _LEVELS[name]
    if colon and level not in map(str, levels):
        raise InvalidArgument(f"--codec {name} takes a level from {levels[0]} to {levels[-1]}, not {level!r}.")
    return f"{name}:{level or default}"
