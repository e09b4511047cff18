"""Finds datasets that belong to the samples although they have other lengths: tables to look up, and streams to fold.

Lengths may fit by chance. So plain `convert` takes a lookup or a fold only if it is sure, and refuses with both
commands if it is merely likely. A remote possibility is only listed by `inspect`.
"""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.words import some
from h5convert.layouts.patterns import target_in
from h5convert.layouts.structure.cuts import Cut, Take, Use, along, first_values
from h5convert.layouts.structure.groupings import MANY, Dataset, Grouping
from h5convert.model.splits import split_word, words_in
from h5convert.model.syntax import ROW, escape

_REFERENCE = re.compile("ids?|idxs?|inde(x|xes)|indices|inds?")
_CLEAN = re.compile("complete|clean|full")  # how the targets of completion and denoising are named
_MOST_VALUES = 10_000_000  # of an index that are read
_CHECKED_UNITS = 3
_FEWEST_ROWS = 3  # of a table
_MOST_CAPTIONS = 20  # of one picture
_FEWEST_LABELS = 16  # from which on a whole ratio to a stream is seldom chance
_WIDEST_STREAM = 512  # channels
_LEAST_FOLD = 10  # rows, unless several units show the ratio


class _Find(NamedTuple):
    """A lookup that a table may allow."""

    by: str  # what stands in its brackets
    doubt: str = ""  # empty if the lookup is sure
    is_remote: bool = False  # whether only lengths speak for it


def at_other_rates(cuts: Sequence[Cut]) -> list[Cut]:
    """Return the given cuts of one grouping, and further cuts that have lookups or folds.

    A given cut gets a doubt if it leaves out a dataset that a sure lookup or fold would put into the samples.
    """
    grouping = cuts[0].grouping
    if grouping.paired or len(grouping.shapes) > 4 * MANY:
        return list(cuts)
    by_rows = [
        cut for cut in cuts if cut.axis == 0 and cut.is_by_rows and not (cut.marks or cut.is_stacked or cut.needs)
    ]
    found = [
        *(each for cut in by_rows for each in _with_lookups(cut)),
        *_folded(grouping, cuts),
        *_in_step(grouping, by_rows),
    ]
    sure = [cut for cut in found if not cut.doubt]

    def judged(cut: Cut) -> Cut:
        for better in sure:
            if cut.axis is not None and not better.takes.keys() <= cut.takes.keys():
                lacking = [name for name in better.takes if name not in cut.takes]
                return cut._replace(doubt=f"the best reading leaves {some(lacking, 3)} out of the samples")
        return cut

    return [*map(judged, cuts), *found]


def _with_lookups(rows: Cut) -> Iterator[Cut]:
    """Yield a cut into rows together with the tables that its samples point into, if there are any."""
    integers = [name for name in rows.takes if _is_integer_vector(rows.grouping.member(name))][:MANY]
    finds = {
        name: find
        for name in rows.left_out
        if _may_be_table(rows, name) and (find := _by_index(rows, name, integers) or _by_ratio(rows, name, integers))
    }
    likely = {name: find for name, find in finds.items() if not find.is_remote}
    if chosen := likely or finds:
        takes = {name: Take(Use.LOOKUP, by=find.by) for name, find in chosen.items()}
        doubt = next((find.doubt for find in chosen.values() if find.doubt), "")
        yield rows._replace(takes={**rows.takes, **takes}, doubt=doubt, is_remote=not likely)


def _may_be_table(rows: Cut, name: str) -> bool:
    """Return whether a member could have rows to look up. A mean image or a mask, shaped like a sample, cannot."""
    grouping = rows.grouping
    shape, sample = grouping.member(name).shape, grouping.member(rows.main).shape[1:]
    is_like_a_sample = len(shape) > 1 and shape in (sample[: len(shape)], sample[-len(shape) :])
    is_long = min(each[0] if each else 0 for each in grouping.shapes[name]) >= _FEWEST_ROWS
    return is_long and not is_like_a_sample and not _is_of_another_set(grouping, name, rows.main)


def _is_data(grouping: Grouping, name: str) -> bool:
    """Return whether the rows of a member look like inputs or targets, and not like notes on them."""
    table = grouping.member(name)
    is_target = table.is_numbers and bool(target_in(name)) and len(table.shape) > 1
    return len(table.shape) > 2 or table.kind in ("bytes", "sequence") or name == grouping.main or is_target


def _by_index(rows: Cut, name: str, integers: Sequence[str]) -> _Find | None:
    """Return the lookup of a table by one of the samples' integer vectors."""
    grouping = rows.grouping
    table, is_data = grouping.member(name), _is_data(grouping, name)
    if not (is_data or (table.is_numbers and len(table.shape) > 1)):
        return None
    namesakes = [each for each in integers if _words(each) & _words(name)]
    named = namesakes or [each for each in integers if any(map(_REFERENCE.fullmatch, words_in(each)))]
    spanning = {each: by for each in integers if (by := _index_into(grouping, each, name))}
    if fitting := [each for each in named if each in spanning] or [*spanning] * is_data:
        index = fitting[0]
        if len(fitting) > 1:
            return _Find(spanning[index], f"each of {some(fitting, 3)} may name a row of {name}")
        if index in named or (name == grouping.main and not target_in(index)):
            return _Find(spanning[index])
        is_needed = name == grouping.main or _is_target(name)
        doubt = f"{index} may name a row of {name}, or fit its length by chance"
        return _Find(spanning[index], doubt, is_remote=not is_needed)
    for index in named if is_data and (namesakes or name == grouping.main) else ():
        if by := _index_into(grouping, index, name, may_skip=True):
            return _Find(by, f"{index} may name a row of {name}, but leaves some rows unused")
    return None


def _by_ratio(rows: Cut, name: str, integers: Sequence[str]) -> _Find | None:
    """Return the lookup of a table that has one row for every so many samples."""
    grouping = rows.grouping
    table, main, ratio = grouping.member(name), grouping.member(rows.main), _ratio(grouping, rows.main, 0, name)
    if not ratio or not _is_data(grouping, name):
        return None
    by, doubt = f"{ROW} // {ratio}", f"{name} may have a row for every {ratio:,} samples, or be other data"
    runs = [_run_length(grouping.member(each)) for each in integers]
    if ratio in runs:
        return _Find(by)
    are_captions = name == grouping.main and main.kind == "text" and ratio <= _MOST_CAPTIONS
    if are_captions or _is_target(name):
        return _Find(by, doubt)
    return _Find(by, doubt, is_remote=True) if _are_alike(table, main) else None


def _is_target(name: str) -> bool:
    return bool(target_in(name)) or any(map(_CLEAN.fullmatch, words_in(name)))


def _words(name: str) -> set[str]:
    """Return the words by which an index may name its table: `image_id` and `images` both have "image"."""
    return {word.removesuffix("s") for word in words_in(posixpath.basename(name)) if len(word) > 2}


def _is_integer_vector(dataset: Dataset) -> bool:
    return dataset.kind in ("i", "u") and dataset.shape[1:] in ((), (1,)) and bool(dataset.shape)


def _are_alike(table: Dataset, main: Dataset) -> bool:
    return len(table.shape) == len(main.shape) and table.shape[-1] == main.shape[-1] and table.kind == main.kind


def _index_into(grouping: Grouping, index: str, table: str, may_skip: bool = False) -> str:
    """Return the lookup by these integers, if they span the rows of a table from 0 or from 1. Otherwise it is empty.

    With `may_skip`, they need only lie within the table, and reach into its second half.
    """
    firsts = set()
    for unit in grouping.forms[:_CHECKED_UNITS]:
        values, rows = first_values(unit.members[index], _MOST_VALUES), unit.members[table].shape[0]
        lowest, highest = (int(values.min()), int(values.max())) if len(values) else (-1, -1)
        if may_skip and lowest >= 0 and rows <= 2 * highest:
            firsts.add(max(0, highest + 1 - rows) if lowest or highest < rows else -1)
        elif highest - lowest + 1 == rows and 2 * len(np.unique(values)) >= rows:
            firsts.add(lowest)
        else:
            return ""
    path = re.sub(r"^[\d\s+-]|[+-](?=\s*\d+$)", r"\\\g<0>", escape(index))  # or it would read as a number
    return path if firsts == {0} else f"{path} - 1" if firsts == {1} else ""


def _run_length(labels: Dataset) -> int:
    """Return the greatest length such that some labels change only after whole runs of it, or 0 if they never do."""
    values = first_values(labels, _MOST_VALUES)
    return int(np.gcd.reduce(np.flatnonzero(values[1:] != values[:-1]) + 1))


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


def _in_step(grouping: Grouping, by_rows: Sequence[Cut]) -> Iterator[Cut]:
    """Yield the cut along shorter members, with the largest folded, if their lengths vary and keep one ratio.

    A sensor at a higher rate looks so, but so do the edges of a graph of nearest neighbours.
    """
    for rows in by_rows:
        folds = {each: fold for each in rows.left_out if (fold := _fold(grouping, each, rows.main))}
        if grouping.main in folds and len({shape[0] for shape in grouping.shapes[rows.main]}) > 1:
            doubt = f"{grouping.main} may have {folds[grouping.main].rows:,} rows for each of {rows.main}"
            yield rows._replace(takes={**folds, **rows.takes}, doubt=doubt, is_remote=True)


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
