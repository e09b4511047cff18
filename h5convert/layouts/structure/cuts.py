"""Lists the ways to cut the units of a grouping into samples: whole, along an axis, or into runs of rows.

Shapes decide nearly all. A few values are read, to tell whether a vector marks runs or is the coordinate of an axis.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from h5convert.common import globs
from h5convert.common.memory import Array
from h5convert.errors import BadSource
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.structure.groupings import ITSELF, Dataset, Grouping, Lengths, Unit

CHANNELS = 16  # at most
_COORDINATES = 3
_SHORTEST_SEQUENCE = 3  # shorter arrays differ by one for many reasons
_FAR_LONGER = 16  # times the first axis: then floats along the last are rather labels than, say, a mean
_MOST_OFFSETS = 10_000_000  # that are read
_MOST_CANDIDATES = 8
_GLANCE = 64  # values
# A flag looks like any rare label, and lengths like the sizes of classes. Neither changes what a sample is.
_FLAG = re.compile(r"(is_)?(terminals?|timeouts?|dones?|terminat(ed|ions?)|truncat(ed|ions?)|last|(episode_)?ends?)")
_LENGTHS = re.compile(r"episode|traj|demo|seq|len|hits")


class Use(Enum):
    """How a member of a unit gets into the samples."""

    ROWS = auto()  # a row for each
    STEPS = auto()  # one row more: this step, and the next
    WHOLE = auto()  # all of it, as a molecule's atoms go with each of its conformers
    RUNS = auto()  # a row for each run
    LOOKUP = auto()  # the row that each sample names, or that every so many share
    FOLD = auto()  # so many rows for each


class Take(NamedTuple):
    """How one member is taken, and along which of its axes."""

    use: Use
    axis: int = 0
    by: str = ""  # what stands in the brackets of a lookup
    rows: int = 0  # of a fold


class Marks(NamedTuple):
    """The members that mark episodes, and the rule of `--segments` that reads them."""

    rule: str  # of `--segments`
    names: tuple[str, ...]

    def runs(self, unit: Unit) -> int:
        """Return how many runs they mark in a unit. This does not hold for flags."""
        shape = unit.members[self.names[0]].shape
        return shape[0] - (self.rule == "offsets" and len(shape) == 1)


class Measure(NamedTuple):
    """Points for or against a cut, and the reason that `inspect` shows."""

    points: float
    why: str


class Cut(NamedTuple):
    """One way to cut the units of a grouping into samples. `main` is the member whose axis counts them."""

    grouping: Grouping
    main: str
    axis: int | None  # of the main member. None if each unit is one sample
    takes: Mapping[str, Take]
    marks: Marks | None = None
    is_by_runs: bool = False  # whether each run between the marks is one sample
    is_stacked: bool = False  # whether the first axis counts episodes, and the second one rows
    needs: tuple[str, ...] = ()  # optional members, without which a unit is left out
    measures: tuple[Measure, ...] = ()
    doubt: str = ""  # about a lookup or a fold that it has, or that it lacks
    is_remote: bool = False  # whether only lengths speak for its lookups or folds, so that it must not come first

    @property
    def score(self) -> float:
        return sum(measure.points for measure in self.measures)

    @property
    def left_out(self) -> list[str]:
        """The members that all units have, and that are neither in the samples nor mark them."""
        marks = self.marks.names if self.marks else ()
        return [name for name in self.grouping.shapes if name not in self.takes and name not in marks]

    @property
    def is_flat(self) -> bool:
        """Whether its samples are simply the rows of each file's largest dataset."""
        grouping = self.grouping
        is_default = self.main == grouping.main and not (grouping.is_below_top or grouping.paired)
        return is_default and self.is_by_rows and not (self.is_stacked or self.is_by_runs)

    @property
    def kind(self) -> str:
        """Text that tells this cut from the others, and stays the same when more files of the same layout are added."""
        grouping = self.grouping
        depth = len(globs.levels(grouping.units[0].root))
        units = [depth, ITSELF in self.takes, bool(grouping.paired), grouping.alone]
        main = None if self.main == grouping.main else self.main
        return json.dumps(
            [*units, main, self.axis, self.marks, self.is_by_runs, self.is_stacked, self.needs, *self.at_other_rates]
        )

    @property
    def at_other_rates(self) -> list[str]:
        """The members that it takes by a lookup or by a fold."""
        return [name for name, take in self.takes.items() if take.use in (Use.LOOKUP, Use.FOLD)]

    @property
    def is_by_rows(self) -> bool:
        """Whether every member that it takes has one sample in each row."""
        return set(self.takes.values()) == {Take(Use.ROWS)}

    @property
    def units(self) -> list[Unit]:
        """The units that are not left out."""
        return [unit for unit in self.grouping.complete if not self.needs or unit.members.keys() >= set(self.needs)]

    @property
    def samples(self) -> int:
        if self.axis is None:
            return len(self.units)
        if self.marks and self.is_by_runs:
            return sum(self.marks.runs(unit) for unit in self.units)
        shapes = [unit.members[self.main].shape for unit in self.units]
        if self.is_stacked:
            return sum(math.prod(shape[:2]) for shape in shapes)
        return sum(shape[self.axis] - (self.takes[self.main].use is Use.STEPS) for shape in shapes if all(shape))

    @property
    def coverage(self) -> float:
        """The share of all data that lies in the samples, or that marks them."""
        return self.share_of({*self.takes, *(self.marks.names if self.marks else ())})

    def share_of(self, names: Collection[str]) -> float:
        """Return the share of all data that these members of the units hold."""
        members = (unit.members.items() for unit in self.grouping.complete)
        taken = sum(dataset.nbytes for each in members for name, dataset in each if name in names)
        return taken / max(1, self.grouping.contents.nbytes)

    @property
    def is_of_points(self) -> bool:
        """Whether each field of a row has only a few numbers, as a point of a cloud or an instant of a sound does."""
        sizes = [math.prod(self.row_shapes(name)[0]) for name, take in self.takes.items() if take.use is Use.ROWS]
        is_few = bool(sizes) and max(sizes) <= (_COORDINATES if len(sizes) > 1 else _COORDINATES + 1)
        return is_few and not (self.is_by_runs or self.at_other_rates) and self.grouping.member(self.main).is_numbers

    def row_shapes(self, name: str) -> list[Lengths]:
        """Return the shape that a member has in one sample, for each of the grouping's forms."""
        use, axis, _, rows = self.takes[name]
        shapes = self.grouping.shapes[name]
        return (
            shapes
            if use is Use.WHOLE
            else [(rows,) * bool(rows) + shape[:axis] + shape[axis + 1 :] for shape in shapes]
        )


def cuts(grouping: Grouping) -> Iterator[Cut]:
    """Yield every plausible way to cut the units of a grouping."""
    main, shapes = grouping.main, grouping.shapes
    if rank := len(shapes[main][0]):
        rows = along(grouping, main, 0)
        yield from _with_marks(rows)
        if needs := tuple(name for name in grouping.optional if is_as_long(grouping, name)):
            yield rows._replace(needs=needs)
        if _may_be_trajectories(rows):
            yield rows._replace(is_stacked=True)
        later_axes = {1, rank - 1} if rank > 1 and grouping.member(main).is_numbers else set()
        for axis in sorted(later_axes):
            other = along(grouping, main, axis)
            if any(_lies_across(grouping, name, axis) for name in other.takes if name != main):
                yield other
        by_length: dict[int, dict[str, int]] = {}
        for name in (name for name in rows.left_out if shapes[name][0]):
            by_length.setdefault(shapes[name][0][0], {})[name] = grouping.member(name).nbytes
        if sizes := max(by_length.values(), key=lambda sizes: sum(sizes.values()), default=None):
            yield along(grouping, max(sizes, key=sizes.__getitem__), 0)  # the largest dataset may be a lookup table
    whole = Cut(grouping, main, None, dict.fromkeys(shapes, Take(Use.WHOLE)))
    yield whole
    if grouping.optional and any(unit.members.keys() >= set(grouping.optional) for unit in grouping.forms):
        yield whole._replace(needs=tuple(grouping.optional))


def along(grouping: Grouping, main: str, axis: int) -> Cut:
    """Return the cut along one axis of a member.

    Lengths must line up in every unit, since in one alone they may by chance.
    """
    own = grouping.shapes[main]
    takes = {}
    shorter = []
    for name, shapes in grouping.shapes.items():
        its_axis = axis and axis + len(shapes[0]) - len(own[0])  # along a later axis, shapes match from their ends
        if not 0 <= its_axis < len(shapes[0]):
            continue
        pairs = list(zip(shapes, own, strict=True))
        surplus = {shape[its_axis] - other[axis] for shape, other in pairs}
        if surplus == {0}:
            takes[name] = Take(Use.ROWS, its_axis)
        elif axis or main != grouping.main:
            continue
        elif all(shape[:2] == (1, other[0]) for shape, other in pairs) and grouping.member(name).is_numbers:
            takes[name] = Take(Use.ROWS, 1)
        elif len(set(shapes)) > 1 and all(shape[0] in other[1:] for shape, other in pairs):
            takes[name] = Take(Use.WHOLE)
        elif surplus in ({1}, {-1}) and _may_be_steps(grouping, name, main):
            takes[name] = Take(Use.STEPS if surplus == {1} else Use.ROWS)
            if surplus == {-1}:
                shorter.append(name)
    if shorter:  # then its rows are the samples
        longer = (name for name, take in takes.items() if take == Take(Use.ROWS) and name not in shorter)
        steps = dict.fromkeys(longer, Take(Use.STEPS))
        takes = {name: take for name, take in takes.items() if take.use is not Use.STEPS} | steps
    return Cut(grouping, main, axis, takes)


def _lies_across(grouping: Grouping, name: str, axis: int) -> bool:
    """Return whether a member suggests that samples lie along a later axis.

    A vector there mostly just describes that axis.
    """
    dataset, shape = grouping.member(name), grouping.member(grouping.main).shape
    if axis == 1 and len(shape) > 2 and dataset.shape == shape[1:]:  # the labels of a volume that has channels
        return shape[0] <= CHANNELS
    if axis < len(shape) - 1 or shape[-1] <= shape[0] or not dataset.is_numbers:
        return False
    if len(dataset.shape) > 1:
        return 4 * math.prod(dataset.shape) <= math.prod(shape)
    return (dataset.kind != "f" or shape[-1] > _FAR_LONGER * shape[0]) and not _is_coordinate(dataset)


def _may_be_steps(grouping: Grouping, name: str, main: str) -> bool:
    """Return whether a member that is one row longer or shorter looks like T+1 observations beside T actions.

    It does not if it looks like offsets, the coordinates of another axis, or more of the same data.
    """
    dataset, other = grouping.member(name), grouping.member(main)
    longest = max(min(one[0], two[0]) for one, two in zip(grouping.shapes[name], grouping.shapes[main], strict=True))
    is_more_of_it = dataset.name == other.name or (grouping.paired and len(grouping.units) == 1)
    if not dataset.is_numbers or longest < _SHORTEST_SEQUENCE or is_more_of_it:
        return False
    if len(dataset.shape) > 1:
        return len(dataset.shape) < 3 or dataset.shape[1:] != other.shape[1:]
    if dataset.shape[0] > other.shape[0] and len(other.shape) > 1:
        return dataset.kind not in "iu" and dataset.shape[0] not in other.shape[1:]
    return True


def is_as_long(grouping: Grouping, name: str) -> bool:
    """Return whether an optional member has a row for each row of the main one, wherever it is present."""
    holders = [unit.members for unit in grouping.forms if name in unit.members]
    return all(members[name].length == members[grouping.main].length for members in holders)


def _with_marks(rows: Cut) -> Iterator[Cut]:
    """Yield a cut into rows, in episodes if something marks them, and then also the cut with a sample for each
    episode.
    """
    grouping = rows.grouping
    marks = _marks(rows) if rows.is_by_rows and not grouping.paired else None
    yield rows._replace(marks=marks)
    if marks and marks.rule != "ends":
        runs = [(marks.runs(unit),) for unit in grouping.forms]
        labels = (name for name in rows.left_out if [shape[:1] for shape in grouping.shapes[name]] == runs)
        per_run = {name: Take(Use.RUNS) for name in labels if name not in marks.names}
        yield rows._replace(takes={**rows.takes, **per_run}, marks=marks, is_by_runs=True)


def _marks(rows: Cut) -> Marks | None:
    first = rows.grouping.forms[0].members
    integers = [name for name in rows.left_out if first[name].kind in ("i", "u") and first[name].shape]
    for name in integers[:_MOST_CANDIDATES]:
        if rule := _rule(first[name], first[rows.main].shape[0]):
            return Marks(rule, (name,))
    vectors = [name for name in rows.takes if first[name].is_numbers and first[name].shape[1:] in ((), (1,))]
    flags = tuple(name for name in vectors if _FLAG.fullmatch(first[name].name.lower()))
    return Marks("ends", flags) if flags and not rows.grouping.is_below_top else None


def _rule(dataset: Dataset, rows: int) -> str | None:
    """Return "offsets", "stops" or "lengths" if these integers cover all rows exactly in that way, and
    otherwise None.
    """
    is_list = len(dataset.shape) == 1
    fewest = 2 if is_list else 1
    if not rows or dataset.shape[1:] not in ((), (2,)) or not fewest <= dataset.shape[0] <= _MOST_OFFSETS:
        return None
    values = first_values(dataset, _MOST_OFFSETS).astype(np.int64)
    steps = np.diff(values, prepend=0)
    if len(values) and (steps >= 0).all() and values[-1] == rows:
        gaps = steps[:1] if is_list else steps[::2]  # before the first offset, or before each range
        return "offsets" if not gaps.any() else "stops" if is_list else None
    is_named = _LENGTHS.search(dataset.node.path.lower())
    return "lengths" if is_list and is_named and (values >= 0).all() and values.sum() == rows else None


def _is_coordinate(vector: Dataset) -> bool:
    """Return whether a vector rises or falls throughout, and does not merely number the rows."""
    values = first_values(vector, _GLANCE)
    if vector.kind not in "fiu" or (vector.kind != "f" and np.array_equal(values, np.arange(len(values)))):
        return False
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def first_values(dataset: Dataset, rows: int) -> Array:
    box = (range(min(rows, dataset.shape[0])), *map(range, dataset.shape[1:]))
    try:
        with Reader() as reader:
            return reader.read(dataset.node, box).flatten()
    except BadSource:  # the conversion will say what is wrong
        return np.empty(0)


def _may_be_trajectories(rows: Cut) -> bool:
    """Return whether the main array looks like (trajectories, time, ...), which may also be read step by step."""
    grouping = rows.grouping
    main = grouping.member(rows.main)
    if len(main.shape) < 3 or main.shape[1] < 2 or grouping.paired or not rows.is_by_rows:
        return False
    others = [grouping.member(name).shape for name in grouping.shapes if name != rows.main]
    has_clock = any(shape in ((main.shape[1],), (main.shape[1] + 1,)) for shape in others)
    has_more_steps = any(shape[:2] == main.shape[:2] and shape[2:3] != main.shape[2:3] for shape in others)
    return main.shape[1] != main.shape[2] and (has_clock or has_more_steps or (main.kind == "f" and main.shape[1] > 4))
