"""Sources that hold different variables for the same steps: a folder for each variable, and a file for each day."""

from collections.abc import Sequence
from typing import NamedTuple

from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.layouts.patterns import glob_for_files
from h5convert.layouts.recognise import Declared


class Series(NamedTuple):
    """The files of one set of variables."""

    files: list[Declared]
    glob: str


def series_of(files: Sequence[Declared]) -> list[Series]:
    """Two or more, if the files fall into series of equally many that each have a main variable of their own."""
    by_main: dict[str, list[Declared]] = {}
    for each in files:
        by_main.setdefault(each.reading.main, []).append(each)
    groups = list(by_main.values())
    if len(groups) < 2 or len(set(map(len, groups))) > 1 or not all(each.steps for each in files):
        return []
    holders = [main for group in groups for field in group[0].reading.fields if (main := field.path) in by_main]
    if len(holders) > len(groups):  # they hold the same variables, and only which is the largest differs
        return []
    for own, *partners in zip(*groups, strict=True):
        for partner in partners:
            if partner.steps != own.steps:
                raise Refused(
                    f"{short_path(own.file)} holds {own.reading.main} and {short_path(partner.file)} holds "
                    f"{partner.reading.main}, but not for the same steps, so they can be neither joined nor paired. "
                    "Convert each variable by itself."
                )
    return [Series(group, glob_for_files([short_path(each.file) for each in group])) for group in groups]
