"""The selection options: which data of the sources becomes which fields."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from h5convert.errors import InvalidArgument, Refused
from h5convert.model.syntax import EpisodeRule, FieldSpec, parse_field, parse_segments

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
    decode: bool = False
    skip_incomplete: bool = False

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
        flags = {"--ragged": self.ragged, "--decode": self.decode, "--skip-incomplete": self.skip_incomplete}
        words = [str(word) for pair in pairs if pair[1] is not None for word in pair]
        return words + [flag for flag, is_given in flags.items() if is_given]


class Mendable(Refused):
    """A refusal that other selection options would avoid. `inspect` follows these to a command that runs."""

    def __init__(self, message: str, selector: Selector) -> None:
        super().__init__(message, selector)
        self.selector = selector

    def __str__(self) -> str:
        return str(self.args[0])
