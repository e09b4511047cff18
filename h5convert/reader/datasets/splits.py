"""Splits of a view: at random, stable under updates, or stratified.

Users' experiments rest on these members. They never change, and tests pin them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.common.randomness import Words, key_of, mix, permutation, permute, subkeys, uniform
from h5convert.common.runs import offsets_of
from h5convert.errors import InvalidArgument
from h5convert.model.splits import split_keys
from h5convert.reader.fields import OutputFields
from h5convert.reader.groups import GroupNumbers
from h5convert.reader.rows import Bitmap, Rows, in_blocks, run_of
from h5convert.reader.segments import SegmentTables, rows_in_segments, segment_runs, segment_sizes

_EPOCH = -1  # which no loader has, so that a split and an order with the same seed are unrelated
_EXPECTED = 1  # members of a label, from which on a stratified part must have some
_SLACK = 1e-9  # so that 0.29 * 100 counts as 29


def has_episodes(tables: SegmentTables, rows: Rows) -> bool:
    """Return whether some file has several segments among these rows, and those are more than single samples."""
    manifest = tables.store.manifest
    if manifest.segments in (manifest.sources, manifest.samples):
        return False
    sources = tables.owners("sources")[segment_sizes(tables, rows) > 0]
    return len(sources) < rows.total and len(np.unique(sources)) < len(sources)


def split_rows(
    tables: SegmentTables,
    rows: Rows,
    fractions: Sequence[float],
    seed: int,
    draws: "StableDraws | None",
    labels: Array | None,
) -> list[Rows]:
    """Divide rows into parts: by `draws` if the split is stable. `labels` has a value to stratify by for each row."""
    if draws and labels is not None:
        parts = draws.stratified_parts(tables.places(rows.lookup(np.arange(rows.total))), labels)
    elif draws:
        parts = np.empty(rows.total, np.min_scalar_type(len(fractions)))
        for at in in_blocks(rows.total):
            parts[at] = draws.parts(tables.places(rows.lookup(at)))
    elif labels is not None:
        parts = _stratified_parts(labels, _shares(fractions, rows.total, "row"), seed)
    else:
        return _random_rows(rows, _shares(fractions, rows.total, "row"), seed)
    return [Bitmap.of_mask(parts == part).pick(rows) for part in range(len(fractions))]


def split_segments(
    tables: SegmentTables,
    rows: Rows,
    fractions: Sequence[float],
    seed: int,
    draws: "StableDraws | None",
    labels: Array | None,
) -> list[Rows]:
    """Divide rows into parts as `split_rows` does, but keep all rows of a segment in one part."""
    sizes = segment_sizes(tables, rows)
    present = np.flatnonzero(sizes)
    parts = np.full(len(sizes), -1)
    if draws and labels is not None:
        parts[present] = draws.stratified_parts(tables.starts[present], _segment_labels(tables, rows, labels)[present])
    elif draws:
        parts[present] = draws.parts(tables.starts[present])
    elif labels is not None:
        shares = _shares(fractions, len(present), "segment")
        parts[present] = _stratified_parts(_segment_labels(tables, rows, labels)[present], shares, seed)
    else:
        parts[present] = _random_parts(_shares(fractions, len(present), "segment"), seed)
    return list(rows_in_segments(tables, rows, (parts == part for part in range(len(fractions)))))


def split_groups(
    fields: OutputFields,
    by: str,
    rows: Rows,
    fractions: Sequence[float],
    seed: int,
    draws: "StableDraws | None",
    labels: Array | None,
) -> list[Rows]:
    """Divide rows into parts as `split_rows` does, but keep all rows with one value of the field `by` in one part."""
    numbering = GroupNumbers(by, "split(by=)")
    groups = numbering.of_rows(fields, rows)
    names = numbering.lasting_names(fields)
    if draws and labels is not None:
        files = np.empty_like(groups)
        for at in in_blocks(rows.total):
            files[at] = fields.tables.owners("sources")[fields.tables.segments_of(rows.lookup(at))]
        parts = draws.stratified_group_parts(names, groups, files, labels)
    elif draws:
        parts = draws.group_parts(names)
    elif labels is not None:
        parts = _stratified_parts(_label_sets(groups, labels), _shares(fractions, len(names), "group"), seed)
    else:
        parts = _random_parts(_shares(fractions, len(names), "group"), seed)
    return [Bitmap.of_mask((parts == part)[groups]).pick(rows).compact() for part in range(len(fractions))]


def _label_sets(groups: Array, labels: Array) -> Indices:
    """Return a number for each group that is the same for groups whose samples have the same set of labels."""
    classes = int(labels.max(initial=0)) + 1
    group, label = np.divmod(np.unique(groups * np.int64(classes) + labels), classes)
    sums = np.zeros(group.max(initial=-1) + 1, np.uint64)
    np.add.at(sums, group, subkeys(key_of(), label))
    return np.unique(sums, return_inverse=True)[1]


def _random_parts(shares: Indices, seed: int) -> Indices:
    """Assign each item to a part of an exact size."""
    parts = np.empty(shares.sum(), np.int64)
    parts[permutation(len(parts), seed, _EPOCH)] = np.repeat(np.arange(len(shares)), shares)
    return parts


def _shares(fractions: Sequence[float], total: int, unit: str) -> Indices:
    """Turn fractions into counts that add up to `total`. No part that asks for something stays empty, if possible."""
    wanted = np.array(fractions, float)
    are_counts = (wanted == wanted.round()).all() and wanted.sum() == total
    if (wanted < 0).any() or not (are_counts or math.isclose(wanted.sum(), 1)):
        raise InvalidArgument(f"give fractions that add up to 1, or counts of the {total} {unit}s, not {fractions}.")

    exact = wanted if are_counts else wanted * total
    shares: Indices = np.floor(exact + _SLACK).astype(np.int64)
    by_remainder = np.argsort(shares - exact, kind="stable")
    shares[by_remainder[: total - shares.sum()]] += 1
    for empty in np.flatnonzero((shares == 0) & (wanted > 0)):
        if shares.max() > 1:
            shares[shares.argmax()] -= 1
            shares[empty] = 1
    return shares


def _random_rows(rows: Rows, shares: Indices, seed: int) -> list[Rows]:
    """Deal rows into parts of exact sizes. Each part gets a stretch of a permutation, which is never in memory."""
    starts = offsets_of(shares)
    largest = int(shares.argmax())
    key = key_of(seed, _EPOCH)
    taken = Bitmap(rows.total)
    parts = {}
    for part, share in enumerate(shares.tolist()):
        if part != largest:
            members = Bitmap(rows.total)
            for at in in_blocks(share):
                members.add(permute(starts[part] + at, rows.total, key))
            parts[part] = members.pick(rows)
            taken.update(members)
    taken.invert()
    parts[largest] = taken.pick(rows)
    return [parts[part] for part in range(len(shares))]


class StableDraws:
    """Assigns a sample to a part by a hash of its file, its root and its row in that root; and a group by its value."""

    def __init__(self, tables: SegmentTables, fractions: Sequence[float], seed: int, depth: int) -> None:
        """`depth` counts the stable splits that the view has come through. Each needs other draws than its parent's."""
        wanted = np.array(fractions, float)
        if (wanted < 0).any() or not math.isclose(wanted.sum(), 1):
            raise InvalidArgument(
                f"a stable split has no exact counts. Give fractions that add up to 1, not {fractions}."
            )
        self._limits = np.cumsum(wanted)[:-1]
        self._tables = tables
        self._key = key_of(seed, _EPOCH, depth) if depth else key_of(seed, _EPOCH)

    def parts(self, places: Indices) -> Indices:
        return self._limits.searchsorted(self._draws(places, self._keys), "right")

    def group_parts(self, names: list[str]) -> Indices:
        return self._limits.searchsorted(uniform(self._key, _hashes(names, "group")), "right")

    def stratified_parts(self, places: Indices, labels: Array) -> Indices:
        """Assign samples to parts so that each label is divided as evenly as possible within each file."""
        if not len(places):
            return places
        files = self._tables.owners("sources")[run_of(self._tables.starts, places)]
        parts = self._evenly(
            files, labels, self._draws(places, self._keys), lambda firsts: self._draws(places[firsts], mix(self._keys))
        )
        self._refuse_lopsided(labels, parts)
        return parts

    def stratified_group_parts(self, names: list[str], groups: Array, files: Array, labels: Array) -> Indices:
        """Assign groups to parts as `stratified_parts` does samples. The other arguments have an entry for each sample.

        A group belongs to the first file that has it, and its label is the set of labels that it has there.
        """
        if not names:
            return np.empty(0, np.int64)
        first_files = np.full(len(names), files.max())
        np.minimum.at(first_files, groups, files)
        is_in_first = files == first_files[groups]
        hashes = _hashes(names, "group")
        label_sets = _label_sets(groups[is_in_first], labels[is_in_first])
        parts = self._evenly(
            first_files, label_sets, uniform(self._key, hashes), lambda firsts: uniform(mix(self._key), hashes[firsts])
        )
        label, group = np.divmod(np.unique(labels * len(names) + groups), len(names))
        self._refuse_lopsided(label, parts[group])
        return parts

    def _evenly(self, files: Array, labels: Array, draws: Array, draw_again: Callable[[Indices], Array]) -> Indices:
        """Return the part of each item. Those of one file and label go in the order of their draws, evenly spaced.

        The spacing starts at a second draw for the first of them. Other files have no influence, so it is stable.
        """
        order = np.lexsort((draws, labels, files))
        is_first = np.append(True, (np.diff(files[order]) != 0) | (np.diff(labels[order]) != 0))
        firsts = np.flatnonzero(is_first)
        stratum = np.cumsum(is_first) - 1
        starts = draw_again(order[firsts])
        spaced = (np.arange(len(order)) - firsts[stratum] + starts[stratum]) / np.diff(firsts, append=len(order))[
            stratum
        ]
        parts = np.empty(len(order), np.int64)
        parts[order] = self._limits.searchsorted(spaced, "right")
        return parts

    def _refuse_lopsided(self, labels: Array, parts: Indices) -> None:
        """Refuse a split that, by chance, gives a part no sample of a label of which it should have some."""
        shares = np.diff(self._limits, prepend=0, append=1)
        counts = np.bincount(labels * len(shares) + parts, minlength=(labels.max() + 1) * len(shares))
        counts = counts.reshape(-1, len(shares))
        lacking = (counts == 0) & (counts.sum(axis=1, keepdims=True) * shares >= _EXPECTED)
        if lacking.any():
            raise InvalidArgument(
                f"part {np.argwhere(lacking)[0, 1]} of this split would have no samples of some values of the field to "
                "stratify by, since a stable split divides whole files by chance. Give stable=False for exact shares, "
                "or try another seed."
            )

    def _draws(self, places: Indices, keys: Words) -> Array:
        segments = run_of(self._tables.starts, places)
        return uniform(keys[segments], places - self._root_starts[segments])

    @cached_property
    def _root_starts(self) -> Indices:
        """For each segment, the place at which its root starts."""
        roots = self._tables.owners("roots")
        return self._tables.starts[roots.searchsorted(roots)]

    @cached_property
    def _keys(self) -> Words:
        """For each segment, a hash of its file, its root and the seed."""
        files = list(split_keys(self._tables.files, self._tables.store.manifest.split_keys).values())
        file_keys = _hashes(files, "file")[self._tables.owners("sources")]
        root_keys = _hashes(self._tables.names("roots"), "root")[self._tables.owners("roots")]
        return mix(file_keys ^ root_keys ^ self._key)


def _hashes(names: list[str], kind: str) -> Words:
    return np.array([int(digest(f"{kind} {name}")[:16], 16) for name in names], np.uint64)


def as_labels(name: str, values: Array | list[Any]) -> Indices:
    """Number the distinct values of a field, and return the number of each sample's value."""
    is_text = isinstance(values, list) and all(isinstance(value, str | bytes) for value in values)
    array = np.array(values, object) if is_text else values
    if isinstance(array, list) or array.size != len(array):
        raise InvalidArgument(f"stratify needs one number or text for each sample, and {name!r} has several.")
    return np.unique(array.reshape(-1), return_inverse=True)[1]


def _segment_labels(tables: SegmentTables, rows: Rows, labels: Array) -> Array:
    lengths, segments = segment_runs(tables, rows)
    segment_of_row = np.repeat(segments, lengths)
    by_segment = np.zeros(tables.store.manifest.segments, labels.dtype)
    by_segment[segment_of_row] = labels
    differing = np.flatnonzero(by_segment[segment_of_row] != labels)
    if len(differing):
        segment = int(segment_of_row[differing[0]])
        raise InvalidArgument(
            f"{tables.name('sources', segment)}: {tables.name('roots', segment)}: this segment has several values of "
            'the field to stratify by. Choose a field that has one for each segment, or split by="row".'
        )
    return by_segment


def _stratified_parts(labels: Array, shares: Indices, seed: int) -> Indices:
    """Assign each item to a part of an exact size, so that every label is divided as the whole is."""
    if not len(labels):
        return np.empty(0, np.int64)
    # Labels are renumbered at random, or the seed would have no say in which of the rare ones go where.
    classes = int(labels.max()) + 1
    labels = permutation(classes, seed, _EPOCH - 1)[labels]
    shuffled = permutation(len(labels), seed, _EPOCH)
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]

    counts = np.array(list(_divided(np.bincount(labels, minlength=classes), shares)))
    parts = np.empty(len(labels), np.int64)
    parts[by_label] = np.repeat(np.tile(np.arange(len(shares)), classes), counts.reshape(-1))
    return parts


def _divided(sizes: Indices, shares: Indices) -> Iterator[Indices]:
    """For each class, yield how many of its items each part gets. Over all classes, those add up to `shares`."""
    total = int(shares.sum())
    rounded_down, remainders = np.divmod(sizes[:, None] * shares, total)
    lacking = shares - rounded_down.sum(axis=0)
    still_to_come = remainders.sum(axis=0)
    for size, counts, remainder in zip(sizes.tolist(), rounded_down, remainders, strict=True):
        # What rounding leaves over goes to a part that is not full: if possible to one that was rounded down here,
        # and of those to the one that the later classes are least able to fill.
        still_to_come -= remainder
        for _ in range(size - int(counts.sum())):
            behind = lacking * total - still_to_come
            is_short = counts * total < size * shares
            part = np.lexsort((behind, is_short, lacking > 0))[-1]
            counts[part] += 1
            lacking[part] -= 1
        yield counts
