"""Small datasets that say what the numbers beside them mean, such as `class_names` or `sampling_rate`.

Sources must agree in these even if they are not converted.
"""

import contextlib
import math

import h5py
import numpy as np
from h5py import h5d, h5g

from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets
from h5convert.hdf5.file.links import Object
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import join
from h5convert.model.settings import must_agree

_MOST_MEMBERS = 256  # of a group that is searched. A larger one holds samples
_MOST_VALUES = 1 << 14


def legends_in(datasets: Datasets, group: Object, path: str) -> dict[str, str]:
    """The values of each legend in a group as JSON, by its path: a list of names, or a single number."""
    if not isinstance(group, h5g.GroupID) or group.get_num_objs() > _MOST_MEMBERS:
        return {}
    found = {}
    for name in datasets.tree.names(group, path):
        below = join(path, name)
        dataset = datasets.get(below) if must_agree(name, of_one_sample=True) and not datasets.excluded(below) else None
        if isinstance(dataset, h5d.DatasetID) and dataset.shape is not None and _is_small(dataset.shape):
            with contextlib.suppress(*HDF5_ERRORS):
                is_text = h5py.check_string_dtype(dataset.dtype) is not None
                if is_text or (dataset.dtype.kind in "iuf" and math.prod(dataset.shape) == 1):
                    found[below] = attributes.dumps(attributes.plain(np.asarray(h5py.Dataset(dataset)[()])))
    return found


def _is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= _MOST_VALUES and sum(length > 1 for length in shape) <= 1
