"""The text that is hashed into a shard's key: its encoding, and where each of its rows comes from."""

import json
from collections.abc import Mapping
from dataclasses import astuple

from h5convert.common.digests import digest
from h5convert.format.encoding import Encoding
from h5convert.format.names import REVISION
from h5convert.model.boxes import Box, Piece, as_slice
from h5convert.model.catalog import Node
from h5convert.model.structures import episodes_of, held_values

SourceIdentities = Mapping[str, str]
"""For each source file, a hash that changes when it does."""


def encoding_text(encoding: Encoding) -> str:
    return json.dumps([REVISION, *astuple(encoding)])


class PieceText:
    """Describes rows of one piece. What all its rows share is worked out once."""

    def __init__(self, piece: Piece, fingerprints: SourceIdentities) -> None:
        node, self._view, _ = piece
        self._episodes = episodes = episodes_of(node)
        if episodes:
            place = [_ranges(episodes.cropped.box), episodes.cropped.axes, episodes.axis]
            self._shared = digest(json.dumps([_node_text(episodes.values, fingerprints), place]))
        else:
            box, *layout = self._view
            self._shared = json.dumps([_node_text(node, fingerprints), _ranges(box), layout])

    def rows(self, start: int, stop: int) -> str:
        """Whole episodes are listed one by one, so that a key does not depend on how many of them share a piece."""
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
