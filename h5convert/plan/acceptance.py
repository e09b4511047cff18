"""What `convert` refuses unless `--accept` names it: sources that disagree, and samples that were never written."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from h5convert.common.words import shell_command
from h5convert.errors import Refused, listing
from h5convert.model.selector import WHAT_DISAGREES

_MOST_TOLD = 6  # objections in one refusal


class Objection(NamedTuple):
    names: Sequence[str]  # the fields or side arrays that it concerns. To accept any of them overrules it
    message: str  # the cause, and the remedy that gives a right result


class Acceptance:
    """The names of `--accept`, and what they have overruled."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self.overruled: list[Objection] = []
        self.standing: list[Objection] = []
        self.refuses = True  # `inspect` only collects the objections that stand

    def overrules(self, objection: Objection) -> bool:
        is_overruled = not self._names.isdisjoint([WHAT_DISAGREES, *objection.names])
        if is_overruled:
            self.overruled.append(objection)
        return is_overruled

    def require(self, objections: Iterable[Objection]) -> None:
        """Refuse, unless each of these is overruled."""
        self.standing += [each for each in objections if not self.overrules(each)]
        if self.standing and self.refuses:
            raise Refused(self.refusal())

    def refusal(self) -> str:
        names = dict.fromkeys(each.names[0] for each in self.standing)
        options = shell_command(word for name in names for word in ("--accept", name))
        remedy = f"To convert them as they are, add {options}"
        messages = list(dict.fromkeys(f"{each.message}." for each in self.standing))
        if len(messages) == 1:
            return f"{messages[0]} {remedy}"
        return listing("these sources cannot be converted as they are:", messages[:_MOST_TOLD], remedy)
