"""Turns a cut into a reading: the options that give it, its description, and any doubt about it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from h5convert.common import globs
from h5convert.common.words import some
from h5convert.layouts.conventions.base import marking
from h5convert.layouts.patterns import globs_beside, globs_for_paths, stem, target_in
from h5convert.layouts.reading import Reading, Subset
from h5convert.layouts.structure.cuts import Cut, Take, Use, is_as_long
from h5convert.layouts.structure.groupings import ITSELF, MANY, Grouping, are_numbered_parts
from h5convert.limits import LIMITS
from h5convert.model.captures import path_above
from h5convert.model.selector import Selector
from h5convert.model.settings import Topic, topic_of
from h5convert.model.splits import NUMBERS, split_of
from h5convert.model.syntax import escape

_MOST_CLASSES = 64
_OF_EPISODES = re.compile("episode|traj|demo|action|reward|obs|state|step|time", re.IGNORECASE)


def as_reading(cut: Cut) -> Reading:
    grouping = cut.grouping
    base = grouping.selector or _roots(grouping)
    attributes, warnings = _labels_in_attributes(cut, base.root)
    labels = [*_labels_in_names(cut), *attributes]
    optional = [name for name in grouping.optional if name not in cut.needs]
    if optional:
        warnings.append(f"some lack {some(optional)}, which is therefore in side arrays, and in no sample")
    skips = bool(cut.needs) or len(grouping.complete) < len(grouping.units)
    # No field is named where the default rule takes the same ones.
    is_default = (cut.axis is None or cut.is_by_rows) and cut.main == grouping.main and not cut.is_by_runs
    if is_default and not (labels or grouping.paired or cut.needs or (skips and grouping.is_below_top)):
        fields, kept = [], [*optional, *_misleading(cut)]
    else:
        fields, kept = [*_fields(cut), *labels], [*optional, *cut.left_out]
    marks = cut.marks and f"{cut.marks.rule}:{','.join(map(escape, cut.marks.names))}"
    selector = replace(
        base,
        fields=tuple(fields),
        fold=tuple(f"{escape(name)}={take.rows}" for name, take in cut.takes.items() if take.rows),
        keep=(*base.keep, *map(globs.escape, _paths_to_keep(grouping, kept))),
        sample="segment" if cut.axis is None or cut.is_by_runs else None,
        segments="axis" if cut.is_stacked else marks,
        skip_incomplete=skips or base.skip_incomplete,
    )
    reasons = dict.fromkeys(why for points, why in cut.measures if why and abs(points) >= 0.5)
    why = "; ".join(reasons) or "nothing speaks against it"
    return Reading(
        _description(cut),
        selector,
        why,
        cut.score,
        tuple(warnings),
        None,
        _subset(cut),
        _doubt(cut),
        cut.kind,
        cut.is_flat,
    )


def _doubt(cut: Cut) -> str:
    """Return why the samples of this cut may lack something, whatever its score, or an empty string."""
    if cut.doubt:
        return cut.doubt
    grouping = cut.grouping
    optional = [name for name in grouping.optional if name not in cut.needs]
    if lacking := [name for name in optional if target_in(name) or (cut.is_flat and is_as_long(grouping, name))]:
        return f"only some of the segments have {some(lacking, 3)}"
    has_target = any(map(target_in, cut.takes))
    targets = [name for name in cut.left_out if target_in(name) and grouping.member(name).is_numbers]
    if targets and not has_target:
        return f"the best reading leaves {some(targets, 3)} out of the samples"
    for name in cut.left_out if cut.axis == 0 else cut.takes if cut.axis is None else ():
        if odd := _lone_misfit(grouping, name, cut.main):
            return f"{name} has a row for each row of {cut.main} in most {grouping.noun}s, but not in {odd}"
    if not grouping.splits and cut.coverage < 0.5:
        return f"the best reading has only {cut.coverage:.0%} of the data in its samples"
    across = [grouping.member(name) for name in cut.takes if name != cut.main and not target_in(name)]
    if cut.axis and len(across) == len(cut.takes) - 1 and all(each.kind == "f" and each.shape[1:] for each in across):
        return "its matrices share their last axis, which may count the samples or their features"
    is_cut_across = cut.axis is not None and len(cut.takes) > 1 and not grouping.paired
    if is_cut_across and are_numbered_parts(map(grouping.member, cut.takes)):
        return "its numbered datasets may be samples, or fields of the same samples"
    lengths = Counter(grouping.member(name).length for name in cut.left_out)
    longer = [name for name in cut.left_out if (grouping.member(name).length or 0) > cut.samples]
    if table := [name for name in longer if lengths[grouping.member(name).length] > 1 and not grouping.is_below_top]:
        return f"the best reading leaves out {some(table, 3)}, which have rows of their own"
    parts = [unit.members[ITSELF] for unit in grouping.complete[:MANY]] if ITSELF in cut.takes else []
    if cut.axis is not None and 0 < len(parts) < MANY / 2 and are_numbered_parts(parts):
        return "its numbered datasets may be parts of one array, or fields of the same samples"
    if cut.axis is None and len(cut.takes) > 1 and len(grouping.shapes[cut.main][0]) > 2:
        for name in (name for name, is_count in grouping.counting_attributes.items() if is_count):
            return f"the attribute {name} counts the rows of each {grouping.noun}, which may be the samples"
    is_unnamed = not any(map(_OF_EPISODES.search, grouping.shapes))
    if cut.marks and cut.marks.rule != "ends" and not cut.is_by_runs and is_unnamed:
        return f"the runs of rows that {cut.marks.names[0]} marks may be episodes, or one sample each"
    return ""


def _lone_misfit(grouping: Grouping, name: str, main: str) -> str:
    """Return the place of a dataset that is as long as the main one in most units, but not there.

    That is often damage.
    """
    pairs = [(unit.members[name], unit.members[main]) for unit in grouping.complete if name in unit.members]
    odd = [dataset for dataset, other in pairs if dataset.length != other.length]
    return odd[0].node.place if odd and 2 * len(odd) <= len(pairs) and pairs[0][1].shape[1:] else ""


def _paths_to_keep(grouping: Grouping, names: list[str]) -> Iterator[str]:
    """Yield the `--keep` path of each named member.

    A member is skipped if `--keep` cannot reach it, because it lies in another file or in a paired group.
    """
    for name in names:
        if name not in grouping.paired:
            yield name
        elif not grouping.is_below_top and "::" not in grouping.paired[name]:
            yield grouping.complete[0].members[name].node.path


def _description(cut: Cut) -> str:
    grouping = cut.grouping
    if cut.axis is None:
        what = grouping.noun
    elif cut.marks and cut.is_by_runs:
        what = f"run of rows that {cut.marks.names[0]} marks"
    else:
        what = "step along axis 1" if cut.is_stacked else f"index of axis {cut.axis}" if cut.axis else "row"
        what += f" of {cut.main}" if cut.main != grouping.main else ""
        what += f" of the split {grouping.alone}" if grouping.alone else ""
        what += f" of each {grouping.noun}" if grouping.noun != "file" else ""
        what += ", in episodes" if cut.marks else ""
    return f"one for each {what}" + (f", without those that lack {some(cut.needs, 3)}" if cut.needs else "")


def _roots(grouping: Grouping) -> Selector:
    roots = dict.fromkeys(unit.root for unit in grouping.units)
    paths = {path for datasets in grouping.contents.files.values() for path in datasets}
    by_split: dict[int, list[str]] = {}  # training data comes first
    for root in roots:
        by_split.setdefault(NUMBERS.get(split_of("", "", root) or "", 0) if grouping.splits else 0, []).append(root)
    series = [by_split[number] for number in sorted(by_split)]
    is_all = sum(len(unit.members) for unit in grouping.units) == grouping.contents.datasets
    keep = () if is_all else globs_beside(roots, paths)
    return Selector(keep=keep, root=tuple(glob for each in series for glob in globs_for_paths(each, paths)))


def _misleading(cut: Cut) -> list[str]:
    """Return the members that are left out, but would be taken for fields without `-f`, which goes by the first unit
    alone.
    """
    first = cut.grouping.forms[0].members
    main = first[cut.main]
    others = (name for name in cut.left_out if first[name].shape)
    return [name for name in others if first[name].length == main.length or first[name].nbytes > main.nbytes]


def _fields(cut: Cut) -> Iterator[str]:
    grouping = cut.grouping
    for name, (use, axis, by, _) in {**cut.takes, **dict.fromkeys(cut.needs, Take(Use.ROWS))}.items():
        path = grouping.paired.get(name) or escape(name) or "."
        named = f"{escape(name)}=" if name and path != escape(name) else ""
        if use is Use.STEPS:
            following = f"{name}+1" if f"next_{name}" in grouping.shapes else f"next_{name}"
            yield from (f"{escape(name)}={path}[:-1]", f"{escape(following)}={path}[1:]")
        elif use is Use.LOOKUP:
            yield f"{named}{path}[{by}]"
        elif use is Use.WHOLE:
            yield named + path + "[None]" * (cut.axis is not None)
        elif axis == 1 and grouping.shapes[name][0][0] == 1 and not cut.axis and use is Use.ROWS:
            yield f"{named}{path}[0]"
        else:
            yield named + path + marking(axis)


def _labels_in_names(cut: Cut) -> list[str]:
    """Return fields for what the name of each unit or of its folder says, such as its class."""
    grouping = cut.grouping
    fields = []
    if ITSELF in cut.takes and cut.axis is not None and not grouping.splits and len(grouping.units) <= _MOST_CLASSES:
        are_numbered = len({stem(unit.root) for unit in grouping.units}) == 1
        if not are_numbered or grouping.member(ITSELF).is_numbers:
            fields.append(f"{'dataset' if are_numbered else 'label'}=@@root")
    are_files = cut.axis is None and not (grouping.is_below_top or grouping.paired or "folder" in grouping.shapes)
    folders = {PurePath(unit.file).parent.name for unit in grouping.complete} if are_files else set()
    if 1 < len(folders) <= len(grouping.complete) / 2 and not all(split_of("", "", folder) for folder in folders):
        fields.append("folder=@@folder")  # classes, as in cat/7.h5 and dog/8.h5
    return fields


def _labels_in_attributes(cut: Cut, roots: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return fields for the attributes in which the units differ, and a warning about those that are left out."""
    grouping, units = cut.grouping, cut.grouping.complete
    differing = grouping.differing_attributes(units, above=True) if cut.axis is None or ITSELF in cut.takes else {}
    casts: dict[str, str | None] = {}  # by the `-f` that names each
    usable: dict[str, str] = {}  # those, by the name of the field
    for (holder, name), values in differing.items():
        place = escape(holder) if isinstance(holder, str) else path_above(roots, holder)
        may_be_label = topic_of(name) in (Topic.IDENTITY, Topic.GEOMETRY, Topic.UNKNOWN)
        if may_be_label and place is not None and name not in ("data", *grouping.shapes):
            path = f"{place}@{escape(name)}"
            can_be_named = len(values) == len(units) and not (place and grouping.paired)
            casts[path] = _cast(values) if can_be_named else None
            if casts[path] is not None:
                usable.setdefault(name, path)
    taken = list(usable.values()) if len(usable) <= MANY else []
    left_out = [name for name in casts if name not in taken]
    warning = f"these attributes are in no sample: {some(left_out)}. Add those that are labels with -f"
    return [f"{name}{casts[name]}" for name in taken], [warning] if left_out else []


def _cast(values: list[Any]) -> str | None:
    """Return the suffix, such as ":float64", that lets these values of an attribute form one field.

    It is empty if they need no cast, and None if no cast helps.
    """
    types = {"missing" if value in ("", "NaN", None) else type(value) for value in values}
    if types <= {str, "missing"} and "NaN" not in values and None not in values:
        return ""
    if types == {list}:
        are_numbers = all(type(each) in (int, float) for value in values for each in value)
        return "" if are_numbers and len(set(map(len, values))) == 1 else None
    if types in ({bool}, {int}, {float}):
        return ""
    return ":float64" if types <= {bool, int, float, "missing"} else None


def _subset(cut: Cut) -> Subset | None:
    """Choose from very many units a few that show all that could go wrong: each set of members and types, and the
    extreme shapes.
    """
    grouping = cut.grouping
    if (
        len(grouping.units) <= LIMITS.tried_units
        or (cut.is_flat and not grouping.splits)
        or cut.marks
        or cut.is_stacked
        or cut.at_other_rates
    ):
        return None
    by_types = {unit.types: unit for unit in grouping.forms}
    tried = [
        *grouping.units[: LIMITS.tried_units // 8],
        grouping.units[-1],
        *list(by_types.values())[: LIMITS.tried_units],
    ]
    for shapes in grouping.shapes.values():
        for lengths in zip(*shapes, strict=True):
            tried += [grouping.forms[lengths.index(extreme(lengths))] for extreme in (min, max)]
    only: dict[str, dict[str, None]] = {}
    for unit in tried:
        only.setdefault(unit.file, {})[unit.root] = None
    kept = cut.units
    counts = {"samples": cut.samples, "segments": len(kept), "sources": len({unit.file for unit in kept})}
    return Subset({file: list(roots) for file, roots in only.items()}, counts, cut.coverage)
