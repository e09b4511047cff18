"""A layout is one way to read the sources, as options. Each is proved by planning it, and becomes a command."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from h5convert.common.words import shell_command, short_path, some
from h5convert.errors import Refused
from h5convert.execute.survey import make_plan
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.catalog import Root, Scan
from h5convert.model.options import Options
from h5convert.model.selector import FixableRefusal, Selector
from h5convert.plan.output import Plan
from h5convert.plan.preflight import preflight
from h5convert.plan.roles import dataset_bytes
from h5convert.plan.summary import summarize

_LONGEST_OPTIONS = 600  # characters. Nobody reads, or pastes, a longer command.
_MOST_SUGGESTIONS = 4
_MOST_MENDS = 12
_CONFIG = "h5convert.toml"


class Trial(NamedTuple):
    """A few of very many roots, on which a layout is proved; and what all of them come to."""

    only: Mapping[str, Sequence[str]]  # by file
    counts: Mapping[str, int]  # of samples, segments and sources
    coverage: float


class Layout(NamedTuple):
    description: str  # follows "so many samples,"
    selector: Selector
    why: str
    score: float | None = None  # None if the files or the user have declared it, and -inf for a last resort
    warnings: tuple[str, ...] = ()  # what it leaves out of the samples
    typed: Selector | None = None  # the options to type, if a convention supplies the others
    trial: Trial | None = None
    doubt: str = ""  # why plain `convert` must not take it unasked
    kind: str = ""  # of a reading by structure: what stays the same when more files of the same layout are added
    is_flat: bool = False  # whether its samples are those of the default rule


class Suggestion(NamedTuple):
    layout: Layout
    arguments: Sequence[str]  # the sources
    options: Sequence[str]  # as they are typed
    selector: Selector  # by which they read, with what a convention supplies
    plan: Plan
    warnings: Sequence[str]
    first_root: Root
    doubt: str  # that of the layout; or why a remedy that it needed must not be applied unasked

    @property
    def command(self) -> list[str]:
        """Without the program and the output."""
        return ["convert", *self.arguments, *self.options]

    def spelled_out(self) -> "Suggestion":
        """With options that choose these samples, for when plain `convert` would not."""
        if self.layout.typed and self.layout.typed.chooses_samples:
            return self
        selector = self.selector if self.selector.chooses_samples else replace(self.selector, root=("/",))
        skip_bad = [word for word in self.options[-1:] if word == "--skip-bad"]
        return self._replace(options=[*selector.arguments(), *skip_bad], selector=selector)

    @property
    def is_long(self) -> bool:
        return len(shell_command(self.options)) > _LONGEST_OPTIONS

    @property
    def summary(self) -> dict[str, Any]:
        return summarize(self.plan.manifest) | dict(self.layout.trial.counts if self.layout.trial else {})

    @property
    def scale(self) -> float:
        """How many times as large as the plan the output will be."""
        return float(self.summary["samples"] / self.plan.manifest.samples)

    def command_line(self, given: Selector, out: str, is_first: bool) -> str:
        """For a shell. Options that are too many for a line go through a file, which holds the first reading."""
        if not self.is_long or not is_first:
            return shell_command(["h5convert", *self.command, "-o", out])
        save = shell_command(["h5convert", "inspect", *self.arguments, *given.arguments(), "--config-out", _CONFIG])
        return f"{save} && {shell_command(['h5convert', 'convert', '--config', _CONFIG, '-o', out])}"


def suggest(sources: Sources, layouts: Iterable[Layout], skip_bad: bool) -> list[Suggestion]:
    """The first few layouts that work. If none does, raises Refused with the problem of the first."""
    working: dict[Selector, Suggestion] = {}
    problem, warning = None, ""
    for layout in layouts:
        if working and layout.score == -math.inf:
            break
        try:
            suggestion = _try(sources, layout, skip_bad)
        except Refused as refusal:
            if not (working or problem):
                if layout.score is None:
                    raise  # the next best would hide the problem behind samples that mean something else
                problem = refusal
                warning = f"it seems to have samples, {layout.description}, but cannot be read so: {refusal}".rstrip(
                    "."
                )
            continue
        if problem and not working:
            suggestion = suggestion._replace(warnings=[warning, *suggestion.warnings], doubt=warning)
        if not (working and suggestion.is_long) or (len(working) == 1 and next(iter(working.values())).doubt):
            working.setdefault(suggestion.selector, suggestion)
        if len(working) == _MOST_SUGGESTIONS:
            break
    if problem and not working:
        raise problem
    return list(working.values())


def has_bad_sources(scans: Sequence[Scan]) -> bool:
    """Whether a command needs --skip-bad."""
    passing = [scan for scan in scans if scan.roots or not scan.filtered]
    return 0 < len(with_data(passing)) < len(passing)


def _try(sources: Sources, layout: Layout, skip_bad: bool) -> Suggestion:
    """Follow each refusal that knows its remedy, until the selection can be planned."""
    selector, only = layout.selector, layout.trial.only if layout.trial else None
    roots = (root for scan in with_data(sources.scan(selector, only)) for root in scan.roots)
    first = next((root.nodes for root in roots if root.nodes), {})
    main = max(first, key=lambda name: (bool(first[name].shape), dataset_bytes(first[name])), default="")
    doubt = layout.doubt
    for _ in range(_MOST_MENDS):
        try:
            return _planned(sources, layout, selector, sources.scan(selector, only), skip_bad)._replace(doubt=doubt)
        except FixableRefusal as refusal:
            # Files whose flat rows differ in shape or type may as well not belong together.
            if not doubt and (layout.is_flat or not refusal.is_harmless):
                doubt = str(refusal).rstrip(".")
            if any(main in root.nodes for scan in sources.scan(refusal.selector, only) for root in scan.roots):
                selector = refusal.selector
            elif not selector.skip_incomplete:  # rather leave out what lacks the main data than make side arrays of it
                selector = replace(selector, skip_incomplete=True)
                doubt = str(refusal).rstrip(".")
            else:
                raise
    return _planned(sources, layout, selector, sources.scan(selector, only), skip_bad)._replace(doubt=doubt)


def _planned(sources: Sources, layout: Layout, selector: Selector, scans: list[Scan], skip_bad: bool) -> Suggestion:
    found = sources.found_with(selector)
    survey = preflight(scans, selector, skip_bad, sources.declarations(scans))
    survey.acceptance.refuses = False
    try:
        plan = make_plan(survey, found.names, Options(selector), None)
    except FixableRefusal:
        if survey.acceptance.standing:  # the misfit follows from that, and a cast or --ragged would only hide it
            raise Refused(survey.acceptance.refusal()) from None
        raise
    # What a convention supplies is not typed, unless a remedy had to change more than a flag.
    flags = {name: getattr(selector, name) for name in ("ragged", "skip_incomplete", "genes")}
    is_supplied = replace(layout.selector, **flags) == selector
    typed = replace(layout.typed, **flags) if layout.typed and is_supplied else selector
    options = typed.arguments() + (["--skip-bad"] if skip_bad else [])
    warnings = [*layout.warnings, *survey.warnings]
    if survey.acceptance.standing:
        warnings.insert(0, f"`convert` refuses this: {survey.acceptance.refusal()}")
    if found.unpaired:
        warnings.insert(0, f"left out, with no partner: {some([short_path(each.file) for each in found.unpaired], 8)}")
    return Suggestion(
        layout, sources.short_arguments, options, selector, plan, warnings, survey.scans[0].roots[0], layout.doubt
    )
