"""The factors and the offset that bring the `data` of an NWB time series into its unit, as pynwb applies them."""

import posixpath
from typing import Any

import numpy as np
from h5py import h5d

from h5convert.common.memory import Array
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets
from h5convert.hdf5.file.tree import join
from h5convert.model.catalog import Node, number_leaf
from h5convert.model.clocks import Undecodable
from h5convert.model.structures import Unpacked

_APPLIED = ("conversion", "offset")


def find(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, node: Node) -> Node | None:
    """The data of a time series in its unit, if that takes any arithmetic. Raises Undecodable."""
    stored = np.dtype(node.leaf.dtype)
    if not node.path.endswith("/data") or "conversion" not in attrs or stored.kind not in "iuf":
        return None
    if node.leaf.element != "number" or not datasets.attribute_of_group(node.path, "neurodata_type"):
        return None
    conversion, offset = _number(dataset, "conversion", 1), _number(dataset, "offset", 0)
    factor: np.number[Any] | Array = conversion
    if channels := datasets.plain(join(posixpath.dirname(node.path), "channel_conversion")):
        if channels.shape != node.shape[1:2]:
            raise Undecodable("its channel_conversion does not have one factor for each channel")
        factor = conversion * datasets.values(channels)
    if np.all(factor == 1) and offset == 0:
        return None
    dtype = np.result_type(stored, factor, offset, np.float32)
    unpacked = Unpacked(node, stored.str, dtype.str, factor=factor, offset=offset, applied=_APPLIED)
    return node.made_by(unpacked, number_leaf(dtype))


def _number(dataset: h5d.DatasetID, name: str, default: float) -> np.number[Any]:
    number = attributes.number(dataset, name)
    return np.float32(default) if number is None else number
