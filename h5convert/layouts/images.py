"""The selection that reads a suggestion's image files as pictures."""

import contextlib
import json
from dataclasses import replace

from h5convert.errors import Refused
from h5convert.format import images
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.advice import Suggestion, suggest
from h5convert.layouts.sources import Sources
from h5convert.model.catalog import Node, Root
from h5convert.plan.select import with_casts

ON_COLOURS = (
    ":image gives the colours as Pillow does. For RGB frames that went to OpenCV's imencode as they were, "
    "as ALOHA's do, :image-bgr is right. `h5convert show OUT --png FILE` shows which it is"
)
_SHORTEST_IMAGE = 26  # bytes: a WebP file of one pixel


def holds_images(node: Node) -> bool:
    """Whether its first value begins as a JPEG, PNG or WebP file does."""
    leaf = node.leaf
    is_numbers = leaf.element == "number"
    if leaf.dtype != "|u1" or node.structure or 0 in node.shape or not node.placement.allows_a_glimpse:
        return False
    if (node.shape or (0,))[-1] < _SHORTEST_IMAGE if is_numbers else 0 < leaf.width < _SHORTEST_IMAGE:
        return False
    box = tuple(range(1) for _ in node.shape)
    with contextlib.suppress(Refused), Reader() as reader:  # the conversion will say what is wrong
        if is_numbers:
            return bool(images.format_of(reader.read(node, (*box[:-1], range(images.SIGNATURE_BYTES))).tobytes()))
        return bool(images.format_of(bytes(reader.read(node, box).item()[: images.SIGNATURE_BYTES])))
    return False


def with_images(sources: Sources, suggestion: Suggestion, skip_bad: bool) -> Suggestion | None:
    """If some of its fields hold image files: the same with `:image` for those, and if need be with `--ragged`."""
    selector, root = suggestion.selector, suggestion.first_root
    nodes = {name: root.nodes[name] for name in suggestion.plan.manifest.fields}
    uncast = {name: node for name, node in nodes.items() if node.spec < 0 or not selector.specs[node.spec].cast}
    names = [name for name, node in uncast.items() if holds_images(node)]
    if not names:
        return None
    cast = "image-bgr" if _is_from_aloha(root, names) else "image"
    side_arrays = [name for name in root.nodes if name not in nodes]
    mended = with_casts(selector, nodes, side_arrays, dict.fromkeys(names, cast))
    if mended is None:
        return None
    # Padding differs from file to file, and that may be all that was ragged.
    layout = suggestion.layout._replace(selector=replace(mended, ragged=False), typed=None, doubt=suggestion.doubt)
    with contextlib.suppress(Refused):
        return suggest(sources, [layout], skip_bad)[0]
    return None


def _is_from_aloha(root: Root, names: list[str]) -> bool:
    """Its recorder hands RGB frames to OpenCV, which takes them for BGR, so its files have red and blue swapped."""
    attrs = json.loads((root.attrs or {}).get("/", "{}"))
    return bool(attrs.get("compress")) and all("observations/images/" in root.nodes[name].path for name in names)
