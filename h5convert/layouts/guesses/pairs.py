"""Datasets that belong together by a key in their names: `lr/7` and `hr/7`, or `x_train` and `y_train`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from h5convert.common.words import some
from h5convert.layouts.guesses.contents import MANY, Contents, Datasets, as_field, kind, length, names_an_item
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.patterns import SPLIT, SPLITS, globs_beside, stem
from h5convert.model import globs
from h5convert.model.catalog import Node
from h5convert.model.selector import Selector
from h5convert.model.syntax import escape
from h5convert.plan.roles import dataset_bytes

_MOST_PARTNERS = 8  # more groups with the same members are episodes or classes
_MOST_STRAYS = 4  # datasets that the root's glob matches by chance, and that must be excluded

_NUMBER = re.compile(r"[0-9]+")
_ANY = re.compile(r".+")
_KEYS = (  # where one stands in a name, and what the others look like
    (SPLIT, SPLIT),
    (_NUMBER, _NUMBER),
    (_ANY, _ANY),
    (re.compile(r"(?<=_).+"), _ANY),
    (re.compile(r"(?<=/).+(?=_)"), _ANY),
)


class Template(NamedTuple):
    """A path with a gap for the key."""

    before: str
    after: str

    def path(self, key: str) -> str:
        return self.before + key + self.after

    def key_of(self, path: str) -> str | None:
        key = path[len(self.before) : len(path) - len(self.after)]
        return key if self.path(key) == path and "/" not in key else None

    @property
    def name(self) -> str:
        return re.sub(r"([\W_])[\W_]+", r"\1", self.before + self.after).strip("/_-. ") or "data"

    @property
    def glob(self) -> str:
        return f"{globs.escape(self.before[1:])}*{globs.escape(self.after)}"

    @property
    def field(self) -> str:
        return f"{escape(self.name)}=/{as_field(self.before)}*{as_field(self.after)}"


class Pairing(NamedTuple):
    datasets: Datasets
    keys: list[str]
    templates: list[Template]  # that of the main dataset first

    @property
    def are_splits(self) -> bool:
        return all(key.lower() in SPLITS for key in self.keys)

    def nodes(self, template: Template) -> list[Node]:
        return [self.datasets[path] for path in map(template.path, self.keys) if path in self.datasets]

    def of_key(self, key: str) -> dict[Template, Node]:
        return {each: self.datasets[each.path(key)] for each in self.templates if each.path(key) in self.datasets}

    @property
    def paths(self) -> list[str]:
        return [node.path for template in self.templates for node in self.nodes(template)]

    @property
    def rows_agree(self) -> bool:
        return all(len(set(map(length, self.of_key(key).values()))) == 1 for key in self.keys)


def paired_datasets(contents: Contents) -> list[Layout]:
    """Inputs and targets that share a key are one sample, or one run of samples. Flat rows would mix the keys."""
    if pairing := _find(contents.datasets, contents.main):
        return _layouts(pairing)
    return _within_groups(contents)


def _find(datasets: Datasets, main: Node) -> Pairing | None:
    for template, is_key in _templates(main.path):
        found = (template.key_of(path) for path, node in datasets.items() if kind(node) == kind(main))
        keys = [key for key in found if key and is_key.fullmatch(key)]
        if len(keys) < 2:
            continue
        if is_key is SPLIT:
            keys.sort(key=lambda key: SPLITS.index(key.lower()))
        partners = _partners(datasets, template, keys)
        pairing = Pairing(datasets, keys, [template, *partners])
        if _is_convincing(pairing):
            return pairing
    return None


def _templates(path: str) -> Iterator[tuple[Template, re.Pattern[str]]]:
    """Each place in the last name of a path at which a key may stand, and what keys look like there."""
    start = path.rindex("/") + 1
    for place, is_key in _KEYS:
        for match in place.finditer(path, start):
            yield Template(path[: match.start()], path[match.end() :]), is_key


def _partners(datasets: Datasets, template: Template, keys: Sequence[str]) -> list[Template]:
    """The other templates that have all of these keys, or nearly all. The last split often has no labels."""
    probe = keys[0]
    fewest = 1 if probe.lower() in SPLITS else max(2, len(keys) - max(1, len(keys) // 10))
    own = {template.path(key) for key in keys}
    partners: list[Template] = []
    for path in datasets.keys() - own:
        start = path.rfind(probe, path.rindex("/"))
        other = Template(path[:start], path[start + len(probe) :])
        if start >= 0 and _has_enough(datasets, other, keys, fewest):
            partners.append(other)
            if len(partners) > _MOST_PARTNERS:
                break
    return sorted(partners)


def _has_enough(datasets: Datasets, template: Template, keys: Sequence[str], fewest: int) -> bool:
    spare = len(keys) - fewest
    for key in keys:
        if template.path(key) not in datasets:
            spare -= 1
            if spare < 0:
                return False
    return True


def _is_convincing(pairing: Pairing) -> bool:
    main, *partners = pairing.templates
    if len(partners) > _MOST_PARTNERS:
        return False
    if pairing.are_splits:
        return bool(partners) or not (main.before.endswith("/") and not main.after)
    # Names that differ in a number or in a split alone are those of other episodes, not of partners.
    blanked = [stem(SPLIT.sub("*", each.path("*"))) for each in pairing.templates]
    if not partners or len(set(blanked)) < len(blanked):
        return False
    paths = set(pairing.paths)
    inside = sum(dataset_bytes(node) for path, node in pairing.datasets.items() if path in paths)
    outside = [node for path, node in pairing.datasets.items() if path not in paths]
    if 2 * sum(map(dataset_bytes, outside)) > inside:
        return False

    is_numbered = all(key.isdecimal() for key in pairing.keys)
    lengths = set(map(length, pairing.nodes(main)))
    if len(lengths) > 1:
        are_labels = pairing.rows_agree and _has_labels(pairing)
        return is_numbered or len(pairing.keys) >= MANY or are_labels or _is_scaled(pairing)
    if any(length(node) in lengths for node in outside):
        return False  # the cameras of one recording, beside its actions
    rank = len(pairing.nodes(main)[0].shape)
    word = main.before.rpartition("/")[2]
    # `image_0` may be a camera, but not if it has the two axes of a single image.
    is_item = is_numbered and (not word or (rank == 2 and names_an_item(word)))
    is_many = len(pairing.keys) >= (MANY if is_numbered else 4 * MANY)
    return is_item or (is_many and rank > 1)


def _is_scaled(pairing: Pairing) -> bool:
    """Whether a partner is always smaller by one factor, as an image of lower resolution is."""
    main, partner = (pairing.nodes(template) for template in pairing.templates[:2])
    factors = {(length(one) or 0) / (length(other) or 1) for one, other in zip(main, partner, strict=False)}
    return len(main) > 2 and len(factors) == 1 and factors != {1}


def _has_labels(pairing: Pairing) -> bool:
    """Whether a partner has one number for each row."""
    main, *partners = (pairing.nodes(template)[0] for template in pairing.templates)
    return len(main.shape) > 1 and any(node.shape[1:] in ((), (1,)) and node.shape for node in partners)


def _layouts(pairing: Pairing) -> list[Layout]:
    names = " and ".join(each.path("*")[1:] for each in pairing.templates[:3])
    is_complete = len(pairing.paths) == len(pairing.keys) * len(pairing.templates)
    joined = _joined(pairing)
    if pairing.are_splits:
        layouts = [_one_split(pairing, key) for key in pairing.keys]
        if joined and is_complete:
            layouts.insert(0, Layout(f"datasets for each split ({names}: {some(pairing.keys)})", joined))
        return [layout._replace(confidence=Confidence.CERTAIN) for layout in layouts]
    if joined is None:
        return []

    joined = replace(joined, skip_incomplete=not is_complete)
    where = f"({names}: {len(pairing.keys):,} of each)"
    layouts = [Layout(f"a sample per set of datasets {where}", replace(joined, sample="segment"))]
    if pairing.rows_agree and len({node.shape[1:] for node in pairing.nodes(pairing.templates[0])}) == 1:
        rows = Layout(f"a run of rows per set of datasets {where}", joined)
        layouts.insert(0 if _has_labels(pairing) else 1, rows)
    if classes := _as_classes(pairing):
        layouts.append(classes)
    return [layout._replace(confidence=Confidence.CERTAIN) for layout in layouts]


def _joined(pairing: Pairing) -> Selector | None:
    """One template is the root, and the others follow its key. None if every glob would match too much."""
    paths = set(pairing.paths)
    for root in pairing.templates:
        own = {node.path for node in pairing.nodes(root)}
        depth = root.before.count("/")
        tops = {"/".join(path.split("/")[: depth + 1]) for path in pairing.datasets}
        strays = sorted(top for top in tops - own if root.key_of(top) is not None)
        if len(strays) > _MOST_STRAYS or len(own) < len(pairing.keys):
            continue
        if any(f"{path}/".startswith(f"{stray}/") for stray in strays for path in paths):
            continue  # excluding it would exclude a partner
        fields = [f"{escape(each.name)}=." if each is root else each.field for each in pairing.templates]
        keep = globs_beside([*paths, *strays], pairing.datasets)
        return Selector(tuple(fields), keep, tuple(map(globs.escape, strays)), (root.glob,))
    return None


def _one_split(pairing: Pairing, key: str) -> Layout:
    nodes = pairing.of_key(key)
    rows = length(nodes[pairing.templates[0]])
    fields = [f"{escape(each.name)}={as_field(node.path)}" for each, node in nodes.items() if length(node) == rows]
    keep = [globs.escape(node.path) for node in nodes.values() if length(node) != rows]
    keep += globs_beside(pairing.paths, pairing.datasets)
    return Layout(f"the split {key} alone, of {some(pairing.keys)}", Selector(tuple(fields), tuple(keep)))


def _as_classes(pairing: Pairing) -> Layout | None:
    """`cats/7` and `dogs/7` look just like a pair."""
    kinds = {kind(pairing.nodes(each)[0]) for each in pairing.templates}
    if len(kinds) > 1 or not all(each.before.endswith("/") and not each.after for each in pairing.templates):
        return None
    roots = tuple(each.glob for each in pairing.templates)
    return Layout("a dataset per sample, in a group per class", Selector(root=roots, sample="segment"))


def _within_groups(contents: Contents) -> list[Layout]:
    """The same pairs in each group at the top: `train/lr/7` and `train/hr/7`, then `test/lr/3` and `test/hr/3`."""
    top, *below = globs.levels(contents.main.path)
    groups: dict[str, dict[str, Node]] = {}
    for path, node in contents.datasets.items():
        name, slash, rest = path[1:].partition("/")
        groups.setdefault(name, {})[slash + rest] = node._replace(path=slash + rest)
    if not below or len(groups) < 2 or any("" in group for group in groups.values()):
        return []
    pairing = _find(groups[top], groups[top]["/" + "/".join(below)])
    if not pairing or pairing.are_splits:
        return []
    if not all(any(pairing.templates[0].key_of(path) for path in group) for group in groups.values()):
        return []
    layouts = []
    for layout in _layouts(pairing):
        selector = layout.selector
        if selector.fields and not selector.keep and not selector.exclude:
            fields = tuple(field.replace("=/", "=/*/", 1) for field in selector.fields)
            nested = replace(selector, fields=fields, root=(f"*/{selector.root[0]}",))
            layouts.append(layout._replace(description=f"{layout.description}, in each group", selector=nested))
    return layouts
