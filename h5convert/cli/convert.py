"""`h5convert convert`."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

import h5convert
from h5convert import storage
from h5convert.cli.console import Console
from h5convert.cli.options import argument
from h5convert.cli.render import losses, table
from h5convert.commands.convert import OPTIONS
from h5convert.common.words import count
from h5convert.events import Report

EXAMPLES = """
h5convert convert raw/ -o shards
h5convert convert 'raw/*.h5' -o shards.zarr -f image -f label:int64
h5convert convert demos.h5 -o shards --root 'data/*' --stats actions:0
h5convert convert raw/ -o shards --transform prep.py:resize --shuffle
h5convert convert --config job.toml
h5convert convert -o shards    # again, as it was made
"""

SHARED = tuple(OPTIONS)

_MOST_REASONS = 10

Sources = Annotated[
    list[str] | None,
    argument("[SRC...]", "HDF5 files, folders to search, quoted globs or URLs. With none: again, as OUT was made."),
]


def run(terminal: Console, sources: Sources = None, **options: Any) -> int:
    """Convert HDF5 files into shards.

    Running it again resumes, updates, or does nothing.
    """
    started = time.monotonic()
    given = {name: value for name, value in options.items() if value is not None and value is not False and value != []}
    in_force = given
    if "config" in given:
        from h5convert.commands.config import load_config

        in_force = load_config(given["config"], OPTIONS) | given  # convert() merges it too, but does not print
    check, dry_run = in_force.get("check", False), in_force.get("dry_run", False)
    if in_force.get("jobs") != 1 and "scheduler" not in in_force and not check:
        storage.expect_forks()
    report = h5convert.convert(sources or None, **given, listener=terminal)
    terminal.result(vars(report), _outcome(report, check, dry_run, time.monotonic() - started))
    return int(check and not report.up_to_date)


def _outcome(report: Report, check: bool, dry_run: bool, seconds: float) -> Iterator[str]:
    shard = f"{report.format} shard"
    if dry_run:
        yield f"{report.out}: would write {count(report.shards_to_write, shard)} and reuse {report.shards_reused:,}"
    elif report.up_to_date:
        yield f"{report.out} is up to date: {count(report.samples, 'sample')} in {count(report.shards, 'shard')}"
    elif check:
        yield f"{report.out} is out of date:"
        yield from table([[reason] for reason in report.reasons], _MOST_REASONS)
    else:
        written = count(report.shards_written, shard)
        yield f"{report.out}: wrote {written} and reused {report.shards_reused:,}, in {seconds:.1f} s"
        yield from losses(report.fields)
