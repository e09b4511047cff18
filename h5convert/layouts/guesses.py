"""Recognises how a source is laid out, from a scan with the default options."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h5convert.common.words import natural, some
from h5convert.model import globs
from h5convert.model.catalog import Node, Scan
from h5convert.model.selector import Selector
from h5convert.model.syntax import escape
from h5convert.plan.roles import dataset_bytes

_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing")
_ITEM = re.compile(
    r"[\W_]*(demo|ep|episode|traj|trajectory|rollout|run|trial|seq|sequence|sample|example|item|trace|event"
    r"|subject|patient|case|clip|video|frame|img|image|shot|sim|record|id|)s?[\W_]*"
)
_CHANNEL = re.compile(r".*(cam|camera|ch|chn|chan|channel|band|sensor|view|col|column|feat|feature|var|label)s?[\W_]*")
_MANY = 8

Datasets = Mapping[str, Node]
"""By absolute path. A compound appears once."""


class Layout(NamedTuple):
    description: str
    selector: Selector
    plain: bool  # whether the default options would plainly miss it
    likely: bool = False  # whether it beats flat rows, though those are valid too


def datasets_of(scan: Scan) -> Datasets:
    return {node.path: node for root in scan.roots for node in root.nodes.values()}


def length(node: Node) -> int | None:
    return node.shape[0] if node.shape else None


def recognise(scans: Sequence[Scan]) -> Iterator[Layout]:
    """The layouts other than flat rows that fit, the likeliest first."""
    files = list(map(datasets_of, scans[:32]))
    first = files[0]
    if not any(node.shape for node in first.values()):
        return
    yield from _siblings(first, files)
    yield from _off_by_one(first)
    yield from _loom(first)


def stem(name: str) -> str:
    """A name with its numbers blanked."""
    return re.sub(r"[0-9]+", "*", name)


def _siblings(datasets: Datasets, files: Sequence[Datasets]) -> Iterator[Layout]:
    """Look at each group on the way down to the largest dataset for members that are alike."""
    largest = max((node for node in datasets.values() if node.shape), key=dataset_bytes)
    ways = [globs.levels(largest.path)]
    ways += [[name] for name in _SPLITS[:2]]  # a lookup table beside the splits may be larger than they are
    for levels in ways:
        for depth in range(len(levels)):
            parent = "/".join(["", *levels[:depth], ""])
            members: dict[str, dict[str, Node]] = {}
            for path, node in datasets.items():
                if path.startswith(parent):
                    name, _, below = path[len(parent) :].partition("/")
                    members.setdefault(name, {})[below] = node
            if levels[depth] in members and (layout := _family(parent, levels[depth], members, datasets, files)):
                yield layout
                return


def _family(
    parent: str, model: str, members: Mapping[str, Datasets], datasets: Datasets, files: Sequence[Datasets]
) -> Layout | None:
    is_dataset = "" in members[model]
    alike = [name for name, below in members.items() if _resemble(below, members[model])]
    splits = sorted((name for name in alike if name.lower() in _SPLITS), key=lambda n: _SPLITS.index(n.lower()))
    if model in splits and len(splits) > 1:
        inner = _inner_episodes(members[model])
        roots = tuple(globs.escape(parent[1:] + name) + inner[0] for name in splits)
        keep = _outside(datasets, [parent + name for name in splits])
        what = f"a {'dataset' if is_dataset else 'group'} per split ({some(splits)})"
        return Layout(what, Selector(root=roots, keep=keep, sample=inner[1]), True)

    numbered = [name for name in alike if stem(name) == stem(model) != name]
    family = numbered if len(numbered) > len(alike) // 2 or len(alike) < _MANY else alike
    word = stem(model).partition("*")[0].lower()
    itemlike = family is numbered and bool(_ITEM.fullmatch(word))
    # One episode a file is an episode too, if its name differs from file to file.
    renamed = itemlike and any(not any(path.startswith(parent + model) for path in other) for other in files)
    if len(family) < 2 and not renamed:
        family = alike
        if is_dataset or len(family) < 2:
            return None
    lengths = {length(max(members[name].values(), key=dataset_bytes)) for name in family}
    inside = {node.path for name in family for node in members[name].values()}
    accompanied = len(lengths) == 1 and any(length(n) in lengths for p, n in datasets.items() if p not in inside)
    if len(lengths) == 1 and not itemlike and (accompanied or _CHANNEL.fullmatch(word)):
        return None  # cameras or channels of one recording
    if family is numbered:
        plain = (
            renamed or (itemlike and not (accompanied and is_dataset and len(family) < _MANY)) or len(family) >= _MANY
        )
        plain |= len(lengths) > 1 and len(family) > is_dataset + 1
    elif is_dataset:
        plain = len(family) >= 4 * _MANY and (len(lengths) > 1 or len(members[model][""].shape) > 1)
    else:
        same_names = all(members[name].keys() == members[model].keys() for name in family)
        plain = same_names and (len(family) >= _MANY or len(lengths) > 1)
    if is_dataset and not plain:
        return None
    pattern = _pattern(family, members)
    roots = (globs.escape(parent[1:]) + pattern,) if pattern else tuple(globs.escape(parent[1:] + n) for n in family)
    keep = _outside(datasets, [parent + name for name in family])
    if is_dataset:
        return Layout(
            f"a dataset per sample ({len(family):,} in {parent})",
            Selector(root=roots, keep=keep, sample="segment"),
            True,
        )
    deeper, sample = _inner_episodes(members[model])
    selector = Selector(root=tuple(root + deeper for root in roots), keep=keep, sample=sample)
    if not deeper and (shifted := next(_off_by_one(_rooted(members[model])), None)):
        selector = replace(selector, fields=shifted.selector.fields, keep=keep + shifted.selector.keep)
    elif not deeper and _is_one_sample(members[model]):
        selector = replace(selector, sample="segment")
    return Layout(
        f"a group per {'sample' if selector.sample else 'episode'} ({len(family):,} in {parent})", selector, plain
    )


def _resemble(one: Datasets, other: Datasets) -> bool:
    if "" in one or "" in other:
        return "" in one and "" in other and _kind(one[""]) == _kind(other[""])
    names, others = set(map(stem, one)), set(map(stem, other))
    return 2 * len(names & others) >= max(len(names), len(others))


def _kind(node: Node) -> tuple[object, ...]:
    return node.leaf.element, np.dtype(node.leaf.dtype).kind, len(node.shape)


def _is_one_sample(below: Datasets) -> bool:
    """A group of rows has datasets of one length. That of a sample has an image and a scalar, say."""
    lengths = Counter(map(length, below.values()))
    return len(below) > 1 and lengths[length(max(below.values(), key=dataset_bytes))] == 1


def _rooted(below: Datasets) -> Datasets:
    """The datasets of a group, as if it were the file."""
    return {f"/{name}": node._replace(path=f"/{name}") for name, node in below.items()}


def _inner_episodes(below: Datasets) -> tuple[str, str | None]:
    """If a group is itself made of episodes or samples: the rest of their glob, and the --sample."""
    if "" not in below and any(node.shape for node in below.values()):
        inner = _rooted(below)
        for layout in _siblings(inner, [inner]):
            if layout.plain and len(layout.selector.root) == 1 and not layout.selector.keep:
                return "/" + layout.selector.root[0], layout.selector.sample
    return "", None


def _pattern(family: Sequence[str], members: Mapping[str, Datasets]) -> str | None:
    """A glob that matches these members alone."""
    prefix = re.split(r"[0-9]", os.path.commonprefix(list(family)))[0]  # noqa: RUF071 (names, not paths)
    digits = "[0-9]*".join(map(globs.escape, re.split(r"[0-9]+", family[0])))
    short = prefix if len(prefix) <= 12 and len(family) > 1 and prefix.rstrip("_-").isalpha() else ""
    for pattern in (globs.escape(short) + "*", globs.escape(prefix) + "*", digits):
        if set(filter(globs.matcher(pattern), members)) == set(family):
            return pattern
    return None


def _outside(datasets: Datasets, roots: Sequence[str]) -> tuple[str, ...]:
    """`--keep` globs for all that lies beside the roots."""
    inside = set(roots)
    above = {root[:end] for root in roots[:1] for end in range(len(root)) if root[end] == "/"}
    kept = set()
    for path in datasets:
        levels = globs.levels(path)
        top = next(each for n in range(len(levels)) if (each := "/".join(["", *levels[: n + 1]])) not in above)
        if top not in inside:
            kept.add(globs.escape(top) + "/*" * (top != path))
    return tuple(sorted(kept, key=natural))


def _off_by_one(datasets: Datasets) -> Iterator[Layout]:
    """T+1 observations beside T actions."""
    arrays = {path[1:]: node for path, node in datasets.items() if node.shape}
    rows = max(arrays.values(), key=dataset_bytes).shape[0] if arrays else 0
    for other in (rows - 1, rows + 1):
        odd = [name for name, node in arrays.items() if node.shape[0] == other and node.leaf.element == "number"]
        if not odd or min(rows, other) < 3 or all(name.endswith(("indptr", "offsets")) for name in odd):
            continue
        fields, keep = [], []
        for path, node in datasets.items():
            name = escape(path[1:])
            if length(node) == max(rows, other):
                following = f"next_{name}" if f"/next_{path[1:]}" not in datasets else f"{name}+1"
                fields += [f"{name}={name}[:-1]", f"{following}={name}[1:]"]
            elif length(node) == min(rows, other):
                fields.append(name)
            else:
                keep.append(globs.escape(path[1:]))
        what = f"a sequence with lengths off by one ({some(odd, 3)}: {other:,} rows, against {rows:,})"
        yield Layout(what, Selector(fields=tuple(fields), keep=tuple(keep)), True)
        return


def _loom(datasets: Datasets) -> Iterator[Layout]:
    columns = [path[1:] for path in datasets if path.startswith("/col_attrs/")]
    if "/matrix" in datasets and len(datasets["/matrix"].shape) == 2 and columns:
        fields = ("matrix[:, *]", *(f"{escape(name)}[*]" for name in columns))
        keep = _outside(datasets, ["/matrix", "/col_attrs"])
        yield Layout("a Loom file, with samples along axis 1", Selector(fields=fields, keep=keep), False, True)
