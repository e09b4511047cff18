"""How the format grows: an output lists the features that a reader must know, and any other key may be ignored."""

from collections.abc import Mapping
from typing import Any

from h5convert.errors import Damaged, Refused

PLAIN_VERSION = 1  # of an output that needs no feature, which every release reads
FEATURES_VERSION = 2  # of one that lists features. Releases that know of no such list refuse it by this number

KNOWN_FEATURES = {
    "images": "a column's `encoding` has `image`: its rows are image files, which stand for their pixels",
    "tiles": "a column's `encoding` has `tile`: its part `values` holds tiles",
    "linked": "a column has `link`: its values lie in the HDF5 files that the manifest's `links` names",
    "shuffled": "samples lie in another order than that of the segments; see the table `source_index`",
    "sparse": "a column has the element `sparse`",
    "splits": "the samples belong to several splits, which must not be mixed unasked; see the table `splits`",
}


def format_version(features: list[str]) -> int:
    return FEATURES_VERSION if features else PLAIN_VERSION


def refuse_if_newer(content: Mapping[str, Any], location: str) -> None:
    """Raise if a manifest needs more than this release can do."""
    features = content.get("features", [])
    unknown = [name for name in features if name not in KNOWN_FEATURES]
    if unknown:
        names = " and ".join(map(repr, unknown))
        raise Refused(f"{location}: a newer h5convert wrote this output, which needs {names}. Upgrade h5convert.")
    version = content["format_version"]
    if version > format_version(features):
        raise Damaged(
            f"{location}: a newer h5convert wrote this output: its format version {version} is newer than this one "
            "reads. Upgrade h5convert."
        )
