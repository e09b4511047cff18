"""One way to read the sources, as options."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from h5convert.model.selector import Selector


class Trial(NamedTuple):
    """A few of very many roots, on which a layout is proved; and what all of them come to."""

    only: Mapping[str, Sequence[str]]  # by file
    counts: Mapping[str, int]  # of samples, segments and sources
    coverage: float


class Layout(NamedTuple):
    description: str  # follows "so many samples,"
    selector: Selector
    why: str
    score: float | None = None  # None if the files or the user have declared it
    warnings: tuple[str, ...] = ()  # what it leaves out of the samples
    typed: Selector | None = None  # the options to type, if a convention supplies the others
    trial: Trial | None = None
