"""Members of one group that are alike: splits, episodes or samples."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from h5convert.common.words import some
from h5convert.layouts.guesses.axes import labels_of_volume
from h5convert.layouts.guesses.contents import (
    MANY,
    Contents,
    Datasets,
    kind,
    largest,
    length,
    names_a_channel,
    names_an_item,
)
from h5convert.layouts.guesses.members import read_groups
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.patterns import SPLITS, globs_beside, globs_for, stem
from h5convert.model import globs
from h5convert.model.catalog import Node
from h5convert.model.selector import Selector
from h5convert.model.syntax import escape

_MANY_DATASETS = 4 * MANY  # without numbers in their names, fewer may well be the columns of a wide table
_MOST_LABELS = 4  # more attributes than this describe a sample, and stay in its segment's attributes


class Siblings(NamedTuple):
    """The members of a group, one of which leads to the main dataset."""

    parent: str  # with a trailing slash
    model: str  # that one
    members: Mapping[str, Datasets]  # each by the paths below it. A dataset has the one path "".

    @property
    def are_datasets(self) -> bool:
        return "" in self.members[self.model]

    @property
    def word(self) -> str:
        """What stands before the number in the model's name; or behind it, if the number comes first."""
        blanked = stem(self.model)
        return blanked.partition("*")[0] or blanked

    def alike(self) -> list[str]:
        return [name for name, below in self.members.items() if _resemble(below, self.members[self.model])]

    def are_numbered(self, names: Sequence[str]) -> bool:
        return all(stem(name) == stem(self.model) != name for name in names)

    def lengths(self, names: Sequence[str]) -> set[int | None]:
        return {length(largest(self.members[name].values())) for name in names}

    def roots(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(globs.escape(self.parent[1:]) + glob for glob in globs_for(names, self.members))

    def beside(self, names: Sequence[str], contents: Contents) -> tuple[str, ...]:
        return globs_beside([self.parent + name for name in names], contents.datasets)


def alike_members(contents: Contents) -> list[Layout]:
    """Members that are alike continue one another. As flat rows, one would be taken and the others left out."""
    for siblings in _on_the_way(contents):
        if layouts := _splits(siblings, contents) or _family(siblings, contents):
            return layouts
    return []


def renamed_in_each_file(contents: Contents) -> list[Layout]:
    """Files that each hold one thing, under a name of its own, hold things of one kind."""
    tops = [{globs.levels(path)[0] for path in file} for file in contents.files]
    if any(len(names) != 1 for names in tops) or len(set().union(*tops)) == 1:
        return []
    return [
        Layout("a group or dataset in each file, under a name of its own", Selector(root=("*",)), Confidence.CERTAIN)
    ]


def _on_the_way(contents: Contents) -> Iterator[Siblings]:
    """Each group from the top of the file down to the main dataset."""
    ways = [globs.levels(contents.main.path)]
    ways += [[name] for name in SPLITS[:2]]  # a lookup table beside the splits may be larger than they are
    for levels in ways:
        for depth, model in enumerate(levels):
            parent = "/".join(["", *levels[:depth], ""])
            members = _members(contents.datasets, parent)
            if model in members:
                yield Siblings(parent, model, members)


def _members(datasets: Datasets, parent: str) -> Mapping[str, Datasets]:
    members: dict[str, dict[str, Node]] = {}
    for path, node in datasets.items():
        if path.startswith(parent):
            name, _, below = path.removeprefix(parent).partition("/")
            members.setdefault(name, {})[below] = node
    return members


def _resemble(one: Datasets, other: Datasets) -> bool:
    if "" in one or "" in other:
        return "" in one and "" in other and kind(one[""]) == kind(other[""])
    names = set(map(stem, one))
    others = set(map(stem, other))
    return 2 * len(names & others) >= max(len(names), len(others)) or names <= others


def _splits(siblings: Siblings, contents: Contents) -> list[Layout]:
    names = [name for name in siblings.alike() if name.lower() in SPLITS]
    if siblings.model not in names or len(names) < 2:
        return []
    names.sort(key=lambda name: SPLITS.index(name.lower()))
    what = f"a {'dataset' if siblings.are_datasets else 'group'} per split ({some(names)})"
    roots = tuple(globs.escape(siblings.parent[1:] + name) for name in names)
    keep = siblings.beside(names, contents)
    if inner := _inner_family(siblings.members[siblings.model]):
        return [_nested(what, roots, inner, keep)]
    return [Layout(what, Selector(root=roots, keep=keep), Confidence.CERTAIN)]


def _family(siblings: Siblings, contents: Contents) -> list[Layout]:
    names = _relatives(siblings)
    is_item = siblings.are_numbered(names) and bool(names) and names_an_item(siblings.word)
    # One episode in each file is an episode too, if its number differs from file to file.
    own_path = siblings.parent + siblings.model
    is_renamed = is_item and any(not any(path.startswith(own_path) for path in file) for file in contents.files)
    if len(names) < 2 and not is_renamed:
        names = [] if siblings.are_datasets else siblings.alike()
        is_item = False
        if len(names) < 2:
            return []

    # Equally long members, with other datasets of that length beside them, are the channels of one recording.
    lengths = siblings.lengths(names)
    inside = {node.path for name in names for node in siblings.members[name].values()}
    others = (node for path, node in contents.datasets.items() if path not in inside)
    is_accompanied = len(lengths) == 1 and any(length(node) in lengths for node in others)
    if len(lengths) == 1 and not is_item and (is_accompanied or names_a_channel(siblings.word)):
        return []

    few_columns = is_accompanied and siblings.are_datasets and len(names) < MANY
    is_certain = is_renamed or (is_item and not few_columns) or _speak_for_themselves(siblings, names)
    if siblings.are_datasets:
        return _of_datasets(siblings, names, contents) if is_certain else []
    return _of_groups(siblings, names, contents, Confidence.CERTAIN if is_certain else Confidence.POSSIBLE)


def _relatives(siblings: Siblings) -> list[str]:
    """Those that are alike and differ in their numbers alone; or, if most have names instead, all that are alike."""
    alike = siblings.alike()
    numbered = [name for name in alike if siblings.are_numbered([name])]
    return numbered if 2 * len(numbered) > len(alike) or len(alike) < MANY else alike


def _speak_for_themselves(siblings: Siblings, names: Sequence[str]) -> bool:
    """Whether their number, or their differing lengths, rule out that they are fields of the same rows."""
    lengths_differ = len(siblings.lengths(names)) > 1
    model = siblings.members[siblings.model]
    if siblings.are_numbered(names):
        fewest = 3 if siblings.are_datasets else 2  # two datasets may be data and a lookup table
        return len(names) >= MANY or (lengths_differ and len(names) >= fewest)
    if siblings.are_datasets:
        return len(names) >= _MANY_DATASETS and (lengths_differ or len(model[""].shape) > 1)
    # A camera and a gyroscope may each have a `time`, but their main datasets differ. Other members may be optional.
    main = max(model, key=lambda path: model[path].nbytes)
    with_main = sum(main in siblings.members[name] for name in names)
    if len(names) >= MANY:
        return 2 * with_main > len(names)
    return with_main == len(names) and (lengths_differ or bool(labels_of_volume(model[main], model.values())))


def _of_datasets(siblings: Siblings, names: Sequence[str], contents: Contents) -> list[Layout]:
    where = f"({len(names):,} in {siblings.parent})"
    roots = siblings.roots(names)
    keep = siblings.beside(names, contents)
    nodes = [siblings.members[name][""] for name in names]
    labels = _labels([contents.attrs.get(node.path, "{}") for node in nodes])
    whole = Selector(labels, keep, root=roots, sample="segment")
    samples = Layout(f"a dataset per sample {where}", whole, Confidence.CERTAIN)
    rows = Layout(f"a dataset per run of rows {where}", Selector(labels, keep, root=roots), Confidence.CERTAIN)
    if nodes[0].leaf.members and nodes[0].rank == 1:  # tables
        return [rows, samples]
    if len({node.shape[1:] for node in nodes}) == 1 and len(siblings.lengths(names)) > 1:
        return [samples, rows]
    return [samples]


def _labels(documents: Sequence[str]) -> tuple[str, ...]:
    """Fields for the attributes that every sample has, with one plain type, beside the dataset itself."""
    typed = [{(name, type(value)) for name, value in json.loads(each).items()} for each in set(documents)]
    shared = set.intersection(*typed)
    names = sorted(name for name, type_ in shared if type_ in (bool, int, float, str) and name != "data")
    if not 0 < len(names) <= _MOST_LABELS:
        return ()
    return (".", *(f"@{escape(name)}" for name in names))


def _of_groups(siblings: Siblings, names: Sequence[str], contents: Contents, confidence: Confidence) -> list[Layout]:
    where = f"({len(names):,} in {siblings.parent})"
    roots = siblings.roots(names)
    keep = siblings.beside(names, contents)
    if inner := _inner_family(siblings.members[siblings.model]):
        what = f"a group per {'sample' if inner.sample else 'episode'} {where}"
        return [_nested(what, roots, inner, keep)]
    matchers = [globs.matcher(globs.levels(root)[-1]) for root in roots]
    groups = [
        below
        for file in contents.files
        for name, below in _members(file, siblings.parent).items()
        if "" not in below and any(matches(name) for matches in matchers)
    ]
    return read_groups(groups, where, Selector(root=roots, keep=keep), confidence)


def _inner_family(below: Datasets) -> Selector | None:
    """If a group is itself made of episodes or samples, their selection from within it."""
    if "" in below or not any(node.shape for node in below.values()):
        return None
    datasets = {f"/{path}": node._replace(path=f"/{path}") for path, node in below.items()}
    layouts = alike_members(Contents(datasets, [datasets], {}, largest(datasets.values())))
    if not layouts or layouts[0].confidence is not Confidence.CERTAIN:
        return None
    inner = layouts[0].selector
    leaves_nothing_beside = not any(glob.startswith("/") for glob in inner.keep)
    return inner if len(inner.root) == 1 and leaves_nothing_beside else None


def _nested(what: str, roots: Sequence[str], inner: Selector, keep: tuple[str, ...]) -> Layout:
    deeper = tuple(f"{root}/{inner.root[0]}" for root in roots)
    return Layout(what, replace(inner, root=deeper, keep=(*inner.keep, *keep)), Confidence.CERTAIN)
