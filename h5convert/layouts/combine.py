"""From what each file declares, and the options that were given, to one selection for them all."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from h5convert.common.words import short_path, some
from h5convert.errors import Refused
from h5convert.layouts.conventions.base import FieldOption, Reading
from h5convert.layouts.recognise import Declared
from h5convert.layouts.variables import Series, series_of
from h5convert.model import globs
from h5convert.model.selector import Selector

ByFile = dict[str, Reading]
"""Each distinct reading, under the first file that has it."""


def combine(files: Sequence[Declared], given: Selector) -> tuple[Reading, Selector]:
    """The reading of them all, whose warnings name their files, and its selection."""
    if len(files) > 1 and all(each.reading.in_many_files for each in files):
        files = [each._replace(reading=each.reading.in_many_files or each.reading) for each in files]
    first, *partners = series_of(files) or [Series(list(files), "")]
    reading = _shared(_distinct(first.files), given)
    selector = select(reading, given)
    taken = {field.path for field in reading.fields}
    for series in partners:
        theirs = _shared(_distinct(series.files), given)
        fields = [field for field in theirs.fields if field.path not in taken]
        taken.update(field.path for field in fields)
        selector = replace(selector, fields=(*selector.fields, *(field.option(series.glob) for field in fields)))
        note = f"{some([field.path for field in fields])} is read from {series.glob}, for the same steps"
        reading = replace(reading, notes=(*reading.notes, note), warnings=(*reading.warnings, *theirs.warnings))
        if unpaired := [path for path in theirs.side_arrays if path not in reading.side_arrays]:
            warning = f"left out of {series.glob}, because it is no field: {some(unpaired)}"
            reading = replace(reading, warnings=(*reading.warnings, warning))
    return reading, selector


def select(reading: Reading, given: Selector) -> Selector:
    """A reading as ordinary options. What --keep names becomes a side array, and what --exclude names is left out."""
    root = "/" + (reading.roots[0] if reading.roots else "")

    def is_named(path: str, patterns: Sequence[str]) -> bool:
        absolute = path if path.startswith("/") else f"{root.rstrip('/')}/{path}"
        return any(globs.covers(pattern, absolute, root) for pattern in patterns)

    fields = [field for field in reading.fields if not is_named(field.path, (*given.keep, *given.exclude))]
    side_arrays = [path for path in reading.side_arrays if not is_named(path, given.exclude)]
    return replace(
        given,
        fields=tuple(field.option() for field in fields),
        keep=(*given.keep, *map(globs.escape, side_arrays)),
        exclude=given.exclude if reading.fields else (*given.exclude, *reading.not_data),
        root=reading.roots,
        sample="segment" if reading.is_one_sample else None,
    )


def _distinct(files: Iterable[Declared]) -> ByFile:
    first_files: dict[int, Declared] = {}
    for each in files:
        first_files.setdefault(id(each.reading), each)
    return {short_path(each.file): each.reading for each in first_files.values()}


def _shared(readings: ByFile, given: Selector) -> Reading:
    """The fields that all files have. The first file that is in no doubt says how they are read."""
    for file, reading in readings.items():
        if reading.refusal and not reading.fields:
            raise Refused(f"{file}: {reading.refusal}.")
    readings = _in_common_terms(readings)
    model_file = next((file for file, each in readings.items() if not each.doubt), next(iter(readings)))
    model = readings[model_file]

    warnings = {model.doubt: model_file} if model.doubt else {}
    lacking: dict[str, tuple[str, str]] = {}  # for a path, a file that has it and one that does not
    for file, reading in readings.items():
        for warning in reading.warnings:
            warnings.setdefault(warning, file)
        for path in _only_in(model, reading):
            lacking.setdefault(path, (model_file, file))
        for path in _only_in(reading, model):
            lacking.setdefault(path, (file, model_file))
    messages = [f"{file}: {warning}" for warning, file in warnings.items()]

    fields = [_widened(field, readings.values()) for field in model.fields]
    lacking = {path: pair for path, pair in lacking.items() if not _is_set_aside(path, given)}
    if given.skip_incomplete:
        known = {field.path for field in fields}
        # A file without the main field, such as one of constants, is left out, and so has no fields to add.
        with_main = [each for each in readings.values() if model.main not in _only_in(model, each)]
        extra = {field.path: field for each in with_main for field in each.fields if field.path in lacking}
        fields += [field for path, field in extra.items() if path not in known]
    elif lacking:
        messages += _leave_out(lacking, {each.main for each in readings.values()})
        fields = [field for field in fields if field.path not in lacking]
    paths = {f"/{field.path}" for field in fields}
    side_arrays = dict.fromkeys(path for each in readings.values() for path in each.side_arrays if path not in paths)
    return replace(
        model,
        fields=tuple(fields),
        side_arrays=tuple(side_arrays),
        not_data=tuple(dict.fromkeys(glob for each in readings.values() for glob in each.not_data)),
        roots=tuple(dict.fromkeys(glob for each in readings.values() for glob in each.roots)),
        warnings=tuple(messages),
    )


def _is_set_aside(path: str, given: Selector) -> bool:
    return any(globs.covers(pattern, f"/{path}", "/") for pattern in (*given.exclude, *given.keep))


def _only_in(one: Reading, other: Reading) -> list[str]:
    """The fields of one file that another file does not hold in any role."""
    held = {field.path for field in other.fields} | {path.removeprefix("/") for path in other.side_arrays}
    return [field.path for field in one.fields if field.path not in held]


def _leave_out(lacking: dict[str, tuple[str, str]], mains: set[str]) -> list[str]:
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
        f"left out, because {has} has it and {lacks} does not: {some(paths)}. "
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
