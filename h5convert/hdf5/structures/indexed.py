"""The ragged columns of NWB and HDMF: all rows end to end in NAME, and where each stops in NAME_index."""

import numpy as np

from h5convert.hdf5 import attributes
from h5convert.hdf5.datasets import Datasets, is_integer_vector
from h5convert.model.boxes import crop
from h5convert.model.catalog import Node
from h5convert.model.structures import Runs

SUFFIX = "_index"


def find(datasets: Datasets, values: Node) -> Node | None:
    """The ragged column of which these are the values, if they are. One with an index of its index is left as it is."""
    path = values.path + SUFFIX
    if not values.shape or not _is_index(datasets, path):
        return None
    if _is_index(datasets, values.path) or _is_index(datasets, path + SUFFIX) or datasets.excluded(path):
        return None
    index = datasets.plain(path)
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


def _is_index(datasets: Datasets, path: str) -> bool:
    if not path.endswith(SUFFIX) or not datasets.has(path):
        return False
    index = datasets.get(path)
    if index is None:
        return False
    return "VectorIndex" in (attributes.value(index, "neurodata_type"), attributes.value(index, "data_type"))
