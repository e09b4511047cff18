"""Many texts in two objects. A forked worker would copy every page of a list of them, as it counts references."""

from collections.abc import Sequence

import numpy as np

from h5convert.common.memory import Indices
from h5convert.common.runs import offsets_of


class Texts:
    def __init__(self, texts: Sequence[str]) -> None:
        self._joined = "".join(texts)
        self._starts = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))

    def take(self, at: Indices) -> list[str]:
        joined, starts, stops = self._joined, self._starts[at].tolist(), self._starts[1:][at].tolist()
        return [joined[start:stop] for start, stop in zip(starts, stops, strict=True)]
