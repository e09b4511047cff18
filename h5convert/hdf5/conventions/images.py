"""Datasets that `:image` marks as image files: bytes of variable length, or rows that are padded with zeros."""

import math
from collections.abc import Callable

import numpy as np

from h5convert.common.memory import Array, objects
from h5convert.errors import BadSource
from h5convert.format import images
from h5convert.model.boxes import Box
from h5convert.model.catalog import Leaf, Node, Placement
from h5convert.model.structures import ImageFiles


def find(node: Node, field: str) -> Node | None:
    """Return a node whose values are image files, or None if this dataset does not hold bytes."""
    leaf = node.leaf
    if leaf.dtype not in ("|u1", "|i1") or leaf.element == "sparse" or node.entry_shape:
        return None
    files = ImageFiles(node, field)
    if not files.in_rows:
        return node.made_by(files, Leaf("bytes", width=leaf.width))
    if not node.shape:
        return None
    *shape, width = node.shape
    stored = node.placement
    return node._replace(
        shape=tuple(shape),
        leaf=Leaf("bytes", members=leaf.members, width=max(1, width)),
        placement=Placement(
            stored.kind, width, stored.chunks[: len(shape)], stored.filters, stamp=stored.stamp, copy=stored.copy
        ),
        address=None,
        values=None,
        structure=files,
    )


def read(read_part: Callable[[Node, Box], Array], node: Node, structure: ImageFiles, box: Box) -> Array:
    """Return the image files in a box, each checked and without its padding."""
    stored = structure.stored
    if structure.in_rows:
        values = read_part(stored, (*box, range(stored.shape[-1])))
        elements = list(values.reshape(math.prod(map(len, box)), -1))
    else:
        elements = read_part(stored, box).reshape(-1).tolist()
    files = []
    try:
        for each in elements:
            # Text of a fixed width has lost its last zeros, and those of a WebP file belong to it.
            data = each.ljust(stored.leaf.width, b"\0") if isinstance(each, bytes) else each.tobytes()
            files.append(images.without_padding(data))
    except images.BadImage as error:
        place = np.unravel_index(len(files), tuple(map(len, box)))
        row = ", ".join(str(indices[at]) for indices, at in zip(box, place, strict=True))
        cause = f"{f'row {row}' if box else 'the value'} of the field {structure.field!r} {error}"
        remedy = "Mend it, crop it away, or leave this file out with --skip-bad"
        if structure.in_rows and not files and not images.format_of(data):
            remedy += f". If these are pixels, leave :image out; --codec {structure.field}=png compresses them"
        raise BadSource(node.file, node.full_path, f"{cause}. {remedy}.") from None
    return objects(files).reshape(tuple(map(len, box)))
