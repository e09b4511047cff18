"""`h5convert inspect`. render_inspect.py has its text."""

import sys
from typing import Annotated

from h5convert.cli import options as shared
from h5convert.cli.console import console
from h5convert.cli.options import MAIN, argument, option
from h5convert.cli.render_inspect import inspection
from h5convert.common.words import shell_command
from h5convert.errors import Refused
from h5convert.model.selector import Selector, several

EXAMPLES = """
h5convert inspect raw/
h5convert inspect demos.h5 --root 'data/*'    # check a selection
h5convert inspect raw/ --config-out job.toml
"""

Sources = Annotated[list[str], argument("SRC...", "HDF5 files, folders to search, quoted globs or URLs.")]
ConfigOut = Annotated[
    str | None,
    option("--config-out", group=MAIN, metavar="FILE", help="Save the suggested command, for `convert --config`."),
]


def run(
    sources: Sources,
    config_out: ConfigOut = None,
    fields: shared.Fields = None,
    keep: shared.Keep = None,
    exclude: shared.Exclude = None,
    root: shared.Root = None,
    sample: shared.Sample = None,
    segments: shared.Segments = None,
    axis: shared.Axis = None,
    ragged: shared.Ragged = False,
    decode: shared.Decode = False,
    skip_incomplete: shared.SkipIncomplete = False,
    jobs: shared.Jobs = None,
    memory: shared.Memory = None,
    storage_options: shared.StorageOptions = None,
    json: shared.Json = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Show what is in HDF5 files, and the command to run.

    It works out what a sample is, and says why the files load slowly.
    """
    with console(json, quiet, debug) as terminal:
        from h5convert.commands.config_out import check_replaceable, save_config
        from h5convert.commands.inspect import inspect
        from h5convert.execute.pools import start_workers

        shared.register_storage(sources, storage_options)
        selector = Selector(
            fields=several(fields),
            keep=several(keep),
            exclude=several(exclude),
            root=several(root),
            sample=sample,
            segments=segments,
            axis=axis,
            ragged=ragged,
            decode=decode,
            skip_incomplete=skip_incomplete,
        )
        if config_out is not None:
            check_replaceable(config_out)
        with start_workers(shared.resources_for_reading(jobs, memory)) as workers:
            found = inspect(sources, selector, workers, terminal)

        if config_out is not None and found["command"]:
            save_config(found["command"], config_out)
            terminal.note("saved the command for: " + shell_command(["h5convert", "convert", "--config", config_out]))
        terminal.result(found, inspection(found))
        if found["problem"]:
            terminal.error(found["problem"])
    if found["problem"]:
        sys.exit(Refused.exit_code)
