"""The memory that processes use."""

import re
from collections.abc import Iterable
from pathlib import Path


def private_memory(pids: Iterable[int]) -> int | None:
    """Anonymous memory in bytes, with pages that several processes share counted once. None if the system won't tell.

    Mapped shards are page cache, and do not count.
    """
    try:
        reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    except OSError:
        return None
    return sum(int(kibibytes) << 10 for report in reports for kibibytes in re.findall(r"Pss_Anon:\s*(\d+)", report))
