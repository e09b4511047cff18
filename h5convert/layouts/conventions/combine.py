"""Combines the layouts of all files, and the options that were given, into one selection."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from h5convert.common import globs
from h5convert.common.words import shell_command, short_path, some
from h5convert.errors import Refused
from h5convert.hdf5.discover import Found
from h5convert.layouts.conventions.base import FieldOption, FileLayout
from h5convert.layouts.patterns import partner_glob
from h5convert.model.selector import FixableRefusal, Selector

ByFile = Mapping[str, FileLayout]
"""The layout of each source, by its location."""


def combine(layouts: ByFile, given: Selector) -> tuple[FileLayout, Selector]:
    """Return the layout that all files have in common, and its selection. Its warnings name their files."""
    if len(layouts) > 1 and all(each.in_many_files for each in layouts.values()):
        layouts = {file: each.like(each.in_many_files or each) for file, each in layouts.items()}
    first, *partners = _by_variable(layouts)
    layout = _shared(first, given)
    selector = select(layout, given)
    taken = {field.path for field in layout.fields}
    for series in partners:
        theirs, glob = _shared(series, given), partner_glob(list(series), next(iter(layouts)))
        fields = [field for field in theirs.fields if field.path not in taken]
        taken.update(field.path for field in fields)
        selector = replace(selector, fields=(*selector.fields, *(field.option(glob) for field in fields)))
        note = f"{some([field.path for field in fields])} is read from {glob}, for the same steps"
        warnings = [*layout.warnings, *theirs.warnings]
        if unpaired := [path for path in theirs.side_arrays if path not in layout.side_arrays]:
            warnings.append(f"left out of {glob}, because it has no row for each sample: {some(unpaired)}")
        layout = replace(layout, notes=(*layout.notes, note), warnings=tuple(warnings))
    return layout, selector


def _by_variable(layouts: ByFile) -> list[ByFile]:
    """Split the files into a series for each main variable, if each has equally many: say, a folder for each
    variable.
    """
    by_main: dict[str, dict[str, FileLayout]] = {}
    for file, layout in layouts.items():
        by_main.setdefault(layout.main, {})[file] = layout
    if len(set(map(len, by_main.values()))) > 1 or not all(each.steps for each in layouts.values()):
        return [layouts]
    # Files may also hold the same variables, and differ only in which is the largest.
    held = [field.path for each in by_main.values() for field in next(iter(each.values())).fields]
    return [layouts] if sum(path in by_main for path in held) > len(by_main) else list(by_main.values())


def check_pairs(layouts: ByFile, found: Found) -> None:
    """Refuse unless each source and its partners hold the same steps."""
    for partners in (*found.partners.values(), *([file] for file in found.companions.values())):
        for source, partner in zip(found.files, partners, strict=True):
            if source in layouts and (partner not in layouts or layouts[partner].steps != layouts[source].steps):
                raise Refused(
                    f"{short_path(source)} and {short_path(partner)} hold different variables, but not for the same "
                    "steps, so they can be neither joined nor paired. Convert each variable by itself."
                )


def select(layout: FileLayout, given: Selector) -> Selector:
    """Return a layout as selection options.

    What --keep names becomes a side array, and what --exclude names is left out.
    """
    root = "/" + (layout.roots[0] if layout.roots else "")
    fields = [field for field in layout.fields if not _is_named(field.path, (*given.keep, *given.exclude), root)]
    side_arrays = [path for path in layout.side_arrays if not _is_named(path, given.exclude, root)]
    return replace(
        given,
        fields=tuple(field.option() for field in fields),
        keep=(*given.keep, *map(globs.escape, side_arrays)),
        exclude=given.exclude if layout.fields else (*given.exclude, *layout.not_data),
        root=layout.roots,
        sample="segment" if layout.is_one_sample else None,
    )


def _is_named(path: str, patterns: Sequence[str], root: str) -> bool:
    return any(globs.covers(pattern, posixpath.join(root, path), root) for pattern in patterns)


def _shared(layouts: ByFile, given: Selector) -> FileLayout:
    """Return a layout with the fields that all files have.

    The first file that is in no doubt says how they are read.
    """
    first_files: dict[FileLayout, str] = {}
    for file, layout in layouts.items():
        if layout.refusal and not layout.fields:
            raise Refused(f"{short_path(file)}: {layout.refusal}.")
        first_files.setdefault(layout, file)
        for path, cause in layout.unreadable:
            if not _is_named(path, given.exclude, "/" + "".join(layout.roots[:1])):
                option = shell_command(["--exclude", globs.escape(path)])
                refusal = f"{short_path(file)}: {path}: {cause}; or go without, by {option}"
                raise FixableRefusal(refusal, replace(given, exclude=(*given.exclude, globs.escape(path))))
    layouts = _in_common_terms({short_path(file): layout for layout, file in first_files.items()})
    model_file = next((file for file, each in layouts.items() if not each.doubt), next(iter(layouts)))
    model = layouts[model_file]

    warnings: dict[str, str] = {}
    lacking: dict[str, tuple[str, str]] = {}  # for a path, a file that has it and one that does not
    for file, layout in layouts.items():
        for warning in layout.warnings:
            warnings.setdefault(warning, file)
        for has, lacks in ((model_file, file), (file, model_file)):
            for path in _only_in(layouts[has], layouts[lacks]):
                if not _is_named(path, (*given.keep, *given.exclude), "/"):
                    lacking.setdefault(path, (has, lacks))
    messages = [f"{file}: {warning}" for warning, file in warnings.items()]

    fields = [_widened(field, layouts.values()) for field in model.fields]
    unfinished = [path for each in layouts.values() for path in each.unfinished if not given.decodes_declared]
    demoted = dict.fromkeys(unfinished)  # fields that become side arrays
    if given.skip_incomplete:
        known = {field.path for field in fields}
        # A file without the main field, such as one of constants, is left out, and so has no fields to add.
        with_main = [each for each in layouts.values() if model.main not in _only_in(model, each)]
        extra = {field.path: field for each in with_main for field in each.fields if field.path in lacking}
        fields += [field for path, field in extra.items() if path not in known]
    elif lacking:
        messages += _told_as_side_arrays(lacking, {each.main for each in layouts.values()})
        demoted |= dict.fromkeys(lacking)
    fields = [field for field in fields if field.path not in demoted]
    paths = {f"/{field.path}" for field in fields}
    side_arrays = dict.fromkeys(path for each in layouts.values() for path in each.side_arrays if path not in paths)
    side_arrays |= dict.fromkeys(path if model.roots else f"/{path}" for path in demoted)
    return replace(
        model,
        fields=tuple(fields),
        side_arrays=tuple(side_arrays),
        not_data=tuple(dict.fromkeys(glob for each in layouts.values() for glob in each.not_data)),
        roots=tuple(dict.fromkeys(glob for each in layouts.values() for glob in each.roots)),
        unreadable=tuple(dict.fromkeys(pair for each in layouts.values() for pair in each.unreadable)),
        warnings=tuple(messages),
    )


def _only_in(one: FileLayout, other: FileLayout) -> list[str]:
    """Return the fields of one file that another file does not hold, not even as side arrays."""
    held = {field.path for field in other.fields} | {path.removeprefix("/") for path in other.side_arrays}
    return [field.path for field in one.fields if field.path not in held]


def _told_as_side_arrays(lacking: dict[str, tuple[str, str]], mains: set[str]) -> list[str]:
    """Return a warning for each pair of files of which one lacks fields, and refuse if one lacks a main field."""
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


def _widened(field: FieldOption, layouts: Iterable[FileLayout]) -> FieldOption:
    """Return a field with a cast, if its dtype differs between files and one dtype holds all their values exactly."""
    dtypes = {each.dtype for layout in layouts for each in layout.fields if each.path == field.path}
    if len(dtypes) < 2 or "" in dtypes:
        return field
    widest = np.result_type(*dtypes)
    would_round = widest.kind == "f" and not dtypes.isdisjoint({"int64", "uint64"})
    return field if would_round else field._replace(cast=widest.name)


def _in_common_terms(layouts: ByFile) -> ByFile:
    """Make roots of the groups in which files hold the same fields under different names, such as a pandas key for each
    day.
    """
    if len({(bool(each.roots), each.main) for each in layouts.values()}) == 1:
        return layouts
    rooted = {file: each if each.roots else _from_its_group(each) for file, each in layouts.items()}
    is_alike = len({each.main for each in rooted.values()}) == 1 and all(each.roots for each in rooted.values())
    return rooted if is_alike else layouts


def _from_its_group(layout: FileLayout) -> FileLayout:
    group = layout.main.rpartition("/")[0]
    if not group or not all(field.path.startswith(f"{group}/") for field in layout.fields):
        return layout
    return replace(
        layout,
        fields=tuple(field._replace(path=field.path.removeprefix(f"{group}/")) for field in layout.fields),
        main=layout.main.removeprefix(f"{group}/"),
        side_arrays=tuple(path.removeprefix(f"/{group}/") for path in layout.side_arrays),
        roots=(globs.escape(group),),
    )
