"""Text that is not stored as UTF-8 strings: that of pandas in another encoding, and netCDF's arrays of letters."""

import codecs

import h5py
import numpy as np
from h5py import h5d

from h5convert.common.memory import Array, objects
from h5convert.common.words import encode
from h5convert.errors import BadSource
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Read
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.model.boxes import Box
from h5convert.model.catalog import Attrs, Node, Placement, single
from h5convert.model.clocks import Undecodable
from h5convert.model.structures import EncodedText

NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"  # how the name of such a dimension scale begins


def join_letters(dataset: h5d.DatasetID, attrs: Attrs, node: Node) -> Node | None:
    """Return the node of the strings that a netCDF array of letters spells, where xarray would join them.

    Raises Undecodable.
    """
    if node.leaf.element != "text" or node.leaf.width != 1 or node.leaf.members or not node.shape:
        return None
    if "_Encoding" not in attrs and not _last_axis_only_spells(dataset):
        return None
    stated = single(attrs.get("_Encoding", "utf-8"))
    encoding = text_encoding(stated)
    if encoding is None:
        raise Undecodable(f"its _Encoding {stated!r} is none that Python knows")
    *shape, length = node.shape
    stored = node.placement
    return node._replace(
        shape=tuple(shape),
        leaf=node.leaf._replace(width=max(1, length)),
        placement=Placement(stored.kind, stored.itemsize, stored.chunks[:-1], stored.filters),
        address=None,
        structure=EncodedText(node, encoding, in_letters=True),
    )


def _last_axis_only_spells(dataset: h5d.DatasetID) -> bool:
    """Return whether the last dimension of a dataset has no coordinate, and is used only by arrays of letters."""
    letters = h5py.Dataset(dataset)
    try:
        dimension = letters.dims[letters.ndim - 1][0]
        users = [(letters.file[reference], axis) for reference, axis in dimension.attrs["REFERENCE_LIST"].tolist()]
    except (IndexError, *HDF5_ERRORS):  # it has no dimensions
        return False
    has_coordinate = not str(attributes.value(dimension.id, "NAME")).startswith(NO_VARIABLE)
    return not has_coordinate and all(user.dtype == "S1" and axis == user.ndim - 1 for user, axis in users)


def text_encoding(name: object) -> str | None:
    """Return Python's own name for a text encoding, or None if this is no such encoding."""
    try:
        "".encode(str(name))  # which refuses the codecs that are not for text
    except (LookupError, ValueError):
        return None
    return codecs.lookup(str(name)).name


def read_text(read_part: Read, node: Node, text: EncodedText, box: Box) -> Array:
    """Return the strings in a box, as UTF-8."""
    if text.in_letters:
        letters = np.ascontiguousarray(read_part(text.stored, (*box, range(text.stored.shape[-1]))), "S1")
        strings = letters.view(f"S{letters.shape[-1]}") if letters.size else np.zeros(letters.shape[:-1], "S1")
    else:
        strings = read_part(text.stored, box)
    if text.missing is not None:
        strings = np.where(strings == text.missing.encode(text.encoding, "replace"), b"", strings)
        if text.encoding == "utf-8":
            return strings
    try:
        recoded = [encode(string.decode(text.encoding, "surrogateescape")) for string in strings.ravel().tolist()]
    except UnicodeError as error:
        raise BadSource(node.file, node.full_path, f"its text is not in {text.encoding}: {error}.") from None
    return objects(recoded).reshape(tuple(map(len, box)))
