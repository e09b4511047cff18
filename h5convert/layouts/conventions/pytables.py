"""PyTables. Its tables and arrays are ordinary datasets, but its indexes and pickled objects are not data."""

from dataclasses import replace

from h5convert.common import globs
from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import FileLayout, along

HIDDEN = ("/**/_i_*", "/**/_p_*")  # indexes, and the log of undoable changes


def has_written(root: Item) -> bool:
    return root.has("PYTABLES_FORMAT_VERSION")


def is_visible(item: Item) -> bool:
    return not item.name.startswith(("_i_", "_p_"))


def is_pickled(item: Item) -> bool:
    return item.text("PSEUDOATOM") == "object"


def read(root: Item) -> FileLayout | None:
    if not has_written(root):
        return None
    datasets = [item for item in root.walk(is_visible) if not item.is_group and is_visible(item)]
    pickled = [item.path for item in datasets if is_pickled(item)]
    arrays = [item for item in datasets if item.path not in pickled]
    axes = {}
    main = max(arrays, key=lambda item: item.nbytes, default=None)
    if main and _growing_axis(main):  # or else the default rule finds the rows
        for item in arrays:
            axis = _growing_axis(item)
            axes[item.path[1:]] = axis if item.shape and item.shape[axis] == main.shape[_growing_axis(main)] else None
    warning = f"left out, because they hold pickled objects: {some(pickled)}. Store them as arrays or tables"
    not_data = (*HIDDEN, *map(globs.escape, pickled))
    return replace(along("a row", axes), not_data=not_data, warnings=(warning,) if pickled else ())


def _growing_axis(item: Item) -> int:
    axis = item.number("EXTDIM") or 0
    return int(axis) if 0 <= axis < len(item.shape) else 0
