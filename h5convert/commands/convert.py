"""convert(): discover, and stop if nothing changed; else scan, plan, reconcile, run tasks and commit."""

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from h5convert.common.words import parse_size
from h5convert.errors import Failed, InvalidArgument
from h5convert.events import Listener, Report
from h5convert.model.options import Options, Resources
from h5convert.model.selector import Selector, Several, one_of, several
from h5convert.output.commit import finish_commit
from h5convert.output.conversion import Conversion
from h5convert.output.workspace import Workspace

if TYPE_CHECKING:
    from concurrent.futures import Executor

Path = str | os.PathLike[str]


def convert(
    sources: Path | Iterable[Path],
    out: Path,
    *,
    fields: Several = None,
    keep: Several = None,
    exclude: Several = None,
    root: Several = None,
    sample: str | None = None,
    segments: str | None = None,
    axis: int | None = None,
    ragged: bool = False,
    decode: bool = False,
    skip_incomplete: bool = False,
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
    fingerprint: str = "stat",
    depfile: Path | None = None,
    skip_bad: bool = False,
    scheduler: str | None = None,
    executor: "Executor | None" = None,
    listener: Listener | None = None,
) -> Report:
    """Convert HDF5 files, folders or globs into shards in `out`. The keywords are the command's options.

    `executor` runs the tasks in place of local processes, and `listener` hears progress and warnings.
    Raises H5ConvertError. With `check`, a stale output is no error: see `Report.up_to_date`.
    """
    arguments = [os.fspath(each) for each in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    target = os.path.expanduser(os.fspath(out))
    selector = Selector(
        several(fields),
        several(keep),
        several(exclude),
        several(root),
        sample,
        segments,
        axis,
        ragged,
        decode,
        skip_incomplete,
    )
    space, listener = Workspace(target), listener or Listener()
    options = Options.parse(selector, space.out, format, codec, shard_size, chunk_size, stats, skip_bad)
    resources = Resources(jobs, parse_size("1GiB" if memory is None else memory, "--memory"), executor, scheduler)
    one_of("--fingerprint", fingerprint, "stat", "content")
    if not target:
        raise InvalidArgument("-o is empty. Name the folder to write.")
    if check and (force or dry_run):
        raise InvalidArgument("--check only reports. Use it without --force and --dry-run.")

    try:
        space.check_ours()
        with contextlib.nullcontext() if check or dry_run else space.locked(listener):
            if not (check or dry_run) and finish_commit(space):
                listener.note("finished a commit that had been cut short")
            by_content, rules = fingerprint == "content", None if depfile is None else os.fspath(depfile)
            conversion = Conversion(arguments, target, space, options, by_content, force, rules, listener)
            if check:
                return conversion.report
            if dry_run or not conversion.report.up_to_date:
                from h5convert.commands.update import update  # numpy and h5py load only when there is work

                update(conversion, resources, dry_run)
            if not dry_run:
                conversion.satisfy_make()
            return conversion.report
    except OSError as error:
        raise Failed(
            f"{error.filename2 or error.filename or space.out}: {error.strerror or error}. "
            "Mend that, and run the command again: it resumes where it stopped."
        ) from error
    except MemoryError as error:
        raise Failed(f"{space.out}: out of memory. Run the command again with a lower --memory.") from error
