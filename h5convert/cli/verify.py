"""`h5convert verify`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from h5convert import storage
from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import (
    MAIN,
    Text,
    flag,
    option,
)
from h5convert.common.words import count, some
from h5convert.errors import listing

if TYPE_CHECKING:
    from h5convert.commands.verify import Verdict

EXAMPLES = """
h5convert verify shards
h5convert verify shards --source
h5convert verify shards --source --transform prep.py:resize
"""

_MOST_PROBLEMS = 50


def verify(
    out: shared.Out,
    source: Annotated[bool, flag("--source", MAIN, "Also compare every value with the HDF5 files.")] = False,
    transform: Annotated[
        Text,
        option(
            "--transform",
            "FUNCTION",
            MAIN,
            "With --source, the FILE.py:NAME or MODULE:NAME that OUT was made with. It is applied again.",
        ),
    ] = None,
    jobs: shared.JobCount = None,
    memory: shared.Memory = None,
    scheduler: shared.Scheduler = None,
    storage_options: shared.StoragePairs = None,
    json: shared.JsonFlag = False,
    quiet: shared.QuietFlag = False,
    debug: shared.DebugFlag = False,
) -> None:
    """Check an output's checksums and statistics.

    It reads every file, past any cache, and checks that linked sources are unchanged. With --source it also compares
    every value with what h5py reads. The exit code is 1 if anything is wrong.
    """
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.verify import verify_output
        from h5convert.execute.pools import start_workers

        settings = storage.parse_options(storage_options or [])
        resources = shared.resources_for_reading(jobs, memory, scheduler)
        with start_workers(resources) as workers:
            verdict = verify_output(out, source, workers, resources.memory, terminal, transform, settings)
        terminal.result(vars(verdict), _lines(verdict, transform))
        if not verdict.ok:
            terminal.error(_complaint(verdict))
    sys.exit(int(not verdict.ok))


def _lines(verdict: "Verdict", transform: str | None) -> Iterator[str]:
    if not verdict.ok:
        return
    findings = [f"{count(verdict.files, 'file')} match their checksums"]
    if verdict.stats:
        findings.append("its statistics are right")
    if verdict.source:
        origin = "what the transform makes of its source" if transform else "its source"
        loss = f", but for what JPEG loses in {some(verdict.lossy)}" if verdict.lossy else ""
        findings.append(f"every value equals {origin} in {verdict.source_folder}{loss}")
    if len(findings) > 1:
        findings[-1] = f"and {findings[-1]}"
    yield f"{verdict.out} is intact: {', '.join(findings)}"


def _complaint(verdict: "Verdict") -> str:
    headline = f"{verdict.out} has {count(len(verdict.problems), 'problem')}"
    if verdict.source:
        headline += f", against the sources in {verdict.source_folder}"
    problems = verdict.problems[:_MOST_PROBLEMS]
    if len(verdict.problems) > len(problems):
        problems.append(f"... and {len(verdict.problems) - len(problems):,} more; --json lists them all")
    return listing(f"{headline}:", problems, "Run `h5convert convert` again; with --force, if it finds nothing to do.")
