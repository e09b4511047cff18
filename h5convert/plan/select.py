"""Turns every layout into segments, and columns made of pieces. Nothing after this asks which layout it was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.words import count, format_shape, shell_command, some
from h5convert.errors import Refused
from h5convert.format.manifest import Per
from h5convert.model import globs
from h5convert.model.boxes import Piece, RowBox, crop
from h5convert.model.catalog import Node, Root, Scan
from h5convert.model.selector import Mendable, Selector
from h5convert.model.syntax import CASTS, escape
from h5convert.plan.drafts import Draft, Misfit, common_attrs, draft
from h5convert.plan.roles import Role, Roles

MOST_COLUMNS = 10_000
_SMALL_EPISODE = 1 << 20  # stacked episodes up to this size are read many at a time


@dataclass
class Selection:
    roots: list[Root]
    fields: dict[str, Draft]
    side_arrays: dict[str, list[Node | None]]  # for each root
    lengths: Indices  # the samples in each segment
    episodes: Indices  # the segments in each root
    warnings: list[str]

    @property
    def samples(self) -> int:
        return int(self.lengths.sum())


def select(scans: Sequence[Scan], selector: Selector) -> Selection:
    roots = [root for scan in scans for root in scan.roots]
    if not any(root.nodes for root in roots):
        raise Refused(
            f"{some([root.place for root in roots], 3) or scans[0].file}: there is no data to convert: "
            "no dataset is left to be a field. `h5convert inspect` shows what is there."
        )
    roles = Roles(roots, selector)
    if len(roles.of) > MOST_COLUMNS:
        raise Refused(
            f"{roots[0].place}: {len(roles.of):,} datasets are more than the {MOST_COLUMNS:,} fields and side "
            "arrays that an output can have. Make each a segment with --root, or name some with -f."
        )
    cutter = _Cutter(roles)
    for root in roots:
        cutter.add(root)
    selection = Selection(
        roots,
        _fields(cutter.pieces, roles, roots),
        _sides(roots, roles),
        np.array(cutter.lengths, np.int64),
        np.array(cutter.episodes, np.int64),
        [*roles.doubts(roots[0]), *cutter.warnings],
    )
    if not selection.samples:
        raise Refused(
            f"{roots[0].place}: there is no data to convert: the fields {some(list(selection.fields))} have no rows."
        )
    return selection


class _Cutter:
    """Cuts each root into segments, and each of its fields into pieces."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.whole_segments = roles.selector.sample == "segment"
        self.pieces: dict[str, list[Piece]] = {name: [] for name, role in roles.of.items() if role is not Role.SIDE}
        self.lengths: list[int] = []
        self.episodes: list[int] = []
        self.warnings: list[str] = []

    def add(self, root: Root) -> None:
        bounds = self._bounds(root) if self.roles.has_rows else [(0, 1)]
        self.episodes.append(len(bounds))
        self.lengths += [1 if self.whole_segments else stop - start for start, stop in bounds]
        for name, pieces in self.pieces.items():
            node, role = root.nodes[name], self.roles.of[name]
            if role is Role.WHOLE:
                pieces.append(Piece(node, self.roles.cropped(node).whole()))
            elif role is Role.EPISODE:
                pieces.append(Piece(node, self._episode_view(node, len(bounds))))
            else:
                pieces += (Piece(node, view) for view in self._row_views(node, bounds))

    def _bounds(self, root: Root) -> list[tuple[int, int]]:
        """The rows of each segment of a root."""
        *stack, rows = self._extent(root)
        if not root.episodes:
            return [(0, rows)] * (stack[0] if stack else 1)
        bounds, flagged, place = root.episodes
        if flagged not in (None, rows):
            raise Refused(
                f"{place}: there are {flagged:,} flags for {rows:,} rows. "
                "Crop the flags as the fields are cropped, as in --segments 'ends:done[:-1]'. "
                "If these are the rows at which episodes stop, use stops: in place of ends:."
            )
        if bounds.size and bounds.max() > rows:
            raise Refused(
                f"{place}: the offset {bounds.max():,} leaves the array, which has {rows:,} rows. "
                "Give the dataset that holds the boundaries of these fields' episodes."
            )
        if left := rows - int(np.diff(bounds).sum()):
            self.warnings.append(f"{place}: no episode covers {left:,} of the {rows:,} rows; they are left out")
        return list(map(tuple, bounds.tolist()))

    def _extent(self, root: Root) -> tuple[int, ...]:
        first, *others = (root.nodes[name] for name in self.roles.row_fields)
        extent = self.roles.extent(first)
        for node in (first, *others):
            found = extent if node is first else self.roles.extent(node)
            if found is None:
                raise Refused(
                    f"{node.place}: the shape {format_shape(node.shape)} has no sample axis, unlike in other "
                    "segments. Leave it out with --exclude, or store it as a side array with --keep."
                )
            if found != extent:
                raise self._unequal(root, first, node)
        assert extent is not None
        return extent

    def _unequal(self, root: Root, first: Node, node: Node) -> Refused:
        lengths = [" x ".join(map(str, self.roles.extent(each) or ())) for each in (first, node)]
        cause = f"{first.place} has {lengths[0]} rows, but {node.place} has {lengths[1]}"
        selector = self.roles.selector
        if selector.fields:
            return Refused(
                f"{cause}. Crop one, as in 'x[:-1]'; give one value for the whole segment with 'x[None]'; "
                "or store one as a side array with --keep."
            )
        rows = self.roles.extent(max(root.nodes.values(), key=lambda each: each.nbytes))
        odd = [globs.escape(name) for name in self.roles.row_fields if self.roles.extent(root.nodes[name]) != rows]
        return Mendable(
            f"{cause}; in the first segment they are equally long. If no rows are missing, store the odd one as "
            f"a side array: {shell_command(['--keep', odd[0]])}",
            replace(selector, keep=(*selector.keep, *odd)),
        )

    def _episode_view(self, node: Node, episodes: int) -> RowBox:
        cropped = self.roles.cropped(node)
        axis = self.roles.episode_axis(cropped)
        if axis is None or cropped.shape[axis] != episodes:
            raise Refused(
                f"{node.place}: the shape {format_shape(cropped.shape)} fits neither the rows nor the "
                f"{count(episodes, 'episode')}. Crop it, or store it as a side array with --keep."
            )
        return cropped.along(axis)

    def _row_views(self, node: Node, bounds: list[tuple[int, int]]) -> Iterator[RowBox]:
        cropped = self.roles.cropped(node)
        axis = self.roles.row_axis(cropped)
        assert axis is not None
        if self.roles.stacked:
            episodes, rows = cropped.along(0), cropped.along(axis)
            if self.whole_segments:
                yield episodes
            elif axis == 1 and node.nbytes <= _SMALL_EPISODE * len(bounds):
                yield episodes._replace(shape=rows.shape[1:], fold=rows.rows)
            else:
                for episode in range(len(bounds)):
                    yield rows._replace(box=episodes.cut(episode, episode + 1).box, shape=rows.shape[1:])
        elif self.whole_segments:
            yield from (cropped.part(axis, *episode).whole() for episode in bounds)
        else:
            yield from (cropped.along(axis).cut(*run) for run in _runs(bounds))


def _runs(bounds: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Episodes joined where they touch. There is always one run, so that an empty root still has a type."""
    start = stop = bounds[0][0] if bounds else 0
    for first, last in bounds:
        if first != stop:
            yield start, stop
            start = first
        stop = last
    yield start, stop


def _fields(pieces: dict[str, list[Piece]], roles: Roles, roots: list[Root]) -> dict[str, Draft]:
    selector = roles.selector
    whole_segments = selector.sample == "segment"
    per: dict[Role, Per] = {
        Role.ROW: "sample",
        Role.EPISODE: "sample" if whole_segments else "segment",
        Role.WHOLE: "root" if roles.has_rows else "sample",
    }
    fields = {}
    for name, found in pieces.items():
        node = roots[0].nodes[name]
        cast = selector.specs[node.spec].cast if node.spec >= 0 else None
        empty = [Piece(node, crop((0,)).along(0))]  # stands in where there is not even one episode
        try:
            fields[name] = draft(name, per[roles.of[name]], found or empty, cast, selector.ragged)
        except Misfit as misfit:
            raise _mend(misfit, name, node, roles) from None
        fields[name].attrs = common_attrs((root.attrs or {}).get(root.nodes[name].path) for root in roots)
    return fields


def _mend(misfit: Misfit, name: str, node: Node, roles: Roles) -> Refused:
    selector = roles.selector
    if misfit.cast is None:
        message = f"{misfit.cause}. Allow that with --ragged, or crop it to one shape with -f."
        return Mendable(message, replace(selector, ragged=True))
    cast = misfit.cast if misfit.cast in CASTS else "float64"
    fields, keep = list(selector.fields), list(selector.keep)
    if not fields:  # one -f means that only what is named is converted, so name it all
        for each, role in roles.of.items():
            if role is Role.SIDE:
                keep.append(globs.escape(each))
            else:
                path = "." if node.spec < 0 and _is_the_root(each, name, node, selector) else escape(each)
                fields.append(f"{path}:{cast}" if each == name else path)
    elif (spec := selector.specs[node.spec]).name == name or not spec.name:
        fields[node.spec] = spec.with_cast(cast)
    else:
        raise Refused(f"{misfit.cause}. Name it in a -f of its own, with the cast :{cast}.")
    mended = replace(selector, fields=tuple(fields), keep=tuple(keep))
    return Mendable(f"{misfit.cause}. Choose one dtype with a cast: {shell_command(mended.arguments())}", mended)


def _is_the_root(each: str, name: str, node: Node, selector: Selector) -> bool:
    """Whether the field is a dataset that `--root` itself matched."""
    path = globs.levels(node.path)
    return each == name == "data" and any(globs.matches(globs.levels(glob), path) for glob in selector.root)


def _sides(roots: list[Root], roles: Roles) -> dict[str, list[Node | None]]:
    side_arrays: dict[str, list[Node | None]] = {
        name: [root.nodes[name] for root in roots] for name, role in roles.of.items() if role is Role.SIDE
    }
    for number, root in enumerate(roots):
        for name, node in (root.kept or {}).items():
            nodes = side_arrays.get(name) or side_arrays.setdefault(name, [None] * len(roots))
            if (other := nodes[number]) and other.path != node.path:
                raise Refused(
                    f"{node.place} and {other.place} would both be the side array {name!r}. "
                    "Leave one out with --exclude."
                )
            nodes[number] = node
        if len(side_arrays) > MOST_COLUMNS:
            raise Refused(f"{root.place}: --keep matches more than {MOST_COLUMNS:,} side arrays. Keep fewer.")
    return side_arrays
