"""Checks the scans before any work: refuses bad sources and options that do not fit, and gathers warnings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from h5convert.common.words import count, short_path, some
from h5convert.errors import BadSource, Refused, Skipped, listing
from h5convert.model.catalog import Mistake, Root, Scan
from h5convert.model.labels import Declarations
from h5convert.model.selector import ALL_ATTRIBUTES, FixableRefusal, Selector
from h5convert.plan.agreement import Acceptance, Objection
from h5convert.plan.roles import Axes, Role, by_length

BAD_SOURCE = "bad source: "  # how the record of a source that was left out begins
_MOST_MISTAKES = 10  # in a message


@dataclass
class Survey:
    """The sources that can be converted, and what the user should know about them."""

    scans: list[Scan]
    skipped: list[Skipped]
    warnings: list[str]
    declared: Declarations
    filtered: int  # the roots that fail a --where
    acceptance: Acceptance
    notes: list[str] = field(default_factory=list)

    def weigh(self, findings: Iterable[Objection | str]) -> None:
        """Keep the warnings among these findings, and refuse the objections that `--accept` does not overrule."""
        findings = list(findings)
        self.warnings += [each for each in findings if isinstance(each, str) and each not in self.warnings]
        self.acceptance.require(each for each in findings if isinstance(each, Objection))


def preflight(scans: Sequence[Scan], selector: Selector, skip_bad: bool, declared: Declarations) -> Survey:
    """Return a survey of the usable sources. A refusal names every bad source, and every option that does not fit."""
    for scan in scans:
        _mark_if_empty(scan)
    bad = [scan for scan in scans if scan.bad]
    good = [scan for scan in scans if not scan.bad]
    mistakes = _folded(mistake for scan in good for mistake in scan.mistakes)
    if bad and not (skip_bad and good):
        raise _refusal_of_bad(bad, good, mistakes)
    failing = [value for scan in good for value in scan.filtered]
    if not failing and not any(scan.roots for scan in good):  # all are incomplete, which is rather a mistyped name
        mistakes += _folded(root.mistake for scan in good for root in scan.incomplete)
    if mistakes:
        refusal = _refusal_of_options(mistakes)
        mended = next((mistake.mended for scan in good for mistake in scan.mistakes), None)
        raise FixableRefusal(str(refusal), mended) if mended else refusal

    skipped = [Skipped(scan.file, scan.bad[0].path, BAD_SOURCE + scan.bad[0].cause) for scan in bad]
    skipped += dict.fromkeys(item for scan in good for item in scan.skipped)
    if failing and not any(scan.roots for scan in good):
        raise Refused(
            f"{some([short_path(scan.file) for scan in good], 2)}: no segment passes "
            f"{' and '.join(map(repr, selector.where))}: {some(list(dict.fromkeys(failing)))}. "
            "Mend --where, or leave it out."
        )
    _check_globs(good, selector)
    warnings = _warnings(good)
    good = [scan for scan in good if scan.roots or scan.incomplete]
    if selector.skip_incomplete:
        good, incomplete = without_incomplete(good, selector)
        skipped += incomplete
        if not good:
            problems = [f"{short_path(item.file)}: {item.path}: {item.reason}" for item in incomplete[:_MOST_MISTAKES]]
            raise Refused(listing("no segment has all the fields:", problems, "Name fewer of them with -f."))
    return Survey(good, skipped, warnings, declared, len(failing), Acceptance(selector.accept))


def _mark_if_empty(scan: Scan) -> None:
    if scan.bad or scan.mistakes or scan.incomplete or scan.filtered:
        return
    if any(root.nodes or root.kept for root in scan.roots):
        return
    cause = "it holds no data to convert"
    if scan.skipped:
        cause += f" ({some([f'{item.path}: {item.reason}' for item in scan.skipped], 3)})"
    scan.bad.append(BadSource(scan.file, "", f"{cause}."))


def _folded(mistakes: Iterable[Mistake]) -> list[str]:
    """Return each distinct mistake once, with the files that it concerns."""
    files: dict[str, dict[str, None]] = {}
    for file, message, _ in mistakes:
        names = files.setdefault(message, {})
        if file:
            names[short_path(file)] = None
    return [f"{some(list(names), 2)}: {message}" if names else message for message, names in files.items()]


def _refusal_of_bad(bad: Sequence[Scan], good: Sequence[Scan], mistakes: list[str]) -> Refused:
    problems = [*dict.fromkeys(str(error) for scan in bad for error in scan.bad), *mistakes[:_MOST_MISTAKES]]
    if not good and len(problems) == 1:
        return Refused(problems[0])
    headline = f"{len(bad):,} of {count(len(bad) + len(good), 'source')} cannot be converted:"
    return Refused(listing(headline, problems, "Mend them, or leave those files out with --skip-bad." if good else ""))


def _refusal_of_options(mistakes: list[str]) -> Refused:
    if len(mistakes) == 1:
        return Refused(mistakes[0])
    rest = len(mistakes) - _MOST_MISTAKES
    more = f"... and {rest:,} more" if rest > 0 else ""
    return Refused(listing("the options do not fit the sources:", mistakes[:_MOST_MISTAKES], more))


def _unmatched(scans: Sequence[Scan], option: str, globs: Iterable[str]) -> list[str]:
    return [glob for glob in globs if not any((option, glob) in scan.matched for scan in scans)]


def _check_globs(scans: Sequence[Scan], selector: Selector) -> None:
    for option, globs in (("--root", selector.root), ("--keep", selector.keep), ("--exclude", selector.exclude)):
        for glob in _unmatched(scans, option, (glob for glob in globs if glob != ALL_ATTRIBUTES)):
            hint = scans[0].hints.get(glob, "`h5convert inspect` shows what is there.")
            files = some([short_path(scan.file) for scan in scans], 2)
            raise Refused(f"{option} {glob!r} matches nothing in {files}. {hint}")


def _warnings(scans: Sequence[Scan]) -> list[str]:
    warnings = [warning for scan in scans for warning in scan.warnings]
    if outside := list(dict.fromkeys(path for scan in scans for path in scan.outside)):
        warnings.append(f"not converted, because it lies outside --root: {some(outside)}")
    return list(dict.fromkeys(warnings))


def without_incomplete(scans: Sequence[Scan], selector: Selector) -> tuple[list[Scan], list[Skipped]]:
    """Leave out the roots that lack a field.

    Return the scans that have a root left, and a record of what was left out.
    """
    required = _required([root for scan in scans for root in scan.roots], selector)
    remaining = []
    skipped = []
    for scan in scans:
        skipped += [_record(scan.file, root.path, root.lacks) for root in scan.incomplete]
        roots = []
        for root in scan.roots:
            if lacks := [name for name in required if name not in root.nodes]:
                skipped.append(_record(scan.file, root.path, lacks))
            else:
                roots.append(root)
        if roots:
            remaining.append(replace(scan, roots=roots))
    return remaining, skipped


def _required(roots: Sequence[Root], selector: Selector) -> list[str]:
    """Return the fields that at least half of the roots have. To require a rarer one would drop most of the data."""
    counts = Counter(name for root in roots for name in root.nodes)
    usual = [name for name, count in counts.items() if len(roots) <= 2 * count < 2 * len(roots)]
    axes = Axes(selector)
    if selector.fields or not axes.has_rows:
        return usual

    def is_field(name: str) -> bool:
        holder = next(root for root in roots if name in root.nodes)
        return by_length(axes, holder)[name] is not Role.SIDE

    return list(filter(is_field, usual))


def _record(file: str, path: str, lacks: Sequence[str]) -> Skipped:
    return Skipped(file, path, f"incomplete: it lacks {some([repr(name) for name in lacks])}")
