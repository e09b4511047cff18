"""pandas frames: times, and text with its encoding and its missing values, as pandas gives them."""

import re

import numpy as np

from h5convert.hdf5.conventions.text import text_encoding
from h5convert.hdf5.file.datasets import Datasets
from h5convert.model.catalog import Attrs, Node, number_leaf
from h5convert.model.structures import EncodedText, Unpacked

_TIME = re.compile(r"(?P<kind>datetime64|timedelta64)(\[(?P<unit>s|ms|us|ns)(,.*)?\])?")
_ORDINAL_OF_1970 = 719_163
_USUAL_MARKER = "nan"


def times(datasets: Datasets, attrs: Attrs, node: Node) -> Node | None:
    """Return the node of times, durations or dates, which pandas stores as integers.

    Times with a zone are given in UTC.
    """
    if node.leaf.element != "number" or node.leaf.dtype[1] != "i":
        return None
    if members := node.leaf.members:
        kind = attrs.get("index_kind" if members == ("index",) else f"{members[0]}_dtype")
    else:
        kind = attrs.get("value_type") or attrs.get("kind")
    time = _TIME.fullmatch(str(kind))
    if not (time or kind == "date") or not datasets.attribute_of_group(node.path, "pandas_type"):
        return None
    dtype = f"{time['kind']}[{time['unit'] or 'ns'}]" if time else "datetime64[D]"
    offset = None if time else np.int64(-_ORDINAL_OF_1970)
    return node.made_by(Unpacked(node, node.leaf.dtype, "<i8", offset=offset), number_leaf(np.dtype(dtype)))


def text(datasets: Datasets, node: Node, attrs: Attrs | None = None) -> Node | None:
    """Return the node of text that needs decoding: it is not UTF-8 or, given its dataset's `attrs`, may have missing
    values.
    """
    if node.leaf.element != "text" or not datasets.attribute_of_group(node.path, "pandas_type"):
        return None
    encoding = text_encoding(datasets.attribute_of_group(node.path, "encoding")) or "utf-8"
    marker = None if attrs is None else _marker(datasets, node, attrs)
    if encoding in ("utf-8", "ascii") and marker is None:
        return None
    return node.made_by(EncodedText(node, encoding, in_letters=False, missing=marker), node.leaf)


def _marker(datasets: Datasets, node: Node, attrs: Attrs) -> str | None:
    """Return the text that stands for a missing value. Since pandas 3.1 each column has its own marker, or none."""
    column = node.leaf.members[0] if node.leaf.members else ""
    own = f"{column}_nan_rep" if column else "nan_rep"
    if own in attrs:
        return attrs[own] or None
    if column in ("", "index"):
        return _USUAL_MARKER
    if datasets.attribute_of_group(node.path, "data_col_nan_rep"):
        return None
    return str(datasets.attribute_of_group(node.path, "nan_rep") or _USUAL_MARKER)
