"""Cuts each root into segments, and each of its fields into pieces."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from h5convert.common import globs
from h5convert.common.memory import Indices
from h5convert.common.words import count, format_shape, shell_command
from h5convert.errors import Refused
from h5convert.model.boxes import Cropped, Piece, RowBox, as_slice
from h5convert.model.catalog import Node, Root
from h5convert.model.selector import FixableRefusal
from h5convert.model.structures import Runs, SparseMatrix, fold_of
from h5convert.plan.lookups import LookupColumn
from h5convert.plan.roles import Extent, Role, Roles

_SMALL_EPISODE = 1 << 20  # stacked episodes up to this size are read many at a time


class Cutter:
    """Cuts roots one after another, and collects the pieces of each field and the length of each segment."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._axes = roles.axes
        self._row_fields = roles.named(Role.ROW)
        self._tables = roles.named(Role.TABLE)
        self._whole_segments = roles.axes.selector.sample == "segment"
        self.pieces: dict[str, list[Piece]] = {name: [] for name, role in roles.of.items() if role is not Role.SIDE}
        self.lookups: dict[str, LookupColumn] = {}  # by field. `pieces` has their tables
        self.lengths: list[int] = []  # the samples in each segment
        self.episodes: list[int] = []  # the segments in each root
        self.filtered = 0  # episodes that fail a --where
        self.warnings: list[str] = []

    def add(self, root: Root) -> None:
        all_lengths = self._segment_rows(root)
        kept = _passing(root, len(all_lengths))
        lengths = [all_lengths[episode] for episode in kept.tolist()] if root.verdicts else all_lengths
        self.filtered += len(all_lengths) - len(lengths)
        self.episodes.append(len(lengths))
        self.lengths += [1] * len(lengths) if self._whole_segments else lengths
        runs = _joined(np.stack([kept, kept + 1], axis=1)) if root.verdicts else [[0, len(lengths)]]
        bounds = root.episodes.bounds[kept] if root.episodes else None
        before = {name: len(pieces) for name, pieces in self.pieces.items()} if self._tables else {}
        for name, pieces in self.pieces.items():
            node = root.nodes[name]
            cropped = self._axes.cropped(node)
            role = self._roles.of[name]
            if role is Role.TABLE:
                continue
            if role is Role.WHOLE:
                found = [Piece(node, cropped.whole())]
            elif role is Role.EPISODE:
                found = [Piece(node, view) for view in _cut(self._episode_view(node, cropped, len(all_lengths)), runs)]
            else:
                found = self._row_pieces(node, cropped, bounds, runs)
            if node.structure:
                found = [part for piece in found for part in _fitted(piece)]
            pieces += found
        for name in self._tables:
            self._add_lookup(root, name, before, sum(lengths))

    def _add_lookup(self, root: Root, name: str, before: dict[str, int], rows: int) -> None:
        """Add a root's table, and its row numbers. `before` counts the pieces that each field had without this root."""
        node, selector = root.nodes[name], self._axes.selector
        spec, cropped = selector.specs[node.spec], self._axes.cropped(node)
        assert spec.lookup
        if not cropped.axes or cropped.marked is not None:
            raise Refused(f"{node.place}: -f {spec.text!r} picks rows along the first axis of an array, with no *.")
        column = self.lookups.setdefault(name, LookupColumn(spec, spec.lookup))
        table = Piece(node, cropped.along(0))
        if column.is_new(table):
            self.pieces[name] += _fitted(table)
        if index := spec.lookup.by:
            if index.name not in self.pieces:
                raise Refused(
                    f"{root.place}: -f {spec.text!r} needs one dataset as its index, with an integer for each row."
                )
            column.add_by_index(table, self.pieces[index.name][before[index.name] :])
        elif root.episodes or selector.segments or self._whole_segments:
            raise Refused(
                f"{root.place}: -f {spec.text!r}: `_row` counts the rows of a root, so it does not go with episodes "
                "or with --sample segment. Name a dataset as the index."
            )
        else:
            column.add_by_row(table, rows)

    def _segment_rows(self, root: Root) -> list[int]:
        """Return the number of rows in each segment of a root."""
        if not self._axes.has_rows:
            return [1]
        extent = self._extent(root)
        rows = extent[-1]
        if self._axes.stacked:
            return [rows] * extent[0]
        if not root.episodes:
            return [rows]
        bounds, flagged, place = root.episodes
        if flagged not in (None, rows):
            raise Refused(
                f"{place}: there are {flagged:,} flags for {rows:,} rows. "
                "Crop the flags as the fields are cropped, as in --segments 'ends:done[:-1]'. "
                "If these are the rows at which episodes stop, use stops: in place of ends:."
            )
        if bounds.size and bounds.max() > rows:
            raise Refused(
                f"{place}: the offset {bounds.max():,} leaves the array, which has {rows:,} rows. "
                "Give the dataset that holds the boundaries of these fields' episodes."
            )
        lengths: list[int] = (bounds[:, 1] - bounds[:, 0]).tolist()
        if left := rows - sum(lengths):
            cause = "no episode covers" if self._axes.selector.segments else "nothing was written to"
            self.warnings.append(f"{place}: {cause} {left:,} of the {rows:,} rows; they are left out")
        return lengths

    def _extent(self, root: Root) -> Extent:
        """Return the extent that all row fields of a root share, and refuse them if they differ."""
        nodes = [root.nodes[name] for name in self._row_fields]
        extents = []
        for node in nodes:
            extent = self._axes.extent(node)
            if extent is None:
                raise Refused(
                    f"{node.place}: the shape {format_shape(node.shape)} has no sample axis, unlike in other "
                    "segments. Leave it out with --exclude, or store it as a side array with --keep."
                )
            extents.append(extent)
            if extent != extents[0]:
                raise self._unequal(root, nodes[0], node)
        return extents[0]

    def _unequal(self, root: Root, first: Node, other: Node) -> Refused:
        axes = self._axes
        lengths = [" x ".join(map(str, axes.extent(node) or ())) for node in (first, other)]
        cause = f"{first.place} has {lengths[0]} rows, but {other.place} has {lengths[1]}"
        if axes.selector.fields:
            return Refused(
                f"{cause}. Crop one, as in 'x[:-1]'; give one value for the whole segment with 'x[None]'; "
                "make one sample of every so many rows with --fold; or store one as a side array with --keep."
            )
        rows = axes.extent(max(root.nodes.values(), key=lambda node: node.nbytes))
        odd = [globs.escape(name) for name in self._row_fields if axes.extent(root.nodes[name]) != rows]
        return FixableRefusal(
            f"{cause}; in the first segment they are equally long. If no rows are missing, store the odd one as "
            f"a side array: {shell_command(['--keep', odd[0]])}",
            replace(axes.selector, keep=(*axes.selector.keep, *odd)),
        )

    def _episode_view(self, node: Node, cropped: Cropped, episodes: int) -> RowBox:
        axis = self._axes.episode_axis(cropped)
        if axis is None or cropped.shape[axis] != episodes:
            raise Refused(
                f"{node.place}: the shape {format_shape(cropped.shape)} fits neither the rows nor the "
                f"{count(episodes, 'episode')}. Crop it, or store it as a side array with --keep."
            )
        return cropped.along(axis)

    def _row_pieces(self, node: Node, cropped: Cropped, bounds: Indices | None, runs: list[list[int]]) -> list[Piece]:
        """Return the pieces of a dataset that hold the episodes which are kept.

        If episodes lie end to end, `bounds` has the rows of the kept ones. If they are stacked on an axis, `runs` has
        their numbers.
        """
        axis = self._axes.row_axis(cropped)
        assert axis is not None
        if self._axes.stacked:
            stacks = _cut(cropped.along(0), runs)
            return [Piece(node, view) for stack in stacks for view in self._stacked_views(node, cropped, axis, stack)]
        rows = cropped.along(axis)
        if bounds is None:
            return [Piece(node, rows)]
        if self._whole_segments:
            return _whole_episodes(node, cropped, axis, bounds)
        return [Piece(node, rows.cut(start, stop)) for start, stop in _joined(bounds)]

    def _stacked_views(self, node: Node, cropped: Cropped, axis: int, episodes: RowBox) -> list[RowBox]:
        if self._whole_segments:
            return [episodes]
        rows = cropped.along(axis)
        row_shape = rows.shape[1:]
        if axis == 1 and node.nbytes <= _SMALL_EPISODE * cropped.shape[0]:
            return [episodes._replace(shape=row_shape, fold=rows.rows)]
        boxes = (episodes.cut(episode, episode + 1).box for episode in range(episodes.rows))
        return [RowBox(box, rows.axis, row_shape) for box in boxes]


def _passing(root: Root, episodes: int) -> Indices:
    """Return the numbers of the episodes that pass every `--where`."""
    kept = np.arange(episodes)
    for condition, passes in root.verdicts:
        if len(passes) != episodes:
            raise Refused(
                f"{root.place}: --where {condition!r} has {len(passes):,} values for {count(episodes, 'episode')}, and "
                "needs one for each. To choose among rows, convert them all, and use ds.select with a mask."
            )
        kept = kept[passes[kept]]
    return kept


def _cut(view: RowBox, runs: list[list[int]]) -> list[RowBox]:
    return [view.cut(start, stop) for start, stop in runs]


def _whole_episodes(node: Node, cropped: Cropped, axis: int, bounds: Indices) -> list[Piece]:
    """Return pieces in which each episode is one row. Many share a piece, unless their sizes have to be measured."""
    if len(bounds) < 2 or node.leaf.element != "number" or node.entry_shape:
        return [Piece(node, cropped.part(axis, start, stop).whole()) for start, stop in bounds.tolist()]
    runs = Runs(node, cropped, axis, bounds)
    lengths = runs.lengths(range(len(bounds)))
    common = int(lengths[0]) if (lengths == lengths[0]).all() else None
    return list(runs.pieces(range(len(bounds)), common))


def _joined(bounds: Indices) -> list[list[int]]:
    """Join episodes that touch into runs. There is always one run, so that an empty root still gives a type."""
    if not len(bounds):
        return [[0, 0]]
    gap_follows = bounds[1:, 0] != bounds[:-1, 1]
    starts = bounds[np.append(True, gap_follows), 0]
    stops = bounds[np.append(gap_follows, True), 1]
    runs: list[list[int]] = np.stack([starts, stops], axis=1).tolist()
    return runs


def _fitted(piece: Piece) -> Iterator[Piece]:
    """Check that a structure can give the rows of a piece, and yield that piece, or its parts if it is ragged."""
    node, view, _ = piece
    if isinstance(node.structure, SparseMatrix):
        if view.axis is None or view.fold > 1 or view.shape != (len(view.box[1 - view.axis]),):
            raise Refused(
                f"{node.place}: a sample of a sparse matrix is one of its rows or columns. "
                "Crop it with slices alone, as in 'X[:, :100]', or store it as side arrays with --keep."
            )
    elif node.entry_shape and (view.axis is None or view.shape):
        raise Refused(
            f"{node.place}: its entries are arrays of their own, so a sample must be one entry. "
            "Take it row by row, with no crop but a slice; or store it as a side array with --keep."
        )
    if isinstance(node.structure, Runs) and node.structure.index:
        yield from node.structure.pieces(view.box[0])
    elif (fold := fold_of(node)) and node.leaf.element != "number":  # the sizes of text are measured row by row
        yield from (Piece(fold.values, fold.entry(*each)) for each in fold.bounds[as_slice(view.box[0])].tolist())
    elif fold:
        yield from fold.pieces(view.box[0], node.entry_shape[0])
    else:
        yield piece
