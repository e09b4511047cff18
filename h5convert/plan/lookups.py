"""Lookup fields: each distinct table is stored once, and each sample gets the number of its row among them all."""

import math

import numpy as np

from h5convert.common.words import format_shape
from h5convert.errors import Refused
from h5convert.format.encoding import type_name
from h5convert.model.boxes import Piece, crop
from h5convert.model.catalog import Node
from h5convert.model.structures import RowNumbers, categories_of, row_numbers
from h5convert.model.syntax import FieldSpec, Lookup


class LookupColumn:
    """The tables of one lookup field so far, and the pieces of its row numbers."""

    def __init__(self, spec: FieldSpec, lookup: Lookup) -> None:
        self.lookup = lookup
        self.numbers: list[Piece] = []
        self._spec = spec
        self._firsts: dict[tuple[str, str], int] = {}  # of each table's rows, by its file and path
        self._rows = 0

    def is_new(self, table: Piece) -> bool:
        """Note a root's table, and return whether no earlier root had the same one."""
        key = (table.node.file, table.node.path)
        if key in self._firsts:
            return False
        self._firsts[key] = self._rows
        self._rows += table.view.rows
        return True

    def add_by_index(self, table: Piece, index: list[Piece]) -> None:
        """Add the row numbers that these pieces of the index dataset give."""
        for node, view, _ in index:
            is_number = node.leaf.element == "number" and np.dtype(node.leaf.dtype).kind in "iuf"
            if not is_number or node.entry_shape or categories_of(node) or math.prod(view.shape) != 1:
                found = "categorical" if categories_of(node) else type_name(node.leaf.element, node.leaf.dtype)
                raise Refused(
                    f"{node.place}: -f {self._spec.text!r} needs one integer for each sample here, and this is "
                    f"{found} {format_shape(node.shape)}. Name another index."
                )
            self.numbers.append(Piece(self._node(table, node, node.shape), view._replace(shape=())))

    def add_by_row(self, table: Piece, rows: int) -> None:
        """Add the row numbers of a root's samples, which `_row` counts."""
        self.numbers.append(Piece(self._node(table, None, (rows,)), crop((rows,)).along(0)))

    def _node(self, table: Piece, index: Node | None, shape: tuple[int, ...]) -> Node:
        first = self._firsts[table.node.file, table.node.path]
        _, divisor, shift = self.lookup
        return row_numbers(RowNumbers(index, divisor, shift, table.node, table.view.rows, first), shape)
