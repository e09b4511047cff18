"""Finds datasets that belong to the samples although they have other lengths: tables to look up, and streams to fold.

A whole ratio of two lengths may be chance. So where nothing else confirms it, the reading is offered with a doubt.
"""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np

from h5convert.common.words import some
from h5convert.layouts.patterns import target_in
from h5convert.layouts.structure.cuts import Cut, Take, Use, along, first_values
from h5convert.layouts.structure.groupings import MANY, Dataset, Grouping
from h5convert.model.splits import split_word, words_in
from h5convert.model.syntax import ROW, escape

_REFERENCE = re.compile("ids?|idxs?|inde(x|xes)|indices|inds?")
_MOST_VALUES = 10_000_000  # of an index that are read
_CHECKED_UNITS = 3
_FEWEST_ROWS = 3  # of a table
_FEWEST_LABELS = 16  # from which on a whole ratio to a stream is seldom chance
_WIDEST_STREAM = 512  # channels
_LEAST_FOLD = 10  # rows, unless several units show the ratio


def at_other_rates(cuts: Sequence[Cut]) -> list[Cut]:
    """Return these cuts of one grouping, and those with lookups or folds. One that lacks such a member has a doubt."""
    grouping = cuts[0].grouping
    if grouping.paired or len(grouping.shapes) > 4 * MANY:
        return list(cuts)
    by_rows = [
        cut for cut in cuts if cut.axis == 0 and cut.is_by_rows and not (cut.marks or cut.is_stacked or cut.needs)
    ]
    found = [*filter(None, map(_with_lookups, by_rows)), *_folded(grouping, cuts)]
    sure = [cut for cut in found if not cut.doubt]

    def judged(cut: Cut) -> Cut:
        for better in sure:
            if cut.axis is not None and not better.takes.keys() <= cut.takes.keys():
                lacking = [name for name in better.takes if name not in cut.takes]
                return cut._replace(doubt=f"the best reading leaves {some(lacking, 3)} out of the samples")
        return cut

    return [*map(judged, cuts), *found]


def _with_lookups(rows: Cut) -> Cut | None:
    """Return a cut into rows together with the tables that its samples point into, or None if there are none."""
    grouping = rows.grouping
    integers = [name for name in rows.takes if _is_integer_vector(grouping.member(name))][:MANY]
    takes, doubt = {}, ""
    for name in rows.left_out:
        table, main = grouping.member(name), grouping.member(rows.main)
        if min(shape[0] if shape else 0 for shape in grouping.shapes[name]) < _FEWEST_ROWS:
            continue
        if _is_of_another_set(grouping, name, rows.main):
            continue
        is_data = len(table.shape) > 2 or table.kind in ("bytes", "sequence") or name == grouping.main
        is_data = is_data or (table.is_numbers and bool(target_in(name)) and len(table.shape) > 1)
        named = [each for each in integers if any(map(_REFERENCE.fullmatch, words_in(each)))]
        is_matrix = table.is_numbers and len(table.shape) > 1
        candidates = [*named, *integers] if is_data else named if is_matrix else []
        ratio = _ratio(grouping, rows.main, 0, name)
        is_in_runs = ratio and is_data and any(_comes_in_runs(grouping.member(each), ratio) for each in integers)
        index = next(filter(None, (_index_into(grouping, each, name) for each in candidates)), "")
        if index and (named or not is_in_runs):
            takes[name] = Take(Use.LOOKUP, by=index)
        elif is_in_runs:
            takes[name] = Take(Use.LOOKUP, by=f"{ROW} // {ratio}")
        elif ratio and is_data and (target_in(name) or _are_alike(table, main)):
            takes[name] = Take(Use.LOOKUP, by=f"{ROW} // {ratio}")
            doubt = f"{name} may have a row for every {ratio:,} samples, or be other data"
    return rows._replace(takes={**rows.takes, **takes}, doubt=doubt) if takes else None


def _is_integer_vector(dataset: Dataset) -> bool:
    return dataset.kind in ("i", "u") and dataset.shape[1:] in ((), (1,)) and bool(dataset.shape)


def _are_alike(table: Dataset, main: Dataset) -> bool:
    return len(table.shape) == len(main.shape) and table.shape[-1] == main.shape[-1] and table.kind == main.kind


def _index_into(grouping: Grouping, index: str, table: str) -> str:
    """Return the lookup by these integers, if they span the rows of a table from 0 or from 1. Otherwise it is empty."""
    firsts = set()
    for unit in grouping.forms[:_CHECKED_UNITS]:
        values, rows = first_values(unit.members[index], _MOST_VALUES), unit.members[table].shape[0]
        if not len(values) or int(values.max()) - int(values.min()) + 1 != rows or 2 * len(np.unique(values)) < rows:
            return ""
        firsts.add(int(values.min()))
    path = re.sub(r"^[\d\s+-]|[+-](?=\s*\d+$)", r"\\\g<0>", escape(index))  # or it would read as a number
    return path if firsts == {0} else f"{path} - 1" if firsts == {1} else ""


def _comes_in_runs(labels: Dataset, length: int) -> bool:
    """Return whether some labels change, but only after whole runs of this many."""
    values = first_values(labels, _MOST_VALUES // length * length)
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return bool(len(changes)) and not (changes % length).any()


def _ratio(grouping: Grouping, longer: str, axis: int, shorter: str) -> int:
    """Return how many times as long one member is as another, if that is one whole number above 1 in all units."""
    pairs = zip(grouping.shapes[longer], grouping.shapes[shorter], strict=True)
    ratios = {long[axis] / short[0] if short[0] else 0 for long, short in pairs}
    ratio = ratios.pop()
    return int(ratio) if not ratios and ratio > 1 and ratio % 1 == 0 else 0


def _folded(grouping: Grouping, plain: Sequence[Cut]) -> Iterator[Cut]:
    """Yield the cut with a sample for each label, if the largest member is a stream with many rows for each."""
    main = grouping.member(grouping.main)
    # Labels need no fold if offsets tie them to the stream, or if both have the samples on a later axis.
    tied = {name for cut in plain if cut.axis is not None and grouping.main in cut.takes for name in cut.takes}
    labels = [name for name in grouping.shapes if name not in tied and _may_be_labels(grouping, name)]
    for name in sorted(labels, key=lambda name: not target_in(name))[:MANY] if main.is_numbers else ():
        rows = along(grouping, name, 0)
        folds = {each: fold for each in rows.left_out if (fold := _fold(grouping, each, name))}
        if grouping.main not in folds:
            continue
        lengths = {shape[0] for shape in grouping.shapes[name]}
        is_stream = math.prod(main.shape) <= _WIDEST_STREAM * main.shape[folds[grouping.main].axis]
        is_likely = is_stream and folds[grouping.main].rows >= _LEAST_FOLD and min(lengths) >= _FEWEST_LABELS
        if len(lengths) > 1 or is_likely or (target_in(name) and min(lengths) >= _FEWEST_ROWS):
            doubt = f"{grouping.main} may have {folds[grouping.main].rows:,} rows for each of {name}, or be other data"
            yield rows._replace(takes={**folds, **rows.takes}, doubt="" if len(lengths) > 1 else doubt)
            return


def _may_be_labels(grouping: Grouping, name: str) -> bool:
    dataset = grouping.member(name)
    is_target = dataset.is_numbers and bool(target_in(name)) and 0 < len(dataset.shape) < 3
    return (is_target or _is_integer_vector(dataset)) and not _is_of_another_set(grouping, name, grouping.main)


def _is_of_another_set(grouping: Grouping, name: str, main: str) -> bool:
    """Return whether a member belongs to other samples than `main` does, as `b/labels` does beside `a/x` and `b/x`."""
    namesake = posixpath.join(posixpath.dirname(name), posixpath.basename(main))
    return split_word(name) != split_word(main) or (namesake != main and namesake in grouping.shapes)


def _fold(grouping: Grouping, name: str, labels: str) -> Take | None:
    """Return the fold of a member that gives a sample for each label, if there is one."""
    dataset = grouping.member(name)
    if not dataset.is_numbers or not dataset.shape:
        return None
    axis = int(len(dataset.shape) == 2 and dataset.shape[1] > dataset.shape[0])  # channels may come first
    ratio = _ratio(grouping, name, axis, labels)
    return Take(Use.FOLD, axis, rows=ratio) if ratio else None
