"""ShardDataset: the rows of an output, and views of some of them."""

import copy
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from h5convert.common.memory import Indices
from h5convert.common.statistics import fill_value_warning
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.encoding import Field
from h5convert.format.kinds.base import Values
from h5convert.format.manifest import Manifest
from h5convert.format.sparse import SparseRows
from h5convert.format.statistics import Stats
from h5convert.model.syntax import parse_stats
from h5convert.reader import joins
from h5convert.reader.csr import scipy_sparse
from h5convert.reader.dataset import BatchDataset
from h5convert.reader.datasets.splits import (
    StableDraws,
    as_labels,
    has_episodes,
    split_groups,
    split_rows,
    split_segments,
)
from h5convert.reader.fields import OutputFields, StoredField
from h5convert.reader.groups import SEGMENT, GroupNumbers
from h5convert.reader.joins import On
from h5convert.reader.rows import IndexLike, Rows, mistaken_mask
from h5convert.reader.samples import SampleTransform
from h5convert.reader.segments import Patterns, Segments, SegmentTables, rows_in_segments
from h5convert.reader.side_arrays import LazyArray
from h5convert.reader.store import Store
from h5convert.reader.views import LabelledRuns, Picks, RunsOf, View


class RowsView(View):
    """Some rows of an output, each of which is a sample."""

    def __init__(self, output: OutputFields, names: Iterable[str], rows: Rows, is_whole: bool = False) -> None:
        super().__init__(rows.total, names, [output.store])
        self.output = output
        self.tables = output.tables
        self.rows = rows
        self.is_whole = is_whole  # whether it has all rows, in their order
        self.is_split_by_row = False
        self.stable_splits = 0  # how many it has come through

    def narrowed(self, rows: Rows) -> "RowsView":
        """Return a view of these stored rows."""
        view = copy.copy(self)
        view.rows, view.size, view.is_whole = rows, rows.total, False
        return view

    def field(self, name: str) -> Field:
        return self.output[name].field

    def locate(self, names: Iterable[str], at: Indices) -> dict[str, Picks]:
        rows = at if self.is_whole else self.rows.lookup(at)
        return {name: Picks(self.output[name], rows) for name in names}

    def field_bytes(self, name: str) -> int:
        return self.output[name].row_bytes

    def runs(self, runs_of: RunsOf) -> LabelledRuns:
        return runs_of(self.tables, self.rows)

    def group_runs(self, groups: GroupNumbers) -> LabelledRuns:
        return groups.runs(self.output, self.rows)

    def identity(self) -> str:
        return f"{self.output.store.manifest.id} {self.rows.identity()}"

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        return {name: column.enum for name, column in self.output.store.manifest.fields.items() if column.enum}

    def require_dense(self, names: Iterable[str], user: str) -> None:
        """Refuse fields that come as CSR, which has no room for the further axis of a window or a patch."""
        for name in names:
            if self.output[name].is_csr:
                raise InvalidArgument(
                    f"{self.output.store.path}: {user} cannot give {name!r} as a sparse matrix. "
                    "Open the dataset without sparse=True, or leave that field out."
                )

    def attrs_of(self, name: str) -> dict[str, Any]:
        """Return the attributes of a field's dataset."""
        column = self.output.store.manifest.fields.get(name)
        return column.attrs if column else {}

    def values(self, name: str, at: Indices | None = None) -> Values:
        reader = self.output[name]
        if at is None and self.is_whole and isinstance(reader, StoredField) and reader.column.per == "sample":
            return reader.read_all()
        return super().values(name, at)

    def value_blocks(self, name: str, axis: int | None) -> Iterator[Values | SparseRows]:
        reader = self.output[name]
        for at in self._blocks(reader.column.row_bytes() if isinstance(reader, StoredField) else reader.row_bytes):
            yield from reader.value_blocks(self.rows.lookup(at), axis)


class ShardDataset(BatchDataset):
    """The samples of an output of `h5convert convert`. Each is a dict of numpy values, which you may write to.

    `len(ds)` and `ds[i]` work as for any dataset of torch. It pickles as little more than its path, and works
    under fork, spawn and forkserver. `transform` and `as_tuple` are attributes, which you may set on a view.
    `Windows`, `Patches` and `Concat` have its `take`, `column`, `lengths`, `compute_stats`, `fields` and `enums` too.

    Args:
        path: The folder or the URL of the output.
        fields: The names of the fields to read; by default all. They may include `_index`, `_segment`, `_row`,
            `_file`, `_path` and `_source_index`, which say where a sample comes from.
        transform: A function that gets each sample and returns one. If it has a parameter named `rng`, it also gets a
            numpy Generator.
        as_tuple: Give samples and batches as tuples, in the order of `fields`.
        cache: The folder through which a bucket is read; by default the user's cache folder. Given a folder, a local
            output is read through it too. With False, nothing is cached.
        cache_size: The most that the cache may hold, such as "50GB". The default is half of the room on its disk.
        storage_options: Settings for the bucket's client, with the names that obstore gives them.
        decode_images: With False, an image field gives the bytes of its files in place of pixels.
        sources: The folder that the HDF5 files of a linked output have moved to.
        split: "train", "val", "test", "dev", "other", a list of those, or "all". It must be given if the output
            records splits, which it does if the names of its sources tell of several.
        sparse: Give each sparse field as a `scipy.sparse.csr_array`, and in a batch of tensors as a sparse CSR tensor.
            One sample is a matrix of one row. By default, sparse fields come dense.

    Example:
        ds = ShardDataset("shards", fields=["image", "label"])
        loader = torch.utils.data.DataLoader(ds, batch_size=128, shuffle=True, num_workers=2)
    """

    _view: RowsView

    def __init__(
        self,
        path: str | os.PathLike[str],
        fields: str | Iterable[str] | None = None,
        transform: SampleTransform | None = None,
        as_tuple: bool = False,
        cache: str | os.PathLike[str] | bool | None = None,
        cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        decode_images: bool = True,
        sources: str | os.PathLike[str] | None = None,
        split: str | Iterable[str] | None = None,
        sparse: bool = False,
    ) -> None:
        if sparse:
            scipy_sparse()
        store = Store(path, cache, cache_size, storage_options, sources)
        manifest = store.manifest
        output = OutputFields(SegmentTables(store), decode_images, sparse)
        names = output.checked(manifest.fields if fields is None else fields)
        columns = [manifest.fields[name] for name in names if name in manifest.fields]
        store.check([*columns, *manifest.tables.values()])
        store.load_kernel_for(columns)
        view = RowsView(output, names, Rows.of_runs([0], [manifest.samples]), is_whole=True)
        if (is_chosen := view.tables.in_splits(split)) is not None:
            view = view.narrowed(*rows_in_segments(view.tables, view.rows, [is_chosen]))
        super().__init__(view, transform, as_tuple)
        self._store = store
        self._use(view)

    def _use(self, view: RowsView) -> None:
        self._view = view
        self._own_stats: dict[str, Stats] = {}
        self._segments = Segments(view.tables, None if view.is_whole else view.rows)

    def _with(self, view: RowsView) -> Self:
        """Return a copy of this dataset, of the same class, that has another view."""
        dataset = copy.copy(self)
        dataset._use(view)
        return dataset

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._store.path!r}: {len(self):,} samples of {self._view.names}>"

    # What the output says about itself

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes at the top of the files and of the groups above all roots, as far as all files agree."""
        return self._store.manifest.attrs

    @property
    def field_attrs(self) -> dict[str, dict[str, Any]]:
        """For each field, the attributes of its HDF5 dataset, as far as all segments agree on them."""
        return {name: column.attrs for name, column in self._store.manifest.fields.items()}

    @property
    def arrays(self) -> dict[str, LazyArray]:
        """The side arrays that are the same for all segments, such as the names of classes.

        Index one to read it, as in `ds.arrays["class_names"][:]`. Those that differ between files or groups are in
        `ds.segments[k].arrays`.
        """
        return {
            name: LazyArray(self._store, array.columns[0], 0, tuple(array.shape))
            for name, array in self._store.manifest.arrays.items()
            if array.shape is not None
        }

    @property
    def segments(self) -> Segments:
        """A sequence of the files, groups or episodes that the samples come from, as in `ds.segments[0].file`.

        Each has `file`, `path`, `attrs`, `attrs_of(path)`, the side `arrays` that differ between segments, and the
        `start` and `stop` of its samples. A view has all segments of the output, and those that it leaves out are
        empty. In an output that was converted with `--shuffle`, segments have no `start` and `stop`.
        """
        return self._segments

    @property
    def splits(self) -> dict[str, int]:
        """The number of samples in each split of the whole output. It is empty if the output records none."""
        return dict(self._store.manifest.splits)

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics of each field that `--stats` named. A view computes those of its own samples, once.

        For the whole output, a value that all samples of a segment share counts once.
        """
        manifest = self._store.manifest
        if self._view.is_whole:  # JSON has no NaN or infinity, so those are stored as text
            return {
                name: {key: np.array(value, int if "count" in key else float).tolist() for key, value in stored.items()}
                for name, stored in manifest.stats.items()
            }
        axes = stats_axes(manifest)
        for name in manifest.stats.keys() - self._own_stats.keys():
            self._own_stats[name] = super().compute_stats(name, axes[name])
        return {name: copy.deepcopy(self._own_stats[name]) for name in manifest.stats}

    def compute_stats(self, name: str, axis: int | None = None, quantiles: ArrayLike | None = None) -> Stats:
        stats = super().compute_stats(name, axis, quantiles)
        if message := fill_value_warning(name, self._view.attrs_of(name), stats):
            warnings.warn(message, H5ConvertWarning, stacklevel=2)
        return stats

    # Views

    def select(self, rows: IndexLike | None = None, file: Patterns | None = None, path: Patterns | None = None) -> Self:
        """Return a view of some samples. Nothing is copied. With several arguments, a sample must meet them all.

        Args:
            rows: A slice, a list of positions, or a boolean mask. A 0 or 1 for each sample is refused.
            file: The name of a source file or a glob, or a list of those. Each must match some file.
            path: The same for the paths of the groups that `--root` matched.

        Example:
            `ds.select(rows=ds.column("label") < 5, file="2024-*.h5")`
        """
        view = self._view
        if rows is not None:
            if message := mistaken_mask(rows, len(self)):
                raise InvalidArgument(f"select: {message}")
            view = view.narrowed(view.rows.take(rows))
        if file is not None or path is not None:
            is_wanted = np.ones(len(self.segments), bool)
            if file is not None:
                is_wanted &= view.tables.matching("sources", file)
            if path is not None:
                is_wanted &= view.tables.matching("roots", path)
            view = view.narrowed(*rows_in_segments(view.tables, view.rows, [is_wanted]))
        return self._with(view)

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        by: str | None = None,
        stable: bool | None = None,
        stratify: str | None = None,
    ) -> list[Self]:
        """Divide the samples at random, and return a view for each part.

        Args:
            fractions: Shares that add up to 1, such as `[0.9, 0.1]`; or counts that add up to the whole.
            seed: Another seed gives other members.
            by: "row" divides the samples, and "segment" keeps each file or episode in one part. The name of a field,
                such as "patient" or "_file", keeps all samples with one value of it in one part; shares and counts
                are then of those groups. It must be given where a file holds several episodes or HDF5 groups.
            stable: A split by fractions is stable: no sample moves when files are added or removed, and so the
                fractions hold only on average. With `False`, and for counts, the sizes are exact, but adding files
                may move samples between the parts.
            stratify: A field, each of whose values is divided as the whole is. Groups are divided by the set of
                values that each has.

        Example:
            `train, val = ds.split([0.9, 0.1], by="patient")`
        """
        whole, tables = self._view, self._view.tables
        if by is None and has_episodes(tables, whole.rows):
            raise InvalidArgument(
                f"{self._store.path}: its files hold several episodes or groups each, and a split by row would put "
                'frames of one episode on both sides. Give by="segment" to keep each whole, by=FIELD, or else by="row".'
            )
        if by is not None and not isinstance(by, str):
            raise InvalidArgument("by takes no list. Add your values as a field with ds.join, and give its name.")
        unit = "segment" if by == SEGMENT else by or "row"
        if unit not in ("row", "segment"):
            try:
                whole.output[unit]
            except InvalidArgument as error:
                raise InvalidArgument(f'{error} Set by= to "row" or "segment", or to a field.') from None
        labels = None
        if stratify is not None:
            if not isinstance(stratify, str):
                raise InvalidArgument("stratify is the name of a field. Make your values one with ds.join.")
            whole.require_one_value(stratify, "stratify")
            labels = as_labels(stratify, self.column(stratify))
        if stable is None:
            stable = math.isclose(sum(fractions), 1)
        draws = StableDraws(tables, fractions, seed, whole.stable_splits) if stable else None
        if unit in ("row", "segment"):
            split = split_rows if unit == "row" else split_segments
            parts = split(tables, whole.rows, fractions, seed, draws, labels)
        else:
            parts = split_groups(whole.output, unit, whole.rows, fractions, seed, draws, labels)
        views = [whole.narrowed(part) for part in parts]
        units = f"{unit}s" if unit in ("row", "segment") else f"values of {unit!r}"
        for number, (view, fraction) in enumerate(zip(views, fractions, strict=True)):
            if fraction and len(self) and not view.size:
                remedy = (
                    "Give counts or stable=False for exact sizes, or try another seed"
                    if stable
                    else "Ask for fewer parts"
                )
                raise InvalidArgument(
                    f"{self._store.path}: part {number} of this split would be empty: there are too few {units} "
                    f"for a share of {fraction}. {remedy}."
                )
            view.is_split_by_row |= unit == "row"
            view.stable_splits += stable
        return [self._with(view) for view in views]

    def join(self, table: Any, on: On, missing: str = "error") -> Self:
        """Return a view that has a further field for each column of a table, such as labels from a CSV file.

        Args:
            table: A DataFrame, or a dict of columns.
            on: The fields whose values pick a sample's row of the table; or a dict from each to its column. On `_file`
                a key may be the path, the name, or the name without its suffix. On `_path` it is the path or its last
                part. A sample that has two rows is refused.
            missing: "error" refuses a sample that has no row, and "drop" leaves it out.

        Example:
            `ds.join(pandas.read_csv("labels.csv"), on={"_file": "name"})`
        """
        if missing not in ("error", "drop"):
            raise InvalidArgument(f'missing must be "error" or "drop", not {missing!r}.')
        new_fields, rows = joins.joined(self._view.output, self._view.rows, table, on, may_drop=missing == "drop")
        view = copy.copy(self._view) if rows is self._view.rows else self._view.narrowed(rows)
        view.output = view.output.with_joined(new_fields)
        view.names = [*view.names, *new_fields]
        return self._with(view)


def stats_axes(manifest: Manifest) -> dict[str, int | None]:
    """Return the axis that `--stats` named for each field of an output, counted from 0."""
    asked = ((text, None) if text in manifest.fields else parse_stats(text) for text in manifest.options["stats"])
    return {name: None if axis is None else axis % len(manifest.fields[name].encoding.shape) for name, axis in asked}
