"""Reads arrays whose cells or genes have been put in another order."""

from collections.abc import Callable

import numpy as np

from h5convert.common.memory import Array
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, as_slice, cells, with_axis
from h5convert.model.catalog import Node
from h5convert.model.structures import Picked


def read(read_part: Callable[[Node, Box], Array], node: Node, structure: Picked, box: Box) -> Array:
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
