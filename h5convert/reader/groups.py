"""Groups: the samples that share a value of a field, such as the slices of one patient."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import format_shape
from h5convert.errors import InvalidArgument
from h5convert.model.splits import split_keys
from h5convert.reader.fields import FILE, PATH, OutputFields
from h5convert.reader.rows import Rows, SegmentRuns, in_blocks

SEGMENT = "_segment"


class GroupNumbers:
    """Numbers the distinct values of one field, over any number of calls. All missing values are one group.

    `purpose` names what the groups are for, in messages.
    """

    def __init__(self, name: str, purpose: str) -> None:
        self.name = name
        self._purpose = purpose
        self._numbers: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def of_rows(self, fields: OutputFields, rows: Rows) -> Array:
        """Return the group of each of these rows."""
        self._check(fields)
        numbers = np.empty(rows.total, np.int32 if rows.total < 2**31 else np.int64)
        for at in in_blocks(rows.total):
            numbers[at] = self._of_block(fields, rows.lookup(at))
        return numbers

    def runs(self, fields: OutputFields, rows: Rows) -> tuple[Indices, Indices]:
        """Cut rows into runs of consecutive rows in one group. Return the length and the group of each run."""
        self._check(fields)
        blocks = (SegmentRuns(block, np.ones_like(block), self._of_block(fields, block)) for block in rows.blocks())
        runs = SegmentRuns.end_to_end(block.joined() for block in blocks).joined()
        return runs.lengths, runs.segments

    def of_keys(self, keys: Iterable[Hashable]) -> Indices:
        numbers = self._numbers
        return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64)

    def lasting_names(self, fields: OutputFields) -> list[str]:
        """Return a text for each group that stays the same when the output is updated. Stable splits hash it."""
        manifest = fields.store.manifest
        names: dict[Any, str] = {}
        if column := manifest.fields.get(self.name):  # an update may number its categories anew
            names = {value: name for name, value in (column.enum or {}).items()}
        elif self.name == FILE:
            files = split_keys(fields.tables.files, manifest.split_keys)
            names = {(fields.store.path, file): key for file, key in files.items()}
        return [names.get(key) or str(_plainest(key)) for key in self._numbers]

    def _check(self, fields: OutputFields) -> None:
        reader = fields[self.name]
        if reader.is_csr or any(length != 1 for length in reader.field.shape):
            raise InvalidArgument(
                f"{fields.store.path}: {self._purpose} needs one value for each sample, but the field {self.name!r} "
                f"has the shape {format_shape(reader.field.shape)}. Choose a field with one number or text, or make "
                "one of a column when converting, as in -f 'engine=A[:, 0]'."
            )

    def _of_block(self, fields: OutputFields, rows: Indices) -> Indices:
        column = fields.store.manifest.fields.get(self.name)
        if not (column.per in ("segment", "root") if column else self.name in (FILE, PATH, SEGMENT)):
            return self._of_values(fields[self.name].take(rows))
        _, firsts, places = np.unique(fields.tables.segments_of(rows), return_index=True, return_inverse=True)
        values = fields[self.name].take(rows[firsts])
        if not column and self.name != PATH:  # two outputs may each have an `a.h5`, and a segment 0
            values = [(fields.store.path, value) for value in values]
        return self._of_values(values)[places]

    def _of_values(self, values: Array | list[Any]) -> Indices:
        if isinstance(values, list):
            return self.of_keys(value[0] if isinstance(value, list) else value for value in values)
        distinct, places = np.unique(values.reshape(-1), return_inverse=True)
        keys = (distinct.astype(str) if distinct.dtype.kind in "mM" else distinct).tolist()
        if distinct.dtype.kind in "fc" and np.isnan(distinct[-1]):  # NaN equals nothing, not even in a dict
            keys[-1] = None
        return self.of_keys(keys)[places]


def _plainest(key: Hashable) -> Hashable:
    """Return a whole number as an int, so that a group keeps its name if an update widens the field's type."""
    return int(key) if isinstance(key, bool) or (isinstance(key, float) and key.is_integer()) else key
