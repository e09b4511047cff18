"""Inputs in some files, and their targets in others: `train_x.h5` and `train_y.h5`."""

from collections.abc import Sequence

from h5convert.layouts.conventions.base import Field
from h5convert.layouts.guesses.contents import Contents, Datasets, largest, length
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.patterns import SPLIT, stem
from h5convert.layouts.variables import partner_glob
from h5convert.model.selector import Selector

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
    fields = [Field(node.path[1:]).option() for node in own]
    for positions in list(series.values())[1:]:
        glob = partner_glob([contents.locations[position] for position in positions], contents.locations[0])
        fields += [Field(path[1:]).option(glob) for path in contents.files[positions[0]]]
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
