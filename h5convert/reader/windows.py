"""Windows: sequences of rows that never cross a segment."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Allocator, Array, Indices
from h5convert.errors import InvalidArgument
from h5convert.reader.batches import BatchDataset, Columns
from h5convert.reader.dataset import ShardDataset
from h5convert.reader.rows import run_of, starts_of

MASK = "_mask"
Offsets = int | Iterable[int]  # a length stands for its range


class Windows(BatchDataset):
    """A dataset of sequences: `window` rows of every field, or each named field at its offsets from an anchor row.

    Without `pad`, anchors lie only where every offset fits. With "edge" or "zero", every row is an anchor, and
    `sample["_mask"][field]` is true where a row is real. `stride` is the distance between anchors.
    The dataset's own transform applies to each row, and `transform` to each window.
    """

    def __init__(
        self,
        dataset: ShardDataset,
        window: Offsets | Mapping[str, Offsets],
        stride: int = 1,
        pad: str | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if not isinstance(dataset, ShardDataset):
            raise InvalidArgument(
                f"Windows needs a ShardDataset or a view of one, not {type(dataset).__name__}. "
                'To split, use dataset.split(fractions, by="segment").'
            )
        if pad not in (None, "edge", "zero"):
            raise InvalidArgument(f'pad must be None, "edge" or "zero", not {pad!r}.')
        if operator.index(stride) < 1:
            raise InvalidArgument(f"stride must be at least 1, not {stride}.")
        self.dataset, self.stride, self.pad = dataset, stride, pad
        self.store, self.transform, self.as_tuple = dataset.store, transform, dataset.as_tuple
        self._every_field = not isinstance(window, Mapping)
        self.offsets = _offsets(dataset, window)
        if pad and MASK in self.offsets:
            raise InvalidArgument(f"the field {MASK!r} has the name of the padding mask. Rename it with -f NAME=PATH.")

        self._lengths, self._segments = dataset.segment_runs()
        if len(np.unique(self._segments)) < len(self._segments):
            raise InvalidArgument(
                "this view scatters the rows of a segment, so windows would jump in time. "
                'Split with by="segment", or select whole runs of rows.'
            )
        every = np.concatenate([[0], *self.offsets.values()])
        self._lead, tail = (0, 0) if pad else (-int(every.min()), int(every.max()))
        self._firsts = starts_of(self._lengths)
        self._starts = starts_of(-(-np.maximum(self._lengths - self._lead - tail, 0) // stride))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"<{len(self):,} windows over {self.dataset!r}>"

    def gather(self, at: Indices, allocate: Allocator = np.empty) -> Columns:
        run = run_of(self._starts, at)
        anchors = (self._lead + (at - self._starts[run]) * self.stride)[:, None]
        firsts, lasts = self._firsts[run, None], self._lengths[run, None] - 1
        rows, real = {}, {}
        for name, offsets in self.offsets.items():
            wanted = anchors + offsets
            inside = np.minimum(np.maximum(wanted, 0), lasts)
            rows[name] = firsts + inside
            real[name] = np.equal(inside, wanted, out=allocate(wanted.shape, np.dtype(bool))) if self.pad else None

        if self.dataset.is_plain or not len(at):
            flat = {name: self.dataset.values(name, each.reshape(-1), allocate) for name, each in rows.items()}
        else:
            flat = self._row_by_row(rows)
        columns, masks = {}, {}
        for name, values in flat.items():
            like = name if name in rows else next(iter(rows))  # a transform may add fields
            masks[name] = real[like]
            columns[name] = _fold(values, rows[like].shape, real[like] if self.pad == "zero" else None)
        return columns | {MASK: masks} if self.pad else columns

    def _row_by_row(self, rows: Mapping[str, Array]) -> Columns:
        """Through the dataset's own `__getitem__`, for the sake of its transform."""
        samples = {row: self.dataset[row] for row in np.unique(np.concatenate(list(rows.values()), axis=1)).tolist()}
        some = next(iter(samples.values()))
        keys: dict[Any, Any] = {name: name for name in some} if isinstance(some, Mapping) else {}
        if isinstance(some, tuple) and len(some) == len(self.dataset.fields):
            keys = {name: place for place, name in enumerate(self.dataset.fields)}
        if not keys or not (self._every_field or keys.keys() >= rows.keys()):
            raise InvalidArgument("the dataset's transform must keep its fields. Give it to Windows instead.")
        flat: Columns = {}
        for name in keys if self._every_field else rows:
            values = [samples[row][keys[name]] for row in rows.get(name, next(iter(rows.values()))).flat]
            ragged = any(some[keys[name]] is each for each in getattr(some, "ragged", ()))
            flat[name] = values if ragged or len(set(map(np.shape, values))) > 1 else np.stack(values)
        return flat

    def segment_runs(self) -> tuple[Indices, Indices]:
        return np.diff(self._starts), self._segments

    def identity(self) -> str:
        offsets = {name: each.tolist() for name, each in self.offsets.items()}
        return f"{self.dataset.identity()} {digest(repr((offsets, self.stride, self.pad)))}"

    def sample_bytes(self) -> int:
        return sum(self.dataset.sample_bytes([name]) * len(each) for name, each in self.offsets.items())


def _offsets(dataset: ShardDataset, window: Offsets | Mapping[str, Offsets]) -> dict[str, Indices]:
    def listed(offsets: Offsets) -> Indices:
        rows = offsets if isinstance(offsets, Iterable) else range(operator.index(offsets))
        return np.array(list(map(operator.index, rows)), np.int64)

    if isinstance(window, Mapping):
        offsets = {name: listed(window[name]) for name in dataset.known(window)}
    else:
        offsets = dict.fromkeys(dataset.fields, listed(window))
    if not all(map(len, offsets.values())):
        raise InvalidArgument("a window needs at least one row of each field.")
    return offsets


def _fold(values: Array | list[Any], shape: tuple[int, ...], real: Array | None) -> Array | list[Any]:
    """Rows end to end as windows, zero where they are not `real`."""
    if isinstance(values, list):
        if real is not None:
            values = [value if keep else _blank(value) for value, keep in zip(values, real.flat, strict=True)]
        return [values[start : start + shape[1]] for start in range(0, len(values), shape[1])]
    windows = values.reshape(*shape, *values.shape[1:])
    if real is not None:
        windows[~real] = 0
    return windows


def _blank(value: Any) -> Any:
    return list(map(_blank, value)) if isinstance(value, list) else value[:0]
