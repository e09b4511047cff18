"""From what each file declares, and the options that were given, to one selection for them all."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from h5convert.common import globs
from h5convert.common.words import shell_command, short_path, some
from h5convert.errors import Refused
from h5convert.hdf5.discover import Found
from h5convert.layouts.conventions.base import FieldOption, Reading
from h5convert.layouts.patterns import partner_glob
from h5convert.model.selector import FixableRefusal, Selector

ByFile = Mapping[str, Reading]


def combine(readings: ByFile, given: Selector) -> tuple[Reading, Selector]:
    """The reading of them all, whose warnings name their files, and its selection."""
    if len(readings) > 1 and all(each.in_many_files for each in readings.values()):
        readings = {file: each.like(each.in_many_files or each) for file, each in readings.items()}
    first, *partners = _by_variable(readings)
    reading = _shared(first, given)
    selector = select(reading, given)
    taken = {field.path for field in reading.fields}
    for series in partners:
        theirs, glob = _shared(series, given), partner_glob(list(series), next(iter(readings)))
        fields = [field for field in theirs.fields if field.path not in taken]
        taken.update(field.path for field in fields)
        selector = replace(selector, fields=(*selector.fields, *(field.option(glob) for field in fields)))
        note = f"{some([field.path for field in fields])} is read from {glob}, for the same steps"
        warnings = [*reading.warnings, *theirs.warnings]
        if unpaired := [path for path in theirs.side_arrays if path not in reading.side_arrays]:
            warnings.append(f"left out of {glob}, because it is no field: {some(unpaired)}")
        reading = replace(reading, notes=(*reading.notes, note), warnings=tuple(warnings))
    return reading, selector


def _by_variable(readings: ByFile) -> list[ByFile]:
    """Several series, if equally many files hold each main variable: a folder for each, and a file for each day."""
    by_main: dict[str, dict[str, Reading]] = {}
    for file, reading in readings.items():
        by_main.setdefault(reading.main, {})[file] = reading
    if len(set(map(len, by_main.values()))) > 1 or not all(each.steps for each in readings.values()):
        return [readings]
    # Files may also hold the same variables, and differ only in which is the largest.
    held = [field.path for each in by_main.values() for field in next(iter(each.values())).fields]
    return [readings] if sum(path in by_main for path in held) > len(by_main) else list(by_main.values())


def check_pairs(readings: ByFile, found: Found) -> None:
    """Refuse unless each source and its partners hold the same steps."""
    for partners in (*found.partners.values(), *([file] for file in found.companions.values())):
        for source, partner in zip(found.files, partners, strict=True):
            if source in readings and (partner not in readings or readings[partner].steps != readings[source].steps):
                raise Refused(
                    f"{short_path(source)} and {short_path(partner)} hold different variables, but not for the same "
                    "steps, so they can be neither joined nor paired. Convert each variable by itself."
                )


def select(reading: Reading, given: Selector) -> Selector:
    """A reading as ordinary options. What --keep names becomes a side array, and what --exclude names is left out."""
    root = "/" + (reading.roots[0] if reading.roots else "")
    fields = [field for field in reading.fields if not _is_named(field.path, (*given.keep, *given.exclude), root)]
    side_arrays = [path for path in reading.side_arrays if not _is_named(path, given.exclude, root)]
    return replace(
        given,
        fields=tuple(field.option() for field in fields),
        keep=(*given.keep, *map(globs.escape, side_arrays)),
        exclude=given.exclude if reading.fields else (*given.exclude, *reading.not_data),
        root=reading.roots,
        sample="segment" if reading.is_one_sample else None,
    )


def _is_named(path: str, patterns: Sequence[str], root: str) -> bool:
    return any(globs.covers(pattern, posixpath.join(root, path), root) for pattern in patterns)


def _shared(readings: ByFile, given: Selector) -> Reading:
    """The fields that all files have. The first file that is in no doubt says how they are read."""
    first_files: dict[Reading, str] = {}
    for file, reading in readings.items():
        if reading.refusal and not reading.fields:
            raise Refused(f"{short_path(file)}: {reading.refusal}.")
        first_files.setdefault(reading, file)
        for path, cause in reading.unreadable:
            if not _is_named(path, given.exclude, "/" + "".join(reading.roots[:1])):
                option = shell_command(["--exclude", globs.escape(path)])
                refusal = f"{short_path(file)}: {path}: {cause}; or go without, by {option}"
                raise FixableRefusal(refusal, replace(given, exclude=(*given.exclude, globs.escape(path))))
    readings = _in_common_terms({short_path(file): reading for reading, file in first_files.items()})
    model_file = next((file for file, each in readings.items() if not each.doubt), next(iter(readings)))
    model = readings[model_file]

    warnings: dict[str, str] = {}
    lacking: dict[str, tuple[str, str]] = {}  # for a path, a file that has it and one that does not
    for file, reading in readings.items():
        for warning in reading.warnings:
            warnings.setdefault(warning, file)
        for has, lacks in ((model_file, file), (file, model_file)):
            for path in _only_in(readings[has], readings[lacks]):
                if not _is_named(path, (*given.keep, *given.exclude), "/"):
                    lacking.setdefault(path, (has, lacks))
    messages = [f"{file}: {warning}" for warning, file in warnings.items()]

    fields = [_widened(field, readings.values()) for field in model.fields]
    unfinished = [path for each in readings.values() for path in each.unfinished if not given.decodes_declared]
    demoted = dict.fromkeys(unfinished)  # fields that become side arrays
    if given.skip_incomplete:
        known = {field.path for field in fields}
        # A file without the main field, such as one of constants, is left out, and so has no fields to add.
        with_main = [each for each in readings.values() if model.main not in _only_in(model, each)]
        extra = {field.path: field for each in with_main for field in each.fields if field.path in lacking}
        fields += [field for path, field in extra.items() if path not in known]
    elif lacking:
        messages += _told_as_side_arrays(lacking, {each.main for each in readings.values()})
        demoted |= dict.fromkeys(lacking)
    fields = [field for field in fields if field.path not in demoted]
    paths = {f"/{field.path}" for field in fields}
    side_arrays = dict.fromkeys(path for each in readings.values() for path in each.side_arrays if path not in paths)
    side_arrays |= dict.fromkeys(path if model.roots else f"/{path}" for path in demoted)
    return replace(
        model,
        fields=tuple(fields),
        side_arrays=tuple(side_arrays),
        not_data=tuple(dict.fromkeys(glob for each in readings.values() for glob in each.not_data)),
        roots=tuple(dict.fromkeys(glob for each in readings.values() for glob in each.roots)),
        unreadable=tuple(dict.fromkeys(pair for each in readings.values() for pair in each.unreadable)),
        warnings=tuple(messages),
    )


def _only_in(one: Reading, other: Reading) -> list[str]:
    """The fields of one file that another file does not hold in any role."""
    held = {field.path for field in other.fields} | {path.removeprefix("/") for path in other.side_arrays}
    return [field.path for field in one.fields if field.path not in held]


def _told_as_side_arrays(lacking: dict[str, tuple[str, str]], mains: set[str]) -> list[str]:
    """A warning for each pair of files. Refuses if a main field is among what they lack."""
    by_files: dict[tuple[str, str], list[str]] = {}
    for path, (has, lacks) in lacking.items():
        if path in mains:
            raise Refused(
                f"{has} has {path}, and {lacks} does not. Convert them apart; "
                "or leave out the files that lack a field, with --skip-incomplete."
            )
        by_files.setdefault((has, lacks), []).append(path)
    return [
        f"kept as side arrays, and in no sample, because {has} has it and {lacks} does not: {some(paths)}. "
        "To leave out such files instead, add --skip-incomplete"
        for (has, lacks), paths in by_files.items()
    ]


def _widened(field: FieldOption, readings: Iterable[Reading]) -> FieldOption:
    """With a cast, if the files' dtypes differ and there is one that holds all their values exactly."""
    dtypes = {each.dtype for reading in readings for each in reading.fields if each.path == field.path}
    if len(dtypes) < 2 or "" in dtypes:
        return field
    widest = np.result_type(*dtypes)
    would_round = widest.kind == "f" and not dtypes.isdisjoint({"int64", "uint64"})
    return field if would_round else field._replace(cast=widest.name)


def _in_common_terms(readings: ByFile) -> ByFile:
    """Files may hold the same thing under different names, such as a pandas key for each day. Those become roots."""
    if len({(bool(each.roots), each.main) for each in readings.values()}) == 1:
        return readings
    rooted = {file: each if each.roots else _from_its_group(each) for file, each in readings.items()}
    is_alike = len({each.main for each in rooted.values()}) == 1 and all(each.roots for each in rooted.values())
    return rooted if is_alike else readings


def _from_its_group(reading: Reading) -> Reading:
    group = reading.main.rpartition("/")[0]
    if not group or not all(field.path.startswith(f"{group}/") for field in reading.fields):
        return reading
    return replace(
        reading,
        fields=tuple(field._replace(path=field.path.removeprefix(f"{group}/")) for field in reading.fields),
        main=reading.main.removeprefix(f"{group}/"),
        side_arrays=tuple(path.removeprefix(f"/{group}/") for path in reading.side_arrays),
        roots=(globs.escape(group),),
    )
