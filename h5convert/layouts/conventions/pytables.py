"""PyTables. Its tables and arrays are ordinary datasets, but its indexes and pickled objects are not data."""

from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import FieldOption, Reading, below_root
from h5convert.model import globs

NAME = "PyTables"

HIDDEN = ("**/_i_*", "**/_p_*")  # indexes, and the log of undoable changes


def claims(root: Item) -> bool:
    return root.has("PYTABLES_FORMAT_VERSION")


def is_visible(item: Item) -> bool:
    return not item.name.startswith(("_i_", "_p_"))


def is_pickled(item: Item) -> bool:
    return item.text("PSEUDOATOM") == "object"


def read(root: Item) -> Reading:
    datasets = [item for item in root.walk(is_visible) if not item.is_group and is_visible(item)]
    pickled = [item.path for item in datasets if is_pickled(item)]
    arrays = [item for item in datasets if item.path not in pickled]
    warning = f"left out, because they hold pickled objects: {some(pickled)}. Store them as arrays or tables"
    fields, side_arrays = _along_growing_axis(arrays)
    return Reading(
        "a row",
        fields,
        side_arrays=side_arrays,
        not_data=tuple(f"/{glob}" for glob in HIDDEN) + tuple(map(globs.escape, pickled)),
        warnings=(warning,) if pickled else (),
    )


def _along_growing_axis(arrays: list[Item]) -> tuple[tuple[FieldOption, ...], tuple[str, ...]]:
    """The fields and side arrays, if the rows of the largest array were appended along another axis than the first."""
    main = max(arrays, key=lambda item: item.nbytes, default=None)
    if main is None or not _growing_axis(main):
        return (), ()
    rows = main.shape[_growing_axis(main)]
    per_row = [item for item in arrays if item.shape and item.shape[_growing_axis(item)] == rows]
    fields = tuple(FieldOption.along(below_root(item), _growing_axis(item)) for item in per_row)
    return fields, tuple(item.path for item in arrays if item not in per_row)


def _growing_axis(item: Item) -> int:
    axis = item.number("EXTDIM") or 0
    return int(axis) if 0 <= axis < len(item.shape) else 0
