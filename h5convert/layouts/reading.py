"""A reading is one way to see the sources as samples. Planning it proves that it works, and gives its command."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from h5convert.common.words import shell_command, short_path, some
from h5convert.errors import Refused
from h5convert.execute.survey import make_plan
from h5convert.format import images
from h5convert.hdf5.read.reader import Reader
from h5convert.layouts.sources import Sources, with_data
from h5convert.model.catalog import Node, Root
from h5convert.model.options import Options
from h5convert.model.selector import FixableRefusal, Selector
from h5convert.plan.chronology import sort_by_time
from h5convert.plan.output import Plan
from h5convert.plan.preflight import preflight
from h5convert.plan.roles import dataset_bytes
from h5convert.plan.select import with_casts
from h5convert.plan.summary import summarize

ON_COLOURS = "if red and blue look swapped in `h5convert show OUT --png FILE`, as with ALOHA, use :image-bgr"
_LONGEST_OPTIONS = 600  # characters. Nobody reads, or pastes, a longer command.
_MOST_READINGS = 4
_MOST_MENDS = 12
_CONFIG = "h5convert.toml"
_SHORTEST_IMAGE = 26  # bytes: a WebP file of one pixel


class Subset(NamedTuple):
    """A few of very many roots, which are planned in the place of all; and the totals of all."""

    only: Mapping[str, Sequence[str]]  # the roots, by file
    counts: Mapping[str, int]  # of samples, segments and sources
    coverage: float


@dataclass(frozen=True)
class Reading:
    """One way to see the sources as samples, as the selection options that give it."""

    description: str  # follows "so many samples,"
    selector: Selector
    why: str
    score: float | None = None  # None if the files or the user have declared it, and -inf for a last resort
    warnings: Sequence[str] = ()  # about what it leaves out of the samples
    typed: Selector | None = None  # the options to type, if a convention supplies the others
    subset: Subset | None = None
    doubt: str = ""  # why plain `convert` must not take it unasked
    kind: str = ""  # of a reading by structure: what stays the same when more files of the same layout are added
    is_flat: bool = False  # whether its samples are simply the rows of the datasets


@dataclass(frozen=True, kw_only=True)
class PlannedReading(Reading):
    """A reading that works. Its selector has gained any remedy that planning needed, such as `--ragged`."""

    unplanned: Reading
    plan: Plan
    first_root: Root
    arguments: Sequence[str]  # the sources
    options: Sequence[str]  # as they are typed
    mend_doubt: str = ""  # why one of those remedies must not be applied unasked

    @property
    def command(self) -> list[str]:
        """The words of its command, without the program and the output."""
        return ["convert", *self.arguments, *self.options]

    def spelled_out(self) -> "PlannedReading":
        """Return it with options that choose these samples, for when plain `convert` would not."""
        if self.typed and self.typed.chooses_samples:
            return self
        selector = self.selector if self.selector.chooses_samples else replace(self.selector, root=("/",))
        skip_bad = [word for word in self.options[-1:] if word == "--skip-bad"]
        return replace(self, options=[*selector.arguments(), *skip_bad], selector=selector)

    @property
    def is_long(self) -> bool:
        return len(shell_command(self.options)) > _LONGEST_OPTIONS

    @property
    def summary(self) -> dict[str, Any]:
        return summarize(self.plan.manifest) | dict(self.subset.counts if self.subset else {})

    @property
    def scale(self) -> float:
        """How many times as large as the plan the output will be. It is 1 unless only a subset was planned."""
        return float(self.summary["samples"] / self.plan.manifest.samples)

    def command_line(self, given: Selector, out: str, is_first: bool) -> str:
        """Return its command for a shell. If the best reading has too many options, they go through a config file."""
        if not self.is_long or not is_first:
            return shell_command(["h5convert", *self.command, "-o", out])
        save = shell_command(["h5convert", "inspect", *self.arguments, *given.arguments(), "--config-out", _CONFIG])
        return f"{save} && {shell_command(['h5convert', 'convert', '--config', _CONFIG, '-o', out])}"


def plan_readings(sources: Sources, readings: Iterable[Reading], skip_bad: bool) -> list[PlannedReading]:
    """Return the first few readings that work. If none does, raise the refusal of the first."""
    working: dict[Selector, PlannedReading] = {}
    problem, warning = None, ""
    for reading in readings:
        if working and reading.score == -math.inf:
            break
        try:
            planned = _plan_with_remedies(sources, reading, skip_bad)
        except Refused as refusal:
            if not (working or problem):
                if reading.score is None:
                    raise  # the next best would hide the problem behind samples that mean something else
                problem = refusal
                warning = f"it seems to have samples, {reading.description}, but cannot be read so: {refusal}"
            continue
        if problem and not working:
            warning = warning.rstrip(".")
            planned = replace(planned, warnings=[warning, *planned.warnings], mend_doubt=warning)
        first_is_doubtful = len(working) == 1 and any(each.doubt or each.mend_doubt for each in working.values())
        if not (working and planned.is_long) or first_is_doubtful:
            working.setdefault(planned.selector, planned)
        if len(working) == _MOST_READINGS:
            break
    if problem and not working:
        raise problem
    return list(working.values())


def _plan_with_remedies(sources: Sources, reading: Reading, skip_bad: bool) -> PlannedReading:
    """Plan a reading, and follow each refusal that knows its own remedy until that succeeds."""
    selector, only = reading.selector, reading.subset.only if reading.subset else None
    roots = (root for scan in with_data(sources.scan(selector, only)) for root in scan.roots)
    first = next((root.nodes for root in roots if root.nodes), {})
    main = max(first, key=lambda name: (bool(first[name].shape), dataset_bytes(first[name])), default="")
    doubt = ""
    for _ in range(_MOST_MENDS):
        try:
            return _plan(sources, reading, selector, skip_bad, doubt)
        except FixableRefusal as refusal:
            # Files whose flat rows differ in shape or type may as well not belong together.
            if not (doubt or reading.doubt) and (reading.is_flat or not refusal.is_harmless):
                doubt = str(refusal).rstrip(".")
            if any(main in root.nodes for scan in sources.scan(refusal.selector, only) for root in scan.roots):
                selector = refusal.selector
            elif not selector.skip_incomplete:  # rather leave out what lacks the main data than make side arrays of it
                selector = replace(selector, skip_incomplete=True)
                doubt = str(refusal).rstrip(".")
            else:
                raise
    return _plan(sources, reading, selector, skip_bad, doubt)


def _plan(sources: Sources, reading: Reading, selector: Selector, skip_bad: bool, doubt: str) -> PlannedReading:
    """Plan a reading with this selector, from metadata alone. No value is read."""
    scans = sources.scan(selector, reading.subset.only if reading.subset else None)
    found = sources.found_with(selector)
    survey = preflight(scans, selector, skip_bad, sources.declarations(scans))
    survey.acceptance.refuses = False
    sort_by_time(survey, found.arguments)
    try:
        plan = make_plan(survey, found.names, Options(selector), None)
    except FixableRefusal:
        if survey.acceptance.standing:  # the misfit follows from that, and a cast or --ragged would only hide it
            raise Refused(survey.acceptance.refusal()) from None
        raise
    # What a convention supplies is not typed, unless a remedy had to change more than a flag.
    flags = {name: getattr(selector, name) for name in ("ragged", "skip_incomplete", "genes")}
    is_supplied = replace(reading.selector, **flags) == selector
    typed = replace(reading.typed, **flags) if reading.typed and is_supplied else selector
    warnings = [*reading.warnings, *survey.warnings]
    if survey.acceptance.standing:
        warnings.insert(0, f"`convert` refuses this: {survey.acceptance.refusal()}")
    if found.unpaired:
        warnings.insert(0, f"left out, with no partner: {some([short_path(each.file) for each in found.unpaired], 8)}")
    return PlannedReading(
        **vars(replace(reading, selector=selector, warnings=warnings)),
        unplanned=reading,
        plan=plan,
        first_root=survey.scans[0].roots[0],
        arguments=sources.short_arguments,
        options=typed.arguments() + (["--skip-bad"] if skip_bad else []),
        mend_doubt=doubt,
    )


def with_images(sources: Sources, planned: PlannedReading, skip_bad: bool) -> PlannedReading | None:
    """Plan a reading again with `:image` for the fields that hold image files. Return None if it has none."""
    selector, root = planned.selector, planned.first_root
    nodes = {name: root.nodes[name] for name in planned.plan.manifest.fields}
    uncast = {name: node for name, node in nodes.items() if node.spec < 0 or not selector.specs[node.spec].cast}
    names = [name for name, node in uncast.items() if holds_images(node)]
    if not names:
        return None
    cast = "image-bgr" if _is_from_aloha(root, names) else "image"
    side_arrays = [name for name in root.nodes if name not in nodes]
    mended = with_casts(selector, nodes, side_arrays, dict.fromkeys(names, cast))
    if mended is None:
        return None
    # Padding differs from file to file, and that may be all that was ragged.
    doubt = planned.mend_doubt or planned.doubt
    with contextlib.suppress(Refused):
        again = replace(planned.unplanned, selector=replace(mended, ragged=False), typed=None, doubt=doubt)
        return _plan_with_remedies(sources, again, skip_bad)
    return None


def holds_images(node: Node) -> bool:
    """Return whether a node's first value begins as a JPEG, PNG or WebP file does."""
    leaf = node.leaf
    is_numbers = leaf.element == "number"
    if leaf.dtype != "|u1" or node.structure or 0 in node.shape or not node.placement.allows_a_glimpse:
        return False
    if (node.shape or (0,))[-1] < _SHORTEST_IMAGE if is_numbers else 0 < leaf.width < _SHORTEST_IMAGE:
        return False
    box = tuple(range(1) for _ in node.shape)
    with contextlib.suppress(Refused), Reader() as reader:  # the conversion will say what is wrong
        if is_numbers:
            return bool(images.format_of(reader.read(node, (*box[:-1], range(images.SIGNATURE_BYTES))).tobytes()))
        return bool(images.format_of(bytes(reader.read(node, box).item()[: images.SIGNATURE_BYTES])))
    return False


def _is_from_aloha(root: Root, names: list[str]) -> bool:
    """Return whether ALOHA recorded these images. It hands RGB frames to OpenCV as BGR, so red and blue are swapped."""
    attrs = json.loads((root.attrs or {}).get("/", "{}"))
    return bool(attrs.get("compress")) and all("observations/images/" in root.nodes[name].path for name in names)
