"""`h5convert convert`. The whole pipeline is `_run`; commands/steps.py has its steps."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from h5convert import storage
from h5convert.commands.keywords import parse_request
from h5convert.errors import BadSource, Failed
from h5convert.events import Listener, Report
from h5convert.hdf5.discover import Found, discover
from h5convert.model.request import Request
from h5convert.model.selector import Several
from h5convert.output.finish import finish_unchanged
from h5convert.output.record import RECORD_VERSION
from h5convert.output.status import Status, assess
from h5convert.output.workspace import Workspace, refuse_foreign_folder

if TYPE_CHECKING:
    from concurrent.futures import Executor

PathOrUrl = str | os.PathLike[str]


def convert(
    sources: PathOrUrl | Iterable[PathOrUrl] | None = None,
    out: PathOrUrl | None = None,
    *,
    fields: Several = None,
    keep: Several = None,
    exclude: Several = None,
    root: Several = None,
    sample: str | None = None,
    segments: str | None = None,
    axis: int | None = None,
    ragged: bool = False,
    format: str | None = None,
    codec: str | None = None,
    shard_size: int | str | None = None,
    chunk_size: int | str | None = None,
    stats: Several = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    check: bool = False,
    dry_run: bool = False,
    force: bool = False,
    fingerprint: str | None = None,
    depfile: PathOrUrl | None = None,
    skip_bad: bool = False,
    scheduler: str | None = None,
    executor: "Executor | None" = None,
    listener: Listener | None = None,
    decode: bool = False,
    skip_incomplete: bool = False,
    transform: str | Callable[..., Any] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    config: PathOrUrl | None = None,
    wait: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    depends: PathOrUrl | Iterable[PathOrUrl] | None = None,
) -> Report:
    """Convert HDF5 files into shards. Called again, it resumes, updates, or does nothing.

    `sources` are files, folders, globs or URLs; without them, `out` is made again as it was before. `out` is a
    folder or a URL. The other keywords are the options of `h5convert convert`, which its `--help` explains, and:

    - `transform` may be the function itself.
    - `executor` runs the tasks in place of local processes.
    - `listener` hears progress and warnings.

    Returns a `Report`, and raises `H5ConvertError`. With `check`, a stale output is no error: see `Report.up_to_date`.
    """
    keywords = dict(locals())  # first, while the parameters are all the locals there are
    try:
        with storage.forgetting_options():
            return _run(parse_request(keywords), listener or Listener())
    except OSError as error:
        place = error.filename2 or error.filename or out
        remedy = "Mend that, and run the command again: it resumes where it stopped."
        raise Failed(f"{place}: {str(error.strerror or error).rstrip('.')}. {remedy}") from error
    except MemoryError as error:
        raise Failed(f"{out}: out of memory. Run the command again with a lower --memory.") from error


def _run(request: Request, listener: Listener) -> Report:
    """discover -> is it stale? -> scan -> plan -> prepare -> reconcile -> write -> commit"""
    started = time.time_ns()
    workspace = Workspace(request.out)
    refuse_foreign_folder(workspace)
    found = discover(request.arguments, request.options.selector, request.out, request.start, request.depends)
    status = assess(request, workspace, found, listener)
    if status.is_current and status.record.version < RECORD_VERSION:
        from h5convert.commands.review import reviewed

        status = reviewed(request, workspace, found, status)
    if request.check or (status.is_current and not request.dry_run):
        return _without_work(request, workspace, found, status)

    from h5convert.commands import steps  # numpy and h5py load only now that there is work

    with steps.taking_turn(request, workspace, found, status, listener) as (lock, status_now):
        if status_now.is_current and not request.dry_run:  # another conversion has just done it
            return _without_work(request, workspace, found, status_now)
        with steps.starting(request, workspace, found, status_now, listener) as conversion:
            interpretation = steps.scan(conversion)
            while True:
                try:
                    planned = steps.plan(conversion, interpretation)
                    if lock is None:  # only a dry run has none
                        return steps.dry_run(conversion, planned)
                    planned = steps.prepare(conversion, planned)
                    stock = steps.reconcile(conversion, planned)
                    written = steps.write(conversion, planned, stock)
                    return steps.commit(conversion, lock, planned, written, started)
                except BadSource as error:  # some damage shows only when the values are read
                    interpretation = steps.skip_or_raise(conversion, interpretation, error)


def _without_work(request: Request, workspace: Workspace, found: Found, status: Status) -> Report:
    if not status.is_current:
        return Report(request.target, ignored_files=found.ignored, reasons=status.reasons)
    if not request.check:
        finish_unchanged(request, workspace, found, status)
    summary = status.record.summary
    return Report(
        request.target, ignored_files=found.ignored, up_to_date=True, shards_reused=summary["shards"], **summary
    )
