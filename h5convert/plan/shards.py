"""Cuts a column into shards, and gives each a key: a hash of its encoding, and of where each of its rows comes from."""

import copy
import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import cached_property
from itertools import accumulate

from h5convert.common.digests import Hasher, digest
from h5convert.format.encoding import Encoding
from h5convert.format.kinds import kind_of
from h5convert.format.kinds.base import INDEX
from h5convert.format.manifest import Column
from h5convert.format.names import REVISION
from h5convert.model.boxes import Box, Piece, as_slice
from h5convert.model.catalog import Node
from h5convert.model.options import Options
from h5convert.model.structures import episodes_of, held_values, uneven_entries
from h5convert.plan.column_specs import ColumnSpec
from h5convert.plan.encodings import as_asked, check_storable, with_sizes

SourceIdentities = Mapping[str, str]
"""For each source file, a hash that changes when it does."""


class ColumnPlan:
    """A column, the pieces that fill it, and where its shards begin."""

    def __init__(self, spec: ColumnSpec, folder: str, options: Options, snug: bool = False) -> None:
        """With `snug`, a column of one shard gets no room to grow in its Zarr index."""
        self.name = spec.name
        self.pieces = spec.pieces
        self.starts = [0, *accumulate(piece.view.rows for piece in spec.pieces)]  # of each piece, and then the end
        self.rows = self.starts[-1]
        place = spec.pieces[0].node.place if spec.pieces else spec.name
        # Sizes go by the values as they are, whatever is then made of them.
        self._plain = Encoding(
            spec.element, spec.dtype, spec.shape, options.format, options.codec, options.chunk_size, None
        )
        encoding = replace(self._plain, image=spec.image)
        # What passes through a transform or a shuffle is not written from here.
        if spec.per != "row" and not options.transform and not (options.shuffle and spec.per == "sample"):
            encoding = as_asked(encoding, spec.name, place, options)
        self.encoding = with_sizes(encoding, options, self.rows if snug or options.format == "zarr" else None)
        check_storable(self.encoding, place)
        self.column = Column(folder, spec.per, self.rows, self.encoding, spec.enum, spec.attrs)
        self._shard_size = options.shard_size
        self.index: ColumnPlan | None = None  # of a lookup: the row of this column that each sample has

    def stored_as(self, column: Column) -> "ColumnPlan":
        """Return a plan of the same rows, written in the encoding of another column."""
        other = copy.copy(self)
        other.column, other.encoding = column, column.encoding
        return other

    def piece_bytes(self, piece: Piece) -> int:
        """Return the uncompressed size of a piece in the output, with its offsets and its index."""
        node, view, measured = piece
        parts = kind_of(self._plain).parts
        if node.structure and node.leaf.element == "sparse":
            if measured is None:  # as if the entries were spread evenly
                stored = math.prod(node.structure.parts[0].shape)
                entries = stored * view.rows * view.shape[0] // max(1, math.prod(node.shape))
                measured = entries * (parts["values"].row_bytes + parts["indices"].row_bytes)
            return measured + view.rows * INDEX.itemsize

        uneven = uneven_entries(node)
        elements = int(uneven.sizes(view.box[0]).sum()) if uneven else view.rows * math.prod(view.shape)
        if measured is not None:
            size = measured
        elif self.encoding.element == "number":
            size = elements * parts["values"].dtype.itemsize
        else:
            size = elements * node.element_bytes
        if "index" in parts:
            size += view.rows * parts["index"].row_bytes
        if "offsets" in parts:
            size += elements * INDEX.itemsize
        return size

    @cached_property
    def _byte_starts(self) -> list[int]:
        return [0, *accumulate(map(self.piece_bytes, self.pieces))]

    def bytes_before(self, row: int) -> int:
        """Return the uncompressed size of the rows before this one.

        Within a piece, rows count as equally large unless it knows better.
        """
        if self._plain.uniform:
            return row * kind_of(self._plain).parts["values"].row_bytes
        if row >= self.rows:
            return self._byte_starts[-1]
        at = bisect_right(self.starts, row) - 1
        piece = self.pieces[at]
        rows = row - self.starts[at]
        if uneven_entries(piece.node):
            return self._byte_starts[at] + self.piece_bytes(Piece(piece.node, piece.view.cut(0, rows)))
        size = self._byte_starts[at + 1] - self._byte_starts[at]
        return self._byte_starts[at] + size * rows // piece.view.rows

    @property
    def nbytes(self) -> int:
        return self.bytes_before(self.rows)

    @property
    def is_estimate(self) -> bool:
        """Whether `nbytes` rests on a guess at the length of text or sequences."""
        if self.encoding.element in ("number", "sparse"):
            return False
        return any(piece.measured is None and not piece.node.leaf.width for piece in self.pieces)

    @cached_property
    def firsts(self) -> range | list[int]:
        """The first row of each shard."""
        if self.encoding.shard_rows:
            return range(0, self.rows, self.encoding.shard_rows)
        firsts = []
        row = 0
        while row < self.rows:
            firsts.append(row)
            full = self.bytes_before(row) + self._shard_size
            last_fitting = bisect_right(range(self.rows + 1), full, lo=row, key=self.bytes_before) - 1
            row = max(row + 1, last_fitting)
        return firsts

    def bounds(self, number: int) -> tuple[int, int]:
        """Return the first row of a shard, and the row after its last."""
        is_last = number + 1 == len(self.firsts)
        return self.firsts[number], self.rows if is_last else self.firsts[number + 1]

    def place_of(self, row: int) -> str:
        """Where a row comes from, for a message."""
        return self.pieces[self.overlapping(row, row + 1).start].node.place

    def overlapping(self, start: int, stop: int) -> range:
        """The numbers of the pieces that hold these rows."""
        return range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))

    def keys(self, fingerprints: SourceIdentities) -> Iterator[str]:
        """Yield the key of each shard: a hash of all that decides its bytes, which its name and position do not."""
        return self._keys(map(self.bounds, range(len(self.firsts))), fingerprints)

    def key_of(self, start: int, stop: int, fingerprints: SourceIdentities) -> str:
        """Return the key that a shard of these rows would have."""
        return next(self._keys([(start, stop)], fingerprints))

    def _keys(self, shards: Iterable[tuple[int, int]], fingerprints: SourceIdentities) -> Iterator[str]:
        common = encoding_text(self.encoding).encode()
        texts: dict[int, PieceText] = {}  # of the latest piece, which the next shard may share
        for start, stop in shards:
            hasher = Hasher(common)
            for at in self.overlapping(start, stop):
                if at not in texts:
                    texts = {at: PieceText(self.pieces[at], fingerprints)}
                origin = self.starts[at]
                end = min(stop, self.starts[at + 1])
                hasher.update(texts[at].rows(max(start - origin, 0), end - origin).encode())
            yield hasher.hexdigest()


def encoding_text(encoding: Encoding) -> str:
    """Return the text that stands for an encoding in the key of a shard."""
    return json.dumps([REVISION, *astuple(encoding)])


class PieceText:
    """Describes where rows of one piece come from, for the key of a shard.

    What all its rows share is worked out once.
    """

    def __init__(self, piece: Piece, fingerprints: SourceIdentities) -> None:
        node, self._view, _ = piece
        self._episodes = episodes = episodes_of(node)
        if episodes:
            place = [_ranges(episodes.cropped.box), episodes.cropped.axes, episodes.axis]
            place += ["folded"] * episodes.is_fold
            self._shared = digest(json.dumps([_node_text(episodes.values, fingerprints), place]))
        else:
            box, *layout = self._view
            self._shared = json.dumps([_node_text(node, fingerprints), _ranges(box), layout])

    def rows(self, start: int, stop: int) -> str:
        """Describe some rows.

        Whole episodes are listed one by one, so that a key does not depend on how many share a piece.
        """
        runs = [[start, stop]]
        if self._episodes:
            runs = self._episodes.bounds[as_slice(self._view.box[0][start:stop])].tolist()
        return "".join(f"{self._shared} {first} {end};" for first, end in runs)


def _node_text(node: Node, fingerprints: SourceIdentities) -> str:
    if node.structure:
        parts = " ".join(_node_text(part, fingerprints) for part in node.structure.parts)
        recipe = node.structure.recipe()
        return f"{recipe} [{parts}]" if recipe else parts
    if node.file:
        return json.dumps([fingerprints[node.file], node.path, node.leaf.members])
    values = held_values(node)
    if values.dtype == object:
        return digest(b"".join(b"%d:%b" % (len(text), text) for text in values.flat))
    return digest(values.tobytes())


def _ranges(box: Box) -> list[tuple[int, int, int]]:
    return [(indices.start, len(indices), indices.step) for indices in box]
