"""One way to read the sources, and how sure we are of it."""

from enum import IntEnum
from typing import NamedTuple

from h5convert.model.selector import Selector


class Confidence(IntEnum):
    POSSIBLE = 0  # offered after flat rows
    LIKELY = 1  # offered before flat rows, which are valid too
    CERTAIN = 2  # declared; or flat rows would plainly misread the sources, so the defaults are refused


class Layout(NamedTuple):
    description: str  # completes "this is ..."
    selector: Selector
    confidence: Confidence = Confidence.POSSIBLE
    warnings: tuple[str, ...] = ()  # what it leaves out of the samples
    typed: Selector | None = None  # the options to type, if a convention supplies the others
