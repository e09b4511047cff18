"""CF's packed numbers, fill values and times, with the values and the dtypes that xarray gives."""

import posixpath
from typing import Any

import numpy as np
from h5py import h5d

from h5convert.common.memory import Array
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets, Read
from h5convert.hdf5.file.tree import join
from h5convert.hdf5.structures.times import NOT_A_TIME, as_times
from h5convert.model.boxes import Box, as_slice
from h5convert.model.catalog import CLOCK, FILLS, PACKING, Node, number_leaf, single
from h5convert.model.clocks import NANOSECONDS, Clock, Undecodable, is_real_calendar, parse_clock
from h5convert.model.structures import Unpacked


def find(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, node: Node, keeps_numbers: bool) -> Node | None:
    """A variable decoded, if that changes it. Raises Undecodable.

    With `keeps_numbers`, times that datetime64 cannot hold stay as they are stored.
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
    """The units and calendar of the variable that names this one as the `bounds` of its cells."""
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
    """float32 if the coefficients are, and it is precise enough; else float64."""
    factor = np.asarray(attributes.number(dataset, "scale_factor"))
    offset = attributes.number(dataset, "add_offset")
    if factor.dtype != np.float32:
        return np.dtype(np.float64)
    if offset is None:
        return factor.dtype
    is_wide = packed.kind in "iu" and packed.itemsize == 4
    return factor.dtype if isinstance(offset, np.float32) and not is_wide else np.dtype(np.float64)


def read(read_part: Read, node: Node, unpacked: Unpacked, box: Box) -> Array:
    """The decoded values in a box."""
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
