"""Categoricals of AnnData, pandas and NWB: integer codes, with their names in another dataset."""

import posixpath

import numpy as np
from h5py import h5a, h5d

from h5convert.common.memory import Array, objects
from h5convert.common.words import decode
from h5convert.errors import BadSource
from h5convert.hdf5.file.attributes import Attrs
from h5convert.hdf5.file.datasets import Datasets, Read
from h5convert.hdf5.file.tree import join
from h5convert.hdf5.structures import pandas
from h5convert.hdf5.structures.indexed import hdmf_type
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node
from h5convert.model.structures import Categorical


def is_categorical_group(attrs: Attrs) -> bool:
    return attrs.get("encoding-type") == "categorical"


def find(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, codes: Node) -> Node | None:
    """The categorical of which these are the codes, if they are."""
    if codes.leaf.element != "number" or codes.leaf.dtype[1] not in "iu":
        return None
    categories = _categories(datasets, dataset, attrs, codes)
    if not categories or len(categories.shape) != 1 or categories.leaf.element == "sequence":
        return None
    values = datasets.values(categories)
    if categories.leaf.element == "text":
        values = objects(values.tolist())
        names = tuple(map(decode, values))
    else:
        names = tuple(map(str, values))
    return codes.made_by(Categorical(codes, names, categories._replace(values=values)), codes.leaf)


def _categories(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, codes: Node) -> Node | None:
    if hdmf_type(attrs) == "EnumData":
        path = datasets.sibling_named_by(dataset, codes.path, "elements")
        return datasets.plain(path) if path else None
    if codes.leaf.dtype[1] != "i":
        return None
    if codes.leaf.members:  # a pandas table
        column = codes.leaf.members[0]
        if attrs.get(f"{column}_meta") != "category":
            return None
        names = datasets.plain(join(posixpath.dirname(codes.path), f"meta/{column}/meta/table"), ("values",))
        return names and (pandas.text(datasets, names) or names)
    if codes.path.endswith("/codes") and datasets.attribute_of_group(codes.path, "encoding-type") == "categorical":
        path = join(posixpath.dirname(codes.path), "categories")
        return datasets.plain(path) or datasets.plain(join(path, "values"))  # the names may be nullable text
    if "categories" not in attrs and h5a.exists(dataset, b"categories"):  # AnnData 0.7's reference always leads here
        group, column = posixpath.split(codes.path)
        return datasets.plain(join(group, f"__categories/{column}"))
    return None


def read(read_part: Read, node: Node, categorical: Categorical, box: Box) -> Array:
    """The codes in a box, in the numbering of the output."""
    codes = read_part(categorical.codes, box)
    known = len(categorical.names)
    wrong = (codes < -1) | (codes >= known)
    if wrong.any():
        cause = f"it holds the code {codes.flat[wrong.argmax()]}, and has only {known:,} categories."
        raise BadSource(node.file, node.full_path, f"{cause} Write the file again from its origin.")
    if categorical.numbers is None:
        return codes.astype(node.leaf.dtype, copy=False)
    numbers = np.array([*categorical.numbers, -1]).astype(node.leaf.dtype)  # the code -1 takes the last
    return np.asarray(numbers[codes])
