"""Checks the versions of AnnData's encodings, and gives the numbered members of the newest their real names.

With `compat="0.14"`, a data frame has the members `column_0`, `column_1` and so on, and a dict has `item_0`. A list
beside them holds their names. The rest of h5convert sees only those names, as it does in the files of older versions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5g

from h5convert.common.words import decode

INDEX = "_index"  # the name of a data frame's index, unless it has one of its own
_USUAL_VERSIONS = ("0.1.0", "0.2.0")
_KNOWN_VERSIONS = {"dataframe": (*_USUAL_VERSIONS, "0.3.0")} | dict.fromkeys(
    ("anndata", "raw", "csr_matrix", "csc_matrix", "nullable-integer", "nullable-boolean", "nullable-string-array"),
    ("0.1.0",),
)


class _Numbering(NamedTuple):
    prefix: str  # of the members
    listing: str  # the dataset of their names
    attribute: str  # which may hold the names instead


_NUMBERED = {
    ("dataframe", "0.3.0"): _Numbering("column", "columns", "df:columns"),
    ("dict", "0.2.0"): _Numbering("item", "keys", "dict:keys"),
}


def unknown_encoding(attrs: Mapping[str, Any]) -> str:
    """Return why an AnnData element with these attributes cannot be read safely, or an empty string if it can."""
    kind, version = str(attrs.get("encoding-type")), attrs["encoding-version"]
    known = _KNOWN_VERSIONS.get(kind, _USUAL_VERSIONS)
    if version in known:
        return ""
    return (
        f"it is a {kind} of the encoding-version {version}, and this h5convert knows only {', '.join(known)}. "
        "Upgrade h5convert, or write the file with an older anndata"
    )


def stored_names(group: h5g.GroupID) -> dict[str, str] | None:
    """Map the real names of a group's members to their numbered names. Return None if they are not numbered."""
    if not h5a.exists(group, b"encoding-version"):
        return None
    element = h5py.Group(group)
    attrs = element.attrs
    numbering = _NUMBERED.get((_text(attrs.get("encoding-type")), _text(attrs["encoding-version"])))
    if numbering is None:
        return None
    listed = attrs[numbering.attribute] if numbering.attribute in attrs else element[numbering.listing][()]
    names = [_text(name).replace("/", "%2F") or INDEX for name in np.ravel(listed)]
    if len(set(names)) < len(names):
        raise ValueError(f"its {numbering.listing} has a name twice")
    return {name: f"{numbering.prefix}_{number}" for number, name in enumerate(names)}


def _text(value: object) -> str:
    return decode(value) if isinstance(value, bytes) else str(value)
