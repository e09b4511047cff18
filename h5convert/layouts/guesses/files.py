"""Inputs in some files, and their targets in others: `train_x.h5` and `train_y.h5`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from h5convert.layouts.conventions.base import FieldOption
from h5convert.layouts.guesses.contents import Contents, Datasets, largest, length
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.patterns import SPLIT, split_in, stem, target_in
from h5convert.layouts.variables import partner_glob
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector
from h5convert.model.syntax import parse_field

_MOST_SERIES = 4


def paired_files(contents: Contents) -> list[Layout]:
    """Files that hold other datasets, with as many rows of another shape, have more fields for the same samples."""
    series: dict[frozenset[str], list[int]] = {}  # the positions of the files that hold these paths
    for position, file in enumerate(contents.files):
        series.setdefault(frozenset(file), []).append(position)
    if not 1 < len(series) <= _MOST_SERIES or not _have_names_of_their_own(list(series)):
        return []
    if not _belong_together([[contents.files[position] for position in each] for each in series.values()]):
        return []

    own = contents.as_long_as_main()
    fields = [FieldOption(node.path[1:]).option() for node in own]
    for positions in list(series.values())[1:]:
        glob = partner_glob([contents.locations[position] for position in positions], contents.locations[0])
        fields += [FieldOption(path[1:]).option(glob) for path in contents.files[positions[0]]]
    selector = Selector(tuple(fields), contents.keep_all_but(own))
    return [Layout("files that hold different fields of the same rows", selector, Confidence.CERTAIN)]


def _have_names_of_their_own(series: Sequence[frozenset[str]]) -> bool:
    """Names that differ in a number or in a split alone are those of other episodes, not of other fields."""
    blanked = [{stem(SPLIT.sub("*", path)) for path in paths} for paths in series]
    return all(blanked) and len(set().union(*blanked)) == sum(map(len, blanked))


def _belong_together(series: Sequence[Sequence[Datasets]]) -> bool:
    """Whether the k-th files all have the same number of rows. Rows of one shape may be classes instead."""
    for first, *partners in zip(*series, strict=False):
        main = largest(first.values())
        theirs = [node for partner in partners for node in partner.values()]
        if not main.shape or any(length(node) != length(main) for node in theirs):
            return False
        if all(node.shape == main.shape for node in theirs) and len(series[0]) == 1:
            return False
    return True


def targets_after_inputs(scans: Sequence[Scan], selector: Selector) -> Layout | None:
    """Files that hold the same datasets, where the names of half of them say that those are the others' targets."""
    if len(scans) % 2 or any(len(scan.roots) != 1 for scan in scans) or any(spec.file for spec in selector.specs):
        return None
    folder = os.path.commonprefix([scan.file for scan in scans]).rpartition("/")[0]  # noqa: RUF071 (it may be a URL)
    names = {scan.file: os.path.splitext(scan.file[len(folder) :])[0] for scan in scans}
    targets = [file for file, name in names.items() if target_in(name)]
    if 2 * len(targets) != len(scans):
        return None
    inputs = [file for file, name in names.items() if not target_in(name)]

    def keys(files: Sequence[str]) -> list[object]:
        return [(re.findall(r"[0-9]+", names[file]), split_in(names[file])) for file in files]

    contents = Contents.of(scans)
    if contents is None or keys(inputs) != keys(targets):
        return None
    if not selector.fields:
        rows = contents.as_long_as_main()
        selector = replace(
            selector,
            fields=tuple(FieldOption(node.path[1:]).option() for node in rows),
            keep=contents.keep_all_but(rows),
        )
    glob = partner_glob(targets, inputs[0])
    word = target_in(names[targets[0]])
    fields = []
    for spec in map(parse_field, selector.fields):
        crop = "".join(re.findall(r"\[[:, *]+\]", spec.text))
        name = word if len(selector.fields) == 1 else f"{word}/{spec.name}"
        fields.append(FieldOption(spec.path, crop, name).option(glob))
    description = "inputs in some files, and their targets in others"
    return Layout(description, replace(selector, fields=(*selector.fields, *fields)), Confidence.LIKELY)
