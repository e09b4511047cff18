"""The terms in which a convention describes how one file is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h5convert.hdf5.file.declared import Item
from h5convert.model.catalog import Period
from h5convert.model.labels import Genes, Labels
from h5convert.model.syntax import escape, escape_file

GLANCE = 32  # members of a group that are opened to recognise a file. It may have millions.


class FieldOption(NamedTuple):
    """A field that a convention asks for, which becomes one `-f`."""

    path: str  # below the root
    axis: int = 0  # that counts samples
    name: str = ""  # if it is not the path
    dtype: str = ""  # given where files may differ in it harmlessly, so that it can be widened
    cast: str = ""

    @staticmethod
    def of(item: Item, axis: int = 0) -> "FieldOption":
        """Return the field of a dataset or a sparse matrix, with its dtype, so that it can be widened to match other
        files.
        """
        dtype = (item.get("data") or item).dtype
        return FieldOption(item.path[1:], axis, dtype=dtype.name if dtype.kind in "iuf" and not dtype.metadata else "")

    def option(self, file: str = "") -> str:
        """Return the text of its `-f`. With `file`, the field is read from that other file."""
        name = f"{escape(self.name or self.path)}=" if self.name or file else ""
        return name + path_in(file, self.path) + marking(self.axis) + (f":{self.cast}" if self.cast else "")


def path_in(file: str, path: str) -> str:
    return (escape_file(file) + "::" if file else "") + escape(path)


def marking(axis: int) -> str:
    """Return the crop that makes this axis count samples, such as `[:, *]`."""
    return f"[{':, ' * axis}*]" if axis else ""


@dataclass(frozen=True)
class FileLayout:
    """How a convention reads one file. It holds no lengths, so files of one kind have equal layouts."""

    sample: str  # what a sample is: "a cell"
    fields: tuple[FieldOption, ...] = ()  # with none, the convention leaves the roles to the default rule
    main: str = ""  # the path of the field that no file may lack
    side_arrays: tuple[str, ...] = ()  # paths of datasets or groups: absolute, or below each root
    unfinished: tuple[str, ...] = ()  # fields with fewer rows than the others, which only decoding fills up
    unreadable: tuple[tuple[str, str], ...] = ()  # the path of each field that cannot be had, and why
    not_data: tuple[str, ...] = ()  # globs, which are excluded where the default rule finds the fields
    roots: tuple[str, ...] = ()  # globs
    is_one_sample: bool = False  # whether each root is a sample, rather than a run of them
    labels: tuple[Labels, ...] | None = None  # None if the convention has no way to say what lies along an axis
    genes: tuple[Genes, ...] = ()
    bookkeeping: str = ""  # an expression for attributes that say nothing about the values, or that `labels` cover
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    alternatives: tuple["FileLayout", ...] = ()
    rival: "FileLayout | None" = None  # what is meant, if its segments are rather fields of the same samples
    doubt: str = ""  # why the file alone does not settle which reading is meant
    in_many_files: "FileLayout | None" = None  # what is meant instead, if there are more files of this kind
    refusal: str = ""  # why the user must choose a reading; or, without fields, why there is none
    steps: str = field(default="", compare=False)  # equal for files whose rows belong together
    period: tuple[str, Period] | None = field(default=None, compare=False)  # the name of its times, and their span

    def like(self, other: "FileLayout") -> "FileLayout":
        """Return another layout, with the steps and the period of this one's file."""
        return replace(other, steps=self.steps, period=self.period)


def along(sample: str, axes: Mapping[str, int | None], main: str = "") -> FileLayout:
    """Return a layout in which the datasets that have a sample axis are fields, and the others are side arrays."""
    fields = tuple(FieldOption(path, axis) for path, axis in axes.items() if axis is not None)
    return FileLayout(sample, fields, main, tuple(f"/{path}" for path, axis in axes.items() if axis is None))


def non_empty_paths(items: Iterable[Item]) -> tuple[str, ...]:
    """Return the HDF5 paths of these items, skipping empty groups."""
    return tuple(item.path for item in items if not item.is_group or item.names(1))
