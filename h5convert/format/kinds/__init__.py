"""The kinds of column. Each is a class that knows which files a shard has, and how to write and read its rows.

A new kind is a module here with a subclass of `Kind`, and an entry in `KINDS`.
"""

import functools

from h5convert.format.encoding import Encoding
from h5convert.format.kinds import dense, images, linked, ragged, sparse, tiles
from h5convert.format.kinds.base import Kind

KINDS: tuple[type[Kind], ...] = (  # the first that claims an encoding stores it
    sparse.Sparse,
    images.Images,
    tiles.Tiled,
    linked.LinkedFiles,
    linked.LinkedArrays,
    dense.Dense,
    ragged.RaggedArrays,
    ragged.Strings,
)


@functools.lru_cache(maxsize=4096)
def kind_of(encoding: Encoding) -> Kind:
    """Return the kind of a column with this encoding. To read rows, call its `open`."""
    return next(kind for kind in KINDS if kind.claims(encoding))(encoding)
