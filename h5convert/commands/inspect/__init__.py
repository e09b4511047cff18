"""What `h5convert inspect` finds: what is inside, why it loads slowly, and the command to run."""

from collections.abc import Sequence
from typing import Any

from h5convert.commands.inspect.diagnose import diagnose
from h5convert.commands.inspect.outline import differences, outline
from h5convert.errors import Refused
from h5convert.events import Listener
from h5convert.execute.survey import scan_sources, young_gc_only
from h5convert.execute.workers import Workers
from h5convert.hdf5.discover import discover
from h5convert.layouts.advice import Adviser
from h5convert.model.selector import Selector
from h5convert.plan.summary import summarize


def inspect(arguments: Sequence[str], selector: Selector, workers: Workers, listener: Listener) -> dict[str, Any]:
    """Without selection options it works out the layout. With some, it checks and completes them."""
    found = discover(arguments, selector)
    with young_gc_only():
        scans = scan_sources(found, Selector(exclude=selector.exclude), workers, listener)
        readable = [scan for scan in scans if not scan.unreadable]
        if not readable:
            raise Refused("\n".join(str(error) for scan in scans for error in scan.bad))
        adviser = Adviser(arguments, found, scans, workers, listener)
        best, *others = adviser.suggestions(selector)
    planned = (
        summarize(best.plan.manifest) | {"bytes": best.plan.nbytes, "shards": best.plan.shards} if best.plan else {}
    )
    return {
        "files": len(scans),
        "ignored_files": found.ignored,
        "tree": outline(readable),
        "differences": differences(readable, found.names),
        "bad": [str(error) for scan in scans for error in scan.bad],
        "layout": best.layout,
        "skipped": [item._asdict() for scan in readable for item in scan.skipped],
        **planned,
        "warnings": [*found.warnings, *best.warnings],
        "diagnosis": diagnose(best.plan, len(readable)) if best.plan else [],
        "problem": best.problem,
        "command": best.command if best.plan else None,
        "alternatives": [{"layout": each.layout, "command": each.command} for each in others],
    }
