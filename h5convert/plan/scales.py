"""Notices fields whose stored numbers are not yet their values, or mean different things in different sources."""

from collections.abc import Iterable, Iterator, Sequence

from h5convert.common.words import some
from h5convert.model.catalog import Node, Root
from h5convert.model.scales import CLOCK

_COEFFICIENTS = ("scale_factor", "add_offset")


def packed_fields(roots: Iterable[Root]) -> list[str]:
    """The names that have a scale factor or an offset which has not been applied."""
    nodes = ((name, node) for root in roots for name, node in root.nodes.items() if node.scale)
    return list({name: None for name, node in nodes if any(key in _COEFFICIENTS for key, _ in node.scale)})


def packing_note(roots: Iterable[Root], fields: Iterable[str]) -> str | None:
    wanted = set(fields)
    packed = [repr(name) for name in packed_fields(roots) if name in wanted]
    if not packed:
        return None
    return f"the values of {some(packed)} are packed, and stay as stored; --decode applies scale_factor and add_offset"


def differences(roots: Sequence[Root], names: Iterable[str]) -> Iterator[str]:
    """A warning for each of these fields whose packing or units are not the same in all roots."""
    for name in names:
        first = roots[0].nodes[name]
        other = next((root.nodes[name] for root in roots if root.nodes[name].scale != first.scale), None)
        if other:
            yield _difference(name, first, other)


def _difference(name: str, first: Node, other: Node) -> str:
    ours = dict(first.scale)
    theirs = dict(other.scale)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]

    def stated(scale: dict[str, str]) -> str:
        return ", ".join(f"{key} {scale[key]}" if key in scale else f"no {key}" for key in keys)

    are_times = all(" since " in scale.get("units", "") for scale in (ours, theirs))
    if are_times or not any(key in CLOCK for key in keys):
        remedy = "--decode brings them to one scale"
    else:
        remedy = "Convert them apart, or bring them to one unit in a transform"
    return (
        f"the numbers of {name!r} do not mean the same in all sources: {first.place} has {stated(ours)}, "
        f"but {other.place} has {stated(theirs)}. {remedy}"
    )
