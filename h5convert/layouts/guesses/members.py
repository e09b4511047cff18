"""What the datasets inside a family of groups are. Every group has a say: in one alone, lengths agree by chance."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from h5convert.common.words import some
from h5convert.layouts.guesses.contents import Datasets, as_field, length
from h5convert.layouts.guesses.episodes import SHORTEST_SEQUENCE, shifted_fields
from h5convert.layouts.layout import Confidence, Layout
from h5convert.model import globs
from h5convert.model.selector import Selector
from h5convert.plan.roles import dataset_bytes


class Fit(Enum):
    """How a member stands to the main dataset of its group."""

    ROWS = auto()  # as long
    LONGER = auto()  # by one
    SHORTER = auto()  # by one
    WITHIN = auto()  # as long as an axis within a sample, as the atoms of a molecule are
    NONE = auto()


def read_groups(groups: Sequence[Datasets], where: str, base: Selector, confidence: Confidence) -> list[Layout]:
    """`base` selects the groups."""
    sizes: Counter[str] = Counter()
    for group in groups:
        sizes.update({name: dataset_bytes(node) if node.shape else 0 for name, node in group.items()})
    main = max(sizes, key=lambda name: sizes[name])
    complete = [group for group in groups if main in group]
    fits = {name: _fit(name, main, complete) for name in sizes if any(name in group for group in complete)}
    optional = [name for name in fits if any(name not in group for group in complete)]
    is_one_sample = len(fits) > 1 and all(fits[name] in (Fit.NONE, Fit.WITHIN) for name in fits if name != main)
    what = f"a group per {'sample' if is_one_sample else 'episode'} {where}"

    def layout(left_out: Sequence[str], skips: bool) -> Layout:
        selector = replace(base, skip_incomplete=skips)
        if is_one_sample:
            named = tuple(as_field(name) for name in fits if name not in left_out) if skips else ()
            selector = replace(
                selector, fields=named, sample="segment", keep=(*base.keep, *map(globs.escape, left_out))
            )
        else:
            selector = _by_rows(selector, fits, left_out, main, complete)
        warning = f"some groups lack {some(left_out)}, which is therefore in side arrays, and in no sample"
        return Layout(what, selector, confidence, (warning,) if left_out else ())

    layouts = [layout(optional, skips=len(complete) < len(groups))]
    wanted = [name for name in optional if is_one_sample or fits[name] is not Fit.NONE]
    if wanted and any(all(name in group for name in wanted) for group in complete):
        with_all = layout([name for name in optional if name not in wanted], skips=True)
        layouts.append(with_all._replace(description=f"{what}, without those that lack {some(wanted, 3)}"))
    if is_one_sample and len({length(group[main]) for group in complete}) > 1:
        rows = _by_rows(layouts[0].selector, fits, optional, main, complete)
        layouts.append(Layout(f"a group per episode {where}", replace(rows, sample=None)))
    return layouts


def _fit(name: str, main: str, groups: Sequence[Datasets]) -> Fit:
    pairs = [(group[name], group[main]) for group in groups if name in group]
    if not all(node.shape and rows.shape for node, rows in pairs):
        return Fit.NONE
    differences = {node.shape[0] - rows.shape[0] for node, rows in pairs}
    if differences == {0}:
        return Fit.ROWS
    varies = len({node.shape[0] for node, _ in pairs}) > 1
    if varies and all(node.shape[0] in rows.shape[1:] for node, rows in pairs):
        return Fit.WITHIN
    node, _ = max(pairs, key=lambda pair: pair[0].shape[0])
    is_sequence = node.leaf.element == "number" and node.shape[0] >= SHORTEST_SEQUENCE
    if is_sequence and differences in ({1}, {-1}) and not name.endswith(("indptr", "offsets")):
        return Fit.LONGER if differences == {1} else Fit.SHORTER
    return Fit.NONE


def _by_rows(
    base: Selector, fits: dict[str, Fit], left_out: Sequence[str], main: str, groups: Sequence[Datasets]
) -> Selector:
    used = {name: fit for name, fit in fits.items() if name not in left_out}
    if set(used.values()) <= {Fit.ROWS, Fit.NONE} and not base.skip_incomplete:  # which needs to be told the fields
        # The default rule does the rest, unless a length agrees by chance in the first group, which it goes by.
        first = next(group for group in groups if used.keys() <= group.keys())
        misleading = [
            name
            for name, fit in used.items()
            if fit is Fit.NONE and first[name].shape
            if length(first[name]) == length(first[main]) or dataset_bytes(first[name]) > dataset_bytes(first[main])
        ]
        kept = map(globs.escape, (*left_out, *misleading))
        return replace(base, keep=tuple(dict.fromkeys((*base.keep, *kept))))

    # The rows of the shortest sequence are the samples. The next longer ones give this step and the next.
    has_shorter = Fit.SHORTER in used.values()
    shifted = Fit.ROWS if has_shorter else Fit.LONGER
    plain = Fit.SHORTER if has_shorter else Fit.ROWS
    fields = []
    keep = list(base.keep)
    for name in fits:
        fit = used.get(name)
        if fit is shifted:
            fields += shifted_fields(name, f"next_{name}" in fits)
        elif fit is plain:
            fields.append(as_field(name))
        elif fit is Fit.WITHIN:
            fields.append(f"{as_field(name)}[None]")
        else:
            keep.append(globs.escape(name))
    return replace(base, fields=tuple(fields), keep=tuple(dict.fromkeys(keep)))
