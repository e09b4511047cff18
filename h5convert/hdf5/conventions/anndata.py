"""AnnData and MuData: categorical columns, nullable columns, and cells or genes that are put in another order.

pandas and NWB store categoricals in much the same way, so those are here too.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from h5py import h5a, h5d

from h5convert.common.memory import Array, Indices, objects
from h5convert.common.words import count, decode, some
from h5convert.errors import BadSource, Refused
from h5convert.hdf5.conventions import pandas
from h5convert.hdf5.conventions.nwb import hdmf_type
from h5convert.hdf5.file.datasets import Datasets, Read
from h5convert.hdf5.file.tree import join
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, as_slice, cells, with_axis
from h5convert.model.catalog import Attrs, Mistake, Node, number_leaf
from h5convert.model.selector import Selector
from h5convert.model.structures import Categorical, Masked, Picked, picked

VALUES = "/values"
_LARGEST_EXACT = 2**53  # in float64

_PER_CELL = re.compile(r"(?:/mod/(?P<modality>[^/]+))?/(X|layers|obs|obsm|raw/X)(/.*)?(?<!/categories)")


def is_categorical_group(attrs: Attrs) -> bool:
    return attrs.get("encoding-type") == "categorical"


def find_categorical(datasets: Datasets, dataset: h5d.DatasetID, attrs: Attrs, codes: Node) -> Node | None:
    """Return the node of a categorical, if this dataset holds the codes of one."""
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
    """Return the dataset that names the categories of these codes, by the rules of NWB, pandas or AnnData."""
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


def read_categorical(read_part: Read, node: Node, categorical: Categorical, box: Box) -> Array:
    """Return the codes in a box, in the numbering of the output."""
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


def find_nullable(datasets: Datasets, node: Node) -> Node | None:
    """Return the node of a nullable column, if this dataset holds the values of one.

    Integers and booleans become floats.
    """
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


def name_nullable_columns(nodes: dict[str, Node]) -> dict[str, Node]:
    """Name each nullable column after its group, and leave out its mask."""
    masks = {node.structure.mask.path for node in nodes.values() if isinstance(node.structure, Masked)}
    if not masks:
        return nodes
    return {
        name.removesuffix(VALUES) if isinstance(node.structure, Masked) else name: node
        for name, node in nodes.items()
        if node.path not in masks
    }


def read_nullable(read_part: Read, node: Node, masked: Masked, box: Box) -> Array:
    """Return the values in a box, with NaN or empty text where they are missing."""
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


def is_mudata(attrs: str) -> bool:
    """Return whether a file is MuData, given the JSON of its attributes."""
    return '"encoding-type":"MuData"' in attrs


def align_modalities(datasets: Datasets, nodes: dict[str, Node], selector: Selector) -> dict[str, Node]:
    """Reorder the fields of several modalities, so that row i of each is cell i of the file.

    Each modality has its cells in an order of its own, which `obsmap` records. Fields that all belong to one modality
    stay as they are.
    """
    owners = {name: match["modality"] for name, node in nodes.items() if (match := _PER_CELL.fullmatch(node.path))}
    if len(set(owners.values())) < 2:
        return nodes
    rows: dict[str | None, Indices] = {}
    for name, modality in owners.items():
        if modality is None or modality in rows:
            continue
        places = datasets.plain(f"/obsmap/{modality}")
        own = datasets.values(places).reshape(-1).astype(np.int64) - 1 if places else np.array([-2])
        is_as_long = all(len(own) == len(other) for other in rows.values())
        if not is_as_long or ((own < -1) | (own >= nodes[name].shape[0])).any():
            datasets.refuse(f"/mod/{modality}", "its obsmap is missing, or does not fit it. Write it again with mudata")
            return nodes
        rows[modality] = own

    is_complete = np.all([own >= 0 for own in rows.values()], axis=0)
    if not is_complete.all():
        lacking = some([str(modality) for modality, own in rows.items() if (own < 0).any()])
        cause = f"{lacking} lacks {count(int((~is_complete).sum()), 'cell')} of {len(is_complete):,}"
        if selector.skip_incomplete:
            datasets.tree.skip("/obs", f"incomplete: {cause}")
        else:
            message = f"{cause}. Leave those out with --skip-incomplete, or name one modality's fields with -f."
            datasets.tree.scan.mistakes.append(
                Mistake(datasets.tree.file, message, replace(selector, skip_incomplete=True))
            )
    rows[None] = np.arange(len(is_complete))
    return nodes | {name: picked([nodes[name]], 0, rows[owner][is_complete]) for name, owner in owners.items()}


def read_picked(read_part: Callable[[Node, Box], Array], node: Node, structure: Picked, box: Box) -> Array:
    """Return a box of an array whose cells or genes have been put in another order."""
    axis = structure.axis
    values = np.full(tuple(map(len, box)), structure.fill, node.leaf.dtype if node.leaf.element == "number" else object)
    picks = structure.picks[as_slice(box[axis])]
    span = max(1, LIMITS.block_bytes * len(picks) // (cells(box) * node.element_bytes))
    for array in structure.arrays:
        places = np.flatnonzero((picks >= 0) & (picks < array.shape[axis]))
        places = places[picks[places].argsort()]
        for near in np.split(places, np.flatnonzero(np.diff(picks[places] // span)) + 1) if len(places) else ():
            wanted = picks[near]
            found = read_part(array, with_axis(box, axis, range(wanted[0], wanted[-1] + 1)))
            values.swapaxes(0, axis)[near] = found.swapaxes(0, axis)[wanted - wanted[0]]
        picks = picks - array.shape[axis]
    return values
