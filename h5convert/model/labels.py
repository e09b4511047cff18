"""What a file's convention declares about the meaning of its numbers, such as the genes or the coordinates of
an axis.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Lru
from h5convert.common.words import some
from h5convert.model.catalog import Period


class Weight(Enum):
    """What happens if segments differ in some labels."""

    BINDING = auto()  # a refusal
    UNTIL_DECODED = auto()  # a refusal, unless the declared values are applied, which brings them to one scale
    ODD = auto()  # a warning


class Labels(NamedTuple):
    """Values that give some datasets their meaning, such as genes or coordinates. All segments must have the same."""

    what: str  # a plural, for messages. It is the same in all segments
    paths: tuple[str, ...]  # of those datasets, or of groups above them, from the top of the file
    remedy: str  # if there is a better one than to convert them apart
    in_order: str  # a digest
    in_any_order: str
    preview: str
    weight: Weight = Weight.BINDING
    holders: tuple[str, ...] = ()  # the side arrays in which they stand, which `--accept` may name as well

    @staticmethod
    def of(what: str, paths: Iterable[str], values: Sequence[str] | Array, remedy: str = "") -> "Labels":
        """Return the labels that name the indices of an axis of the datasets at `paths`."""
        numbers = values.astype(np.float64) if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" else None
        in_order = digest("\0".join(map(str, values)) if numbers is None else numbers.tobytes())
        key = (what, tuple(paths), remedy, in_order)
        if known := _latest.get(key):
            return known
        in_any_order = digest("\0".join(sorted(map(str, values))) if numbers is None else np.sort(numbers).tobytes())
        preview = some([str(value) for value in values[:6]]) or "none"
        if len(values) > 6:
            preview += f", ... ({len(values):,} in all)"
        return _latest.put(key, Labels(*key, in_any_order, preview))

    @staticmethod
    def of_settings(
        what: str, paths: Iterable[str], values: Sequence[str] | Array, weight: Weight = Weight.BINDING
    ) -> "Labels":
        """Return labels for units, rates or factors. For these, another order is a difference like any other."""
        labels = Labels.of(what, paths, values)
        return labels._replace(in_any_order=labels.in_order, weight=weight)


_latest: Lru[Labels] = Lru(256)  # most files declare what the one before did


class Genes(NamedTuple):
    """The genes of a cell file, and the datasets that have an axis of them.

    A path may also name a group above those.
    """

    matrices: tuple[str, ...]
    axis: int  # of those
    annotations: tuple[str, ...]  # with a row for each gene
    names: str  # with NULs between them, which is small to keep and quick to compare
    what: str  # for messages

    @staticmethod
    def of(
        matrices: Iterable[str], axis: int, annotations: Iterable[str], names: Array, what: str = "genes"
    ) -> "Genes":
        return Genes(tuple(matrices), axis, tuple(annotations), "\0".join(map(str, names)), what)

    def labels(self) -> Labels:
        remedy = "Align them by name with --genes union or --genes intersection, or convert them apart"
        return Labels.of(self.what, self.matrices, self.names.split("\0") if self.names else [], remedy)


class Declarations(NamedTuple):
    """Everything that a convention says about the sources, which planning then checks."""

    labels: Mapping[str, tuple[Labels, ...]] = {}  # by file. A file that is not here says nothing about its axes
    bookkeeping: str = ""  # an expression for the attributes by which the convention ties a file together
    genes: Mapping[str, tuple[Genes, ...]] = {}  # by file
    periods: Mapping[str, tuple[str, Period] | None] = {}  # by file: the name of its times, and what they span
