"""Lists the ways to group datasets into units that are alike: each file, or each of some similar groups or datasets."""

import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from h5convert.common.globs import groups_above
from h5convert.execute.placeholders import is_placeholder
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.patterns import blanked, stem
from h5convert.model.catalog import Node, Scan
from h5convert.model.selector import Selector
from h5convert.model.splits import split_of
from h5convert.plan.roles import dataset_bytes
from h5convert.plan.select import MOST_COLUMNS

MANY = 8  # like siblings. More than this are seldom the cameras or the tables of one recording
ITSELF = ""  # the name of the one member of a unit that is a dataset
_DEEPEST = 6  # levels at which units are looked for
_COMPARED = 64  # units whose attributes are compared
_FAMILIES = 2  # at each. A lookup table may be larger than the samples


Lengths = tuple[int, ...]
Holder = str | int
"""The object that has an attribute: the unit ITSELF, its main member by name, or a group above it by its depth."""
_SAMPLE = re.compile("sample|example|item|clip|trace", re.IGNORECASE)


class Dataset(NamedTuple):
    """A dataset as the structure sees it. A compound counts as one."""

    node: Node
    kind: str  # numpy's letter for numbers; or record, text, bytes, sequence or sparse
    shape: Lengths
    nbytes: int

    @staticmethod
    def of(node: Node) -> "Dataset":
        leaf = node.leaf
        if leaf.members:
            return Dataset(node, "record", node.shape[: node.rank], dataset_bytes(node))
        return Dataset(node, leaf.dtype[1] if leaf.element == "number" else leaf.element, node.shape, node.nbytes)

    @property
    def is_numbers(self) -> bool:
        return len(self.kind) == 1

    @property
    def length(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def name(self) -> str:
        return self.node.path.rpartition("/")[2]


class Contents(NamedTuple):
    """All datasets of the sources, as a scan without options found them."""

    files: Mapping[str, Mapping[str, Dataset]]  # by location and by path. A compound appears once
    attrs: Mapping[str, Mapping[str, str]]  # likewise, as JSON
    base: str  # the folder that the files have in common
    datasets: int
    nbytes: int

    @staticmethod
    def of(scans: Sequence[Scan], base: str) -> "Contents":
        files = {scan.file: {node.path: Dataset.of(node) for node in scan.roots[0].nodes.values()} for scan in scans}
        sizes = [dataset.nbytes for datasets in files.values() for dataset in datasets.values()]
        return Contents(files, {scan.file: scan.roots[0].attrs or {} for scan in scans}, base, len(sizes), sum(sizes))

    @property
    def first(self) -> Mapping[str, Dataset]:
        return next(iter(self.files.values()))

    @property
    def largest(self) -> Dataset:
        """The largest dataset of the first file. With `--root /`, its length is the number of samples."""
        return max(self.first.values(), key=lambda dataset: (bool(dataset.shape), dataset.nbytes))


class Unit(NamedTuple):
    """A file, a group or a dataset that one match of `--root` would be, with the datasets in it."""

    file: str
    root: str
    members: Mapping[str, Dataset]  # by the name of the field that each would be

    @property
    def types(self) -> object:
        return tuple((name, each.node.leaf.dtype) for name, each in self.members.items())


@dataclass
class Grouping:
    """Units that are alike, such as the episode groups of all files."""

    contents: Contents
    noun: str  # what a unit is
    units: list[Unit]
    paired: Mapping[str, str] = field(default_factory=dict)  # the `-f` path of each member, if they lie apart
    selector: Selector | None = None  # unless it follows from the roots of the units
    alone: str = ""  # the split that it is, of several

    @cached_property
    def main(self) -> str:
        """The member that holds the most data, among those that most units have."""
        sizes: Counter[str] = Counter()
        holders = Counter(name for unit in self.units for name in unit.members)
        for unit in self.units:
            for name, dataset in unit.members.items():
                sizes[name] += dataset.nbytes if dataset.shape else -1
        return max(sizes, key=lambda name: (2 * holders[name] > len(self.units) and sizes[name] > 0, sizes[name]))

    @cached_property
    def complete(self) -> list[Unit]:
        """The units that have the main member."""
        return [unit for unit in self.units if self.main in unit.members]

    @cached_property
    def forms(self) -> list[Unit]:
        """One unit for each combination of members, types and shapes.

        Empty units are skipped, as writers give them any shape.
        """
        forms: dict[object, Unit] = {}
        for unit in self.complete:
            forms.setdefault((unit.types, *(each.shape for each in unit.members.values())), unit)
        return [unit for unit in forms.values() if unit.members[self.main].nbytes] or list(forms.values())

    @cached_property
    def shapes(self) -> dict[str, list[Lengths]]:
        """For each member that all units have with the same rank: its shape in each of the forms."""
        first, *others = self.forms
        shared = set(first.members).intersection(*(unit.members for unit in others))
        found = {name: [unit.members[name].shape for unit in self.forms] for name in first.members if name in shared}
        return {name: shapes for name, shapes in found.items() if len(set(map(len, shapes))) == 1}

    @cached_property
    def optional(self) -> list[str]:
        """The members that some units lack, or whose rank differs."""
        return list({name: None for unit in self.forms for name in unit.members if name not in self.shapes})

    def member(self, name: str) -> Dataset:
        return self.forms[0].members[name]

    @property
    def is_below_top(self) -> bool:
        return self.units[0].root != "/"

    @property
    def is_usable(self) -> bool:
        is_narrow = len(self.units[0].members) <= MOST_COLUMNS
        return is_narrow and self.main in self.shapes and (len(self.complete) > 1 or not self.is_below_top)

    @cached_property
    def splits(self) -> set[str]:
        """The splits that the units belong to, if each has one and there are several."""
        base, splits = self.contents.base, set()
        for unit in self.complete:
            if not (split := split_of(base, unit.file.removeprefix(base), unit.root)):
                return set()
            splits.add(split)
        return splits if len(splits) > 1 else set()

    @cached_property
    def outside(self) -> list[Dataset]:
        """The datasets of the first file that lie in no unit."""
        file = self.units[0].file
        inside = {each.node.path for unit in self.units if unit.file == file for each in unit.members.values()}
        return [dataset for path, dataset in self.contents.files[file].items() if path not in inside]

    @cached_property
    def counting_attributes(self) -> dict[str, bool]:
        """For each attribute in which the units differ, whether it merely says how long each is."""
        units = self.complete[:: math.ceil(len(self.complete) / _COMPARED)]
        lengths = [unit.members[self.main].length for unit in units]
        return {name: values == lengths for (_, name), values in self.differing_attributes(units, above=False).items()}

    def differing_attributes(self, units: Sequence[Unit], above: bool) -> dict[tuple[Holder, str], list[Any]]:
        """Return the values of each attribute in which these units differ, by its holder and name.

        `above` adds the groups above.
        """
        values: dict[tuple[Holder, str], list[Any]] = {}
        for unit in units:
            holders: dict[str, Holder] = {unit.root: ITSELF}
            holders.setdefault(unit.members[self.main].node.path, self.main)
            if above and unit.root != "/":
                holders |= {group: depth for depth, group in enumerate(["/", *groups_above(unit.root)])}
            for path, holder in holders.items():
                document = self.contents.attrs[unit.file].get(path)
                for name, value in json.loads(document).items() if document else ():
                    values.setdefault((holder, name), []).append(value)
        return {key: found for key, found in values.items() if found.count(found[0]) < len(units)}


def are_numbered_parts(datasets: Iterable[Dataset]) -> bool:
    """Return whether these are arrays of one shape in one group, whose names differ only in a number.

    Numbered vectors are more likely the columns of a table, so they count only if they are named like samples.
    """
    forms = {(posixpath.dirname(each.node.path), stem(each.name), each.shape) for each in datasets}
    return len(forms) == 1 and any(len(shape) > 1 or _SAMPLE.match(name) for _, name, shape in forms)


def by_depth(contents: Contents) -> Iterator[Grouping]:
    """Yield the candidate groupings: first one by files, and then one for each family of similar objects at each depth.

    A family is groups with the same members, or datasets of one type and rank.
    """
    yield Grouping(contents, "file", _with_placeholders(_at_depth(contents, 0)), selector=Selector())
    for depth in range(1, _DEEPEST + 1):
        if not (units := _at_depth(contents, depth)):
            break
        for family in map(_with_placeholders, _families(units)):
            parents = {(unit.file, unit.root.rpartition("/")[0]) for unit in family}
            is_renamed = any(posixpath.basename(unit.root) != posixpath.basename(family[0].root) for unit in family)
            if len(parents) < len(family) or is_renamed:  # or else the level above has the same units
                places = {parent for _, parent in parents}
                noun = "dataset" if ITSELF in family[0].members else "group"
                yield Grouping(contents, f"{noun} in {places.pop() or '/'}" if len(places) == 1 else noun, family)


def _at_depth(contents: Contents, depth: int) -> list[Unit]:
    units = []
    for file, datasets in contents.files.items():
        members: dict[str, dict[str, Dataset]] = {}
        for path, dataset in datasets.items():
            levels = path.split("/", depth + 1)
            if len(levels) > depth + 1:
                members.setdefault(path[: -len(levels[-1]) - 1] or "/", {})[levels[-1]] = dataset
            elif len(levels) > depth:
                members[path] = {ITSELF: dataset}
        units += [Unit(file, root, own) for root, own in members.items()]
    return units


def _with_placeholders(units: list[Unit]) -> list[Unit]:
    """Take a member that is the text "None" in some units, and numbers in others, for numbers in all of them."""
    texts = {
        name: each for unit in units for name, each in unit.members.items() if each.kind == "text" and not each.shape
    }
    numbers = {
        name: unit.members[name] for name in texts for unit in units if unit.members.get(name, texts[name]).is_numbers
    }
    if not numbers:
        return units
    with Reader() as reader:
        models = {
            name: each._replace(nbytes=0) for name, each in numbers.items() if is_placeholder(reader, texts[name].node)
        }

    def completed(unit: Unit) -> Unit:
        lacks = (name for name in models if name in unit.members and not unit.members[name].is_numbers)
        return unit._replace(members={**unit.members, **{name: models[name] for name in lacks}})

    return list(map(completed, units))


def _families(units: list[Unit]) -> Iterator[list[Unit]]:
    """Sort units into families that are alike, and yield those with the most data."""
    kinds: list[frozenset[object]] = []
    sizes: Counter[frozenset[object]] = Counter()
    for unit in units:
        itself = unit.members.get(ITSELF)
        kinds.append(frozenset([(itself.kind, len(itself.shape))] if itself else unit.members))
        sizes[kinds[-1]] += itself.nbytes if itself else sum(each.nbytes for each in unit.members.values())
    left = [kind for kind, _ in sizes.most_common()]
    for _ in range(_FAMILIES):
        if not left:
            return
        model = left[0]
        alike = {kind for kind in left if kind <= model or 2 * len(kind & model) >= max(len(kind), len(model))}
        left = [kind for kind in left if kind not in alike]
        family = [unit for unit, kind in zip(units, kinds, strict=True) if kind in alike]
        if ITSELF in family[0].members and len({unit.root for unit in family}) < MANY:
            family = _closely_alike(family)
        if len(family) > 1:
            yield family


def _closely_alike(units: list[Unit]) -> list[Unit]:
    """Return those of a few datasets that are close in shape.

    One type and rank is not enough: data and its centroids have that.
    """
    model = max((unit.members[ITSELF] for unit in units), key=lambda dataset: dataset.nbytes)

    def is_close(dataset: Dataset) -> bool:
        if len(units) == 2 and 4 * dataset.nbytes < model.nbytes and not split_of("", "", dataset.node.path):
            return False
        sides = zip(dataset.shape, model.shape, strict=True)
        return dataset.shape[1:] == model.shape[1:] or all(max(pair) <= 3 * min(pair) for pair in sides)

    if model.is_numbers and len(model.shape) < 2 and len(units) < MANY // 2:
        # Two or three vectors are rather columns, unless their names count them or their lengths merely scatter.
        vectors = [unit.members[ITSELF] for unit in units]
        are_counted = len({blanked(each.node.path) for each in vectors}) == 1 or split_of("", "", model.node.path)
        if not are_counted and len({each.length for each in vectors if 2 * each.nbytes > model.nbytes}) < 3:
            return []
    return [unit for unit in units if is_close(unit.members[ITSELF])]
