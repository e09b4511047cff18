"""The errors and warnings that h5convert gives its users."""

from collections.abc import Sequence
from typing import NamedTuple


class H5ConvertError(Exception):
    """Anything that h5convert refuses or fails to do. The message names the cause and the remedy."""

    exit_code = 2


class Refused(H5ConvertError):
    """A command or a call that is wrong, or a source that cannot be converted as asked. Nothing has been changed."""


class InvalidArgument(Refused, ValueError):
    """An option or a parameter was given a value that it does not take."""


class BadSource(Refused):
    """A source that should be readable and is not. `--skip-bad` leaves such a file out.

    A `passing` cause, such as a lock, may go away while the file stays the same, so the next conversion tries again.
    """

    def __init__(self, file: str, path: str, cause: str, passing: bool = False) -> None:
        super().__init__(file, path, cause, passing)
        self.file = file
        self.path = path
        self.cause = cause
        self.passing = passing

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.path, self.cause) if part)


class Failed(H5ConvertError):
    """The work stopped midway. Running the same command again resumes it."""

    exit_code = 3


class Damaged(H5ConvertError):
    """An output is incomplete or corrupt, or has been replaced since it was opened."""


class H5ConvertWarning(UserWarning):
    """Something is slow or unusual, though the result is right."""


class Skipped(NamedTuple):
    """A dataset, a link or a file in the sources that is not in the output, and the reason."""

    file: str
    path: str
    reason: str


def listing(headline: str, problems: Sequence[object], remedy: str = "") -> str:
    """Join a headline, one indented line for each problem, and a remedy into one message."""
    lines = [headline, *(f"  {problem}" for problem in problems), remedy]
    return "\n".join(line for line in lines if line)
