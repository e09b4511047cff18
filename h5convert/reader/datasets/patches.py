"""Patches: boxes cut from large samples, such as volumes, without reading the rest."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.batching.samples import Columns, Rngs, Transform
from h5convert.reader.datasets.base import BatchDataset, SharedValues
from h5convert.reader.datasets.patch_fields import CutField, CutWindowField, PatchGrid, Places, fields_to_cut
from h5convert.reader.datasets.patch_padding import Pad, fills_of, masks_of, read_padded
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.reader.datasets.windows import MASK, Windows
from h5convert.reader.store.fields import Field
from h5convert.reader.store.store import Store

CORNER = "_corner"
_COLOURS = 4  # at most


class Patches(BatchDataset):
    """A dataset of every position of a box on the last axes of a dataset's fields. Only the box is read.

    `dataset` is a ShardDataset, a view of one, or Windows, with no transform of its own. `fields` names those to cut,
    all at the same place; the others come whole. By default it is each field that has enough axes. `stride` is the
    distance between corners, for all axes or for each. `transform` is applied to each patch.

    `sample["_corner"]` is the first index of the box on each of its axes. Patches are numbered sample by sample, and
    within a sample by their corners, in C order. `cover` adds the last position on each axis, where the stride misses
    it. A sample that is smaller than the box gives no patch, unless `pad` fills it up at the far end: with "zero",
    "edge", or a number for each field. Then `sample["_mask"][field]` is true where the box is real.

        patches = Patches(ShardDataset("volumes"), (64, 64, 64), fields=["raw", "label"])
        loader = ShardLoader(patches, 8, shuffle=True, epoch_size=10_000)
    """

    def __init__(
        self,
        dataset: ShardDataset | Windows,
        box: int | Sequence[int],
        fields: str | Iterable[str] | None = None,
        stride: int | Sequence[int] = 1,
        transform: Transform | None = None,
        cover: bool = False,
        pad: Pad | None = None,
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self.as_tuple = dataset.as_tuple
        self.transform = transform
        self.cover = cover
        self.pad = pad
        self.box = _lengths("box", box, 1)
        self.stride = _lengths("stride", stride, len(self.box))
        if len(self.stride) != len(self.box):
            raise InvalidArgument(f"give one stride, or one for each axis of the box {self.box}, not {stride}.")

        self._names = list(dataset.fields)
        self.cut: dict[str, CutField | CutWindowField] = {}
        for name in fields_to_cut(dataset, fields, len(self.box)):
            if isinstance(dataset, Windows):
                self.cut[name] = CutWindowField(dataset, name, self.box)
            else:
                self.cut[name] = CutField(dataset, name, self.box)
        self._fills = {} if pad is None else fills_of(pad, {name: dataset.field_of(name) for name in self.cut})
        if self._fills and MASK in dataset.fields:
            raise InvalidArgument(f"the field {MASK!r} has the name of the padding mask. Rename it with -f NAME=PATH.")
        extents = _common_extents(self.cut.values())
        self.grid = PatchGrid(len(dataset), extents, self.box, self.stride, cover, pad is not None)
        self._report_small_samples(extents)
        if (share := self.grid.covered_share()) < 1:
            warnings.warn(
                f"patches of {self.box} at a stride of {self.stride} cover {min(round(100 * share), 99)}% of the "
                "samples, and the rest is never shown. For all of it, give a stride that is no longer than the box, "
                "and cover=True.",
                H5ConvertWarning,
                stacklevel=2,
            )
        for field in self.cut.values():
            if message := field.cost_warning():
                warnings.warn(message, H5ConvertWarning, stacklevel=2)

    def _report_small_samples(self, extents: Indices) -> None:
        small = self.grid.samples_without
        if not small:
            return
        example = tuple(extents[(extents < (1 if self._fills else self.box)).any(axis=1).argmax()].tolist())
        remedy = "" if self._fills else ' A smaller box, or pad="zero", would use them.'
        if not self.grid.total:
            if example[-1] <= _COLOURS < self.box[-1]:
                remedy = f" A box lies on the last axes, so give colours a length too: {(*self.box, example[-1])}."
            raise InvalidArgument(f"a box of {self.box} fits no sample: the first has {example}.{remedy}")
        warnings.warn(
            f"{small:,} of {len(self.dataset):,} samples give no patch, since a box of {self.box} does not fit them: "
            f"the first has {example}.{remedy}",
            H5ConvertWarning,
            stacklevel=3,
        )

    def __len__(self) -> int:
        return self.grid.total

    def __repr__(self) -> str:
        return f"<{len(self):,} patches of {self.box} from {self.dataset!r}>"

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.dataset.stores

    @property
    def _parts(self) -> tuple[BatchDataset, ...]:
        return (self.dataset,)

    @property
    def fields(self) -> dict[str, Field]:
        """The `dtype` and `shape` of each field of a patch, and of `_corner`."""
        fields = dict(self.dataset.fields)
        for name in self.cut:
            dtype, shape = fields[name]
            fields[name] = Field(dtype, (*shape[: -len(self.box)], *self.box))
        fields[CORNER] = Field(np.dtype(np.int64), (len(self.box),))
        return fields

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        places = self.grid.places(at)
        columns: Columns = {name: self._values(name, places, allocate) for name in [*self._names, CORNER]}
        if masks := self._masks(places, allocate):
            columns[MASK] = masks
        return columns

    def _masks(self, places: Places, allocate: Allocator) -> dict[str, Array]:
        """Of the box for the fields that are padded here, and of the rows for those that their windows pad."""
        windows = self.dataset if isinstance(self.dataset, Windows) and self.dataset.pad else None
        masks = {}
        for name in self._names:
            field = self.cut.get(name)
            if name in self._fills:
                masks[name] = masks_of(self._real_lengths(places), self.box, allocate)
                if windows and isinstance(field, CutWindowField):
                    masks[name] = _copied(field.with_real_rows(masks[name], places), allocate)
            elif windows and isinstance(field, CutWindowField):
                masks[name] = _copied(field.rows(places, self.box).real, allocate)
            elif windows:
                masks[name] = _copied(windows.rows_of(name, places.samples).real, allocate)
        return masks

    def _real_lengths(self, places: Places) -> Indices:
        """Of the part of each box that lies in its sample."""
        return np.minimum(self.grid.extents_of(places.samples), self.box)

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        return self._values(name, self.grid.places(at), allocate)

    def _values(self, name: str, places: Places, allocate: Allocator) -> Array | list[Any]:
        if name == CORNER:
            return _copied(places.corners, allocate)
        if name in self._fills and ((real := self._real_lengths(places)) < self.box).any():
            return read_padded(self.cut[name], places, real, self.box, self._fills[name], allocate)
        if name in self.cut:
            return self.cut[name].read(places, self.box, allocate)
        return self.dataset.values(name, places.samples, allocate)

    def value_runs(self, name: str) -> SharedValues | None:
        if name == CORNER or name in self.cut:
            return None
        self.dataset.field_of(name)
        patches = np.diff(self.grid.patches_before(np.arange(len(self.dataset) + 1)))
        samples = np.flatnonzero(patches)
        return SharedValues(self.dataset.values(name, samples), patches[samples])

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        _check_plain(self.dataset)  # it may have been given a transform since
        return super()._inputs(at, rngs)

    def prefetch(self, at: Indices) -> None:
        if self.streams and self.dataset.sample_bytes() <= LIMITS.block_bytes:
            self.dataset.prefetch(np.unique(self.grid.places(at).samples))

    def segment_runs(self) -> tuple[Indices, Indices]:
        return self._runs_of_patches(*self.dataset.segment_runs())

    def stored_runs(self, run_rows: Callable[[Store], int]) -> tuple[Indices, Indices]:
        return self._runs_of_patches(*self.dataset.stored_runs(run_rows))

    def _runs_of_patches(self, lengths: Indices, labels: Indices) -> tuple[Indices, Indices]:
        """Labelled runs of samples, as the runs of their patches."""
        patches = np.diff(self.grid.patches_before(offsets_of(lengths)))
        return patches[patches > 0], labels[patches > 0]

    def identity(self) -> str:
        identity = f"{self.dataset.identity()} patches {digest(repr((sorted(self.cut), self.box, self.stride)))}"
        return identity + " covering" * self.cover + " padded" * bool(self._fills)

    def sample_bytes(self) -> int:
        rows = self.dataset.dataset if isinstance(self.dataset, Windows) else self.dataset
        total = len(self._fills) * math.prod(self.box)  # the masks
        for name, (dtype, shape) in self.fields.items():
            if name == CORNER or name in self.cut:
                total += dtype.itemsize * math.prod(length or 1 for length in shape)
            elif isinstance(self.dataset, Windows):
                total += rows.sample_bytes([name]) * len(self.dataset.offsets[name])
            else:
                total += rows.sample_bytes([name])
        return total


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
    if not dataset.is_plain:
        raise InvalidArgument(
            "Patches reads only the box, so the dataset's transform or __getitem__ would never see a whole sample. "
            "Give a plain dataset, and the function as Patches(..., transform=)."
        )


def _lengths(option: str, given: int | Sequence[int], repeat: int) -> tuple[int, ...]:
    """Positive integers. A single one stands for `repeat` of them."""
    try:
        lengths = tuple(map(operator.index, given if isinstance(given, Iterable) else [given] * repeat))
    except TypeError:
        lengths = ()
    if not lengths or min(lengths) < 1:
        raise InvalidArgument(f"{option} must be a positive integer, or one for each axis, not {given!r}.")
    return lengths


def _common_extents(fields: Iterable[CutField | CutWindowField]) -> Indices:
    """The lengths of the axes of the box in each sample. A corner means one place only if all fields agree on them."""
    first, *others = fields
    extents = first.extents()
    for other in others:
        extents, theirs = np.broadcast_arrays(extents, other.extents())
        differing = np.flatnonzero((extents != theirs).any(axis=1))
        if len(differing):
            sample = differing[0]
            by_extents: dict[bytes, list[str]] = {}
            for field in (first, *others):
                by_extents.setdefault(field.extents()[0].tobytes(), []).append(field.name)
            alike = max(by_extents.values(), key=len)
            raise InvalidArgument(
                f"{first.name!r} and {other.name!r} cannot be cut at one place: in sample {sample} their last axes are "
                f"{tuple(extents[sample].tolist())} and {tuple(theirs[sample].tolist())}. "
                f"Name the fields to cut, as in fields={alike}; the others come whole."
            )
    return extents


def _copied(values: Array, allocate: Allocator) -> Array:
    copy = allocate(values.shape, values.dtype)
    copy[...] = values
    return copy
