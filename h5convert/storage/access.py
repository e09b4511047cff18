"""Finds out who may read local files, by their POSIX permissions, and takes access to other files away."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_ACL = "system.posix_acl_access"


def denied_by(sources: Iterable[str], folder: str) -> int:
    """Return the permission bits that a copy in `folder` must lack, so that only readers of all sources can read it.

    A folder on the way to a source counts too, unless the copy lies behind it as well.
    """
    if os.name != "posix":
        return 0
    group = os.stat(folder).st_gid
    shared = os.path.join(os.path.realpath(folder), "")

    @functools.cache
    def on_the_way(path: str) -> int:
        if shared.startswith(os.path.join(path, "")):
            return 0
        return _denied(path, group, stat.S_IXGRP, stat.S_IXOTH) | on_the_way(os.path.dirname(path))

    real_folder = functools.cache(os.path.realpath)
    denied = 0
    for source in sources:
        above = (
            os.path.dirname(os.path.realpath(source))
            if os.path.islink(source)
            else real_folder(os.path.dirname(source))
        )
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # then none of it is copied
            denied |= _denied(source, group, stat.S_IRGRP, stat.S_IROTH) | on_the_way(above)
    return denied


def _denied(path: str, group: int, group_bit: int, others_bit: int) -> int:
    status = os.stat(path)
    if status.st_mode & group_bit and status.st_mode & others_bit:
        return 0
    # Beside an access list, the group's bits are only an upper bound for the users and groups that it names.
    is_ours = status.st_mode & group_bit and status.st_gid == group and not _has_access_list(path)
    return _OTHERS if is_ours else _GROUP | _OTHERS


def _has_access_list(path: str) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return _ACL in os.listxattr(path)
    return False


def deny(paths: Iterable[str], bits: int) -> None:
    """Clear these permission bits on each path. A file that is absent, or somebody else's, stays as it is."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            mode = stat.S_IMODE(os.stat(path).st_mode)
            if mode & bits:
                os.chmod(path, mode & ~bits)
