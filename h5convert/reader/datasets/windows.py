"""Windows: sequences of consecutive rows."""

import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.runs import offsets_of
from h5convert.common.words import count, nearest, some
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.format.encoding import Field
from h5convert.reader.dataset import BatchDataset, is_plain, iter_samples
from h5convert.reader.datasets.gaps import Spacing, rows_after_gaps, rows_after_usual_gaps
from h5convert.reader.datasets.shards import RowsView, ShardDataset
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.rows import Bitmap, IndexLike, Rows, in_blocks, mistaken_mask, positions, run_of
from h5convert.reader.samples import Columns, EntryKey, Rngs, SampleTransform, is_ragged, rngs_at, samples_of, takes_rng
from h5convert.reader.segments import segment_runs
from h5convert.reader.views import MASK, LabelledRuns, Picks, RunsOf, View, read_batch

_NOTABLE_SHARE = 0.1  # of the rows, or of a mask's anchors, that may be left at the ends of segments without a word
_SCATTERED_SHARE = 0.9  # with more of its rows alone than this, a view is not made of runs
_COSTLY_FACTOR = 2  # to read this many times the bytes of a window deserves a warning
Offsets = int | Iterable[int]  # a length stands for its range


class WindowsView(View):
    """Several rows of each field for each sample, at fixed offsets from an anchor row.

    The rows are cut into runs, which no window leaves. The windows are numbered run by run.
    """

    one_value_remedy = "Give it one offset in the window, as in {FIELD: [0]}."

    def __init__(
        self,
        rows: RowsView,
        offsets: dict[str, Indices],
        stride: int,
        pad: str | None,
        cross_segments: bool,
        anchors: IndexLike | None,
        spacing: Spacing | Literal[False] | None,
        by: Sequence[str],
    ) -> None:
        self.rows = rows
        self.offsets = offsets
        self.stride = stride
        self.pad = pad
        every_offset = np.concatenate([[0], *offsets.values()])

        cuts = [offsets_of(_unbroken_runs(rows, name)) for name in by]
        lengths = np.diff(np.unique(np.concatenate(cuts))).astype(np.int64) if by else _unbroken_runs(rows, None)
        if cross_segments:
            lengths = rows.rows.runs(np.array([0, rows.output.store.manifest.samples])).lengths
        self._run_starts = offsets_of(lengths)
        gaps = np.empty(0, np.int64)
        if spacing is None and every_offset.any():
            gaps = rows_after_usual_gaps(rows, self._run_starts)
        elif spacing is not None and spacing is not False:
            gaps = rows_after_gaps(rows, spacing, self._run_starts)
        self._has_gaps = bool(len(gaps))
        self._by = by
        if self._has_gaps:
            self._run_starts = np.union1d(self._run_starts, gaps)

        # The rows at the front and at the back of a run that cannot be anchors.
        self._front, back = (0, 0) if pad else (-int(every_offset.min()), int(every_offset.max()))
        self._window_starts = offsets_of(self._anchors_among(np.diff(self._run_starts) - back))
        if spacing is None and self._has_gaps and not self._window_starts[-1] and lengths.max() > self._front + back:
            raise InvalidArgument(
                f"{rows.output.store.path}: no window of {self._front + back + 1} rows fits between the gaps in its "
                "times. If those are meant, as weekends may be, give spacing=False; or give the steps that are "
                "allowed, as in spacing={FIELD: (least, most)}."
            )
        self._kept: Rows | None = None  # with `anchors`, the numbers of their windows among all
        if anchors is None:
            self.warnings = list(self._rows_left_out(np.diff(self._run_starts), back))
        else:
            self._kept, self.warnings = self._windows_at(anchors, back)
        self._variant = " across segments" if cross_segments else ""
        if by:
            self._variant += f" by {digest(self._run_starts.tobytes())}"
        if spacing:
            self._variant += f" between gaps {digest(self._run_starts.tobytes())}"
        super().__init__(self._kept.total if self._kept else int(self._window_starts[-1]), offsets, rows.stores)

    def _anchors_among(self, rows: Indices) -> Indices:
        """Return how many anchors lie among the first so many rows of a run."""
        return -(-np.maximum(rows - self._front, 0) // self.stride)

    def _windows_at(self, anchors: IndexLike, back: int) -> tuple[Rows, list[str]]:
        """Return the numbers of the windows that are anchored at these rows, and warnings if some rows have none."""
        if problem := mistaken_mask(anchors, self.rows.size):
            raise InvalidArgument(f"anchors: {problem}")
        try:
            rows = positions(anchors, self.rows.size)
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
        runs = "runs between gaps" if self._has_gaps else f"runs of {some(self._by)}" if self._by else "segments"
        if short := int(np.count_nonzero((windows == 0) & (lengths > 0))):
            are_frames = not self._by and lengths.max() == 1 and len(lengths) > self.rows.output.store.manifest.sources
            remedy = (
                'by="_file" would join those of each file' if are_frames else 'pad="edge" or pad="zero" would use them'
            )
            yield (
                f"{short:,} of {len(lengths):,} {runs} give no window, "
                f"since they have fewer than {span} rows. {remedy}."
            )
        tails = (lengths - span - (windows - 1) * self.stride)[windows > 0].sum()
        if not self.pad and self.stride <= span and tails > _NOTABLE_SHARE * self.rows.size:
            yield (
                f"with a stride of {self.stride}, {tails / self.rows.size:.0%} of the rows lie behind the last "
                'window of their segment. A smaller stride, or pad="edge", would use them.'
            )

    def field(self, name: str) -> Field:
        if name in self.offsets:
            dtype, shape = self.rows.field(name)
            return Field(dtype, (len(self.offsets[name]), *shape))
        if name in self.rows.names:
            raise InvalidArgument(f"there is no field {name!r} in the window. Add it, as in {{{name!r}: [0]}}.")
        raise InvalidArgument(f"there is no field {name!r}. {nearest(name, self.names)}")

    def positions(self, names: Iterable[str], at: Indices) -> dict[str, tuple[Indices, Array]]:
        """For each field, return the positions of the rows of these windows, and whether each is real.

        Both have the shape (windows, offsets). A row that is padding has the position of the nearest real one.
        """
        if self._kept:
            at = self._kept.lookup(at)
        run = run_of(self._window_starts, at)
        first, last = self._run_starts[run, None], self._run_starts[run + 1, None] - 1
        anchors = first + self._front + (at - self._window_starts[run])[:, None] * self.stride
        found = {}
        for name in names:
            wanted = anchors + self.offsets[name]
            clipped = np.minimum(np.maximum(wanted, first), last)
            found[name] = clipped, clipped == wanted
        return found

    def locate(self, names: Iterable[str], at: Indices) -> dict[str, Picks]:
        located = {}
        for name, (rows, real) in self.positions(names, at).items():
            picks = self.rows.locate([name], rows.reshape(-1))[name]
            located[name] = Picks(
                picks.source, picks.rows.reshape(rows.shape), real if self.pad else None, self.pad == "zero"
            )
        return located

    def field_bytes(self, name: str) -> int:
        return self.rows.field_bytes(name) * len(self.offsets[name])

    def runs(self, runs_of: RunsOf) -> LabelledRuns:
        return self._anchored_in(*self.rows.runs(runs_of))

    def group_runs(self, groups: GroupNumbers) -> LabelledRuns:
        return self._anchored_in(*self.rows.group_runs(groups))

    def _anchored_in(self, lengths: Indices, labels: Indices) -> LabelledRuns:
        """Turn runs of rows into runs of the windows that are anchored in them."""
        cuts = offsets_of(lengths)[:-1]
        run = run_of(self._run_starts, cuts)
        before = self._window_starts[run] + self._anchors_among(cuts - self._run_starts[run])
        before = np.minimum(before, self._window_starts[run + 1])
        if self._kept is None:
            return np.diff(np.append(before, self.size)), labels
        windows = np.zeros(len(lengths), np.int64)
        for numbers in self._kept.blocks():
            np.add.at(windows, run_of(before, numbers), 1)
        return windows, labels

    def identity(self) -> str:
        offsets = {name: each.tolist() for name, each in self.offsets.items()}
        identity = f"{self.rows.identity()} {digest(repr((offsets, self.stride, self.pad)))}{self._variant}"
        return f"{identity} at {self._kept.identity()}" if self._kept else identity

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        return self.rows.enums


class Windows(BatchDataset):
    """A dataset of sequences, such as the last two frames and the next sixteen actions of an episode.

    Each field of a sample gains a first axis, which has the rows of its window. A window stays within one segment.

    Args:
        dataset: A ShardDataset or a view of one. Its own transform, if it has one, is applied to each row.
        window: A number of rows, which every field takes. Or a dict that gives some fields their offsets from an
            anchor row: a list or a range, or a number that stands for its range. The other fields are left out.
        stride: The distance between two anchors.
        pad: By default, anchors lie only where every offset fits. With "edge" or "zero", every row is an anchor, and
            `sample["_mask"][field]` is true where a row is real. In a tuple, the mask comes last.
        transform: A function that gets each whole window.
        cross_segments: Let a window go on into the next segment, for files that continue one another. It still never
            steps over rows that a view leaves out.
        anchors: A boolean mask or a list of rows. Only the windows of those are kept; they may cover other rows.
        spacing: By default, a window ends at each gap in a regular field of times. False lets it step over those. With
            `{field: step}` it ends wherever that field does not advance by the step, or by something between a pair
            of steps. A step is a number, or for times a duration such as `np.timedelta64(6, "h")`.
        by: A field, such as an engine's number. A window then stays within a run of rows that have one value of it,
            in place of a segment. So with "_file" it goes on from segment to segment within each file. With a list,
            it ends where any of the fields changes: give `["_file", "engine"]` if each file numbers its own engines.

    Example:
        windows = Windows(ShardDataset("shards"), {"image": [-1, 0], "action": 16}, pad="edge")
        windows[0]["action"].shape  # (16, 7)
    """

    _view: WindowsView

    def __init__(
        self,
        dataset: ShardDataset,
        window: Offsets | Mapping[str, Offsets],
        stride: int = 1,
        pad: str | None = None,
        transform: SampleTransform | None = None,
        cross_segments: bool = False,
        anchors: IndexLike | None = None,
        spacing: Spacing | Literal[False] | None = None,
        by: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise InvalidArgument(
                f"Windows needs a ShardDataset or a view of one, not {type(dataset).__name__}. "
                'To split, use dataset.split(fractions, by="segment"); to join, add up the Windows of each.'
            )
        rows = dataset._view
        if rows.tables.is_shuffled:
            raise InvalidArgument(
                f"{rows.output.store.path}: this output is shuffled, so its rows do not follow one another in time. "
                "Convert it without --shuffle; the loader shuffles the windows."
            )
        if pad not in (None, "edge", "zero"):
            raise InvalidArgument(f'pad must be None, "edge" or "zero", not {pad!r}.')
        by = [by] if isinstance(by, str) else [] if by is None else list(by)
        if by and (cross_segments or not all(isinstance(name, str) for name in by)):
            raise InvalidArgument("by is the name of a field or a list of names, and does not go with cross_segments.")
        if operator.index(stride) < 1:
            raise InvalidArgument(f"stride must be at least 1, not {stride}.")
        if isinstance(window, Mapping):
            offsets = {name: _listed(window[name]) for name in rows.output.checked(window)}
        else:
            offsets = dict.fromkeys(rows.names, _listed(window))
        if pad and MASK in offsets:
            raise InvalidArgument(f"the field {MASK!r} has the name of the padding mask. Rename it with -f NAME=PATH.")
        rows.require_dense(offsets, "Windows")
        view = WindowsView(rows, offsets, stride, pad, cross_segments, anchors, spacing, by)
        super().__init__(view, transform, dataset.as_tuple, [dataset])
        self.dataset = dataset
        self._has_every_field = not isinstance(window, Mapping)
        for message in [*view.warnings, *self._wasted_reads()]:
            warnings.warn(message, H5ConvertWarning, stacklevel=2)

    def _wasted_reads(self) -> Iterator[str]:
        view = self._view
        rows = len(np.unique(np.concatenate(list(view.offsets.values()))))
        read, kept = rows * view.rows.sample_bytes(), view.sample_bytes()
        if not is_plain(self.dataset) and read >= _COSTLY_FACTOR * kept > 0:
            yield (
                f"the dataset's transform gets all fields of {rows} rows for each window, which is {read / kept:.0f} "
                "times what the window holds. Give it as Windows(..., transform=) instead, which gets the window's own "
                "rows of each field, stacked."
            )

    def __repr__(self) -> str:
        return f"<{len(self):,} windows over {self.dataset!r}>"

    def take(self, indices: IndexLike) -> Columns:
        """Read several windows as one batch. The transform of their rows is applied, and that of windows is not."""
        return self._read(positions(indices, len(self)), None)

    def _inputs(self, at: Indices, rngs: Rngs) -> Iterable[Any]:
        return samples_of(self._read(at, rngs), self.as_tuple)

    def _read(self, at: Indices, rngs: Rngs | None) -> Columns:
        view = self._view
        located = view.locate(view.names, at)
        if is_plain(self.dataset) or not len(at):
            return read_batch(located)

        # Each row is transformed once. If that takes random draws, it is once for each window, with its generator.
        owners = np.arange(len(at))[:, None] if takes_rng(self.dataset.transform) else 0
        tickets = {name: owners * view.rows.size + rows for name, (rows, _) in view.positions(view.names, at).items()}
        distinct = np.unique(np.concatenate(list(tickets.values()), axis=1))
        windows, rows = np.divmod(distinct, view.rows.size)
        samples = list(iter_samples(self.dataset, rows, rngs_at(rngs, windows) if rngs else None))

        columns: Columns = {}
        masks = {}
        for name, key in self._keys_in(samples[0]).items():
            like = name if name in located else view.names[0]  # a field that the transform added has the usual rows
            values = [samples[number][key] for number in distinct.searchsorted(tickets[like].reshape(-1)).tolist()]
            is_list = (
                is_ragged(samples[0], key) or isinstance(values[0], str | bytes) or len(set(map(np.shape, values))) > 1
            )
            columns[name] = located[like].as_windows(values if is_list else np.stack(values))
            masks[name] = located[like].mask()
        return columns | ({MASK: masks} if view.pad else {})

    def _keys_in(self, row: Any) -> dict[str, EntryKey]:
        """Return the fields of a window, each with its name or position in a transformed row."""
        keys: dict[str, EntryKey] = {}
        if isinstance(row, Mapping):
            keys = {name: name for name in row}
        elif isinstance(row, tuple) and len(row) == len(self.dataset.fields):
            keys = {name: position for position, name in enumerate(self.dataset.fields)}
        if keys and self._has_every_field:
            return keys
        if not keys.keys() >= self._view.offsets.keys():
            raise InvalidArgument("the dataset's transform must keep its fields. Give it to Windows instead.")
        return {name: keys[name] for name in self._view.offsets}


def _unbroken_runs(view: RowsView, by: str | None) -> Indices:
    """Return the lengths of a view's runs of consecutive rows within a segment, or with one value of a field.

    A view that scatters such rows is refused.
    """
    lengths, owners = view.runs(segment_runs) if by is None else view.group_runs(GroupNumbers(by, "Windows(by=)"))
    is_scattered = view.is_split_by_row or np.count_nonzero(lengths == 1) > _SCATTERED_SHARE * view.size
    if not is_scattered or np.bincount(owners).max(initial=0) <= 1:
        return lengths
    if by is not None and not view.is_split_by_row:
        raise InvalidArgument(
            f"the rows with one value of {by!r} do not follow one another in this view, so windows would jump in time. "
            f"Put them side by side in the source, or choose another field."
        )
    raise InvalidArgument(
        f"this view scatters the rows of a {'group' if by else 'segment'}, so windows would jump in time. "
        f'Split with by="{by or "segment"}", select whole runs of rows, or give the rows as Windows(..., anchors=).'
    )


def _listed(offsets: Offsets) -> Indices:
    if not isinstance(offsets, Iterable):
        offsets = range(operator.index(offsets))
    listed = np.array([operator.index(offset) for offset in offsets], np.int64)
    if not len(listed):
        raise InvalidArgument("a window needs at least one row of each field.")
    return listed
