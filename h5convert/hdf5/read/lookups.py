"""Reads the index of a lookup, and checks that each of its numbers names a row of the table."""

from collections.abc import Callable

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import Refused
from h5convert.model.boxes import Box
from h5convert.model.catalog import Node
from h5convert.model.structures import RowNumbers

_LARGEST_INDEX = 2**62


def read_row_numbers(read: Callable[[Node, Box], Array], lookup: RowNumbers, box: Box) -> Array:
    """Return the row numbers in a box. `read` reads the values of a node."""
    given = read(lookup.index, box) if lookup.index else np.arange(box[0].start, box[0].stop, box[0].step)
    with np.errstate(invalid="ignore"):
        whole = given.astype(np.int64)  # MATLAB stores its indices as floats
        is_whole = (whole == given) & (np.abs(given) < _LARGEST_INDEX)
    rows = whole // lookup.divisor + lookup.shift
    is_wrong = ~is_whole | (rows < 0) | (rows >= lookup.rows)
    if not is_wrong.any():
        return np.asarray(rows + lookup.first)

    at = np.unravel_index(is_wrong.argmax(), given.shape)
    row = max((indices[int(place)] for indices, place in zip(box, at, strict=True)), default=0)
    cause = f"it names row {rows[at]:,}" if is_whole[at] else f"it holds {given[at]}, which is no row"
    place = f"{lookup.index.place}: row {row:,}" if lookup.index else f"{lookup.table.place}: sample {row:,}"
    counts_from_one = lookup.index and not lookup.shift and rows[at] == lookup.rows
    remedy = (
        "If it counts from 1, subtract 1, as in TABLE[INDEX - 1]"
        if counts_from_one
        else "Mend the index, or the lookup"
    )
    raise Refused(f"{place}: {cause} of {lookup.table.full_path}, which has {lookup.rows:,} rows. {remedy}.")
