"""Whether the numbers of several files mean the same: their genes, columns, categories and coordinates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from h5convert.common.words import short_path
from h5convert.layouts.conventions.base import Labels
from h5convert.layouts.recognise import Declared
from h5convert.model.catalog import Scan


class Disagreement(NamedTuple):
    message: str
    is_fatal: bool


def disagreements(files: Sequence[Declared], scans: Sequence[Scan]) -> Iterator[Disagreement]:
    """One for each kind of label that differs, as far as it concerns a field that is converted."""
    left_out = {scan.file for scan in scans if scan.bad or not scan.roots}
    first = next((scan for scan in scans if scan.roots and not scan.bad), None)
    if first is None:
        return
    converted = {f"{node.full_path}/" for root in first.roots for node in root.nodes.values()}
    seen: dict[str, tuple[str, Labels]] = {}
    told = set()
    for file, reading, _ in files:
        for labels in () if file in left_out else reading.labels:
            first_file, expected = seen.setdefault(labels.what, (file, labels))
            if labels.in_order == expected.in_order or labels.what in told:
                continue
            told.add(labels.what)
            concerned = tuple(f"{path}/" for path in expected.paths)
            if any(path.startswith(concerned) for path in converted):
                yield _describe(first_file, expected, file, labels)


def _describe(first_file: str, expected: Labels, file: str, labels: Labels) -> Disagreement:
    is_reordered = labels.in_any_order == expected.in_any_order
    how = "are in another order" if is_reordered else "differ"
    message = (
        f"the {labels.what} {how}: {short_path(first_file)} has {expected.preview}, "
        f"and {short_path(file)} has {labels.preview}"
    )
    remedy = labels.remedy or ("Write them in one order, or convert them apart." if is_reordered else "")
    return Disagreement(f"{message}. {remedy}" if remedy else message, is_fatal=bool(remedy))
