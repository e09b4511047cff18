"""The selection options: which data of the sources becomes which fields."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from h5convert.errors import InvalidArgument, Refused
from h5convert.model.conditions import Condition, parse_condition
from h5convert.model.globs import levels
from h5convert.model.syntax import EpisodeRule, FieldSpec, parse_field, parse_segments

Several = str | Iterable[str] | None
"""The value of an option that may be repeated."""


def several(values: Several) -> tuple[str, ...]:
    if isinstance(values, str):
        return (values,)
    return tuple(values or ())


def one_of(option: str, value: str | None, *choices: str) -> None:
    """Refuse a value that is given, and is none of the choices."""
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
    genes: str | None = None
    where: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Check the syntax, so that a mistake is refused before any work."""
        for name in ("fields", "keep", "exclude", "root", "where"):
            object.__setattr__(self, name, several(getattr(self, name)))
        one_of("--sample", self.sample, "row", "segment")
        one_of("--genes", self.genes, "union", "intersection")
        for field in self.fields:
            parse_field(field)
        for condition in self.where:
            parse_condition(condition)
        if self.segments is not None:
            parse_segments(self.segments)
        for glob in self.exclude:
            if all(level == "**" for level in levels(glob)):
                raise InvalidArgument(f"--exclude {glob!r} would leave out everything. Name a dataset or a group.")

    @property
    def takes_everything(self) -> bool:
        """Whether it is likely to need nearly all bytes of a source."""
        if self.fields or self.exclude or self.where:
            return False
        return all(glob.endswith("*") or glob == "/" for glob in self.root)

    @cached_property
    def specs(self) -> tuple[FieldSpec, ...]:
        """The parsed `fields`."""
        return tuple(map(parse_field, self.fields))

    @cached_property
    def episodes(self) -> EpisodeRule | None:
        """The parsed `segments`."""
        return None if self.segments is None else parse_segments(self.segments)

    @cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """The parsed `where`."""
        return tuple(map(parse_condition, self.where))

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
            *(("--where", condition) for condition in self.where),
            ("--genes", self.genes),
        ]
        words = []
        for option, value in pairs:
            if value is not None:
                words += [option, str(value)]
        flags = {"--ragged": self.ragged, "--decode": self.decode, "--skip-incomplete": self.skip_incomplete}
        return words + [flag for flag, is_given in flags.items() if is_given]


class FixableRefusal(Refused):
    """A refusal that other selection options would avoid. `inspect` follows these to a command that runs."""

    def __init__(self, message: str, selector: Selector) -> None:
        super().__init__(message, selector)
        self.selector = selector

    def __str__(self) -> str:
        return str(self.args[0])
