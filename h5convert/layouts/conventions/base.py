"""What a convention is, and the words in which it says how a file is read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from h5convert.hdf5.file.declared import Item
from h5convert.model.labels import Genes, Labels
from h5convert.model.syntax import escape

GLANCE = 32  # members of a group that are opened to recognise a file. It may have millions.


class FieldOption(NamedTuple):
    """One `-f`."""

    path: str  # below the root
    crop: str = ""  # as it is typed, with its brackets
    name: str = ""  # if it is not the path
    dtype: str = ""  # given where files may differ in it harmlessly, so that it can be widened
    cast: str = ""

    @staticmethod
    def along(path: str, axis: int, dtype: str = "") -> "FieldOption":
        return FieldOption(path, f"[{':, ' * axis}*]" if axis else "", dtype=dtype)

    def option(self, file: str = "") -> str:
        name = f"{escape(self.name or self.path)}=" if self.name or file else ""
        return f"{name}{self.path_in(file)}{self.crop}" + (f":{self.cast}" if self.cast else "")

    def path_in(self, file: str) -> str:
        return (re.sub(r"[\\=]", r"\\\g<0>", file) + "::" if file else "") + escape(self.path)


@dataclass(frozen=True)
class Reading:
    """How one file is read. It holds no lengths, so that files of one kind have equal readings."""

    sample: str  # what a sample is: "a cell"
    fields: tuple[FieldOption, ...] = ()  # with none, the convention leaves the roles to the default rule
    main: str = ""  # the path of the field that no file may lack
    side_arrays: tuple[str, ...] = ()  # paths of datasets or groups: absolute, or below each root
    not_data: tuple[str, ...] = ()  # globs
    roots: tuple[str, ...] = ()  # globs
    is_one_sample: bool = False  # whether each root is a sample, rather than a run of them
    labels: tuple[Labels, ...] | None = None  # None if the convention has no way to say what lies along an axis
    genes: tuple[Genes, ...] = ()
    bookkeeping: str = ""  # an expression for attributes that say nothing about the values, or that `labels` cover
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    alternatives: tuple["Reading", ...] = ()
    rival: "Reading | None" = None  # what is meant, if its segments are rather fields of the same samples
    doubt: str = ""  # a warning that the file does not settle which reading is meant
    in_many_files: "Reading | None" = None  # what is meant instead, if there are more files of this kind
    refusal: str = ""  # why the user must choose a reading; or, without fields, why there is none
    steps: str = field(default="", compare=False)  # equal for files whose rows belong together


class Convention(Protocol):
    """A module with these three names."""

    NAME: str

    def claims(self, root: Item) -> bool:
        """Is this file mine? It is asked of every source, so it must be quick for any file."""

    def read(self, root: Item) -> Reading | None:
        """What the file means. None if, on a closer look, it declares nothing of use."""


def below_root(item: Item) -> str:
    return item.path[1:]


def filled(items: Iterable[Item]) -> list[str]:
    """The paths of those that are not empty groups, for `Reading.side_arrays`."""
    return [item.path for item in items if not item.is_group or item.names(1)]


def widenable(item: Item) -> str:
    """The dtype of a dataset of plain numbers, for `FieldOption.dtype`."""
    return item.dtype.name if item.dtype.kind in "iuf" and not item.dtype.metadata else ""
