"""Ways to cut the units of a grouping into samples: whole, along an axis, or into runs of rows."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from h5convert.layouts.readings.contents import Shape
from h5convert.layouts.readings.groupings import Grouping
from h5convert.layouts.readings.marks import Marks, is_coordinate, marks_of

CHANNELS = 16  # at most
_COORDINATES = 3
_SHORTEST_SEQUENCE = 3  # shorter arrays differ by one for many reasons
_FAR_LONGER = 16  # times the first axis: then floats along the last are rather labels than, say, a mean


class Role(Enum):
    """How a member gets into the samples."""

    ROWS = auto()  # a row for each
    STEPS = auto()  # one row more: this step, and the next
    WHOLE = auto()  # all of it, as a molecule's atoms go with each of its conformers
    RUNS = auto()  # a row for each run


class Take(NamedTuple):
    role: Role
    axis: int = 0


class Measure(NamedTuple):
    points: float
    why: str


class Cut(NamedTuple):
    grouping: Grouping
    main: str
    axis: int | None  # of the main member. None if each unit is one sample
    takes: Mapping[str, Take]
    marks: Marks | None = None
    is_by_runs: bool = False  # whether each run between the marks is one sample
    is_stacked: bool = False  # whether the first axis counts episodes, and the second one rows
    needs: tuple[str, ...] = ()  # optional members, without which a unit is left out
    measures: tuple[Measure, ...] = ()

    @property
    def score(self) -> float:
        return sum(measure.points for measure in self.measures)

    @property
    def left_out(self) -> list[str]:
        """Of the members that all units have."""
        return [name for name in self.grouping.shapes if name not in self.takes]

    @property
    def is_flat(self) -> bool:
        """Whether its samples are those of the default rule."""
        grouping = self.grouping
        by_rows = self.axis == 0 and set(self.takes.values()) == {Take(Role.ROWS)} and not self.is_stacked
        return (
            by_rows and not (self.is_by_runs or grouping.is_in_files or grouping.paired) and self.main == grouping.main
        )

    @property
    def samples(self) -> int:
        units = [unit for unit in self.grouping.complete if not self.needs or unit.members.keys() >= set(self.needs)]
        if self.axis is None:
            return len(units)
        if self.marks and self.is_by_runs:
            return sum(self.marks.runs(unit) for unit in units)
        shapes = [unit.members[self.main].shape for unit in units]
        if self.is_stacked:
            return sum(math.prod(shape[:2]) for shape in shapes)
        return sum(shape[self.axis] - (self.takes[self.main].role is Role.STEPS) for shape in shapes if all(shape))

    @property
    def coverage(self) -> float:
        """The share of all data that lies in the samples, or that marks them."""
        names = {*self.takes, *(self.marks.names if self.marks else ())}
        members = (unit.members.items() for unit in self.grouping.complete)
        taken = sum(dataset.nbytes for each in members for name, dataset in each if name in names)
        return taken / max(1, self.grouping.contents.nbytes)

    @property
    def is_of_points(self) -> bool:
        """Whether each field of a row has only a few numbers, as a point of a cloud or an instant of a sound does."""
        sizes = [math.prod(self.row_shapes(name)[0]) for name, take in self.takes.items() if take.role is Role.ROWS]
        is_few = bool(sizes) and max(sizes) <= (_COORDINATES if len(sizes) > 1 else _COORDINATES + 1)
        return is_few and not self.is_by_runs and self.grouping.member(self.main).is_numbers

    def row_shapes(self, name: str) -> list[Shape]:
        """What a sample has of a member, in each of the forms."""
        role, axis = self.takes[name]
        shapes = self.grouping.shapes[name]
        return shapes if role is Role.WHOLE else [shape[:axis] + shape[axis + 1 :] for shape in shapes]


def cuts(grouping: Grouping) -> Iterator[Cut]:
    main, shapes = grouping.main, grouping.shapes
    if rank := len(shapes[main][0]):
        rows = _along(grouping, main, 0)
        yield from _with_marks(rows)
        if needs := tuple(name for name in grouping.optional if _is_as_long(grouping, name)):
            yield rows._replace(needs=needs)
        if _may_be_trajectories(rows):
            yield rows._replace(is_stacked=True)
        for axis in sorted({1, rank - 1} & set(range(1, rank))) if grouping.member(main).is_numbers else ():
            other = _along(grouping, main, axis)
            if any(_lies_across(grouping, name, axis) for name in other.takes if name != main):
                yield other
        sizes: Counter[int] = Counter()
        for name in rows.left_out:
            if shapes[name][0]:
                sizes[shapes[name][0][0]] += grouping.member(name).nbytes
        for length, _ in sizes.most_common(1):  # the largest dataset may be a lookup table
            names = [name for name in rows.left_out if shapes[name][0][:1] == (length,)]
            yield _along(grouping, max(names, key=lambda name: grouping.member(name).nbytes), 0)
    whole = Cut(grouping, main, None, dict.fromkeys(shapes, Take(Role.WHOLE)))
    yield whole
    if grouping.optional and any(unit.members.keys() >= set(grouping.optional) for unit in grouping.forms):
        yield whole._replace(needs=tuple(grouping.optional))


def _along(grouping: Grouping, main: str, axis: int) -> Cut:
    """Every unit has a say in what lines up: in one alone, lengths agree by chance."""
    own = grouping.shapes[main]
    lengths = [shape[axis] for shape in own]
    takes = {}
    shorter = []
    for name, shapes in grouping.shapes.items():
        if not shapes[0]:
            continue
        rank = len(shapes[0])
        # Along a later axis, shapes are matched from their ends.
        its_axis = axis and axis + rank - len(own[0])
        surplus = (
            {shape[its_axis] - length for shape, length in zip(shapes, lengths, strict=True)} if its_axis >= 0 else {}
        )
        if surplus == {0}:
            takes[name] = Take(Role.ROWS, its_axis)
        elif axis or main != grouping.main:
            continue
        elif [shape[:2] for shape in shapes] == [(1, length) for length in lengths] and grouping.member(
            name
        ).is_numbers:
            takes[name] = Take(Role.ROWS, 1)
        elif len(set(shapes)) > 1 and all(shape[0] in other[1:] for shape, other in zip(shapes, own, strict=True)):
            takes[name] = Take(Role.WHOLE)
        elif (
            surplus in ({1}, {-1})
            and not (grouping.paired and len(grouping.units) == 1)
            and _may_be_steps(grouping, name, main)
        ):
            takes[name] = Take(Role.STEPS if surplus == {1} else Role.ROWS)
            shorter += [name] * (surplus == {-1})
    if shorter:  # then its rows are the samples
        takes = {name: take for name, take in takes.items() if take.role is not Role.STEPS}
        takes |= {
            name: Take(Role.STEPS) for name, take in takes.items() if take == Take(Role.ROWS) and name not in shorter
        }
    return Cut(grouping, main, axis, takes)


def _lies_across(grouping: Grouping, name: str, axis: int) -> bool:
    """Whether a member speaks for samples along a later axis. A vector there mostly describes that axis."""
    dataset, shape = grouping.member(name), grouping.member(grouping.main).shape
    if axis == 1 and len(shape) > 2 and dataset.shape == shape[1:]:  # the labels of a volume that has channels
        return shape[0] <= CHANNELS
    if axis < len(shape) - 1 or shape[-1] <= shape[0] or not dataset.is_numbers:
        return False
    if len(dataset.shape) > 1:
        return 4 * math.prod(dataset.shape) <= math.prod(shape)
    return (dataset.kind != "f" or shape[-1] > _FAR_LONGER * shape[0]) and not is_coordinate(dataset)


def _may_be_steps(grouping: Grouping, name: str, main: str) -> bool:
    """T+1 observations beside T actions; and not offsets, the coordinates of another axis, or more of the same."""
    dataset, other = grouping.member(name), grouping.member(main)
    longest = max(min(one[0], two[0]) for one, two in zip(grouping.shapes[name], grouping.shapes[main], strict=True))
    if not dataset.is_numbers or longest < _SHORTEST_SEQUENCE or dataset.name == other.name:
        return False
    if len(dataset.shape) > 1:
        return len(dataset.shape) < 3 or dataset.shape[1:] != other.shape[1:]
    is_longer = dataset.shape[0] > other.shape[0]
    if is_longer and len(other.shape) > 1:
        return dataset.kind not in "iu" and dataset.shape[0] not in other.shape[1:]
    return True


def _is_as_long(grouping: Grouping, name: str) -> bool:
    holders = [unit.members for unit in grouping.forms if name in unit.members]
    return all(members[name].length == members[grouping.main].length for members in holders)


def _with_marks(rows: Cut) -> Iterator[Cut]:
    """The same rows, in episodes if something marks them; and then also a sample for each episode."""
    is_plain = set(rows.takes.values()) == {Take(Role.ROWS)} and not rows.grouping.paired
    marks = marks_of(rows.grouping, list(rows.takes), rows.left_out) if is_plain else None
    yield rows._replace(marks=marks)
    if marks and marks.rule != "ends":
        forms = rows.grouping.forms
        for_each = (
            name for name in rows.left_out if all(unit.members[name].length == marks.runs(unit) for unit in forms)
        )
        per_run = {name: Take(Role.RUNS) for name in for_each if name not in marks.names}
        yield rows._replace(takes={**rows.takes, **per_run}, marks=marks, is_by_runs=True)


def _may_be_trajectories(rows: Cut) -> bool:
    """An array of (trajectories, time, ...) may be read step by step as well."""
    grouping = rows.grouping
    main = grouping.member(rows.main)
    if len(main.shape) < 3 or main.shape[1] < 2 or grouping.paired or set(rows.takes.values()) != {Take(Role.ROWS)}:
        return False
    others = [grouping.member(name).shape for name in grouping.shapes if name != rows.main]
    has_clock = any(shape in ((main.shape[1],), (main.shape[1] + 1,)) for shape in others)
    has_more_steps = any(shape[:2] == main.shape[:2] and shape[2:3] != main.shape[2:3] for shape in others)
    return main.shape[1] != main.shape[2] and (has_clock or has_more_steps or (main.kind == "f" and main.shape[1] > 4))
