"""Finds samples that were never written: rows of datasets that were created at their full size, and then not filled."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.words import count, shell_command
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box, Piece, as_slice, cells
from h5convert.model.catalog import Episodes, Node, Root, Scan
from h5convert.model.selector import Selector
from h5convert.model.structures import Categorical, EncodedText, ImageFiles, Masked, Runs, Unpacked
from h5convert.model.syntax import escape
from h5convert.plan.agreement import Objection
from h5convert.plan.column_specs import ColumnSpec
from h5convert.plan.select import Selection

_LEAST_BLANK_BYTES = 64 << 10  # at the end of a contiguous dataset. Fewer zeros may well be data


class _Blank(NamedTuple):
    """A run of samples of which no field was written."""

    field: "_NumberedField"  # in which it was found
    piece: Piece
    rows: range  # within the piece


def never_written(fields: Mapping[str, ColumnSpec], selector: Selector) -> Iterator[Objection | str]:
    """Yield an objection to the first samples of which no field was written or, if there are none, a warning for each
    field with gaps.
    """
    if blank := next(_blank_runs(fields), None):
        yield _objection(blank, [name for name, column in fields.items() if column.per == "sample"], selector)
        return
    for column in fields.values():
        if piece := next(filter(_has_gap_within, column.pieces), None):
            yield f"{piece.node.place}: some of its values were never written, and read as the fill value"


def without_blank_ends(selection: Selection, scans: Sequence[Scan]) -> list[Scan] | None:
    """Return the scans with each root cut after its last written sample, or None if no root ends in unwritten
    samples.
    """
    ends = {}
    for _, piece, rows in _blank_runs(selection.fields):
        if _ends_a_root(piece, rows):
            bounds = np.array([[0, rows.start]])
            ends[piece.node.file, piece.node.path] = Episodes(bounds, None, piece.node.place)

    def trimmed(root: Root) -> Root:
        found = (ends.get((node.file, node.path)) for node in root.nodes.values())
        end = next(filter(None, found), None)
        return root._replace(episodes=end) if end and not root.episodes else root

    return [replace(scan, roots=list(map(trimmed, scan.roots))) for scan in scans] if ends else None


def _ends_a_root(piece: Piece, rows: range) -> bool:
    view = piece.view
    return view.axis is not None and view.fold == 1 and rows.stop == view.rows


def _blank_runs(fields: Mapping[str, ColumnSpec]) -> Iterator[_Blank]:
    """Yield the runs of samples of which no field was written.

    HDF5 records which chunks were written, so zeros in a written chunk are samples like any other. But it stores a
    whole chunk or dataset once any of it is written. So where one field has a gap, another that holds nothing but its
    fill value over the whole gap counts as not written either.
    """
    per_sample = [_NumberedField(column) for column in fields.values() if column.per == "sample"]
    if not per_sample:
        return
    with Reader() as reader:

        def is_blank(rows: range) -> bool:
            return all(field.is_blank(rows, reader) for field in per_sample)

        largest = max(per_sample, key=lambda field: field.column.pieces[0].node.nbytes)
        for field in per_sample:
            for piece, first, rows in chain(field.gaps(), field.blank_ends(reader) if field is largest else ()):
                if is_blank(rows[-1:]):
                    # The last chunk before the gap may have been filled only in part, and another field may go further.
                    earliest = max(first, rows.start - _rows_in_a_chunk(piece) + 1)
                    starts = range(earliest, rows.start + 1 if is_blank(rows) else rows.stop)
                    stop = rows.start if starts.stop <= rows.start + 1 else rows.stop
                    start = starts[bisect_left(starts[:-1], True, key=lambda start: is_blank(range(start, stop)))]
                    yield _Blank(field, piece, range(start - first, rows.stop - first))


def _objection(blank: _Blank, fields: Sequence[str], selector: Selector) -> Objection:
    field, piece, rows = blank
    node, view, _ = piece
    names = list(dict.fromkeys([field.column.name, *fields]))
    if isinstance(node.structure, Runs):
        first = node.structure.bounds[view.box[0][rows.start], 0]
        return Objection(names, f"{node.place}: the episode from row {first:,} on was never written. Leave it out")
    if view.axis is None:
        return Objection(names, f"{node.place} was never written, nor was any other field of its sample. Leave it out")
    indices = view.box[view.axis][rows.start // view.fold : -(-rows.stop // view.fold)]
    were = "was" if len(rows) == 1 else "were"
    cause = (
        f"{node.place}: {count(len(rows), 'sample')} from row {indices.start:,} on {were} never written, and would "
        "hold nothing but the fill value"
    )
    if len(rows) == view.rows:
        return Objection(names, f"{cause}. Leave that source out")
    crop = f"[{':, ' * view.axis}{f':{indices.start}' if indices.start else f'{indices.stop}:'}]"
    remedies = []
    if _ends_a_root(piece, rows) and not selector.segments:
        remedies.append("--skip-incomplete leaves out such rows at the end of each segment")
    if len(field.column.pieces) > 1:
        remedies.append(f"The crop {crop} leaves them out too, but it would cut every segment")
    elif rows.start and rows.stop < view.rows:
        remedies.append(f"The crop {crop} keeps the rows before them, and [{indices.stop}:] those after them")
    elif selector.fields or selector.segments not in (None, "", "axis"):
        remedies.insert(0, f"Crop what is selected to the rows that were written, which here is {crop}")
    else:
        options = shell_command(word for name in names for word in ("-f", f"{escape(name)}{crop}"))
        remedies.insert(0, f"Crop each field, as in {options}")
    return Objection(names, ". ".join([cause, *remedies]))


class _NumberedField:
    """A field, whose rows are numbered across all of its pieces."""

    def __init__(self, column: ColumnSpec) -> None:
        self.column = column
        self._starts = [0, *accumulate(piece.view.rows for piece in column.pieces)]

    def gaps(self) -> Iterator[tuple[Piece, int, range]]:
        """Yield (piece, its first row in the output, rows) for each run of rows that HDF5 never allocated."""
        for piece, first in zip(self.column.pieces, self._starts, strict=False):
            for run in _unwritten_rows(piece):
                yield piece, first, range(first + run.start, first + run.stop)

    def blank_ends(self, reader: Reader) -> Iterator[tuple[Piece, int, range]]:
        """Yield, as `gaps` does, the zeros at the end of contiguous datasets, for which HDF5 does not record what was
        written.
        """
        for piece, first in zip(self.column.pieces, self._starts, strict=False):
            if (start := _abrupt_end(piece, reader)) is not None:
                yield piece, first, range(first + start, first + piece.view.rows)

    def is_blank(self, rows: range, reader: Reader) -> bool:
        """Return whether these rows hold nothing but the fill value."""
        for at in range(bisect_right(self._starts, rows.start) - 1, bisect_right(self._starts, rows.stop - 1)):
            piece, first = self.column.pieces[at], self._starts[at]
            own = range(max(0, rows.start - first), min(piece.view.rows, rows.stop - first))
            if any(run.start <= own.start and own.stop <= run.stop for run in _unwritten_rows(piece)):
                continue
            node = _stored(piece.node)
            if node.structure or node.placement.kind == "memory":
                return False
            fill = reader.fill_value(node) if node.leaf.element in ("number", "text") else None
            if not all(_is_filled_with(fill, reader.read(node, box)) for box in _boxes(piece, own)):
                return False
        return True


def _abrupt_end(piece: Piece, reader: Reader) -> int | None:
    """Return the row from which on a contiguous dataset holds only zeros, if the rows before it are dense. Otherwise
    return None.

    The slices of a scan do not count, because they fade in and out of an empty background.
    """
    node, view, _ = piece
    placement = node.placement
    is_plain_array = placement.kind == "contiguous" and placement.direct and not (placement.stamp or node.structure)
    if not is_plain_array or node.leaf.element != "number" or node.nbytes <= _LEAST_BLANK_BYTES:
        return None
    if view.axis != 0 or view.fold > 1 or view.rows < 3:
        return None

    def density(row: int) -> float:
        """The share of values that are not zero, in a line through the middle of a row."""
        along, *others = view.cut(row, row + 1).box
        middle = [each[len(each) // 2 :][:1] for each in others[:-1]]
        values = reader.read(node, (along, *middle, *others[-1:]))
        return np.count_nonzero(values) / max(1, values.size)

    if density(view.rows - 1) or density(0) <= 0.5:
        return None
    start = bisect_left(range(view.rows), True, key=lambda row: not density(row))
    blank_bytes = cells(view.cut(start, view.rows).box) * node.element_bytes
    return start if view.rows - start > 1 and blank_bytes >= _LEAST_BLANK_BYTES and density(start - 1) > 0.5 else None


def _stored(node: Node) -> Node:
    """Return the dataset from which a node's values are computed row by row."""
    while isinstance(node.structure, Unpacked | Categorical | Masked | ImageFiles | EncodedText):
        node = node.structure.parts[0]
    return node


def _unwritten_rows(piece: Piece) -> list[range]:
    """Return the runs of a piece's rows that lie wholly in unwritten chunks."""
    node, view = _stored(piece.node), piece.view
    if isinstance(node.structure, Runs) and not node.structure.index:
        return _unwritten_episodes(node.structure, view.box[0])
    if not node.placement.has_gaps or node.structure:
        return []
    by_axis = [_within(indices, gaps) for indices, gaps in zip(view.box, node.placement.unwritten, strict=False)]
    is_scalar = not node.rank
    if is_scalar or any(runs == [range(len(indices))] for runs, indices in zip(by_axis, view.box, strict=False)):
        return [range(view.rows)]
    runs = by_axis[view.axis] if view.axis is not None and view.axis < len(by_axis) else []
    return [range(run.start * view.fold, run.stop * view.fold) for run in runs]


def _unwritten_episodes(runs: Runs, episodes: range) -> list[range]:
    """Return the samples that lie wholly in unwritten chunks, for a field whose samples are whole episodes."""
    starts, stops = runs.bounds[as_slice(episodes)].T
    gaps = _unwritten_rows(Piece(runs.values, runs.cropped.along(runs.axis)))
    inside = (np.flatnonzero((gap.start <= starts) & (starts < stops) & (stops <= gap.stop)) for gap in gaps)
    return [range(each[0], each[0] + 1) for each in inside if len(each)]


def _within(indices: range, gaps: tuple[range, ...]) -> list[range]:
    """Return, for each gap, the positions of the `indices` that lie in it."""
    rising = indices if indices.step > 0 else indices[::-1]
    runs = [range(bisect_left(rising, gap.start), bisect_left(rising, gap.stop)) for gap in gaps]
    if indices.step < 0:
        runs = [range(len(indices) - run.stop, len(indices) - run.start) for run in runs]
    return [run for run in runs if run]


def _has_gap_within(piece: Piece) -> bool:
    """Return whether a piece may hold fill values.

    It does not if a crop leaves out the rows that were never written.
    """
    if isinstance(runs := piece.node.structure, Runs):
        rows = runs.cropped.along(runs.axis).cut(int(runs.bounds.min(initial=0)), int(runs.bounds.max(initial=0)))
        return _has_gap_within(Piece(runs.values, rows))
    placement = _stored(piece.node).placement
    if not placement.has_gaps or placement.is_uncounted:  # the reader warns of those
        return False
    by_axis = zip(piece.view.box, placement.unwritten, strict=False)
    return not any(placement.unwritten) or any(_within(indices, gaps) for indices, gaps in by_axis)


def _rows_in_a_chunk(piece: Piece) -> int:
    chunks, view = _stored(piece.node).placement.chunks, piece.view
    return chunks[view.axis] * view.fold if view.axis is not None and view.axis < len(chunks) else 1


def _boxes(piece: Piece, rows: range) -> Iterator[Box]:
    """Yield these rows of the stored dataset as boxes.

    The first is a single row, which mostly shows that they are not blank.
    """
    node = _stored(piece.node)
    view = piece.view._replace(box=(*piece.view.box, *map(range, node.shape[len(piece.view.box) :])))
    if view.axis is None:
        yield view.box
        return
    start, stop = rows.start // view.fold, -(-rows.stop // view.fold)
    step = max(1, LIMITS.block_bytes // max(1, cells(view.cut(0, 1).box) * node.element_bytes))
    yield view.cut(start, start + 1).box
    for first in range(start + 1, stop, step):
        yield view.cut(first, min(first + step, stop)).box


def _is_filled_with(fill: object, values: Array) -> bool:
    """Return whether all values are the fill value.

    Sequences have none, and are empty where they were never written.
    """
    if fill is None or (values.dtype == object and not fill):
        return not any(map(len, values.flat))
    return bool(np.all((values == fill) | (values != values)))
