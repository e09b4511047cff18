"""Windows: sequences of consecutive rows."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Allocator, Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.common.words import count
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.reader.batching.samples import Columns, Key, Rngs, Transform, is_ragged, rngs_at, samples_of, takes_rng
from h5convert.reader.datasets.base import BatchDataset
from h5convert.reader.datasets.gaps import Spacing, rows_after_gaps, rows_after_usual_gaps
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.reader.store.fields import Field
from h5convert.reader.store.rows import Bitmap, IndexLike, Rows, in_blocks, mistaken_mask, positions, run_of
from h5convert.reader.store.store import Store

MASK = "_mask"
_NOTABLE_SHARE = 0.1  # of the rows, or of a mask's anchors, that may be left at the ends of segments without a word
_SCATTERED_SHARE = 0.9  # with more of its rows alone than this, a view is not made of runs
_COSTLY_FACTOR = 2  # to read this many times the bytes of a window deserves a warning
Offsets = int | Iterable[int]  # a length stands for its range


class WindowRows(NamedTuple):
    """The rows of one field in several windows. Both have the shape (windows, offsets)."""

    positions: Indices  # in the dataset; the nearest real one where a row is padding
    real: Array


class Windows(BatchDataset):
    """A dataset of sequences: `window` rows of every field, or each named field at its offsets from an anchor row.

    Without `pad`, anchors lie only where every offset fits. With "edge" or "zero", every row is an anchor, and
    `sample["_mask"][field]` is true where a row is real. `stride` is the distance between anchors. `anchors`, a mask
    or indices, keeps only the windows of those rows, in the dataset's order; they may cover other rows.
    The dataset's own transform applies to each row, and `transform` to each window.

    A window stays within one segment. With `cross_segments` it goes on into the next, for files that continue one
    another, but never over rows that a view leaves out. It also ends at each gap in a regular field of times, unless
    `spacing=False`. With `spacing={field: step}` it ends wherever that field does not advance by the step, or by
    something between a pair of steps.
    """

    one_value_remedy = "Give it one offset in the window, as in {FIELD: [0]}."

    def __init__(
        self,
        dataset: ShardDataset,
        window: Offsets | Mapping[str, Offsets],
        stride: int = 1,
        pad: str | None = None,
        transform: Transform | None = None,
        cross_segments: bool = False,
        anchors: IndexLike | None = None,
        spacing: Spacing | Literal[False] | None = None,
    ) -> None:
        _check_dataset(dataset)
        if pad not in (None, "edge", "zero"):
            raise InvalidArgument(f'pad must be None, "edge" or "zero", not {pad!r}.')
        if operator.index(stride) < 1:
            raise InvalidArgument(f"stride must be at least 1, not {stride}.")
        self.dataset = dataset
        self.store = dataset.store
        self.as_tuple = dataset.as_tuple
        self.stride = stride
        self.pad = pad
        self.transform = transform
        self.cross_segments = cross_segments
        self.spacing = spacing
        self.offsets = _offsets(dataset, window)
        self._every_field = not isinstance(window, Mapping)
        if pad and MASK in self.offsets:
            raise InvalidArgument(f"the field {MASK!r} has the name of the padding mask. Rename it with -f NAME=PATH.")

        # The dataset is cut into runs, which no window leaves.
        lengths = _runs_in_segments(dataset)
        if cross_segments:
            lengths = dataset.consecutive_runs()
        self._run_starts = offsets_of(lengths)
        gaps = np.empty(0, np.int64)
        if spacing is None and len(np.unique(np.concatenate([[0], *self.offsets.values()]))) > 1:
            gaps = rows_after_usual_gaps(dataset, self._run_starts)
        elif spacing is not None and spacing is not False:
            gaps = rows_after_gaps(dataset, spacing, self._run_starts)
        self._has_gaps = bool(len(gaps))
        longest_run = lengths.max(initial=0)
        if self._has_gaps:
            self._run_starts = np.union1d(self._run_starts, gaps)
            lengths = np.diff(self._run_starts)

        # The rows at the front and at the back of a run that cannot be anchors.
        self._front = 0
        back = 0
        if not pad:
            every_offset = np.concatenate([[0], *self.offsets.values()])
            self._front = -int(every_offset.min())
            back = int(every_offset.max())
        self._window_starts = offsets_of(self._anchors_among(lengths - back))
        if spacing is None and self._has_gaps and not self._window_starts[-1] and longest_run > self._front + back:
            raise InvalidArgument(
                f"{self.store.path}: no window of {self._front + back + 1} rows fits between the gaps in its times. "
                "If those are meant, as weekends may be, give spacing=False; or give the steps that are "
                "allowed, as in spacing={FIELD: (least, most)}."
            )

        # The numbers of the windows that are kept, among all that the runs have.
        self._kept: Rows | None = None
        if anchors is None:
            left_out = list(self._rows_left_out(lengths, back))
        else:
            self._kept, left_out = self._windows_at(anchors, back)
        for message in [*left_out, *self._warnings()]:
            warnings.warn(message, H5ConvertWarning, stacklevel=2)

    def _windows_at(self, anchors: IndexLike, back: int) -> tuple[Rows, list[str]]:
        """The numbers of the windows of these rows, and warnings if some rows have none."""
        if problem := mistaken_mask(anchors, len(self.dataset)):
            raise InvalidArgument(f"anchors: {problem}")
        try:
            rows = positions(anchors, len(self.dataset))
        except IndexError as error:
            raise InvalidArgument(f"anchors are rows of the dataset that is given: {error}.") from None
        total = int(self._window_starts[-1])
        kept = Bitmap(total)
        unfit = skipped = 0
        for block in in_blocks(len(rows)):
            at = rows[block]
            run = run_of(self._run_starts, at)
            windows_before, off_stride = np.divmod(at - self._run_starts[run] - self._front, self.stride)
            fits = (windows_before >= 0) & (at + back < self._run_starts[run + 1])
            kept.add((self._window_starts[run] + windows_before)[fits & (off_stride == 0)])
            unfit += int(np.count_nonzero(~fits))
            skipped += int(np.count_nonzero(fits & (off_stride > 0)))
        is_mask = isinstance(anchors, slice) or np.asarray(anchors).dtype == bool
        of_all = f"of {count(len(rows), 'anchor')} give no window, since they lie"
        messages = [] if len(rows) else ["anchors names no row, so there is no window."]
        if unfit > (_NOTABLE_SHARE * len(rows) if is_mask else 0):
            remedy = 'pad="edge" or pad="zero" would use them.'
            messages.append(f"{unfit:,} {of_all} too near a gap or the end of a segment. {remedy}")
        if skipped and not is_mask:
            messages.append(f"{skipped:,} {of_all} between the steps of the stride. stride=1 would use them.")
        return kept.pick(Rows.of_runs([0], [total])).compact(), messages

    def _rows_left_out(self, lengths: Indices, back: int) -> Iterator[str]:
        span = self._front + back + 1
        windows = np.diff(self._window_starts)
        runs = "runs between gaps" if self._has_gaps else "segments"
        if short := int(np.count_nonzero((windows == 0) & (lengths > 0))):
            yield (
                f"{short:,} of {len(lengths):,} {runs} give no window, "
                f'since they have fewer than {span} rows. pad="edge" or pad="zero" would use them.'
            )
        tails = (lengths - span - (windows - 1) * self.stride)[windows > 0].sum()
        if not self.pad and self.stride <= span and tails > _NOTABLE_SHARE * len(self.dataset):
            yield (
                f"with a stride of {self.stride}, {tails / len(self.dataset):.0%} of the rows lie behind the last "
                'window of their segment. A smaller stride, or pad="edge", would use them.'
            )

    def _warnings(self) -> Iterator[str]:
        """What the windows read in vain."""
        rows = len(np.unique(np.concatenate(list(self.offsets.values()))))
        if not self.dataset.is_plain and rows * self.dataset.sample_bytes() >= _COSTLY_FACTOR * self.sample_bytes() > 0:
            yield (
                f"the dataset's transform gets all fields of {rows} rows for each window, which is "
                f"{rows * self.dataset.sample_bytes() / self.sample_bytes():.0f} times what the window holds. Give it "
                "as Windows(..., transform=) instead, which gets the window's own rows of each field, stacked."
            )

    def _anchors_among(self, rows: Indices) -> Indices:
        """How many anchors lie among so many rows from the start of a run."""
        return -(-np.maximum(rows - self._front, 0) // self.stride)

    def __len__(self) -> int:
        return self._kept.total if self._kept else int(self._window_starts[-1])

    def __repr__(self) -> str:
        return f"<{len(self):,} windows over {self.dataset!r}>"

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.dataset.stores

    @property
    def _parts(self) -> tuple[BatchDataset, ...]:
        return (self.dataset,)

    @property
    def fields(self) -> dict[str, Field]:
        """The `dtype` and `shape` of each field of a window, whose first axis has its rows."""
        return {name: self.field_of(name) for name in self.offsets}

    def field_of(self, name: str) -> Field:
        if name in self.offsets:
            dtype, shape = self.dataset.field_of(name)
            return Field(dtype, (len(self.offsets[name]), *shape))
        if name in self.dataset.fields:
            raise InvalidArgument(f"there is no field {name!r} in the window. Add it, as in {{{name!r}: [0]}}.")
        return super().field_of(name)

    def rows_of(self, name: str, at: Indices) -> WindowRows:
        """Which rows of the dataset these windows take of a field."""
        return self._rows_of([name], at)[name]

    def _rows_of(self, names: Iterable[str], at: Indices) -> dict[str, WindowRows]:
        if self._kept:
            at = self._kept.lookup(at)
        run = run_of(self._window_starts, at)
        first = self._run_starts[run, None]
        last = self._run_starts[run + 1, None] - 1
        window_in_run = (at - self._window_starts[run])[:, None]
        anchors = first + self._front + window_in_run * self.stride
        rows = {}
        for name in names:
            wanted = anchors + self.offsets[name]
            nearest = np.minimum(np.maximum(wanted, first), last)
            rows[name] = WindowRows(nearest, nearest == wanted)
        return rows

    def values(self, name: str, at: Indices, allocate: Allocator = np.empty) -> Array | list[Any]:
        rows = self.rows_of(name, at)
        return self.folded(self.dataset.values(name, rows.positions.reshape(-1), allocate), rows)

    def lengths(self, name: str) -> Indices:
        """As the dataset's `lengths`. Of a ragged field, it is that of each window's longest row."""
        if None not in self.field_of(name).shape:
            return super().lengths(name)
        row_lengths = self.dataset.lengths(name)
        lengths = np.empty(len(self), np.int64)
        for at in in_blocks(len(self)):
            lengths[at] = row_lengths[self.rows_of(name, at).positions].max(axis=1)
        return lengths

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        return self._gather(at, allocate, None)

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        return samples_of(self._gather(at, np.empty, rngs), self.as_tuple)

    def _gather(self, at: Indices, allocate: Allocator, rngs: Rngs | None) -> Columns:
        rows = self._rows_of(self.offsets, at)
        if self.dataset.is_plain or not len(at):
            flat = {name: self.dataset.values(name, rows[name].positions.reshape(-1), allocate) for name in rows}
        else:
            flat = self._transformed_rows(rows, rngs)

        columns: Columns = {}
        masks = {}
        for name, values in flat.items():
            own_rows = _rows_for(name, rows)
            columns[name] = self.folded(values, own_rows)
            if self.pad:
                masks[name] = allocate(own_rows.real.shape, np.dtype(bool))
                masks[name][...] = own_rows.real
        if self.pad:
            columns[MASK] = masks
        return columns

    def folded(self, values: Array | list[Any], rows: WindowRows) -> Array | list[Any]:
        """Rows that lie end to end, as windows."""
        windows, length = rows.real.shape
        if isinstance(values, list):
            if self.pad == "zero":
                values = [value if real else _blank(value) for value, real in zip(values, rows.real.flat, strict=True)]
            return [values[start : start + length] for start in range(0, len(values), length)]
        stacked = values.reshape(windows, length, *values.shape[1:])
        if self.pad == "zero":
            stacked[~rows.real] = 0
        return stacked

    def _transformed_rows(self, rows: Mapping[str, WindowRows], rngs: Rngs | None) -> Columns:
        """The rows of each field end to end, as the dataset's own transform or `__getitem__` gives them."""
        # Each row is transformed once. Where that takes random draws, it is once for each window, with its generator.
        size = len(self.dataset)
        windows = len(next(iter(rows.values())).positions)
        owner = np.arange(windows)[:, None] if takes_rng(self.dataset.transform) else 0
        tickets = {name: owner * size + each.positions for name, each in rows.items()}
        distinct = np.unique(np.concatenate(list(tickets.values()), axis=1))
        owners, at = np.divmod(distinct, size)
        samples = list(self.dataset.iter_samples(at, rngs_at(rngs, owners) if rngs else None))

        flat: Columns = {}
        for name, key in self._keys_in(samples[0]).items():
            numbers = distinct.searchsorted(_rows_for(name, tickets).reshape(-1))
            values = [samples[number][key] for number in numbers.tolist()]
            is_list = is_ragged(samples[0], key) or isinstance(values[0], str | bytes)
            flat[name] = values if is_list or len(set(map(np.shape, values))) > 1 else np.stack(values)
        return flat

    def _keys_in(self, row: Any) -> dict[str, Key]:
        """The fields of a window, and where each is in a transformed row."""
        keys: dict[str, Key] = {}
        if isinstance(row, Mapping):
            keys = {name: name for name in row}
        elif isinstance(row, tuple) and len(row) == len(self.dataset.fields):
            keys = {name: position for position, name in enumerate(self.dataset.fields)}
        if keys and self._every_field:
            return keys
        if not keys.keys() >= self.offsets.keys():
            raise InvalidArgument("the dataset's transform must keep its fields. Give it to Windows instead.")
        return {name: keys[name] for name in self.offsets}

    def prefetch(self, at: Indices) -> None:
        if not self.streams:
            return
        for name, rows in self._rows_of(self.offsets, at).items():
            names = [name] if self.dataset.is_plain else None  # a transform is given the whole row
            self.dataset.prefetch(rows.positions.reshape(-1), names)

    def segment_runs(self) -> tuple[Indices, Indices]:
        lengths, segments = self.dataset.segment_runs()
        return self._windows_anchored_in(lengths), segments

    def stored_runs(self, run_rows: Callable[[Store], int]) -> tuple[Indices, Indices]:
        lengths, labels = self.dataset.stored_runs(run_rows)
        windows = self._windows_anchored_in(lengths)
        return windows[windows > 0], labels[windows > 0]

    def _windows_anchored_in(self, lengths: Indices) -> Indices:
        """How many windows have their anchor in each stretch, if the dataset is cut into these lengths."""
        cuts = offsets_of(lengths)[:-1]
        run = run_of(self._run_starts, cuts)
        before = self._window_starts[run] + self._anchors_among(cuts - self._run_starts[run])
        before = np.minimum(before, self._window_starts[run + 1])
        if self._kept is None:
            return np.diff(np.append(before, len(self)))
        windows = np.zeros(len(lengths), np.int64)
        for numbers in self._kept.blocks():
            np.add.at(windows, run_of(before, numbers), 1)
        return windows

    def identity(self) -> str:
        offsets = {name: each.tolist() for name, each in self.offsets.items()}
        identity = f"{self.dataset.identity()} {digest(repr((offsets, self.stride, self.pad)))}"
        if self.cross_segments:
            identity += " across segments"
        if self.spacing:
            identity += f" between gaps {digest(self._run_starts.tobytes())}"
        return f"{identity} at {self._kept.identity()}" if self._kept else identity

    def sample_bytes(self) -> int:
        return sum(self.dataset.sample_bytes([name]) * len(offsets) for name, offsets in self.offsets.items())


def _check_dataset(dataset: object) -> None:
    if not isinstance(dataset, ShardDataset):
        raise InvalidArgument(
            f"Windows needs a ShardDataset or a view of one, not {type(dataset).__name__}. "
            'To split, use dataset.split(fractions, by="segment"); to join, add up the Windows of each.'
        )
    if dataset.is_shuffled:
        raise InvalidArgument(
            f"{dataset.store.path}: this output is shuffled, so its rows do not follow one another in time. "
            "Convert it without --shuffle; the loader shuffles the windows."
        )


def _runs_in_segments(dataset: ShardDataset) -> Indices:
    """The lengths of a view's runs of consecutive rows. Those that chance has left of a row split mean nothing."""
    lengths, segments = dataset.segment_runs()
    is_scattered = dataset.is_split_by_row or np.count_nonzero(lengths == 1) > _SCATTERED_SHARE * len(dataset)
    if is_scattered and np.bincount(segments).max(initial=0) > 1:
        raise InvalidArgument(
            "this view scatters the rows of a segment, so windows would jump in time. "
            'Split with by="segment", select whole runs of rows, or give the rows as Windows(..., anchors=).'
        )
    return lengths


def _offsets(dataset: ShardDataset, window: Offsets | Mapping[str, Offsets]) -> dict[str, Indices]:
    if isinstance(window, Mapping):
        return {name: _listed(window[name]) for name in dataset.known(window)}
    return dict.fromkeys(dataset.fields, _listed(window))


def _listed(offsets: Offsets) -> Indices:
    if not isinstance(offsets, Iterable):
        offsets = range(operator.index(offsets))
    listed = np.array([operator.index(offset) for offset in offsets], np.int64)
    if not len(listed):
        raise InvalidArgument("a window needs at least one row of each field.")
    return listed


def _rows_for(name: str, by_field: Mapping[str, Any]) -> Any:
    """A field that a transform has added has the rows of all the others."""
    return by_field[name] if name in by_field else next(iter(by_field.values()))


def _blank(value: Any) -> Any:
    """An empty text or array in the place of each in `value`."""
    return [_blank(item) for item in value] if isinstance(value, list) else value[:0]
