"""Keeps data from being converted twice when one source reaches another by a virtual dataset or an external link."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from h5convert.common.words import short_path
from h5convert.errors import Skipped
from h5convert.model.catalog import Scan
from h5convert.model.selector import SHARED_DATA
from h5convert.plan.agreement import Objection
from h5convert.plan.column_specs import ColumnSpec
from h5convert.storage.paths import resolved

BORROWED = "converted through "  # how the record of a source that was left out begins
_NEARLY_ALL = 0.99  # of a file's bytes. The files behind a virtual dataset often have a few settings besides


def without_borrowed(scans: Sequence[Scan]) -> tuple[list[Scan], list[Skipped]]:
    """Leave out each source whose data another source holds as well.

    Return the scans that stay, and a record of the rest.
    """
    takers: dict[str, dict[str, int]] = {}  # by the real path of a file: the bytes that each source takes from it
    for scan in scans:
        for file, nbytes in _borrowed_by(scan).items():
            takers.setdefault(file, {})[scan.file] = nbytes
    left_out: dict[str, Skipped] = {}
    for scan in scans if takers else ():
        taken = {file: size for file, size in takers.get(resolved(scan.file), {}).items() if file not in left_out}
        own = sum(node.nbytes for root in scan.roots for node in root.nodes.values())
        if taken and max(taken.values()) >= _NEARLY_ALL * own:
            reason = f"{BORROWED}{os.path.basename(max(taken, key=taken.__getitem__))}, which holds the same data"
            left_out[scan.file] = Skipped(scan.file, "", reason)
    return [scan for scan in scans if scan.file not in left_out], list(left_out.values())


def _borrowed_by(scan: Scan) -> Counter[str]:
    """Return the bytes that a source takes from each other file, by that file's real path."""
    borrowed = Counter(scan.borrowed)
    if any(scan.depends.values()):
        for node in (node for root in scan.roots for node in root.nodes.values() if node.placement.home):
            borrowed[node.placement.home] += node.nbytes
    by_real_path: Counter[str] = Counter()
    for file, nbytes in borrowed.items():
        by_real_path[resolved(file)] += nbytes
    del by_real_path[resolved(scan.file) if borrowed else ""]
    return by_real_path


def reached_twice(scans: Sequence[Scan], fields: Mapping[str, ColumnSpec]) -> Iterator[Objection]:
    """Yield an objection if a source takes rows from another source, which has further data and so could not be left
    out.
    """
    borrowers = [(scan, borrowed) for scan in scans if (borrowed := _borrowed_by(scan))]
    sources = {resolved(scan.file): scan.file for scan in scans} if borrowers else {}
    for scan, borrowed in borrowers:
        shared = [file for file in borrowed if file in sources]
        own = sum(node.nbytes for root in scan.roots for node in root.nodes.values())
        # A small dataset that is reached by a link is rather a shared setting.
        is_mapped = any(resolved(file) in shared for file in scan.borrowed)
        if is_mapped or 2 * sum(borrowed[file] for file in shared) > own:
            yield Objection(
                [*fields, SHARED_DATA],
                f"{short_path(scan.file)} takes its data from {short_path(sources[shared[0]])}, which is a source too, "
                "so those samples would come twice. Name only one of the two",
            )
            return
