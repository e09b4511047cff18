"""How the work reports on itself. Only the command line prints."""

import itertools
import sys
import traceback
import warnings

from h5convert.errors import H5ConvertWarning
from h5convert.report import Report


class Listener:
    """Ignores progress, and turns warnings into Python's."""

    def begin(self, step: str, total: int, unit: str) -> None:
        """A step starts. Its unit is "B" or a noun."""

    def advance(self, amount: int) -> None:
        """That much of the current step is done."""

    def planned(self, report: Report) -> None:
        """The roles are decided, and nothing is written yet."""

    def note(self, message: str) -> None:
        """What is being done, or why."""

    def warn(self, message: str) -> None:
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda name: name.startswith("h5convert."), frames))
        warnings.warn(message, H5ConvertWarning, stacklevel=ours + 1)


class Silent(Listener):
    def warn(self, message: str) -> None:
        pass
