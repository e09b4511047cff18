"""Where the patches of a dataset lie, which fields they cut, and reading their boxes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.common.words import shell_command
from h5convert.errors import InvalidArgument
from h5convert.format.codecs import UNCOMPRESSED
from h5convert.model.syntax import escape
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.reader.datasets.windows import WindowRows, Windows
from h5convert.reader.store.rows import in_blocks

_COSTLY_FACTOR = 2  # to decode this many times the bytes of a box deserves a warning


class Places(NamedTuple):
    """For each of some patches: the sample that it is cut from, and its first index on each axis of the box."""

    samples: Indices
    corners: Indices


class PatchGrid:
    """Patches are numbered sample by sample, and within a sample by their corners in C order."""

    def __init__(
        self, samples: int, extents: Indices, box: tuple[int, ...], stride: tuple[int, ...], cover: bool, pads: bool
    ) -> None:
        """`extents` has a row with the lengths of the axes of the box: one for each sample, or one for all."""
        self._extents = extents
        self._box = np.array(box)
        self._stride = np.array(stride)
        self._cover = cover
        self._room = np.maximum(extents - box, 0)  # the last corner that is possible
        steps = -(-self._room // stride) if cover else self._room // stride
        self._counts = np.where(extents >= (1 if pads else self._box), steps + 1, 0)  # of the corners on each axis
        self._is_uniform = len(extents) == 1
        patches = self._counts.prod(axis=1, dtype=np.float64)
        if patches.sum() * (samples if self._is_uniform else 1) >= 2**63:
            raise InvalidArgument(f"a box of {box} has too many positions to number. Give a larger stride.")
        self._starts = offsets_of(self._counts.prod(axis=1))
        self.total = int(self.patches_before(np.array(samples)))
        self.samples_without = int(np.count_nonzero(patches == 0)) * (samples if self._is_uniform else 1)

    def extents_of(self, samples: Indices) -> Indices:
        return self._of(self._extents, samples)

    def _of(self, table: Indices, samples: Indices) -> Indices:
        return np.broadcast_to(table, (len(samples), table.shape[1])) if self._is_uniform else table[samples]

    def covered_share(self) -> float:
        """The share of the values that lie in some patch, among the samples that have one."""
        used = self._counts.all(axis=1)
        extents = self._extents[used]
        steps, rest = np.divmod(self._room[used], self._stride)
        covered = np.minimum(extents, self._box) + steps * np.minimum(self._stride, self._box)
        if self._cover:
            covered += np.minimum(rest, self._box)
        whole = extents.prod(axis=1, dtype=np.float64).sum()
        return float(covered.prod(axis=1, dtype=np.float64).sum() / whole) if whole else 1.0

    def patches_before(self, samples: Indices) -> Indices:
        """The number of the first patch of each of these samples."""
        if self._is_uniform:
            return samples * math.prod(self._counts[0].tolist())
        return self._starts[samples]

    def places(self, at: Indices) -> Places:
        if self._is_uniform:
            samples = at // max(1, self._starts.item(1))
            counts = self._counts
        else:
            samples = self._starts.searchsorted(at, "right") - 1
            counts = self._counts[samples]
        corners = _unravelled(at - self.patches_before(samples), counts) * self._stride
        return Places(samples, np.minimum(corners, self._of(self._room, samples)) if self._cover else corners)

    def patches_around(self, samples: Indices, places: Indices) -> Indices:
        """The numbers of the patches whose centres lie nearest to these places, in C order, of these samples."""
        voxels = _unravelled(places, self.extents_of(samples))
        counts = self._of(self._counts, samples)
        steps = np.clip((voxels - self._box // 2 + self._stride // 2) // self._stride, 0, counts - 1)
        numbers = np.zeros(len(samples), np.int64)
        for axis in range(len(self._stride)):
            numbers = numbers * counts[:, axis] + steps[:, axis]
        return self.patches_before(samples) + numbers


def _unravelled(numbers: Indices, shapes: Indices) -> Indices:
    """As `np.unravel_index`, but `shapes` may have a row for each number."""
    indices = np.empty((len(numbers), shapes.shape[1]), np.int64)
    for axis in reversed(range(shapes.shape[1])):
        numbers, indices[:, axis] = np.divmod(numbers, shapes[:, axis])
    return indices


class CutField:
    """A field of a ShardDataset, and the box that is cut from the last axes of its samples."""

    def __init__(self, dataset: ShardDataset, name: str, box: tuple[int, ...]) -> None:
        self.name = name
        self._dataset = dataset
        self._box = box

    def extents(self) -> Indices:
        """The lengths of the axes of the box: a row for each sample, or one for all."""
        shape = self._dataset.field_of(self.name).shape
        first_axis = len(shape) - len(self._box)
        if None not in shape[first_axis:]:
            return np.array([shape[first_axis:]], np.int64)
        extents = np.empty((len(self._dataset), len(self._box)), np.int64)
        for at in in_blocks(len(self._dataset)):
            extents[at] = self._dataset.shapes(self.name, at)[:, first_axis:]
        return extents

    def read(self, places: Places, box: tuple[int, ...], allocate: Allocator) -> Array | list[Any]:
        """A box of any size that fits."""
        if not box:
            return self._dataset.values(self.name, places.samples, allocate)
        return self._dataset.boxes(self.name, places.samples, places.corners, box, allocate)

    def cost_warning(self) -> str | None:
        """What to tell the user, if far more than the box has to be decoded."""
        encoding = self._dataset.encoding_of(self.name)
        if not encoding or not self._box or encoding.tile or encoding.image or encoding.codec in (None, UNCOMPRESSED):
            return None
        if encoding.sparse or not len(self._dataset) or (encoding.ragged and len(self._box) == 1):
            return None
        # A chunk of a dense field holds whole samples. One of a ragged field holds whole lines, or even planes.
        extents = np.median(self.extents(), axis=0)
        axes = slice(None) if encoding.dense else slice(-1, None)
        factor = math.prod(extents[axes]) / math.prod(self._box[axes])
        if factor < _COSTLY_FACTOR:
            return None
        tile = ",".join(str(max(1, length // 2)) for length in self._box)
        option = shell_command(["--chunk-shape", f"{escape(self.name)}={tile}"])
        return (
            f"{self._dataset.store.path}: {self.name!r} is compressed in chunks of whole "
            f"{'samples' if encoding.dense else 'lines'}, so each patch decodes {factor:,.0f} times its size or more. "
            f"To read little more than the box, convert with {option}, or with --format npy."
        )


class CutWindowField:
    """A field of Windows. The box is cut from each row; if it has one axis more than a row, that is the window's."""

    def __init__(self, windows: Windows, name: str, box: tuple[int, ...]) -> None:
        self.name = name
        self._windows = windows
        self._cuts_window = len(box) == len(windows.field_of(name).shape)
        self._row_field = CutField(windows.dataset, name, box[1:] if self._cuts_window else box)

    def extents(self) -> Indices:
        extents = self._row_field.extents()
        if len(extents) != 1:
            extents = self._window_extents(extents)
        if self._cuts_window:
            return np.insert(extents, 0, len(self._windows.offsets[self.name]), axis=1)
        return extents

    def _window_extents(self, row_extents: Indices) -> Indices:
        extents = np.empty((len(self._windows), row_extents.shape[1]), np.int64)
        for at in in_blocks(len(self._windows)):
            first, *others = self._windows.rows_of(self.name, at).positions.T
            extents[at] = row_extents[first]
            if any((row_extents[other] != extents[at]).any() for other in others):
                raise InvalidArgument(
                    f"the rows of {self.name!r} differ in shape within a window, so one box does not fit them all. "
                    "Leave it out of `fields`."
                )
        return extents

    def rows(self, places: Places, box: tuple[int, ...]) -> WindowRows:
        """The rows of the dataset that each patch is cut from. Beyond its window, that is the last again."""
        rows = self._windows.rows_of(self.name, places.samples)
        if not self._cuts_window:
            return rows
        wanted = np.minimum(places.corners[:, :1] + np.arange(box[0]), rows.real.shape[1] - 1)
        return WindowRows(np.take_along_axis(rows.positions, wanted, 1), np.take_along_axis(rows.real, wanted, 1))

    def read(self, places: Places, box: tuple[int, ...], allocate: Allocator) -> Array | list[Any]:
        rows = self.rows(places, box)
        of_a_row = slice(1 if self._cuts_window else 0, None)
        corners = places.corners[:, of_a_row].repeat(rows.real.shape[1], 0)
        boxes = self._row_field.read(Places(rows.positions.reshape(-1), corners), box[of_a_row], allocate)
        return self._windows.folded(boxes, rows)

    def with_real_rows(self, mask: Array, places: Places) -> Array:
        """A mask of the box for each patch, that is also false in the rows that pad its window."""
        real = self.rows(places, mask.shape[1:]).real
        mask = mask if self._cuts_window else mask[:, None]
        return np.logical_and(mask, real.reshape(*real.shape, *[1] * (mask.ndim - 2)))

    def cost_warning(self) -> str | None:
        return self._row_field.cost_warning()


def fields_to_cut(dataset: ShardDataset | Windows, names: str | Iterable[str] | None, rank: int) -> list[str]:
    """The names given, once it is clear that each can be cut; or else every field that has `rank` axes or more."""
    rows = dataset.dataset if isinstance(dataset, Windows) else dataset
    shapes = {name: field.shape for name, field in dataset.fields.items()}
    able = [name for name, shape in shapes.items() if len(shape) >= rank and _is_one_array(rows, name)]
    if names is None:
        # Beside a field whose rows have enough axes, a window of vectors is no image.
        chosen = [name for name in able if len(rows.field_of(name).shape) >= rank] or able
        if not chosen:
            raise InvalidArgument(f"no field is an array of {rank} axes or more, as the box needs. They are {shapes}.")
        return chosen

    chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not chosen:
        raise InvalidArgument("name at least one field to cut, or give fields=None.")
    for name in chosen:
        shape = dataset.field_of(name).shape
        if name not in able:
            raise InvalidArgument(
                f"{name!r}, of shape {shape}, is not an array of numbers with {rank} axes or more, as the box needs. "
                "Leave it out of `fields`, and it comes whole."
            )
    return chosen


def _is_one_array(dataset: ShardDataset, name: str) -> bool:
    encoding = dataset.encoding_of(name)
    if encoding is None:  # no box can be read of it, but its windows can be cut
        dtype, shape = dataset.field_of(name)
        return not shape and dtype.kind != "U"
    return encoding.uniform or encoding.ragged or encoding.sparse
