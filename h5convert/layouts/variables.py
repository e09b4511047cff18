"""Sources that hold different variables for the same steps: a folder for each variable, and a file for each day."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.hdf5.find.discover import Found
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
    return [Series(group, partner_glob([each.file for each in group], files[0].file)) for group in groups]


def partner_glob(files: Sequence[str], source: str) -> str:
    """From the working directory, or else from beside the first source: an output records no absolute path."""
    names = [short_path(file) for file in files]
    if not os.path.isabs(names[0]):
        return glob_for_files(names)
    base = os.path.commonpath([source, *files])
    below = glob_for_files([os.path.relpath(file, base) for file in files])
    return f"{os.path.relpath(base, os.path.dirname(source))}/{below}"


def check_pairs(files: Sequence[Declared], found: Found) -> None:
    """Refuse unless each source and its partners hold the same steps."""
    declared = {each.file: each for each in files}
    for partners in (*found.partners.values(), *([file] for file in found.companions.values())):
        for source, partner in zip(found.files, partners, strict=True):
            if source in declared and (partner not in declared or declared[partner].steps != declared[source].steps):
                raise Refused(
                    f"{short_path(source)} and {short_path(partner)} hold different variables, but not for the same "
                    "steps, so they can be neither joined nor paired. Convert each variable by itself."
                )
