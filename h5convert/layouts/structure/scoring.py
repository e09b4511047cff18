"""Scores every cut by the same measures, in points.

tests/layouts/known_layouts.py has the layouts that the measures must get right.
"""

import math
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence

from h5convert.layouts.patterns import target_in
from h5convert.layouts.structure.cuts import CHANNELS, Cut, Measure, Take, Use, cuts, is_as_long
from h5convert.layouts.structure.groupings import ITSELF, MANY, Grouping, Lengths, are_numbered_parts
from h5convert.layouts.structure.rates import at_other_rates
from h5convert.model.settings import Topic, topic_of
from h5convert.model.splits import words_in

_USUAL = 1  # points behind the best, beyond which a usual alternative falls back more slowly
_MARGIN = 2.5  # points behind the best. A reading that is further behind makes no sense
_COLOURS = 4  # at most
_COLUMNS = 32  # vectors of one type, that are a table as plainly as a handful are
_BATCH = 256  # rows. So many arrays are seldom the slices or frames of one sample


def ranked(groupings: Sequence[Grouping], kind_before: str = "") -> list[Cut]:
    """Score all cuts of these groupings, and return those that make sense, best first. Ties go to the plainer cut.

    An output keeps its reading, `kind_before`, unless the added files turn out to hold the targets of the others.
    """
    scored = []
    for cut in (cut for grouping in groupings for cut in at_other_rates(list(cuts(grouping)))):
        cutting = _whole(cut) if cut.axis is None or cut.is_by_runs else _axis(cut, cut.axis)
        scored.append(
            cut._replace(measures=(*_coverage(cut), *_handful_of_fields(cut), *_units(cut), *cutting, *_rates(cut)))
        )
    if not scored:
        return []
    best = max((cut for cut in scored if not cut.is_remote), key=lambda cut: cut.score)
    scored = [_held_back(cut, best) if cut.is_remote else cut for cut in scored]
    kept = max((cut for cut in scored if cut.kind == kind_before), key=lambda cut: cut.score, default=None)
    if kept and (kept.grouping.paired or not best.grouping.paired):
        return [kept]

    def behind(cut: Cut) -> float:
        """Return how many points a cut trails the best one.

        The usual alternatives count as closer than they are: flat rows, one split, and another cut of the same units.
        """
        points = best.score - cut.score
        is_usual = cut.is_flat or cut.grouping.alone or (cut.grouping is best.grouping and not cut.needs)
        is_plausible = cut.is_flat or cut.grouping.alone or (cut.samples > 1 and not cut.is_of_points)
        return _USUAL + (points - _USUAL) / 6 if is_usual and is_plausible and points > _USUAL else points

    distinct: dict[object, Cut] = {}
    for cut in sorted(scored, key=behind):
        paths = frozenset(cut.grouping.member(name).node.path for name in cut.takes)
        distinct.setdefault((paths, cut.samples, cut.axis), cut)
    return [cut for cut in distinct.values() if behind(cut) <= _MARGIN]


def _held_back(cut: Cut, best: Cut) -> Cut:
    """Return a cut with a score that is clearly below that of the best one."""
    measure = Measure(min(0, best.score - 1 - cut.score), "the lengths may fit by chance")
    return cut._replace(measures=(*cut.measures, measure))


def _coverage(cut: Cut) -> Iterator[Measure]:
    """Score how much of the data lies in samples, and how many of the datasets do, since labels are small."""
    grouping, coverage = cut.grouping, cut.coverage
    if grouping.is_below_top and grouping.optional:  # that some groups lack a member is no fault of the reading
        coverage += cut.share_of([name for name in grouping.optional if cut.axis is None or is_as_long(grouping, name)])
    elif cut.needs:
        coverage += cut.share_of(cut.needs)
    if grouping.alone or (grouping.splits and grouping.is_below_top and ITSELF not in cut.takes):
        coverage = max(coverage, 0.75)  # beside splits there may be a far larger lookup table
    yield Measure(10 * coverage, "")
    in_units = sum(len(unit.members) for unit in grouping.complete)
    if grouping.alone:
        yield Measure(3, f"it is the split {grouping.alone} alone")
    elif in_units < grouping.contents.datasets:
        yield Measure(3 * (in_units / grouping.contents.datasets - 1), "many datasets are in no sample")
    if cut.needs:
        yield Measure(-1, "")
    taken, left_out = (
        {(grouping.member(name).name, name.count("/")) for name in names} for names in (cut.takes, cut.left_out)
    )
    if len(taken & left_out) > 1 or (grouping.member(cut.main).name, cut.main.count("/")) in left_out:
        yield Measure(-3, "it leaves out the same datasets of another group")


def _handful_of_fields(cut: Cut) -> Iterator[Measure]:
    """Score against a cut that makes a field of each of many similar datasets. A sample has only a handful."""
    members = map(cut.grouping.member, cut.takes)
    (_, rank), count = Counter((each.node.leaf.dtype, len(each.shape)) for each in members).most_common(1)[0]
    usual = _COLUMNS if rank < 2 and not _are_embeddings(cut) else MANY
    if count > usual:
        yield Measure(-1.5 * math.log2(count / usual), f"{count:,} of its fields are alike")
    names = Counter(cut.grouping.member(name).name for name in cut.takes)
    if min(names.values()) > (1 if len(names) > 1 else 2):
        yield Measure(-1.5, "its fields repeat from group to group")
    elif (
        cut.axis is not None and count == len(cut.takes) > 1 and are_numbered_parts(map(cut.grouping.member, cut.takes))
    ):
        yield Measure(-2, "its only fields are numbered and alike, as the parts of one array are")


def _are_embeddings(cut: Cut) -> bool:
    """Return whether the vectors look like embeddings: as long as a model is wide, and all of one low precision."""
    main = cut.grouping.member(cut.main)
    is_wide = main.shape[1:] == () and main.length in range(256, 8193, 64) and main.node.leaf.dtype in ("<f2", "<f4")
    return is_wide and all(cut.grouping.member(name).node.leaf == main.node.leaf for name in cut.takes)


def _units(cut: Cut) -> Iterator[Measure]:
    """Score whether the units are things of one kind.

    If they share an axis or recur, they are rather fields of the same samples.
    """
    grouping = cut.grouping
    units = grouping.complete
    if grouping.splits and (grouping.is_below_top or cut.axis is None):
        if cut.axis is None and len(units) <= 2 * len(grouping.splits):
            yield Measure(-6, "a split is no sample")
        elif grouping.is_below_top:
            yield Measure(2, "they are splits")
    lengths = {(unit.file, unit.members[cut.main].length) for unit in units}
    are_equally_long = len(lengths) == len({unit.file for unit in units})
    if grouping.paired and not grouping.alone:
        kinds = {(grouping.member(name).kind, shapes[0]) for name, shapes in grouping.shapes.items()}
        may_be_cameras = grouping.is_below_top and are_equally_long and cut.axis == 0
        may_be_classes = len(kinds) == len(units) == 1 and not any(map(target_in, grouping.paired.values()))
        if (len(kinds) > 1 or len(grouping.paired) == 2) and not (may_be_cameras or may_be_classes):
            yield Measure(2 if grouping.is_below_top else 4, "their keys match")
        if grouping.is_below_top and cut.axis is not None and len(units) > MANY:
            yield Measure(-2, "many keys name samples more often than runs of rows")
    if not grouping.is_below_top:
        return
    length = units[0].members[cut.main].length
    is_shared = len({length for _, length in lengths}) > 1 or any(each.length == length for each in grouping.outside)
    names = {posixpath.basename(unit.root) for unit in grouping.units}
    if are_equally_long and is_shared and len(lengths) < len(units):
        yield Measure(-2.5, "they share their first axis, as the fields of one recording do")
    if (
        ITSELF in cut.takes
        and len(names) < MANY
        and len(names) < len(grouping.units)
        and (2 * len(names) <= len(grouping.units) or any(map(target_in, names)))
    ):
        points = -min(5, 1.5 + math.log2(len(grouping.units) / len(names)))
        yield Measure(points if cut.axis is None or are_equally_long else -1, "the same few names recur, as fields do")


def _rates(cut: Cut) -> Iterator[Measure]:
    """Score a cut for its lookups and folds, or against it for lacking those that the data plainly has."""
    for name in cut.at_other_rates[:1]:
        take = cut.takes[name]
        how = f"{name} has {take.rows:,} rows for each sample" if take.rows else f"each sample has a row of {name}"
        yield Measure(0.25 if cut.doubt else 2, how)
    if cut.doubt and not cut.at_other_rates:
        yield Measure(-1, "it leaves a part of each sample behind")


def _whole(cut: Cut) -> Iterator[Measure]:
    """Score a cut in which each unit or run is a sample. It gains if there are many, as a training set has."""
    grouping, samples = cut.grouping, cut.samples
    few = {0: -10, 1: -10, 2: -2.5 if grouping.is_below_top else -4}
    yield Measure(few.get(samples) or -4 / samples, "there are few samples")
    if 2 * sum(unit.members[cut.main].length == 0 for unit in grouping.complete) >= len(grouping.complete):
        yield Measure(-6, "many samples would be empty")
    siblings = samples / len({unit.file for unit in grouping.complete})
    if Take(Use.RUNS) in cut.takes.values():
        yield Measure(3, "each run has a label")
    elif siblings > MANY / 2:
        yield Measure(min(2, math.log2(siblings / (MANY / 2))), "there are many, and they are alike")


def _axis(cut: Cut, axis: int) -> Iterator[Measure]:
    """Score a cut along an axis.

    It gains if datasets share that axis and no other, and loses if it is a side of a picture.
    """
    grouping = cut.grouping
    shapes = grouping.shapes[cut.main]
    lengths, rows = {shape[axis] for shape in shapes}, set(cut.row_shapes(cut.main))
    are_several = len(grouping.complete) > 1 and not (cut.is_flat and lengths == {1})
    has_labels = _has_labels(cut, axis)
    if has_labels:
        yield Measure(3, "its fields share this axis, and no other")
    elif len(shapes[0]) == 1 and len(cut.takes) > 1 and not _are_embeddings(cut):
        yield Measure(0.5, "its fields are equally long")
    if cut.is_flat or cut.at_other_rates:
        yield Measure(0.5, "")
    if axis or cut.is_stacked:
        yield Measure(-1.2, "samples seldom lie along a later axis")
    if axis and len(lengths) > 1 and len(shapes[0]) == 2 and shapes[0][0] <= CHANNELS:
        yield Measure(-2.5, "it runs along a few channels, as time does")
    if cut.marks:
        yield Measure(1, f"{cut.marks.names[0]} marks episodes")
    if len(lengths) > 1 and len(rows) == 1 and (has_labels or not axis) and not _may_be_signals(cut):
        yield Measure(0.5, "only this axis differs in length")
    if len(shapes[0]) > 2 and max(lengths) >= _BATCH and (has_labels or not _is_side(shapes, axis)):
        yield Measure(1.5, "it counts hundreds of arrays")
    if not has_labels:
        yield min(_cuts_through(cut, axis), default=Measure(0, ""))  # only the strongest sign counts
        if are_several and len(rows) > 1:
            yield Measure(-1.5, "the later axes differ in length")
    masks = (each for each in map(grouping.member, cut.left_out) if each.shape == shapes[0][1:] and each.kind != "f")
    if len(shapes[0]) > 2 and not has_labels and any(masks):
        yield Measure(-4.5, "it leaves out a mask")
    elif are_several or cut.marks:
        yield from _left_out_of_rows(cut, has_labels)


def _has_labels(cut: Cut, axis: int) -> bool:
    """Return whether the rows of this cut look like labelled samples.

    They do if they are records of a table, or if another member has one value for each row and shares no other axis
    with the main data.
    """
    grouping = cut.grouping
    main = grouping.member(cut.main)
    per_row = (name for name, take in cut.takes.items() if take.use is not Use.WHOLE and name != cut.main)
    # A dataset of the same name is more of the same, unless it is a partner.
    others = [name for name in per_row if grouping.paired or grouping.member(name).name != main.name]
    if not main.is_numbers or Take(Use.STEPS) in cut.takes.values() or cut.at_other_rates:
        return True
    if len(main.shape) == 1:
        is_table = len(others) >= 3 and not _are_embeddings(cut)
        return is_table or any(not each.is_numbers or len(each.shape) > 1 for each in map(grouping.member, others))
    if axis not in (0, len(main.shape) - 1):
        return False
    beside = slice(-1, None) if axis else slice(1)
    own = [row[beside] for row in cut.row_shapes(cut.main)]
    labels = [name for name in others if [row[beside] for row in cut.row_shapes(name)] != own]
    lengths = {shape[axis] for shape in grouping.shapes[cut.main]}
    if len(grouping.complete) > 1 and len(lengths) == 1:
        if max(lengths) <= CHANNELS:  # which may have names, and pictures of several sizes
            labels = [name for name in labels if grouping.member(name).is_numbers and len(grouping.shapes[name][0]) < 3]
        if any(each.kind == "f" and each.shape == main.shape[1:2] for each in map(grouping.member, cut.left_out)):
            labels = [name for name in labels if grouping.member(name).kind != "f" or cut.row_shapes(name)[0]]  # a grid
    return bool(labels)


def _cuts_through(cut: Cut, axis: int) -> Iterator[Measure]:
    """Yield the signs that an axis lies within a sample."""
    grouping = cut.grouping
    shapes = grouping.shapes[cut.main]
    lengths = {shape[axis] for shape in shapes}
    if _is_side(shapes, axis):
        is_square = all(len(set(shape[:2])) == 1 for shape in shapes)
        # Files of one plain matrix each may as well be tables, so those come out close.
        is_plain = not is_square and len(set(shapes)) == 1 and len(shapes[0]) == 2 and len(cut.takes) == 1
        yield Measure(-1 if is_plain else -2.5, "it is a side of a picture")
    if axis and len(shapes[0]) > 2:
        yield Measure(-3, "it cuts through a volume")
    if len(grouping.complete) < 2 or len(shapes[0]) < 2:
        return
    is_a_count = len(shapes[0]) == 2 and len(lengths) > 1 and len(set(cut.row_shapes(cut.main))) == 1
    if len(cut.takes) > 1 and not is_a_count:
        is_volume = len(shapes[0]) > 2 and shapes[0][-1] > _COLOURS
        are_equal = is_volume and all(grouping.shapes[name] == shapes for name in cut.takes)
        yield Measure(-2 if are_equal else -1, "its fields agree in other axes too, as an image and its mask do")
    are_few = max(lengths) <= CHANNELS and all(max(shape) >= 2 * shape[axis] for shape in shapes)
    are_colours = max(lengths) <= _COLOURS
    if are_few and (len(lengths) == 1 or (are_colours and len(shapes[0]) > 2)):
        yield Measure(-2, "it counts channels") if are_colours else Measure(-1.5, "it may count channels")


def _is_side(shapes: list[Lengths], axis: int) -> bool:
    """Return whether an axis is the height of a picture, or a side of a cube.

    An axis whose length alone varies is a count.
    """
    heights, widths = {shape[0] for shape in shapes}, {shape[1:2] for shape in shapes}
    if axis or len(shapes[0]) < 2 or (len(heights) > 1 and len(widths) == 1):
        return False
    for height, width, *rest in shapes:
        is_flat = not rest or (len(rest) == 1 and rest[0] <= CHANNELS and rest[0] < width)
        if height != width and not (is_flat and min(height, width) >= max(CHANNELS, height / 3, width / 3)):
            return False
    return True


def _left_out_of_rows(cut: Cut, has_labels: bool) -> Iterator[Measure]:
    """Yield penalties for cutting a unit into rows although it has members without rows, such as one label.

    Such members suggest that the whole unit is one sample.
    """
    grouping = cut.grouping
    numbers = [name for name in cut.left_out if grouping.member(name).is_numbers]
    if cut.marks and cut.marks.rule != "ends":
        is_labelled = any(grouping.member(name).length == cut.marks.runs(grouping.forms[0]) for name in numbers)
    else:
        lengths = [shape[0] for shape in grouping.shapes[cut.main]]
        for name in numbers:
            shapes = grouping.shapes[name]
            is_along = all(length in shape for shape, length in zip(shapes, lengths, strict=True))
            if len(set(shapes)) > 1 and not is_along:
                yield Measure(-4.5, f"it leaves out {name}, which is data too")
                break
        is_labelled = any(math.prod(grouping.shapes[name][0]) <= 2 * CHANNELS for name in numbers)
    attributes = []  # one may be the label, unless it is merely a length
    if not (is_labelled or has_labels):
        attributes = [name for name, is_count in grouping.counting_attributes.items() if not is_count]
        is_labelled = any(target_in(name) or "class" in words_in(name) for name in attributes if name != "CLASS")
        attributes = [name for name in attributes if topic_of(name) is Topic.UNKNOWN]
        is_labelled = is_labelled or bool(attributes and grouping.is_below_top)
    is_point = cut.is_of_points
    if is_labelled:
        points = (-4.5 if is_point else -1) if has_labels else (-3 if is_point else -1.5)
        yield Measure(points, "a label of the whole would be repeated over its rows")
    elif attributes:  # files have all kinds of attributes, so this only makes the two readings close
        yield Measure(-1, f"the attribute {attributes[0]} may be a label of each file")
    elif _may_be_signals(cut):
        yield Measure(-1, "a row is only a few numbers")
    elif is_point and len(cut.takes) == 1 and (grouping.is_below_top or cut.marks):
        yield Measure(-2 if ITSELF in cut.takes else -1.5, "a row is only a few numbers")


def _may_be_signals(cut: Cut) -> bool:
    """Return whether there are many files of one long, narrow array.

    Those are as often sounds or point clouds as a table's parts.
    """
    grouping = cut.grouping
    if grouping.is_below_top or len(grouping.complete) <= MANY or len(cut.takes) > 1 or not cut.is_of_points:
        return False
    return max(shape[cut.axis or 0] for shape in grouping.shapes[cut.main]) >= _BATCH
