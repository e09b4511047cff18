"""Finds samples that were never written: the rows of datasets that were made ahead, and then not filled."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import count, shell_command
from h5convert.hdf5.read.reader import Reader
from h5convert.model.boxes import Box, Piece, cells
from h5convert.model.catalog import Node
from h5convert.model.structures import Categorical, EncodedText, ImageFiles, Masked, Unpacked
from h5convert.model.syntax import escape
from h5convert.plan.acceptance import Objection
from h5convert.plan.column_specs import ColumnSpec

BLOCK_BYTES = 4 << 20  # that are compared with the fill value at a time
_MOST_CROPS = 3  # in a message


def never_written(fields: Mapping[str, ColumnSpec]) -> Iterator[Objection | str]:
    """An objection to the first samples of which no field was written, or else a warning for each field with gaps.

    Only HDF5's own record of a gap raises the question, so zeros that were written are samples like any other. But
    HDF5 stores a whole chunk or dataset once any of it is written. There, a field that holds nothing but its fill
    value over the whole gap counts as not written either.
    """
    with_gaps = {
        name: _Field(column)
        for name, column in fields.items()
        if any(_stored(piece.node).placement.has_gaps for piece in column.pieces)
    }
    if not with_gaps:
        return
    per_sample = [_Field(column) for column in fields.values() if column.per == "sample"]
    with Reader() as reader:

        def is_blank(rows: range) -> bool:
            return all(field.is_blank(rows, reader) for field in per_sample)

        for field in (field for field in with_gaps.values() if field.column.per == "sample"):
            for piece, first, rows in field.gaps():
                if is_blank(rows):
                    # The last chunk before the gap may have been filled only in part.
                    earliest = max(first, rows.start - _rows_in_a_chunk(piece) + 1)
                    starts = range(rows.start, earliest - 1, -1)
                    blank = bisect_right(starts[1:], False, key=lambda start: not is_blank(range(start, rows.start)))
                    names = list(dict.fromkeys([field.column.name, *(each.column.name for each in per_sample)]))
                    yield _objection(names, piece, range(starts[blank] - first, rows.stop - first))
                    return
    for field in with_gaps.values():
        for piece in field.column.pieces:
            if _has_gap_within(piece):
                yield f"{piece.node.place}: some of its values were never written, and read as the fill value"
                break


def _objection(names: list[str], piece: Piece, rows: range) -> Objection:
    """`rows` are counted within the piece."""
    node, view, _ = piece
    if view.axis is None:
        return Objection(names, f"{node.place} was never written, nor was any other field of its sample. Leave it out")
    indices = view.box[view.axis][rows.start // view.fold : -(-rows.stop // view.fold)]
    cause = (
        f"{node.place}: {count(len(rows), 'sample')} from row {indices.start:,} on were never written, and would hold "
        "nothing but the fill value"
    )
    if not indices.start:
        crop = f"{indices.stop}:" if indices.stop < node.shape[view.axis] else ""
    else:
        crop = f":{indices.start}"
    if not crop:
        return Objection(names, f"{cause}. Leave that source out")
    options = (("-f", f"{escape(name)}[{':, ' * view.axis}{crop}]") for name in names[:_MOST_CROPS])
    return Objection(
        names, f"{cause}. Crop each field, as in {shell_command(word for each in options for word in each)}"
    )


class _Field:
    """A column, by the numbers of its rows."""

    def __init__(self, column: ColumnSpec) -> None:
        self.column = column
        self._starts = [0, *accumulate(piece.view.rows for piece in column.pieces)]

    def gaps(self) -> Iterator[tuple[Piece, int, range]]:
        """Each run of rows that HDF5 has no storage for: its piece, that piece's first row, and the run."""
        for piece, first in zip(self.column.pieces, self._starts, strict=False):
            for run in _unwritten_rows(piece):
                yield piece, first, range(first + run.start, first + run.stop)

    def is_blank(self, rows: range, reader: Reader) -> bool:
        """Whether these rows hold nothing but the fill value."""
        for at in range(bisect_right(self._starts, rows.start) - 1, bisect_right(self._starts, rows.stop - 1)):
            piece, first = self.column.pieces[at], self._starts[at]
            own = range(max(0, rows.start - first), min(piece.view.rows, rows.stop - first))
            if any(run.start <= own.start and own.stop <= run.stop for run in _unwritten_rows(piece)):
                continue
            node = _stored(piece.node)
            if node.structure or node.placement.kind == "memory":
                return False
            fill = reader.fill_value(node) if node.leaf.element == "number" else None
            if not all(_is_filled_with(fill, reader.read(node, box)) for box in _boxes(piece, own)):
                return False
        return True


def _stored(node: Node) -> Node:
    """The dataset whose rows a node's values are computed from, one by one."""
    while isinstance(node.structure, Unpacked | Categorical | Masked | ImageFiles | EncodedText):
        node = node.structure.parts[0]
    return node


def _unwritten_rows(piece: Piece) -> list[range]:
    """The runs of a piece's rows that lie wholly in gaps."""
    node, view = _stored(piece.node), piece.view
    if not node.placement.has_gaps or node.structure:
        return []
    by_axis = [_within(indices, gaps) for indices, gaps in zip(view.box, node.placement.unwritten, strict=False)]
    is_scalar = not node.rank
    if is_scalar or any(runs == [range(len(indices))] for runs, indices in zip(by_axis, view.box, strict=False)):
        return [range(view.rows)]
    runs = by_axis[view.axis] if view.axis is not None and view.axis < len(by_axis) else []
    return [range(run.start * view.fold, run.stop * view.fold) for run in runs]


def _within(indices: range, gaps: tuple[range, ...]) -> list[range]:
    """For each gap, the positions in `indices` of those that lie in it."""
    rising = indices if indices.step > 0 else indices[::-1]
    runs = [range(bisect_left(rising, gap.start), bisect_left(rising, gap.stop)) for gap in gaps]
    if indices.step < 0:
        runs = [range(len(indices) - run.stop, len(indices) - run.start) for run in runs]
    return [run for run in runs if run]


def _has_gap_within(piece: Piece) -> bool:
    """Whether a piece may hold fill values. It does not if a crop leaves out the rows that were never written."""
    placement = _stored(piece.node).placement
    if not placement.has_gaps or placement.is_uncounted:  # the reader warns of those
        return False
    by_axis = zip(piece.view.box, placement.unwritten, strict=False)
    return not any(placement.unwritten) or any(_within(indices, gaps) for indices, gaps in by_axis)


def _rows_in_a_chunk(piece: Piece) -> int:
    chunks, view = _stored(piece.node).placement.chunks, piece.view
    return chunks[view.axis] * view.fold if view.axis is not None and view.axis < len(chunks) else 1


def _boxes(piece: Piece, rows: range) -> Iterator[Box]:
    """These rows of the stored dataset, in blocks. The first is a single row, which mostly settles the question."""
    node = _stored(piece.node)
    view = piece.view._replace(box=(*piece.view.box, *map(range, node.shape[len(piece.view.box) :])))
    if view.axis is None:
        yield view.box
        return
    start, stop = rows.start // view.fold, -(-rows.stop // view.fold)
    step = max(1, BLOCK_BYTES // max(1, cells(view.cut(0, 1).box) * node.element_bytes))
    yield view.cut(start, start + 1).box
    for first in range(start + 1, stop, step):
        yield view.cut(first, min(first + step, stop)).box


def _is_filled_with(fill: object, values: Array) -> bool:
    """Text and sequences, which have no `fill`, are empty where they were never written."""
    if fill is None:
        return not any(map(len, values.flat))
    return bool(np.all((values == fill) | (values != values)))
