"""NWB and HDMF: ragged columns, and the factors that bring a time series into its unit, as pynwb applies them.

A ragged column has all rows end to end in one dataset. A second dataset, its index, says where each row stops.
"""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
from h5py import h5d

from h5convert.common.memory import Array
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets, is_integer_vector
from h5convert.hdf5.file.tree import join
from h5convert.model.boxes import crop
from h5convert.model.catalog import Attrs, Node, number_leaf
from h5convert.model.clocks import Undecodable
from h5convert.model.structures import Runs, Unpacked

INDEX_SUFFIX = "_index"  # of the usual name of an index
_TYPE_ATTRIBUTES = ("neurodata_type", "data_type")

_APPLIED = ("conversion", "offset")


def hdmf_type(attrs: Attrs) -> object:
    """Return the type that HDMF has given an object, such as "VectorIndex", or None."""
    return next((attrs[name] for name in _TYPE_ATTRIBUTES if name in attrs), None)


def indexes_in(datasets: Datasets, group: str) -> dict[str, str]:
    """Map the path of each ragged column in a group to the path of its index."""
    indexes = {}
    for name in datasets.tree.names(datasets.tree.get(group), group):
        path = join(group, name)
        obj = datasets.get(path)
        if obj is not None and any(attributes.value(obj, each) == "VectorIndex" for each in _TYPE_ATTRIBUTES):
            indexes[datasets.sibling_named_by(obj, path, "target") or path.removesuffix(INDEX_SUFFIX)] = path
    return indexes


def find_ragged(datasets: Datasets, values: Node, indexes: Mapping[str, str]) -> Node | None:
    """Return the node of a ragged column, if this dataset holds the values of one.

    A doubly ragged column is left as it is.
    """
    path = indexes.get(values.path)
    if not values.shape or path is None or values.path in indexes.values() or path in indexes:
        return None
    index = None if datasets.excluded(path) else datasets.plain(path)
    if not index or not is_integer_vector(index):
        return None
    edges = np.append(0, datasets.values(index).astype(np.int64))
    rows = values.shape[0]
    if (np.diff(edges) < 0).any() or edges[-1] > rows:
        datasets.refuse(path, f"this index is damaged: it must not decrease, nor pass the {rows:,} rows of its column")
        return None
    if edges[-1] < rows:
        datasets.tree.warn(values.path, f"its last {rows - edges[-1]:,} values are in no row of {path}, and left out")
    bounds = np.stack([edges[:-1], edges[1:]], axis=1)
    return Runs(values, crop(values.shape), 0, bounds, index).as_node()


def find_scaled(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, node: Node) -> Node | None:
    """Return the node of a time series in its unit, or None if that takes no arithmetic. Raises Undecodable."""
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
