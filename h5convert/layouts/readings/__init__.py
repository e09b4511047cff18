"""Readings of files that declare nothing: all that their structure allows, scored by the same measures.

A reading is a *grouping* of the datasets into like *units*, and a *cut* of each unit into samples. Names decide only
what is a split, what is paired with what, and which flags end episodes.
"""

from collections.abc import Sequence

from h5convert.layouts.readings.contents import Contents
from h5convert.layouts.readings.cuts import Cut, cuts
from h5convert.layouts.readings.groupings import Grouping, by_file, by_siblings
from h5convert.layouts.readings.measures import measures
from h5convert.layouts.readings.pairs import paired_datasets, paired_files

CLOSE = 1  # points between two readings
_MARGIN = 2.5  # points behind the best. A reading that is further behind makes no sense


def groupings_of(contents: Contents) -> list[Grouping]:
    found = [by_file(contents), *by_siblings(contents), *paired_datasets(contents), *paired_files(contents)]
    return [grouping for grouping in found if grouping.is_usable]


def ranked(groupings: Sequence[Grouping]) -> list[Cut]:
    """The readings that make sense, the best first. Of equals, the plainer comes first."""
    found = [cut for grouping in groupings for cut in cuts(grouping)]
    scored = [cut._replace(measures=tuple(measures(cut))) for cut in found]
    if not scored:
        return []
    best = max(scored, key=lambda cut: cut.score)

    def behind(cut: Cut) -> float:
        """People often mean these, when the first is not theirs: flat rows, one split, or its units cut otherwise."""
        points = best.score - cut.score
        is_usual = cut.is_flat or cut.grouping.alone or (cut.grouping is best.grouping and not cut.needs)
        is_plausible = cut.is_flat or cut.grouping.alone or (cut.samples > 1 and not cut.is_of_points)
        return CLOSE + (points - CLOSE) / 6 if is_usual and is_plausible and points > CLOSE else points

    distinct: dict[object, Cut] = {}
    for cut in sorted(scored, key=behind):
        paths = frozenset(cut.grouping.member(name).node.path for name in cut.takes)
        distinct.setdefault((paths, cut.samples, cut.axis), cut)
    return [cut for cut in distinct.values() if behind(cut) <= _MARGIN]
