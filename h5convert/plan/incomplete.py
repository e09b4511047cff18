"""`--skip-incomplete`: leaves out the roots that lack a field, and records each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from h5convert.common.words import some
from h5convert.errors import Skipped
from h5convert.model.catalog import Root, Scan
from h5convert.model.selector import Selector
from h5convert.plan.roles import Axes, Role, by_length


def without_incomplete(scans: Sequence[Scan], selector: Selector) -> tuple[list[Scan], list[Skipped]]:
    """The scans that have a root left, and what was left out."""
    required = _required([root for scan in scans for root in scan.roots], selector)
    remaining = []
    skipped = []
    for scan in scans:
        skipped += [_record(scan.file, root.path, root.lacks) for root in scan.incomplete]
        roots = []
        for root in scan.roots:
            if lacks := [name for name in required if name not in root.nodes]:
                skipped.append(_record(scan.file, root.path, lacks))
            else:
                roots.append(root)
        if roots:
            remaining.append(replace(scan, roots=roots))
    return remaining, skipped


def _required(roots: Sequence[Root], selector: Selector) -> list[str]:
    """The fields that half of the roots have, or more. For a rarer one, most of the data would be dropped."""
    counts = Counter(name for root in roots for name in root.nodes)
    usual = [name for name, count in counts.items() if len(roots) <= 2 * count < 2 * len(roots)]
    axes = Axes(selector)
    if selector.fields or not axes.has_rows:
        return usual

    def is_field(name: str) -> bool:
        holder = next(root for root in roots if name in root.nodes)
        return by_length(axes, holder)[name] is not Role.SIDE

    return list(filter(is_field, usual))


def _record(file: str, path: str, lacks: Sequence[str]) -> Skipped:
    return Skipped(file, path, f"incomplete: it lacks {some([repr(name) for name in lacks])}")
