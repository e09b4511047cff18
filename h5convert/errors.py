"""What a user can be told."""

from collections.abc import Sequence
from typing import NamedTuple


class H5ConvertError(Exception):
    """Anything that h5convert refuses or fails to do. The message names the cause and the remedy."""

    exit_code = 2


class Refused(H5ConvertError):
    """Bad usage, or a source that cannot be converted as asked."""


class InvalidArgument(Refused, ValueError):
    """A value that an option or a parameter does not take."""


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
    """An output that is not whole, or no longer the one that was opened."""


class H5ConvertWarning(UserWarning):
    """Something that deserves a look, though the result is right."""


class Skipped(NamedTuple):
    """Something in the sources that is not in the output."""

    file: str
    path: str
    reason: str


def listing(headline: str, problems: Sequence[object], remedy: str = "") -> str:
    """One message for several problems."""
    lines = [headline, *(f"  {problem}" for problem in problems), remedy]
    return "\n".join(line for line in lines if line)
