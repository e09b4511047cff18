"""The selection options: which data of the sources becomes which fields."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from h5convert.common.globs import levels, matcher
from h5convert.errors import InvalidArgument, Refused
from h5convert.model.syntax import (
    Condition,
    EpisodeRule,
    FieldSpec,
    escape,
    parse_condition,
    parse_field,
    parse_fold,
    parse_segments,
)

Several = str | Iterable[str] | None
"""The value of an option that may be repeated."""

ALL_ATTRIBUTES = "@*"  # for --keep
# These two give an output of release 0.3 or earlier the meaning that it was made with.
CF_ALONE = "cf"  # for `decode`: CF's attributes are applied, and nothing that another convention declares
WHAT_DISAGREES = "@@all"  # for `accept`. The new output lists the names that this came to
SHARED_DATA = "@@shared"  # for `accept`: a source stays even if another one holds its data too


def several(values: Several) -> tuple[str, ...]:
    """Return the value of a repeatable option as a tuple."""
    if isinstance(values, str):
        return (values,)
    return tuple(values or ())


def one_of(option: str, value: str | None, *choices: str) -> None:
    """Refuse a value that is given, and is none of the choices."""
    if value is not None and value not in choices:
        raise InvalidArgument(f"{option} takes {' or '.join(choices)}, not {value!r}.")


def decoding_of(keywords: Mapping[str, Any]) -> Any:
    """Combine the keywords `decode` and `no_decode` into the value of `Selector.decode`."""
    if keywords.get("no_decode") and keywords.get("decode"):
        raise InvalidArgument("--decode and --no-decode contradict each other. Give one of them.")
    return False if keywords.get("no_decode") else keywords.get("decode")


@dataclass(frozen=True)
class Selector:
    """The selection options, which say what data of the sources becomes which fields. `Selector()` has the defaults."""

    fields: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    root: tuple[str, ...] = ()
    sample: str | None = None
    segments: str | None = None
    axis: int | None = None
    ragged: bool = False
    decode: bool | str | None = None  # None applies what each file declares, and True CF's attributes in any file
    skip_incomplete: bool = False
    genes: str | None = None
    where: tuple[str, ...] = ()
    accept: tuple[str, ...] = ()
    fold: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Check the syntax, so that a mistake is refused before any work."""
        if isinstance(self.fold, Mapping):
            object.__setattr__(self, "fold", [f"{escape(name)}={rows}" for name, rows in self.fold.items()])
        for name in ("fields", "keep", "exclude", "root", "where", "accept", "fold"):
            object.__setattr__(self, name, several(getattr(self, name)))
        one_of("--sample", self.sample, "row", "segment")
        one_of("--genes", self.genes, "union", "intersection")
        for field in self.fields:
            parse_field(field)
        if len(self.folds) < len(self.fold):
            raise InvalidArgument("--fold names a field twice. Give it once.")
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
        if self.fields or self.excluded_data or self.where:
            return False
        return all(glob.endswith("*") or glob == "/" for glob in self.root)

    @property
    def chooses_samples(self) -> bool:
        """Whether the options say what a sample is.

        If not, they only adjust the reading that is worked out from the files.
        """
        return bool(self.fields or self.root or self.sample or self.segments or self.fold) or self.axis is not None

    @property
    def decodes_declared(self) -> bool:
        """Whether the values are to be those that the library of a file's convention gives."""
        return self.decode in (None, True)

    @cached_property
    def kept_data(self) -> tuple[str, ...]:
        """The globs of `--keep` that name datasets and groups. The others begin with @, and name attributes."""
        return tuple(glob for glob in self.keep if not glob.startswith("@"))

    @cached_property
    def excluded_data(self) -> tuple[str, ...]:
        """The globs of `--exclude` that name datasets and groups."""
        return tuple(glob for glob in self.exclude if not glob.startswith("@"))

    @cached_property
    def attribute_globs(self) -> tuple[tuple[str, str], ...]:
        """Each `--keep @NAME` and `--exclude @NAME`, as a pair of the option and its glob."""
        given = [*(("--keep", glob) for glob in self.keep), *(("--exclude", glob) for glob in self.exclude)]
        return tuple((option, glob) for option, glob in given if glob.startswith("@"))

    def naming_attribute(self, name: str) -> list[tuple[str, str]]:
        """Return those of `attribute_globs` that match the name of an attribute."""
        return [(option, glob) for option, glob in self.attribute_globs if matcher(glob[1:])(name)]

    @property
    def other_files(self) -> list[str]:
        """Each FILE that an option names as `FILE::PATH`."""
        specs = [*self.specs, *(condition.subject for condition in self.conditions)]
        specs += self.episodes.specs if self.episodes else ()
        return list(dict.fromkeys(spec.file for spec in specs if spec.file))

    @cached_property
    def specs(self) -> tuple[FieldSpec, ...]:
        """The parsed `fields`, and then the index of each that is a lookup. That may name another of the fields."""
        specs = tuple(map(parse_field, self.fields))
        plain = {spec.name: spec for spec in specs if not spec.lookup}
        indices = [spec.lookup.by for spec in specs if spec.lookup and spec.lookup.by]
        return specs + tuple(replace(plain.get(index.text, index), name=index.name, cast=None) for index in indices)

    @cached_property
    def folds(self) -> dict[str, int]:
        """For each field of `--fold`, the rows that make one sample."""
        return dict(map(parse_fold, self.fold))

    @cached_property
    def episodes(self) -> EpisodeRule | None:
        """The parsed `segments`."""
        return None if self.segments is None else parse_segments(self.segments)

    @cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """The parsed `where`."""
        return tuple(map(parse_condition, self.where))

    def arguments(self) -> list[str]:
        """Return these options as the words of a command line."""
        pairs = [
            *(("--root", glob) for glob in self.root),
            ("--sample", self.sample),
            ("--segments", self.segments),
            ("--axis", self.axis),
            *(("-f", field) for field in self.fields),
            *(("--fold", fold) for fold in self.fold),
            *(("--keep", glob) for glob in self.keep),
            *(("--exclude", glob) for glob in self.exclude),
            *(("--where", condition) for condition in self.where),
            ("--genes", self.genes),
            *(("--accept", name) for name in self.accept),
        ]
        words = []
        for option, value in pairs:
            if value is not None:
                words += [option, str(value)]
        flags = {
            "--ragged": self.ragged,
            "--decode": self.decode,
            "--no-decode": self.decode is False,
            "--skip-incomplete": self.skip_incomplete,
        }
        return words + [flag for flag, is_given in flags.items() if is_given]


class FixableRefusal(Refused):
    """A refusal that carries other selection options which would avoid it.

    `inspect` follows these to a command that runs.
    """

    def __init__(self, message: str, selector: Selector, is_harmless: bool = False) -> None:
        """`is_harmless` says that `selector` loses and mixes nothing, so that plain `convert` may take it unasked."""
        super().__init__(message, selector, is_harmless)
        self.selector = selector
        self.is_harmless = is_harmless

    def __str__(self) -> str:
        return str(self.args[0])
