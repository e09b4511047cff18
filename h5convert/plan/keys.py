"""The text that is hashed into a shard's key.

Outputs on disk hold these keys, and a shard whose key changes is written again. So every character is spelled out
here. That much of it looks like Python is history, and must not follow Python or our classes when those change.
"""

from collections.abc import Iterable, Mapping

from h5convert.common.digests import digest
from h5convert.common.memory import Array
from h5convert.format.columns import Encoding
from h5convert.format.names import REVISION
from h5convert.model.boxes import Piece, RowBox, as_slice
from h5convert.model.catalog import Node
from h5convert.model.structures import Runs, episodes_of, held_values

_KEY_VERSION = 1

Fingerprints = Mapping[str, str]
"""For each source file, a hash that changes when it does."""


def encoding_text(encoding: Encoding) -> str:
    codec = "None" if encoding.codec is None else _quoted(encoding.codec)
    coding = encoding.image
    image = f" image {coding.axes} {'bgr' if coding.bgr else 'rgb'} {coding.codec or ''}" if coding else ""
    tile = f" tile {_numbers(encoding.tile)}" if encoding.tile else ""
    return (
        f"{_KEY_VERSION} {REVISION} Encoding(element={_quoted(encoding.element)}, dtype={_quoted(encoding.dtype)}, "
        f"shape={_numbers(encoding.shape)}, format={_quoted(encoding.format)}, codec={codec}, "
        f"chunk_bytes={_number(encoding.chunk_bytes)}, shard_rows={_number(encoding.shard_rows)}){image}{tile}"
        f"{' linked' if encoding.linked else ''}"
    )


class PieceText:
    """Spells rows of one piece. What all its rows share is worked out once."""

    def __init__(self, piece: Piece, fingerprints: Fingerprints) -> None:
        self._piece = piece
        self._episodes = episodes_of(piece.node)
        self._node = _node_text(self._episodes.values if self._episodes else piece.node, fingerprints)

    def rows(self, start: int, stop: int) -> str:
        view = self._piece.view
        if self._episodes:
            return "".join(self._each_episode(self._episodes, view.box[0][start:stop]))
        return f"{self._node} {_view_text(view)} {start} {stop};"

    def _each_episode(self, episodes: Runs, indices: range) -> list[str]:
        """Each is spelled as a piece of its own, so keys do not depend on how many episodes share one."""
        cropped = episodes.cropped
        axis = cropped.axes[episodes.axis]
        assert axis is not None
        rows = cropped.box[axis]
        # There may be millions, so all is spelled beforehand but the two ends of an episode's range.
        ends = "\0"
        boxes = [_range(indices) for indices in cropped.box]
        boxes[axis] = f"range({ends})" if rows.step == 1 else f"range({ends}, {rows.step})"
        before, after = _tuple(boxes).split(ends)
        head = f"{self._node} ({before}"
        lengths = episodes.lengths(indices).tolist()
        tails = {length: f"{after}, None, {_numbers(episodes.entry_shape(length))}, 1) 0 1;" for length in set(lengths)}
        starts, stops = (rows.start + rows.step * episodes.bounds[as_slice(indices)]).T.tolist()
        return [
            f"{head}{start}, {stop}{tails[length]}" for start, stop, length in zip(starts, stops, lengths, strict=True)
        ]


def _node_text(node: Node, fingerprints: Fingerprints) -> str:
    if node.structure:
        parts = " ".join(_node_text(part, fingerprints) for part in node.structure.parts)
        recipe = node.structure.recipe()
        return f"{recipe} [{parts}]" if recipe else parts
    if node.file:
        members = _tuple([_quoted(member) for member in node.leaf.members])
        return f"{fingerprints[node.file]} {_quoted(node.path)} {members}"
    values = held_values(node)
    return digest(_strings(values).encode() if values.dtype == object else values.tobytes())


def _view_text(view: RowBox) -> str:
    box = _tuple([_range(indices) for indices in view.box])
    return f"({box}, {_number(view.axis)}, {_numbers(view.shape)}, {view.fold})"


def _strings(values: Array) -> str:
    """An object array of bytes, as nested lists."""
    if values.ndim == 0:
        return _bytes(values.item())
    if values.ndim == 1:
        return f"[{', '.join(map(_bytes, values))}]"
    return f"[{', '.join(map(_strings, values))}]"


def _bytes(data: bytes) -> str:
    return "b" + _quoted(data.decode("latin-1"))


def _quoted(text: str) -> str:
    """In ASCII with backslash escapes; between single quotes, unless double ones spare an escape."""
    escaped = text.encode("unicode_escape").decode("ascii")
    if "'" in text and '"' not in text:
        return f'"{escaped}"'
    return "'" + escaped.replace("'", "\\'") + "'"


def _range(indices: range) -> str:
    if indices.step == 1:
        return f"range({indices.start}, {indices.stop})"
    return f"range({indices.start}, {indices.stop}, {indices.step})"


def _number(number: int | None) -> str:
    return "None" if number is None else f"{number:d}"


def _numbers(numbers: Iterable[int | None]) -> str:
    return _tuple([_number(number) for number in numbers])


def _tuple(items: list[str]) -> str:
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"
