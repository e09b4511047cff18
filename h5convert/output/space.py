"""Is there room for what a conversion will write?"""

from h5convert.common.words import format_size
from h5convert.errors import Refused
from h5convert.output.workspace import Workspace

_BEST_RATIO = 100  # more than this no codec is trusted to shrink data


def check_space(workspace: Workspace, nbytes: int, largest: str, compresses: bool, scratch: int = 0) -> list[str]:
    """Refuse what cannot fit. Returns a warning if that depends on compression.

    `largest` names the dataset that takes the most, and `scratch` is what lies uncompressed beside it until the end.
    """
    free = workspace.storage.free_space(workspace.out)
    if free is None or nbytes + scratch <= free:
        return []
    also = f" and {format_size(scratch)} of scratch files" if scratch else ""
    facts = f"{format_size(nbytes)}{also} are to be written, most for {largest}, and {format_size(free)} are free"
    if compresses and nbytes <= (free - scratch) * _BEST_RATIO:
        return [f"{workspace.out}: the disk may fill up: before compression {facts}"]
    raise Refused(
        f"{workspace.out}: not enough disk space: {facts}. Free some, give another -o, or select less with -f."
    )
