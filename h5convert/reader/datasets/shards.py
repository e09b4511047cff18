"""ShardDataset."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.moments import fill_value_warning
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.columns import Encoding
from h5convert.reader.batching.padding import Padded, PadValue, fill_value, put_column
from h5convert.reader.batching.samples import (
    Columns,
    Shape,
    Transform,
    batch_slices,
    default_rngs,
    sample_of,
    transformed,
)
from h5convert.reader.datasets.base import BatchDataset, require_one_value
from h5convert.reader.datasets.getters import new_rng
from h5convert.reader.datasets.splits import StableDraws, as_labels, has_episodes, split_rows, split_segments
from h5convert.reader.store.fields import Field, Fields
from h5convert.reader.store.joins import JoinedFields, On
from h5convert.reader.store.rows import IndexLike, Rows, in_blocks, mistaken_mask
from h5convert.reader.store.segments import Segments, rows_in_segments, segment_runs
from h5convert.reader.store.side_arrays import LazyArray
from h5convert.reader.store.statistics import Stats
from h5convert.reader.store.store import Store
from h5convert.reader.store.tables import Patterns


class ShardDataset(BatchDataset):
    """The samples of an output of `h5convert convert`, as dicts of numpy values.

    `path` is a folder or a URL. `fields` names those to read, and may add `_index`, `_segment`, `_row`, `_file`,
    `_path` and `_source_index`. `transform` is applied to each sample, and gets a numpy Generator if it has a parameter
    named `rng`. With `as_tuple`, samples and a DataLoader's batches are tuples in the order of `fields`.

    A bucket is read through a cache in the folder `cache`, of at most `cache_size`, and so is a folder if `cache` is
    given. `storage_options` configure the bucket's client. Without `decode_images`, an image is the bytes of its file.
    `sources` is the folder that the sources of a linked output have moved to.

    If the names of the sources tell of several splits, `split` must choose: "train", "val", "test", "other", a list of
    those, or "all".
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fields: str | Iterable[str] | None = None,
        transform: Transform | None = None,
        as_tuple: bool = False,
        cache: str | os.PathLike[str] | bool | None = None,
        cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        decode_images: bool = True,
        sources: str | os.PathLike[str] | None = None,
        split: str | Iterable[str] | None = None,
    ) -> None:
        self.store = Store(path, cache, cache_size, storage_options, sources)
        self.transform = transform
        self.as_tuple = as_tuple
        manifest = self.store.manifest
        self._output = Fields(self.store, decode_images)
        self._names = self._output.known(manifest.fields if fields is None else fields)
        self._stored_shapes: dict[str, Shape | None] = {name: self._output.stored_shape(name) for name in self._names}
        self._rows: Rows = Rows.of_runs([0], [manifest.samples])
        self._is_view = False
        self.is_split_by_row = False
        self._stable_splits = 0  # that this view has come through
        self._own_stats: dict[str, Stats] = {}
        self.segments = Segments(self._output.tables, None)

        columns = [manifest.fields[name] for name in self._names if name in manifest.fields]
        self.store.check([*columns, *manifest.tables.values()])
        if (is_chosen := self._output.tables.in_splits(split)) is not None:
            (rows,) = rows_in_segments(self._output.tables, self._rows, [is_chosen])
            self._narrow(rows)

    def __len__(self) -> int:
        return self._rows.total

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.store.path!r}: {len(self):,} samples of {self._names}>"

    def _sample_at(self, position: int) -> Any:
        row = int(self._rows.lookup(position)) if self._is_view else position
        sample = sample_of([self._output.value(name, row) for name in self._names], self._stored_shapes, self.as_tuple)
        if self.transform is None:
            return sample
        (result,) = transformed([sample], [position], self.transform, self._origin(), default_rngs(1, new_rng))
        return result

    # What the output says about itself

    @property
    def fields(self) -> dict[str, Field]:
        """The `dtype` and `shape` of each field of a sample, with `None` for an axis that varies."""
        return {name: self._output.field(name) for name in self._names}

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes at the top of the sources, as far as all agree."""
        return self.store.manifest.attrs

    @property
    def field_attrs(self) -> dict[str, dict[str, Any]]:
        """The attributes of each field's dataset, as far as all segments agree."""
        return {name: column.attrs for name, column in self.store.manifest.fields.items()}

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        """The names of the values of each field that was an enum or a categorical."""
        return {name: column.enum for name, column in self.store.manifest.fields.items() if column.enum}

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """The side arrays that are the same for all segments."""
        return {
            name: LazyArray(self.store, array.columns[0], 0, tuple(array.shape))
            for name, array in self.store.manifest.arrays.items()
            if array.shape is not None
        }

    @property
    def splits(self) -> dict[str, int]:
        """The number of samples in each split of the whole output. It is empty if the output records none."""
        return dict(self.store.manifest.splits)

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics of each field that `--stats` named. A view computes those of its own samples, once."""
        manifest = self.store.manifest
        if not self._is_view:
            return {name: self._output.stats(name) for name in manifest.stats}
        for name in manifest.stats.keys() - self._own_stats.keys():
            self._own_stats[name] = self._output.compute_stats(name, self._output.stats_axis(name), self._rows, None)
        return {name: copy.deepcopy(self._own_stats[name]) for name in manifest.stats}

    # Whole fields. These take any field of the output, also one that is not in `fields`.

    def column(self, name: str) -> Array | list[Any]:
        """One whole field."""
        self.known(name)
        column = self._output.column(name)
        if column and column.per == "sample" and column.encoding.dense and not self._is_view:
            return self.store.reader(column).read(0, column.rows)
        return self.values(name, np.arange(len(self)))

    def lengths(self, name: str) -> Indices:
        """For each sample, the length of a field's first axis that varies; or of its first axis, if none does.

        A text has the length of its UTF-8. The values are not read.
        """
        dtype, shape = self.field_of(name)
        column = self._output.column(name)
        if column is None and shape:
            return super().lengths(name)
        if column is None or not (shape or dtype.kind in "US"):
            raise InvalidArgument(
                f"{self.store.path}: {name!r} is a single value for each sample, so it has no length."
            )
        reader = self.store.reader(column)
        lengths = np.empty(len(self), np.int64)
        for at in in_blocks(len(self)):
            lengths[at] = reader.lengths(self._output.column_rows(column, self._rows.lookup(at)))
        return lengths

    def compute_stats(self, name: str, axis: int | None = None, quantiles: ArrayLike | None = None) -> Stats:
        self.known(name)
        column = self._output.column(name)
        stats = self._output.compute_stats(name, axis, self._rows, quantiles)
        if column and (message := fill_value_warning(name, column.attrs, stats)):
            warnings.warn(message, H5ConvertWarning, stacklevel=2)
        return stats

    # Views

    def select(self, rows: IndexLike | None = None, file: Patterns | None = None, path: Patterns | None = None) -> Self:
        """A view of these rows, as far as their segments match `file` and `path`.

        `rows` is a slice, indices or a mask. `file` and `path` are each a glob, or a list of globs and names.
        """
        if rows is not None and (message := mistaken_mask(rows, len(self))):
            raise InvalidArgument(f"select: {message}")
        view = self if rows is None else self._view(self._rows.take(rows))
        if file is None and path is None:
            return view
        tables = self._output.tables
        wanted = np.ones(len(self.segments), bool)
        if file is not None:
            wanted &= tables.matching("sources", file)
        if path is not None:
            wanted &= tables.matching("roots", path)
        (kept,) = rows_in_segments(tables, view._rows, [wanted])
        return self._view(kept)

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        by: str | None = None,
        stable: bool | None = None,
        stratify: str | None = None,
    ) -> list[Self]:
        """Disjoint random views, one for each of these fractions or counts.

        Args:
            fractions: Shares that add up to 1, such as `[0.9, 0.1]`; or counts that add up to the whole.
            seed: Another seed gives other members.
            by: "row" divides the samples, and "segment" keeps each file or episode in one part. It must be given
                where a file holds several episodes or groups.
            stable: A split by fractions is stable: no sample moves when files are added or removed, and so the
                fractions hold only on average. With `False`, and for counts, the sizes are exact, and an update of
                the output deals the parts anew.
            stratify: A field, each of whose values is divided as the whole is.
        """
        tables = self._output.tables
        if by is None and has_episodes(tables, self._rows):
            raise InvalidArgument(
                f"{self.store.path}: its files hold several episodes or groups each, and a split by row would put "
                'frames of one episode on both sides. Give by="segment" to keep each whole, or else by="row".'
            )
        if by not in (None, "row", "segment"):
            raise InvalidArgument(f'by must be "row" or "segment", not {by!r}.')
        labels = None
        if stratify is not None:
            if not isinstance(stratify, str):
                raise InvalidArgument("stratify is the name of a field. Make your values one with ds.join.")
            require_one_value(self, stratify, "stratify")
            labels = as_labels(stratify, self.column(stratify))
        if stable is None:
            stable = math.isclose(sum(fractions), 1)
        draws = StableDraws(tables, fractions, seed, self._stable_splits) if stable else None
        split = split_segments if by == "segment" else split_rows
        views = [self._view(part) for part in split(tables, self._rows, fractions, seed, draws, labels)]
        for number, (view, fraction) in enumerate(zip(views, fractions, strict=True)):
            if fraction and len(self) and not len(view):
                remedy = (
                    "Give counts or stable=False for exact sizes, or try another seed"
                    if stable
                    else "Ask for fewer parts"
                )
                raise InvalidArgument(
                    f"{self.store.path}: part {number} of this split would be empty: there are too few {by or 'row'}s "
                    f"for a share of {fraction}. {remedy}."
                )
            view.is_split_by_row |= by != "segment"
            view._stable_splits += stable
        return views

    def join(self, table: Any, on: On, missing: str = "error") -> Self:
        """A view with a field for each further column of a table: a DataFrame, or a dict of columns.

        `on` names the fields whose values pick a sample's row, or maps each to its column. On `_file` a key may be the
        path, the name, or the name without its suffix, and on `_path` the path or its last part. A sample with no row
        is refused, or with `missing="drop"` left out. One with two rows is refused.
        """
        if missing not in ("error", "drop"):
            raise InvalidArgument(f'missing must be "error" or "drop", not {missing!r}.')
        output = JoinedFields(self._output, self._rows, table, on)
        rows = output.match(self._rows, may_drop=missing == "drop")
        view = copy.copy(self) if rows is self._rows else self._view(rows)
        view._output = output
        view._names = [*self._names, *output.columns]
        view._stored_shapes = {name: output.stored_shape(name) for name in view._names}
        return view

    def _view(self, rows: Rows) -> Self:
        view = copy.copy(self)
        view._narrow(rows)
        return view

    def _narrow(self, rows: Rows) -> None:
        self._rows = rows
        self._is_view = True
        self._own_stats = {}
        self.segments = Segments(self._output.tables, rows)

    # For loaders, and for the datasets that are built on this one

    @property
    def stores(self) -> tuple[Store, ...]:
        return (self.store,)

    @property
    def is_shuffled(self) -> bool:
        """Whether the output was written with `--shuffle`."""
        return self._output.tables.is_shuffled

    def known(self, fields: str | Iterable[str]) -> list[str]:
        """These names, if each is a field of the output."""
        return self._output.known(fields)

    def field_of(self, name: str) -> Field:
        self.known(name)
        return self._output.field(name)

    def encoding_of(self, name: str) -> Encoding | None:
        """None for a field that is not stored: a position, such as `_row`, or one that was joined."""
        column = self._output.column(name)
        return column.encoding if column else None

    def shapes(self, name: str, at: Indices) -> Indices:
        """A row with the shape of each of these samples' values in a stored field. Those are not read."""
        column = self._output.column(name)
        assert column
        return self.store.reader(column).shapes(self._output.column_rows(column, self._rows.lookup(at)))

    def boxes(
        self, name: str, at: Indices, corners: Indices, box: Sequence[int], allocate: Allocator
    ) -> Array | list[Any]:
        """A box from the last axes of each of these samples' values in a stored field."""
        return self._output.boxes(name, self._rows.lookup(at), corners, box, allocate)

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        return self._output.values(name, self._rows.lookup(at), allocate)

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        rows = self._rows.lookup(at) if self._is_view else at
        with self._output.store.one_read():
            return {name: self._output.values(name, rows, allocate) for name in self._names}

    def gather_padded(self, at: Indices, batch_size: int, value: PadValue, allocate: Allocator) -> list[Padded]:
        rows = self._rows.lookup(at)
        parts = batch_slices(len(at), batch_size)
        batches = [Padded({}, {}) for _ in parts]
        for name in self._names:
            column = self._output.column(name)
            if column and column.encoding.ragged:
                fill = fill_value(value, name, np.dtype(column.encoding.dtype))
                padded = self._output.padded(name, rows, batch_size, fill, allocate)
                for batch, (array, shapes) in zip(batches, padded, strict=True):
                    batch.columns[name], batch.shapes[name] = array, shapes
                continue
            values = self._output.values(name, rows, allocate)
            for batch, part in zip(batches, parts, strict=True):
                put_column(batch, name, values[part], value, allocate)
        return batches

    def prefetch(self, at: Indices, names: Iterable[str] | None = None) -> None:
        if self.streams:
            rows = self._rows.lookup(at)
            for name in names or self._names:
                self._output.prefetch(name, rows)

    def segment_runs(self) -> tuple[Indices, Indices]:
        return segment_runs(self._output.tables, self._rows)

    def consecutive_runs(self) -> Indices:
        """The lengths of the runs of samples that follow one another in the output."""
        return self._rows.runs(np.array([0, self.store.manifest.samples])).lengths

    def stored_runs(self, run_rows: Callable[[Store], int]) -> tuple[Indices, Indices]:
        step = run_rows(self.store)
        runs = self._rows.runs(np.arange(0, self.store.manifest.samples + step, step))
        return runs.lengths, runs.segments

    def identity(self) -> str:
        return f"{self.store.manifest.id} {self._rows.identity()}"

    def sample_bytes(self, names: Iterable[str] | None = None) -> int:
        return sum(map(self._output.row_bytes, names or self._names))
