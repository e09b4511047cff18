"""A hash table in arrays, which finds many keys at once. A key is one integer from each of several columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.randomness import key_of, subkeys
from h5convert.common.runs import offsets_of

ABSENT = -1
REPEATED = -2
_SPARE_BITS = 2  # with four buckets or more to a key, most keys come first in theirs


class KeyIndex:
    """Maps keys to rows. A key is one integer from each of several columns."""

    def __init__(self, columns: Sequence[Indices], rows: Indices) -> None:
        """`rows` has the result of `find` for each key."""
        order = np.lexsort(columns)
        is_new = np.ones(len(order), bool)
        is_new[1:] = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
        firsts = np.flatnonzero(is_new)
        distinct = order[firsts]
        found = np.where(np.diff(firsts, append=len(order)) > 1, REPEATED, rows[distinct])

        self._bits = len(distinct).bit_length() + _SPARE_BITS
        buckets = self._buckets([column[distinct] for column in columns])
        by_bucket = np.argsort(buckets)
        self._starts = offsets_of(np.bincount(buckets, minlength=1 << self._bits))
        self._columns = [column[distinct[by_bucket]] for column in columns]
        self._rows = found[by_bucket]

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyIndex, (self._columns, self._rows)

    def _buckets(self, columns: Sequence[Indices]) -> Indices:
        hashes = key_of()
        for column in columns:
            hashes = subkeys(hashes, column)
        return (hashes >> np.uint64(64 - self._bits)).view(np.int64)

    def find(self, columns: Sequence[Indices]) -> Indices:
        """Return the row of each key; or ABSENT; or REPEATED, if the index has that key more than once."""
        if not len(self._rows):
            return np.full(len(columns[0]), ABSENT)
        buckets = self._buckets(columns)
        entries = self._starts[buckets]
        found = self._rows_if_equal(entries, columns)
        waiting = np.flatnonzero(found == ABSENT)
        while len(waiting):
            entries[waiting] += 1
            waiting = waiting[entries[waiting] < self._starts[buckets[waiting] + 1]]
            found[waiting] = self._rows_if_equal(entries[waiting], [column[waiting] for column in columns])
            waiting = waiting[found[waiting] == ABSENT]
        return found

    def _rows_if_equal(self, entries: Indices, columns: Sequence[Indices]) -> Indices:
        rows = self._rows.take(entries, mode="clip")
        for own, column in zip(self._columns, columns, strict=True):
            rows[own.take(entries, mode="clip") != column] = ABSENT
        return rows
