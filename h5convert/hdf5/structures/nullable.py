"""AnnData's nullable columns: a group of `values`, and of a `mask` that is true where they are missing."""

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import Refused
from h5convert.hdf5.file.datasets import Datasets, Read
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node, number_leaf
from h5convert.model.structures import Masked

VALUES = "/values"
_LARGEST_EXACT = 2**53  # in float64


def find(datasets: Datasets, node: Node) -> Node | None:
    """The column of which these are the values, if they are. Integers and booleans become floats."""
    if not node.path.endswith(VALUES):
        return None
    if not str(datasets.attribute_of_group(node.path, "encoding-type")).startswith("nullable-"):
        return None
    mask = datasets.plain(node.path.removesuffix(VALUES) + "/mask")
    if not mask or mask.shape != node.shape:
        datasets.refuse(node.path.removesuffix(VALUES), "this nullable column is damaged: it has no mask of its shape")
        return None
    is_number = node.leaf.element == "number"
    leaf = number_leaf(np.dtype(np.float32 if node.leaf.dtype == "|b1" else np.float64)) if is_number else node.leaf
    return node.made_by(Masked(node, mask), leaf)


def as_columns(nodes: dict[str, Node]) -> dict[str, Node]:
    """Name each nullable column after its group, and leave out its mask."""
    masks = {node.structure.mask.path for node in nodes.values() if isinstance(node.structure, Masked)}
    if not masks:
        return nodes
    return {
        name.removesuffix(VALUES) if isinstance(node.structure, Masked) else name: node
        for name, node in nodes.items()
        if node.path not in masks
    }


def read(read_part: Read, node: Node, masked: Masked, box: Box) -> Array:
    """The values in a box, with NaN or empty text where they are missing."""
    values, is_missing = read_part(masked.values, box), read_part(masked.mask, box).astype(bool)
    if node.leaf.element != "number":
        return np.where(is_missing, b"", values)
    if (
        values.itemsize == 8
        and (inexact := ~is_missing & ((values > _LARGEST_EXACT) | (values < -_LARGEST_EXACT))).any()
    ):
        raise Refused(
            f"{node.place}: this nullable column holds {values[inexact][0]}, which a float would round. "
            "Store its integers beside their mask with --no-decode, or leave it out with --exclude."
        )
    return np.where(is_missing, np.nan, values).astype(node.leaf.dtype)
