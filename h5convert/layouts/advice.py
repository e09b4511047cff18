"""Works out selection options, and proves each suggestion by planning it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h5convert.common.words import shell_command, short_path
from h5convert.errors import Refused, listing
from h5convert.events import Listener
from h5convert.execute.survey import make_plan, preflight, scan_sources
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import Found
from h5convert.hdf5.read import Reader
from h5convert.layouts.guesses import Datasets, Layout, datasets_of, length, recognise
from h5convert.model import globs
from h5convert.model.boxes import crop
from h5convert.model.catalog import Node, Scan
from h5convert.model.options import Options
from h5convert.model.selector import Mendable, Selector
from h5convert.model.syntax import escape
from h5convert.plan.output import Plan
from h5convert.plan.roles import dataset_bytes

_FLAG = re.compile(r"(is_)?(terminals?|timeouts?|dones?|terminat(ed|ions?)|truncat(ed|ions?)|last|(episode_)?ends?)")
_BOUNDARY = re.compile(r".*(episode|traj|demo|seq|ends|len).*")
_MOST_OFFSETS = 10_000_000
_MOST_MENDS = 12


class Suggestion(NamedTuple):
    layout: str
    command: list[str]
    plan: Plan | None
    problem: str | None = None
    warnings: Sequence[str] = ()


class Adviser:
    def __init__(
        self, arguments: Sequence[str], found: Found, scans: list[Scan], workers: Workers, listener: Listener
    ) -> None:
        """`scans` were made with the default options."""
        self._arguments, self._found, self._workers, self._listener = arguments, found, workers, listener
        self._scans = scans
        self._readable = [scan for scan in scans if not scan.unreadable and any(root.nodes for root in scan.roots)]
        unreadable = (error.path for scan in self._readable for error in scan.bad)
        self._unreadable = tuple(dict.fromkeys(map(globs.escape, unreadable)))

    def suggestions(self, given: Selector) -> list[Suggestion]:
        """The best first. Only that one may be without a plan, if nothing works."""
        chosen = given != Selector(exclude=given.exclude)
        layouts = [Layout("as selected", given, True)] if chosen else self._layouts()
        excluded = given.exclude + self._unreadable * (not given.fields)
        tried = [self._try(each.description, replace(each.selector, exclude=excluded)) for each in layouts]
        return list({tuple(each.command): each for each in tried if each.plan}.values()) or tried[:1]

    def check_defaults(self, out: str) -> list[str]:
        """Refuse a layout that they plainly miss, for training on one episode by accident is worse than an error."""
        layouts = list(recognise(self._readable))
        if missed := next((layout for layout in layouts if layout.plain), None):
            best = self._try(missed.description, self._with_labels(missed).selector)
            headline = f"{short_path(self._readable[0].file)}: this is {best.layout}, not flat rows. Run instead:"
            remedy = "`h5convert inspect` explains it. To take the file as flat rows all the same, add --root /"
            raise Refused(listing(headline, [shell_command(["h5convert", *best.command, "-o", out])], remedy))
        hint = "is taken as flat rows, but looks like {}; see `h5convert inspect`"
        return [
            f"{short_path(self._readable[0].file)} {hint.format(each.description)}" for each in layouts if each.likely
        ]

    def _layouts(self) -> list[Layout]:
        flat = Layout("flat rows", Selector(), False)
        if not self._readable:
            return [flat]
        others = list(recognise(self._readable))
        datasets = datasets_of(self._readable[0])
        episodes = list(self._episodes(datasets))
        if any(each.plain for each in others):  # which the defaults would refuse
            flat = flat._replace(selector=Selector(root=("/",)))
            if others[0].selector.root:
                return [*(self._with_labels(each) for each in others), *[flat] * (len(datasets) < 64)]
        likely = [each for each in (*episodes, *others) if each.plain or each.likely]
        per_file = Layout("a file per sample", Selector(sample="segment"), False)
        rows = [length(max(datasets_of(scan).values(), key=dataset_bytes)) for scan in self._readable[:32]]
        lone = sum(length(node) == rows[0] for node in datasets.values()) == 1
        doubt = [per_file] * (len(self._readable) > 1 and lone)
        return [*likely, flat, *(each for each in (*episodes, *others) if each not in likely), *doubt]

    def _with_labels(self, layout: Layout) -> Layout:
        """The attributes of a dataset per sample are its labels, as far as each sample has them."""
        if not layout.description.startswith("a dataset per sample"):
            return layout
        attrs, pattern = self._readable[0].roots[0].attrs or {}, globs.levels(layout.selector.root[0])
        samples = [path for path in datasets_of(self._readable[0]) if globs.matches(pattern, globs.levels(path))]
        labels: set[tuple[str, type]] | None = None
        for path in samples:
            own = {(key, type(value)) for key, value in json.loads(attrs.get(path, "{}")).items()}
            labels = own if labels is None else labels & own
        names = sorted(key for key, kind in labels or () if kind in (bool, int, float, str) and key != "data")
        if not 0 < len(names) <= 4:
            return layout
        return layout._replace(selector=replace(layout.selector, fields=(".", *(f"@{escape(n)}" for n in names))))

    def _episodes(self, datasets: Datasets) -> Iterator[Layout]:
        rows = length(max(datasets.values(), key=dataset_bytes))
        numeric = {path[1:]: node for path, node in datasets.items() if node.leaf.element == "number" and node.shape}
        for name, node in numeric.items():
            if rows and (kind := _boundaries(name, node, rows)):
                yield Layout(f"episodes with {kind} in {name}", Selector(segments=f"{kind}:{escape(name)}"), True)
        flags = [
            name
            for name, node in numeric.items()
            if node.shape in ((rows,), (rows, 1)) and _FLAG.fullmatch(name.rpartition("/")[2].lower())
        ]
        if flags:
            selector = Selector(segments="ends:" + ",".join(map(escape, flags)))
            yield Layout(f"episodes that end at the flags in {' and '.join(flags)}", selector, True)

    def _try(self, layout: str, selector: Selector) -> Suggestion:
        skip_bad, problem = len(self._readable) < len(self._scans) and bool(self._readable), None
        for _ in range(_MOST_MENDS):
            sources = [f"./{each}" if each.startswith("-") else each for each in self._arguments]
            command = ["convert", *sources, *selector.arguments(), *["--skip-bad"] * skip_bad]
            try:
                survey = preflight(self._scan(selector), selector, skip_bad)
                plan = make_plan(survey, self._found.names, Options(selector), None)
                return Suggestion(layout, command, plan, None, survey.warnings)
            except Mendable as error:
                problem, selector = str(error), error.selector
            except Refused as error:
                problem = str(error)
                break
        return Suggestion(layout, command, None, problem)

    def _scan(self, selector: Selector) -> list[Scan]:
        if replace(selector, ragged=False) == Selector():
            return self._scans
        return scan_sources(self._found, selector, self._workers, self._listener)


def _boundaries(name: str, node: Node, rows: int) -> str | None:
    """The rule of `--segments` by which these integers cover all rows, if there is one."""
    plausible = node.shape[1:] in ((), (2,)) and 1 < node.shape[0] * len(node.shape) <= _MOST_OFFSETS
    if not plausible or node.shape[0] == rows or np.dtype(node.leaf.dtype).kind not in "iu":
        return None
    with Reader() as reader:
        values = reader.read(node, crop(node.shape).box).reshape(-1).astype(np.int64)
    steps, is_list = np.diff(values, prepend=0), len(node.shape) == 1
    if (steps >= 0).all() and values[-1] == rows:
        if not (steps[:1] if is_list else steps[::2]).any():  # it starts at 0, and ranges leave no gap
            return "offsets"
        if is_list and _BOUNDARY.fullmatch(name.lower()):
            return "stops"
    is_lengths = is_list and (values >= 0).all() and values.sum() == rows and _BOUNDARY.fullmatch(name.lower())
    return "lengths" if is_lengths else None
