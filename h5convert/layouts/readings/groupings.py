"""Ways to group the datasets into units that are alike: each file, or each of some like groups or datasets."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from h5convert.layouts.readings.contents import Contents, Dataset, Shape
from h5convert.model.selector import Selector
from h5convert.model.splits import split_of
from h5convert.plan.select import MOST_COLUMNS

MANY = 8  # like siblings. More than this are seldom the cameras or the tables of one recording
ITSELF = ""  # the name of the one member of a unit that is a dataset
_DEEPEST = 6  # levels at which units are looked for
_FAMILIES = 2  # at each. A lookup table may be larger than the samples
_COMPARED = 64  # units whose attributes are compared


class Unit(NamedTuple):
    """What one match of `--root` would be."""

    file: str
    root: str
    members: Mapping[str, Dataset]  # by the name of the field that each would be


@dataclass
class Grouping:
    contents: Contents
    noun: str  # what a unit is
    units: list[Unit]
    paired: Mapping[str, str] = field(default_factory=dict)  # the `-f` path of each member, if they lie apart
    selector: Selector | None = None  # unless it follows from the roots of the units
    alone: str = ""  # the split that it is, of several

    @cached_property
    def main(self) -> str:
        """The member that holds the most."""
        sizes: dict[str, int] = {}
        for unit in self.units:
            for name, dataset in unit.members.items():
                sizes[name] = sizes.get(name, 0) + (dataset.nbytes if dataset.shape else -1)
        return max(sizes, key=sizes.__getitem__)

    @cached_property
    def complete(self) -> list[Unit]:
        """The units that have it."""
        return [unit for unit in self.units if self.main in unit.members]

    @cached_property
    def forms(self) -> list[Unit]:
        """One unit for each combination of members, types and shapes. Writers give an empty array any shape."""
        forms: dict[object, Unit] = {}
        for unit in self.complete:
            form = tuple((name, each.node.leaf.dtype, each.shape) for name, each in unit.members.items())
            forms.setdefault(form, unit)
        return [unit for unit in forms.values() if unit.members[self.main].nbytes] or list(forms.values())

    @cached_property
    def shapes(self) -> dict[str, list[Shape]]:
        """Of each member that all units have with one rank: its shape in each of the forms."""
        first, *others = self.forms
        shared = set(first.members).intersection(*(unit.members for unit in others))
        found = {name: [unit.members[name].shape for unit in self.forms] for name in first.members if name in shared}
        return {name: shapes for name, shapes in found.items() if len(set(map(len, shapes))) == 1}

    @cached_property
    def optional(self) -> list[str]:
        """The other members."""
        return list({name: None for unit in self.forms for name in unit.members if name not in self.shapes})

    def member(self, name: str) -> Dataset:
        return self.forms[0].members[name]

    @property
    def is_in_files(self) -> bool:
        return self.units[0].root != "/"

    @property
    def is_usable(self) -> bool:
        is_narrow = len(self.units[0].members) <= MOST_COLUMNS
        return is_narrow and self.main in self.shapes and len(self.complete) > self.is_in_files

    @cached_property
    def splits(self) -> list[str]:
        """That of each unit, if all have one and they differ."""
        base, splits = self.contents.base, []
        for unit in self.complete:
            if not (split := split_of(base, unit.file.removeprefix(base), unit.root)):
                return []
            splits.append(split)
        return splits if len(set(splits)) > 1 else []

    @cached_property
    def outside(self) -> list[Dataset]:
        """What the first file holds beside its units."""
        file = self.units[0].file
        inside = {each.node.path for unit in self.units if unit.file == file for each in unit.members.values()}
        return [dataset for path, dataset in self.contents.files[file].items() if path not in inside]

    def attrs(self, unit: Unit, path: str) -> dict[str, Any]:
        return dict(json.loads(self.contents.attrs[unit.file].get(path, "{}")))

    @cached_property
    def has_own_attributes(self) -> bool:
        """Whether the units differ in an attribute that is not merely a length."""
        seen = set()
        for unit in self.complete[:: -(-len(self.complete) // _COMPARED)]:
            main = unit.members[self.main]
            attrs = self.attrs(unit, unit.root) | self.attrs(unit, main.node.path)
            seen.add(repr({name: value for name, value in attrs.items() if value != main.length}))
        return len(seen) > 1


def by_file(contents: Contents) -> Grouping:
    units = [
        Unit(file, "/", {path[1:]: each for path, each in found.items()}) for file, found in contents.files.items()
    ]
    return Grouping(contents, "file", units, selector=Selector())


def by_siblings(contents: Contents) -> Iterator[Grouping]:
    """At each depth, the groups that have the same members, or the datasets of one type and rank."""
    for depth in range(1, _DEEPEST + 1):
        units = _at_depth(contents, depth)
        if not units:
            break
        for family in _families(units):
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
                members.setdefault(path[: -len(levels[-1]) - 1], {})[levels[-1]] = dataset
            elif len(levels) > depth:
                members[path] = {ITSELF: dataset}
        units += [Unit(file, root, own) for root, own in members.items()]
    return units


def _families(units: list[Unit]) -> Iterator[list[Unit]]:
    """Those with the most data."""
    kinds: list[frozenset[object]] = []
    sizes: Counter[frozenset[object]] = Counter()
    for unit in units:
        itself = unit.members.get(ITSELF)
        kinds.append(frozenset([(itself.kind, len(itself.shape))] if itself else unit.members))
        sizes[kinds[-1]] += itself.nbytes if itself else sum(each.nbytes for each in unit.members.values())
    for _ in range(_FAMILIES):
        for model, _ in sizes.most_common(1):
            alike = {kind for kind in sizes if kind <= model or 2 * len(kind & model) >= max(len(kind), len(model))}
            sizes = Counter({kind: size for kind, size in sizes.items() if kind not in alike})
            family = [unit for unit, kind in zip(units, kinds, strict=True) if kind in alike]
            if ITSELF in family[0].members and len({unit.root for unit in family}) < MANY:
                family = _closely_alike(family)
            if len(family) > 1:
                yield family


def _closely_alike(units: list[Unit]) -> list[Unit]:
    """A few datasets of one type and rank may be anything, such as data and its centroids."""
    model = max((unit.members[ITSELF] for unit in units), key=lambda dataset: dataset.nbytes)

    def is_close(dataset: Dataset) -> bool:
        if len(units) == 2 and 4 * dataset.nbytes < model.nbytes and not split_of("", "", dataset.node.path):
            return False
        sides = zip(dataset.shape, model.shape, strict=True)
        return dataset.shape[1:] == model.shape[1:] or all(max(pair) <= 3 * min(pair) for pair in sides)

    are_vectors = model.is_numbers and len(model.shape) < 2 and len(units) < MANY // 2
    return (
        []
        if are_vectors and not split_of("", "", model.node.path)
        else [unit for unit in units if is_close(unit.members[ITSELF])]
    )
