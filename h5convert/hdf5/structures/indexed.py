"""The ragged columns of NWB and HDMF: all rows end to end in one dataset, and where each stops in its index."""

from collections.abc import Mapping

import numpy as np

from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets, is_integer_vector
from h5convert.hdf5.file.tree import join
from h5convert.model.boxes import crop
from h5convert.model.catalog import Node
from h5convert.model.structures import Runs

SUFFIX = "_index"  # of the usual name of an index
_TYPE_ATTRIBUTES = ("neurodata_type", "data_type")


def hdmf_type(attrs: Attrs) -> object:
    return next((attrs[name] for name in _TYPE_ATTRIBUTES if name in attrs), None)


def indexes_in(datasets: Datasets, group: str) -> dict[str, str]:
    """The path of each index in a group, by that of its `target`. One without a target goes by its name."""
    indexes = {}
    for name in datasets.tree.names(datasets.tree.get(group), group):
        path = join(group, name)
        obj = datasets.get(path)
        if obj is not None and any(attributes.value(obj, each) == "VectorIndex" for each in _TYPE_ATTRIBUTES):
            indexes[datasets.sibling_named_by(obj, path, "target") or path.removesuffix(SUFFIX)] = path
    return indexes


def find(datasets: Datasets, values: Node, indexes: Mapping[str, str]) -> Node | None:
    """The ragged column of which these are the values, if they are. One with an index of its index is left as it is."""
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
