"""Checks that the numbers of a field mean the same in all segments, be those files or groups of one file.

What can be reconciled has been by now: categories have one numbering, and packed values one scale. Whatever else says
how to read a field must be equal: the labels of its axes, its attributes, and the side arrays that describe it.
"""

import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from h5convert.common.globs import groups_above
from h5convert.common.memory import Array
from h5convert.common.words import shell_command, short_path
from h5convert.errors import Refused, listing
from h5convert.model.catalog import Node, Root, Scan
from h5convert.model.labels import Declarations, Labels, Weight
from h5convert.model.selector import WHAT_DISAGREES, FixableRefusal, Selector
from h5convert.model.settings import Topic, differences, in_snake_case, labels_an_axis, must_agree, topic_of
from h5convert.plan.column_specs import ColumnSpec, still_in_force

_MOST_TOLD = 6  # objections in one refusal

_GROUPS_OF_SETTINGS = ("meta", "metadata", "info", "header", "config", "settings", "params", "parameters")
# What an episode or a scan has of its own, though it has the shape of a sample.
_OF_ONE_SEGMENT = re.compile(r"(.*_)?(init(ial)?|start|final|goal|target|state|pose|mask)(_.*)?")
_APART = "Convert them apart"
_OWN_VALUE = (
    f"{_APART}; or name the fields with -f, and add one that gives each sample its own value, -f NAME=PATH@ATTRIBUTE. "
    "If such an attribute says nothing of the numbers, leave it out with --exclude @ATTRIBUTE"
)


class Objection(NamedTuple):
    """Something that `convert` refuses unless `--accept` names it, such as sources that disagree."""

    names: Sequence[str]  # the fields or side arrays that it concerns. To accept any of them overrules it
    message: str  # the cause, and the remedy that gives a right result


class Acceptance:
    """The names that `--accept` gave, and the objections that they have and have not overruled."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self.overruled: list[Objection] = []
        self.standing: list[Objection] = []
        self.refuses = True  # `inspect` only collects the objections that stand

    def names_any(self, names: Iterable[str]) -> bool:
        """Return whether `--accept` names one of these fields or side arrays, or accepts everything."""
        return not self._names.isdisjoint([WHAT_DISAGREES, *names])

    def overrules(self, objection: Objection) -> bool:
        """Return whether `--accept` overrules an objection, and if so record that."""
        is_overruled = self.names_any(objection.names)
        if is_overruled:
            self.overruled.append(objection)
        return is_overruled

    def require(self, objections: Iterable[Objection]) -> None:
        """Refuse, unless each of these objections is overruled."""
        self.standing += [each for each in objections if not self.overrules(each)]
        if self.standing and self.refuses:
            raise Refused(self.refusal())

    def refusal(self) -> str:
        """Return the message for the objections that stand, with the options that would accept them."""
        names = dict.fromkeys(each.names[0] for each in self.standing)
        options = shell_command(word for name in names for word in ("--accept", name))
        remedy = f"To convert them as they are, add {options}"
        messages = list(dict.fromkeys(f"{each.message}." for each in self.standing))
        if len(messages) == 1:
            return f"{messages[0]} {remedy}"
        return listing("these sources cannot be converted as they are:", messages[:_MOST_TOLD], remedy)


Finding = Objection | str
"""An objection to a difference that changes the meaning, or a warning about one that is only odd."""
K = TypeVar("K")


def differing_labels(
    roots: Sequence[Root], declared: Declarations, selector: Selector, acceptance: Acceptance
) -> Iterator[Finding]:
    """Yield a finding for each kind of label that differs.

    Other genes are refused at once, with the option that aligns them.
    """
    first_seen: dict[tuple[str, str], tuple[str, Labels]] = {}
    differing: dict[str, tuple[Labels, str, list[str]]] = {}  # by kind: some of them, a message, and the fields
    of_genes = {genes.matrices for each in declared.genes.values() for genes in each}
    for name, place, labels in _labels_of_fields(roots, declared) if declared.labels else ():
        first_place, expected = first_seen.setdefault((name, labels.what), (place, labels))
        is_reconciled = labels.weight is Weight.UNTIL_DECODED and selector.decodes_declared
        if labels.in_order == expected.in_order or is_reconciled or (selector.genes and labels.paths in of_genes):
            continue
        is_reordered = labels.in_any_order == expected.in_any_order
        message = (
            f"the {labels.what} {'are in another order' if is_reordered else 'differ'}: "
            f"{first_place} has {expected.preview}, and {place} has {labels.preview}"
        )
        differing.setdefault(labels.what, (labels, message, []))[2].append(name)
    for labels, message, fields in differing.values():
        objection = Objection([*fields, *labels.holders], f"{message}. {labels.remedy or _APART}")
        if labels.paths in of_genes and not acceptance.overrules(objection):
            raise FixableRefusal(f"{objection.message}.", replace(selector, genes="union"))
        yield message if labels.weight is Weight.ODD else objection
    if first_seen and (silent := next((root for root in roots if root.file not in declared.labels), None)):
        (name, what), (place, _) = next(iter(first_seen.items()))
        yield Objection(
            [name], f"{place} declares the {what}, and {silent.place} does not follow its convention. {_APART}"
        )


def _labels_of_fields(roots: Sequence[Root], declared: Declarations) -> Iterator[tuple[str, str, Labels]]:
    """Yield a field's name, the place of a segment, and labels of the field there.

    Files that declare the same count once.
    """
    by_path: dict[int, dict[str, list[Labels]]] = {}  # for each file's labels, by their id
    seen = set()
    for root in roots:
        for name, node in root.nodes.items():
            of_file = declared.labels.get(node.file)
            if not of_file or (id(of_file), name, node.path) in seen:
                continue
            seen.add((id(of_file), name, node.path))
            if id(of_file) not in by_path:
                by_path[id(of_file)] = {}
                for labels in of_file:
                    for path in labels.paths:
                        by_path[id(of_file)].setdefault(path, []).append(labels)
            place = root.place if node.file == root.file else short_path(node.file)
            for path in _from_the_top(node.full_path):
                yield from ((name, place, labels) for labels in by_path[id(of_file)].get(path, ()))


def _from_the_top(path: str) -> list[str]:
    return ["/", *groups_above(path), path]


def differing_attributes(
    roots: Sequence[Root], documents: Mapping[str, Sequence[str | None]], selector: Selector, declared: Declarations
) -> Iterator[Finding]:
    """Yield a finding for each field whose attributes differ. `documents` has each field's attributes in each root.

    Where a segment is one sample, its attributes describe that sample, so only the settings among them count.
    """
    is_setting = _setting_test(selector, declared.bookkeeping, of_a_field=True)
    in_samples = {spec.attribute for spec in selector.specs}

    @functools.cache
    def is_other(key: str) -> bool:
        is_covered = key in in_samples or re.fullmatch(declared.bookkeeping, key) or is_setting(key)
        return not is_covered and topic_of(key) is Topic.UNKNOWN and selector.sample != "segment"

    by_dataset: dict[tuple[str, str], list[str]] = {}  # the members of a compound share their attributes
    for name in documents:
        by_dataset.setdefault((roots[0].nodes[name].file, roots[0].nodes[name].path), []).append(name)
    for names in by_dataset.values():
        variants = _first_of_each(documents[names[0]], roots)
        if len(variants) < 2:
            continue
        nodes = ((root.nodes[names[0]], json.loads(document or "{}")) for document, root in variants.items())
        stated = [(node.place, still_in_force(attrs, node)) for node, attrs in nodes]
        contradiction, omission = differences(stated, is_setting)
        if contradiction:
            yield Objection(names, f"the numbers of {names[0]!r} do not mean the same: {contradiction}. {_OWN_VALUE}")
        elif odd := omission or "; ".join(filter(None, differences(stated, is_other))):
            yield f"the attributes of {names[0]!r} differ: {odd}"


def _setting_test(selector: Selector, bookkeeping: str = "", of_a_field: bool = False) -> Callable[[str], bool]:
    """Return a test of whether an attribute must agree.

    One that is also a field need not, since each sample has its own.
    """
    in_samples = {spec.attribute for spec in selector.specs}

    @functools.cache
    def is_setting(key: str) -> bool:
        is_covered = key in in_samples or re.fullmatch(bookkeeping, key)
        return not is_covered and must_agree(key, selector.sample == "segment", of_a_field)

    return is_setting


def differing_settings(scans: Sequence[Scan], fields: Iterable[str], selector: Selector) -> Iterator[Finding]:
    """Yield findings if the files or their groups state different units, rates or the like."""
    is_setting = _setting_test(selector)

    def documents(scan: Scan, root: Root, name: str) -> tuple[str, ...]:
        own = root.attrs or {}
        if not scan.attrs and not own:
            return ()
        beside = (posixpath.join(root.path, group) for group in _GROUPS_OF_SETTINGS)
        groups = [*beside, *_from_the_top(root.nodes[name].path)[:-1]]
        return tuple(filter(None, (own.get(path) or scan.attrs.get(path) for path in groups)))

    roots = [root for scan in scans for root in scan.roots]
    by_group: dict[str, list[str]] = {}
    for name in fields:
        by_group.setdefault(posixpath.dirname(roots[0].nodes[name].path), []).append(name)
    contradictions: dict[str, list[str]] = {}
    for names in by_group.values():
        variants = _first_of_each((documents(scan, root, names[0]) for scan in scans for root in scan.roots), roots)
        stated = (
            (root.place, {key: value for each in chain for key, value in json.loads(each).items()})
            for chain, root in variants.items()
        )
        contradiction, omission = differences(stated, is_setting)
        if contradiction:
            contradictions.setdefault(contradiction, []).extend(names)
        elif omission:
            yield f"only some sources state a setting: {omission}"
    for contradiction, names in contradictions.items():
        yield Objection(names, f"the settings of the sources differ: {contradiction}. {_OWN_VALUE}")


def differing_legends(roots: Sequence[Root]) -> Iterator[Objection]:
    """Yield objections if datasets such as `class_names` differ, where `-f` has not selected them."""
    for name in dict.fromkeys(name for root in roots for name in root.legends or ()):
        holders = [root for root in roots if name in (root.legends or ())]
        variants = _first_of_each((root.legends[name] for root in holders if root.legends), holders)
        stated = ((root.place, {name: json.loads(document)}) for document, root in variants.items())
        if contradiction := differences(stated, bool)[0]:
            yield Objection([name, *roots[0].nodes], f"the settings of the sources differ: {contradiction}. {_APART}")


def _first_of_each(keys: Iterable[K], roots: Sequence[Root]) -> dict[K, Root]:
    first: dict[K, Root] = {}
    for key, root in zip(keys, roots, strict=True):
        first.setdefault(key, root)
    return first


def differing_side_array(
    name: str, pair: tuple[Node, Node], fields: Mapping[str, ColumnSpec], read: Callable[[Node], Array]
) -> Finding | None:
    """Return a finding if a side array that differs between two segments seems to describe a field.

    This is for files that do not declare their axes, so it goes by the array's name, its length and its values.
    """
    one, other = pair
    lengths = [length for length in one.shape if length > 1]
    along = [field for field, column_spec in fields.items() if len(lengths) == 1 and lengths[0] in column_spec.shape]
    own_name = posixpath.basename(name)
    differs = f"and differs between {one.place} and {other.place}"
    if must_agree(own_name, of_one_sample=False):
        return Objection([name, *fields], f"{name!r} is named like a setting of the data, {differs}. {_APART}")
    if not along or (one.leaf.element != "text" and _OF_ONE_SEGMENT.fullmatch(in_snake_case(own_name))):
        return None
    if labels_an_axis(read(one)) and labels_an_axis(read(other)):
        return Objection([name, *along], f"{name!r} labels an axis of {along[0]!r}, {differs}. {_APART}")
    return f"{name!r} is as long as an axis of {along[0]!r}, {differs}. Each segment has its own in `segment.arrays`"
