"""An output gives nobody access whom one of its inputs denies it. A bucket's own policy decides for a bucket."""

from collections.abc import Iterable

from h5convert import storage
from h5convert.model.globs import groups_above
from h5convert.output.record import load_record
from h5convert.output.workspace import Workspace
from h5convert.storage.access import denied_by, deny


def restrict_folders(workspace: Workspace, inputs: Iterable[str]) -> int:
    """Close the output's folder, which guards all that is written into it. Returns the bits that were denied."""
    if not workspace.storage.is_local:
        return 0
    bits = denied_by((file for file in dict.fromkeys(inputs) if not storage.is_url(file)), workspace.work)
    deny([workspace.out, workspace.work], bits)
    return bits


def restrict_files(workspace: Workspace, inputs: Iterable[str]) -> None:
    """Close each of its files as well, so that a copy of one is as private."""
    bits = restrict_folders(workspace, inputs)
    if bits and (record := load_record(workspace)):
        folders = {folder for name in record.files for folder in groups_above(f"/{name}")}
        names = [*record.files, *(folder[1:] for folder in folders)]
        deny([*map(workspace.location, names), workspace.record, workspace.lock, workspace.staging.folder], bits)
