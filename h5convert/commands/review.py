"""Whether an output of an earlier release is what this one would make of the same sources.

Earlier releases misread some files, and joined others that disagree. Only the sources can tell whether these are
such, so they are planned once more. The first conversion that may write the record notes that this was done.
"""

from h5convert.commands import steps
from h5convert.errors import Refused
from h5convert.events import Silent
from h5convert.hdf5.find.discover import Found
from h5convert.model.options import Request
from h5convert.output.status import Status
from h5convert.output.workspace import Workspace


def reviewed(request: Request, workspace: Workspace, found: Found, status: Status) -> Status:
    """The status of an output that is current in all else."""
    with steps.starting(request._replace(dry_run=True), workspace, found, status, Silent()) as conversion:
        try:
            planned = steps.plan(conversion, steps.scan(conversion))
        except Refused as refusal:
            return status._replace(reasons=[f"an earlier h5convert took sources that this one refuses: {refusal}"])

    planned_output, record = planned.planned_output, status.record
    has_same_shards = all(slot.key in record.shards for slot in planned_output.slots() if slot.is_data)
    if not has_same_shards or list(planned_output.manifest.fields) != list(record.summary["fields"]):
        return status._replace(reasons=["an earlier h5convert read its sources differently"])
    if planned.disagreements:
        return status._replace(reasons=["an earlier h5convert did not say that its sources disagree"])
    return status
