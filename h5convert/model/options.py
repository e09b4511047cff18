"""The options that decide what an output holds, checked and in one spelling."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from h5convert.common.words import parse_size
from h5convert.errors import InvalidArgument
from h5convert.model.selector import Selector, Several, one_of, several
from h5convert.model.syntax import parse_stats

if TYPE_CHECKING:
    from concurrent.futures import Executor

SHARD_SIZE = 64 << 20
CHUNK_SIZE = 16 << 10
_LEVELS = {"zstd": (1, range(-7, 23)), "blosc-lz4": (5, range(10))}  # the default, and all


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
        flat = {name: value for name, value in flat.items() if value or name not in ("decode", "skip_incomplete")}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in flat.items()}

    @staticmethod
    def from_json(flat: dict[str, Any]) -> "Options":
        selector = {name: flat[name] for name in asdict(Selector()) if name in flat}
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


@dataclass(frozen=True)
class Resources:
    jobs: int | None = None
    memory: int = 1 << 30
    executor: "Executor | None" = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InvalidArgument(f"--jobs must be at least 1, not {self.jobs}.")
        if self.executor and self.scheduler:
            raise InvalidArgument("give a scheduler or an executor, not both.")
