"""Groups data that lies apart and has a key in common: `lr/7` and `hr/7`, `x_train` and `y_train`, or two series of
files.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from h5convert.common import globs
from h5convert.hdf5.pairing import partners_by_key
from h5convert.layouts.conventions.base import path_in
from h5convert.layouts.patterns import blanked, globs_beside, partner_glob, strays, target_in
from h5convert.layouts.structure.groupings import MANY, Contents, Dataset, Grouping, Unit
from h5convert.model.selector import Selector
from h5convert.model.splits import SPLIT, SPLITS
from h5convert.model.syntax import escape

_MOST_STRAYS = 4  # datasets that the root's glob matches by chance, and that must be excluded
_MOST_SERIES = 4  # of files
_BY_SPLIT = re.compile(rf".*/[^/]*?({SPLIT.pattern})[^/]*", re.IGNORECASE)
_KEYS = (  # where in a path they may stand
    _BY_SPLIT,
    re.compile(r".*/[^/0-9]*([0-9]+)[^/]*"),
    re.compile(r".*/([^/]+)"),
    re.compile(r"/([^/]+)/.*/([^/]+)"),
    re.compile(r".*/[^/_]*_([^/]+)"),
    re.compile(r".*/([^/]+)_[^/_]*"),
)


Template = tuple[str, ...]
"""A path that is cut where its keys stood: `/lr/` and an empty string, for `/lr/7`."""

Keyed = dict[tuple[str, ...], Dataset]
"""Datasets by their file and their keys."""


def paired_datasets(contents: Contents) -> Iterator[Grouping]:
    """Yield groupings whose units are the largest dataset and its partners, for the first place in the paths where keys
    match.
    """
    main = contents.largest
    for place in _KEYS:
        match = place.fullmatch(main.node.path)
        if not match or not (place is _BY_SPLIT or _has_partner(match, contents)):
            continue
        keyed = _by_template(contents, place)
        own = keyed[_template(match)]
        keys = [key for key, each in own.items() if each.kind == main.kind and len(each.shape) == len(main.shape)]
        # The last split often has no labels.
        fewest = 1 if place is _BY_SPLIT else max(2, len(keys) - max(1, len(keys) // 10))
        others = (template for template, found in keyed.items() if found is not own and len(found) <= 2 * len(keys))
        partners = [template for template in others if len(keyed[template].keys() & keys) >= fewest]
        templates = {template: keyed[template] for template in (_template(match), *sorted(partners))}
        are_distinct = len({blanked("*".join(each)) for each in templates}) == len(templates)
        has_enough = len({key[1:] for key in keys}) > (1 if place is _BY_SPLIT else len(templates))
        if 0 < len(partners) <= MANY and are_distinct and has_enough:
            yield from _groupings(contents, templates, keys, place is _BY_SPLIT)
            return


def _has_partner(match: re.Match[str], contents: Contents) -> bool:
    keys = match.groups()
    others = (match.re.fullmatch(path) for path in contents.first if keys[-1] in path and path != match.string)
    return any(other and other.groups() == keys for other in others)


def _by_template(contents: Contents, place: re.Pattern[str]) -> dict[Template, Keyed]:
    keyed: dict[Template, Keyed] = {}
    for file, datasets in contents.files.items():
        for path, dataset in datasets.items():
            if match := place.fullmatch(path):
                keyed.setdefault(_template(match), {})[file, *match.groups()] = dataset
    return keyed


def _template(match: re.Match[str]) -> Template:
    ends = [0, *(end for group in range(match.re.groups) for end in match.span(group + 1)), len(match.string)]
    return tuple(match.string[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True))


def _groupings(
    contents: Contents, templates: Mapping[Template, Keyed], keys: list[tuple[str, ...]], are_splits: bool
) -> Iterator[Grouping]:
    names = {each: re.sub(r"([\W_])[\W_]+", r"\1", "".join(each)).strip("/_-. ") or "data" for each in templates}
    members = {key: {names[each]: found[key] for each, found in templates.items() if key in found} for key in keys}
    complete = [key for key in keys if len(members[key]) == len(templates)]
    paired = {dataset.node.path for found in templates.values() for dataset in found.values()}
    paths = {path for datasets in contents.files.values() for path in datasets}
    noun = "set of " + " and ".join("*".join(each)[1:] for each in list(templates)[:3])

    for root, found in templates.items() if len(complete) > 1 and (complete == keys or not are_splits) else ():
        glob = "*".join(map(globs.escape, root))
        others = strays(glob, (each.node.path for each in found.values()), paths)
        # To exclude a stray must not exclude a partner.
        covers_partner = any(f"{path}/".startswith(f"{top}/") for top in others[:_MOST_STRAYS] for path in paired)
        if len(others) <= _MOST_STRAYS and not covers_partner:
            skips = any(len(each) > len(complete) for each in templates.values())
            keep = globs_beside([*paired, *others], paths)
            selector = Selector((), keep, tuple(map(globs.escape, others)), (glob[1:],), skip_incomplete=skips)
            fields = {names[each]: "." if each is root else "*".join(map(escape, each)) for each in templates}
            units = [Unit(key[0], found[key].node.path, members[key]) for key in complete]
            yield Grouping(contents, noun, units, fields, selector)
            break
    if are_splits and len(contents.files) == 1:
        for key in sorted(keys, key=lambda key: list(SPLITS).index(key[1].lower())):
            fields = {name: escape(dataset.node.path[1:]) for name, dataset in members[key].items()}
            selector = Selector(keep=globs_beside(paired, paths))
            yield Grouping(contents, "file", [Unit(key[0], "/", members[key])], fields, selector, alone=key[1])


def paired_files(contents: Contents) -> Iterator[Grouping]:
    """Yield a grouping whose units are sets of files: those that hold other datasets, or are named as the targets."""
    if len(contents.files) < 2:
        return
    by_paths: dict[frozenset[str], list[str]] = {}
    for file, datasets in contents.files.items():
        by_paths.setdefault(frozenset(datasets), []).append(file)
    kinds = [set(map(blanked, paths)) for paths in by_paths] if 1 < len(by_paths) <= _MOST_SERIES else []
    sizes = {first: sum(each.nbytes for each in contents.files[first].values()) for first, *_ in by_paths.values()}
    series = sorted(by_paths.values(), key=lambda files: -sizes[files[0]])
    if not kinds or len(set().union(*kinds)) < sum(map(len, kinds)):
        series = inputs_and_targets(list(contents.files), contents.base)
    if not series:
        return
    sources, *others = series
    members = {file: {path[1:]: each for path, each in contents.files[file].items()} for file in sources}
    fields = {name: escape(name) for name in members[sources[0]]}
    for files in others:
        in_order = dict(zip(sources, files, strict=True)) if len(files) == len(sources) else {}
        partners = partners_by_key(sources, files) or in_order
        members = {file: own for file, own in members.items() if file in partners}
        theirs, word = contents.files[files[0]], target_in(files[0].removeprefix(contents.base)) or "partner"
        for path in theirs:
            name = path[1:] if path[1:] not in fields else word if len(theirs) == 1 else word + path
            fields[name] = path_in(partner_glob(files, sources[0]), path[1:])
            for file, own in members.items():
                if path in contents.files[partners[file]]:
                    own[name] = contents.files[partners[file]][path]
    if members:
        selector = Selector(skip_incomplete=any(len(files) > len(members) for files in series))
        units = [Unit(file, "/", own) for file, own in members.items()]
        yield Grouping(contents, "file with its partners", units, fields, selector)


def inputs_and_targets(files: Sequence[str], base: str) -> list[list[str]]:
    """Split files into inputs and targets if their names say so and pair up. Otherwise return an empty list."""
    words = {file: target_in(os.path.splitext(file.removeprefix(base))[0]) for file in files}
    inputs, targets = [file for file in files if not words[file]], [file for file in files if words[file]]
    is_paired = inputs and targets and 3 * len(partners_by_key(inputs, targets)) >= len(files)
    return [inputs, targets] if is_paired else []
