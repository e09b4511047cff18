"""What a file declares about the meaning of its numbers, beyond the attributes of each dataset."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array
from h5convert.common.words import some


class Labels(NamedTuple):
    """What gives the numbers of some datasets their meaning, such as genes or coordinates. Segments must agree."""

    what: str  # a plural, for messages. It is the same in all segments
    paths: tuple[str, ...]  # of those datasets, or of groups above them, from the top of the file
    remedy: str  # if it is empty, a difference is only worth a warning, unless it is one of order
    in_order: str  # a digest
    in_any_order: str
    preview: str

    @staticmethod
    def of(what: str, paths: Iterable[str], values: Sequence[str] | Array, remedy: str = "") -> "Labels":
        """Names for the indices of an axis."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            numbers = values.astype(np.float64)
            digests = digest(numbers.tobytes()), digest(np.sort(numbers).tobytes())
        else:
            names = list(map(str, values))
            digests = digest("\0".join(names)), digest("\0".join(sorted(names)))
        preview = some([str(value) for value in values[:6]]) or "none"
        if len(values) > 6:
            preview += f", ... ({len(values):,} in all)"
        return Labels(what, tuple(paths), remedy, *digests, preview)

    @staticmethod
    def of_settings(what: str, paths: Iterable[str], values: Sequence[str] | Array) -> "Labels":
        """Units, rates or factors. Another order of these is a difference like any other."""
        labels = Labels.of(what, paths, values)
        return labels._replace(in_any_order=labels.in_order)


class Declarations(NamedTuple):
    """What a convention says of the sources."""

    labels: Mapping[str, tuple[Labels, ...]] = {}  # by file. A file that is not here says nothing about its axes
    bookkeeping: str = ""  # an expression for the attributes by which the convention ties a file together
    may_refuse: bool = True  # or else every difference is a warning
