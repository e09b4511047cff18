"""What netCDF declares beyond the attributes of a variable: that CF's rules apply, and how many records there are."""

from functools import cached_property
from itertools import islice

import h5py
import numpy as np
from h5py import h5a, h5d, h5s

from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.model.catalog import Node, number_leaf
from h5convert.model.structures import Unpacked, picked

_GLANCE = 32  # members of a file that are asked whether they have dimensions


class NetCDF:
    """Answers for the variables of one open file."""

    def __init__(self, datasets: Datasets) -> None:
        self._datasets = datasets
        self._records: dict[h5d.DatasetID, int] = {}  # by unlimited dimension

    def declares(self, dataset: h5d.DatasetID) -> bool:
        """Whether a dataset is a netCDF variable, or has dimension scales as those do."""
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
        """The length of an unlimited dimension, which is that of its longest variable."""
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
    """Integers as floats that hold them exactly, so that some can be NaN. Other values stay as they are."""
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
