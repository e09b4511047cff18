"""netCDF and CF: packed numbers, fill values, times and unlimited dimensions, with the values and dtypes that xarray
gives.
"""

import posixpath
from functools import cached_property
from itertools import islice
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5s

from h5convert.common.memory import Array
from h5convert.hdf5.conventions.times import NOT_A_TIME, as_times
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets, Read
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import join
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import CLOCK, FILLS, PACKING, Attrs, Node, number_leaf, single
from h5convert.model.clocks import NANOSECONDS, Clock, Undecodable, is_real_calendar, parse_clock
from h5convert.model.structures import Unpacked, picked

_GLANCE = 32  # members of a file that are asked whether they have dimensions


class NetCDF:
    """What one open file declares beyond a variable's attributes: whether CF's rules apply, and how many records there
    are.
    """

    def __init__(self, datasets: Datasets) -> None:
        self._datasets = datasets
        self._records: dict[h5d.DatasetID, int] = {}  # by unlimited dimension

    def declares(self, dataset: h5d.DatasetID) -> bool:
        """Return whether a dataset is a netCDF variable, or has dimension scales as those do."""
        return self._is_netcdf or _has_dimensions(dataset)

    @cached_property
    def _is_netcdf(self) -> bool:
        tree = self._datasets.tree
        root = tree.get("/")
        if h5a.exists(root, b"_NCProperties") or "CF-" in str(attributes.value(root, "Conventions")):
            return True
        paths = (f"/{name}" for name in islice(tree.names(root, "/"), _GLANCE))
        members = (self._datasets.get(path) for path in paths if not self._datasets.excluded(path))
        return any(member is not None and h5a.exists(member, b"_Netcdf4Dimid") for member in members)

    def with_all_records(self, dataset: h5d.DatasetID, node: Node) -> Node:
        """Pad a variable that stops before the others on its unlimited dimension, with NaN, NaT or empty text."""
        limits = dataset.get_space().get_simple_extent_dims(True)
        if h5s.UNLIMITED not in limits or not self._is_netcdf:
            return node
        for axis, length in enumerate(node.shape[: len(limits)]):
            records = self._count_records(dataset, axis) if limits[axis] == h5s.UNLIMITED else 0
            if records > length and not node.leaf.members:
                picks = np.arange(records)
                picks[length:] = -1
                node = _as_floats(node)
                node = picked([node], axis, picks, _missing(node))
        return node

    def _count_records(self, dataset: h5d.DatasetID, axis: int) -> int:
        """Return the length of an unlimited dimension, which is that of its longest variable."""
        variable = h5py.Dataset(dataset)
        try:
            dimension = variable if variable.is_scale and not axis else variable.dims[axis][0]
            if dimension.id not in self._records:
                users = dimension.attrs["REFERENCE_LIST"].tolist()
                lengths = [variable.file[reference].shape[its_axis] for reference, its_axis in users]
                self._records[dimension.id] = max([len(dimension), *lengths])
        except (IndexError, *HDF5_ERRORS):  # it has no dimension, or nothing uses it
            return 0
        return self._records[dimension.id]


def _has_dimensions(dataset: h5d.DatasetID) -> bool:
    return bool(h5a.exists(dataset, b"DIMENSION_LIST") or h5a.exists(dataset, b"REFERENCE_LIST"))


def _as_floats(node: Node) -> Node:
    """Return a node of integers as floats that hold them exactly, so that some can be NaN. Other nodes stay as they
    are.
    """
    dtype = np.dtype(node.leaf.dtype)
    if node.leaf.element != "number" or dtype.kind not in "biu" or node.structure:
        return node
    wide = np.promote_types(dtype, np.float32)
    return node.made_by(Unpacked(node, dtype.str, wide.str), number_leaf(wide))


def _missing(node: Node) -> bytes | float | np.generic:
    dtype = np.dtype(node.leaf.dtype)
    if node.leaf.element != "number":
        return b""
    if dtype.kind in "mM":
        return np.datetime64("NaT") if dtype.kind == "M" else np.timedelta64("NaT")
    return np.int64(np.iinfo(np.int64).min) if dtype.kind == "i" else np.nan  # integers: times on a model's calendar


def find_packed(
    datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, node: Node, keeps_numbers: bool
) -> Node | None:
    """Return the node of a variable with its scale, fill values and times decoded, or None if it has none of them.

    With `keeps_numbers`, times that datetime64 cannot hold stay as they are stored. Raises Undecodable.
    """
    stored = np.dtype(node.leaf.dtype)
    if node.leaf.element != "number" or node.leaf.members or stored.kind not in "iuf":
        return None
    if attrs.get("dtype") == "bool" and stored == np.int8:
        return node._replace(leaf=node.leaf._replace(dtype="|b1"))
    try:
        clock = _clock(_of_bounded(datasets, node, attrs) | attrs, keeps_numbers)
    except Undecodable:
        if not keeps_numbers:
            raise
        clock = None
    reinterpreted = _signedness(stored, single(attrs.get("_Unsigned")))
    fills = _fills(dataset, stored, reinterpreted)
    factor = attributes.number(dataset, "scale_factor")
    offset = attributes.number(dataset, "add_offset")
    is_packed = factor is not None or offset is not None
    if not (is_packed or fills or clock or reinterpreted != stored):
        return None

    if is_packed:
        keeps_floats = stored.kind == "f" and not (fills or clock) and any(name in attrs for name in FILLS)
        dtype = stored if keeps_floats else _unpacked_dtype(dataset, reinterpreted)
    elif fills and stored.kind != "f":
        dtype = np.dtype(np.int64 if clock else np.float32 if stored.itemsize <= 2 else np.float64)
    else:
        dtype = reinterpreted
    result = dtype
    applied = [*PACKING, *FILLS]
    if clock:
        result = np.dtype("i8" if clock.calendar else "m8[ns]" if clock.origin is None else "M8[ns]")
        applied += [*CLOCK, "dtype"]
    unpacked = Unpacked(node, reinterpreted.str, dtype.str, fills, factor, offset, clock, tuple(applied))
    return node.made_by(unpacked, number_leaf(result))


def _clock(attrs: Attrs, keeps_numbers: bool) -> Clock | None:
    units = single(attrs.get("units"))
    if not isinstance(units, str):
        return None
    if " since " in units:
        calendar = str(single(attrs.get("calendar", "standard")))
        return None if keeps_numbers and not is_real_calendar(calendar) else parse_clock(units, calendar)
    unit = NANOSECONDS.get(units)
    if unit and str(attrs.get("dtype")).startswith("timedelta64"):  # as xarray marks its durations
        return Clock(unit, None)
    return None


def _of_bounded(datasets: Datasets, node: Node, attrs: Attrs) -> Attrs:
    """Return the units and the calendar of the variable whose `bounds` attribute names this one."""
    has_other_units = "units" in attrs and " since " not in str(attrs["units"])
    if node.shape[-1:] != (2,) or has_other_units or attrs.keys() >= set(CLOCK):
        return {}
    parent, name = posixpath.split(node.path)
    for sibling in datasets.tree.names(datasets.tree.get(parent), parent):
        variable = datasets.get(join(parent, sibling))
        if variable is not None and attributes.value(variable, "bounds") == name:
            found = {key: attributes.value(variable, key) for key in CLOCK}
            return {key: value for key, value in found.items() if value is not None}
    return {}


def _signedness(stored: np.dtype[Any], unsigned: object) -> np.dtype[Any]:
    if stored.kind == "i" and unsigned == "true":
        return np.dtype(f"u{stored.itemsize}")
    if stored.kind == "u" and unsigned == "false":
        return np.dtype(f"i{stored.itemsize}")
    return stored


def _fills(dataset: h5d.DatasetID, stored: np.dtype[Any], reinterpreted: np.dtype[Any]) -> tuple[np.number[Any], ...]:
    fills: list[np.number[Any]] = []
    for name in FILLS:
        values = attributes.array(dataset, name)
        if values is None or values.dtype.kind not in "iuf":
            continue
        values = values[~np.isnan(values)]
        if reinterpreted != stored and (name == "_FillValue" or values.dtype == stored):
            values = values.astype(stored).view(reinterpreted)
        fills.extend(values)
    return tuple(fills)


def _unpacked_dtype(dataset: h5d.DatasetID, packed: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if the scale and the offset are float32 and that is precise enough, and otherwise float64."""
    factor = np.asarray(attributes.number(dataset, "scale_factor"))
    offset = attributes.number(dataset, "add_offset")
    if factor.dtype != np.float32:
        return np.dtype(np.float64)
    if offset is None:
        return factor.dtype
    is_wide = packed.kind in "iu" and packed.itemsize == 4
    return factor.dtype if isinstance(offset, np.float32) and not is_wide else np.dtype(np.float64)


def read_packed(read_part: Read, node: Node, unpacked: Unpacked, box: Box) -> Array:
    """Return the decoded values in a box."""
    values = read_part(unpacked.packed, box).view(unpacked.reinterpreted).astype(unpacked.dtype)
    for fill in unpacked.fills:
        values[values == fill] = np.nan if values.dtype.kind == "f" else NOT_A_TIME
    if isinstance(unpacked.factor, np.ndarray):
        values *= unpacked.factor[as_slice(box[1])].reshape(-1, *[1] * (len(box) - 2))
    elif unpacked.factor is not None:
        values *= unpacked.factor
    if unpacked.offset is not None:
        values += unpacked.offset
    return as_times(values, unpacked.clock, node) if unpacked.clock else values.view(node.leaf.dtype)
