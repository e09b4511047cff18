"""Turns every layout into segments, and into columns that are made of pieces.

No later step asks which layout it was.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from h5convert.common import globs
from h5convert.common.memory import Indices
from h5convert.common.words import count, shell_command, some
from h5convert.errors import Refused
from h5convert.format.manifest import Per
from h5convert.model.boxes import Piece, crop
from h5convert.model.catalog import Node, Root
from h5convert.model.selector import FixableRefusal, Selector
from h5convert.model.structures import sparsified, stored_parts
from h5convert.model.syntax import CASTS, escape, public_name
from h5convert.plan import agreement
from h5convert.plan.borrowing import reached_twice
from h5convert.plan.chronology import time_going_back
from h5convert.plan.column_specs import ColumnSpec, UnequalPieces, column_attrs, column_spec
from h5convert.plan.cutting import Cutter
from h5convert.plan.folds import with_folds
from h5convert.plan.genes import with_the_same_genes
from h5convert.plan.lookups import LookupColumn
from h5convert.plan.numbering import with_one_numbering
from h5convert.plan.preflight import Survey
from h5convert.plan.roles import Role, Roles, assign_roles

MOST_COLUMNS = 10_000  # each is a folder, and an entry in the manifest

SideArrays = dict[str, list[Node | None]]
"""For each side array by name: its node in each root, or None where a root has none."""


@dataclass
class Selection:
    """What the options select from the sources."""

    roots: list[Root]
    fields: dict[str, ColumnSpec]
    side_arrays: SideArrays
    lengths: Indices  # the samples in each segment
    episodes: Indices  # the segments in each root
    filtered: int  # the episodes that fail a --where
    row_numbers: dict[str, ColumnSpec]  # of each field that is a lookup

    @property
    def samples(self) -> int:
        return int(self.lengths.sum())


def select(survey: Survey, selector: Selector) -> Selection:
    """Select the fields and side arrays of the surveyed sources, and add warnings to the survey.

    Roots that do not fit the options, or one another, are refused.
    """
    scans, declared = survey.scans, survey.declared
    roots = with_one_numbering([root for scan in scans for root in scan.roots])
    if not any(root.nodes for root in roots):
        raise Refused(
            f"{some([root.place for root in roots], 3) or scans[0].file}: there is no data to convert: "
            "no dataset is left to be a field. `h5convert inspect` shows what is there."
        )
    if selector.genes:
        roots, objections = with_the_same_genes(roots, declared, selector.genes)
        survey.weigh(objections)
    # First, since other genes or coordinates mean other shapes too.
    survey.weigh(agreement.differing_labels(roots, declared, selector, survey.acceptance))
    if selector.fold:
        roots, left_over = with_folds(roots, selector)
        survey.weigh(left_over)
    roles = assign_roles(roots, selector)
    if len(roles.of) > MOST_COLUMNS:
        raise Refused(
            f"{roots[0].place}: {len(roles.of):,} datasets are more than the {MOST_COLUMNS:,} fields and side "
            "arrays that an output can have. Make each a segment with --root, or name some with -f."
        )
    cutter = Cutter(roles)
    for root in roots:
        cutter.add(root)
    if cutter.filtered and not cutter.lengths:
        raise Refused(
            f"{roots[0].place}: none of the {count(cutter.filtered, 'episode')} passes "
            f"{' and '.join(map(repr, selector.where))}. Mend --where, or leave it out."
        )
    indices = {spec.name for spec in selector.specs[len(selector.fields) :]}
    documents = {name: _documents(roots, name, selector) for name in cutter.pieces if name not in indices}
    fields = {name: _field(name, cutter.pieces[name], roles, roots[0], own) for name, own in documents.items()}
    survey.weigh(
        chain(
            roles.doubts(roots[0]),
            cutter.warnings,
            agreement.differing_attributes(roots, documents, selector, declared),
            agreement.differing_settings(scans, fields, selector),
            () if declared.labels else agreement.differing_legends(roots),
            time_going_back(roots, fields),
            reached_twice(scans, fields),
        )
    )
    selection = Selection(
        roots=roots,
        fields=fields,
        side_arrays=_side_arrays(roots, roles),
        lengths=np.array(cutter.lengths, np.int64),
        episodes=np.array(cutter.episodes, np.int64),
        filtered=cutter.filtered,
        row_numbers={name: _row_numbers(name, column, roles) for name, column in cutter.lookups.items()},
    )
    if not selection.samples:
        raise Refused(f"{roots[0].place}: there is no data to convert: the fields {some(list(fields))} have no rows.")
    return selection


def _field(name: str, pieces: list[Piece], roles: Roles, first: Root, documents: Sequence[str | None]) -> ColumnSpec:
    selector = roles.axes.selector
    node = first.nodes[name]
    spec = selector.specs[node.spec] if node.spec >= 0 else None
    if not pieces:  # there is not even one episode, and an empty piece gives the type
        pieces = [Piece(node, crop((0,)).along(0))]
    if any(piece.node.leaf.element == "sparse" for piece in pieces):
        pieces = [Piece(sparsified(each.node), each.view) if _is_dense_matrix(each) else each for each in pieces]
    try:
        column = column_spec(name, _per(roles, name), pieces, spec.cast if spec else None, selector.ragged)
    except UnequalPieces as misfit:
        raise _mend(misfit, name, first, roles) from None
    column.attrs = column_attrs(documents, node)
    return column


def _row_numbers(name: str, column: LookupColumn, roles: Roles) -> ColumnSpec:
    index = column.lookup.by
    return column_spec(name, _per(roles, index.name) if index else "sample", column.numbers)


def _is_dense_matrix(piece: Piece) -> bool:
    return piece.node.leaf.element == "number" and piece.view.axis is not None and len(piece.row_shape) == 1


def _documents(roots: Sequence[Root], name: str, selector: Selector) -> list[str | None]:
    """Return a field's attributes in each root, as JSON. Those from another file may be stored under `FILE::PATH`."""
    spec = roots[0].nodes[name].spec
    file = selector.specs[spec].file if spec >= 0 else None
    documents = []
    for root in roots:
        attrs = root.attrs or {}
        path = root.nodes[name].path
        documents.append((file and attrs.get(f"{public_name(file)}::{path}")) or attrs.get(path))
    return documents


def _per(roles: Roles, name: str) -> Per:
    role = roles.of[name]
    if role is Role.TABLE:
        return "lookup"
    if role is Role.EPISODE and roles.axes.selector.sample != "segment":
        return "segment"
    if role is Role.WHOLE and roles.axes.has_rows:
        return "root"
    return "sample"


def _mend(misfit: UnequalPieces, name: str, first: Root, roles: Roles) -> Refused:
    """Return the refusal of a field whose pieces differ, with the options that would join them."""
    selector = roles.axes.selector
    if misfit.cast is None:
        message = f"{misfit.cause}. Allow that with --ragged, or crop it to one shape with -f."
        return FixableRefusal(message, replace(selector, ragged=True), is_harmless=True)
    cast = misfit.cast if misfit.cast in CASTS else "float64"
    fields = {each: first.nodes[each] for each, role in roles.of.items() if role is not Role.SIDE}
    mended = with_casts(selector, fields, roles.named(Role.SIDE), {name: cast})
    if mended is None:
        return Refused(f"{misfit.cause}. Name it in a -f of its own, with the cast :{cast}.")
    message = f"{misfit.cause}. Choose one dtype with a cast: {shell_command(mended.arguments())}"
    return FixableRefusal(message, mended, misfit.is_harmless)


def with_casts(
    selector: Selector, fields: Mapping[str, Node], side_arrays: Iterable[str], casts: Mapping[str, str]
) -> Selector | None:
    """Return the same selection with casts for some fields, or None if one shares its `-f` with a field that has no
    cast.
    """
    if selector.fields:
        typed = list(selector.fields)
        for name, cast in casts.items():
            number = fields[name].spec
            if any(node.spec == number and casts.get(other) != cast for other, node in fields.items()):
                return None
            typed[number] = selector.specs[number].with_cast(cast)
        return replace(selector, fields=tuple(typed))
    # One `-f` means that only what is named is converted, so all must be.
    typed = []
    for name, node in fields.items():
        path = "." if _is_the_root(name, node, selector) else escape(name)
        typed.append(f"{path}:{casts[name]}" if name in casts else path)
    return replace(selector, fields=tuple(typed), keep=(*selector.keep, *map(globs.escape, side_arrays)))


def _is_the_root(name: str, node: Node, selector: Selector) -> bool:
    """Return whether a field is a dataset that `--root` itself matched."""
    path = globs.levels(node.path)
    return name == "data" and any(globs.matches(globs.levels(glob), path) for glob in selector.root)


def _side_arrays(roots: list[Root], roles: Roles) -> SideArrays:
    side_arrays: SideArrays = {}
    names = roles.named(Role.SIDE)
    for number, root in enumerate(roots):
        own = [pair for name in names for pair in stored_parts(name, root.nodes[name]).items()]
        for name, node in (*own, *(root.kept or {}).items()):
            if name not in side_arrays:
                side_arrays[name] = [None] * len(roots)
            other = side_arrays[name][number]
            if other and other.path != node.path:
                raise Refused(
                    f"{node.place} and {other.place} would both be the side array {name!r}. "
                    "Leave one out with --exclude."
                )
            side_arrays[name][number] = node
        if len(side_arrays) > MOST_COLUMNS:
            raise Refused(f"{root.place}: --keep matches more than {MOST_COLUMNS:,} side arrays. Keep fewer.")
    return side_arrays
