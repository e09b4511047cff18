"""Patches: boxes cut from large samples, such as volumes, without reading the rest."""

import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of
from h5convert.common.words import nearest, shell_command
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.encoding import Field
from h5convert.model.syntax import escape
from h5convert.reader.dataset import BatchDataset, is_plain
from h5convert.reader.datasets.patch_grid import PatchGrid
from h5convert.reader.datasets.shards import RowsView, ShardDataset
from h5convert.reader.datasets.windows import Windows, WindowsView
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.padding import fill_value
from h5convert.reader.rows import in_blocks
from h5convert.reader.samples import SampleTransform
from h5convert.reader.views import MASK, BoxCut, LabelledRuns, Picks, RunsOf, SharedValues, View

CORNER = "_corner"
_COLOURS = 4  # at most
_COSTLY_FACTOR = 2  # decoding this many times the bytes of a box deserves a warning
_NO_SAMPLES = np.empty(0, np.int64)

Pad = str | Mapping[str, Any]
"""It is "zero" or "edge"; or for each field one of those or a number."""


class PatchesView(View):
    """Every position of a box in the samples of another view.

    Over windows, the box is cut from each row. If it has one axis more than a row, that axis is the window's.
    """

    def __init__(
        self,
        whole: RowsView | WindowsView,
        cut: list[str],
        box: tuple[int, ...],
        stride: tuple[int, ...],
        cover: bool,
        pad: Pad | None,
    ) -> None:
        if isinstance(whole, RowsView):
            whole.require_dense(cut, "Patches")
        self.whole = whole
        self.cut = cut  # the fields that are cut. The others come whole
        self.box = box
        self.fills = {} if pad is None else _fills(pad, {name: whole.field(name) for name in cut})
        if self.fills and MASK in whole.names:
            raise InvalidArgument(f"the field {MASK!r} has the name of the padding mask. Rename it with -f NAME=PATH.")
        self.extents = _common_extents({name: self._extents(name) for name in cut})
        self.grid = PatchGrid(whole.size, self.extents, box, stride, cover, pad is not None)
        self._variant = (
            digest(repr((sorted(cut), box, stride))) + " covering" * bool(cover) + " padded" * bool(self.fills)
        )
        super().__init__(self.grid.total, [*whole.names, CORNER], whole.stores)

    def _extents(self, name: str) -> Indices:
        """Return the lengths of a field on the axes of the box: a row for each sample, or one row for all."""
        rank = len(self.box)
        lengths = self.whole.field(name).shape[-rank:]
        if None not in lengths:
            return np.array([lengths], np.int64)
        extents = np.empty((self.whole.size, rank), np.int64)
        for at in in_blocks(self.whole.size):
            shapes = self.whole.locate([name], at)[name].shapes()[..., -rank:]
            if shapes.ndim == 3:  # of each row of each window
                if (shapes != shapes[:, :1]).any():
                    raise InvalidArgument(
                        f"the rows of {name!r} differ in shape within a window, so one box does not fit them all. "
                        "Leave it out of `fields`."
                    )
                shapes = np.insert(shapes[:, 0], 0, shapes.shape[1], axis=1)
            extents[at] = shapes[:, -rank:]
        return extents

    def field(self, name: str) -> Field:
        if name == CORNER:
            return Field(np.dtype(np.int64), (len(self.box),))
        dtype, shape = self.whole.field(name)
        return Field(dtype, (*shape[: -len(self.box)], *self.box) if name in self.cut else shape)

    def locate(self, names: Iterable[str], at: Indices) -> dict[str, Picks]:
        names = list(names)
        samples, corners = self.grid.places(at)
        located = self.whole.locate([name for name in names if name != CORNER], samples)
        lengths = np.minimum(self.grid.extents_of(samples), self.box) if self.fills else None
        for name in located.keys() & self.cut:
            located[name] = with_cut(located[name], BoxCut(corners, self.box, lengths, fill=self.fills.get(name)))
        return {name: Picks.of_values(corners) if name == CORNER else located[name] for name in names}

    def field_bytes(self, name: str) -> int:
        if name != CORNER and name not in self.cut:
            return self.whole.field_bytes(name)
        dtype, shape = self.field(name)
        return dtype.itemsize * math.prod(length or 1 for length in shape)

    def runs(self, runs_of: RunsOf) -> LabelledRuns:
        return self._cut_from(*self.whole.runs(runs_of))

    def group_runs(self, groups: GroupNumbers) -> LabelledRuns:
        return self._cut_from(*self.whole.group_runs(groups))

    def _cut_from(self, lengths: Indices, labels: Indices) -> LabelledRuns:
        """Turn runs of whole samples into runs of their patches."""
        patches = np.diff(self.grid.patches_before(offsets_of(lengths)))
        return patches[patches > 0], labels[patches > 0]

    def shared_values(self, name: str) -> SharedValues | None:
        if name == CORNER or name in self.cut:
            return None
        patches = np.diff(self.grid.patches_before(np.arange(self.whole.size + 1)))
        samples = np.flatnonzero(patches)
        return SharedValues(self.whole.values(name, samples), patches[samples])

    def identity(self) -> str:
        return f"{self.whole.identity()} patches {self._variant}"

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        return self.whole.enums


def with_cut(picks: Picks, cut: BoxCut) -> Picks:
    """Return the picks of a box of each sample. If the box has the window's axis too, that selects among the rows."""
    if len(cut.box) <= len(picks.source.field.shape):
        return replace(picks, cut=cut)
    wanted = cut.corners[:, :1] + np.arange(cut.box[0])
    clipped = np.minimum(wanted, picks.rows.shape[1] - 1)
    of_a_row = BoxCut(cut.corners[:, 1:], cut.box[1:])
    if cut.lengths is not None:
        of_a_row = of_a_row._replace(lengths=cut.lengths[:, 1:], in_window=clipped == wanted, fill=cut.fill)
    real = None if picks.real is None else np.take_along_axis(picks.real, clipped, 1)
    return replace(picks, rows=np.take_along_axis(picks.rows, clipped, 1), real=real, cut=of_a_row)


class Patches(BatchDataset):
    """A dataset with a sample for every position of a box in the samples of another. Only the box is read.

    `sample["_corner"]` is the first index of the box on each of its axes. Patches are numbered sample by sample, and
    within a sample by their corners in C order.

    Args:
        dataset: A ShardDataset, a view of one, or Windows, with no transform of its own.
        box: The lengths of a patch on the last axes of the fields.
        fields: The fields to cut, all at the same place. The others come whole. By default, each with enough axes.
        stride: The distance between two corners: one number, or one for each axis.
        transform: A function that gets each patch.
        cover: Add the last position on each axis where the stride misses it, so that every value is in some patch.
        pad: By default, a sample that is smaller than the box gives no patch. "zero", "edge", or a dict with one of
            those or a number for each field fills it up at the far end. Then `sample["_mask"][field]` is true where
            the box is real.

    Example:
        patches = Patches(ShardDataset("volumes"), (64, 64, 64), fields=["raw", "label"])
        loader = ShardLoader(patches, 8, shuffle=True, epoch_size=10_000)
    """

    def __init__(
        self,
        dataset: ShardDataset | Windows,
        box: int | Sequence[int],
        fields: str | Iterable[str] | None = None,
        stride: int | Sequence[int] = 1,
        transform: SampleTransform | None = None,
        cover: bool = False,
        pad: Pad | None = None,
    ) -> None:
        _check_dataset(dataset)
        lengths = _lengths("box", box, 1)
        strides = _lengths("stride", stride, len(lengths))
        if len(strides) != len(lengths):
            raise InvalidArgument(f"give one stride, or one for each axis of the box {lengths}, not {stride}.")
        view = PatchesView(
            dataset._view, _fields_to_cut(dataset._view, fields, len(lengths)), lengths, strides, cover, pad
        )
        super().__init__(view, transform, dataset.as_tuple, [dataset])
        self.dataset = dataset
        self._box = lengths
        for message in [*_small_samples(view), *_uncovered(view, strides), *_wasted_decoding(view)]:
            warnings.warn(message, H5ConvertWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<{len(self):,} patches of {self._box} from {self.dataset!r}>"


# Checking the arguments


def _check_dataset(dataset: object) -> None:
    if not isinstance(dataset, ShardDataset | Windows):
        raise InvalidArgument(
            f"Patches needs a ShardDataset, a view of one, or Windows, not {type(dataset).__name__}. "
            "To split, use dataset.split(fractions) first; to join, add up the Patches of each."
        )
    if CORNER in dataset.fields:
        raise InvalidArgument(f"the field {CORNER!r} has the name of a patch's corner. Rename it with -f NAME=PATH.")
    _check_plain(dataset)


def _check_plain(dataset: BatchDataset) -> None:
    if not is_plain(dataset):
        raise InvalidArgument(
            "Patches reads only the box, so the dataset's transform or __getitem__ would never see a whole sample. "
            "Give a plain dataset, and the function as Patches(..., transform=)."
        )


def _lengths(option: str, given: int | Sequence[int], repeat: int) -> tuple[int, ...]:
    """Check that an option has positive integers, and return them. A single one stands for `repeat` of them."""
    try:
        lengths = tuple(map(operator.index, given if isinstance(given, Iterable) else [given] * repeat))
    except TypeError:
        lengths = ()
    if not lengths or min(lengths) < 1:
        raise InvalidArgument(f"{option} must be a positive integer, or one for each axis, not {given!r}.")
    return lengths


def _fields_to_cut(view: RowsView | WindowsView, names: str | Iterable[str] | None, rank: int) -> list[str]:
    """Return the given names if each can be cut, or else every field that has `rank` axes or more."""
    located = view.locate(view.names, _NO_SAMPLES)
    shapes = {name: field.shape for name, field in view.fields.items()}
    # Of a computed or joined number, no box can be read. But its windows can be cut.
    is_number = {name: picks.source.field.stacked_shape == () for name, picks in located.items()}
    able = [
        name for name, shape in shapes.items() if len(shape) >= rank and (located[name].holds_arrays or is_number[name])
    ]
    if names is None:
        # Beside a field whose rows have enough axes, a window of vectors is no image.
        chosen = [name for name in able if len(located[name].source.field.shape) >= rank] or able
        if not chosen:
            raise InvalidArgument(f"no field is an array of {rank} axes or more, as the box needs. They are {shapes}.")
        return chosen
    chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not chosen:
        raise InvalidArgument("name at least one field to cut, or give fields=None.")
    for name in chosen:
        shape = view.field(name).shape
        if name not in able:
            raise InvalidArgument(
                f"{name!r}, of shape {shape}, is not an array of numbers with {rank} axes or more, as the box needs. "
                "Leave it out of `fields`, and it comes whole."
            )
    return chosen


def _fills(pad: Pad, fields: Mapping[str, Field]) -> dict[str, Any]:
    """Return the number that each cut field is padded with, or None for a field that repeats its edge."""
    if not isinstance(pad, Mapping) and pad not in ("zero", "edge"):
        raise InvalidArgument(f'pad must be None, "zero", "edge" or like {{"image": -1000, "label": 0}}, not {pad!r}.')
    given = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(fields, pad)
    for name in given.keys() - fields.keys():
        raise InvalidArgument(f"pad names {name!r}, which is no field that is cut. {nearest(str(name), fields)}")
    numbers = {name: each for name, each in given.items() if each not in ("zero", "edge")}
    return {
        name: None if given.get(name) == "edge" else fill_value(numbers, name, field.dtype)
        for name, field in fields.items()
    }


def _common_extents(by_field: Mapping[str, Indices]) -> Indices:
    """Return the extents that all fields have. A corner means one place only if they agree."""
    (first, extents), *others = by_field.items()
    for other, theirs in others:
        extents, theirs = np.broadcast_arrays(extents, theirs)
        if (differs := (extents != theirs).any(axis=1)).any():
            sample = differs.argmax()
            alike: dict[bytes, list[str]] = {}
            for name, each in by_field.items():
                alike.setdefault(each[0].tobytes(), []).append(name)
            raise InvalidArgument(
                f"{first!r} and {other!r} cannot be cut at one place: in sample {sample} their last axes are "
                f"{tuple(extents[sample].tolist())} and {tuple(theirs[sample].tolist())}. "
                f"Name the fields to cut, as in fields={max(alike.values(), key=len)}; the others come whole."
            )
    return extents


# Warnings


def _small_samples(view: PatchesView) -> Iterator[str]:
    """Warn of samples that give no patch, and refuse a box that fits none."""
    small, box = view.grid.samples_without, view.box
    if not small:
        return
    example = tuple(view.extents[(view.extents < (1 if view.fills else box)).any(axis=1).argmax()].tolist())
    remedy = "" if view.fills else ' A smaller box, or pad="zero", would use them.'
    if not view.size:
        if example[-1] <= _COLOURS < box[-1]:
            remedy = f" A box lies on the last axes, so give colours a length too: {(*box, example[-1])}."
        raise InvalidArgument(f"a box of {box} fits no sample: the first has {example}.{remedy}")
    yield (
        f"{small:,} of {view.whole.size:,} samples give no patch, since a box of {box} does not fit them: "
        f"the first has {example}.{remedy}"
    )


def _uncovered(view: PatchesView, stride: tuple[int, ...]) -> Iterator[str]:
    if (share := view.grid.covered_share()) < 1:
        yield (
            f"patches of {view.box} at a stride of {stride} cover {min(round(100 * share), 99)}% of the samples, and "
            "the rest is never shown. For all of it, give a stride that is no longer than the box, and cover=True."
        )


def _wasted_decoding(view: PatchesView) -> Iterator[str]:
    for name, picks in view.locate(view.cut, _NO_SAMPLES).items():
        box = picks.cut.box if picks.cut else ()
        if not box or not view.whole.size:
            continue
        factor, whole = picks.stored.column.kind.waste(np.median(view.extents, axis=0)[-len(box) :], box)
        if factor >= _COSTLY_FACTOR:
            tile = ",".join(str(max(1, length // 2)) for length in box)
            option = shell_command(["--chunk-shape", f"{escape(name)}={tile}"])
            yield (
                f"{view.stores[0].path}: {name!r} is compressed in chunks of whole {whole}, so each patch decodes "
                f"{factor:,.0f} times its size or more. To read little more than the box, convert with {option}, or "
                "with --format npy."
            )
